"""Checks the arrays that a model is given, and lays them out as rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from densekit._models import inputs
from densekit._models.scaling import Summary
from densekit._models.sequential.layer import Layer, Shape
from densekit._models.sequential.layers import Embedding
from densekit._models.sequential.lowering import Lowered, lower
from densekit._models.sequential.objectives import Objective
from densekit._plan.inputs import Dataset, DeviceArray, Order
from densekit._typing import Array


def _on_gpu(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] != 1


def as_array(x: Any, name: str = "x") -> Any:
    """Something with a shape of a batch axis and at least one more."""
    if sparse.issparse(x):
        x = x.tocsr()
    elif not _on_gpu(x):
        x = _numbers(x, name)
    if not x.shape or 0 in x.shape:
        raise ValueError(f"{name} has no samples: its shape is {tuple(x.shape)}.")
    return x.reshape(-1, 1) if len(x.shape) == 1 else x


def _numbers(array: Any, name: str) -> Array:
    try:
        values = np.asarray(array.detach() if hasattr(array, "detach") else array)
        return values if values.dtype.kind in "biuf" else values.astype(np.float64)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} must be an array of numbers, with sequences padded to one length ({error})."
        ) from None


def on_host(array: Any, name: str) -> Array:
    if _on_gpu(array):
        return inputs.to_host(array.reshape(-1), name).reshape(tuple(array.shape))
    return _numbers(array.toarray() if sparse.issparse(array) else array, name)


@dataclass(frozen=True, eq=False)
class Samples:
    """`data` has the rows of all their steps. `y` is its targets as the user gave them."""

    lowered: Lowered
    data: Dataset
    count: int
    y: Array | None = None

    @classmethod
    def of(
        cls, owner: Any, layers: Sequence[Layer], x: Any, mask: Any, *, alone: bool = False
    ) -> "Samples":
        """`x` comes from `as_array`, and suits the layers. `owner` has a `device`."""
        shape, first = tuple(x.shape), layers[0]
        table = first if isinstance(first, Embedding) else None
        mask = _checked_mask(mask, shape, shape if table else shape[:-1])
        if table and table.mask_zero:
            mask = (on_host(x, "x").ravel() != 0) & (True if mask is None else mask)
        lowered = lower(layers, shape[1:], masked=mask is not None, alone=alone)
        rows = x.reshape(-1, lowered.inputs)
        if mask is not None and not alone and (longer := lowered.with_a_second_step()):
            lowered, rows = longer, rows[np.arange(len(mask)).repeat(2)]
            mask = np.column_stack([mask, np.zeros_like(mask)]).ravel()
        if (
            mask is not None
            and isinstance(rows, np.ndarray)
            and (table or not np.isfinite(rows).all())
        ):
            rows = np.where(mask[:, None], rows, 0)
        rows = inputs.check_matrix(owner, rows, lowered.inputs)
        if table:
            _check_entries(rows, table)
        return cls(lowered, Dataset(rows, mask=mask), shape[0])

    @property
    def order(self) -> Order:
        return Order(len(self.data), steps=self.lowered.steps)

    @property
    def output_shape(self) -> Shape:
        return self.count, *self.lowered.output_shape

    @property
    def present(self) -> Array | None:
        """Which rows of the targets count, if not all do."""
        per_step = math.prod(self.lowered.output_shape[:-1]) == self.lowered.steps
        return self.data.mask if per_step else None

    def beside(self, other: "Samples") -> "Samples":
        """The same samples, where the engine that reads `other` can read them too."""
        X = inputs.beside(self.data.X, other.data.X)
        return self if X is self.data.X else replace(self, data=replace(self.data, X=X))

    def with_targets(
        self, objective: Objective, y: Any, weights: Any, class_weight: Any = None
    ) -> "Samples":
        if y is None:
            raise ValueError("y is missing. Only an iterable of (x, y) batches needs none.")
        targets = self._targets(objective, on_host(y, "y"))
        row_weights = self._weights(weights)
        if class_weight is not None:
            count = max(2, self.output_shape[-1])
            if not isinstance(class_weight, Mapping) or not all(
                k in range(count) for k in class_weight
            ):
                raise ValueError(
                    f"class_weight must be a dict whose keys are classes from 0 to {count - 1}, "
                    f"not {class_weight!r}."
                )
            classes = classes_of(targets).tolist()
            by_class = np.array([class_weight.get(label, 1.0) for label in classes], np.float64)
            row_weights = by_class if row_weights is None else by_class * row_weights
        if row_weights is not None and not (np.isfinite(row_weights) & (row_weights >= 0)).all():
            raise ValueError("sample_weight and class_weight must be finite and not negative.")
        data = replace(self.data, y=objective.smoothed(targets), weights=row_weights)
        return replace(self, data=data, y=targets)

    def _targets(self, objective: Objective, y: Array) -> Array:
        *rows, width = self.output_shape
        labels = objective.targets == "labels"
        wanted = 1 if labels else width
        if y.shape != (*rows, wanted) and not (wanted == 1 and y.shape == tuple(rows)):
            hint = ""
            if objective.targets in ("labels", "classes") and y.shape[:1] == (self.count,):
                other = "categorical" if labels else "sparse_categorical"
                hint = f" Is {other}_crossentropy the loss that you want?"
            raise ValueError(
                f"y has the shape {y.shape}, but the model's output has {self.output_shape}, so it "
                f"must have {tuple(rows) if labels else self.output_shape}.{hint}"
            )
        y = y.reshape(-1, wanted)
        y = y if self.present is None else np.where(self.present[:, None], y, 0)
        low, high = y.min(), y.max()
        if not np.isfinite([low, high]).all():
            raise ValueError("y contains NaN or infinity.")
        if labels and (low < 0 or high >= width or (y.dtype.kind == "f" and (y % 1).any())):
            raise ValueError(
                f"y must number classes from 0 to {width - 1}, but runs from {low} to {high}."
            )
        if objective.targets in ("binary", "classes") and (low < 0 or high > 1):
            raise ValueError(
                f"Cross-entropy takes targets from 0 to 1, but y runs from {low} to {high}."
            )
        return y[:, 0].astype(np.int32) if labels else y if y.dtype.kind == "f" else y.astype(float)

    def _weights(self, weights: Any) -> Array | None:
        if weights is None:
            return None
        given, rows = on_host(weights, "sample_weight"), self.output_shape[:-1]
        if given.shape not in (rows, rows[:1]):
            raise ValueError(
                f"sample_weight has the shape {given.shape}, but the targets need {rows}"
                + f" or {rows[:1]}." * (len(rows) > 1)
            )
        each = np.repeat(given.astype(np.float64), math.prod(rows) // given.size)
        return each if self.present is None else np.where(self.present, each, 0)


def classes_of(y: Array) -> Array:
    return y if y.ndim == 1 else y.argmax(axis=1) if y.shape[1] > 1 else y[:, 0].round().astype(int)


def _checked_mask(mask: Any, shape: Shape, rows: Shape) -> Array | None:
    """A flag for each row of the data."""
    if mask is None:
        return None
    given = on_host(mask, "mask")
    if len(rows) < 2 or given.shape not in (rows[:2], rows):
        needed = f"so the mask must have {rows[:2]}" if len(rows) > 1 else "with no steps to mask"
        raise ValueError(f"The mask has the shape {given.shape}, but x has {shape}, {needed}.")
    if given.dtype != bool and not np.isin(given, (0, 1)).all():
        raise ValueError(
            "The mask must be true or 1 for each real step, and false or 0 for padding."
        )
    return np.repeat(given != 0, math.prod(rows) // given.size)


def _check_entries(rows: Any, table: Embedding) -> None:
    """Engines trust these numbers."""
    summary = Summary.of_shard(rows)
    low, high = summary.lows.min(), summary.highs.max()
    values = (
        np.zeros(0)
        if isinstance(rows, DeviceArray)
        else rows.data
        if sparse.issparse(rows)
        else rows
    )
    if low < 0 or high > table.input_dim - 1 or (values.dtype.kind == "f" and (values % 1).any()):
        raise ValueError(
            f"The layer {table.name!r} takes whole numbers from 0 to {table.input_dim - 1}, but x "
            f"runs from {low:g} to {high:g}."
        )
