"""PyTorch's and CuPy's arrays, without DLPack, which takes longer than a small product does.

Results come from the library's own allocator and work goes on its current stream, just as for its
own operations, so nothing has to wait. A library is found among the modules that its user imported.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property
from typing import Any, final

import numpy as np

from densekit._engines.cuda.ops.problem import ALIGNMENT, Operand, packed_strides
from densekit._engines.cuda.ops.program import Program
from densekit._typing import Array

#: Takes the addresses of a, b and the bias, and returns the result.
Call = Callable[[int, int, int], Any]


class Library(ABC):
    def __init__(self, module: Any) -> None:
        self._module = module

    @abstractmethod
    def look(self, array: Any) -> tuple[Hashable, int]:
        """An array's signature, which holds all that a program depends on, and its address."""

    @abstractmethod
    def describe(self, signature: Any) -> tuple[Operand, int | None]:
        """What a signature says, and the array's GPU, if it is on one."""

    @abstractmethod
    def upload(self, array: Array, ordinal: int) -> Any: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], ordinal: int) -> Any:
        """A new array. Its memory may be in use until the `stream` has been waited for."""

    @abstractmethod
    def stream(self, ordinal: int) -> int:
        """The library's current one."""

    @abstractmethod
    def bind(self, program: Program) -> Call: ...


@final
class Torch(Library):
    def look(self, array: Any) -> tuple[Hashable, int]:
        at = array.data_ptr()
        return (array.shape, array.stride(), array.dtype, array.get_device(), at % ALIGNMENT), at

    def describe(self, signature: Any) -> tuple[Operand, int | None]:
        shape, strides, dtype, ordinal, offset = signature
        operand = Operand(tuple(shape), strides, str(dtype).removeprefix("torch."), not offset)
        return operand, None if ordinal < 0 else ordinal

    def upload(self, array: Array, ordinal: int) -> Any:
        return self._module.from_numpy(array.copy()).to(f"cuda:{ordinal}")

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], ordinal: int) -> Any:
        torch = self._module
        try:
            return torch.empty(shape, dtype=getattr(torch, dtype.name), device=ordinal)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError(f"There is no room for the results: {error}") from error

    def stream(self, ordinal: int) -> int:
        return int(self._shortcuts[1](ordinal))

    def bind(self, program: Program) -> Call:
        torch, ordinal, shape = self._module, program.ordinal, program.shape
        run, scratch_shape = program.run, (program.scratch_bytes,)
        strides, dtype = packed_strides(shape), getattr(torch, program.dtype)
        needs_scratch = program.scratch_bytes > 0
        current_device, current_stream, empty = self._shortcuts

        def call(a: int, b: int, bias: int) -> Any:
            if current_device() != ordinal:
                with torch.cuda.device(ordinal):
                    return call(a, b, bias)
            out = empty(shape, strides, dtype)
            if needs_scratch:
                scratch = empty(scratch_shape, (1,), torch.uint8)
                run(current_stream(ordinal), a, b, bias, out.data_ptr(), scratch.data_ptr())
            else:
                run(current_stream(ordinal), a, b, bias, out.data_ptr())
            return out

        return call

    @cached_property
    def _shortcuts(self) -> tuple[Callable[..., Any], ...]:
        """What PyTorch's compiled code calls, microseconds quicker than the public functions."""
        torch = self._module
        try:
            empty = torch._C._dynamo.guards._empty_strided_cuda
            return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream, empty
        except AttributeError:
            return (
                torch.cuda.current_device,
                lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream,
                lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device="cuda"),
            )


@final
class CuPy(Library):
    def look(self, array: Any) -> tuple[Hashable, int]:
        pointer, ordinal = array.data.ptr, array.data.device_id
        return (array.shape, array.strides, array.dtype, ordinal, pointer % ALIGNMENT), pointer

    def describe(self, signature: Any) -> tuple[Operand, int | None]:
        shape, steps, dtype, ordinal, offset = signature
        if any(step % dtype.itemsize for step in (*steps, offset)):
            raise ValueError(f"An array of shape {shape} has misaligned elements. Copy it first.")
        strides = tuple(step // dtype.itemsize for step in steps)
        return Operand(shape, strides, dtype.name, not offset), ordinal

    def upload(self, array: Array, ordinal: int) -> Any:
        with self._module.cuda.Device(ordinal):
            return self._module.asarray(array)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], ordinal: int) -> Any:
        with self._module.cuda.Device(ordinal):
            return self._module.empty(shape, dtype)

    def stream(self, ordinal: int) -> int:
        return int(self._module.cuda.get_current_stream(ordinal).ptr)

    def bind(self, program: Program) -> Call:
        cupy, ordinal, dtype = self._module, program.ordinal, np.dtype(program.dtype)

        def call(a: int, b: int, bias: int) -> Any:
            if cupy.cuda.runtime.getDevice() != ordinal:
                with cupy.cuda.Device(ordinal):
                    return call(a, b, bias)
            out, stream = cupy.ndarray(program.shape, dtype), cupy.cuda.get_current_stream(ordinal)
            if program.scratch_bytes:
                scratch = cupy.cuda.alloc(program.scratch_bytes)
                program.run(stream.ptr, a, b, bias, out.data.ptr, scratch.ptr)
            else:
                program.run(stream.ptr, a, b, bias, out.data.ptr)
            return out

        return call


_DIRECT: dict[str, tuple[str, Callable[[Any], Library]]] = {
    "torch": ("Tensor", Torch),
    "cupy": ("ndarray", CuPy),
}


def common_library(arrays: Sequence[Any]) -> Library | None:
    """The library of some GPU arrays, if it is one of those above."""
    names = sorted({_library_name(array) for array in arrays})
    if not _DIRECT.keys() & names:
        return None
    if len(names) > 1:
        raise TypeError(
            f"The GPU arrays belong to {' and '.join(names)}. Bring them into one library, with "
            "its from_dlpack."
        )
    return _open(names[0])


def _library_name(array: Any) -> str:
    for name, (kind, _) in _DIRECT.items():
        if isinstance(array, getattr(sys.modules.get(name), kind, ())):
            return name
    return type(array).__module__.partition(".")[0]


@cache
def _open(name: str) -> Library:
    return _DIRECT[name][1](sys.modules[name])
