"""Keeps large arrays in files, whose pages the system can drop, rather than in memory."""

import math
import mmap
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from densekit._io.files import cache_directory
from densekit._typing import Array

#: An array of this size is mapped from its file, and what is made from it goes to a file too.
LARGE_BYTES = 256 << 20
_PIECE_BYTES = 16 << 20


def is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def is_large(size: int) -> bool:
    return size >= LARGE_BYTES


def scratch_file() -> Any:
    """A file with no name, beside the cache: the system's temporary folder may be memory."""
    with suppress(OSError):
        cache_directory().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_directory())
    return tempfile.TemporaryFile()


def no_room(error: OSError) -> OSError:
    advice = f"{error.strerror}, for a working copy of the data. Set DENSEKIT_CACHE to another disk"
    return OSError(error.errno, advice, str(cache_directory()))


def assembled(shape: tuple[int, ...], dtype: Any, rows_of: Callable[[slice], Array]) -> Array:
    """An array made a few rows at a time. A large one lies in a file, until it is dropped."""
    row_bytes = math.prod(shape[1:]) * np.dtype(dtype).itemsize
    if not is_large(shape[0] * row_bytes):
        return np.ascontiguousarray(rows_of(slice(0, shape[0])), dtype)
    rows = max(1, _PIECE_BYTES // row_bytes)
    with scratch_file() as file:
        for first in range(0, shape[0], rows):
            piece = np.ascontiguousarray(rows_of(slice(first, first + rows)), dtype)
            try:  # written and not mapped, so that a full disk is an error and not a crash
                file.write(piece.data)
                file.flush()
            except OSError as error:
                raise no_room(error) from None
        return np.asarray(np.memmap(file, dtype, "r", shape=shape))
