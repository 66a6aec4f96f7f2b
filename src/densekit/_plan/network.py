"""The shape of a network, and where its parameters lie in the flat buffer."""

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


@dataclass(frozen=True)
class Network:
    """Dense layers in a row.

    `widths` runs from the input to the output, `activations` has a name for each hidden layer,
    and `loss` implies the output's activation.
    """

    widths: tuple[int, ...]
    activations: tuple[str, ...]
    loss: str

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        layers: list[Layer] = []
        for index, (fan_in, fan_out) in enumerate(pairwise(self.widths)):
            layers.append(Layer(index, fan_in, fan_out, layers[-1].bias_span.stop if layers else 0))
        return tuple(layers)

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.layers[-1].bias_span.stop
