"""The shape of a network, and where its parameters lie in the flat buffer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from densekit._math.formulas import Formula
from densekit._typing import Array


@dataclass(frozen=True)
class Layer:
    """A dense layer: row-major weights (fan_in, fan_out) at `offset`, then its biases."""

    index: int
    fan_in: int
    fan_out: int
    offset: int

    @property
    def weight_span(self) -> slice:
        return slice(self.offset, self.offset + self.fan_in * self.fan_out)

    @property
    def bias_span(self) -> slice:
        start = self.weight_span.stop
        return slice(start, start + self.fan_out)

    def weights(self, flat: Array) -> Array:
        """A view of this layer's weights in one model's flat buffer."""
        return flat[self.weight_span].reshape(self.fan_in, self.fan_out)

    def biases(self, flat: Array) -> Array:
        """A view of this layer's biases in one model's flat buffer."""
        return flat[self.bias_span]


def laid_out(shapes: Iterable[tuple[int, int]]) -> tuple[Layer, ...]:
    """Layers of these fans, one after another."""
    layers: list[Layer] = []
    for index, (fan_in, fan_out) in enumerate(shapes):
        layers.append(Layer(index, fan_in, fan_out, layers[-1].bias_span.stop if layers else 0))
    return tuple(layers)


class Architecture(ABC):
    """What an engine holds the parameters of. `widths` runs from the input onward."""

    widths: tuple[int, ...]
    #: Whether all that multiplies a weight is known to lie between -1 and 1.
    within_one: bool = False

    @property
    @abstractmethod
    def layers(self) -> tuple[Layer, ...]: ...

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.layers[-1].bias_span.stop


#: The kinds of stage besides "dense", in the order of `Mixer` in `_native/cpu/mixing.h`.
MIXERS = ("copy", "softmax", "layer_norm", "batch_norm", "embedding", "pool", "flatten", "table")
#: A table's entries are vectors of this many numbers, and a column's are a multiple of that many.
ENTRY_WIDTH, ENTRY_GRAIN = 4, 32


class Penalty(NamedTuple):
    """Adds l1 |w| + l2 w² to the mean loss, for each parameter w."""

    l1: float = 0.0
    l2: float = 0.0


NO_PENALTY = Penalty()


@dataclass(frozen=True)
class Stage:
    """One step up a network: its `kind` of work, and then an activation, `width` wide.

    A "table" embeds its last columns, each among its own `sizes` entries. A value is a position:
    a whole number picks an entry, and a fraction mixes two neighbours. The columns before those,
    a multiple of `ENTRY_WIDTH`, pass through.
    """

    kind: str
    width: int
    activation: str | Formula = "identity"
    #: Whether it has parameters that training changes.
    trains: bool = False
    #: Whether its biases, and a normalisation's scales, are among those.
    has_biases: bool = True
    has_scales: bool = False
    weight_penalty: Penalty = NO_PENALTY
    bias_penalty: Penalty = NO_PENALTY
    #: The rows of an embedding.
    entries: int = 0
    sizes: tuple[int, ...] = ()
    epsilon: float = 0.0
    momentum: float = 0.0
    #: Whether training normalises by each batch, rather than by the running statistics.
    batch_statistics: bool = False

    @property
    def passed(self) -> int:
        """The columns that a table leaves as they are."""
        return self.width - ENTRY_WIDTH * len(self.sizes)

    @property
    def starts(self) -> tuple[int, ...]:
        """The first entry of each of a table's columns, and then the number of all."""
        return tuple(accumulate(self.sizes, initial=0))

    def shapes(self, fan_in: int) -> list[tuple[int, int]]:
        """Its layers' fans. A normalisation's are scales and shifts, then means and variances."""
        if self.kind == "table":  # in rows that no engine needs to pad
            return [(sum(self.sizes) * ENTRY_WIDTH // 16, 16)]
        vectors = {"layer_norm": 2, "batch_norm": 4}.get(self.kind, 0)
        rows = {"dense": fan_in, "embedding": self.entries}.get(self.kind)
        return [(rows, self.width)] if rows else [(0, self.width)] * vectors


class Feedforward(Architecture):
    """Stages in a row. The last has no activation if it is to be trained: `loss` includes it.

    A sample is `steps` rows of the data, which a pool or a flattening makes one.
    """

    stages: tuple[Stage, ...]
    loss: str | Formula
    steps: int = 1

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        shapes = map(Stage.shapes, self.stages, self.widths)
        return laid_out([*chain.from_iterable(shapes)] or [(0, 1)])

    @cached_property
    def layers_by_stage(self) -> tuple[tuple[Layer, ...], ...]:
        layers, shapes = iter(self.layers), map(Stage.shapes, self.stages, self.widths)
        return tuple(tuple(next(layers) for _ in own) for own in shapes)


@dataclass(frozen=True)
class Stack(Feedforward):
    inputs: int
    stages: tuple[Stage, ...]
    loss: str | Formula
    steps: int = 1

    @cached_property
    def widths(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.inputs, *(stage.width for stage in self.stages)


@dataclass(frozen=True)
class Network(Feedforward):
    """Dense layers alone.

    `activations` has a name for each hidden layer, and `loss` implies the output's activation.
    """

    widths: tuple[int, ...]
    activations: tuple[str, ...]
    loss: str

    @cached_property
    def stages(self) -> tuple[Stage, ...]:  # type: ignore[override]
        pairs = zip(self.widths[1:], (*self.activations, "identity"), strict=True)
        return tuple(Stage("dense", width, activation, trains=True) for width, activation in pairs)
