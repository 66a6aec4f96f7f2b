"""Reads a table file, whole or in pieces."""

import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import pandas as pd

from densekit._io import limits, spool
from densekit._io.tables import delimited, formats, parquet, records, spooling, unpacking, workbook
from densekit._io.tables.formats import is_table
from densekit._io.tables.names import find_column
from densekit._io.tables.source import Options, Source, Table
from densekit._io.tables.survey import Choice, Survey
from densekit._io.tables.text import Text

__all__ = ["Options", "Table", "find_column", "is_table", "read", "read_table", "stream"]


def read_table(
    path: str | os.PathLike[str],
    *,
    separator: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    sheet: str | int | None = None,
    format: str | None = None,
) -> pd.DataFrame:
    """Read a CSV, TSV, Parquet, xlsx, JSON Lines, LIBSVM or ARFF file, plain or compressed.

    Whatever is not given is found from the content. If the content leaves it in doubt, a
    `ValueError` names the argument that settles it.

    Parameters
    ----------
    path : str or path
    separator : str, optional
        One character, or "comma", "semicolon", "tab", "pipe" or "space".
    encoding : str, optional
        Such as "utf-8" or "cp1252".
    header : bool, optional
        Whether the table starts with its columns' names. If not, they are "0", "1" and so on.
    decimal : {".", ","}, optional
        The decimal mark, for numbers such as 1,234.
    day_first : bool, optional
        Whether 01/02/2024 is in February.
    sheet : str or int, optional
        A workbook's sheet, by its name or its index from 0.
    format : {"csv", "tsv", "parquet", "xlsx", "jsonl", "libsvm", "arff"}, optional

    Returns
    -------
    pandas.DataFrame
        Columns of numbers, dates and text. `attrs["description"]` says how the file was read.
        `attrs["notes"]` lists what was skipped, changed or guessed, which is also a warning.
    """
    options = Options(separator, encoding, header, decimal, day_first, sheet, format)
    table = read_frame(Path(path).expanduser(), options, stacklevel=3)
    table.frame.attrs |= {"description": table.description, "notes": table.notes}
    return table.frame


def read_frame(path: Path, options: Options, stacklevel: int, *, spools: bool = False) -> Table:
    """For callers in Python: the frame holds every column, and the notes are a warning."""
    table = read(path, options, spools=spools)
    if table.matrix is not None:
        raise ValueError(
            f"{path} has indices up to {table.matrix.shape[1] - 1:,}, which is too wide for a data "
            "frame. Read it as a sparse matrix with sklearn.datasets.load_svmlight_file."
        )
    if table.notes:
        warnings.warn(f"{path}: {' '.join(table.notes)}", stacklevel=stacklevel)
    return table


def read(
    path: Path, options: Options, kinds: Mapping[str, str] | None = None, *, spools: bool = False
) -> Table:
    """The whole table. `kinds` makes a column a "number", a "date" or "text", by its name.

    If it `spools`, a large one is kept in a file.
    """
    spools = spools and spooling.is_possible()
    with unpacking.unpacked(path) as file:
        if (format := formats.find(file, path, options)) == "libsvm":
            from densekit._io.tables import libsvm  # slow to import

            return libsvm.read(Text(file, path, options.encoding), kinds or {})
        source = _source(file, path, format, options)
        if not spools:
            limits.check_cells(*source.shape, path)
        survey, notes = Survey(path, source, options, kinds or {}), list(source.notes)
        # Each piece is converted by what is known so far, which is seldom overturned.
        frames, used, is_spooled = list[pd.DataFrame](), [], False
        for piece in source.pieces(notes):
            rows, width = survey.rows + len(piece), piece.shape[1]
            is_spooled = spools and spool.is_large(4 * max(rows, source.shape[0]) * width)
            cells = survey.add(piece)
            if is_spooled:
                frames.clear()
                continue
            limits.check_cells(rows, width, path)
            used.append(survey.choices())
            frames.append(survey.convert(piece, cells, used[-1]))
        choices = survey.settle()
        if is_spooled:
            frame = spooling.spooled(_settled(source, survey, choices))
        else:
            stale = [place for place, early in enumerate(used) if early != choices]
            for place, piece in zip(
                range(max(stale, default=-1) + 1), source.pieces([]), strict=False
            ):
                if used[place] != choices:
                    frames[place] = survey.convert(piece, survey.examine(piece), choices)
            frame = survey.finish(pd.concat(frames, ignore_index=True), choices)
    notes += survey.notes(choices)
    description, habits = survey.description(choices), survey.habits(choices)
    return Table(frame, notes, description, source.has_header, habits=habits, is_spooled=is_spooled)


def _settled(
    source: Source, survey: Survey, choices: Mapping[str, Choice]
) -> Iterator[pd.DataFrame]:
    for piece in source.pieces([]):
        yield survey.finish(survey.convert(piece, survey.examine(piece), choices), choices)


def stream(path: Path, options: Options, kinds: Mapping[str, str] | None = None) -> Iterator[Table]:
    """The rows that `read` gives, in pieces. The first piece has all the notes.

    The file is read twice, so that all pieces are typed alike and an error precedes the first.
    """
    with unpacking.unpacked(path) as file:
        if (format := formats.find(file, path, options)) == "libsvm":
            from densekit._io.tables import libsvm

            yield from libsvm.stream(Text(file, path, options.encoding), kinds or {})
            return
        source = _source(file, path, format, options)
        survey, notes = Survey(path, source, options, kinds or {}), list(source.notes)
        for piece in source.pieces(notes):
            survey.add(piece)
        choices = survey.settle()
        notes += survey.notes(choices)
        description = survey.description(choices)
        for frame in _settled(source, survey, choices):
            yield Table(frame, notes, description, source.has_header)
            notes = []


def _source(file: IO[bytes], path: Path, format: str, options: Options) -> Source:
    if format == "parquet":
        return parquet.source(file, path)
    if format == "xlsx":
        return workbook.source(file, path, options)
    text = Text(file, path, options.encoding)
    if format == "arff":
        from densekit._io.tables import arff  # slow to import

        return arff.source(text)
    return records.source(text) if format == "jsonl" else delimited.source(text, options)
