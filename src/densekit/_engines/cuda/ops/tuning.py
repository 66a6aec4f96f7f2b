"""Who multiplies a stack of matrices, and in which tiles: pure functions of a shape and a device.

Times are rough estimates in nanoseconds, fitted to an H200 by `benchmarks.linear routes`. Nothing
is timed at run time, so the same call on the same device always gives the same bits.
"""

from densekit._engines.cuda.tuning import Shape, Target, ceil_div

STAGES = 4
_SLICE_BYTES = 128  # of k, as in `Matmul`

_CALL_NS = 18_000  # what the host spends on a product by cuBLAS
_KERNEL_NS = 2000
_SINGLE_LOAD_NS = 0.075  # for each number that is not part of a 16-byte copy
# By the side of a tile. float32 is split into three TF32 products.
_BLOCK_NS = {32: 200, 64: 1000}
_SLICE_NS = {32: 260, 64: 400}
_SPLIT_SLICE_NS = {32: 310, 64: 800}


def choose_tile(count: int, shape: Shape, target: Target) -> int:
    """The side of the square that each block makes."""
    return 64 if min(shape.m, shape.n) > 32 and 2 * blocks(count, shape, 64) > target.sms else 32


def blocks(count: int, shape: Shape, tile: int) -> int:
    return count * ceil_div(shape.m, tile) * ceil_div(shape.n, tile)


def shared_bytes(tile: int) -> int:
    """Room for each stage of both operands, however they are laid out and padded."""
    return STAGES * 2 * (tile + 8) * _SLICE_BYTES


def uses_library(count: int, shape: Shape, target: Target, *, aligned: bool) -> bool:
    """Whether cuBLAS should take `count` products. `aligned` says that lines start on 16 bytes.

    cuBLAS has the faster kernels for long products, but takes the host longer to call. So ours
    takes whatever it can finish in that time.
    """
    return not target.has_own_products or _estimate(count, shape, target, aligned) > _CALL_NS


def _estimate(count: int, shape: Shape, target: Target, aligned: bool) -> float:
    tile, depth = choose_tile(count, shape, target), _SLICE_BYTES // target.operand_bytes
    one_slice = (_SPLIT_SLICE_NS if target.precision == "float32" else _SLICE_NS)[tile]
    loads = 0 if aligned else 2 * tile * depth * _SINGLE_LOAD_NS
    one_block = _BLOCK_NS[tile] + ceil_div(shape.k, depth) * (one_slice + loads)
    return _KERNEL_NS + ceil_div(blocks(count, shape, tile), target.sms) * one_block
