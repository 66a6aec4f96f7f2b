"""The rows of one fit: checked, encoded, weighted, split and scaled."""

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array, check_consistent_length, column_or_1d

from densekit._engines import ranks
from densekit._engines.places import Rows
from densekit._models import inputs
from densekit._models.company import Company
from densekit._models.mlp.weights import Weights
from densekit._models.scaling import fit_scaling
from densekit._plan.inputs import Dataset, Order
from densekit._training.stopping import Validation
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._models.mlp.base import BaseMLP


def class_indices(y: Array) -> Array:
    """Each row's class, from a classifier's encoded targets: labels, or one logistic output."""
    return y if y.ndim == 1 else y[:, 0].astype(np.intp)


#: What a model learns from the shapes and classes of its data, and from their scales.
SHAPES = ("n_features_in_", "feature_names_in_", "classes_", "out_activation_", "n_outputs_")
_SCALES = ("feature_mean_", "feature_scale_", "_target_scaling")


def attributes(model: Any, names: Sequence[str]) -> dict[str, Any]:
    return {name: vars(model)[name] for name in names if name in vars(model)}


def adopt(model: Any, given: dict[str, Any]) -> None:
    for name, value in given.items():
        setattr(model, name, copy(value))


class Examples:
    """`of` learns the shapes, and `prepare` sets the rest. A split never copies X."""

    training: Dataset
    validation: Validation | None = None
    #: The training rows, if some are held out.
    rows: Array | None = None

    def __init__(
        self, model: "BaseMLP", given: tuple[Any, Any, Any], *, first: bool, incremental: bool
    ) -> None:
        self._model, self._first = model, first
        self.X, y, weights = self._check(given, "y", reset=first)
        self.count = int(self.X.shape[0])
        model._learn_targets(y, first=first, incremental=incremental)
        self._y = model._encode(y, "y")
        self._class_weights = model._class_weights(self._y, weights, incremental=incremental)
        self._given_weights, self._weights = weights, self._weighted(self._y, weights)
        self._shapes = attributes(model, SHAPES)

    @classmethod
    def of(
        cls,
        model: "BaseMLP",
        given: tuple[Any, Any, Any],
        company: Company,
        *,
        first: bool,
        incremental: bool,
    ) -> "Examples":
        """The data is checked once for all the models of a company that read it alike."""
        reading = type(model), model.loss, repr(getattr(model, "class_weight", None)), first
        examples = copy(
            company.once(
                reading, given, lambda: cls(model, given, first=first, incremental=incremental)
            )
        )
        examples._model = model
        adopt(model, examples._shapes)
        return examples

    @property
    def dtype(self) -> np.dtype[Any]:
        # Bytes that are about to be scaled are pixels or the like, and need no float64.
        single = self.X.dtype == np.float32 or (self.X.dtype == np.uint8 and self._model.scaling)
        return np.dtype(np.float32 if single else np.float64)

    def _check(
        self, given: tuple[Any, Any, Any], name: str, *, reset: bool
    ) -> tuple[Any, Array, Array | None]:
        model = self._model
        X, y, weights = given
        if y is None:
            raise ValueError(
                f"This {type(model).__name__} estimator requires y to be passed, "
                "but the target y is None."
            )
        X = inputs.check_features(model, X, reset=reset)
        y = check_array(
            inputs.to_host(y, name),
            accept_sparse="csr",
            ensure_2d=False,
            dtype=None,
            input_name=name,
            estimator=model,
        )
        y = y.toarray() if sparse.issparse(y) else y
        check_consistent_length(np.broadcast_to(0, X.shape[0]), y)
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        return X, y, inputs.check_weights(weights, len(y))

    def _weighted(self, y: Array, weights: Array | None) -> Array | None:
        if self._class_weights is None:
            return weights
        return self._class_weights[class_indices(y)] * (1 if weights is None else weights)

    def prepare(
        self,
        loss: str,
        given: tuple[Any, Any, Any],
        random: np.random.RandomState,
        company: Company,
        *,
        split: bool,
    ) -> None:
        """`given` is the user's validation set, or Nones. Without one, `split` holds rows out."""
        model = self._model
        held_out = self._split(random) if split and given[0] is None else None
        if model.scaling and (held_out is not None or not self._first):  # its scales are its own
            company = Company()
        scales, self.training, self.validation = company.once(
            model.scaling, [self._shapes, *given], lambda: self._datasets(loss, given)
        )
        if self._first:
            adopt(model, scales)
        _require_weight(self._weights, self.rows, "training")
        if held_out is not None:
            self.validation = Validation(Rows(self.training, Order(len(held_out), held_out)), loss)
        if self.validation:
            data, order = self.validation.rows
            _require_weight(data.weights, order.rows, "validation")

    def _datasets(
        self, loss: str, given: tuple[Any, Any, Any]
    ) -> tuple[dict[str, Any], Dataset, Validation | None]:
        model, width, validation = self._model, self.X.shape[1], None
        if self._first:
            self._fit_scales()
        elif bool(model.scaling) != (getattr(model, "feature_scale_", None) is not None):
            raise ValueError(
                "scaling has changed since the model was fitted. Fit it with warm_start=False."
            )
        training = model._dataset(self.X, width, self._scaled(self._y), self._weights)
        if given[0] is not None:
            X, y, weights = self._check(given, "y_val", reset=False)
            if len(y) < 2:
                raise ValueError("The validation set is too small: X_val needs at least two rows.")
            y = model._encode(y, "y_val")
            data = model._dataset(
                inputs.beside(X, self.X), width, self._scaled(y), self._weighted(y, weights)
            )
            validation = Validation(Rows(data, Order(len(y))), loss)
        return attributes(model, _SCALES), training, validation

    def on_whole(self, company: Company) -> tuple[Dataset, Array | None, Validation | None]:
        """The data, the training rows and the validation set, within the company's one copy."""
        (data, places), validation = company.on_whole(self.training), self.validation
        if places is None or self.rows is None:
            return data, self.rows if places is None else places, validation
        assert validation is not None
        held_out = places[validation.rows.order.rows]
        rows = Rows(data, Order(len(held_out), held_out))
        return data, places[self.rows], Validation(rows, validation.loss)

    def unlabelled(self) -> tuple[Any, Array | None]:
        """The features, with the weights that the user gave. Rows that are held out have none."""
        if self.rows is None:
            return self.X, self._given_weights
        counts = np.bincount(self.rows, minlength=len(self._y)).astype(np.float64)
        return self.X, counts if self._given_weights is None else counts * self._given_weights

    def _split(self, random: np.random.RandomState) -> Array:
        """scikit-learn's split, which is stratified only for two classes."""
        model = self._model
        classes = self._y[:, 0].astype(bool) if model._is_binary else None
        if classes is not None and ranks.current().are_joined and 1 in np.bincount(classes):
            classes = None  # a shard may have just one row of a class
        from sklearn.model_selection import train_test_split  # slow to import

        self.rows, held_out = train_test_split(
            np.arange(self.count, dtype=np.int32),
            random_state=random,
            test_size=model.validation_fraction,
            stratify=None if classes is None else classes.astype(str),
        )
        if len(held_out) < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of "
                "your dataset."
            )
        self.count -= len(held_out)
        return held_out

    def _fit_scales(self) -> None:
        model = self._model
        model.feature_mean_ = model.feature_scale_ = model._target_scaling = None
        if model.scaling:
            _, given = self.unlabelled()
            weights = np.ones(len(self._y)) if given is None else given
            _require_weight(weights, None, "training")
            model.feature_mean_, model.feature_scale_ = fit_scaling(model.scaling, self.X, weights)
            if model.out_activation_ == "identity":
                model._target_scaling = fit_scaling("standard", self._y, weights)

    @property
    def _target_scaling(self) -> tuple[Array, Array] | None:
        return getattr(self._model, "_target_scaling", None)

    def _scaled(self, y: Array) -> Array:
        if self._target_scaling is None:
            return y
        mean, scale = self._target_scaling
        scaled = np.subtract(y, mean, out=np.empty(y.shape, self.dtype))
        return np.divide(scaled, scale, out=scaled)

    def standardise_outputs(self, weights: Weights) -> None:
        """Makes a fitted network predict the scaled targets that training uses."""
        if self._target_scaling is not None:
            mean, scale = self._target_scaling
            weights.rescale_outputs(-mean / scale, 1 / scale)

    def restored(self, scores: Array) -> Array:
        """Training's raw scores, in the targets' own units."""
        if self._target_scaling is None:
            return scores
        return scores * self._target_scaling[1] + self._target_scaling[0]

    def restore_outputs(self, weights: Weights) -> None:
        """Makes a trained network predict in the targets' own units."""
        if self._target_scaling is not None:
            weights.rescale_outputs(*self._target_scaling)


def _require_weight(weights: Array | None, rows: Array | None, name: str) -> None:
    if weights is not None and not (weights if rows is None else weights[rows]).any():
        raise ValueError(f"Every {name} row has a weight of zero.")
