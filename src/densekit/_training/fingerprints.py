"""Short texts that stand for a fit's settings and data, so that a change in either can be named."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from densekit._engines import select
from densekit._plan.inputs import DeviceArray
from densekit._typing import Array

_PIECE_BYTES, _COLUMN_ROWS = 16 << 20, 1 << 19
#: Arguments that change no result.
_IDLE = ("verbose", "n_jobs", "pre_dispatch")
_LIBRARIES = ("densekit", "numpy", "pandas", "scipy", "sklearn")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")


def settings_of(value: Any, name: str = "") -> dict[str, str]:
    """A text for each argument, with those of inner estimators under names like `a__b`."""
    if hasattr(value, "get_params") and not inspect.isclass(value):
        value = {"class": type(value)} | value.get_params(deep=False)
    elif name and not (name.endswith("steps") and isinstance(value, list)):
        return {name: _text(value)}
    found: dict[str, str] = {}
    for key, inner in dict(value).items():
        if key not in _IDLE:
            found |= settings_of(inner, f"{name}__{key}" if name else key)
    return found


def _text(value: Any, depth: int = 0) -> str:
    """Unlike `repr`, it has no addresses and is the same in every process."""
    match value:
        case np.generic():
            return repr(value.item())
        case None | bool() | int() | float() | str() | bytes():
            return repr(value)
        case np.random.RandomState():
            return f"a RandomState ({digest(deepcopy(value).random_sample(4))})"
        case np.ndarray() if value.size > 100:
            return digest(value)
        case list() | tuple() | range() | np.ndarray():
            return f"({', '.join(_text(item, depth) for item in value)})"
        case set() | frozenset():
            return f"({', '.join(sorted(_text(item, depth) for item in value))})"
        case Mapping():
            items = (f"{_text(key)}: {_text(item, depth)}" for key, item in value.items())
            return f"{{{', '.join(sorted(items))}}}"
        case partial():
            return _text((value.func, value.args, value.keywords), depth)
    if inspect.isroutine(value) or inspect.isclass(value):
        return f"{value.__name__}{_text(numbers) if (numbers := _numbers_in(value)) else ''}"
    if hasattr(value, "get_params"):
        return _text(settings_of(value))
    if hasattr(value, "dist") and hasattr(value, "kwds"):  # one of SciPy's distributions
        return f"{value.dist.name}{_text((value.args, value.kwds))}"
    own = getattr(value, "__dict__", {}) if depth < 2 else {}
    return f"{type(value).__name__} {_text(own, depth + 1)}"


def _numbers_in(function: Any) -> list[Any]:
    """Those that a user's function names. Its code would differ with the version of Python."""
    if not inspect.isfunction(function) or str(function.__module__).split(".")[0] in _LIBRARIES:
        return []
    named = inspect.getclosurevars(function)
    values = [i.argval for i in dis.get_instructions(function) if i.opname in _CONSTANTS]
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values += [value for _, value in sorted({**named.globals, **named.nonlocals}.items())]
    return [value for value in values if isinstance(value, Real)]


def digest(data: Any) -> str:
    """The shape and a hash of an array, sparse matrix, data frame or GPU array."""
    if data is None:
        return "none"
    data, summary = select.borrow(data, "The data") or data, hashlib.sha256()
    if not hasattr(data, "shape"):
        data = np.asarray(data, object)
    for piece in _pieces(data):
        summary.update(piece.dtype.str.encode())
        summary.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
    return f"shape {tuple(data.shape)}, hash {summary.hexdigest()[:16]}"


def _pieces(data: Any) -> Iterator[Array]:
    pandas = sys.modules.get("pandas")
    if sparse.issparse(data):
        data = sparse.csr_array(data)
        for part in (data.data, data.indices, data.indptr):
            yield from _pieces(part)
    elif pandas and isinstance(data, pandas.DataFrame):
        for name, column in data.items():
            yield np.array(str(name))
            for first in range(0, len(column), _COLUMN_ROWS):
                yield from _pieces(column.iloc[first : first + _COLUMN_ROWS])
    else:
        data = data if isinstance(data, DeviceArray) else np.atleast_1d(np.asarray(data))
        row_bytes = int(np.prod(data.shape[1:])) * data.dtype.itemsize
        rows = max(1, _PIECE_BYTES // max(row_bytes, 1))
        for first in range(0, data.shape[0], rows):
            stop = min(first + rows, data.shape[0])
            piece = data.to_host(first, stop) if isinstance(data, DeviceArray) else data[first:stop]
            if piece.dtype == object:
                text = "\0".join(map(str, piece.ravel().tolist()))
                piece = np.frombuffer(text.encode(errors="backslashreplace"), np.uint8)
            yield piece
