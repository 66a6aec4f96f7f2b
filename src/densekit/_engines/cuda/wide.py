"""Lays out the jobs of `_native/cuda/wide.cuh`: wide layers of a prediction of many rows."""

from dataclasses import dataclass, replace

from densekit._engines.cuda import epilogues, jobs
from densekit._engines.cuda.layout import Arena
from densekit._engines.cuda.tuning import CLUSTER_ROWS, GRAIN, THREADS, ceil_div, padded
from densekit._plan import primitives as op

#: A thread holds half as many sums as a tile has units.
_WIDEST_TILE = 400
_MOST_STAGES, _TALLY_BYTES = 8, 128


@dataclass(kw_only=True)
class Packing(jobs.Config):
    """`packets` counts the arena's bytes, and the other places count parameters."""

    k: int
    n: int
    tile: int
    passes: int
    packets: int
    weights: int
    biases: int
    folds: bool
    last_weights: int


@dataclass(kw_only=True)
class Pack(jobs.Job):
    code = "Pack"
    packing: Packing


@dataclass(kw_only=True)
class Wide(jobs.Job):
    code = "Wide"
    packing: Packing
    #: None if it reads the data itself, which has `width` columns.
    input: jobs.View | None
    width: int
    #: If it reads the data, it sets this int of the arena unless the rows are surely finite.
    doubt: int
    stages: int
    ring: int = _TALLY_BYTES
    epilogue: jobs.Activate
    scores: jobs.View | None
    last_biases: int


def folds(p: op.Forward, following: op.Primitive) -> bool:
    """Whether the next layer can be applied to this one's sums, in registers."""
    return (
        isinstance(following, op.Forward)
        and isinstance(p.activation, str)
        and following.activation == "identity"
        and following.out.exact
        and following.out.width <= GRAIN
        and p.site is following.site is None
    )


def build_wide(
    p: op.Forward, last: op.Forward | None, arena: Arena, *, reads_data: bool
) -> tuple[Pack, Wide]:
    """The jobs for a layer, and for the `last` one too if that is given."""
    layer, target = arena.layer(p.layer), arena.target
    passes = ceil_div(layer.fan_out, _WIDEST_TILE)
    tile = padded(ceil_div(layer.fan_out, passes), 8)
    packet_bytes, packets = 4 * 17 * tile, passes * (layer.fan_in // 16 + 1)
    top = arena.layer(last.layer) if last else layer
    packing = Packing(
        k=layer.fan_in,
        n=layer.fan_out,
        tile=tile,
        passes=passes,
        packets=arena.reserve(packets * packet_bytes),
        weights=layer.offset,
        biases=layer.bias_span.start,
        folds=last is not None,
        last_weights=top.offset,
    )
    stage_bytes = 32 * THREADS + padded(packet_bytes, 128)
    stages = min(_MOST_STAGES, (target.shared_bytes - 1024) // stage_bytes)
    return Pack(blocks=ceil_div(packets * packet_bytes, 4 * THREADS), packing=packing), Wide(
        blocks=2 * min(target.sms // 2, arena.rows // CLUSTER_ROWS),
        shared_bytes=_TALLY_BYTES + stages * stage_bytes,
        packing=replace(packing),
        input=None if reads_data else arena.view(p.x),
        width=p.x.width if reads_data else layer.fan_in,
        doubt=arena.reserve(4) if reads_data else 0,
        stages=stages,
        epilogue=epilogues.activate(p, arena, on_chip=last is not None),
        scores=arena.view(last.out) if last else None,
        last_biases=top.bias_span.start,
    )
