"""What the two estimators share: fitting's entry point, prediction, and stored state."""

import textwrap
import warnings
from abc import abstractmethod
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from densekit._math.losses import LOSSES
from densekit._models import inputs
from densekit._models.base import Model
from densekit._models.company import Company
from densekit._models.mlp import arguments
from densekit._models.mlp.examples import Examples
from densekit._models.mlp.fitting import Fitting, Given
from densekit._models.mlp.weights import Weights, mlp_network
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import Dataset, DeviceArray, Order, State
from densekit._plan.network import Network
from densekit._training.loop import Observer
from densekit._training.together import Fit, run_alone
from densekit._typing import Array

_LOSS_OF_OUTPUT = {loss.out_activation: name for name, loss in LOSSES.items()}


def is_stochastic(model: "BaseMLP") -> bool:
    if model.solver == "lbfgs":
        raise AttributeError('partial_fit needs solver="sgd" or "adam", not "lbfgs".')
    return True


class BaseMLP(Model):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = arguments.CONSTRAINTS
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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    # What differs between classification and regression.

    @abstractmethod
    def _learn_targets(self, y: Any, *, first: bool, incremental: bool) -> None:
        """Sets `out_activation_` and `n_outputs_` from the first targets, or checks later ones."""

    @abstractmethod
    def _encode(self, y: Any, name: str) -> Array:
        """Targets as a `Dataset` holds them."""

    @property
    def _is_binary(self) -> bool:
        """Whether it tells two classes apart, by one logistic output."""
        return bool(self.out_activation_ == "logistic" and self.n_outputs_ == 1)

    def _class_weights(self, y: Array, weights: Array | None, *, incremental: bool) -> Array | None:
        """A weight for each class, if classes are weighted."""
        return None

    def _pretrain(
        self, weights: Weights, examples: Examples, random: np.random.RandomState
    ) -> None:
        """May put better starting values in the random `weights` of a first fit."""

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
        training: Given,
        validation: Given = (None, None, None),
        *,
        incremental: bool = False,
        observer: Observer | None = None,
    ) -> Self:
        self._validate_params()
        with self._unchanged_on_failure():
            task = self._task(training, validation, Company(), incremental, observer)
            _, found = run_alone(task, self._keeper.using)
        for warning in found:  # last, so that one raised as an error leaves a fitted model
            warnings.warn(warning, stacklevel=3)
        return self

    def _fitting(
        self,
        X: Any,
        y: Any,
        company: Company,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Fit[float]:
        """`fit`, as one of many, with arguments that have been validated. Returns its seconds."""
        training, validation = (X, y, sample_weight), (X_val, y_val, sample_weight_val)
        seconds, found = yield from self._task(training, validation, company, False, None)
        for warning in found:
            warnings.warn(warning, stacklevel=2)
        return seconds

    def _task(
        self,
        training: Given,
        validation: Given,
        company: Company,
        incremental: bool,
        observer: Observer | None,
    ) -> Fit[tuple[float, list[Warning]]]:
        fitting = Fitting(self, company, incremental=incremental, observer=observer)
        yield from fitting.run(training, validation)
        return fitting.job.seconds, fitting.warnings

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

    def _revive(self) -> None:
        super()._revive()
        self._show(self._weights())

    def _describe(self) -> list[str]:
        weights = self._weights()
        lines = [
            f"layers: {'-'.join(map(str, weights.widths))}, {self.activation}, "
            f"{self.out_activation_} output",
            f"parameters: {weights.flat.size:,} in {weights.flat.dtype}",
        ]
        if hasattr(self, "classes_"):
            labels = self.classes_.tolist()
            shown = ", ".join(map(repr, labels[:20])) + ", ..." * (len(labels) > 20)
            lines.append(f"classes ({len(labels)}): {shown}")
        if hasattr(self, "loss_"):
            lines.append(
                f"trained on {self.engine_} for {self.n_iter_} epochs, "
                f"to a loss of {self.loss_:.4g}"
            )
        return lines

    def _check_consistent(self) -> None:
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
        for asked, scores, dtype in vars(self).get("_answers", ()):
            if asked is X and layer in (None, self.n_layers_ - 2):
                return self._finished(scores.astype(dtype), layer, finish, flatten)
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

    def _finished(
        self, scores: Array, layer: int | None, finish: Callable[[Array], Array] | None, flat: bool
    ) -> Array:
        """What `_run` gives, from the raw scores."""
        if layer is None:
            with np.errstate(all="ignore"):
                scores = LOSSES[_LOSS_OF_OUTPUT[self.out_activation_]].mean(scores)
        scores = scores[:, 0] if flat and scores.shape[1] == 1 else scores
        return finish(scores) if finish else scores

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
