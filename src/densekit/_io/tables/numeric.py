"""Reads a table of numbers as arrays."""

from pathlib import Path

import numpy as np
import pandas as pd

from densekit._io import spool
from densekit._io.tables import reading, values
from densekit._io.tables.source import shown
from densekit._typing import Array


def read(path: Path, target: str | None) -> tuple[Array, Array | None, tuple[str, ...] | None]:
    """The features, the targets, and the features' names if the file gives them."""
    table = reading.read_frame(path, reading.Options(), stacklevel=4, spools=True)
    frame, y = table.frame, None
    if (target := table.target if target is None else target) is not None:
        y = _targets(frame.pop(reading.find_column(list(frame), target, str(path))), path)
    if frame.empty:
        raise ValueError(f"{path} has no column besides the target.")
    for name, column in frame.items():
        if column.dtype.kind not in "iuf":
            words = column[np.isnan(values.as_numbers(column)[0])].dropna()
            raise ValueError(
                f"The column {name!r} of {path} has {shown(str([*words[:1], *column[:1]][0]))}, "
                "but features must be numbers. For tables with text or dates, use read_table with "
                "TabularClassifier or TabularRegressor."
            )
    names = tuple(frame) if table.has_header else None
    kinds = (
        _numbers(c[:1]).dtype if not c.hasnans else _numbers(c).dtype for _, c in frame.items()
    )
    dtype = np.result_type(*kinds)

    def rows_of(rows: slice) -> Array:
        return np.stack([_numbers(c) for _, c in frame.iloc[rows].items()], axis=1, dtype=dtype)

    return spool.assembled(frame.shape, dtype, rows_of), y, names


def _numbers(column: pd.Series) -> Array:
    return np.asarray(column.to_numpy(na_value=np.nan) if column.hasnans else column.to_numpy())


def _targets(column: pd.Series, path: Path) -> Array:
    if column.dtype.kind in "iuf":
        return np.array(_numbers(column))
    if (missing := column.isna()).any():
        raise ValueError(
            f"The target {column.name!r} of {path} is missing in row {missing.argmax():,} (from "
            "0). Fill or remove it."
        )
    return column.to_numpy(object).astype(str)
