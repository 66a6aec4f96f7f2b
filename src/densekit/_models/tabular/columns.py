"""What each column of a table is, and where it is in another table."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array

from densekit._io.limits import MOST_COLUMNS
from densekit._io.tables import values
from densekit._io.tables.source import listed
from densekit._models import inputs
from densekit._typing import Array

#: The kinds that a model uses, each with the type that a reader should give it.
USED = {"number": "number", "category": "text", "date": "date"}
_LEFT_OUT = {
    "identifier": "as identifiers",
    "text": "as free text",
    "constant": "as they never vary",
    "ignore": "as asked",
}
#: With fewer rows than this, that values differ says nothing.
_ENOUGH_ROWS = 20
#: Text with no more values than this is a category, whatever they look like.
_FEW_VALUES = 10


class Unfamiliar(UserWarning):
    """Some cells held what training never saw. `counts` has their number in each column."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__(counts)
        self.counts = counts

    def __str__(self) -> str:
        some = ", ".join(f"{count:,} in {name!r}" for name, count in self.counts.most_common(8))
        return (
            "Cells count as unknown if they hold a category that training never saw, or cannot be "
            f"read as their column's kind. Here that is {self.counts.total():,} in all: "
            f"{some}{', ...' * (len(self.counts) > 8)}."
        )


def as_frame(X: Any) -> tuple[pd.DataFrame, bool]:
    """A frame whose columns are named by text, and whether X gave names other than their places."""
    if not isinstance(X, pd.DataFrame) and hasattr(X, "columns") and hasattr(X, "to_pandas"):
        X = X.to_pandas()
    named = isinstance(X, pd.DataFrame) and list(X.columns) != list(range(X.shape[1]))
    if not isinstance(X, pd.DataFrame):
        X = inputs.to_host(X, "X")
        mixed = isinstance(X, list | tuple)  # which NumPy would turn wholly to text
        X = check_array(X, dtype=object if mixed else None, ensure_all_finite=False)
        X = pd.DataFrame(X).infer_objects()
    if not X.size:
        raise ValueError(f"X is empty: it has {X.shape[0]} rows and {X.shape[1]} columns.")
    if X.shape[1] > MOST_COLUMNS:
        raise ValueError(f"X has {X.shape[1]:,} columns, but the most is {MOST_COLUMNS:,}.")
    names = pd.Index([str(name) for name in (X.columns if named else range(X.shape[1]))])
    return X.set_axis(names, axis=1), named


def distinct(frame: pd.DataFrame) -> pd.DataFrame:
    if (names := frame.columns).has_duplicates:
        raise ValueError(f"X has two columns named {names[names.duplicated()][0]!r}.")
    return frame


def taken(frame: pd.DataFrame, rows: Array) -> pd.DataFrame:
    """Some rows, in rising order. Asked for all at once, Arrow would join each column's pieces."""
    step = max(1, 4_000_000 // frame.shape[1])
    if len(frame) <= step:
        return frame.iloc[rows]
    parts = np.split(rows, np.searchsorted(rows, range(step, len(frame), step)))
    return pd.concat(
        frame.iloc[i * step : (i + 1) * step].iloc[part % step] for i, part in enumerate(parts)
    )


def is_spelt(column: pd.Series) -> bool:
    """Whether a file would hold it as something other than plain numbers or dates."""
    return column.dtype.kind not in "iufM" or values.zone_of(column) is not None


def matched(given: Sequence[str], wanted: Sequence[str], who: str) -> list[str]:
    """For each wanted name, that very one, or else the one that differs only in case or spaces."""
    exact, loose = set(given), dict[str, list[str]]()
    for name in exact.difference(wanted):
        loose.setdefault(name.strip().casefold(), []).append(name)
    found = [[n] if n in exact else loose.get(n.strip().casefold(), []) for n in wanted]
    for name, matches in zip(wanted, found, strict=True):
        if len(matches) > 1:
            raise ValueError(f"The columns {sorted(matches)} could each be {name!r}.")
        if not matches:
            near = get_close_matches(name, sorted(exact.difference(wanted)), 3)
            hint = f" The nearest names are {', '.join(map(repr, near))}." if near else ""
            raise ValueError(f"The column {name!r}, which {who}, is missing.{hint}")
    return [matches[0] for matches in found]


def _names_an_identifier(name: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][a-z]*", name)
    last = words[-1].lower() if words else ""
    return last in ("id", "uuid", "guid") or bool(
        re.fullmatch(r"(?i)index|key|#|no\.?|row[ _]?(number|no|name)?s?|unnamed: 0", name.strip())
    )


def kind_of(name: str, column: pd.Series, most: int) -> str:
    """`column` has been `typed`. It is an identifier if it counts up to about `most`, or less."""
    present = column.dropna()
    count, rows = present.nunique(), len(present)
    if count + (rows < len(column)) < 2:
        return "constant"
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return "date"
    varied = rows >= _ENOUGH_ROWS and count > rows / 2
    if column.dtype.kind in "biufm":
        numbers = values.as_numbers(present)[0]
        whole = column.dtype.kind != "m" and (numbers == np.round(numbers)).all()
        if whole and _names_an_identifier(name):
            return "identifier" if varied else "category"
        counts = whole and varied and count == rows and numbers.min() in range(10)
        dense = counts and np.ptp(numbers) < 1.5 * most and present.is_monotonic_increasing
        return "identifier" if dense else "number"
    if count > _FEW_VALUES and _are_amounts(present.iloc[:2000]):
        return "number"
    if varied and present.iloc[:2000].astype(str).str.count(r"\s+").mean() >= 2:
        return "text"
    return (
        "identifier"
        if varied and (count > 0.9 * rows or _names_an_identifier(name))
        else "category"
    )


def _are_amounts(text: pd.Series) -> bool:
    """Times, or measurements with a few such as "<0.1". Whole numbers kept as text are codes."""
    numbers, strays = values.as_numbers(text)
    whole = text.astype(str).str.fullmatch(r"\d+").sum()
    return bool(strays <= 0.2 * len(text) and whole < 0.9 * np.isfinite(numbers).sum())


def notes_on(kinds: dict[str, str]) -> list[str]:
    notes = []
    for kind, reason in _LEFT_OUT.items():
        if names := [name for name in kinds if kinds[name] == kind]:
            notes.append(f"Left out {reason}: {listed(names)}.")
    return notes
