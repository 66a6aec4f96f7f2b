"""A network's stages as ONNX nodes, on tensors that keep their axes of steps."""

import numpy as np

from densekit._io.onnx_file import Value
from densekit._models.export.functions import activated
from densekit._plan.network import Feedforward, Layer, Stage
from densekit._typing import Array


def forward(network: Feedforward, flat: Array, x: Value, present: Value | None = None) -> Value:
    """The last stage's output, with zeros where `present`, whose last axis is 1, is false."""
    for stage, layers in zip(network.stages, network.layers_by_stage, strict=True):
        if stage.kind in ("pool", "flatten"):
            x, present = _joined(stage, x, present), None
        else:
            x = _row_by_row(stage, layers, flat, x)
        x = activated(x, stage.activation)
    if network.loss == "softmax":
        x = x.then("Softmax", axis=-1)
    return _masked(x, present)


def looked_up(table: Array, numbers: Value) -> Value:
    """Gather counts a negative number from the end, so that is made one that it refuses."""
    graph = numbers.graph
    negative = numbers.then("Less", graph.integers(0))
    return graph.node("Gather", table, negative.then("Where", graph.integers(len(table)), numbers))


def _masked(x: Value, present: Value | None) -> Value:
    """By choosing rather than multiplying, since padding may be NaN."""
    return x if present is None else present.then("Where", x, 0)


def _joined(stage: Stage, x: Value, present: Value | None) -> Value:
    x = _masked(x, present)
    if stage.kind == "flatten":
        return x.then("Flatten", axis=1)
    if present is None:
        return x.then("ReduceMean", axes=[1], keepdims=0)
    steps = x.graph.integers([1])
    counts = present.cast(x.graph.dtype).then("ReduceSum", steps, keepdims=0)
    return x.then("ReduceSum", steps, keepdims=0) / counts.then("Max", 1)


def _row_by_row(stage: Stage, layers: tuple[Layer, ...], flat: Array, x: Value) -> Value:
    vectors = [layer.biases(flat).astype(np.float64) for layer in layers]
    match stage.kind:
        case "copy":
            return x
        case "softmax":
            return x.then("Softmax", axis=-1)
        case "embedding":
            return looked_up(layers[0].weights(flat), x)
        case "dense":
            product = x @ layers[0].weights(flat)
            return product + vectors[0] if stage.has_biases else product
        case "batch_norm":
            scales, shifts, means, variances = vectors
            return (x - means) * (scales / np.sqrt(variances + stage.epsilon)) + shifts
        case "layer_norm":
            centred = x - x.then("ReduceMean", axes=[-1])
            variance = (centred * centred).then("ReduceMean", axes=[-1])
            return centred / (variance + stage.epsilon).then("Sqrt") * vectors[0] + vectors[1]
    raise ValueError(f"A stage of the kind {stage.kind!r} cannot be exported.")
