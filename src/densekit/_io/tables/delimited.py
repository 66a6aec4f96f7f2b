"""Reads CSV and its relatives, and finds their separator and their way of quoting."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from densekit._io import limits
from densekit._io.tables import grid, numerals
from densekit._io.tables.header import is_comment, usual_width
from densekit._io.tables.source import SEPARATORS, Options, Source
from densekit._io.tables.text import Text

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 300, 1 << 20
_DECLARED = re.compile(r'"?sep=(.)"?[,;]*\s*', re.IGNORECASE)  # Excel's first line
_COMMA_NUMBER = re.compile(r"\s*[-+]?[\d.]+(,\d+)?\s*")
_UNSPLIT = re.compile(r'[;\t|"]|[^\d\s],|,[^\d\s]')


@dataclass(frozen=True)
class Dialect:
    """A space as the separator stands for any run of spaces and tabs."""

    separator: str
    quote: str = '"'
    escape: str | None = None

    def reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        if self.separator == " ":
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        return csv.reader(
            lines,
            delimiter=self.separator,
            quotechar=self.quote,
            escapechar=self.escape,
            skipinitialspace=True,
            strict=strict,
        )

    def quotes_pair(self, lines: Iterable[str]) -> bool:
        """Whether each quoted cell is closed, and ends there but for spaces."""
        if self.separator != " ":
            lines = (re.sub(f"{self.quote} +", self.quote, line) for line in lines)
        try:
            list(self.reader(lines, strict=True))
        except csv.Error:
            return False
        return True


def source(text: Text, options: Options) -> Source:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MOST_LINE_CHARACTERS))
    lines = _first_lines(text)
    declared = _DECLARED.fullmatch(lines[0]) if lines else None
    skipped = int(bool(declared))
    separator = options.separator or (declared[1] if declared else None)
    separator = separator or ("\t" if options.format == "tsv" else _separator(lines, options))
    dialect = _dialect(lines[skipped:], separator)
    words = {mark: word for word, mark in SEPARATORS.items()}
    parts = (
        ["CSV"]
        if separator == ","
        else [
            "CSV",
            f"separated by {words[separator]}s"
            if separator in words
            else f"separated by {separator!r}",
        ]
    )
    rows = grid.Grid(
        lambda: islice(_records(text.lines(), dialect, text.path), skipped, None), text.path
    )
    found = grid.source(rows, options.header, text.describe(*parts))
    # Semicolons are the custom where the comma marks decimals, but not only there.
    return replace(found, notes=text.notes + found.notes, decimal=None if separator == ";" else ".")


def _records(lines: Iterator[str], dialect: Dialect, path: Path) -> Iterator[grid.Record]:
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line
        taken.append("")  # a row that asks for more than the last line has an open quote

    number = 1
    try:
        for row in dialect.reader(feed()):
            # A stray quote would swallow the rows up to the next one.
            if len(taken) > 1 and not dialect.quotes_pair(taken):
                raise csv.Error
            if dialect.separator == " " and row[:1] == ["#"]:  # a comment's mark is not a cell
                row[:2] = [" ".join(row[:2])]
            yield number, [] if len(row) == 1 and not taken[0].strip(" \t\r\n\x1a") else row
            number += len(taken)
            taken.clear()
    except csv.Error:
        raise ValueError(
            f"Line {number:,} of {path} opens a quote that is not closed at the end of a cell. "
            "Close it, or remove it."
        ) from None


def _first_lines(text: Text) -> list[str]:
    lines: list[str] = []
    size = 0
    for line in text.lines():
        if line.strip() or not lines:
            lines.append(line)
            size += len(line)
        if len(lines) == _SAMPLE_LINES or (size > _SAMPLE_CHARACTERS and len(lines) > 2):
            break
    return lines


def _dialect(lines: list[str], separator: str) -> Dialect:
    usual, joined = Dialect(separator), "".join(lines)
    if '\\"' in joined and separator != "\\":
        escaped = Dialect(separator, escape="\\")
        if sum(escaped.quotes_pair([line]) - usual.quotes_pair([line]) for line in lines) > 0:
            return escaped
    mark = re.escape(separator)
    if separator != "'" and not re.search(rf'(?m)(^|{mark}) *"', joined):
        single, cell = Dialect(separator, "'"), re.compile(rf"(^|{mark}) *'[^']*' *({mark}|\r?$)")
        if any(map(cell.search, lines)) and all(single.quotes_pair([line]) for line in lines):
            return single
    return usual


def _separator(lines: list[str], options: Options) -> str:
    """The one that gives the most rows of one width, and then leaves the cleanest cells."""
    filled = [line for line in lines if line.strip()]
    if filled and all(map(_COMMA_NUMBER.fullmatch, filled[1:])) and "," in "".join(filled[1:]):
        one_name = not any(mark in filled[0] for mark in ",;\t|#")
        if one_name or options.decimal == ",":  # one column, with decimal commas
            return ";"
    scores = {mark: _score(_rows(filled, mark), mark) for mark in "\t;|,"}
    best = max(scores, key=scores.__getitem__)
    if _score(_rows(filled, " "), " ") > scores[best] and _spaces_divide(filled, scores[best][0]):
        return " "
    return best if scores[best][0] else max(",;\t|", key="".join(filled[:1]).count)


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(row for row in _dialect(lines, separator).reader(lines) if row)
    return [row for row in rows if not is_comment(row)] or rows


def _score(rows: list[list[str]], separator: str) -> tuple[int, float]:
    if not rows or (width := usual_width(rows)) == 1:
        return 0, 0
    even = [row for row in rows if len(row) == width]
    # The header may lack a closing separator, or the name of the first column.
    above = rows[max(rows.index(even[0]) - 1, 0)]
    cells = [cell for row in even[:20] for cell in row[:100]]
    unsplit = sum(bool(_UNSPLIT.search(cell)) for cell in cells) / len(cells)
    return len(even) + (len(above) == width - 1 > 1), -unsplit - (separator == " ")


def _spaces_divide(lines: list[str], rival: int) -> bool:
    """Words have spaces too, so the cells must often be numbers and hold no other separator."""
    cells = np.array([cell for row in _rows(lines, " ")[-20:] for cell in row[:100]], object)
    numbers = ~np.isnan(numerals.read(cells)).all(axis=0)
    if rival and any(re.search(r"[;|]|,$|^,", cell) for cell in cells):
        return False
    if 2 * rival > len(lines) and any("\t" in line for line in lines):
        return False
    rows = _rows(lines, " ")
    even = len(set(map(len, rows[1:]))) == 1 and len(rows[0]) > max(len(rows[1]) - 2, 1)
    return bool(2 * numbers.mean() > 1 or (numbers.any() and even))
