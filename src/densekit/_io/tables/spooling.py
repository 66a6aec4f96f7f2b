"""Keeps a large table's columns in a mapped Arrow file, behind an ordinary data frame."""

import mmap
from collections.abc import Iterable
from importlib.util import find_spec

import pandas as pd

from densekit._io import spool


def is_possible() -> bool:
    return find_spec("pyarrow") is not None


def spooled(pieces: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """The pieces have the same columns. Their file goes when the frame is dropped."""
    import pyarrow as pa

    with spool.scratch_file() as file:
        writer = schema = None
        try:
            for piece in pieces:
                table = pa.Table.from_pandas(piece, schema, preserve_index=False, nthreads=1)
                schema = schema or table.schema
                writer = writer or pa.ipc.new_file(file, schema)
                writer.write(table)
            assert writer is not None
            writer.close()
            file.flush()
        except OSError as error:
            raise spool.no_room(error) from None
        mapped = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    pa.default_memory_pool().release_unused()
    table = pa.ipc.open_file(mapped).read_all()
    kinds = {field.type: pd.ArrowDtype(field.type) for field in table.schema}
    kinds |= dict.fromkeys((pa.string(), pa.large_string()), pd.api.types.pandas_dtype("str"))
    return table.to_pandas(types_mapper=kinds.get, ignore_metadata=True)
