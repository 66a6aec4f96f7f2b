"""The model file: safetensors, with one JSON document in its metadata. docs/files.md specifies it.

Reading builds only numbers, strings, lists, dicts and arrays, so a file can never run code.
"""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from densekit._io.files import replacing
from densekit._typing import Array

FORMAT_VERSION = 1
_DOCUMENT, _VERSION, _CHECKSUM = "densekit", "densekit_format", "densekit_crc32"
_TEXT_KINDS = {"U": str, "S": bytes, "O": object}
#: safetensors reads no longer header.
_MOST_HEADER_BYTES = 100_000_000


def write(path: Path, document: dict[str, Any]) -> None:
    tensors: dict[str, Array] = {}
    text = json.dumps(_encode(document, "", tensors), allow_nan=False)
    metadata = {_VERSION: str(FORMAT_VERSION), _DOCUMENT: text, _CHECKSUM: _checksum(text, tensors)}
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(_pieces(tensors, metadata))


def _pieces(tensors: dict[str, Array], metadata: dict[str, str]) -> list[Any]:
    """The file's bytes. The library would copy every tensor first, or hide why a write failed."""
    header: dict[str, Any] = {"__metadata__": metadata}
    contents, end = [], 0
    for name, tensor in sorted(tensors.items(), key=lambda pair: -pair[1].itemsize):  # aligned
        kind = "BOOL" if tensor.dtype == bool else f"{tensor.dtype.kind}{8 * tensor.itemsize}"
        span = end, (end := end + tensor.nbytes)
        header[name] = {"dtype": kind.upper(), "shape": tensor.shape, "data_offsets": span}
        contents.append(_bytes_of(tensor))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MOST_HEADER_BYTES:
        raise ValueError("The model has over 100 MB of labels and names, too many for its file.")
    return [len(text).to_bytes(8, "little"), text, *contents]


def _bytes_of(tensor: Array) -> memoryview:
    return tensor.reshape(-1).view(np.uint8).data


def read(path: Path) -> dict[str, Any]:
    path.open("rb").close()  # for the system's own error if it is missing, a folder or forbidden
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get(_VERSION))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(
            f"{path} is truncated, or is not a densekit model file ({error})."
        ) from None
    text = metadata.get(_DOCUMENT, "")
    if metadata.get(_CHECKSUM) != _checksum(text, tensors):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    try:
        return dict(_decode(json.loads(text), tensors))
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its metadata cannot be read ({error!r}).") from None


def _check_version(path: Path, version: str | None) -> None:
    if version is None or not version.isdecimal() or int(version) < 1:
        raise ValueError(f"{path} is a safetensors file, but not a densekit model.")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this densekit reads up to {FORMAT_VERSION}. "
            "Upgrade densekit."
        )


def _checksum(text: str, tensors: dict[str, Array]) -> str:
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype.name} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(_bytes_of(tensor), crc)
    return f"{crc:08x}"


def _encode(value: Any, name: str, tensors: dict[str, Array]) -> Any:
    """JSON for a value. What JSON lacks becomes an object with one key, which starts with `$`."""

    def inner(item: Any, key: object) -> Any:
        return _encode(item, f"{name}.{key}" if name else str(key), tensors)

    match value:
        case np.generic() if value.dtype.kind in "biufUS":
            return _encode(value.item(), name, tensors)
        case float() if not math.isfinite(value):
            return {"$float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return {"$bytes": value.hex()}
        case list():
            return [inner(item, i) for i, item in enumerate(value)]
        case tuple() | range():
            return {"$tuple": _encode(list(value), name, tensors)}
        case dict() if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        case dict():
            return {"$dict": _encode([list(pair) for pair in value.items()], name, tensors)}
        case np.ndarray() if value.dtype.kind in "biuf" and value.itemsize <= 8:
            tensors[name] = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
            return {"$tensor": name}
        case np.ndarray() if value.dtype.kind in _TEXT_KINDS and value.ndim == 1:
            return {"$labels": [value.dtype.kind, _encode(value.tolist(), name, tensors)]}
        case np.ndarray() if value.dtype.kind in "mM":
            return {"$times": [value.dtype.name, _encode(value.astype(np.int64), name, tensors)]}
        case np.random.RandomState():
            if value.get_state(legacy=False)["bit_generator"] != "MT19937":
                raise TypeError(f"{name} must be a number or a RandomState of the default kind.")
            return {"$random": _encode(list(value.get_state()), name, tensors)}
    raise TypeError(f"{name} is a {type(value).__name__}, which a model file cannot hold.")


def _decode(value: Any, tensors: dict[str, Array]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    match {key: _decode(item, tensors) for key, item in value.items()}:
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return bytes.fromhex(text)
        case {"$tuple": items}:
            return tuple(items)
        case {"$dict": pairs}:
            return dict(pairs)
        case {"$tensor": name}:
            return tensors[name]
        case {"$labels": [kind, items]}:
            return np.array(items, _TEXT_KINDS[kind])
        case {"$times": [dtype, ticks]}:
            return ticks.astype(dtype)
        case {"$random": state}:
            random = np.random.RandomState()
            random.set_state(tuple(state))
            return random
        case plain:
            return plain
