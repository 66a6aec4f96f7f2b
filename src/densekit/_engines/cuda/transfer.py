"""Moves data to the device, and runs the kernels of `_native/cuda/arrays.cuh` on it."""

import struct
from collections import Counter, deque
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from densekit._engines.cuda.tuning import THREADS, ceil_div
from densekit._engines.records import pack_data
from densekit._plan.inputs import Dataset, DeviceArray
from densekit._typing import Array

if TYPE_CHECKING:
    from typing import Any

    from densekit._engines.cuda.driver import Allocation, Stream

ARRAY_KERNELS = '#include "cuda/arrays.cuh"\n'
_PIECE_BYTES = 16 << 20


def run_array_kernel(
    stream: "Stream", name: str, matrix: bytes, shape: tuple[int, ...], out: int
) -> None:
    """`matrix` comes from `pack_matrix`."""
    device = stream.device
    (kernel,) = device.kernels([(ARRAY_KERNELS, name, 0)])
    blocks = min(8 * device.sms, ceil_div(shape[0] * shape[1], THREADS))
    stream.launch(kernel, blocks, 0, matrix + struct.pack("=qqQ", *shape, out))


class Uploads:
    """Host arrays in device memory. One that several users want is there once."""

    def __init__(self, stream: "Stream") -> None:
        self._stream = stream
        self._copies: dict[int, tuple[Array, Allocation]] = {}
        self._users: Counter[int] = Counter()

    def acquire(self, array: Array) -> int:
        if id(array) not in self._copies:
            allocation = self._stream.device.allocate(array.nbytes, "The data")
            # In pieces, so that an array that is not contiguous is never copied whole on the host.
            row_bytes = array[:1].nbytes
            rows = max(1, _PIECE_BYTES // max(row_bytes, 1))
            for first in range(0, len(array), rows):
                pointer = allocation.pointer + first * row_bytes
                self._stream.upload(pointer, array[first : first + rows])
            self._copies[id(array)] = array, allocation
        self._users[id(array)] += 1
        return self._copies[id(array)][1].pointer

    def release(self, array: Array) -> None:
        self._users[id(array)] -= 1
        if not self._users[id(array)]:
            del self._users[id(array)]
            self._copies.pop(id(array))[1].close()

    def close(self) -> None:
        for _, allocation in self._copies.values():
            allocation.close()


class DeviceData:
    """A data set in device memory, in its own type. `record` is its packed `Data`."""

    def __init__(self, data: Dataset, dtype: "np.dtype[Any]", uploads: Uploads) -> None:
        self._uploads, self._arrays = uploads, list[Array]()
        in_place = (data.X.pointer, data.X.strides) if isinstance(data.X, DeviceArray) else None
        try:
            self.record = pack_data(data, dtype, self._place, in_place)
        except BaseException:
            self.close()
            raise

    def _place(self, array: Array) -> int:
        pointer = self._uploads.acquire(array)
        self._arrays.append(array)
        return pointer

    def close(self) -> None:
        while self._arrays:
            self._uploads.release(self._arrays.pop())


class Scratch:
    """Device memory that grows to what is asked of it."""

    def __init__(self, stream: "Stream", purpose: str) -> None:
        self._stream, self._purpose = stream, purpose
        self._allocation: Allocation | None = None

    def reserve(self, size: int) -> int:
        """An address. What was there before is lost if the memory has to grow."""
        if self._allocation is None or self._allocation.size < size:
            self.close()
            self._allocation = self._stream.device.allocate(size, self._purpose)
        return self._allocation.pointer

    def put(self, array: Array) -> int:
        pointer = self.reserve(array.nbytes)
        self._stream.upload(pointer, array)
        return pointer

    def close(self) -> None:
        if self._allocation is not None:
            self._allocation.close()
            self._allocation = None


class Awaited:
    """Two places in turn for results, so that one can be fetched while the next is being made."""

    def __init__(self, stream: "Stream", purpose: str) -> None:
        self._stream, self._side, self._pointer = stream, stream.device.stream(), 0
        self._places = deque(Scratch(stream, purpose) for _ in range(2))
        self._waits = deque[Callable[[], Array]]()

    def reserve(self, size: int) -> int:
        if len(self._waits) == len(self._places):
            self._waits.popleft()()
        self._places.rotate()
        self._pointer = self._places[0].reserve(size)
        return self._pointer

    def later(self, array: Array) -> Callable[[], Array]:
        """What fills `array` from the place last reserved, once the work queued by now is done."""
        side, pointer, mark = self._side, self._pointer, self._stream.mark()

        @cache
        def fetch() -> Array:
            mark.synchronize()
            return side.download(array, pointer)

        self._waits.append(fetch)
        return fetch

    def close(self) -> None:
        self._waits.clear()
        for place in self._places:
            place.close()
        self._side.close()
