"""The shape of a restricted Boltzmann machine, and where its parameters lie in the flat buffer."""

from dataclasses import dataclass
from functools import cached_property

from densekit._math.units import UNITS, Unit
from densekit._plan.network import Architecture, Layer, laid_out
from densekit._typing import Array

#: The share of the way that the hidden centres move toward each batch's means.
CENTRE_RATE = 0.1


@dataclass(frozen=True)
class Units:
    """`count` units of one kind, each of `levels` columns."""

    kind: str
    count: int
    levels: int = 1

    @property
    def width(self) -> int:
        return self.count * self.levels

    @property
    def formulas(self) -> Unit:
        return UNITS[self.kind]

    def split(self, columns: Array) -> Array:
        """(..., width) as (..., count, levels), which is what `formulas` take."""
        return columns.reshape(*columns.shape[:-1], self.count, self.levels)


@dataclass(frozen=True)
class Side:
    """One of the two sides, with a value for each column in the biases of three layers.

    `centres` are the means that centring subtracts. `base` are the inputs at infinite temperature.
    """

    is_hidden: bool
    units: Units
    biases: Layer
    centres: Layer
    base: Layer


@dataclass(frozen=True)
class Boltzmann(Architecture):
    """Its first layer has the weights and the hidden biases. The others have only biases."""

    visible_units: Units
    hidden_units: Units
    within_one: bool = False

    @cached_property
    def widths(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.visible_units.width, self.hidden_units.width

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        visible, hidden = self.widths
        return laid_out([(visible, hidden), *[(0, hidden)] * 2, *[(0, visible)] * 3])

    @cached_property
    def hidden(self) -> Side:
        return Side(True, self.hidden_units, *self.layers[:3])

    @cached_property
    def visible(self) -> Side:
        return Side(False, self.visible_units, *self.layers[3:])

    def opposite(self, side: Side) -> Side:
        return self.visible if side.is_hidden else self.hidden
