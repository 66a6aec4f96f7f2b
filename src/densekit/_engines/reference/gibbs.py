"""The primitives of a Boltzmann machine, in NumPy."""

from typing import cast, final

import numpy as np

from densekit._engines.reference.machine import Machine
from densekit._math import random, streams
from densekit._math.optimizers import OPTIMIZERS
from densekit._plan import primitives as op
from densekit._plan.boltzmann import CENTRE_RATE, Boltzmann
from densekit._plan.network import Layer
from densekit._typing import Array


@final
class GibbsMachine(Machine):
    @property
    def _shape(self) -> Boltzmann:
        return cast(Boltzmann, self.plan.network)

    def _vector(self, layer: Layer) -> Array:
        return layer.biases(self.parameters)

    def _uniforms(self, shape: tuple[int, ...], site: int) -> Array:
        return random.uniform(random.draws(shape, self.settings.seed, self.step, site, self.place))

    def _apply(self, p: op.Primitive, rows: Array, turn: int = 0) -> None:
        values = self.values
        match p:
            case op.Gather():
                x = self.data.dense_rows(rows, self.parameters.dtype)
                values[p.out] = (
                    x if p.coin is None else (self._uniforms(x.shape, p.coin) < x).astype(x.dtype)
                )
            case op.Propagate():
                weights = self._shape.layers[0].weights(self.parameters)
                product = values[p.given] @ (weights if p.side.is_hidden else weights.T)
                values[p.out] = product + self._vector(p.side.biases)
            case op.Draw():
                self._draw(p, p.site + 2 * turn)
            case op.Repeat():
                for later in range(p.count):
                    for part in p.body:
                        self._apply(part, rows, later)
            case op.Exchange():
                self._exchange(p)
            case op.Contrast():
                self._contrast(p, self._row_weights(rows))
            case op.Ascend():
                self._ascend(p)
            case op.Marginal():
                units, other, given = p.side.units, self._shape.opposite(p.side), values[p.given]
                summed = units.formulas.log_partition(units.split(values[p.inputs]))
                own = given * self._vector(other.biases) + other.units.formulas.log_base(given)
                values[p.out] = summed.sum(axis=1) + own.sum(axis=1, keepdims=True)
            case op.Output():
                pass
            case _:
                raise TypeError(f"A Boltzmann machine has no {p}.")

    def _draw(self, p: op.Draw, site: int) -> None:
        values, units, base = self.values, p.side.units, self._vector(p.side.base)
        formulas, inputs = units.formulas, values[p.inputs]

        def at(beta: Array | float) -> Array:
            return units.split((base + beta * (inputs - base)).astype(inputs.dtype))

        before, after = self.size, self.decay
        if p.anneals:
            z = at(after if p.side.is_hidden else before)
        else:
            z = at(values[p.betas]) if p.betas else units.split(inputs)
        mean = formulas.mean(z).reshape(inputs.shape)
        if p.mean:
            values[p.mean] = mean
        if p.total:
            values[p.total] += mean
        if p.sample is None:
            return
        if p.streams:
            state = values[p.streams][: len(z)].reshape(len(z), units.count, -1)
            uniform = random.uniform(streams.advance(state, self.settings.seed, p.side.is_hidden))
        else:
            uniform = self._uniforms(z.shape[:2], site)
        drawn = formulas.draw(z, uniform[..., None])
        if p.present:
            drawn *= units.split(values[p.present]).any(axis=-1, keepdims=True)
        sample = drawn.reshape(inputs.shape)
        if p.known:
            sample = np.where(np.isnan(values[p.known]), sample, values[p.known])
        if p.sample.carried:
            values[p.sample][:] = sample
        else:
            values[p.sample] = sample
        if p.tally is None:
            return
        if not p.side.is_hidden:
            gain = (
                sample * (self._vector(p.side.biases) - base) * (after - before if p.anneals else 1)
            )
        elif p.anneals:
            gain = (formulas.log_partition(z) - formulas.log_partition(at(before)))[..., 0]
        else:
            gain = sample * (inputs - base)
        values[p.tally] += gain.sum(axis=1, keepdims=True)

    def _exchange(self, p: op.Exchange) -> None:
        state, tally, betas = (self.values[b] for b in (p.state, p.tally, p.betas))
        rows = np.arange(len(state) - p.chains)
        cold = rows[rows // p.chains % 2 == self.step % 2]
        hot = cold + p.chains
        chance = np.exp((betas[cold] - betas[hot]) * (tally[hot] - tally[cold]))
        taken = (self._uniforms(tally.shape, p.site)[cold] < chance)[:, 0]
        state[[cold[taken], hot[taken]], :] = state[[hot[taken], cold[taken]], :]
        tally[:] = 0

    def _contrast(self, p: op.Contrast, weights: Array) -> None:
        """The centred gradient of Montavon and Müller (2012), for the uncentred parameters."""
        values, shape, settings = self.values, self._shape, self.settings
        mu, lam = self._vector(shape.visible.centres), self._vector(shape.hidden.centres)
        pull = settings.sparsity_cost * (settings.sparsity_target - lam)
        v = np.vstack([values[p.data], values[p.visible][: p.chains]])
        h = np.vstack([values[p.data_means] + pull, values[p.means][: p.chains]])
        theirs = np.full(p.chains, weights.sum() / p.chains) if p.chains else weights
        signed = np.concatenate([weights, -theirs]).astype(v.dtype)
        if p.centred:
            v, h = v - mu, h - lam
        product = v.T @ (signed[:, None] * h)
        shape.layers[0].weights(self.gradient)[:] = product
        shape.visible.biases.biases(self.gradient)[:] = signed @ v - p.centred * (product @ lam)
        shape.hidden.biases.biases(self.gradient)[:] = signed @ h - p.centred * (mu @ product)
        shape.hidden.centres.biases(self.gradient)[:] = weights @ (values[p.data_means] - lam)

    def _ascend(self, p: op.Ascend) -> None:
        shape, settings = self._shape, self.settings
        descent = -self.gradient * self.per_weight
        span = shape.layers[0].weight_span
        weights = self.parameters[span]
        descent[span] += settings.alpha * weights + settings.l1 * np.sign(weights)
        slots = self.slots if p.momentum else np.zeros_like(self.slots)
        for learnt in (span, shape.hidden.biases.bias_span, shape.visible.biases.bias_span):
            self.parameters[learnt] += OPTIMIZERS["momentum"].change(
                descent[learnt], slots[:, learnt], self.size, settings.moments
            )
        centres = shape.hidden.centres.bias_span
        self.parameters[centres] -= CENTRE_RATE * descent[centres]
