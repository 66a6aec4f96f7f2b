"""What the commands read, and what they infer from it."""

from pathlib import Path

import numpy as np

from densekit._engines import ranks
from densekit._io.datasets import NAMES, DataSplit, checked_targets, read_one_array
from densekit._io.tables.formats import is_table
from densekit._typing import Array

_BLOCK_VALUES = 1 << 22


def names_a_table(source: str) -> bool:
    return source not in NAMES and is_table(Path(source))


def labelled(
    X: Array, y: Array | None, labels: Path | None, source: str, rows: slice = slice(None)
) -> tuple[Array, Array]:
    """Those rows' finite features and targets. Those in the file `labels` take the place of `y`."""
    if labels is not None:
        y = checked_targets(read_one_array(labels), len(X), source)
    if y is None:
        raise ValueError(
            f"{source} has no targets. Name their column with --target (-1 is the last), or their "
            "file with --labels."
        )
    require_finite(X, source, rows)
    require_finite(y, f"The targets' array of {source}", rows)
    return X[rows], y[rows]


def scored_part(data: DataSplit, source: str) -> tuple[Array, Array | None, str]:
    """The test part if there is one, or else all rows; and what to call them."""
    if data.X_test is None:
        return data.X_train, data.y_train, source
    return data.X_test, data.y_test, f"The test part of {source}"


def require_finite(array: Array, source: str, span: slice = slice(None)) -> None:
    rows, (start, stop, _) = max(1, _BLOCK_VALUES // array[0].size), span.indices(len(array))
    for first in range(start, stop if array.dtype.kind == "f" else 0, rows):
        block = array[first : min(first + rows, stop)]
        if not (finite := np.isfinite(block)).all():
            row, *column = np.argwhere(~finite)[0]
            kind = "NaN" if np.isnan(block[(row, *column)]) else "an infinite value"
            place = f"row {first + row}" + "".join(f", column {c}" for c in column)
            raise ValueError(f"{source} has {kind} at {place} (from 0). Fill or remove it.")


def holds_classes(y: Array) -> bool:
    """Text; a matrix of 0 and 1; or whole numbers that are few, or number well-filled classes."""
    if y.dtype.kind in "bU":
        return True
    values = np.unique(y)
    if y.ndim == 2:
        return set(values.tolist()) <= {0, 1}
    numbered = values[0] in (0, 1) and values[-1] == values[0] + len(values) - 1
    few = len(values) <= min(20, max(2, len(y) / 2)) or (
        numbered and 10 * len(values) <= len(y) and y.dtype.kind != "f"
    )
    return bool(few and (values == np.round(values)).all())


def is_one_hot(y: Array) -> bool:
    return (
        y.ndim == 2
        and holds_classes(y)
        and y.dtype.kind != "U"
        and bool((y.sum(axis=1) == 1).all())
    )


def looks_like_pixels(X: Array) -> bool:
    """Many columns, none negative, most of which reach about the same largest value."""
    job = ranks.current()
    tops, least = (
        np.max(job.gathered(X.max(axis=0)), 0).astype(np.float64),
        min(job.gathered(X.min())),
    )
    return X.shape[1] >= 64 and least >= 0 and bool(np.median(tops) >= 0.9 * tops.max())
