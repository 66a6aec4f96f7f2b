"""Packs a plan into the instructions of `_native/cpu/machine.h`."""

import struct
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import lru_cache

from densekit._engines.cpu import builds
from densekit._engines.records import struct_name
from densekit._plan import primitives as op
from densekit._plan.network import Layer

Code = IntEnum("Code", "GATHER POINT FORWARD ROW_LOSS OUTPUT BACKWARD GRADIENT MAX_NORM", start=0)
Route = IntEnum("Route", "TILES BLAS SPARSE", start=0)

#: For each build, how long the shortest side of a product must be for BLAS to be the faster.
BLAS_FROM = {"avx512": 2048, "avx2": 2048, "portable": 32}
_NO_LAYER = Layer(0, 0, 0, 0)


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


@lru_cache(maxsize=64)
def lower(plan: op.Plan, rows: int, build: str, form: Form) -> Program:
    """`rows` is the most in a batch."""
    module, buffers = builds.load(build), plan.buffers
    gather = next(p for p in plan.primitives if isinstance(p, op.Gather))

    def dense_route(layer: Layer) -> Route:
        return (
            Route.BLAS
            if min(rows, layer.fan_in, layer.fan_out) >= BLAS_FROM[build]
            else Route.TILES
        )

    first_route = dense_route(plan.network.layers[0])
    if gather.site is not None or (form is Form.READY and first_route is Route.BLAS):
        form = Form.GENERAL
    if form is Form.VERY_SPARSE:
        first_route = Route.SPARSE
    optimizers = {p.layer: p.optimizer for p in plan.primitives if isinstance(p, op.Update)}
    packed: list[bytes] = []
    routes = set()

    def place(names: list[str], name: str | None) -> int:
        return -1 if name is None else names.index(struct_name(name))

    def emit(
        code: Code,
        formula: int = -1,
        layer: Layer = _NO_LAYER,
        uses: tuple[op.Buffer | None, ...] = (),
        site: int | None = None,
    ) -> None:
        route = first_route if uses[:1] == (gather.out,) else dense_route(layer)
        routes.add(route)
        indices = [-1 if b is None else buffers.index(b) for b in (*uses, None, None, None)[:3]]
        shape = layer.offset, layer.fan_in, layer.fan_out
        packed.append(
            struct.pack(
                "=10q", code, route, formula, *shape, *indices, -1 if site is None else site
            )
        )

    for p in plan.primitives:
        match p:
            case op.Gather():
                if form is not Form.VERY_SPARSE:
                    emit(
                        Code.POINT if form is Form.READY else Code.GATHER,
                        uses=(None, p.out),
                        site=p.site,
                    )
            case op.Forward():
                emit(
                    Code.FORWARD,
                    place(module.activations, p.activation),
                    p.layer,
                    (p.x, p.out, p.slope),
                    p.site,
                )
            case op.RowLoss():
                emit(
                    Code.ROW_LOSS, place(module.losses, f"{p.loss}_loss"), uses=(p.scores, p.delta)
                )
            case op.Output():  # the squared loss's output activation is the identity
                emit(
                    Code.OUTPUT,
                    place(module.losses, f"{p.loss or 'squared'}_loss"),
                    uses=(p.source,),
                )
            case op.Backward():
                emit(
                    Code.BACKWARD,
                    place(module.activations, p.activation),
                    p.layer,
                    (p.delta, p.out, p.gate),
                )
            case op.Gradient():
                emit(
                    Code.GRADIENT,
                    place(module.optimizers, optimizers.get(p.layer)),
                    p.layer,
                    (p.x, p.delta),
                )
            case op.Update():
                pass  # fused with its gradient
            case op.MaxNorm():
                emit(Code.MAX_NORM, layer=p.layer)
            case _:
                raise TypeError(f"A network has no {p}.")
    widths = [
        0 if buffer == gather.out and form is not Form.GENERAL else buffer.width
        for buffer in buffers
    ]
    return Program("Machine", (b"".join(packed), widths), Route.BLAS in routes)
