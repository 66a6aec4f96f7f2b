"""Lowers a network to plans for training, for its gradient and for prediction."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

from densekit._math.activations import ACTIVATIONS
from densekit._plan import primitives as op
from densekit._plan.network import Feedforward, Layer, Stage
from densekit._plan.primitives import Buffer, Plan

Pass = op.Forward | op.Mix


def training_plan(
    network: Feedforward,
    batch: int,
    optimizer: str | None,
    *,
    dropout_sites: Collection[int] = (),
    max_norm: bool = False,
    decays_biases: bool = False,
) -> Plan:
    """One step of backpropagation, down to the lowest stage that trains.

    With no optimizer, the plan only adds up the gradient.
    """
    stages = network.stages
    lowest = next((i for i, stage in enumerate(stages) if stage.trains), len(stages))
    gather, passes = _forward(network, dropout_sites, lowest, training=True, tracks=bool(optimizer))
    primitives: list[op.Primitive] = [gather, *passes, _loss(network, passes[-1])]
    for i in reversed(range(lowest, len(stages))):
        backward, gradients = _backward(
            network, passes, i, _gate(passes, i) if i > lowest else None
        )
        primitives += backward
        for gradient in gradients:
            primitives.append(gradient)
            if optimizer is not None:
                primitives.append(_update(stages[i], gradient, optimizer, decays_biases))
    if max_norm:
        primitives += [op.MaxNorm(layer) for layer in network.layers[:-1]]
    return Plan(network, batch, tuple(primitives))


@lru_cache(maxsize=64)
def prediction_plan(network: Feedforward, batch: int, layer: int | None = None) -> Plan:
    """The predictions or, if `layer` is given, that stage's output (raw scores for the last)."""
    depth = len(network.stages) if layer is None else layer + 1
    gather, passes = _forward(network, (), depth, training=False, depth=depth)
    loss = network.loss if layer is None and isinstance(network.loss, str) else None
    return Plan(network, batch, (gather, *passes, op.Output(passes[-1].out, loss)))


def training_output_plan(network: Feedforward, batch: int, dropout_sites: Collection[int]) -> Plan:
    """The last stage's output as training sees it, with running statistics moved."""
    depth = len(network.stages)
    gather, passes = _forward(network, dropout_sites, depth, training=True, tracks=True)
    return Plan(network, batch, (gather, *passes, op.Output(passes[-1].out)))


def input_gradient_plan(network: Feedforward, batch: int, dropout_sites: Collection[int]) -> Plan:
    """The derivative of each row's loss with respect to the network's input."""
    gather, passes = _forward(network, dropout_sites, 0, training=True)
    primitives: list[op.Primitive] = [gather, *passes, _loss(network, passes[-1])]
    result = Buffer("input_delta", gather.out.width, exact=True)
    for i in reversed(range(len(passes))):
        gate = _gate(passes, i) if i else (result, gather.out, "identity")
        primitives += _backward(network, passes, i, gate)[0]
    return Plan(network, batch, (*primitives, op.Output(result)))


def _forward(
    network: Feedforward,
    sites: Collection[int],
    lowest: int,
    *,
    training: bool,
    tracks: bool = False,
    depth: int | None = None,
) -> tuple[op.Gather, list[Pass]]:
    """Stages from `lowest` up keep what their backward pass will need."""
    stages = network.stages[:depth]
    feeds_product = [stage.kind == "dense" for stage in stages] + [False]
    x = Buffer("input", network.widths[0], exact=not feeds_product[0])
    gather, passes = op.Gather(x, 0 if 0 in sites else None), list[Pass]()
    for i, (stage, layers) in enumerate(zip(stages, network.layers_by_stage, strict=False)):
        group = network.steps if stage.kind in ("pool", "flatten") else x.group
        out = Buffer(f"out{i}", stage.width, exact=not feeds_product[i + 1], group=group)
        site, activation = i + 1 if i + 1 in sites else None, stage.activation
        simple = isinstance(activation, str) and ACTIVATIONS[activation].slope_from_output
        keeps_slope = i >= lowest and (site is not None or not simple)
        slope = Buffer(f"slope{i}", stage.width, group=group) if keeps_slope else None
        if stage.kind == "dense":
            passes.append(op.Forward(layers[0], x, out, activation, site, slope))
        else:
            live = training and stage.kind == "batch_norm" and stage.batch_statistics
            passes.append(
                op.Mix(stage, layers, x, out, activation, site, slope, live, live and tracks)
            )
        x = out
    return gather, passes


def _delta(p: Pass) -> Buffer:
    """The loss's derivative with respect to what a stage hands its activation."""
    return replace(p.out, name=p.out.name.replace("out", "delta"), exact=False)


def _loss(network: Feedforward, last: Pass) -> op.RowLoss:
    return op.RowLoss(network.loss, last.out, _delta(last))


def _gate(passes: list[Pass], i: int) -> tuple[Buffer, Buffer, str | None]:
    """The delta below stage i, and the `gate` and `activation` that give its slope."""
    below = passes[i - 1]
    if below.slope is not None or not isinstance(below.activation, str):
        assert below.slope is not None
        return _delta(below), below.slope, None
    return _delta(below), below.out, below.activation


def _backward(
    network: Feedforward, passes: list[Pass], i: int, gate: tuple[Buffer, Buffer, str | None] | None
) -> tuple[list[op.Primitive], list[op.Gradient]]:
    """What takes the delta down through stage i, if there is a `gate`; and its gradients."""
    p, stage, delta = passes[i], network.stages[i], _delta(passes[i])
    if isinstance(p, op.Forward):
        gradient = op.Gradient(p.layer, p.x, delta, stage.has_biases)
        return [op.Backward(p.layer, delta, *gate)] if gate else [], [gradient] * stage.trains
    if stage.kind in ("embedding", "table"):
        table = stage if stage.kind == "table" else None
        gradient = op.Gradient(p.layers[0], p.x, delta, biases=False, looks_up=True, table=table)
        return [], [gradient] * stage.trains
    scaled = replace(delta, name=f"scaled{i}") if stage.trains and stage.has_scales else None
    sums: list[tuple[Layer, Buffer]] = [(p.layers[0], scaled)] if scaled else []
    sums += [(p.layers[1], delta)] if stage.trains and stage.has_biases else []
    out, gates, activation = gate or (None, None, None)
    unmix = op.Unmix(p, delta, out, gates, activation, scaled)
    return [unmix] if gate or scaled else [], [op.Gradient(layer, None, d) for layer, d in sums]


def _update(stage: Stage, p: op.Gradient, optimizer: str, decays_biases: bool) -> op.Update:
    scales = p.x is None and p.delta.name.startswith("scaled")
    of_biases = stage.weight_penalty if scales else stage.bias_penalty
    return op.Update(p.layer, optimizer, stage.weight_penalty, of_biases, decays_biases, p.biases)
