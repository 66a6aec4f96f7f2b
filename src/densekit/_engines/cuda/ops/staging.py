"""Runs a product of NumPy or DLPack arrays on a stream of its own, and waits for it."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import numpy as np

from densekit._engines.cuda.ops.problem import ALIGNMENT, Operand, packed_strides
from densekit._engines.cuda.ops.program import Program

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Device, Stream


def run(
    device: "Device", arrays: Sequence[Any], prepare: Callable[[tuple[Operand, ...]], Program]
) -> Any:
    """The result belongs to the library of the first GPU array, or else to NumPy."""
    with closing(device.stream()) as stream, ExitStack() as held:
        placed = [_place(array, stream, held) for array in arrays]
        program = prepare(tuple(operand for operand, _, _ in placed))
        dtype = np.dtype(program.dtype)
        out = device.allocate(math.prod(program.shape) * dtype.itemsize, "The result")
        pointers = [pointer for _, pointer, _ in placed] + [0] * (3 - len(placed)) + [out.pointer]
        if program.scratch_bytes:
            scratch = device.allocate(program.scratch_bytes, "Copies of the operands")
            pointers.append(held.enter_context(closing(scratch)).pointer)
        program.run(int(stream.handle), *pointers)
        stream.synchronize()
        for array in arrays:
            if not isinstance(array, np.ndarray):
                from densekit._engines.cuda.dlpack import export, library_of

                return export(device, library_of(array), out, program.shape, dtype)
        with closing(out):
            return stream.download(np.empty(program.shape, dtype), out.pointer)[()]


def _place(array: Any, stream: "Stream", held: ExitStack) -> tuple[Operand, int, object]:
    """An array as the GPU sees it, its address, and what keeps that valid."""
    if isinstance(array, np.ndarray):
        memory = held.enter_context(closing(stream.device.allocate(array.nbytes, "An operand")))
        stream.upload(memory.pointer, array)
        operand = Operand(array.shape, packed_strides(array.shape), array.dtype.name)
        return operand, memory.pointer, memory
    from densekit._engines.cuda.dlpack import view_on

    view = view_on(stream, array)
    shape, pointer = tuple(view.shape), int(view.ptr)
    strides = tuple(view.strides or packed_strides(shape))
    return Operand(shape, strides, view.dtype.name, not pointer % ALIGNMENT), pointer, view
