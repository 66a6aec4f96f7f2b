"""Reads one sheet of an xlsx workbook, through openpyxl."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from densekit._io import limits
from densekit._io.tables import grid
from densekit._io.tables.names import folded
from densekit._io.tables.source import Options, Source, flag, optional

_BLOCK_ROWS = 100


def source(file: IO[bytes], path: Path, options: Options) -> Source:
    openpyxl = optional("openpyxl", path)
    with _naming_damage(path):
        size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    limits.check_unpacked(size, file.seek(0, 2), path, limits.MOST_SHEET_BYTES)
    with _naming_damage(path):
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    sheet, notes = _chosen(book.worksheets, options.sheet, path)
    rows = grid.Grid(lambda: _records(sheet, path), path, sheet=True)
    found = grid.source(rows, options.header, f"xlsx, sheet {sheet.title!r}")
    return replace(found, notes=notes + found.notes)


def _chosen(sheets: list[Any], wanted: str | int | None, path: Path) -> tuple[Any, list[str]]:
    """The sheet that was asked for, or else the only one in view that holds a table."""
    if wanted is not None:
        named = [sheet for sheet in sheets if folded(sheet.title) == folded(str(wanted))]
        placed = [sheet for place, sheet in enumerate(sheets) if str(place) == str(wanted)]
        if found := placed if isinstance(wanted, int) else named + placed:
            return found[0], []
        raise ValueError(f"{path} has no sheet {wanted!r}. Its sheets are {_titles(sheets)}.")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    starts = [(sheet, grid.sample(_records(sheet, path), path)) for sheet in visible]
    filled = [sheet for sheet, rows in starts if rows]
    tables = [s for s, rows in starts if sum(sum(map(bool, row)) > 1 for _, row in rows) > 1]
    if not filled:
        raise ValueError(f"{path} is empty.")
    if len(tables := tables or filled) > 1:
        raise ValueError(
            f"{path} has tables in the sheets {_titles(tables)}. Choose one with {flag('sheet')}."
        )
    others = [
        sheet
        for sheet in sheets
        if sheet not in tables and (sheet in filled or sheet not in visible)
    ]
    return tables[0], [f"Read the sheet {tables[0].title!r}, and not {_titles(others)}."] * bool(
        others
    )


def _titles(sheets: list[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)


def _records(sheet: Any, path: Path) -> Iterator[grid.Record]:
    sheet.reset_dimensions()  # some programs state a wrong size
    rows = enumerate(sheet.iter_rows(values_only=True), 1)
    while True:
        with _naming_damage(path):
            block = list(islice(rows, _BLOCK_ROWS))
        if not block:
            return
        for number, values in block:
            row = [str(value) if isinstance(value, bool) else value for value in values]
            while row and row[-1] is None:
                row.pop()
            yield number, row


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    """openpyxl has no error of its own for bad XML, and warns of styles that it does not keep."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is not a sound xlsx workbook ({error}).") from None
