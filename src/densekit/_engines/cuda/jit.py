"""Compiles kernels with NVRTC, and keeps the results on disk."""

import hashlib
import io
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from cuda.bindings import nvrtc

from densekit._engines.base import DeviceError
from densekit._engines.forks import freed_in_child
from densekit._io.files import cache_directory, replacing

HEADERS = Path(__file__).parents[2] / "_native"
_DIGEST_BYTES = 32
_importing = freed_in_child(threading.Lock())
#: A lock for each kernel, so that threads that drive several GPUs compile it once.
_compiling: dict[str, "threading.Lock"] = {}
#: A missing home folder and a loop of links are each a `RuntimeError`.
_CACHE_ERRORS = (OSError, RuntimeError)


def architecture(arch: int) -> str:
    return "sm_90a" if arch == 90 else f"sm_{arch}"


@cache
def compiler_version() -> tuple[int, int]:
    """Raises `RuntimeError` if NVRTC is not installed."""
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def compile_source(source: str, arch: int) -> tuple[bytes, str]:
    """A cubin, and the assembler's report of registers and spills."""
    # cuda.core is slow to import, and a warm cache never needs it. It swaps itself for another
    # module while it loads, so two threads must not import it at once.
    with _importing:
        from cuda.core import Program, ProgramOptions

    # These flags touch only float32, whose division and root are then within 2 units in the last
    # place.
    options = ProgramOptions(
        arch=architecture(arch),
        std="c++17",
        include_path=str(HEADERS),
        ftz=True,
        prec_div=False,
        prec_sqrt=False,
        device_as_default_execution_space=True,
        ptxas_options=["-v"],
        no_cache=True,
    )
    log = io.StringIO()
    try:
        return bytes(
            Program(source, "c++", options).compile("cubin", logs=log).code
        ), log.getvalue()
    except Exception as error:  # cuda.core does not export its error types
        raise DeviceError(f"NVRTC could not compile for {architecture(arch)}: {error}") from error


def cubin(source: str, arch: int) -> bytes:
    """Compiled code, from the cache if a whole copy is there."""
    key = hashlib.sha256(_toolchain() + f"{arch}\n{source}".encode()).hexdigest()
    with _compiling.setdefault(key, freed_in_child(threading.Lock())):
        with suppress(*_CACHE_ERRORS):
            stored = _path(key).read_bytes()
            if _checksum(key, stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
                return stored[_DIGEST_BYTES:]
        code, _ = compile_source(source, arch)
        with suppress(*_CACHE_ERRORS):  # a cache that cannot be written costs only time
            _path(key).parent.mkdir(parents=True, exist_ok=True)
            with replacing(_path(key), durable=False) as temporary:
                temporary.write_bytes(_checksum(key, code) + code)
    return code


def _path(key: str) -> Path:
    return cache_directory() / "kernels" / f"{key[:40]}.cubin"


def _checksum(key: str, code: bytes) -> bytes:
    """With the key in it, a whole file under another's name is not taken for that kernel."""
    return hashlib.sha256(key.encode() + code).digest()


def compile_threads() -> int:
    return min(8, os.cpu_count() or 1)


@cache
def _toolchain() -> bytes:
    """A digest of the compiler's version, the headers, and this file, which holds the options."""
    digest = hashlib.sha256(repr(compiler_version()).encode())
    headers = [*HEADERS.glob("cuda/*.cuh"), *HEADERS.glob("math/*.h")]
    for path in [*sorted(headers), Path(__file__)]:
        digest.update(path.read_bytes())
    return digest.digest()
