"""The primitives that a plan lists. Which of them are fused is each engine's choice.

A dropout `site` numbers a place where units are dropped: site i is the input of layer i. Its rate
is run-time data, like every other number that a search would vary.
"""

from dataclasses import dataclass
from functools import cached_property

from densekit._plan.network import Layer, Network


@dataclass(frozen=True)
class Buffer:
    """One value for each row of the batch and each of `width` columns.

    An `exact` buffer feeds no product, so it is never rounded to TF32 or bf16.
    """

    name: str
    width: int
    exact: bool = False


@dataclass(frozen=True)
class Gather:
    """out = dropout(scaled rows of the data)."""

    out: Buffer
    site: int | None = None


@dataclass(frozen=True)
class Forward:
    """out = dropout(activation(x @ weights + biases)), and its derivative in `slope` if given."""

    layer: Layer
    x: Buffer
    out: Buffer
    activation: str
    site: int | None = None
    slope: Buffer | None = None


@dataclass(frozen=True)
class RowLoss:
    """Adds up the rows' weighted losses; delta = their derivatives with respect to `scores`."""

    loss: str
    scores: Buffer
    delta: Buffer


@dataclass(frozen=True)
class Output:
    """Hands `source` to the caller, through the output activation of `loss` if one is named."""

    source: Buffer
    loss: str | None = None


@dataclass(frozen=True)
class Backward:
    """out = (delta @ weights.T) * slope.

    `gate` holds the slope itself if `activation` is None, or else that activation's output.
    """

    layer: Layer
    delta: Buffer
    out: Buffer
    gate: Buffer
    activation: str | None


@dataclass(frozen=True)
class Gradient:
    """Adds x.T @ delta, and the column sums of delta, to the layer's gradient."""

    layer: Layer
    x: Buffer
    delta: Buffer


@dataclass(frozen=True)
class Update:
    """Uses up the layer's gradient: adds the L2 term, averages over the batch and takes a step."""

    layer: Layer
    optimizer: str


@dataclass(frozen=True)
class MaxNorm:
    """Shrinks each unit's incoming weights to the largest norm allowed."""

    layer: Layer


Primitive = Gather | Forward | RowLoss | Output | Backward | Gradient | Update | MaxNorm


@dataclass(frozen=True)
class Plan:
    """What to do with each batch of at most `batch` rows."""

    network: Network
    batch: int
    primitives: tuple[Primitive, ...]

    def __hash__(self) -> int:
        # Engines look a plan up on every call, and hashing each primitive would show in small ones.
        return hash((self.network.widths, self.batch, len(self.primitives)))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """Every buffer, in the order of first use."""
        values = (value for primitive in self.primitives for value in vars(primitive).values())
        return tuple(dict.fromkeys(value for value in values if isinstance(value, Buffer)))

    @cached_property
    def optimizer(self) -> str | None:
        return next((p.optimizer for p in self.primitives if isinstance(p, Update)), None)

    @cached_property
    def output(self) -> Buffer:
        return next(p.source for p in self.primitives if isinstance(p, Output))

    @cached_property
    def flops_per_row(self) -> int:
        products = (p for p in self.primitives if isinstance(p, Forward | Backward | Gradient))
        return sum(2 * p.layer.fan_in * p.layer.fan_out for p in products)
