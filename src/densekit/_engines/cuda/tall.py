"""Lays out the job of `_native/cuda/tall.cuh`: a narrow network's whole pass over a tall batch."""

from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product

from densekit._engines.cuda import epilogues, jobs, tuning
from densekit._engines.cuda.layout import Arena, Tiles
from densekit._engines.cuda.tuning import WARPS, ceil_div
from densekit._plan import primitives as op

#: A thread's registers for the gradient, and for the product of its warp's rows.
_GRADIENT_REGISTERS, _PRODUCT_REGISTERS = 128, 64


@dataclass(kw_only=True)
class Down(jobs.Config):
    epilogue: jobs.Gate
    gates: jobs.Tile


@dataclass(kw_only=True)
class Layer(jobs.Config):
    k: int
    n: int
    origin: jobs.View
    weights: jobs.Tile
    biases: jobs.Tile
    input: jobs.Tile
    out: jobs.Tile
    #: Its deltas take the place of its slopes if it keeps those, and else of its outputs.
    delta: jobs.Tile
    keeps_slope: bool
    epilogue: jobs.Activate
    down: Down | None
    #: The columns that a warp makes at once, going up and down; and its tile of the gradient.
    up_span: int
    down_span: int
    tile_m: int
    tile_n: int
    #: These have a row for each block.
    weight_parts: jobs.View
    bias_parts: jobs.View


@dataclass(kw_only=True)
class Tall(jobs.Job):
    code = "Tall"
    warp_rows: int
    #: The columns of the data.
    width: int
    input: jobs.Copy
    layers: list[Layer]
    scores: jobs.Tile
    delta: jobs.Tile
    head: jobs.Output


def build_tall(arena: Arena) -> Tall | None:
    """None unless the plan trains nothing but dense layers, fits, and is faster so."""
    plan, target = arena.plan, arena.target
    kinds = op.Gather, op.Forward, op.RowLoss, op.Backward, op.Gradient, op.Update, op.MaxNorm
    forwards = [p for p in plan.primitives if isinstance(p, op.Forward)]
    trained = [p for p in plan.primitives if isinstance(p, op.Gradient) and p.biases]
    if not all(isinstance(p, kinds) for p in plan.primitives) or len(trained) != len(forwards):
        return None
    if not target.has_own_products or not tuning.tall_pays(arena.rows):
        return None
    for rows in (32, 16) if arena.rows > 16 * WARPS * target.sms else (16,):
        trial = _Builder(deepcopy(arena), rows).build(forwards)
        registers = sum((x.tile_m + 16) * x.tile_n // 32 for x in trial.layers)
        if registers <= _GRADIENT_REGISTERS and trial.shared_bytes <= target.shared_bytes - 1024:
            return _Builder(arena, rows).build(forwards)
    return None


class _Builder:
    def __init__(self, arena: Arena, warp_rows: int) -> None:
        self.arena, self.target, self.warp_rows = arena, arena.target, warp_rows
        chunks = ceil_div(arena.rows, WARPS * warp_rows)
        self.blocks = ceil_div(chunks, ceil_div(chunks, self.target.sms))
        self.floor = Tiles(self.target, WARPS * warp_rows)

    def build(self, forwards: list[op.Forward]) -> Tall:
        arena, tiles = self.arena, self.floor.of
        loss = next(p for p in arena.plan.primitives if isinstance(p, op.RowLoss))
        rows = jobs.Copy(origin=arena.view(forwards[0].x), to=self.floor.fresh(forwards[0].x))
        self.floor.fresh(loss.delta)
        layers = [self._layer(p, loss.delta if p is forwards[-1] else None) for p in forwards]
        return Tall(
            blocks=self.blocks,
            shared_bytes=self.floor.size,
            warp_rows=self.warp_rows,
            width=forwards[0].x.width,
            input=rows,
            layers=layers,
            scores=tiles[loss.scores],
            delta=tiles[loss.delta],
            head=replace(epilogues.head(loss, arena, on_chip=True), lanes=32 // self.warp_rows),
        )

    def _layer(self, p: op.Forward, last_delta: op.Buffer | None) -> Layer:
        arena, floor, layer = self.arena, self.floor, self.arena.layer(p.layer)
        k, n, out = layer.fan_in, layer.fan_out, floor.fresh(p.out)
        delta = floor.of[last_delta] if last_delta else floor.fresh(p.slope) if p.slope else out
        backward = (q for q in arena.plan.primitives if isinstance(q, op.Backward))
        downs = (
            Down(epilogue=epilogues.gate(q, arena, on_chip=True), gates=floor.of[q.gate])
            for q in backward
            if q.layer == p.layer
        )
        tile_m, tile_n = _gradient_tile(k, n)
        return Layer(
            k=k,
            n=n,
            origin=arena.weights(p.layer),
            weights=floor.weights(k, n),
            biases=floor.biases(n),
            input=floor.of[p.x],
            out=out,
            delta=delta,
            keeps_slope=p.slope is not None,
            epilogue=epilogues.activate(p, arena, on_chip=True),
            down=next(downs, None),
            up_span=self._span(n),
            down_span=self._span(k),
            tile_m=tile_m,
            tile_n=tile_n,
            weight_parts=self._parts(f"{p.out.name}_weight_parts", k * n),
            bias_parts=self._parts(f"{p.out.name}_bias_parts", n),
        )

    def _span(self, width: int) -> int:
        crowding = 2 if self.target.precision == "float32" else 1
        most = 32 * _PRODUCT_REGISTERS // self.warp_rows // crowding
        return max(span for span in range(8, most + 1, 8) if width % span == 0)

    def _parts(self, name: str, size: int) -> jobs.View:
        offset = self.arena.reserve(4 * self.blocks * size)
        return jobs.View(name=name, offset=offset, ld=size, exact=True)


def _gradient_tile(k: int, n: int) -> tuple[int, int]:
    """The smallest that lets the warps cover a k x n matrix, and of those the squarest."""
    shapes = [
        (k // down, n // across)
        for down, across in product(range(1, WARPS + 1), repeat=2)
        if down * across <= WARPS and k % (16 * down) == 0 and n % (8 * across) == 0
    ]
    return min(shapes, key=lambda shape: (shape[0] * shape[1], sum(shape), shape[1]))
