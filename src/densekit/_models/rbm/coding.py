"""Between the user's data and the columns of the visible units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from densekit._plan.boltzmann import Units
from densekit._plan.inputs import Dataset, DeviceArray
from densekit._typing import Array

MOST_STATES = 256


def dense(X: Any) -> Array:
    """Checked features as an array in host memory."""
    return X.to_host() if isinstance(X, DeviceArray) else X.toarray() if sparse.issparse(X) else X


def row_block(X: Any, first: int, stop: int) -> Array:
    return X.to_host(first, stop) if isinstance(X, DeviceArray) else dense(X[first:stop])


def checked_states(X: Array, count: int | None) -> Array:
    """X, which must number the states of softmax units from 0."""
    wrong = (X < 0) | ((count or MOST_STATES) <= X)
    if X.dtype.kind == "f":
        wrong |= np.floor(X) != X
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        raise ValueError(
            f"Softmax units take whole numbers from 0 to {(count or MOST_STATES) - 1}, but X has "
            f"{X[row, column]} at row {row}, column {column}."
            + " Set n_states when fitting, if the training data lacks some."
            * bool(count)
        )
    return X


@dataclass(frozen=True, eq=False)
class Coding:
    """The units see `(X - mean) / scale` or, if they are softmax units, X one-hot."""

    units: Units
    mean: Array | None = None
    scale: Array | None = None

    @property
    def has_states(self) -> bool:
        return self.units.kind == "softmax"

    @property
    def changes_values(self) -> bool:
        return self.has_states or self.scale is not None

    @property
    def log_volume(self) -> float:
        """The log of the volume, in the data's units, of a unit cube of Gaussian states."""
        gaussian = self.units.kind == "gaussian"
        return float(np.log(self.scale).sum()) if gaussian and self.scale is not None else 0.0

    def dataset(self, X: Any, weights: Array | None = None) -> Dataset:
        """Engines trust the width that is checked here."""
        units = self.units
        if X.shape[1] != units.count:
            raise ValueError(f"X has {X.shape[1]} features, but the model has {units.count}.")
        if self.has_states:
            states = checked_states(dense(X), units.levels).astype(np.int32)
            columns = (states + np.arange(0, units.width, units.levels, dtype=np.int32)).ravel()
            starts = np.arange(len(states) + 1, dtype=np.int64) * units.count
            ones = np.ones(len(columns), np.uint8)
            X = sparse.csr_array((ones, columns, starts), shape=(len(states), units.width))
        if self.scale is None:
            return Dataset(X, weights=weights)
        return Dataset(X, None, weights, self.mean, 1 / self.scale)

    def encode(self, X: Array) -> Array:
        """Host rows as float64 columns. A NaN stays one, in all of its unit's columns."""
        missing = np.isnan(X)
        data = self.dataset(np.where(missing, 0, X))
        columns = data.dense_rows(slice(None), np.dtype(np.float64))
        self.units.split(columns)[missing] = np.nan
        return columns

    def decode(self, columns: Array) -> Array:
        """States or means in the data's units. A softmax unit gives its likeliest state."""
        if self.has_states:
            return self.units.split(columns).argmax(axis=-1)
        if self.scale is None:
            return columns
        return (columns * self.scale + self.mean).astype(columns.dtype, copy=False)

    def total_error(self, decoded: Array, X: Array) -> float:
        """The sum of squared errors or, for softmax units, the number of wrong states."""
        apart = decoded != X if self.has_states else np.square(decoded - X)
        return float(apart.sum(dtype=np.float64))
