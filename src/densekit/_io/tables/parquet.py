"""Reads Parquet files, through pyarrow."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pandas as pd

from densekit._io import limits
from densekit._io.tables.names import distinct
from densekit._io.tables.source import Source, optional, piece_rows


def source(file: IO[bytes], path: Path) -> Source:
    arrow = optional("pyarrow", path)
    with _naming_damage(arrow, path):
        reader = optional("pyarrow.parquet", path).ParquetFile(file, pre_buffer=False)
        facts, names = reader.metadata, reader.schema_arrow.names
        size = sum(facts.row_group(i).total_byte_size for i in range(facts.num_row_groups))
    limits.check_columns(facts.num_columns, path)
    limits.check_unpacked(size, file.seek(0, 2), path, sys.maxsize)  # it is read in pieces
    kept = [place for place, name in enumerate(names) if not name.startswith("__index_level_")]

    # A number takes a fraction of the memory that a cell of text does.
    plain = all(map(arrow.types.is_primitive, reader.schema_arrow.types))
    rows = piece_rows(facts.num_columns) * (6 if plain else 1)

    def pieces(notes: list[str]) -> Iterator[pd.DataFrame]:
        with _naming_damage(arrow, path):
            for batch in reader.iter_batches(rows, use_threads=False):
                table = arrow.Table.from_batches([batch]).select(kept)
                while any(map(arrow.types.is_struct, table.schema.types)):
                    table = table.flatten()
                labels = distinct([name.strip() for name in table.column_names])
                columns = (_column(arrow, column) for column in table.columns)
                yield pd.DataFrame(dict(zip(labels, columns, strict=True)), copy=False)

    notes = ["Left out the index that pandas saved."] * (len(kept) < len(names))
    return Source(pieces, "Parquet", notes, shape=(facts.num_rows, len(kept)))


def _column(arrow: Any, column: Any) -> pd.Series:
    """Numbers and times keep their type. All else is raw cells, to be read as a CSV file's are."""
    if arrow.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if arrow.types.is_timestamp(column.type):
        return column.cast(arrow.timestamp("us", column.type.tz), safe=False).to_pandas()
    if arrow.types.is_nested(column.type):
        return pd.Series([None if v is None else str(v) for v in column.to_pylist()], dtype=object)
    values = column.to_pandas()
    return values.astype(object) if values.dtype.kind == "b" else values


@contextmanager
def _naming_damage(arrow: Any, path: Path) -> Iterator[None]:
    try:
        yield
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path} is not a sound Parquet file ({str(error).strip()}).") from None
