"""Where densekit keeps files, and how it writes them."""

import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path


def cache_directory() -> Path:
    """The folder for compiled kernels and downloaded data sets."""
    return Path(os.environ.get("DENSEKIT_CACHE") or user_cache_path("densekit"))


def check_writable(path: Path) -> None:
    """Raises the `OSError` that writing to `path` would, before any work is spent on it."""
    folder = path.resolve().parent
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder, not a file", str(path))
    if not folder.is_dir():
        raise FileNotFoundError(errno.ENOENT, "There is no such folder", str(path.parent))
    if not os.access(path if _is_stream(path) else folder, os.W_OK):
        raise PermissionError(errno.EACCES, "This cannot be written", str(path))


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


def remove_leftovers(path: Path) -> None:
    """Deletes what a process that was killed while `replacing` that path left beside it."""
    target = path.resolve()
    for leftover in target.parent.glob(f".{glob.escape(target.name[:100])}.{'?' * 12}.tmp"):
        with suppress(OSError):
            leftover.unlink()


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """A path to write, which takes the place of `path` only if the block finishes.

    A link is followed, and an existing file's permissions are kept. A device or a pipe cannot be
    replaced, so it is written directly. If `durable`, the content reaches the disk first.
    """
    check_writable(path)
    if _is_stream(path):
        yield path
        return
    target = path.resolve()
    temporary = target.with_name(f".{target.name[:100]}.{secrets.token_hex(6)}.tmp")
    try:
        yield temporary
        if durable:
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise type(error)(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
