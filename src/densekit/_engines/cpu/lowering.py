"""Packs a plan into the instructions of `_native/cpu/machine.h`."""

import struct
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from functools import lru_cache
from typing import Any

from densekit._engines.cpu import builds
from densekit._engines.records import struct_name, three
from densekit._math.formulas import Formula
from densekit._plan import primitives as op
from densekit._plan.network import MIXERS, Layer

Code = IntEnum(
    "Code",
    "GATHER POINT FORWARD ROW_LOSS OUTPUT BACKWARD GRADIENT MAX_NORM MIX UNMIX UPDATE",
    start=0,
)
Route = IntEnum("Route", "TILES BLAS SPARSE TABLE", start=0)

#: For each build, how long the shortest side of a product must be for BLAS to be the faster.
BLAS_FROM = {"avx512": 2048, "avx2": 2048, "portable": 32}


class Form(Enum):
    """What the first layer can do with the data's rows, short of gathering them."""

    GENERAL = auto()
    #: Contiguous, unscaled and of the engine's type: they can be read where they are.
    READY = auto()
    #: Unscaled, and so sparse that multiplying only the stored values is faster.
    VERY_SPARSE = auto()


@dataclass(frozen=True)
class Program:
    #: The C++ class that interprets it, and that class's first arguments.
    interpreter: str
    arguments: tuple[object, ...]
    uses_blas: bool


@dataclass
class _Instruction:
    """The C++ struct's fields, with buffers and formulas still as themselves."""

    code: Code
    route: Route = Route.TILES
    formula: int = -1
    offset: int = 0
    fan_in: int = 0
    fan_out: int = 0
    source: op.Buffer | None = None
    out: op.Buffer | None = None
    extra: op.Buffer | None = None
    site: int | None = None
    own: int | None = None
    group: int = 1
    has_biases: bool = False
    decays_biases: bool = False
    weight_l1: float = 0
    weight_l2: float = 0
    bias_l1: float = 0
    bias_l2: float = 0
    mixer: int = 0
    x: op.Buffer | None = None
    scaled: op.Buffer | None = None
    steps: int = 1
    batch_statistics: bool = False
    tracks: bool = False
    epsilon: float = 0
    momentum: float = 0

    def pack(self, buffers: tuple[op.Buffer, ...]) -> bytes:
        values = (-1 if value is None else value for value in vars(self).values())
        numbers = (buffers.index(v) if isinstance(v, op.Buffer) else v for v in values)
        return struct.pack("=14q4d6q2d", *numbers)


def _on(code: Code, layer: Layer) -> _Instruction:
    return _Instruction(code, offset=layer.offset, fan_in=layer.fan_in, fan_out=layer.fan_out)


@lru_cache(maxsize=64)
def lower(plan: op.Plan, rows: int, build: str, form: Form) -> Program:
    """`rows` is the most in a batch."""
    lowering = _Lowering(plan, rows, build, form)
    program = [made for p in plan.primitives if (made := lowering.instruction(p))]
    unread = lowering.input if lowering.form is not Form.GENERAL else None
    arguments = (
        b"".join(instruction.pack(plan.buffers) for instruction in program),
        lowering.formulas,
        [0 if buffer == unread else buffer.width for buffer in plan.buffers],
        [buffer.group for buffer in plan.buffers],
        next(
            (p.stage.starts for p in plan.primitives if isinstance(p, op.Mix) and p.stage.sizes), ()
        ),
    )
    return Program("Machine", arguments, any(made.route is Route.BLAS for made in program))


class _Lowering:
    def __init__(self, plan: op.Plan, rows: int, build: str, form: Form) -> None:
        self.rows, self.blas_from, self.module = rows, BLAS_FROM[build], builds.load(build)
        self.updates = {p.layer: p for p in plan.primitives if isinstance(p, op.Update)}
        self.formulas: list[tuple[bytes, int, int, bool]] = []
        gather, self.form = plan.primitives[0], Form.GENERAL
        #: None in a plan that only updates.
        self.input = gather.out if isinstance(gather, op.Gather) else None
        if not isinstance(gather, op.Gather):
            return
        first = plan.primitives[1]
        gates = any(isinstance(p, op.Backward) and p.gate == gather.out for p in plan.primitives)
        if gather.site is None and isinstance(first, op.Forward) and not gates:
            by_blas = form is Form.READY and self._route(first.layer, first.x) is Route.BLAS
            self.form = Form.GENERAL if by_blas else form

    def _route(self, layer: Layer, source: op.Buffer) -> Route:
        if source == self.input and self.form is Form.VERY_SPARSE:
            return Route.SPARSE
        large = min(self.rows // source.group, layer.fan_in, layer.fan_out) >= self.blas_from
        return Route.BLAS if large else Route.TILES

    def _named(self, kind: str, name: str | Formula | None, suffix: str = "") -> dict[str, Any]:
        """The field that selects an activation, a loss or an optimizer."""
        if isinstance(name, Formula):
            nodes = b"".join(
                struct.pack(
                    "=4qd",
                    self.module.operations.index(struct_name(f"{operation}_op")),
                    *three(arguments),
                    constant,
                )
                for operation, arguments, constant in name.nodes
            )
            self.formulas.append((nodes, name.result, name.derivative, name.normalises))
            return {"own": len(self.formulas) - 1}
        names = getattr(self.module, kind)
        return {"formula": -1 if name is None else names.index(struct_name(name + suffix))}

    def _product(self, code: Code, layer: Layer, source: op.Buffer, **rest: Any) -> _Instruction:
        route = self._route(layer, source)
        return replace(_on(code, layer), route=route, source=source, group=source.group, **rest)

    def _mixing(self, code: Code, p: op.Mix, **rest: Any) -> _Instruction:
        return _Instruction(
            code,
            offset=p.layers[0].offset if p.layers else 0,
            fan_in=p.x.width,
            fan_out=p.out.width,
            has_biases=len(p.layers) > 1,
            mixer=MIXERS.index(p.stage.kind),
            x=p.x,
            steps=p.steps,
            batch_statistics=p.batch_statistics,
            tracks=p.tracks,
            epsilon=p.stage.epsilon,
            momentum=p.stage.momentum,
            **rest,
        )

    def _gradient(self, p: op.Gradient) -> _Instruction:
        update = self.updates.get(p.layer)
        made = self._product(Code.GRADIENT, p.layer, p.x or p.delta, out=p.delta)
        made.has_biases = p.biases
        made.route = Route.TABLE if p.looks_up else made.route
        made.mixer = MIXERS.index("table") if p.table else 0
        return self._updating(made, update) if update else made

    def _updating(self, made: _Instruction, update: op.Update) -> _Instruction:
        made = replace(made, **self._named("optimizers", update.optimizer))
        made.has_biases, made.decays_biases = update.has_biases, update.decays_biases
        made.weight_l1, made.weight_l2 = update.weight_penalty
        made.bias_l1, made.bias_l2 = update.bias_penalty
        return made

    def instruction(self, p: op.Primitive) -> _Instruction | None:
        match p:
            case op.Gather() if self.form is not Form.VERY_SPARSE:
                code = Code.POINT if self.form is Form.READY else Code.GATHER
                return _Instruction(code, out=p.out, site=p.site)
            case op.Update() if self.input is None:
                return self._updating(_on(Code.UPDATE, p.layer), p)
            case op.Gather() | op.Update():  # not needed, and fused with its gradient
                return None
            case op.Forward() | op.Mix():
                rest = self._named("activations", p.activation)
                rest |= {"out": p.out, "extra": p.slope, "site": p.site}
                if isinstance(p, op.Forward):
                    return self._product(Code.FORWARD, p.layer, p.x, **rest)
                return self._mixing(Code.MIX, p, group=p.out.group, **rest)
            case op.Backward() | op.Unmix():
                rest = self._named("activations", p.activation) | {"out": p.out, "extra": p.gate}
                if isinstance(p, op.Backward):
                    return self._product(Code.BACKWARD, p.layer, p.delta, **rest)
                rest |= {"source": p.delta, "scaled": p.scaled, "group": p.mix.x.group}
                return self._mixing(Code.UNMIX, p.mix, **rest)
            case op.RowLoss():
                rest = self._named("losses", p.loss, "_loss") | {"group": p.scores.group}
                return _Instruction(Code.ROW_LOSS, source=p.scores, out=p.delta, **rest)
            case op.Output():  # the squared loss's output activation is the identity
                rest = self._named("losses", p.loss or "squared", "_loss")
                return _Instruction(Code.OUTPUT, source=p.source, group=p.source.group, **rest)
            case op.Gradient():
                return self._gradient(p)
            case op.MaxNorm():
                return _on(Code.MAX_NORM, p.layer)
        raise TypeError(f"A network has no {p}.")
