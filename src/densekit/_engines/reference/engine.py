"""Runs plans a batch at a time, on the interpreter for their kind of model."""

from collections.abc import Sequence
from typing import final

import numpy as np

from densekit._engines.base import HostEngine
from densekit._engines.reference.backprop import BackpropMachine
from densekit._engines.reference.gibbs import GibbsMachine
from densekit._engines.reference.machine import Machine
from densekit._plan import primitives as op
from densekit._plan.boltzmann import Boltzmann
from densekit._plan.inputs import Dataset, Order, Settings, Stretch
from densekit._typing import Array


@final
class ReferenceEngine(HostEngine):
    name = "reference"
    flops_per_second = 2e9

    def train(self, plan: op.Plan, data: Dataset, stretches: Sequence[Stretch]) -> list[Array]:
        assert plan.optimizer is not None
        results = []
        for model, stretch in enumerate(stretches):
            machine = self._machine(plan, data, stretch.settings, model)
            losses, machine.place = np.empty((len(stretch.rates), 2)), stretch.order.place
            for i, (size, decay) in enumerate(stretch.schedule(plan.optimizer, machine.step)):
                start = (stretch.first + i) * plan.batch
                machine.size, machine.decay = float(size), float(decay)
                machine.run(stretch.order.take(start, start + plan.batch))
                losses[i] = machine.loss * machine.per_weight, machine.penalty
                machine.step += 1
            self._state.steps[model] = machine.step
            results.append(losses)
        return results

    def advance(self, plan: op.Plan, seed: int, schedule: Array) -> None:
        machine = self._machine(plan, Dataset(None), Settings(seed), 0)
        for machine.size, machine.decay in schedule.tolist():
            machine.run(np.empty(0, np.int32))
            machine.step += 1
        self._state.steps[0] = machine.step

    def add_gradient(
        self,
        sums: Array,
        plan: op.Plan,
        data: Dataset,
        order: Order,
        settings: Settings,
    ) -> float:
        machine, loss = self._machine(plan, data, settings, 0), 0.0
        machine.gradient, machine.place = sums, order.place
        for start in range(0, order.count, plan.batch):
            machine.run(order.take(start, start + plan.batch))
            loss += machine.loss
            machine.step += 1
        return loss

    def update(self, plan: op.Plan, gradient: Array, stretch: Stretch) -> float:
        assert plan.optimizer is not None
        machine = self._machine(plan, Dataset(None), stretch.settings, 0)
        ((machine.size, machine.decay),) = stretch.schedule(plan.optimizer, machine.step).tolist()
        machine.gradient, machine.per_weight = gradient, stretch.settings.loss_scale
        machine.run(np.empty(0, np.int32))
        self._state.steps[0] += 1
        return machine.penalty

    def forward(
        self,
        plan: op.Plan,
        data: Dataset,
        order: Order,
        settings: Settings | None = None,
    ) -> Array:
        machine = self._machine(plan, data, settings or Settings(), 0)
        result, group = self._empty_output(plan, order), plan.output.group
        for start in range(0, order.count, plan.batch):
            machine.run(order.take(start, start + plan.batch))
            result[start // group : (start + plan.batch) // group] = machine.values[plan.output]
        return result

    def _machine(self, plan: op.Plan, data: Dataset, settings: Settings, model: int) -> Machine:
        state = self._state
        kind = GibbsMachine if isinstance(self.network, Boltzmann) else BackpropMachine
        return kind(
            plan,
            data,
            settings,
            state.parameters[model],
            state.slots[model],
            np.zeros(self.network.size, self.dtype),
            int(state.steps[model]),
            values=self._carried(plan, model),
        )
