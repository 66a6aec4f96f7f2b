"""Finds the best build of the C++ module for this CPU."""

from functools import cache
from importlib import import_module
from types import ModuleType

_TITLES = {"avx512": "AVX-512", "avx2": "AVX2", "portable": "portable"}
#: Without these flags pip would reuse the wheel that it built before.
_AGAIN = "install densekit again, with pip's --force-reinstall --no-cache-dir --no-deps."


def load(build: str) -> ModuleType:
    return import_module(f"densekit._engines.cpu._{build}")


@cache
def why_missing() -> str | None:
    try:
        load("portable")
    except ModuleNotFoundError:
        return (
            "densekit was installed without its C++ engine. Install a C++17 compiler (GCC or "
            f"Clang) and Python's headers, and then {_AGAIN}"
        )
    except ImportError as error:
        return f"its C++ engine cannot be loaded ({error}). To repair that, {_AGAIN}"
    return None


@cache
def best() -> str:
    return load("portable").supported_builds()[0]


def describe() -> str:
    return f"C++, {_TITLES[best()]}"
