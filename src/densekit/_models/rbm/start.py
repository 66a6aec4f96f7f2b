"""The parameters that training starts from."""

import numpy as np

from densekit._math.units import VisibleUnit
from densekit._plan.boltzmann import Boltzmann
from densekit._typing import Array


def initial_parameters(
    machine: Boltzmann, means: Array, least: float, random: np.random.RandomState
) -> Array:
    """Small weights, and biases under which the visible units have the data's `means`.

    No visible state starts less likely than `least`.
    """
    visible, hidden = machine.visible, machine.hidden
    formulas = visible.units.formulas
    assert isinstance(formulas, VisibleUnit)
    flat = np.zeros(machine.size)
    # Large counts vary by their roots, and so does the effect of a weight on their rate.
    spread = np.sqrt(np.maximum(means, 1))[:, None] if visible.units.kind == "poisson" else 1
    weights = machine.layers[0].weights(flat)
    weights[:] = random.normal(0, 0.01, weights.shape) / spread
    centres = hidden.units.formulas.mean(np.zeros(hidden.units.count))
    visible.centres.biases(flat)[:], hidden.centres.biases(flat)[:] = means, centres
    visible.base.biases(flat)[:] = formulas.input_for(means, least)
    visible.biases.biases(flat)[:] = visible.base.biases(flat) - weights @ centres
    hidden.biases.biases(flat)[:] = -means @ weights
    return flat
