"""The pseudo-likelihood: the sum of each visible unit's log probability given all the others."""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from densekit._math.random import draws
from densekit._math.units import VisibleUnit
from densekit._models.rbm.fitted import Fitted
from densekit._typing import Array


def pseudo_likelihood(fitted: Fitted, X: Any, most: int | None) -> Array:
    """A value for each row. If there are over `most` units, that many stand for them all."""
    machine, coding = fitted.machine, fitted.coding
    count = machine.visible_units.count
    taken = min(most or count, count)
    results = []
    for block in fitted.blocks(X, (1 << 19) // machine.visible_units.levels):
        inputs = fitted.marginals(coding.dataset(block), machine.hidden, summed=False)
        states, first = machine.visible_units.split(coding.encode(block)), _digest(block)
        chosen = ((first + i * count // taken) % count for i in range(taken))
        results.append(sum(_conditional(fitted, states, inputs, units) for units in chosen))
    return np.concatenate(results) * (count / taken) - coding.log_volume


def _digest(block: Array) -> Array:
    """A number that depends on a row's values alone, so its score does not on its place."""
    factors = draws((1, 2 * block.shape[1]), 0, 0, 0).view(np.uint64)
    with np.errstate(over="ignore"):
        bits = (block.astype(np.float32, order="C") + np.float32(0)).view(np.uint32)
    return ((bits * factors).sum(axis=1) >> 32).astype(np.int64)


def _conditional(fitted: Fitted, states: Array, inputs: Array, chosen: Array) -> Array:
    """For each row, the log probability of its chosen unit's state."""
    units, hidden = fitted.machine.visible_units, fitted.machine.hidden_units.formulas
    visible = units.formulas
    assert isinstance(visible, VisibleUnit)
    state = states[np.arange(len(states)), chosen]
    weights = fitted.weights.reshape(units.count, units.levels, -1)[chosen].astype(np.float64)
    biases = units.split(fitted.vector(fitted.machine.visible.biases))[chosen]

    def log_probability(other: Array) -> Array:
        moved = inputs + ((other - state)[:, None] @ weights)[:, 0]
        own = other * biases + visible.log_base(other)
        return own.sum(axis=1) + hidden.log_partition(moved).sum(axis=1)

    expected = state
    if visible.states is None:
        expected = visible.mean(biases + (weights @ hidden.mean(inputs)[..., None])[..., 0])
    rivals, log_width = visible.rivals(state, expected)
    rivalry = logsumexp([log_probability(rival) for rival in rivals], axis=0)
    return log_probability(state) - rivalry - np.ravel(log_width)
