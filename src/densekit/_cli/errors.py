"""The errors that a command reports in one line, with no traceback."""

from densekit._engines.base import DeviceError

EXPECTED = (ValueError, OSError, MemoryError, ImportError, DeviceError)


def message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return " ".join(str(error).split()) or type(error).__name__
