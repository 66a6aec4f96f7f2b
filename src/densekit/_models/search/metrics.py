"""Accuracy and R² of plain vectors, to the same bits as scikit-learn's, without its checks.

Those checks take many times longer than the arithmetic, and a search repeats them on the same
targets for every candidate. Whatever is not plain gets None, and is left to scikit-learn.
"""

from functools import cached_property
from typing import Any

import numpy as np
from sklearn.utils.multiclass import type_of_target

from densekit._typing import Array


class Truth:
    """The targets and weights of some rows, checked once."""

    def __init__(self, y: Any, weights: Any) -> None:
        self._y = _vector(y)
        self._weights = _vector(weights)
        if weights is not None and not _can_weigh(self._weights, self._y):
            self._y = None

    @cached_property
    def _holds_labels(self) -> bool:
        try:
            return type_of_target(self._y) in ("binary", "multiclass")
        except (TypeError, ValueError):
            return False

    def accuracy(self, predicted: Any) -> float | None:
        """`predicted` holds a fitted classifier's labels."""
        y = self._beside(predicted)
        if y is None or y.dtype.kind != predicted.dtype.kind or not self._holds_labels:
            return None
        if self._weights is None:
            return int(np.count_nonzero(y == predicted)) / len(y)
        return float(np.average(y == predicted, weights=self._weights))

    def r2(self, predicted: Any) -> float | None:
        y, weights = self._beside(predicted), self._weights
        if y is None or y.dtype.kind not in "iuf" or predicted.dtype.kind != "f":
            return None
        floats = [a for a in (y, predicted, weights) if a is not None and a.dtype.kind == "f"]
        y = y.astype(np.result_type(*floats), copy=False)
        with np.errstate(all="ignore"):
            errors = np.square(y - predicted), np.square(y - np.average(y, weights=weights))
            missed, spread = ((e if weights is None else weights * e).sum() for e in errors)
            score = float(1 - missed / spread)
        return score if np.isfinite(score) and np.isfinite(spread) else None

    def _beside(self, predicted: Any) -> Array | None:
        y = self._y
        alike = y is not None and type(predicted) is np.ndarray and predicted.shape == y.shape
        return y if alike else None


def _vector(values: Any) -> Array | None:
    array = None if values is None else np.asarray(values)
    return array if array is not None and array.ndim == 1 and len(array) > 1 else None


def _can_weigh(weights: Array | None, y: Array | None) -> bool:
    if weights is None or y is None or weights.dtype != np.float64 or weights.shape != y.shape:
        return False
    return bool(weights.min() >= 0 and 0 < weights.sum() < np.inf)
