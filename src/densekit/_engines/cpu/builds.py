"""Finds the best build of the C++ module for this CPU."""

from functools import cache
from importlib import import_module
from types import ModuleType

_TITLES = {"avx512": "AVX-512", "avx2": "AVX2", "portable": "portable"}


def load(build: str) -> ModuleType:
    return import_module(f"densekit._engines.cpu._{build}")


@cache
def why_missing() -> str | None:
    try:
        load("portable")
    except ModuleNotFoundError:
        return (
            "densekit was installed without its C++ engine. Install a C++17 compiler (GCC or "
            "Clang) and Python's headers, and then install densekit again."
        )
    except ImportError as error:
        return f"its C++ engine cannot be loaded ({error}). Install densekit again."
    return None


@cache
def best() -> str:
    return load("portable").supported_builds()[0]


def describe() -> str:
    return f"C++, {_TITLES[best()]}"
