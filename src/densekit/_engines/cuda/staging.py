"""Loads windows of dense data into two slots on the device, through pinned memory.

One thread copies at a fraction of the link's speed, so several fill the pinned buffer, in pieces,
each of which is sent as soon as it is ready. The pieces are few: each makes threads queue for the
GIL. Training goes on meanwhile, on the engine's own stream.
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
_MOST_THREADS, _PIECES_EACH = 8, 2


@final
class DeviceLoader(Loader):
    engine: "CudaEngine"

    def __init__(self, engine: "CudaEngine") -> None:
        super().__init__(engine)
        self._threads = min(_MOST_THREADS, os.cpu_count() or 1)
        self._pool, self._stream = ThreadPoolExecutor(self._threads), engine.device.stream()
        self._pinned: Any = None
        #: For each slot: its features and then its other arrays; and its data and their record.
        self._memory: list[list[Scratch]] = [[], []]
        self._loaded: dict[int, tuple[Dataset, bytes]] = {}

    def load(self, window: Window, slot: int) -> Dataset:
        X = window.data.X
        if sparse.issparse(X):  # whose windows differ in size, and are uploaded when they are used
            return super().load(window, slot)
        rows, places = window.rows(X), iter(range(10))
        start = self._scratch(slot, next(places)).reserve(len(rows) * X[:1].nbytes)
        part = window.dataset(np.broadcast_to(X.dtype.type(0), (len(rows), X.shape[1])))

        def place(array: Array) -> int:
            return self._scratch(slot, next(places)).put(array)

        record = pack_data(part, self.engine.dtype, place, (start, (X.shape[1], 1)))
        self._loaded[slot] = part, record
        buffer = self._buffer(X, len(rows))
        for first in range(0, len(rows), len(buffer)):
            self._send(X, rows[first : first + len(buffer)], buffer, start + first * X[:1].nbytes)
        return part

    def _buffer(self, X: Array, rows: int) -> Array:
        """Pinned memory for that many rows of X, or for as many as are allowed."""
        row_bytes = X[:1].nbytes
        size = row_bytes * min(rows, max(1, _PINNED_BYTES // row_bytes))
        if self._pinned is None or len(self._pinned.bytes) < size:
            self._pinned = self.engine.device.pinned(size)
        buffer: Array = self._pinned.bytes[:size].view(X.dtype)
        return buffer.reshape(-1, X.shape[1])

    def _scratch(self, slot: int, number: int) -> Scratch:
        if number == len(self._memory[slot]):
            self._memory[slot].append(Scratch(self._stream, "A window of the data"))
        return self._memory[slot][number]

    def _send(self, X: Array, rows: Array, buffer: Array, pointer: int) -> None:
        row_bytes = buffer[0].nbytes
        each = max(
            ceil_div(len(rows), _PIECES_EACH * self._threads), _LEAST_PIECE_BYTES // row_bytes
        )

        def copy(first: int) -> Array:
            some = rows[first : first + each]
            piece = buffer[first : first + len(some)]
            if X.flags.c_contiguous:  # "clip" spares it a second buffer
                np.take(X, some, axis=0, out=piece, mode="clip")
            else:  # which `take` would copy whole
                piece[:] = X[some]
            return piece

        for piece in self._pool.map(copy, range(0, len(rows), each)):
            self._stream.upload(pointer, piece)
            pointer += piece.nbytes
        self._stream.synchronize()

    @contextmanager
    def using(self, part: Dataset) -> Iterator[None]:
        record = next((r for data, r in list(self._loaded.values()) if data is part), None)
        with super().using(part) if record is None else self.engine.lent(part, record):
            yield

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for part in (*self._memory[0], *self._memory[1], self._pinned, self._stream):
            if part:
                part.close()
