"""Scales that bring features near 1. Engines apply them while they gather each batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from densekit._plan.inputs import DeviceArray
from densekit._typing import Array

_BLOCK_VALUES = 1 << 20


def fit_scaling(kind: str, X: Any, rows: Array | None) -> tuple[Array, Array]:
    """The mean to subtract from each column and the scale to divide it by, from those rows alone.

    "standard" gives each column mean 0 and deviation 1. "max" divides all columns by the largest
    magnitude in any, which suits pixels: standardising would blow up those that are rarely lit.
    """
    if kind == "max":
        largest = max(max(float(b.max()), -float(b.min())) for b in _blocks(X, rows))
        return np.zeros(X.shape[1]), np.full(X.shape[1], largest or 1.0)
    scaler = StandardScaler()
    for block in _blocks(X, rows):
        scaler.partial_fit(block.astype(np.float64))
    return scaler.mean_, scaler.scale_


def _blocks(X: Any, rows: Array | None) -> Iterator[Array]:
    count, width = X.shape
    wanted = np.full(count, rows is None)
    wanted[rows if rows is not None else []] = True
    size = max(1, _BLOCK_VALUES // width)
    for first in range(0, count, size):
        span = slice(first, first + size)
        if wanted[span].any():
            block: Any = X.to_host(first, span.stop) if isinstance(X, DeviceArray) else X[span]
            block = block.toarray() if sparse.issparse(block) else block
            yield block if rows is None else block[wanted[span]]
