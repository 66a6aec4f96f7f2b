"""Packs a Boltzmann machine's plan into the instructions of `_native/cpu/gibbs.h`."""

import struct
from enum import IntEnum
from functools import lru_cache

from densekit._engines.cpu import builds
from densekit._engines.cpu.lowering import BLAS_FROM, Program
from densekit._engines.records import struct_name
from densekit._plan import primitives as op
from densekit._plan.boltzmann import Boltzmann, Side

Code = IntEnum("Code", "GATHER PROPAGATE DRAW REPEAT EXCHANGE LEARN MARGINAL OUTPUT", start=0)
#: The fields of a `GibbsInstruction` after its code, and what each is if it does not apply.
_FIELDS = {
    "hidden": 0,
    "site": -1,
    "count": 0,
    "length": 0,
    "anneals": 0,
    "centred": 0,
    "momentum": 0,
    **dict.fromkeys(("source", "out", "given", "mean", "given_mean", "streams", "betas"), -1),
    **dict.fromkeys(("tally", "known", "total", "present"), -1),
}


@lru_cache(maxsize=64)
def lower(plan: op.Plan, rows: int, build: str) -> Program:
    """`rows` is the most in a batch."""
    machine = plan.network
    assert isinstance(machine, Boltzmann)
    instructions = [part for p in plan.primitives for part in _instructions(p, plan)]
    sides = [_side(side, build) for side in (machine.visible, machine.hidden)]
    extents = [struct.pack("=3q", b.rows or 0, b.width, b.carried) for b in plan.buffers]
    records = tuple(b"".join(parts) for parts in (instructions, sides, extents))
    return Program("GibbsMachine", records, min(rows, *machine.widths) >= BLAS_FROM[build])


def _side(side: Side, build: str) -> bytes:
    units = side.units
    kind = builds.load(build).units.index(struct_name(f"{units.kind}_unit"))
    offsets = (layer.bias_span.start for layer in (side.biases, side.centres, side.base))
    return struct.pack("=6q", kind, units.count, units.levels, *offsets)


def _instructions(p: op.Primitive, plan: op.Plan) -> list[bytes]:
    def one(code: Code, **given: op.Buffer | int | None) -> list[bytes]:
        fields = _FIELDS | {
            name: plan.buffers.index(value) if isinstance(value, op.Buffer) else value
            for name, value in given.items()
            if value is not None
        }
        return [struct.pack(f"={1 + len(_FIELDS)}q", code, *fields.values())]

    match p:
        case op.Gather():
            return one(Code.GATHER, out=p.out, site=p.coin)
        case op.Propagate():
            return one(Code.PROPAGATE, hidden=p.side.is_hidden, source=p.given, out=p.out)
        case op.Draw(texture=False):
            same = {name: value for name, value in vars(p).items() if name in _FIELDS}
            return one(Code.DRAW, hidden=p.side.is_hidden, source=p.inputs, out=p.sample, **same)
        case op.Repeat():
            body = [part for inner in p.body for part in _instructions(inner, plan)]
            return one(Code.REPEAT, count=p.count, length=len(body)) + body
        case op.Exchange():
            return one(
                Code.EXCHANGE,
                out=p.state,
                tally=p.tally,
                betas=p.betas,
                count=p.chains,
                site=p.site,
            )
        case op.Contrast():
            return one(
                Code.LEARN,
                given=p.data,
                given_mean=p.data_means,
                source=p.visible,
                mean=p.means,
                count=p.chains,
                centred=p.centred,
                momentum=op.Ascend(momentum=True) in plan.primitives,
            )
        case op.Ascend():
            return []
        case op.Marginal():
            return one(
                Code.MARGINAL, hidden=p.side.is_hidden, source=p.inputs, given=p.given, out=p.out
            )
        case op.Output():
            return one(Code.OUTPUT, source=p.source)
    raise TypeError(f"The CPU engine cannot run {p}.")
