"""What the two estimators share: fitting's entry points, and stored state."""

import textwrap
from abc import abstractmethod
from typing import Any, ClassVar, Self

import numpy as np

from densekit._models.base import Model
from densekit._models.company import Company
from densekit._models.mlp import arguments, ensemble, reports
from densekit._models.mlp.examples import Examples
from densekit._models.mlp.fitting import Fitting, Given
from densekit._models.mlp.predicting import Predicting
from densekit._models.mlp.weights import Weights
from densekit._training.loop import Observer
from densekit._training.parallel import in_turn
from densekit._training.together import Fit
from densekit._typing import Array

_DATA = ("X", "y", "sample_weight", "X_val", "y_val", "sample_weight_val")


def is_stochastic(model: "BaseMLP") -> bool:
    if model.solver == "lbfgs":
        raise AttributeError('partial_fit needs solver="sgd" or "adam", not "lbfgs".')
    return True


class BaseMLP(Predicting):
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
        "estimators": "estimators_",
        "ensemble_size": "_ensemble_size",
    }
    _parts = ("estimators",)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__doc__:
            for name in ("PARAMETERS", "ATTRIBUTES"):
                # Python 3.13 strips a docstring's indentation, and earlier versions keep it.
                indent = "    " if f"    <{name}>" in cls.__doc__ else ""
                text = textwrap.indent(getattr(arguments, name), indent)
                cls.__doc__ = cls.__doc__.replace(f"{indent}<{name}>\n", text)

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
        data = dict(zip(_DATA, (*training, *validation), strict=True))
        task = self._task(training, validation, Company(), incremental, observer)
        return self._fit_alone(in_turn(task), incremental=incremental, **data)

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
        return self._fit_in_company(self._task(training, validation, company, False, None))

    def _task(
        self,
        training: Given,
        validation: Given,
        company: Company,
        incremental: bool,
        observer: Observer | None,
    ) -> Fit[tuple[float, list[Warning]]]:
        goes_on = self._is_ensemble and (self.warm_start or incremental)
        if self.n_models > 1 or goes_on:
            given = training, validation, company, incremental, observer
            return (yield from ensemble.fit_members(self, *given))
        fitting = Fitting(self, company, incremental=incremental, observer=observer)
        yield from fitting.run(training, validation)
        return fitting.job.seconds, fitting.warnings

    # Stored state.

    def _revive(self) -> None:
        super()._revive()
        if not self._is_ensemble:
            self._show(self._weights())

    def _move(self, device: str) -> None:
        for model in {self, *self._members}:
            Model._move(model, device)

    def _describe(self) -> list[str]:
        weights = self._members[0]._weights()
        lines = [
            *[f"members: {len(self._members)}"] * self._is_ensemble,
            f"layers: {'-'.join(map(str, weights.widths))}, {self.activation}, "
            f"{self.out_activation_} output",
            f"parameters: {weights.flat.size:,} in {weights.flat.dtype}",
        ]
        if hasattr(self, "classes_"):
            lines.append(reports.describe_classes(self.classes_))
        if hasattr(self, "loss_"):
            lines.append(
                f"trained on {self.engine_} for {self.n_iter_} epochs, "
                f"to a loss of {self.loss_:.4g}"
            )
        return lines

    def _check_consistent(self) -> None:
        if self._is_ensemble:
            ensemble.check_consistent(self)
            return
        widths = self._weights().widths
        self._network(widths)
        self._dataset(np.empty((0, self.n_features_in_)), widths[0])
        classes = len(getattr(self, "classes_", ()))
        if widths[-1] != self.n_outputs_ or (
            classes and classes not in (widths[-1], widths[-1] + (widths[-1] == 1))
        ):
            raise ValueError(f"its last layer's {widths[-1]} outputs do not match its targets.")
