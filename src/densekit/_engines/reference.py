"""The NumPy engine: a plain reading of each primitive, against which the others are tested."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import assert_never, final

import numpy as np

from densekit._engines.base import HostEngine
from densekit._math.activations import ACTIVATIONS
from densekit._math.losses import LOSSES
from densekit._math.optimizers import OPTIMIZERS
from densekit._math.random import dropout_factors
from densekit._plan import primitives as op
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
            machine = self._machine(data, stretch.settings, model)
            losses = np.empty((len(stretch.rates), 2))
            for i, (size, decay) in enumerate(stretch.schedule(plan.optimizer, machine.step)):
                start = (stretch.first + i) * plan.batch
                machine.size, machine.decay = float(size), float(decay)
                machine.run(plan, stretch.order.take(start, start + plan.batch))
                penalty = 0.5 * stretch.settings.alpha * machine.squares
                losses[i] = machine.loss * machine.per_weight, penalty * machine.per_weight
                machine.step += 1
            self._state.steps[model] = machine.step
            results.append(losses)
        return results

    def gradient(
        self, plan: op.Plan, data: Dataset, order: Order, settings: Settings, model: int = 0
    ) -> tuple[float, Array]:
        machine = self._machine(data, settings, model)
        loss = 0.0
        for start in range(0, order.count, plan.batch):
            machine.run(plan, order.take(start, start + plan.batch))
            loss += machine.loss
            machine.step += 1
        return loss, machine.gradient

    def forward(self, plan: op.Plan, data: Dataset, order: Order, model: int = 0) -> Array:
        machine = self._machine(data, Settings(), model)
        result = np.empty((order.count, plan.output.width), self.dtype)
        for start in range(0, order.count, plan.batch):
            machine.run(plan, order.take(start, start + plan.batch))
            result[start : start + plan.batch] = machine.values[plan.output]
        return result

    def _machine(self, data: Dataset, settings: Settings, model: int) -> "_Machine":
        state = self._state
        parameters = state.parameters[model]
        gradient = np.zeros(parameters.shape, self.dtype)
        return _Machine(
            data, settings, parameters, state.slots[model], gradient, int(state.steps[model])
        )


@dataclass
class _Machine:
    """Runs plans for one model, a batch at a time."""

    data: Dataset
    settings: Settings
    parameters: Array
    slots: Array
    gradient: Array
    step: int
    size: float = 0.0
    decay: float = 1.0
    values: dict[op.Buffer, Array] = field(default_factory=dict)
    # Results of the last batch: its summed loss, 1 / its total weight, and the squared weights.
    loss: float = 0.0
    per_weight: float = 0.0
    squares: float = 0.0

    def run(self, plan: op.Plan, rows: Array) -> None:
        self.squares = 0.0
        # Overflow is reported once, by the training loop, as divergence.
        with np.errstate(all="ignore"):
            for primitive in plan.primitives:
                self._apply(primitive, rows)

    def _apply(self, p: op.Primitive, rows: Array) -> None:
        values = self.values
        match p:
            case op.Gather():
                x = self.data.dense_rows(rows, self.parameters.dtype)
                values[p.out] = x if p.site is None else x * self._dropout(p.site, x)
            case op.Forward():
                self._forward(p)
            case op.RowLoss():
                self._row_loss(p, rows)
            case op.Output():
                if p.loss is not None:
                    values[p.source] = LOSSES[p.loss].mean(values[p.source])
            case op.Backward():
                gate = values[p.gate]
                slope = ACTIVATIONS[p.activation].slope(gate) if p.activation else gate
                values[p.out] = (values[p.delta] @ p.layer.weights(self.parameters).T) * slope
            case op.Gradient():
                p.layer.weights(self.gradient)[:] += values[p.x].T @ values[p.delta]
                p.layer.biases(self.gradient)[:] += values[p.delta].sum(axis=0)
            case op.Update():
                self._update(p)
            case op.MaxNorm():
                weights = p.layer.weights(self.parameters)
                weights *= np.minimum(1, self.settings.max_norm / np.linalg.norm(weights, axis=0))
            case _:
                assert_never(p)

    def _dropout(self, site: int, like: Array) -> Array:
        rate, seed = self.settings.dropout[site], self.settings.seed
        return dropout_factors(rate, like.shape, seed, self.step, site).astype(like.dtype)

    def _forward(self, p: op.Forward) -> None:
        activation = ACTIVATIONS[p.activation]
        z = self.values[p.x] @ p.layer.weights(self.parameters) + p.layer.biases(self.parameters)
        out = activation.value(z)
        factors = 1 if p.site is None else self._dropout(p.site, out)
        if p.slope is not None:
            at = out if activation.slope_from_output else z
            self.values[p.slope] = activation.slope(at) * factors
        self.values[p.out] = out if p.site is None else out * factors

    def _row_loss(self, p: op.RowLoss, rows: Array) -> None:
        assert self.data.y is not None
        loss, scores = LOSSES[p.loss], self.values[p.scores]
        target = loss.target(self.data.y[rows], scores, self.settings.label_smoothing)
        weights = np.ones(len(rows)) if self.data.weights is None else self.data.weights[rows]
        total = float(weights.sum())
        self.per_weight = 1 / total if total > 0 else 0.0
        self.loss = float(loss.value(scores, target) @ weights)
        self.values[p.delta] = (loss.mean(scores) - target) * weights[:, None].astype(scores.dtype)

    def _update(self, p: op.Update) -> None:
        weights = self.parameters[p.layer.weight_span]
        self.squares += float(weights @ weights)
        self.gradient[p.layer.weight_span] += self.settings.alpha * weights
        weights *= self.decay
        span = slice(p.layer.offset, p.layer.bias_span.stop)
        self.parameters[span] += OPTIMIZERS[p.optimizer].change(
            self.gradient[span] * self.per_weight,
            self.slots[:, span],
            self.size,
            self.settings.moments,
        )
        self.gradient[span] = 0
