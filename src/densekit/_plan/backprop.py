"""Lowers a network to plans for training, for its gradient and for prediction."""

from collections.abc import Collection
from functools import lru_cache

from densekit._math.activations import ACTIVATIONS
from densekit._plan.network import Network
from densekit._plan.primitives import (
    Backward,
    Buffer,
    Forward,
    Gather,
    Gradient,
    MaxNorm,
    Output,
    Plan,
    Primitive,
    RowLoss,
    Update,
)


def training_plan(
    network: Network,
    batch: int,
    optimizer: str | None,
    *,
    dropout_sites: Collection[int] = (),
    max_norm: bool = False,
) -> Plan:
    """One step of backpropagation. With no optimizer, the plan only adds up the gradient."""
    gather, passes = _forward(network, dropout_sites, training=True)
    deltas = [Buffer(f"delta{layer.index}", layer.fan_out) for layer in network.layers]
    primitives: list[Primitive] = [gather, *passes]
    primitives.append(RowLoss(network.loss, passes[-1].out, deltas[-1]))
    for forward in reversed(passes):
        layer = forward.layer
        delta = deltas[layer.index]
        if layer.index > 0:
            below = passes[layer.index - 1]
            gate, activation = (below.slope, None) if below.slope else (below.out, below.activation)
            primitives.append(Backward(layer, delta, deltas[layer.index - 1], gate, activation))
        primitives.append(Gradient(layer, forward.x, delta))
        if optimizer is not None:
            primitives.append(Update(layer, optimizer))
    if max_norm:
        primitives += [MaxNorm(layer) for layer in network.layers[:-1]]
    return Plan(network, batch, tuple(primitives))


@lru_cache(maxsize=64)
def prediction_plan(network: Network, batch: int, layer: int | None = None) -> Plan:
    """The predictions or, if `layer` is given, that layer's output (raw scores for the last)."""
    gather, passes = _forward(
        network, (), training=False, depth=None if layer is None else layer + 1
    )
    output = Output(passes[-1].out, network.loss if layer is None else None)
    return Plan(network, batch, (gather, *passes, output))


def _forward(
    network: Network, sites: Collection[int], *, training: bool, depth: int | None = None
) -> tuple[Gather, list[Forward]]:
    gather = Gather(Buffer("input", network.widths[0]), 0 if 0 in sites else None)
    layers = network.layers[:depth]
    passes: list[Forward] = []
    for layer, activation in zip(layers, (*network.activations, "identity"), strict=False):
        x = passes[-1].out if passes else gather.out
        out = Buffer(f"out{layer.index}", layer.fan_out, exact=layer is layers[-1])
        site = layer.index + 1 if layer.index + 1 in sites else None
        keeps_slope = site is not None or not ACTIVATIONS[activation].slope_from_output
        slope = Buffer(f"slope{layer.index}", layer.fan_out) if training and keeps_slope else None
        passes.append(Forward(layer, x, out, activation, site, slope))
    return gather, passes
