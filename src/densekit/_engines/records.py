"""Packs the structs of `_native/math/source.h`, which both native engines read."""

import re
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from densekit._plan.inputs import SOURCE_TYPES, Dataset, DeviceArray, Order, Settings
from densekit._typing import Array

_DATA = struct.Struct("=Qqqq7Q")
_REST = struct.Struct("=qQqQq Q10d 4q5Q")
TASK_BYTES = _DATA.size + _REST.size
TICKET_WORDS = TASK_BYTES // 8 + 1
#: Where a task has its key; its steps done and two addresses, with what a step adds to each; and
#: the addresses of its dropout rates, its schedule and its losses.
_KEY, _ADVANCING, _PER_STEP = 14, [30, 32, 33], np.array([1, 16, 16], np.uint64)
ADDRESS_WORDS = slice(31, 34)
NO_DATA = bytes(_DATA.size)

#: Makes a contiguous copy of a host array available to the engine, and returns its address there.
Place = Callable[[Array], int]


def struct_name(name: str) -> str:
    """The native struct for a formula's name: `leaky_relu` is `LeakyRelu`."""
    return re.sub(r"(?:^|_)(.)", lambda match: match[1].upper(), name)


def three(arguments: tuple[int, ...]) -> tuple[int, ...]:
    """A formula's node as the native engines take it: with its first argument repeated, or -1."""
    return (*arguments, *(arguments or (-1,))[:1] * 3)[:3]


def pack_matrix(
    address: int, dtype: np.dtype[Any], strides: tuple[int, ...], weights: int = 0
) -> bytes:
    """A `Data` that is only a dense matrix, and perhaps the address of its rows' weights."""
    return _DATA.pack(address, SOURCE_TYPES.index(dtype), *strides, *[0] * 5, weights, 0)


def pack_data(
    data: Dataset, dtype: np.dtype[Any], place: Place, dense: tuple[int, tuple[int, ...]] | None
) -> bytes:
    """A `Data`. `dense` is the address and strides of X if the engine can read it where it is."""

    def optional(array: Array | None, as_type: Any) -> int:
        return 0 if array is None else place(array.astype(as_type, copy=False))

    X = data.X
    row_starts = columns = 0
    if sparse.issparse(X):
        row_starts, columns = optional(X.indptr, np.int64), optional(X.indices, np.int32)
        dense = place(X.data), (0, 0)
    values, strides = dense or (place(X), (X.shape[1], 1))
    has_labels = data.y is not None and len(data.y.shape) == 1
    resident = isinstance(data.y, DeviceArray)  # and so packed, and of the engine's type
    return _DATA.pack(
        values,
        SOURCE_TYPES.index(X.dtype),
        *strides,
        row_starts,
        columns,
        optional(data.shift, np.float64),
        optional(data.scale, np.float64),
        data.y.pointer if resident else optional(data.y, np.int32 if has_labels else dtype),
        optional(data.weights, np.float64),
        optional(data.mask, np.uint8),
    )


def tickets(task: bytes, keys: Sequence[int | None], steps: int) -> Array:
    """A `Ticket` of `_native/cuda/lanes.cuh` for each of some passes, as words.

    The task is the first's. Each later one has its own key, and goes on from the one before.
    """
    words = np.empty((len(keys), TICKET_WORDS), np.uint64)
    words[:, :-1], words[:, -1] = np.frombuffer(task, np.uint64), steps
    if len(keys) > 1:
        words[:, _KEY] = np.array([key or 0 for key in keys], np.uint64)
        words[:, _ADVANCING] += np.arange(len(keys), dtype=np.uint64)[:, None] * (steps * _PER_STEP)
    return words


def pack_task(
    data: bytes,
    order: Order,
    settings: Settings,
    *,
    rows: int,
    batch: int,
    group: int = 1,
    first: int = 0,
    steps_done: int = 0,
    dropout: int = 0,
    schedule: int = 0,
    losses: int = 0,
    output: int = 0,
    texture: int = 0,
) -> bytes:
    """A `Task`. `rows` is the address of `order.rows`; so are the four from `dropout`."""
    moments = settings.moments
    return data + _REST.pack(
        *(order.count, rows, order.key is not None, order.key or order.place, order.steps),
        *(settings.seed, settings.alpha, settings.max_norm, settings.label_smoothing),
        *(moments.beta_1, moments.beta_2, moments.epsilon),
        *(settings.l1, settings.sparsity_target, settings.sparsity_cost, settings.loss_scale),
        *(first, batch, group, steps_done, dropout, schedule, losses, output, texture),
    )
