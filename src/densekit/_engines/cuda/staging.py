"""Loads windows of dense data into two slots on the device, through pinned memory.

Three things go on at once: one window trains, the next is uploaded, and the one after that is
copied to pinned memory. One thread copies at a fraction of the link's speed, so several do.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, final

import numpy as np
from scipy import sparse

from densekit._engines.base import Loader
from densekit._engines.cuda.transfer import Scratch
from densekit._engines.cuda.tuning import ceil_div
from densekit._engines.records import pack_data
from densekit._plan.inputs import Dataset
from densekit._plan.windows import Window
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.cuda.engine import CudaEngine

_PINNED_BYTES, _LEAST_PIECE_BYTES = 192 << 20, 1 << 20
_MOST_THREADS = 14


@final
class DeviceLoader(Loader):
    engine: "CudaEngine"

    def __init__(self, engine: "CudaEngine") -> None:
        super().__init__(engine)
        self._threads = min(_MOST_THREADS, os.cpu_count() or 1)
        self._pool, self._stream = ThreadPoolExecutor(self._threads), engine.device.stream()
        self._pinned: dict[int, Any] = {}
        #: For each slot: its features and then its other arrays; and its data and their record.
        self._memory: list[list[Scratch]] = [[], []]
        self._loaded: dict[int, tuple[Dataset, bytes]] = {}

    def stage(self, window: Window, slot: int) -> None:
        if not sparse.issparse(X := window.data.X):
            self._copy(X, window.rows(X), slot)

    def load(self, window: Window, slot: int) -> Dataset:
        X = window.data.X
        if sparse.issparse(X):  # whose windows differ in size, and are uploaded when they are used
            return super().load(window, slot)
        rows, row_bytes, places = window.rows(X), X[:1].nbytes, iter(range(10))
        start = self._scratch(slot, next(places)).reserve(len(rows) * row_bytes)
        each = len(self._buffer(X, len(rows), slot))
        for first in range(0, len(rows), each):
            some = rows[first : first + each]
            if first:  # the window is larger than its buffer
                self._stream.synchronize()
                self._copy(X, some, slot)
            self._stream.upload(start + first * row_bytes, self._buffer(X, len(some), slot))
        part = window.dataset(np.broadcast_to(X.dtype.type(0), (len(rows), X.shape[1])))

        def place(array: Array) -> int:
            return self._scratch(slot, next(places)).put(array)

        record = pack_data(part, self.engine.dtype, place, (start, (X.shape[1], 1)))
        self._loaded[slot] = part, record
        self._stream.synchronize()
        return part

    def _buffer(self, X: Array, rows: int, slot: int) -> Array:
        """Pinned memory for that many rows of X, or for as many as are allowed."""
        row_bytes = X[:1].nbytes
        size = row_bytes * min(rows, max(1, _PINNED_BYTES // row_bytes))
        if slot not in self._pinned or len(self._pinned[slot].bytes) < size:
            self._pinned[slot] = self.engine.device.pinned(size)
        buffer: Array = self._pinned[slot].bytes[:size].view(X.dtype)
        return buffer.reshape(-1, X.shape[1])

    def _scratch(self, slot: int, number: int) -> Scratch:
        if number == len(self._memory[slot]):
            self._memory[slot].append(Scratch(self._stream, "A window of the data"))
        return self._memory[slot][number]

    def _copy(self, X: Array, rows: Array, slot: int) -> None:
        """Fills the slot's buffer with as many of those rows as it takes."""
        buffer = self._buffer(X, len(rows), slot)
        each = max(ceil_div(len(buffer), self._threads), _LEAST_PIECE_BYTES // buffer[0].nbytes)

        def copy(first: int) -> None:
            piece = buffer[first : first + each]
            some = rows[first : first + len(piece)]
            if X.flags.c_contiguous:  # "clip" spares it a second buffer
                np.take(X, some, axis=0, out=piece, mode="clip")
            else:  # which `take` would copy whole
                piece[:] = X[some]

        list(self._pool.map(copy, range(0, len(buffer), each)))

    @contextmanager
    def using(self, part: Dataset) -> Iterator[None]:
        record = next((r for data, r in list(self._loaded.values()) if data is part), None)
        with super().using(part) if record is None else self.engine.lent(part, record):
            yield

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for part in (*self._memory[0], *self._memory[1], *self._pinned.values(), self._stream):
            part.close()
