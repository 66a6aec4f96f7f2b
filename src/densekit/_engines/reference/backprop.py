"""The primitives of backpropagation, in NumPy."""

from typing import final

import numpy as np

from densekit._engines.reference.machine import Machine
from densekit._engines.reference.mixing import Mixing, neighbours
from densekit._math.activations import ACTIVATIONS
from densekit._math.losses import LOSSES, loss_of
from densekit._math.optimizers import OPTIMIZERS
from densekit._math.random import dropout_factors
from densekit._plan import primitives as op
from densekit._plan.network import ENTRY_WIDTH
from densekit._typing import Array


@final
class BackpropMachine(Machine):
    def _apply(self, p: op.Primitive, rows: Array) -> None:
        values = self.values
        match p:
            case op.Gather():
                x = self.data.dense_rows(rows, self.parameters.dtype)
                values[p.out] = x if p.site is None else x * self._dropout(p.site, x, 1)
            case op.Forward():
                weights, biases = p.layer.weights(self.parameters), p.layer.biases(self.parameters)
                self._activate(p, values[p.x] @ weights + biases, rows)
            case op.Mix():
                self._activate(p, self._mixing(p, rows).forward(), rows)
            case op.RowLoss():
                self._row_loss(p, rows)
            case op.Output():
                if p.loss is not None:
                    values[p.source] = LOSSES[p.loss].mean(values[p.source])
                values[p.source] = np.where(self._present(p.source, rows), values[p.source], 0)
            case op.Backward():
                self._gate(p, values[p.delta] @ p.layer.weights(self.parameters).T)
            case op.Unmix():
                back, scaled = self._mixing(p.mix, rows).backward(values[p.delta])
                self._gate(p, back)
                if p.scaled:
                    values[p.scaled] = scaled
            case op.Gradient():
                self._gradient(p)
            case op.Update():
                self._update(p)
            case op.MaxNorm():
                weights = p.layer.weights(self.parameters)
                weights *= np.minimum(1, self.settings.max_norm / np.linalg.norm(weights, axis=0))
            case _:
                raise TypeError(f"A network has no {p}.")

    def _dropout(self, site: int, like: Array, group: int) -> Array:
        rate, seed, place = self.settings.dropout[site], self.settings.seed, self.place // group
        return dropout_factors(rate, like.shape, seed, self.step, site, place).astype(like.dtype)

    def _present(self, buffer: op.Buffer, rows: Array) -> Array:
        if self.data.mask is None or buffer.group > 1:
            return np.ones((len(rows) // buffer.group, 1), bool)
        return self.data.mask[rows, None]

    def _mixing(self, p: op.Mix, rows: Array) -> Mixing:
        return Mixing(p, self.values[p.x], self._present(p.x, rows), self.parameters)

    def _activate(self, p: op.Forward | op.Mix, z: Array, rows: Array) -> None:
        activation = ACTIVATIONS[p.activation] if isinstance(p.activation, str) else p.activation
        out, present = activation.value(z), self._present(p.out, rows)
        factors = 1 if p.site is None else self._dropout(p.site, out, p.out.group)
        if p.slope is not None:
            at = out if activation.slope_from_output else z
            self.values[p.slope] = np.where(present, activation.slope(at), 0) * factors
        self.values[p.out] = np.where(present, out, 0) * factors

    def _gate(self, p: op.Backward | op.Unmix, back: Array) -> None:
        if p.out and p.gate:
            gate = self.values[p.gate]
            slope = ACTIVATIONS[p.activation].slope(gate) if p.activation else gate
            self.values[p.out] = back * slope

    def _gradient(self, p: op.Gradient) -> None:
        delta, of_weights = self.values[p.delta], p.layer.weights(self.gradient)
        if p.x and p.table:
            vectors = delta[:, p.table.passed :].reshape(len(delta), -1, ENTRY_WIDTH)
            for at, share in neighbours(p.table, self.values[p.x]):
                np.add.at(of_weights.reshape(-1, ENTRY_WIDTH), at, share * vectors)
        elif p.x and p.looks_up:
            np.add.at(of_weights, self.values[p.x][:, 0].astype(np.intp), delta)
        elif p.x:
            of_weights += self.values[p.x].T @ delta
        if p.biases:
            p.layer.biases(self.gradient)[:] += delta.sum(axis=0)

    def _row_loss(self, p: op.RowLoss, rows: Array) -> None:
        loss, scores, present = (
            loss_of(p.loss),
            self.values[p.scores],
            self._present(p.scores, rows),
        )
        targets = rows[:: p.scores.group] // p.scores.group
        target = loss.target(self.data.y[targets], scores, self.settings.label_smoothing)
        weights = self._row_weights(targets) * present[:, 0]
        if self.settings.loss_scale:
            self.per_weight = self.settings.loss_scale / present.sum() if present.any() else 0.0
        self.loss = float(np.where(weights != 0, loss.value(scores, target), 0) @ weights)
        weighted = loss.delta(scores, target) * weights[:, None].astype(scores.dtype)
        self.values[p.delta] = np.where(weights[:, None] != 0, weighted, 0)

    def _update(self, p: op.Update) -> None:
        settings, per_weight = self.settings, float(self.per_weight)
        for span, (l1, l2), is_weight in (
            (p.layer.weight_span, p.weight_penalty, True),
            (p.layer.bias_span, p.bias_penalty, p.decays_biases),
        ):
            values = self.parameters[span]
            l2 += 0.5 * settings.alpha * per_weight * is_weight
            self.penalty += l1 * float(np.abs(values).sum()) + l2 * float(values @ values)
            gradient = self.gradient[span] * per_weight + l1 * np.sign(values) + 2 * l2 * values
            values *= self.decay if is_weight else 1
            values += OPTIMIZERS[p.optimizer].change(
                gradient, self.slots[:, span], self.size, settings.moments
            )
            self.gradient[span] = 0
