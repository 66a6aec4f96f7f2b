"""Launch and tile choices, as pure functions of a shape and a device.

Times are rough estimates in nanoseconds, fitted to an H100. They only rank choices, and nothing is
timed at run time: the same device always runs the same kernels, and so gives the same bits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from densekit._typing import Array

THREADS = 256
WARPS = THREADS // 32
#: Widths and batches are padded to a multiple of this: the largest side of a tensor-core product.
GRAIN = 16
#: The rows of a batch that a resident model takes at a time, and the lines of its products' tiles.
CHUNK = 64
#: The rows of a prediction that a cluster takes through a wide layer at a time.
CLUSTER_ROWS = 256

_BYTES_PER_NS = 64  # from L2 into one SM
_FMAS_PER_NS = 1100  # in one SM, in TF32
_BLOCK_NS = 300
#: A slice of k has about this much of both operands, by the size of their numbers.
_SLICE_BYTES, _RING_STAGES = {2: 32 << 10, 4: 16 << 10}, 4
_SHARING_NS = 1500  # what two kernels in turn lose by sharing SMs
_CHAIN_BYTES = 400 << 10
_WARP_SUMS = 32 * 48  # what a warp has the registers for


@dataclass(frozen=True)
class Target:
    """What the choices depend on: the device, and the precision."""

    arch: int
    sms: int
    shared_bytes: int  # the most that one block can have
    #: One of the user's, or "fp16": TF32's significand in half the bytes, with less range.
    precision: str
    #: Whether it is for a batch of models. `sms` is then one model's share.
    laned: bool = False

    @property
    def real_bytes(self) -> int:
        return 8 if self.precision == "float64" else 4

    @property
    def operand_bytes(self) -> int:
        return 2 if self.precision in ("bf16", "fp16") else self.real_bytes

    @property
    def depth(self) -> int:
        """The k of one tensor-core instruction."""
        return 32 // self.operand_bytes

    @property
    def has_own_products(self) -> bool:
        return self.arch >= 80 and self.precision != "float64"

    @property
    def overlaps_kernels(self) -> bool:
        return self.arch >= 90

    @property
    def multiplies_by_groups(self) -> bool:
        """Whether resident models and long predictions use Hopper's `wgmma`."""
        return self.arch == 90 and self.precision == "tf32"

    def shared_by(self, models: int) -> "Target":
        """The target for a batch of about that many. Few sizes have kernels of their own."""
        return replace(self, sms=max(1, self.sms // (4 if models < 12 else 16)), laned=True)

    def stage_budget(self, whole_sm: bool) -> int:
        """A product's shared memory: all there is, or little enough to share the SM."""
        return min(self.shared_bytes - 1024, (220 if whole_sm else 72) << 10)


class Shape(NamedTuple):
    m: int
    n: int
    k: int


class Tiling(NamedTuple):
    """The fields of `jobs.Product` that say how a product is cut up."""

    blocks: int
    shared_bytes: int
    tile_m: int
    tile_n: int
    tile_k: int
    warps_m: int
    warps_n: int
    stages: int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded(count: int, grain: int = GRAIN) -> int:
    return ceil_div(count, grain) * grain


_TILES = ((16, 16), (16, 32), (32, 32), (32, 48), (48, 32), (32, 64), (64, 48), (64, 64))


def choose_tiles(shapes: Sequence[Shape], target: Target) -> list[tuple[int, int]]:
    """A tile for each of the products that share one kernel."""
    options = ([_clipped(tile, shape) for shape in shapes] for tile in _TILES)
    return min(options, key=lambda tiles: _estimate(shapes, tiles, target))


def choose_alternating_tiles(shapes: Sequence[Shape], target: Target) -> list[tuple[int, int]]:
    """A tile for each of the products that take turns.

    With SMs of its own, one loads its weights while the other computes.
    """

    def cost(tiles: Sequence[tuple[int, int]]) -> float:
        pairs = list(zip(shapes, tiles, strict=True))
        crowded = sum(_blocks(*pair) for pair in pairs) > target.sms
        return sum(_estimate([s], [tile], target) for s, tile in pairs) + crowded * _SHARING_NS

    return list(min(product(*([_clipped(t, shape) for t in _TILES] for shape in shapes)), key=cost))


def _clipped(tile: tuple[int, int], shape: Shape) -> tuple[int, int]:
    return min(tile[0], shape.m), min(tile[1], shape.n)


def _next_power(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _blocks(shape: Shape, tile: tuple[int, int]) -> int:
    return ceil_div(shape.m, tile[0]) * ceil_div(shape.n, tile[1])


def _estimate(shapes: Sequence[Shape], tiles: Sequence[tuple[int, int]], target: Target) -> float:
    passes = {"float32": 4, "tf32": 1, "bf16": 0.5, "fp16": 0.5}[target.precision]
    counts = [_blocks(shape, tile) for shape, tile in zip(shapes, tiles, strict=True)]
    slowest = max(
        shape.k * ((m + n) * target.operand_bytes / _BYTES_PER_NS + m * n * passes / _FMAS_PER_NS)
        for shape, (m, n) in zip(shapes, tiles, strict=True)
    )
    return ceil_div(sum(counts), target.sms) * (slowest + _BLOCK_NS)


def uses_library(shape: Shape, target: Target, *, training: bool) -> bool:
    """Whether cuBLAS should take a product.

    It costs a second to load and more kernels a step. A prediction is over too soon to win that
    back, unless its products are very large.
    """
    if target.laned or not target.has_own_products:
        return not target.laned
    own = _estimate([shape], choose_tiles([shape], target), target)
    return own > (16_000 if training else 400_000)


def prediction_batch(
    widths: Sequence[int], rows_on_device: int, room: Callable[[], int], target: Target
) -> int:
    """Rows that come from the host are bound by the link, and gain nothing from tall batches."""
    row_bytes, wave = 4 * (widths[0] + sum(widths)), target.sms // 2 * CLUSTER_ROWS
    for rows in (4 * wave, wave) if target.multiplies_by_groups else ():
        if 2 * rows <= rows_on_device and rows * row_bytes <= min(1 << 30, room() // 8):
            return rows
    return max(GRAIN, 1 << min(2048, (48 << 20) // row_bytes).bit_length() >> 1)


def predicts_by_groups(rows: int, target: Target) -> bool:
    """Whether a prediction's batch has the rows to keep every SM's warp groups busy."""
    whole = rows % CLUSTER_ROWS == 0 and rows >= target.sms // 2 * CLUSTER_ROWS > 0
    return target.multiplies_by_groups and not target.laned and whole


def head_lanes(rows: int, width: int, target: Target) -> int:
    """The lanes that share a row of scores. A block must have whole rows of the batch."""
    lanes = min(32, _next_power(ceil_div(width, 4)))
    return lanes if rows * lanes % THREADS == 0 and rows > 64 * target.sms else 32


def tiling(shape: Shape, tile: tuple[int, int], target: Target, *, alone: bool) -> Tiling:
    """How a block's warps share a tile, and how k passes through shared memory."""
    m, n = tile
    size = target.operand_bytes

    def shared_traffic(split: tuple[int, int]) -> int:
        warps_m, warps_n = split
        sums = 2 * 4 * m * n * WARPS // (warps_m * warps_n)
        return shape.k * size * (m * warps_n + n * warps_m) + sums

    splits = [
        (down, across)
        for down, across in ((1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (4, 1), (2, 4), (4, 2))
        if m % (16 * down) == 0 and n % (8 * across) == 0 and m * n <= down * across * _WARP_SUMS
    ]
    warps_m, warps_n = min(splits, key=shared_traffic)
    warps_k = WARPS // (warps_m * warps_n)
    tile_k = min(_next_power(_SLICE_BYTES[size] // (size * (m + n)) + 1) // 2, _next_power(shape.k))
    tile_k = max(min(tile_k, 16 * target.depth), warps_k * target.depth)
    blocks, bytes_per_k = _blocks(shape, tile), (m + n) * size
    budget = target.stage_budget(alone and blocks <= target.sms)
    if padded(shape.k, tile_k) * bytes_per_k > budget:  # a ring, which must keep enough on its way
        while tile_k > warps_k * target.depth and _RING_STAGES * tile_k * bytes_per_k > budget:
            tile_k //= 2
    stages = min(ceil_div(shape.k, tile_k), max(2, budget // (tile_k * bytes_per_k)))
    shared_bytes = max(stages * tile_k * bytes_per_k, warps_k * m * (n + 8) * 4)
    return Tiling(blocks, shared_bytes, m, n, tile_k, warps_m, warps_n, stages)


def chain_rows(rows: int, target: Target) -> int:
    """The rows of a batch that each block of a chain takes."""
    return 8 if rows <= 8 * target.sms else 16


def chain_pays(rows: int, shared_bytes: int, target: Target) -> bool:
    """Whether a chain fits, and is short enough for every block to load its own weights."""
    waves = ceil_div(rows // chain_rows(rows, target), target.sms)
    return shared_bytes <= target.shared_bytes - 1024 and waves * shared_bytes <= _CHAIN_BYTES


def link_parts(n: int, k: int, target: Target) -> int:
    """Into how many parts a chain splits k, so that a narrow product still uses every warp."""
    return min(
        _next_power(WARPS // (n // 16) + 1) // 2 or 1, _next_power(k // target.depth + 1) // 2
    )


def slab_rows(rows: int) -> int | None:
    """The rows that a block sums for the biases' gradient, unless one block can take them all."""
    return None if rows <= 1024 else padded(ceil_div(rows, 64), 128)


def tall_pays(rows: int) -> bool:
    """Whether a narrow network's gradient is better shared out by rows than by tiles of it."""
    return rows > 3072


def numbering_parts(rows: int) -> int:
    """The blocks that find one step's rows, or 0 if the block that begins the step can."""
    return ceil_div(rows, 512) if rows > 2048 else 0


def gather_split(rows: int, columns: int, target: Target) -> tuple[int, int]:
    """The lanes that share a stretch of a row, and the quads that each takes."""
    lanes = 32
    while lanes > 2 and 8 * lanes >= columns and rows * lanes > THREADS * target.sms:
        lanes //= 2
    return lanes, min(4, ceil_div(columns, 4 * lanes))


def softmax_span(units: int, levels: int, target: Target) -> tuple[int, int]:
    """How many softmax units a block takes at a time, and the shared memory for twice that."""
    unit_bytes = 2 * levels * target.real_bytes
    least = GRAIN // math.gcd(levels, GRAIN)  # so that a span ends on a tile's edge
    span = min(THREADS, padded(units), max(least, (32 << 10) // unit_bytes // least * least))
    return span, span * unit_bytes


def sweeps_ns(halves: int, shape: Shape, cluster: int, rows: int, target: Target) -> float:
    """That many half sweeps of a product's shape, where each cluster has `rows` chains."""
    weight_bytes = shape.n * shape.k * target.operand_bytes / cluster
    half = 300 + rows * ((shape.n + shape.k) / 30 + weight_bytes / 2000)
    # A cluster lies within one of the chip's groups of SMs, so some SMs are left over.
    waves = ceil_div(shape.m // rows, max(1, target.sms * 11 // 12 // cluster))
    return waves * (4000 + weight_bytes / 25 + halves * half)


def sweeps_pay(time: float, halves: int, shape: Shape, target: Target) -> bool:
    """Whether that time is less than a kernel for each half sweep would take."""
    return time < halves * (1500 + _estimate([shape], choose_tiles([shape], target), target))


def resident_ns(
    shapes: Sequence[tuple[int, int]], blocks: int, batch: int, target: Target
) -> float:
    """A resident model's step. `shapes` are the layers' fans, as one block holds them."""
    passes = 1 if target.multiplies_by_groups else 2 if target.precision == "tf32" else 6
    # Gradients are held by tiles of units, or of inputs in a narrow last layer.
    held = [k * padded(n, CHUNK) for k, n in shapes]
    if len(shapes) > 1 and shapes[-1][1] <= GRAIN:
        held[-1] = padded(shapes[-1][0], CHUNK) * shapes[-1][1]
    fmas = CHUNK * (2 * sum(held) + sum(padded(k, CHUNK) * n for k, n in shapes[1:]))
    chunk = passes * fmas / 1600 + 1000 * len(shapes) + 500 * (blocks - 1)
    return ceil_div(batch, CHUNK) * chunk + 700 + sum(held) / 8


def resident_pays(
    shapes: Sequence[tuple[int, int]], blocks: int, batch: int, models: int, target: Target
) -> bool:
    """Whether that many models train sooner resident than on the graph path."""
    weights = sum(k * n * (1 if i else blocks) for i, (k, n) in enumerate(shapes))
    alone = (2300 + 400 * len(shapes)) if models == 1 else 4000 + 1000 * len(shapes)
    each = 150 * len(shapes) + weights * (batch + 100) / 6000
    waves = ceil_div(models, max(1, target.sms // blocks))
    return waves * resident_ns(shapes, blocks, batch, target) < alone + (models - 1) * each


def spread_units(width: int, target: Target) -> int:
    """The hidden units of each of a spread network's clusters.

    A cluster of 8 lies within one of the chip's groups of SMs, so some SMs are left over.
    """
    return max(16, padded(ceil_div(width, max(1, target.sms // 10)), 8))


def lane_count(models: int, state_bytes: int, resident_blocks: int, target: Target) -> int:
    """How many of that many models to train at once.

    Resident ones beyond the SMs wait in the grid, so that one that ends early leaves none idle. On
    the graph path, states that stay in the L2 cache matter more.
    """
    if resident_blocks:
        return min(models, 4 * max(1, target.sms // resident_blocks))
    most = max(4, min(64, (64 << 20) // state_bytes))
    return ceil_div(models, ceil_div(models, most))


def take_turns(passes: Sequence[int], capacity: int) -> Array:
    """For each launch and lane, whether the lane runs one of its `passes` in it.

    A few lanes more than the device runs at once would double a launch's time. So a launch takes
    whole waves, of the lanes that have most left.
    """
    left, turns = np.array(passes), []
    while live := np.count_nonzero(left):
        turn = np.zeros(len(left), bool)
        turn[np.argsort(-left, kind="stable")[: live // capacity * capacity or live]] = True
        left -= turn
        turns.append(turn)
    return np.array(turns)


def steps_per_graph(bytes_per_step: int, launches: int, target: Target) -> int:
    """Enough steps to hide the ends of a graph, within a budget for their records.

    A resident kernel has no launches for each step.
    """
    most = min(32 if target.laned else 64, 2048 // launches) if launches else 512
    return max(1, min(most, ((2 if target.laned else 32) << 20) // bytes_per_step))
