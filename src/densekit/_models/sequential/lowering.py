"""Turns layers into the stages that engines run, and moves weights between the two."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from densekit._math.formulas import Formula
from densekit._models.sequential import activations
from densekit._models.sequential.layer import Layer, Shape
from densekit._models.sequential.layers import Dropout, Embedding, Flatten
from densekit._plan.network import Stack, Stage
from densekit._typing import Array


@dataclass(frozen=True, eq=False)
class Lowered:
    """Layers, for samples of one shape: `steps` rows of `inputs` values."""

    inputs: int
    steps: int
    stages: tuple[Stage, ...]
    #: For each stage, the layer that has its weights, and the rate at which its input is dropped.
    owners: tuple[Layer | None, ...]
    dropout: tuple[float, ...]
    #: The activation that follows the last stage, as the user wrote it.
    ending: str
    output_shape: Shape

    @property
    def sites(self) -> list[int]:
        return [site for site, rate in enumerate(self.dropout) if rate]

    def stack(self, loss: str | Formula = "squared") -> Stack:
        """Up to the raw scores."""
        return Stack(self.inputs, self.stages, loss, self.steps)

    def predictor(self) -> Stack:
        """Through the last activation too."""
        ending = activations.lowered(self.ending)
        if ending == "softmax":
            return self.stack("softmax")
        stages = *self.stages[:-1], replace(self.stages[-1], activation=ending)
        return Stack(self.inputs, stages, "squared", self.steps)

    def with_a_second_step(self) -> "Lowered | None":
        """For samples of one step that are pooled or flattened: the same, with a masked step added.

        Engines tell a step from its whole sample by their sizes, which must therefore differ.
        """
        if self.steps > 1 or not any(stage.kind in ("pool", "flatten") for stage in self.stages):
            return None
        stages = (replace(s, kind="pool") if s.kind == "flatten" else s for s in self.stages)
        return replace(self, steps=2, stages=tuple(stages))

    def views(self, flat: Array) -> Iterator[tuple[Layer, str, Array]]:
        """Where each weight that a layer can have lies in a flat buffer."""
        for owner, layers in zip(self.owners, self.stack().layers_by_stage, strict=True):
            parts = [p for own in layers for p in (own.weights(flat), own.biases(flat)) if p.size]
            if owner is not None:
                yield from (
                    (owner, *pair) for pair in zip(owner._weight_names, parts, strict=False)
                )

    def flat(self, dtype: np.dtype[Any]) -> Array:
        flat = np.zeros(self.stack().size, dtype)
        for layer, name, view in self.views(flat):
            view[:] = layer._arrays.get(name, name == "gamma")
        return flat

    def store(self, flat: Array) -> None:
        """Gives the layers their parts of it."""
        for layer, name, view in self.views(flat):
            if name in layer._arrays:
                layer._arrays[name][:] = view

    def penalty(self, flat: Array) -> float:
        total = 0.0
        for layer, name, view in self.views(flat):
            if layer.trainable and any(penalty := layer._penalty(name)):
                total += penalty.l1 * np.abs(view).sum() + penalty.l2 * np.square(view).sum()
        return float(total)


class _Stages:
    """A stage takes up the activation and then the dropout that follow it."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.stages: list[Stage] = []
        self.owners: list[Layer | None] = []
        self.dropout = [0.0]
        self.ending = "linear"

    def add(self, stage: Stage | None = None, owner: Layer | None = None) -> None:
        """By default, a stage that only copies."""
        self.stages.append(stage or Stage("copy", self.width))
        self.owners.append(owner)
        self.dropout.append(0.0)
        self.width, self.ending = self.stages[-1].width, "linear"

    def activate(self, text: str) -> None:
        activation = activations.lowered(text)
        if activation == "softmax":
            self.add(Stage("softmax", self.width))
        elif activation != "identity":
            if not self.stages or self.dropout[-1] or self.ending != "linear":
                self.add()
            self.stages[-1], self.ending = replace(self.stages[-1], activation=activation), text

    def drop(self, rate: float) -> None:
        if rate and self.dropout[-1]:
            self.add()
        self.dropout[-1] = rate or self.dropout[-1]

    def end(self) -> None:
        """Takes the last activation off, for the loss to include."""
        last = self.stages[-1] if self.stages else None
        if last and last.kind == "softmax" and self.ending == "linear" and not self.dropout[-1]:
            del self.stages[-1], self.owners[-1], self.dropout[-1]
            if not self.stages or self.dropout[-1] or self.stages[-1].activation != "identity":
                self.add()
            self.ending = "softmax"
        elif last is None or self.dropout[-1]:
            self.add()
        else:
            self.stages[-1] = replace(last, activation="identity")


def lower(layers: Sequence[Layer], shape: Shape, *, masked: bool, alone: bool = False) -> Lowered:
    """`shape` has no None. A layer `alone` is put between two copies, so that nothing is folded."""
    looks_up = isinstance(layers[0], Embedding)
    folds = isinstance(layers[0], Flatten) and not (masked or alone)
    shape = (math.prod(shape),) if folds else shape
    inputs, steps = (1, math.prod(shape)) if looks_up else (shape[-1], math.prod(shape[:-1]))
    made = _Stages(inputs)
    if alone and isinstance(layers[0]._core, Dropout):
        made.add()
    for layer in layers:
        core = layer._core
        if stage := core._stage(shape):
            made.add(stage, core)
        made.activate(getattr(core, "activation", "linear"))
        made.drop(core.rate if isinstance(core, Dropout) else 0)
        shape = layer._output_shape(shape)
    if alone:
        made.add()
    made.end()
    stages, owners = tuple(made.stages), tuple(made.owners)
    return Lowered(inputs, steps, stages, owners, tuple(made.dropout), made.ending, shape)
