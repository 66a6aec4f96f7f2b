"""Loads windows of dense data into two slots on the device, through pinned memory.

One thread copies at a fraction of the link's speed, so several share a window. Each has a pinned
buffer and a stream of its own, and training goes on meanwhile on the engine's.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, final

import numpy as np
from scipy import sparse

from densekit._engines.base import Loader
from densekit._engines.cuda.transfer import Scratch
from densekit._engines.records import pack_data
from densekit._plan.inputs import Dataset
from densekit._plan.windows import Window
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.cuda.engine import CudaEngine

_PINNED_BYTES, _MOST_THREADS = 4 << 20, 8


@final
class DeviceLoader(Loader):
    engine: "CudaEngine"

    def __init__(self, engine: "CudaEngine") -> None:
        super().__init__(engine)
        count = min(_MOST_THREADS, os.cpu_count() or 1)
        self._streams = [engine.device.stream() for _ in range(count + 1)]
        self._pool, self._pinned = ThreadPoolExecutor(count), list[Any]()
        self._idle: SimpleQueue[int] = SimpleQueue()
        for lane in range(count):
            self._idle.put(lane)
        #: For each slot: its features and then its other arrays; and its data and their record.
        self._memory: list[list[Scratch]] = [[], []]
        self._loaded: dict[int, tuple[Dataset, bytes]] = {}

    def load(self, window: Window, slot: int) -> Dataset:
        X = window.data.X
        if sparse.issparse(X):  # whose windows differ in size, and are uploaded when they are used
            return super().load(window, slot)
        rows, row_bytes, places = window.rows(X), X[:1].nbytes, iter(range(10))
        if not self._pinned:
            size = max(_PINNED_BYTES, row_bytes)
            self._pinned = [self.engine.device.pinned(size) for _ in self._streams[1:]]
        start = self._scratch(slot, next(places)).reserve(len(rows) * row_bytes)
        each = len(self._pinned[0].bytes) // row_bytes
        copies = [
            self._pool.submit(self._send, X, rows[first : first + each], start + first * row_bytes)
            for first in range(0, len(rows), each)
        ]
        part = window.dataset(np.broadcast_to(X.dtype.type(0), (len(rows), X.shape[1])))

        def place(array: Array) -> int:
            return self._scratch(slot, next(places)).put(array)

        self._loaded[slot] = (
            part,
            pack_data(part, self.engine.dtype, place, (start, (X.shape[1], 1))),
        )
        self._streams[-1].synchronize()
        for copy in copies:
            copy.result()
        return part

    def _scratch(self, slot: int, number: int) -> Scratch:
        if number == len(self._memory[slot]):
            self._memory[slot].append(Scratch(self._streams[-1], "A window of the data"))
        return self._memory[slot][number]

    def _send(self, X: Array, rows: Array, pointer: int) -> None:
        lane = self._idle.get()
        try:
            size, stream = len(rows) * X[:1].nbytes, self._streams[lane]
            buffer = self._pinned[lane].bytes[:size].view(X.dtype).reshape(len(rows), -1)
            if X.flags.c_contiguous:  # "clip" spares it a second buffer
                np.take(X, rows, axis=0, out=buffer, mode="clip")
            else:  # which `take` would copy whole
                buffer[:] = X[rows]
            stream.upload(pointer, buffer)
            stream.synchronize()
        finally:
            self._idle.put(lane)

    @contextmanager
    def using(self, part: Dataset) -> Iterator[None]:
        record = next((r for data, r in list(self._loaded.values()) if data is part), None)
        with super().using(part) if record is None else self.engine.lent(part, record):
            yield

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for part in (*self._memory[0], *self._memory[1], *self._pinned, *self._streams):
            part.close()
