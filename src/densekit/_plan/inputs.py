"""What a plan runs on: the data, the row order, a model's settings and its state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse

from densekit._math.optimizers import OPTIMIZERS, Moments
from densekit._math.random import permute
from densekit._typing import Array

#: The types in which engines read data, so that it need not be converted. The order is that of
#: `Source` in `_native/math/source.h`.
SOURCE_TYPES = tuple(map(np.dtype, ("float64", "float32", "uint8", "int32", "int64")))


class DeviceArray(ABC):
    """A matrix in a GPU's memory. `strides` counts elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    pointer: int
    ordinal: int

    @abstractmethod
    def is_finite(self) -> bool:
        """Whether it holds no NaN or infinity."""

    @abstractmethod
    def column_summary(self, weights: Array | None) -> Array:
        """Each column's weighted mean, weighted variance, minimum and maximum, (4, columns)."""

    @abstractmethod
    def to_host(self, first: int = 0, stop: int | None = None) -> Array:
        """A copy of its rows, or some of them, in host memory."""

    @abstractmethod
    def allocate_like(
        self, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> tuple[int, Callable[[], Any]]:
        """New memory on its GPU, and a function that makes that an array of its library."""

    @abstractmethod
    def upload_like(self, array: Array) -> Any:
        """A copy of a host array on its GPU, as an array of its library."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Rows to train or predict on.

    `X` is an array, a CSR matrix with sorted and distinct indices or a `DeviceArray`, of one of
    `SOURCE_TYPES`. The network sees `(X - shift) * scale`; the two are given together or not at
    all. `y` is int32 (rows,) if the loss takes labels, or else (rows, outputs). It and `weights`
    have a row for each of a plan's `group` of rows. Where `mask` is false, a row counts as zeros,
    has no loss and gives an output of zeros.
    """

    X: Any
    y: Any = None
    weights: Array | None = None
    shift: Array | None = None
    scale: Array | None = None
    mask: Array | None = None
    #: Whether it is a part of data that streams.
    is_window: bool = False

    def __len__(self) -> int:
        return int(self.X.shape[0])

    def dense_rows(self, rows: Array | slice, dtype: np.dtype[Any]) -> Array:
        """Some rows of host data, as the network sees them."""
        block = self.X[rows]
        if sparse.issparse(block):
            block = block.toarray()
        if self.shift is not None:
            block = (block - self.shift) * self.scale
        block = np.asarray(block, dtype)
        return block if self.mask is None else np.where(self.mask[rows, None], block, 0)


@dataclass(frozen=True, eq=False)
class Order:
    """The rows of one pass: `rows` (int32) or else range(count), permuted if `key` is given.

    With `steps`, what is listed and permuted is runs of that many rows, which `count` counts whole.
    """

    count: int
    rows: Array | None = None
    key: int | None = None
    steps: int = 1
    #: With no key: where its first row is in a batch that ranks share.
    place: int = 0

    def take(self, start: int, stop: int) -> Array:
        """The rows at the positions from `start` up to `stop`."""
        positions = np.arange(start, min(stop, self.count), dtype=np.int32)
        runs, within = np.divmod(positions, self.steps)
        if self.key is not None:
            runs = permute(runs, self.count // self.steps, self.key)
        return (runs if self.rows is None else self.rows[runs]) * self.steps + within


@dataclass(frozen=True)
class Settings:
    """One model's run-time numbers. Changing them compiles nothing."""

    seed: int = 0
    alpha: float = 0.0
    weight_decay: float = 0.0
    max_norm: float = np.inf
    label_smoothing: float = 0.0
    moments: Moments = field(default_factory=Moments)
    #: A rate for each layer's input.
    dropout: tuple[float, ...] = ()
    #: If not 0, a batch's loss is this times its sum over the number of its targets, not over their
    #: total weight.
    loss_scale: float = 0.0
    #: For a Boltzmann machine. Its `alpha` is not divided by the batch's weight, and nor is `l1`.
    l1: float = 0.0
    sparsity_target: float = 0.0
    sparsity_cost: float = 0.0


@dataclass(frozen=True, eq=False)
class Stretch:
    """Consecutive steps of one model: from batch `first` of `order`, one for each rate."""

    settings: Settings
    order: Order
    first: int
    rates: Array

    def schedule(self, optimizer: str, steps_done: int) -> Array:
        """For each step, the optimizer's step size and what weight decay leaves of a weight."""
        sizes = OPTIMIZERS[optimizer].step_sizes(self.rates, steps_done, self.settings.moments)
        return np.column_stack([sizes, 1 - self.rates * self.settings.weight_decay])


@dataclass(eq=False)
class State:
    """Everything that training changes, for M models of P parameters."""

    parameters: Array  # (M, P)
    slots: Array  # (M, the optimizer's slots, P)
    steps: Array  # (M,), int64; slots are zero until the first step
    #: The carried buffers of plans, by name, each (M, rows, width). One that is absent is zero.
    carried: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def fresh(cls, parameters: Array, optimizer: str | None = None) -> "State":
        """The state before the first step."""
        models, size = parameters.shape
        slots = OPTIMIZERS[optimizer].slots if optimizer else 0
        empty = np.zeros((models, slots, size), parameters.dtype)
        return cls(parameters, empty, np.zeros(models, np.int64))

    def astype(self, dtype: np.dtype[Any], *, copy: bool) -> "State":
        return State(
            self.parameters.astype(dtype, copy=copy),
            self.slots.astype(dtype, copy=copy),
            self.steps.copy(),
            {name: array.copy() if copy else array for name, array in self.carried.items()},
        )
