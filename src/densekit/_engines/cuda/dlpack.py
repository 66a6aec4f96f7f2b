"""Other libraries' GPU arrays, in and out, by DLPack."""

import math
import sys
from contextlib import closing
from typing import Any, final

import numpy as np
from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView

from densekit._engines.cuda.driver import Allocation, Device, Stream, get_device
from densekit._engines.cuda.ops.libraries import common_library
from densekit._engines.cuda.transfer import Scratch, run_array_kernel
from densekit._engines.records import pack_matrix
from densekit._plan.inputs import SOURCE_TYPES, DeviceArray
from densekit._typing import Array

_SLABS = 64  # as in `summarise_columns`


def library_of(array: Any) -> Any:
    """The module whose `from_dlpack` makes arrays like this one, if there is one."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    return sys.modules.get(type(array).__module__.partition(".")[0])


def view_on(stream: Stream, array: Any) -> Any:
    """A view of an array. Its library makes `stream` wait for whatever is still writing it."""
    if hasattr(array, "detach"):  # PyTorch will not export a tensor that records gradients
        array = array.detach()
    with stream.device.current():
        return StridedMemoryView.from_dlpack(array, int(stream.handle))


def export(
    device: Device, library: Any, memory: Allocation, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Any:
    """An array of `library` that owns `memory`."""
    if dtype.name == "bfloat16":  # which cuda.core reads but does not export
        return export(device, library, memory, shape, np.dtype(np.uint16)).view(dtype=dtype)
    with device.current():
        buffer = Buffer.from_handle(memory.pointer, memory.size, owner=memory)
        view = StridedMemoryView.from_buffer(buffer, shape, dtype=dtype)
        convert = getattr(library, "from_dlpack", None)
        return convert(view) if convert else view


@final
class BorrowedArray(DeviceArray):
    """A view of an array of one or two dimensions, which it keeps alive."""

    def __init__(self, array: Any, ordinal: int, name: str) -> None:
        self.ordinal = ordinal
        self._device = get_device(ordinal)
        self._library, self._direct = library_of(array), common_library([array])
        self._kept, view, pointer = self._look(array, name) or self._import(array)
        try:
            dtype = np.dtype(view.dtype)
        except (TypeError, NotImplementedError):
            dtype = np.dtype(object)
        self.dtype = np.dtype(np.uint8) if dtype == np.bool_ else dtype
        if self.dtype not in SOURCE_TYPES:
            kinds = ", ".join(dtype.name for dtype in SOURCE_TYPES)
            raise TypeError(
                f"{name} is a GPU array of {array.dtype}. Convert it to one of: {kinds}."
            )
        self.pointer, self.shape = pointer, tuple(view.shape)
        packed = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        self.strides = tuple(view.strides or packed)

    def _look(self, array: Any, name: str) -> tuple[Any, Any, int] | None:
        """What keeps its memory alive, its shape, strides and type, and its address."""
        if self._direct is None:
            return None
        try:
            signature, pointer = self._direct.look(array)
        except RuntimeError as error:
            raise TypeError(
                f"{name} is a GPU array with no plain memory, such as a sparse one. Make it dense."
            ) from error
        self._device.wait_for(self._direct.stream(self.ordinal))
        return (array, self._direct.describe(signature)[0], pointer) if pointer else None

    def _import(self, array: Any) -> tuple[Any, Any, int]:
        with closing(self._device.stream()) as stream:
            view = view_on(stream, array)
            stream.synchronize()
        return view, view, int(view.ptr)

    def _run(
        self, kernel: str, result: Array, first: int, rows: int, weights: Array | None = None
    ) -> Array:
        """Runs an array kernel on some rows, and returns what it wrote."""
        pointer = self.pointer + first * self.strides[0] * self.dtype.itemsize
        with (
            closing(self._device.stream()) as stream,
            closing(self._device.allocate(result.nbytes, "A copy of the data")) as out,
            closing(Scratch(stream, "The sample weights")) as scratch,
        ):
            placed = 0 if weights is None else scratch.put(weights)
            matrix = pack_matrix(pointer, self.dtype, (*self.strides, 0)[:2], placed)
            stream.fill(out.pointer, result.nbytes)
            run_array_kernel(stream, kernel, matrix, (rows, *self.shape[1:], 1)[:2], out.pointer)
            return stream.download(result, out.pointer)

    def is_finite(self) -> bool:
        return not self._run("find_non_finite", np.empty(1, np.int32), 0, self.shape[0])[0]

    def column_summary(self, weights: Array | None) -> Array:
        rows, columns = self.shape
        slabs = self._run("summarise_columns", np.empty((_SLABS, columns, 5)), 0, rows, weights)
        offset, square = slabs[..., :2].sum(axis=0).T / (rows if weights is None else weights.sum())
        spread = np.maximum(square - offset**2, 0)
        extremes = slabs[..., 3].min(axis=0), slabs[..., 4].max(axis=0)
        return np.stack([slabs[0, :, 2] + offset, spread, *extremes])

    def to_host(self, first: int = 0, stop: int | None = None) -> Array:
        rows = len(range(self.shape[0])[first:stop])
        result = np.empty((rows, *self.shape[1:]), self.dtype)
        return self._run("to_packed", result, first, rows) if result.size else result

    def allocate_like(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[int, Any]:
        if self._direct:  # whose allocator takes microseconds, where the driver takes hundreds
            result = self._direct.empty(shape, dtype, self.ordinal)
            self._device.wait_for(self._direct.stream(self.ordinal))
            return self._direct.look(result)[1], lambda: result
        memory = self._device.allocate(math.prod(shape) * dtype.itemsize, "The results")
        return memory.pointer, lambda: export(self._device, self._library, memory, shape, dtype)

    def upload_like(self, array: Array) -> Any:
        pointer, finish = self.allocate_like(array.shape, array.dtype)
        with closing(self._device.stream()) as stream:
            stream.upload(pointer, array)
            stream.synchronize()
        return finish()
