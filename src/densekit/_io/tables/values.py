"""Turns a column of any data frame into numbers, dates or text, by the rules of the readers.

There is no file here to settle 1,234, so it has a decimal point unless its column shows otherwise.
"""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from densekit._io.tables.cells import Cells
from densekit._io.tables.evidence import Evidence, convert, is_whole, usual_order, winner
from densekit._io.tables.numerals import matches
from densekit._typing import Array

_TRUTH = {"true": 1.0, "false": 0.0}
_DURATION = r"^(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?$"
_SECONDS = np.array([86400, 3600, 60, 1])
_ZONED = re.compile(r".*:[\d.,]+ ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)")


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


def way_of(column: pd.Series, kind: str) -> int | None:
    """How its text writes numbers or dates, as `Choice.way` counts. None if it does not show."""
    return _way(_examine(column)[1], kind) if holds_text(column) else None


def as_numbers(column: pd.Series, way: int | None = None) -> tuple[Array, int]:
    """float64 with NaN, and how many cells were neither missing nor numbers.

    True and false are 1 and 0, and durations and times of day are seconds.
    """
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan), 0
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan), 0
    cells, evidence = _examine(column)
    values = _convert(cells, evidence, "number", column.name, way)
    if strays := evidence.strays("number"):
        text = pd.Series(cells.text, dtype=object).str.lower()
        seconds = text.str.extract(_DURATION).astype(float).fillna({0: 0, 3: 0}) @ _SECONDS
        others = cells.spread(text.map(_TRUTH).fillna(seconds).to_numpy(np.float64))
        values = np.where(np.isnan(others), values, others)
        strays -= int(np.isfinite(others).sum())
    return values, strays


def as_dates(
    column: pd.Series, way: int | None = None, zone: str | None = None
) -> tuple[Array, int]:
    """datetime64[s] with NaT, and how many cells were neither missing nor dates.

    A time that names its zone or offset is moved to `zone`, or else to UTC.
    """
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if column.dtype.kind == "M":
        times = pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy("datetime64[s]")
        strays, zoned = 0, np.asarray(column.dt.tz is not None)
    else:
        cells, evidence = _examine(column)
        times = _convert(cells, evidence, "date", column.name, way).astype("datetime64[s]")
        strays, zoned = evidence.strays("date"), cells.spread(matches(_ZONED, cells.text)) == 1
    if zone and zoned.any():
        local = pd.DatetimeIndex(times, tz="UTC").tz_convert(zone).tz_localize(None)
        times = np.where(zoned, local.to_numpy("datetime64[s]"), times)
    return times, strays


def zone_of(column: pd.Series) -> str | None:
    """Its time zone, if that has a name by which it can be found again."""
    if column.dtype.kind == "M" and column.dt.tz is not None:
        with suppress(LookupError, ValueError):
            pd.Timestamp(0, tz=(name := str(column.dt.tz)))
            return name
    return None


def as_text(column: pd.Series) -> pd.Series:
    """Stripped text, with NaN where it is missing. Both 1 and 1.0 become "1"."""
    return pd.Series(convert(Cells(column), "text", 0), index=column.index, name=column.name)


def _is_arrow(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "UO"


def _examine(column: pd.Series) -> tuple[Cells, Evidence]:
    cells, evidence = Cells(column), Evidence()
    evidence.add(cells)
    return cells, evidence


def _way(evidence: Evidence, kind: str) -> int | None:
    votes = evidence.votes[kind]
    if (way := winner(votes.only)) is None and votes.ambiguous:
        return usual_order(votes.ambiguous) if kind == "date" else 0
    return way


def _convert(
    cells: Cells, evidence: Evidence, kind: str, name: object, way: int | None = None
) -> Any:
    if kind == "text" or not (value := evidence.votes[kind].ambiguous):
        return convert(cells, kind, 0)
    if way is None and (way := _way(evidence, kind)) is None:
        raise ValueError(
            f"The column {name!r} has the date {value!r}, and nothing says whether the day or the "
            "month is first. Convert it with pandas.to_datetime, or read its file with "
            "densekit.read_table and day_first=True or False."
        )
    return convert(cells, kind, way)
