"""A Boltzmann machine with its parameters, and the passes of data through it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from densekit._engines import select
from densekit._engines.base import DeviceError, Engine
from densekit._models.devices import EngineKeeper, choose_engine, forward_beside
from densekit._models.rbm.coding import Coding, row_block
from densekit._plan import gibbs
from densekit._plan.boltzmann import Boltzmann, Side
from densekit._plan.inputs import Dataset, DeviceArray, Order, State
from densekit._plan.network import Layer
from densekit._typing import Array

#: A draw costs about as much as this much of a product.
_FLOPS_PER_DRAW = 200
_BLOCK_VALUES = 1 << 22


@dataclass(frozen=True, eq=False)
class Fitted:
    machine: Boltzmann
    parameters: Array
    coding: Coding
    device: str = "cpu"
    precision: str = "auto"
    sampler: gibbs.Sampler = field(default_factory=gibbs.Sampler)
    keeper: EngineKeeper = field(default_factory=EngineKeeper)

    @property
    def weights(self) -> Array:
        """(visible columns, hidden units)."""
        return self.machine.layers[0].weights(self.parameters)

    @property
    def is_bounded(self) -> bool:
        sides = self.machine.visible_units, self.machine.hidden_units
        return all(units.formulas.states for units in sides)

    def vector(self, layer: Layer) -> Array:
        return layer.biases(self.parameters)

    def exactly(self) -> "Fitted":
        """The same machine, run in float64 with a computed sigmoid."""
        return replace(self, precision="float64", sampler=gibbs.Sampler())

    def on_host(self, parameters: Array) -> "Fitted":
        return Fitted(self.machine, parameters, self.coding)

    def flops(self, half_sweeps: float) -> float:
        visible, hidden = self.machine.widths
        return half_sweeps * (2 * visible * hidden + _FLOPS_PER_DRAW * (visible + hidden) / 2)

    def engine(self, flops: float, X: Any = None, **job: bool) -> AbstractContextManager[Engine]:
        return self.keeper.using(*self.choose_engine(flops, X, **job))

    def choose_engine(
        self,
        flops: float,
        X: Any = None,
        *,
        brief: bool = True,
        within_one: bool = False,
        faithful: bool = False,
    ) -> tuple[Boltzmann, str, str]:
        """The machine, device and precision for a job, whose visible values may be `within_one`.

        A `faithful` job's states or likelihoods reach the user, so rounding must not show in them.
        """
        if self.sampler.texture:
            self._require_gpu()
            flops = np.inf
        dtype = self.parameters.dtype
        device, precision = choose_engine(self, X, self.precision, dtype, flops, predicting=brief)
        bounded = self.machine.visible_units.formulas.states
        if faithful and (precision == "bf16" or (precision == "tf32" and not bounded)):
            precision = "float32"
        # The limits leave room in fp16 for sums along a row, and for weights to grow.
        within_one = (
            within_one
            and self.is_bounded
            and max(self.machine.widths) < 2**15
            and max(self.weights.max(), -self.weights.min()) < 2**10
        )
        return replace(self.machine, within_one=within_one), device, precision

    def _require_gpu(self) -> None:
        if self.device in ("cpu", "reference"):
            raise ValueError(
                f'sigmoid="texture" runs only on a GPU, not on device="{self.device}". Use "exp".'
            )
        if reason := select.why_no_gpu(select.gpu_ordinal(self.device) or 0):
            raise DeviceError(f'sigmoid="texture" needs an NVIDIA GPU, but {reason}')

    def state(self, **carried: Array) -> State:
        state = State.fresh(self.parameters[None])
        state.carried = {name: array[None] for name, array in carried.items()}
        return state

    def means(self, data: Dataset, *sides: Side) -> Any:
        """The means of the last of `sides`, in the data's own units and on its device."""
        X, texture = data.X, self.sampler.texture
        dtype = np.promote_types(self.parameters.dtype, X.dtype)
        decodes = not sides[-1].is_hidden and self.coding.changes_values
        with self.engine(self.flops(len(data) * len(sides)), X) as engine:
            engine.write(self.state())
            plan = gibbs.means_plan(self.machine, engine.prediction_batch(), sides, texture=texture)
            order, shape = Order(len(data)), (len(data), plan.output.width)
            if not decodes:
                return forward_beside(engine, plan, data, order, shape, dtype)
            result = engine.forward(plan, data, order).astype(dtype, copy=False)
        result = self.coding.decode(result)
        return X.upload_like(result) if isinstance(X, DeviceArray) else result

    def marginals(
        self, data: Dataset, side: Side, *, summed: bool = True, rows: int | None = None
    ) -> Array:
        """What `gibbs.marginal_plan` gives, in float64. `rows` is the size of the whole job."""
        with self.exactly().engine(self.flops(rows or len(data)), data.X) as engine:
            engine.write(self.state())
            plan = gibbs.marginal_plan(self.machine, engine.prediction_batch(), side, summed=summed)
            return engine.forward(plan, data, Order(len(data)))

    def blocks(self, X: Any, values: int = _BLOCK_VALUES) -> Iterator[Array]:
        """The rows of X in host memory, few enough at a time for `values` of each side."""
        size = max(1, values // max(self.machine.widths))
        return (row_block(X, first, first + size) for first in range(0, X.shape[0], size))

    def reconstruction_error(self, X: Any) -> float:
        machine, total = self.machine, 0.0
        for block in self.blocks(X):
            back = self.means(self.coding.dataset(block), machine.hidden, machine.visible)
            total += self.coding.total_error(back, block)
        return total / (X.shape[0] * X.shape[1])
