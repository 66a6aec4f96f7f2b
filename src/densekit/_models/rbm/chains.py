"""Runs Gibbs chains: for samples, and to fill in missing values."""

from collections.abc import Iterator

import numpy as np

from densekit._engines.base import Engine
from densekit._math.random import uniform
from densekit._models.rbm.fitted import Fitted
from densekit._plan import gibbs
from densekit._plan.boltzmann import Units
from densekit._plan.primitives import Plan
from densekit._training.orders import draw_key
from densekit._typing import Array

#: The chains that run at once have at most this many values.
_MOST_VALUES = 1 << 24


def draw_on_host(units: Units, inputs: Array, random: np.random.RandomState) -> Array:
    """States for a matrix of inputs."""
    words = random.randint(2**32, size=(len(inputs), units.count, 1), dtype=np.uint32)
    return units.formulas.draw(units.split(inputs), uniform(words)).reshape(inputs.shape)


def advance(engine: Engine, plan: Plan, seed: int, schedule: Array) -> None:
    """In pieces, between which Ctrl-C is answered."""
    most = engine.steps_per_call(plan)
    for first in range(0, len(schedule), most):
        engine.advance(plan, seed, schedule[first : first + most])


def groups(fitted: Fitted, count: int) -> Iterator[slice]:
    size = max(1, _MOST_VALUES // sum(fitted.machine.widths))
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def _from_base(fitted: Fitted, count: int, random: np.random.RandomState) -> Array:
    """Visible states with the training data's frequencies, and nothing else of it."""
    side = fitted.machine.visible
    return draw_on_host(side.units, np.tile(fitted.vector(side.base), (count, 1)), random)


def _sweeps(count: int) -> Array:
    return np.broadcast_to(1.0, (count, 2))


def require_finite(states: Array) -> Array:
    if not np.isfinite(states).all():
        raise ValueError("The chains overflowed: the model's weights are too large for its units.")
    return states


def sample(
    fitted: Fitted, count: int, steps: int, start: Array | None, random: np.random.RandomState
) -> tuple[Array, Array]:
    """The visible columns and the hidden states of chains, after `steps` sweeps from `start`."""
    visible, hidden = (np.empty((count, n), fitted.parameters.dtype) for n in fitted.machine.widths)
    within_one = start is None or np.abs(start).max() <= 1
    with fitted.engine(
        fitted.flops(2 * count * steps), within_one=bool(within_one), faithful=True
    ) as engine:
        for rows in groups(fitted, count):
            first = _from_base(fitted, len(visible[rows]), random) if start is None else start[rows]
            engine.write(fitted.state(**{gibbs.VISIBLE: first.copy()}))
            plan = gibbs.sampling_plan(fitted.machine, len(first), fitted.sampler)
            advance(engine, plan, draw_key(random), _sweeps(steps))
            ended = engine.read().carried
            visible[rows], hidden[rows] = ended[gibbs.VISIBLE][0], ended[gibbs.HIDDEN][0]
    return require_finite(visible), require_finite(hidden)


def impute(
    fitted: Fitted, known: Array, steps: int, random: np.random.RandomState, *, draw: bool
) -> Array:
    """For the NaNs among these columns, a draw or their means over the later half of the steps."""
    result, settling = np.empty_like(known), steps // 2
    with fitted.engine(fitted.flops(2 * len(known) * steps), faithful=True) as engine:
        for rows in groups(fitted, len(known)):
            given, seed = known[rows], draw_key(random)
            first = np.where(np.isnan(given), _from_base(fitted, len(given), random), given)
            plan = gibbs.sampling_plan(fitted.machine, len(given), fitted.sampler, clamped=True)
            engine.write(fitted.state(**{gibbs.VISIBLE: first, gibbs.KNOWN: given}))
            advance(engine, plan, seed, _sweeps(settling))
            settled = engine.read()
            settled.carried.pop(gibbs.TOTAL, None)
            engine.write(settled)
            advance(engine, plan, seed, _sweeps(steps - settling))
            ended = engine.read().carried
            result[rows] = ended[gibbs.VISIBLE] if draw else ended[gibbs.TOTAL] / (steps - settling)
    return require_finite(result)
