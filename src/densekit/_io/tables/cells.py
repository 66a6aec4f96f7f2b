"""A column of raw cells, reduced to its distinct values so that each is examined once."""

import unicodedata
from decimal import Decimal
from functools import cached_property, partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from densekit._io.tables import dates, numerals
from densekit._typing import Array

MISSING = frozenset(
    {"", "?", "NA", "na", "N/A", "n/a", "N/a", "NaN", "nan", "NAN", "-nan", "NaT", "<NA>", r"\N"}
    | {"NULL", "null", "Null", "(null)", "#N/A", "#NA", "#NV", "#DIV/0!", "#VALUE!", "#REF!"}
    | {"#NUM!", "#NAME?", "#NULL!"}
)
# These are missing among numbers or dates, in any letter case. Among words they may be labels.
PLACEHOLDERS = frozenset(
    {"none", "nil", "missing", "unknown", "undefined", "blank", "(blank)", "empty", "tbd"}
    | {"na", "nan", "null", "n.a.", "n.a", "n/d", "n.d.", "k.a.", "not available", "0000-00-00"}
    | {"-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", ".", "..", "...", "*", "??", "???"}
)


def spell(value: Any) -> str:
    """A cell as text. Whole numbers have no point, so that 1 and 1.0 are the same category."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace").strip()
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 2**63:
        return str(int(value))
    return "" if value is None else str(value)


def factorized(column: pd.Series | Array) -> tuple[Array, Array]:
    """Each row's place among the distinct values, or -1; and those values."""
    try:
        codes, distinct = pd.factorize(column)
    except TypeError:  # lists or dictionaries
        codes, distinct = pd.factorize(pd.Series(column).map(str, na_action="ignore"))
    return codes, np.asarray(distinct, dtype=object)


class Cells:
    """`text` has each distinct value that is not missing, and `counts` how often it occurs.

    `numbers` and `dates` have two rows, for the two ways to read a value (a decimal point or comma;
    the day or the month first), with NaN where it cannot be read that way.
    """

    def __init__(self, column: pd.Series | Array) -> None:
        codes, distinct = factorized(column)
        self._all_text = pd.api.types.infer_dtype(distinct) == "string"
        text = np.fromiter(map(str.strip if self._all_text else spell, distinct), object)
        if not all(map(str.isascii, text)):  # an accent may be stored apart from its letter
            text = np.fromiter(map(partial(unicodedata.normalize, "NFC"), text), object)
        present = ~np.fromiter(map(MISSING.__contains__, text), bool)
        self._values = distinct[present]
        self._codes = np.append(np.where(present, present.cumsum() - 1, -1), -1)[codes]
        self.text: Array = text[present]
        self.counts: Array = np.bincount(self._codes + 1, minlength=len(self.text) + 1)[1:]

    def spread(self, values: Array) -> Array:
        """A value for each row, from one for each distinct value. Missing rows get NaN."""
        return np.append(values, np.nan)[self._codes]

    @cached_property
    def numbers(self) -> Array:
        readings = numerals.read(self.text)
        if not self._all_text:  # what a file stores as a number has one reading
            stored = np.array([isinstance(v, Real | Decimal) for v in self._values], bool)
            readings[1, stored] = readings[0, stored]
        return readings

    @cached_property
    def dates(self) -> Array:
        readings = np.full((2, len(self.text)), np.nan)
        if (others := np.isnan(self.numbers).all(axis=0)).any():
            readings[:, others] = dates.read(self.text[others])
        return readings

    @cached_property
    def placeholders(self) -> Array:
        found = np.asarray(np.isnan(self.numbers).all(axis=0))
        found[found] = list(map(PLACEHOLDERS.__contains__, map(str.lower, self.text[found])))
        return found
