"""Turns primitives into the epilogues and heads that end a job."""

from densekit._engines.cuda import jobs
from densekit._engines.cuda.layout import Arena, parameters_name
from densekit._engines.cuda.tuning import padded
from densekit._engines.records import three
from densekit._math.formulas import Formula
from densekit._plan import primitives as op


def _named(what: str | Formula, suffix: str = "") -> str | jobs.Formula:
    if isinstance(what, str):
        return what + suffix
    nodes = [
        jobs.Node(
            operation=f"{name}_op",
            **dict(zip("abc", three(arguments), strict=True)),
            constant=constant,
        )
        for name, arguments, constant in what.nodes
    ]
    return jobs.Formula(
        nodes=nodes, result=what.result, derivative=what.derivative, normalises=what.normalises
    )


def _unstored(buffer: op.Buffer) -> jobs.View:
    return jobs.View(name=buffer.name, offset=0, ld=padded(buffer.width), exact=buffer.exact)


def activate(
    p: op.Forward | op.Mix, arena: Arena, *, in_chain: bool = False, on_chip: bool = False
) -> jobs.Activate:
    """In a chain, only what a gradient product will read leaves shared memory. `on_chip`, none."""
    needed = any(isinstance(q, op.Gradient) and q.x == p.out for q in arena.plan.primitives)
    stores_out = not on_chip and (needed or not in_chain)
    slope = arena.view(p.slope) if p.slope and not (in_chain or on_chip) else None
    # A normalisation's shifts are its biases.
    biased = p.layer if isinstance(p, op.Forward) else p.layers[1] if len(p.layers) > 1 else None
    return jobs.Activate(
        name=parameters_name(biased) if biased else "",
        activation=_named(p.activation),
        biases=arena.layer(biased).bias_span.start if biased else -1,
        group=p.out.group,
        width=p.out.width,
        site=-1 if p.site is None else p.site,
        out=arena.view(p.out) if stores_out else _unstored(p.out),
        slope=slope,
        stores_out=stores_out,
    )


def gate(
    p: op.Backward | op.Unmix, arena: Arena, *, in_chain: bool = False, on_chip: bool = False
) -> jobs.Gate:
    assert p.out is not None
    assert p.gate is not None
    return jobs.Gate(
        name=p.gate.name,
        activation=p.activation or "stored_slope",
        gates=None if in_chain or on_chip else arena.view(p.gate),
        out=_unstored(p.out) if on_chip else arena.view(p.out),
        stores_out=not on_chip,
    )


def head(p: op.RowLoss | op.Output, arena: Arena, *, on_chip: bool = False) -> jobs.Output:
    if isinstance(p, op.RowLoss):
        return jobs.RowLoss(
            loss=_named(p.loss, "_loss"),
            width=p.scores.width,
            group=p.scores.group,
            delta=_unstored(p.delta) if on_chip else arena.view(p.delta),
            stores_delta=not on_chip,
        )
    # The squared loss's output activation is the identity.
    return jobs.Output(
        loss=f"{p.loss or 'squared'}_loss", width=p.source.width, group=p.source.group
    )
