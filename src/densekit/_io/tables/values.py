"""Turns a column of any data frame into numbers, dates or text, by the rules of the readers.

There is no file here to settle 1,234, so it has a decimal point unless its column shows otherwise.
"""

from typing import Any

import numpy as np
import pandas as pd

from densekit._io.tables.cells import Cells
from densekit._io.tables.evidence import Evidence, convert, is_whole, usual_order, winner
from densekit._typing import Array

_TRUTH = {"true": 1.0, "false": 0.0}


def holds_text(column: pd.Series) -> bool:
    return column.dtype == object or isinstance(column.dtype, pd.StringDtype) or _is_arrow(column)


def typed(column: pd.Series) -> pd.Series:
    """Text stripped, with NaN where it is missing, and as numbers or dates if it is that.

    A column of another type is returned as it is.
    """
    if not holds_text(column):
        return column
    cells, evidence = _examine(column)
    values = _convert(cells, evidence, kind := evidence.kind(), column.name)
    if kind == "number" and is_whole(values):
        values = values.astype(np.int64)
    return pd.Series(values, index=column.index, name=column.name)


def as_numbers(column: pd.Series) -> tuple[Array, int]:
    """float64 with NaN, and how many cells were neither missing nor numbers."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan), 0
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan), 0
    cells, evidence = _examine(column)
    values, strays = _convert(cells, evidence, "number", column.name), evidence.strays("number")
    if strays:
        truth = cells.spread(pd.Series(cells.text).str.lower().map(_TRUTH).to_numpy(np.float64))
        values = np.where(np.isnan(truth), values, truth)
        strays -= int(np.isfinite(truth).sum())
    return values, strays


def as_dates(column: pd.Series) -> tuple[Array, int]:
    """datetime64[s] in UTC with NaT, and how many cells were neither missing nor dates."""
    if column.dtype.kind == "M":
        return pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy("datetime64[s]"), 0
    cells, evidence = _examine(column)
    values = _convert(cells, evidence, "date", column.name)
    return values.astype("datetime64[s]"), evidence.strays("date")


def as_text(column: pd.Series) -> pd.Series:
    """Stripped text, with NaN where it is missing. Both 1 and 1.0 become "1"."""
    return pd.Series(convert(Cells(column), "text", 0), index=column.index, name=column.name)


def _is_arrow(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "UO"


def _examine(column: pd.Series) -> tuple[Cells, Evidence]:
    cells, evidence = Cells(column), Evidence()
    evidence.add(cells)
    return cells, evidence


def _convert(cells: Cells, evidence: Evidence, kind: str, name: object) -> Any:
    if kind == "text" or not (value := evidence.votes[kind].ambiguous):
        return convert(cells, kind, 0)
    way = winner(evidence.votes[kind].only)
    if way is None and kind == "date" and (way := usual_order(value)) is None:
        raise ValueError(
            f"The column {name!r} has the date {value!r}, and nothing says whether the day or the "
            "month is first. Convert it with pandas.to_datetime, or read its file with "
            "densekit.read_table and day_first=True or False."
        )
    return convert(cells, kind, way or 0)
