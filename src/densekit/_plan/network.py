"""The shape of a network, and where its parameters lie in the flat buffer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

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


@dataclass(frozen=True)
class Network(Architecture):
    """Dense layers in a row.

    `activations` has a name for each hidden layer, and `loss` implies the output's activation.
    """

    widths: tuple[int, ...]
    activations: tuple[str, ...]
    loss: str

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return laid_out(pairwise(self.widths))
