"""What the two estimators share: fitting's entry point, prediction, and stored state."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from densekit._math.losses import LOSSES
from densekit._models import inputs
from densekit._models.devices import EngineKeeper, portable_choice
from densekit._models.mlp import arguments
from densekit._models.mlp.fitting import Fitting
from densekit._models.mlp.weights import Weights, mlp_network
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import Dataset, DeviceArray, Order, State
from densekit._plan.network import Network
from densekit._training.loop import Observer
from densekit._typing import Array

_LOSS_OF_OUTPUT = {loss.out_activation: name for name, loss in LOSSES.items()}


def is_stochastic(model: "BaseMLP") -> bool:
    if model.solver == "lbfgs":
        raise AttributeError('partial_fit needs solver="sgd" or "adam", not "lbfgs".')
    return True


class BaseMLP(BaseEstimator, ABC):
    device: str
    precision: str

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = arguments.CONSTRAINTS
    #: The fitted state that a model file holds, by its name there.
    _stored: ClassVar[dict[str, str]] = {
        **{
            name: f"{name}_"
            for name in (
                *("coefs", "intercepts", "out_activation", "engine", "n_iter", "t"),
                *("n_layers", "n_outputs", "n_features_in", "feature_names_in"),
                *("feature_mean", "feature_scale", "loss", "loss_curve", "best_loss"),
                *("validation_scores", "best_validation_score"),
                *("validation_loss_curve", "best_validation_loss"),
            )
        },
        "optimizer": "_optimizer_state",
        "stale_epochs": "_no_improvement_count",
        "target_scaling": "_target_scaling",
    }

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__doc__:
            for name in ("PARAMETERS", "ATTRIBUTES"):
                # Python 3.13 strips a docstring's indentation, and earlier versions keep it.
                indent = "    " if f"    <{name}>" in cls.__doc__ else ""
                text = textwrap.indent(getattr(arguments, name), indent)
                cls.__doc__ = cls.__doc__.replace(f"{indent}<{name}>\n", text)

    def _keep_arguments(self, given: dict[str, Any]) -> None:
        for name, value in given.items():
            if name != "self":
                setattr(self, name, value)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    # What differs between classification and regression.

    @abstractmethod
    def _learn_targets(self, y: Any, *, first: bool, incremental: bool) -> None:
        """Sets `out_activation_` and `n_outputs_` from the first targets, or checks later ones."""

    @abstractmethod
    def _encode(self, y: Any, name: str) -> Array:
        """Targets as a `Dataset` holds them."""

    @abstractmethod
    def _metric(self, y: Array, scores: Array, weights: Array | None) -> float:
        """What `score` would give, from encoded targets and raw scores."""

    @property
    def _is_binary(self) -> bool:
        """Whether it tells two classes apart, by one logistic output."""
        return bool(self.out_activation_ == "logistic" and self.n_outputs_ == 1)

    def _class_weights(self, y: Array, weights: Array | None, *, incremental: bool) -> Array | None:
        """A weight for each class, if classes are weighted."""
        return None

    # Fitting.

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train the model. If that fails, the model stays as it was.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix or GPU array of shape (n_samples, n_features)
            The features. An array on a GPU is read where it is.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The targets.
        sample_weight : array-like of shape (n_samples,), default=None
            A weight, not negative, for each row.
        X_val, y_val, sample_weight_val : default=None
            A validation set, which is measured after each epoch. Early stopping watches it instead
            of holding out rows of X. Without early stopping it has no effect on training.

        Returns
        -------
        self
        """
        return self._train((X, y, sample_weight), (X_val, y_val, sample_weight_val))

    def _train(
        self,
        training: tuple[Any, Any, Any],
        validation: tuple[Any, Any, Any] = (None, None, None),
        *,
        incremental: bool = False,
        observer: Observer | None = None,
    ) -> Self:
        self._validate_params()
        with self._unchanged_on_failure():
            fitting = Fitting(self, incremental=incremental, observer=observer)
            fitting.run(training, validation)
        fitting.warn()
        return self

    @contextmanager
    def _unchanged_on_failure(self) -> Iterator[None]:
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _hidden_widths(self) -> tuple[int, ...]:
        sizes = self.hidden_layer_sizes
        sizes = list(sizes) if hasattr(sizes, "__iter__") else [sizes]
        if not all(isinstance(size, Integral) for size in sizes):
            raise ValueError(f"hidden_layer_sizes must be whole numbers, got {sizes}.")
        if any(size <= 0 for size in sizes):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {sizes}.")
        return tuple(map(int, sizes))

    # Weights and engines.

    def _weights(self) -> Weights:
        shown: Weights | None = vars(self).get("_shown")
        if shown is not None and shown.is_shown_by(self.coefs_, self.intercepts_):
            return shown
        return Weights.collect(self.coefs_, self.intercepts_)

    def _show(self, weights: Weights) -> None:
        self._shown = weights
        self.coefs_: list[Array] = list(weights.coefs)
        self.intercepts_: list[Array] = list(weights.intercepts)

    def _network(self, widths: tuple[int, ...]) -> Network:
        return mlp_network(widths, self.activation, _LOSS_OF_OUTPUT[self.out_activation_])

    def _dataset(
        self, X: Any, width: int, y: Array | None = None, weights: Array | None = None
    ) -> Dataset:
        """Rows with the model's scaling. Engines trust the shapes that are checked here."""
        if X.shape[1] != width:
            raise ValueError(f"X has {X.shape[1]} features, but coefs_[0] has {width} rows.")
        mean, scale = (getattr(self, f"feature_{name}_", None) for name in ("mean", "scale"))
        if mean is None and scale is None:
            return Dataset(X, y, weights)
        if any(np.asarray(values).shape != (width,) for values in (mean, scale)):
            raise ValueError(f"feature_mean_ and feature_scale_ must each have {width} values.")
        return Dataset(X, y, weights, np.asarray(mean), 1 / np.asarray(scale))

    @property
    def _keeper(self) -> EngineKeeper:
        state = self.__dict__
        return state.get("_engines") or state.setdefault("_engines", EngineKeeper())

    def close(self) -> None:
        """Free the model's GPU memory now, rather than when the model is dropped.

        `fit` frees its own when it ends, but `predict` and `partial_fit` keep theirs for the next
        call. The model can still be used.
        """
        self._keeper.close()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_shown", "_engines")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            self._revive()

    def _revive(self) -> None:
        """Readies a fitted model that has just been unpickled or loaded."""
        self._show(self._weights())
        self._engines = EngineKeeper()
        self.device, self.precision = portable_choice(self.device, self.precision)

    def _check_consistent(self) -> None:
        """Raises `ValueError` unless the fitted attributes describe one network."""
        widths = self._weights().widths
        self._network(widths)
        self._dataset(np.empty((0, self.n_features_in_)), widths[0])
        classes = len(getattr(self, "classes_", ()))
        if widths[-1] != self.n_outputs_ or (
            classes and classes not in (widths[-1], widths[-1] + (widths[-1] == 1))
        ):
            raise ValueError(f"its last layer's {widths[-1]} outputs do not match its targets.")

    # Prediction.

    def _run(
        self,
        X: Any,
        layer: int | None = None,
        finish: Callable[[Array], Array] | None = None,
        *,
        flatten: bool = False,
    ) -> Any:
        """A layer's output or else the prediction, passed through `finish`, on the device of X.

        With `flatten`, a single column becomes a vector.
        """
        X = inputs.check_features(self, X, reset=False)
        weights = self._weights()
        network, data = self._network(weights.widths), self._dataset(X, weights.widths[0])
        dtype = np.promote_types(weights.flat.dtype, X.dtype)
        flops = 2.0 * len(data) * network.size
        choice = inputs.choose_engine(self, X, self.precision, dtype, flops, predicting=True)
        with self._keeper.using(network, *choice) as engine:
            engine.write(State.fresh(weights.flat[None]))
            plan = prediction_plan(network, engine.prediction_batch(), layer)
            width = plan.output.width
            shape = (len(data),) if flatten and width == 1 else (len(data), width)
            if isinstance(X, DeviceArray) and finish is None and engine.dtype == dtype:
                pointer, export = X.allocate_like(shape, dtype)
                engine.forward_into(pointer, plan, data, Order(len(data)))
                return export()
            result = engine.forward(plan, data, Order(len(data)))
        result = result.astype(dtype, copy=False).reshape(shape)
        if layer is None and network.loss == "softmax" and engine.dtype != dtype:
            result /= result.sum(axis=1, keepdims=True)  # to 1 within the wider type's rounding
        result = finish(result) if finish else result
        numeric = result.dtype.kind in "biuf"
        return X.upload_like(result) if isinstance(X, DeviceArray) and numeric else result

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)

    def hidden_outputs(self, X: Any, layer: int = -1) -> Any:
        """The outputs of one hidden layer, as features for another model.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix or GPU array of shape (n_samples, n_features)
        layer : int, default=-1
            Which hidden layer, from 0. Negative numbers count from the last.

        Returns
        -------
        array of shape (n_samples, that layer's width)
        """
        self._check_fitted()
        count = len(self.coefs_) - 1
        if not isinstance(layer, Integral) or not -count <= int(layer) < count:
            raise ValueError(
                f"layer={layer!r} does not exist: the model has {count} hidden layers."
            )
        return self._run(X, int(layer) % count)

    def _score(self, metric: Callable[..., float], X: Any, y: Any, sample_weight: Any) -> float:
        y, weights = inputs.to_host(y, "y"), inputs.to_host(sample_weight, "sample_weight")
        predicted = inputs.to_host(self.predict(X), "The prediction")
        return float(metric(y, predicted, sample_weight=weights))
