"""Makes a table of rows of cells, as delimited text and spreadsheets both have them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from densekit._io import limits
from densekit._io.tables.cells import spell
from densekit._io.tables.header import find_start, holds_units, is_comment, reach
from densekit._io.tables.names import distinct
from densekit._io.tables.source import Source, counted, flag, piece_rows, shown

Record = tuple[int, list[Any]]  # a row's line, from 1, and its cells

_SAMPLE_ROWS, _SAMPLE_CELLS = 200, 200_000
_MOST_FOOTNOTES = 10
_TOTAL = re.compile(r"(?i)(grand )?totals?:?")


@dataclass(frozen=True)
class Grid:
    """Each call of `records` starts from the top. A `sheet` leaves out a row's last empty cells."""

    records: Callable[[], Iterator[Record]]
    path: Path
    sheet: bool = False

    @property
    def unit(self) -> str:
        return "row" if self.sheet else "line"


def sample(records: Iterable[Record], path: Path) -> list[Record]:
    """The first rows that are not empty, as text."""
    rows: list[Record] = []
    for line, row in records:
        limits.check_columns(len(row), path)
        if any(cells := list(map(spell, row))):
            rows.append((line, cells))
            if len(rows) >= max(5, min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(row))):
                break
    return rows


def source(grid: Grid, header: bool | None, description: str) -> Source:
    if not (first := sample(grid.records(), grid.path)):
        raise ValueError(f"{grid.path} is empty.")
    rows = [row for _, row in first]
    if grid.sheet:
        width = max(map(reach, rows))
        rows = [[*row, *[""] * width][:width] for row in rows]
    start, named = find_start(rows, [line for line, _ in first], header)
    notes = []
    if start:
        title = next(filter(None, rows[0]))
        notes.append(f"Skipped {counted(start, grid.unit)} above the table, from {shown(title)}.")
    top, body = rows[start], rows[start + 1 :]
    given = [" ".join(name.split()) for name in top] if named else [""] * len(top)
    given[0] = re.sub(r"^# (?=\S+$)", "", given[0])  # as numpy.savetxt writes it
    line = first[start][0] + named
    if named and holds_units(body):
        line = first[start + 1][0] + 1
        notes.append(f"Skipped {grid.unit} {line - 1:,}, which has units or a rule and no data.")
    if named and _has_row_names(top, body):
        given.insert(0, "")
        notes.append("The header is one name short, so the first column has the rows' names.")
    names = distinct(given)
    if renamed := [
        new for old, new in zip(given, names, strict=True) if old and len(new) > len(old)
    ]:
        notes.append(f"Renamed {counted(len(renamed), 'repeated name')}, such as {renamed[0]!r}.")
    least = (
        reach(given) if named else max(map(reach, [top, *(r for r in body if len(r) == len(top))]))
    )
    layout = _Body(grid, names, least, line, top if named else None)
    return Source(
        layout.pieces,
        description + ", no header" * (not named),
        notes,
        has_header=named,
        unnamed=frozenset(_unnamed(given, names, rows[start:], named)),
    )


def _has_row_names(top: list[str], body: list[list[str]]) -> bool:
    """R writes no name for its first column."""
    longer = all(len(row) == len(top) + 1 for row in body) and any(row[-1] for row in body)
    names = [row[0] for row in body]
    numbers = [int(name) for name in names if re.fullmatch(r"-?[0-9]{1,18}", name)]
    return longer and len(set(names)) == len(names) > 1 and numbers == sorted(numbers)


def _unnamed(given: list[str], names: list[str], rows: list[list[str]], named: bool) -> list[str]:
    """With no header, a column between others keeps its place even if it is empty."""
    if named:
        return [name for written, name in zip(given, names, strict=True) if not written]
    left = min(len(row) - reach(row[::-1]) for row in rows)
    return names[:left] + names[max(map(reach, rows)) :]


@dataclass(frozen=True)
class _Body:
    """The rows of data, from the line `start`.

    A row needs `least` cells, and any beyond the `names` must be empty.
    """

    grid: Grid
    names: list[str]
    least: int
    start: int
    header: list[str] | None

    def pieces(self, notes: list[str]) -> Iterator[pd.DataFrame]:
        rows = self._rows(notes)
        while block := list(islice(rows, piece_rows(len(self.names)))):
            cells = np.empty((len(block), len(self.names)), object)
            cells[:] = block
            yield pd.DataFrame(cells, columns=self.names, dtype=object, copy=False)

    def _rows(self, notes: list[str]) -> Iterator[list[Any]]:
        skipped, first = Counter[str](), dict[str, int]()

        def skip(what: str, line: int) -> None:
            skipped[what] += 1
            first.setdefault(what, line)

        width = len(self.names)
        for line, row in self._without_footer(self._filled(skip), skip):
            yield row if len(row) == width else self._fitted(line, row)
        for what, count in skipped.items():
            where = f"{'the first ' * (count > 1)}at {self.grid.unit} {first[what]:,}"
            notes.append(f"Skipped {counted(count, what)}, {where}.")

    def _filled(self, skip: Callable[[str, int], None]) -> Iterator[tuple[int, list[Any], bool]]:
        """The rows that hold something, each with whether an empty one is above it."""
        header, width = self.header, len(self.names)
        blank: range = range(0)  # lines with no cells, which are not rows if they end the file
        gap = False
        for line, row in self.grid.records():
            if line < self.start:
                continue
            if not row:
                blank, gap = range(blank.start if blank else line, line + 1), True
                continue
            for empty in blank:
                skip("empty row", empty)
            blank = range(0)
            lead = spell(row[0])
            if not lead and not any(map(spell, row)):
                skip("empty row", line)
                gap = True
            elif header and lead == header[0] and self._is_header(row):
                skip("repeated header", line)
            elif (
                len(row) != width
                and not self.grid.sheet
                and is_comment([lead])
                and (len(row) == 1 or lead.startswith(("# ", "// ")))
            ):
                skip("comment", line)
            else:
                yield line, row, gap
                gap = False

    def _is_header(self, row: list[Any]) -> bool:
        cells, header = list(map(spell, row)), self.header or []
        return reach(header) > 1 and cells[: reach(cells)] == header[: reach(header)]

    def _without_footer(
        self, rows: Iterator[tuple[int, list[Any], bool]], skip: Callable[[str, int], None]
    ) -> Iterator[Record]:
        """Holds back what would be totals or footnotes, until a row of data follows."""
        held: list[Record] = []
        totals = 0
        for place, (line, row, gap) in enumerate(rows):
            total = (
                isinstance(row[0], str) and len(row[0]) < 20 and _TOTAL.fullmatch(row[0].strip())
            )
            totals += bool(total)
            footer = (total and totals == 1) or ((gap or held) and self._is_footnote(row))
            if footer and place and self.least > 1 and len(held) < _MOST_FOOTNOTES:
                held.append((line, row))
                continue
            if held:
                yield from held
                held = []
            yield line, row
        for line, _ in held:
            skip("footer row", line)

    def _is_footnote(self, row: list[Any]) -> bool:
        filled = list(filter(None, map(spell, row)))
        sentence = " " in filled[0] and any(map(str.isalpha, filled[0]))
        if len(row) < self.least:
            return sentence and len(filled) <= self.least // 2
        return sentence and len(filled) == 1 and (self.least > 2 or ":" in filled[0])

    def _fitted(self, line: int, row: list[Any]) -> list[Any]:
        width, sheet = len(self.names), self.grid.sheet
        if (sheet or len(row) >= self.least) and not any(map(spell, row[width:])):
            return [*row, *[None] * width][:width]
        where = f"{self.grid.unit.title()} {line:,} of {self.grid.path}"
        model = "the header" if self.header else f"{self.grid.unit} {self.start:,}"
        advice = "" if sheet else f" Correct or quote its cells, or give {flag('separator')}."
        raise ValueError(
            f"{where} has {counted(len(row), 'cell')}, but {model} has {width:,}. It starts with "
            f"{shown(spell(row[0]))}.{advice}"
        )
