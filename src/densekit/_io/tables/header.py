"""Finds where a table starts among its first rows, and whether it starts with names."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from densekit._io.tables import dates, numerals
from densekit._io.tables.cells import MISSING, PLACEHOLDERS
from densekit._io.tables.source import COMMENTS
from densekit._typing import Array

Row = Sequence[str]

_MOST_TITLES = 50
_EXAMINED_ROWS, _EXAMINED_COLUMNS = 50, 200
_MISSING, _WORD, _NUMBER, _DATE = range(4)


def reach(row: Row) -> int:
    """How many cells there are up to the last that is filled."""
    return next((place for place in range(len(row), 0, -1) if row[place - 1]), 0)


def is_comment(row: Row) -> bool:
    return row[0].startswith(COMMENTS) and row[0] not in MISSING


def usual_width(rows: Sequence[Row]) -> int:
    """The commonest number of cells. Rows of one cell count for less, since titles are such."""
    counts = Counter(len(row) for row in [row for row in rows if not is_comment(row)] or rows)
    return max(counts, key=lambda width: counts[width] * (1 if width == 1 else 2))


def find_start(rows: Sequence[Row], lines: Sequence[int], header: bool | None) -> tuple[int, bool]:
    """How many of these rows, none of them empty, are titles; and whether the next has names."""
    width = usual_width(rows)
    usual = [row for row in rows if len(row) == width]
    filled = sorted(_filled(row) for row in usual)[len(usual) // 2]
    used = max(map(reach, usual))
    least = max(filled // 2 + 1, min(2, max(map(_filled, usual))))
    full = [
        place
        for place, row in enumerate(rows[: _MOST_TITLES + 1])
        if reach(row) <= width and len(row) >= used
        if _filled(row) >= least
    ]
    start = full[0] if full else 0
    # Lines such as "Exported:,2024-05-01", or a block set apart, can be as wide as the table.
    for place in full[1:10]:
        above = [rows[earlier] for earlier in full if earlier < place]
        apart = lines[place] > lines[place - 1] + 1
        labels = all(_is_label(row, used) for row in above)
        if (labels or apart) and _heads(rows[place:], above):
            start = place
    verdict = _verdict(rows[start:])
    while start and verdict != "names" and _belongs(rows[start - 1 :], width, header, verdict):
        start -= 1
        if (found := _verdict(rows[start:])) != "unclear" or len(rows[start]) != width:
            verdict = found
    return start, verdict != "data" if header is None else header


def holds_units(rows: Sequence[Row]) -> bool:
    """Whether the first row under a header is units, or a rule of dashes, and not data."""
    if len(rows) < 3:
        return False
    cells, kinds = _examined(rows)
    if all(set(cell) <= set("-=+:") for cell in rows[0]):
        return _filled(rows[0]) > 1
    numeric = (kinds[1:] == _NUMBER).any(axis=0) & (kinds[1:] != _WORD).all(axis=0)
    units = (kinds[0, numeric] == _WORD).sum()
    alone = units > 1 or not any(cells[0, ~numeric])
    return bool(kinds[0].max() == _WORD and 2 * units >= max(numeric.sum(), 1) and alone)


def _heads(rows: Sequence[Row], above: Sequence[Row]) -> bool:
    """Whether the first row is a header, in spite of the full rows above it."""
    words = _kinds(np.array([cell for cell in rows[0] if cell], object)) == _WORD
    named = _filled(rows[0]) >= max(map(_filled, above)) and rows[0] not in above
    return named and bool(words.all()) and len(rows) > 2 and _verdict(rows) == "names"


def _filled(row: Row) -> int:
    return sum(map(bool, row))


def _is_label(row: Row, width: int) -> bool:
    """Whether a row is a comment, or a setting's name and its value."""
    return is_comment(row) or (_filled(row) == 2 and (width > 2 or row[0].endswith(":")))


def _belongs(rows: Sequence[Row], width: int, header: bool | None, below: str) -> bool:
    """Whether the first row, which is short or sparse and has no names below it, is no title."""
    row = rows[0]
    if is_comment(row) or (len(row) == 1 and width > 1):
        return False
    if len(row) != width:  # ragged, which is an error unless it is a header over rows' names
        return (below == "data" and header is not False) or _verdict(rows) == "data"
    if below == "data" and " " not in row[0] and _verdict(rows) != "names":
        return True
    return _filled(row) > 1 or not row[0] or _verdict(rows) == "data"


def _verdict(rows: Sequence[Row]) -> str:
    """Whether the first row is "names" or "data", or it is "unclear", by the columns below it."""
    cells, kinds = _examined(rows)
    top, below, count = kinds[0], kinds[1:], cells.shape[1]
    present = (below != _MISSING).sum(axis=0)
    usual = np.full(count, _WORD)
    for kind in (_NUMBER, _DATE):
        usual[2 * (below == kind).sum(axis=0) > present] = kind
    values = (top >= _NUMBER) & ((top == usual) | (present == 0))
    words = ((top == _WORD) & (usual != _WORD)) | ((top == _DATE) & (usual == _NUMBER))
    repeated = (top == _WORD) & (cells[1:] == cells[0]).any(axis=0)
    measured = sum(not cell.isdigit() for cell in cells[0, values])
    if words.sum() > (measured + (repeated.sum() if values.any() else 0)) / 2:
        return "names"
    if _numbers_as_names(
        list(cells[0, top == _NUMBER]), cells[1:, top == _NUMBER], labelled=bool(top[0] == _WORD)
    ):
        return "names"
    return "data" if values.any() or 2 * repeated.sum() >= max(count, 2) else "unclear"


def _examined(rows: Sequence[Row]) -> tuple[Array, Array]:
    """The top left of the rows, without repeats of a header; and the kind of each cell."""
    first, count = rows[0], min(len(rows[0]), _EXAMINED_COLUMNS)
    body = [row for row in rows[1:_EXAMINED_ROWS] if row != first or len(set(row)) < len(row)]
    cells = np.array([[*row, *[""] * count][:count] for row in (first, *body)], object)
    return cells, _kinds(cells.ravel()).reshape(cells.shape)


def _kinds(text: Array) -> Array:
    kinds = np.where(np.isnan(numerals.read(text)).all(axis=0), _WORD, _NUMBER)
    kinds[[cell in MISSING or cell.lower() in PLACEHOLDERS for cell in text]] = _MISSING
    words = np.flatnonzero(kinds == _WORD)
    kinds[words[~np.isnan(dates.read(text[words])).all(axis=0)]] = _DATE
    return kinds


def _numbers_as_names(names: list[str], below: Array, *, labelled: bool) -> bool:
    """Years in order; the 0, 1, 2 that pandas writes; or 1, 2, 3 after a column's name."""
    if len(names) < 2 or not below.size:
        return False
    year = re.compile(r"(19|20)\d\d")
    if all(map(year.fullmatch, names)) and all(a < b for a, b in pairwise(names)):
        return 2 * numerals.matches(year, below.ravel()).sum() < below.size
    counting = any(names == [str(n + first) for n in range(len(names))] for first in (0, labelled))
    return counting and (len(names) + labelled > 3 or not all(map(str.isdigit, below.ravel())))
