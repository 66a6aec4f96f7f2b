"""The graphs of the estimators, with the names that skl2onnx gives to inputs and outputs."""

import warnings
from typing import Any

import numpy as np

from densekit._io.onnx_file import Graph, Value
from densekit._models.export.functions import ACTIVATIONS, HIDDEN_MEANS
from densekit._models.export.stages import forward, looked_up
from densekit._models.mlp.base import BaseMLP
from densekit._models.mlp.classifier import MLPClassifier
from densekit._models.mlp.weights import mlp_network
from densekit._models.rbm.fitted import Fitted
from densekit._plan.inputs import Dataset
from densekit._typing import Array

#: Rounding the input may move a scaled feature by this much without a warning.
_MOST_ROUNDING = 1e-4


def add_mlp(graph: Graph, model: BaseMLP) -> None:
    model._check_consistent()
    members = model._members
    width, *_, outputs = members[0]._weights().widths
    x, every = graph.input("X", ("batch", width)), []
    for member in members:
        weights = member._weights()
        scaled = _scaled(x, graph, member._dataset(np.empty((0, width)), width), weights.flat.dtype)
        network = mlp_network(weights.widths, member.activation, "squared")
        every.append(forward(network, weights.flat, scaled))
    if isinstance(model, MLPClassifier):
        _classify(graph, model, every, outputs)
    else:
        means = [z.then("Exp") if model.out_activation_ == "exp" else z for z in every]
        graph.output("variable", _mean(means), ("batch", outputs))


def _mean(values: list[Value]) -> Value:
    return values[0].then("Sum", *values[1:]) * (1 / len(values)) if values[1:] else values[0]


def add_machines(graph: Graph, layers: list[Fitted]) -> None:
    """The `transform` of Boltzmann machines, each on the one before."""
    if any(fitted.sampler.texture for fitted in layers):
        raise ValueError(
            'sigmoid="texture" cannot be exported: only a GPU has it. Set it to "exp".'
        )
    coding = layers[0].coding
    units = coding.units
    if coding.has_states:
        states = graph.input("X", ("batch", units.count), np.int64)
        x = looked_up(np.eye(units.levels), states).then("Flatten", axis=1)
    else:
        x, data = (
            graph.input("X", ("batch", units.count)),
            coding.dataset(np.empty((0, units.count))),
        )
        x = _scaled(x, graph, data, layers[0].parameters.dtype)
    for fitted in layers:
        hidden = fitted.machine.hidden
        x = HIDDEN_MEANS[hidden.units.kind](x @ fitted.weights + fitted.vector(hidden.biases))
    graph.output("variable", x, ("batch", layers[-1].machine.widths[1]))


def _scaled(x: Value, graph: Graph, data: Dataset, fitted_in: np.dtype[Any]) -> Value:
    """The input, scaled as `data` is.

    Folded into the weights, a large shift would cancel the product's digits. So it is subtracted
    first, in two parts if one number of the graph's type cannot hold it.
    """
    if data.shift is None or data.scale is None:
        return x
    coarse = data.shift.astype(graph.dtype)
    for part in (coarse, data.shift - coarse):
        x = x - part if part.any() else x
    rounding = np.abs(np.spacing(coarse) * data.scale) / 2
    if fitted_in.itemsize > graph.dtype.itemsize and rounding.max() > _MOST_ROUNDING:
        warnings.warn(
            f"Feature {rounding.argmax()} is so far from zero that an input in {graph.dtype} "
            f"rounds it by up to {rounding.max():.2g} of its scale. Export with the dtype float64.",
            stacklevel=4,
        )
    return x * data.scale


def _classify(graph: Graph, model: MLPClassifier, every: list[Value], outputs: int) -> None:
    """One model's labels come from its raw scores, and an ensemble's from its mean chances."""
    classes, softmax = _storable(model.classes_), model.out_activation_ == "softmax"
    graph.metadata["classes"] = classes.tolist()
    if model._is_binary:
        every = [(-scores).then("Concat", scores, axis=1) for scores in every]
        classes, outputs = classes.take([0, 1], mode="clip"), 2
    chances = _mean(
        [z.then("Softmax", axis=1) if softmax else ACTIVATIONS["logistic"](z) for z in every]
    )
    scores = chances - 0.5 if every[1:] else every[0]
    if not (softmax or model._is_binary):
        chosen = scores.then("Greater", 0).cast(np.int64)
        graph.output("label", chosen, ("batch", outputs), np.int64)
    else:
        places = scores.then("ArgMax", axis=1, keepdims=0)
        labels = graph.constant(classes, classes.dtype).then("Gather", places)
        graph.output("label", labels, ("batch",), classes.dtype)
    graph.output("probabilities", chances, ("batch", outputs))


def _storable(classes: Array) -> Array:
    """Text as objects, and whole numbers as int64 if they fit."""
    labels = classes.tolist()
    if all(isinstance(label, str) for label in labels):
        return np.array([str(label) for label in labels], object)
    numbers = np.array(labels)
    if classes.dtype.kind not in "biufO" or numbers.dtype.kind not in "biuf":
        raise ValueError(f"ONNX takes text or numbers as labels, not {classes[0]!r}.")
    return classes if numbers.tolist() != labels else numbers
