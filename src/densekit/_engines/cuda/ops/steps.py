"""The steps of a product: kernels of `strided.cuh` and `matmul.cuh`, and calls of cuBLAS.

A step names its memory by slots, which are given addresses when it runs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from densekit._engines.cuda.ops import tuning
from densekit._engines.cuda.ops.problem import ALIGNMENT, ELEMENTS, sums_type
from densekit._engines.cuda.ops.stacks import Axis, Stack
from densekit._engines.cuda.tuning import THREADS, WARPS, Shape, Target, ceil_div
from densekit._engines.records import struct_name

KERNEL_NAME = "phase"
#: The slots of the caller's arrays. Temporary arrays have those that follow.
A, B, BIAS, OUT = range(4)
_BLOCKS_PER_SM = 32  # of a kernel that strides over its elements


class Launch(NamedTuple):
    """A kernel whose argument is the slots' addresses, and then `numbers`."""

    source: str
    blocks: int
    shared_bytes: int
    slots: tuple[int, ...]
    numbers: tuple[int, ...]


class LibraryCall(NamedTuple):
    """A product by cuBLAS into rows, to which it can add a packed row in the type of `out`."""

    a: Stack
    b: Stack
    out: Stack
    precision: str
    bias: Stack | None
    relu: bool

    @property
    def slots(self) -> tuple[int, ...]:
        return self.a.slot, self.b.slot, self.bias.slot if self.bias else BIAS, self.out.slot


Step = Launch | LibraryCall


def pack(
    slot: int, dtype: str, leading: Sequence[Axis], line: Axis, to: Stack, t: Target
) -> Launch:
    sizes, strides = zip(*leading, strict=True)
    rows, ld = math.prod(sizes), to.rows.stride
    types = {"From": ELEMENTS[dtype].code, "To": ELEMENTS[to.dtype].code}
    source = _source("strided", "Pack", types, rank=len(leading))
    numbers = rows, *line, ld, *sizes, *strides
    return Launch(source, _striding(rows, line.size, t), 0, (slot, to.slot), numbers)


def matmul(
    a: Stack, b: Stack, bias: Stack | None, activation: str, out: Stack, t: Target
) -> Launch:
    count, shape = out.matrices.size, Shape(a.rows.size, b.columns.size, a.columns.size)
    tile = tuning.choose_tile(count, shape, t)
    shared_bytes = tuning.shared_bytes(tile)
    source = _source(
        "matmul",
        "Matmul",
        {"Precision": f"dk::{struct_name(t.precision)}", **_epilogue(bias, activation, out)},
        has_bias=bias is not None,
        tile=tile,
        stages=tuning.STAGES,
        shared_bytes=shared_bytes,
        a_k_major=a.by_rows,
        b_k_major=not b.by_rows,
        a_aligned=a.alignment == ALIGNMENT,
        b_aligned=b.alignment == ALIGNMENT,
    )
    slots = a.slot, b.slot, bias.slot if bias else BIAS, out.slot
    numbers = *shape, *a.strides, *b.strides, *(bias.strides if bias else (0, 0, 0))
    return Launch(source, tuning.blocks(count, shape, tile), shared_bytes, slots, numbers)


def finish(
    sums: Stack | None, bias: Stack | None, activation: str, out: Stack, t: Target
) -> Launch:
    """With no `sums`, they are zeros."""
    read = sums or out
    types = {"Sums": ELEMENTS[read.dtype].code, "Real": ELEMENTS[sums_type(read.dtype)].code}
    types |= _epilogue(bias, activation, out)
    source = _source("strided", "Finish", types, has_sums=bool(sums), has_bias=bool(bias))
    count, m, n = out.matrices.size, out.rows.size, out.columns.size
    slots = read.slot, bias.slot if bias else BIAS, out.slot
    numbers = count, m, n, *(bias.strides if bias else (0, 0, 0))
    return Launch(source, _striding(count * m, n, t), 0, slots, numbers)


def softmax(rows: int, columns: int, dtype: str, t: Target) -> Launch:
    types = {"Out": ELEMENTS[dtype].code, "Real": ELEMENTS[sums_type(dtype)].code}
    blocks = min(ceil_div(rows, WARPS), _BLOCKS_PER_SM * t.sms)
    return Launch(_source("strided", "SoftmaxRows", types), blocks, 0, (OUT,), (rows, columns))


def _epilogue(bias: Stack | None, activation: str, out: Stack) -> dict[str, str]:
    return {
        "Bias": ELEMENTS[(bias or out).dtype].code,
        "Activation": f"dk::{struct_name(activation)}",
        "Out": ELEMENTS[out.dtype].code,
    }


def _striding(rows: int, columns: int, t: Target) -> int:
    return min(ceil_div(rows * ceil_div(columns, 4), THREADS), _BLOCKS_PER_SM * t.sms)


def _source(header: str, job: str, types: dict[str, str], **numbers: int) -> str:
    """Instantiates the template `job` with a struct of types and numbers."""
    lines = [
        f'#include "cuda/{header}.cuh"',
        "struct Config {",
        *(f"  using {name} = {code};" for name, code in types.items()),
        *(f"  static constexpr auto {name} = {str(n).lower()};" for name, n in numbers.items()),
        "};",
        f"DK_OPS_KERNEL({KERNEL_NAME}, dk::{job}<Config>)",
    ]
    return "\n".join(lines) + "\n"
