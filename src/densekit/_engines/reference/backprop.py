"""The primitives of backpropagation, in NumPy."""

from typing import final

import numpy as np

from densekit._engines.reference.machine import Machine
from densekit._math.activations import ACTIVATIONS
from densekit._math.losses import LOSSES
from densekit._math.optimizers import OPTIMIZERS
from densekit._math.random import dropout_factors
from densekit._plan import primitives as op
from densekit._typing import Array


@final
class BackpropMachine(Machine):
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
                raise TypeError(f"A network has no {p}.")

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
        weights = self._row_weights(rows)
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
