"""The graph of a `Sequential`."""

import numpy as np

from densekit._io.onnx_file import Axes, Graph, Value
from densekit._models.export.stages import forward
from densekit._models.sequential.layer import Shape, shown
from densekit._models.sequential.layers import Embedding
from densekit._models.sequential.lowering import lower
from densekit._models.sequential.model import Sequential


def add_sequential(graph: Graph, model: Sequential, *, mask: bool) -> None:
    if not model.layers:
        raise ValueError("The model has no layers.")
    shape, first = model.input_shape[1:], model.layers[0]
    table = first if isinstance(first, Embedding) else None
    axes = _axes(shape)
    rows = axes if table else axes[:-1]
    if mask and len(rows) < 2:
        raise ValueError(f"The model takes inputs of shape {shown(shape)}, with no steps to mask.")
    x = graph.input("input", axes, np.int64 if table else None)
    present = _with_axes(graph.input("mask", rows[:2], np.bool_), 2, len(rows)) if mask else None
    if table:
        zero = graph.integers(0)
        x = x if present is None else present.then("Where", x, zero)
        present = x.then("Equal", zero).then("Not") if table.mask_zero else present
    if present is not None:
        present = _with_axes(present, len(rows), len(rows) + 1)
    # No stage depends on a length that may vary. With `masked`, a first Flatten stays a stage.
    lowered = lower(model.layers, tuple(size or 1 for size in shape), masked=True)
    result = forward(lowered.predictor(), lowered.flat(np.dtype(np.float64)), x, present)
    graph.output("output", result, _axes(model.output_shape[1:]))


def _axes(shape: Shape) -> Axes:
    return "batch", *(size or "steps" for size in shape)


def _with_axes(x: Value, rank: int, wanted: int) -> Value:
    """With axes of size 1 at its end."""
    return x if rank == wanted else x.then("Unsqueeze", x.graph.integers(range(rank, wanted)))
