"""Reads IDX, NPY and NPZ files, plain or gzipped. Content decides the kind, not the name."""

import gzip
import io
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

import numpy as np

from densekit._io import limits, spool
from densekit._typing import Array

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_PIECE_BYTES = 16 << 20
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tokenize.TokenError)


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array in an IDX or NPY file, or those in an NPZ file by name."""
    try:
        with open_unpacked(path) as file:
            magic = file.read(6)
            file.seek(0)
            if reader := _reader(magic):
                return reader(file)
    except DAMAGE as error:
        raise ValueError(f"{path} is truncated or damaged ({error}).") from None
    except ValueError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    raise ValueError(f"{path} is {'not an IDX, NPY or NPZ file' if magic else 'empty'}.")


def holds_arrays(path: Path) -> bool:
    """Whether a file starts as an IDX, NPY or NPZ file does."""
    with suppress(OSError, *DAMAGE), open_unpacked(path) as file:
        return _reader(file.read(6)) is not None
    return False


def _reader(magic: bytes) -> Callable[[IO[bytes]], Array | dict[str, Array]] | None:
    if magic.startswith((b"PK\3\4", b"PK\5\6")):
        return _read_npz
    if magic == b"\x93NUMPY":
        return _read_npy
    # A model file starts with its header's length, whose fourth byte is zero.
    is_idx = len(magic) > 3 and magic[:2] == b"\0\0" and magic[2] in _IDX_TYPES and magic[3]
    return _read_idx if is_idx else None


def open_unpacked(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


def _read_values(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """Reads in pieces, so that a header's claim takes no memory until the data bears it out.

    A large plain file is mapped instead, and cannot be changed.
    """
    size = math.prod(shape) * dtype.itemsize
    plain = isinstance(file, io.BufferedReader) and dtype.isnative and spool.is_large(size)
    if plain and os.fstat(file.fileno()).st_size == file.tell() + size:
        return np.asarray(np.memmap(file, dtype, "r", file.tell(), math.prod(shape)))
    if size > limits.MOST_BYTES:
        raise ValueError(
            f"its header gives the shape {shape}, which is {size:,} bytes, and the limit is "
            f"{limits.MOST_BYTES >> 30} GiB."
        )
    content = bytearray()
    while piece := file.read(min(_PIECE_BYTES, size + 1 - len(content))):
        content += piece
    if len(content) < size:
        raise ValueError(
            f"it is truncated. Its header gives the shape {shape}, which is {size:,} bytes, but "
            f"{len(content):,} follow."
        )
    if len(content) > size:
        raise ValueError(f"it has more data than the shape {shape} in its header.")
    return np.frombuffer(content, dtype).astype(dtype.newbyteorder("="), copy=False)


def _read_idx(file: IO[bytes]) -> Array:
    header = file.read(4)
    sizes = file.read(4 * header[3])
    if len(sizes) < 4 * header[3]:
        raise ValueError("it is truncated inside its header.")
    shape = tuple(np.frombuffer(sizes, ">u4").tolist())
    return _read_values(file, shape, np.dtype(_IDX_TYPES[header[2]])).reshape(shape)


def _read_npy(file: IO[bytes]) -> Array:
    npy = np.lib.format
    first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, by_columns, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which could run code. Save numbers or fixed-width "
            "text instead, for example with array.astype(str)."
        )
    return _read_values(file, shape, dtype).reshape(shape, order="F" if by_columns else "C")


def _read_npz(file: IO[bytes]) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if name.endswith(".npy") and not name.startswith("__MACOSX/"):
                    with archive.open(name) as member:
                        arrays[Path(name).stem] = _read_npy(member)
    except (RuntimeError, OSError) as error:  # encrypted, an unknown compression, a wild offset
        raise ValueError(f"it is a zip file that cannot be unpacked ({error}).") from None
    if not arrays:
        raise ValueError("it is a zip file with no NPY arrays in it.")
    if {"data", "format", "shape"} <= arrays.keys():
        raise ValueError(
            "it is a SciPy sparse matrix. Load it with scipy.sparse.load_npz, and pass it to `fit`."
        )
    return arrays
