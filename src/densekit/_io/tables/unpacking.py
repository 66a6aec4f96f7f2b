"""Takes a file out of its compression, which is known by its first bytes."""

import bz2
import errno
import gzip
import lzma
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from densekit._io import limits
from densekit._io.arrays import DAMAGE
from densekit._io.tables.source import optional

_BLOCK_BYTES = 1 << 20
_DOCUMENTS = re.compile(r"(?i)(readme|licen[cs]e).*|.*\.(md|pdf|html|names)")


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """The content, as a file that can be read many times.

    What is compressed or comes down a pipe is copied to a temporary file, so its size and its
    soundness are known before a row is read.
    """
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        size = file.seek(0, 2)
        with _naming_damage(path):
            content = _opened(file, size, path)
        if content is not file:
            file = stack.enter_context(tempfile.TemporaryFile())
            with _naming_damage(path), content:
                while block := content.read(_BLOCK_BYTES):
                    limits.check_unpacked(file.tell() + len(block), size, path)
                    file.write(block)
        file.seek(0)
        yield file


def beginning(path: Path, count: int) -> bytes:
    """The first bytes of the content."""
    with path.open("rb") as file, _naming_damage(path):
        return _opened(file, file.seek(0, 2), path).read(count)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, lzma.LZMAError, OSError, RuntimeError) as error:
        # A full disk is not the file's fault, but a seek to before its start is.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise ValueError(f"{path} is truncated or damaged ({error}).") from None


def _opened(file: IO[bytes], size: int, path: Path) -> Any:
    file.seek(0)
    magic = file.read(10)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P)", magic):
        return bz2.open(file)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.open(file)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        return optional("pyarrow", path).CompressedInputStream(file, "zstd")
    if magic.startswith((b"PK\3\4", b"PK\5\6")):
        return _member(file, size, path)
    return file


def _member(file: IO[bytes], size: int, path: Path) -> IO[bytes]:
    """The one table in a zip file. A workbook is a zip file too, and is left as it is."""
    archive = zipfile.ZipFile(file)
    names = archive.namelist()
    if {"[Content_Types].xml", "mimetype"} & set(names) or any(n.endswith(".npy") for n in names):
        file.seek(0)
        return file
    names = [name for name in names if not re.search(r"(^|/)(\.[^/.]|__MACOSX/)|/$", name)]
    names = [name for name in names if not _DOCUMENTS.fullmatch(PurePosixPath(name).name)] or names
    if len(names) != 1:
        held = ", ".join(names[:10]) or "no file"
        raise ValueError(f"{path} is a zip file that holds {held}. Unpack it, and name one table.")
    member = archive.getinfo(names[0])
    if member.flag_bits & 1:
        raise ValueError(f"{path} is a zip file with a password. Unpack it first.")
    limits.check_unpacked(member.file_size, size, path)
    return archive.open(member)
