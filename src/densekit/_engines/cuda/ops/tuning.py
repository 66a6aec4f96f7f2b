"""Who multiplies a stack of matrices, and in which tiles: pure functions of a shape and a device.

Times are rough estimates in nanoseconds, fitted to an H100 by `benchmarks.linear routes`. Nothing
is timed at run time, so the same call on the same device always gives the same bits.
"""

from densekit._engines.cuda.tuning import Shape, Target, ceil_div

STAGES = 4
_SLICE_BYTES = 128


def choose_tile(count: int, shape: Shape, target: Target) -> int:
    """The side of the square that each block makes."""
    return 64 if min(shape.m, shape.n) > 32 and 2 * blocks(count, shape, 64) > target.sms else 32


def blocks(count: int, shape: Shape, tile: int) -> int:
    return count * ceil_div(shape.m, tile) * ceil_div(shape.n, tile)


def shared_bytes(tile: int) -> int:
    """Room for each stage of both operands, however they are laid out and padded."""
    return STAGES * 2 * (tile + 8) * _SLICE_BYTES


def uses_library(count: int, shape: Shape, target: Target, *, aligned: bool) -> bool:
    if not target.has_own_products:
        return True
    return count * shape.m * shape.n * shape.k > 1e8
