"""What a column's cells say about its kind, and their conversion once that is decided."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from densekit._io.tables import dates, numerals
from densekit._io.tables.cells import Cells
from densekit._typing import Array

_STRAY_SHARE = 0.01  # of a column of numbers or dates may be neither
_ONE_STRAY_AMONG = 10  # or one cell, in a column with this many
_CLEAR_MAJORITY = 10


@dataclass
class Votes:
    """Counts of the cells that read as numbers, or as dates, in either of their two ways."""

    readable: int = 0
    only: list[int] = field(default_factory=lambda: [0, 0])
    ambiguous: str | None = None  # the first that reads both ways, with different values
    stray: str | None = None  # the first that reads neither way

    def add(self, cells: Cells, readings: Array) -> None:
        first, second = ~np.isnan(readings)
        self.readable += int(cells.counts[first | second].sum())
        self.only[0] += int(cells.counts[first & ~second].sum())
        self.only[1] += int(cells.counts[second & ~first].sum())
        both = first & second & (readings[0] != readings[1])
        self.ambiguous = self.ambiguous or next(iter(cells.text[both]), None)
        neither = ~(first | second | cells.placeholders)
        self.stray = self.stray or next(iter(cells.text[neither]), None)


def winner(only: list[int]) -> int | None:
    """The way of reading that the cells clearly favour."""
    way = int(only[1] > only[0])
    return way if only[way] and only[way] >= _CLEAR_MAJORITY * only[1 - way] else None


@dataclass
class Evidence:
    """Adds up over the pieces of a column, to the same totals however it is cut."""

    filled: int = 0
    placeholders: int = 0
    codes: bool = False
    whole: list[int] = field(default_factory=lambda: [0, 0])  # whole numbers, if read each way
    votes: dict[str, Votes] = field(default_factory=lambda: {"number": Votes(), "date": Votes()})

    def add(self, cells: Cells) -> None:
        self.filled += int(cells.counts.sum())
        self.placeholders += int(cells.counts[cells.placeholders].sum())
        self.votes["number"].add(cells, cells.numbers)
        self.votes["date"].add(cells, cells.dates)
        for way in (0, 1):
            self.whole[way] += int(cells.counts[_whole(_read(cells.numbers, way))].sum())
        self.codes = self.codes or numerals.has_codes(cells.text, cells.numbers[0])

    def strays(self, kind: str) -> int:
        return self.filled - self.placeholders - self.votes[kind].readable

    def kind(self) -> str:
        allowed = max(_STRAY_SHARE * self.filled, self.filled >= _ONE_STRAY_AMONG)
        for kind in ("date",) if self.codes else ("number", "date"):
            if self.votes[kind].readable and self.strays(kind) <= allowed:
                return kind
        return "text" if self.filled else "number"


def convert(cells: Cells, kind: str, way: int) -> Any:
    """The column as an array. A cell that reads only one way is read so, whatever `way` is."""
    if kind == "text":
        return pd.array(cells.spread(cells.text), dtype="str")
    values = cells.spread(_read(cells.numbers if kind == "number" else cells.dates, way))
    return values if kind == "number" else dates.as_datetimes(values)


def is_whole(values: Array) -> bool:
    return bool(_whole(values).all())


def usual_order(date: str) -> int | None:
    """Those who write dates with dots put the day first."""
    return 0 if "." in date[:3] else None


def _read(readings: Array, way: int) -> Array:
    return np.where(np.isnan(readings[way]), readings[1 - way], readings[way])


def _whole(values: Array) -> Array:
    return (values == np.floor(values)) & (np.abs(values) < 2**53)
