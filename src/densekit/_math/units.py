"""The units of a Boltzmann machine. Each has a struct of the same name in `_native/math/units.h`.

Given its input z, a unit takes the state s with probability exp(z s + log_base(s) -
log_partition(z)). The last axis of an array runs over one unit's columns: a softmax unit has one
for each level, and every other kind has one in all. A draw uses a single uniform number.
"""

from abc import ABC, abstractmethod
from typing import final

import numpy as np
from scipy import special

from densekit._typing import Array

_LOG_ROOT_TAU = 0.5 * np.log(2 * np.pi)
#: A Poisson draw is exact up to this rate. Beyond it, it is a normal one with the skew corrected.
_LARGEST_EXACT_RATE = 65536.0


class Unit(ABC):
    #: The states of one column, if they are finitely many.
    states: tuple[int, ...] | None = None

    @abstractmethod
    def mean(self, z: Array) -> Array: ...

    @abstractmethod
    def draw(self, z: Array, uniform: Array) -> Array: ...

    @abstractmethod
    def log_partition(self, z: Array) -> Array: ...

    def log_base(self, state: Array) -> Array:
        return np.zeros_like(state)


class VisibleUnit(Unit):
    """A unit that data can take the place of."""

    @abstractmethod
    def input_for(self, mean: Array, least: float) -> Array:
        """The input that gives this mean, with no probability or rate under `least`."""

    @abstractmethod
    def rivals(self, state: Array, expected: Array) -> tuple[Array, Array | float]:
        """States to sum over, on a new first axis, and the log of the width that each stands for.

        They cover all that is likely, for a unit that is in `state` and has the mean `expected`.
        """


@final
class Bernoulli(VisibleUnit):
    states = (0, 1)

    def mean(self, z: Array) -> Array:
        return special.expit(z)

    def draw(self, z: Array, uniform: Array) -> Array:
        return (uniform < self.mean(z)).astype(z.dtype)

    def log_partition(self, z: Array) -> Array:
        return np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))

    def input_for(self, mean: Array, least: float) -> Array:
        return special.logit(np.clip(mean, least, 1 - least))

    def rivals(self, state: Array, expected: Array) -> tuple[Array, float]:
        return np.stack([state, 1 - state]), 0.0


@final
class Spin(VisibleUnit):
    states = (-1, 1)

    def mean(self, z: Array) -> Array:
        return np.tanh(z)

    def draw(self, z: Array, uniform: Array) -> Array:
        return 2 * Bernoulli().draw(2 * z, uniform) - 1

    def log_partition(self, z: Array) -> Array:
        return Bernoulli().log_partition(2 * z) - z

    def input_for(self, mean: Array, least: float) -> Array:
        return Bernoulli().input_for((mean + 1) / 2, least) / 2

    def rivals(self, state: Array, expected: Array) -> tuple[Array, float]:
        return np.stack([state, -state]), 0.0


@final
class Softmax(VisibleUnit):
    """One of its columns is 1, and the others are 0."""

    states = (0, 1)

    def mean(self, z: Array) -> Array:
        return special.softmax(z, axis=-1)

    def draw(self, z: Array, uniform: Array) -> Array:
        passed = np.cumsum(self.mean(z), axis=-1)[..., :-1] <= uniform
        return (passed.sum(axis=-1, keepdims=True) == np.arange(z.shape[-1])).astype(z.dtype)

    def log_partition(self, z: Array) -> Array:
        return special.logsumexp(z, axis=-1, keepdims=True)

    def input_for(self, mean: Array, least: float) -> Array:
        return np.log(np.maximum(mean, least))

    def rivals(self, state: Array, expected: Array) -> tuple[Array, float]:
        levels = np.eye(state.shape[-1], dtype=state.dtype)
        return np.stack([np.broadcast_to(level, state.shape) for level in levels]), 0.0


@final
class Gaussian(VisibleUnit):
    """Its variance is 1."""

    def mean(self, z: Array) -> Array:
        return z

    def draw(self, z: Array, uniform: Array) -> Array:
        return (z + special.ndtri(uniform)).astype(z.dtype)

    def log_partition(self, z: Array) -> Array:
        return z * z / 2 + z.dtype.type(_LOG_ROOT_TAU)

    def log_base(self, state: Array) -> Array:
        return -state * state / 2

    def input_for(self, mean: Array, least: float) -> Array:
        return mean

    def rivals(self, state: Array, expected: Array) -> tuple[Array, Array]:
        # Points up to 1 apart integrate a mixture of unit Gaussians to 1e-8.
        low, high = np.minimum(state, expected) - 10, np.maximum(state, expected) + 10
        points, spacing = np.linspace(low, high, 32, retstep=True)
        return points, np.log(spacing)


@final
class Rectified(Unit):
    """A Gaussian of variance 1, cut off below zero."""

    def mean(self, z: Array) -> Array:
        # Far below zero the two terms cancel, so a series takes their place.
        far = np.minimum(z, -100)
        series = ((2 - 10 / far**2) / far**2 - 1) / far
        return np.where(z < -100, series, z + np.exp(-self.log_partition(z)))

    def draw(self, z: Array, uniform: Array) -> Array:
        below = special.ndtri_exp(np.log(uniform) + special.log_ndtr(z.astype(np.float64)))
        return np.maximum(z - below, 0).astype(z.dtype)

    def log_partition(self, z: Array) -> Array:
        scaled_tail = special.erfcx(np.abs(z) * 0.5**0.5) * float(np.sqrt(np.pi / 2))
        return np.where(
            z < 0, np.log(scaled_tail), Gaussian().log_partition(z) + special.log_ndtr(z)
        )

    def log_base(self, state: Array) -> Array:
        return Gaussian().log_base(state)


@final
class Poisson(VisibleUnit):
    def mean(self, z: Array) -> Array:
        return np.exp(z)

    def draw(self, z: Array, uniform: Array) -> Array:
        """Uses up `uniform` on the mode, and then on the counts above and below it by turns."""
        wide = z.astype(np.float64)
        rate, normal = np.exp(wide), special.ndtri(uniform)
        undecided, mode = rate <= _LARGEST_EXACT_RATE, np.floor(rate)
        approximate = np.floor(rate + np.sqrt(rate) * normal + (normal * normal + 2) / 6)
        counts = np.where(undecided, mode, approximate)
        above = below = np.exp(mode * wide - rate - special.gammaln(mode + 1))
        left, distance = uniform - above, 0
        while (undecided := undecided & (left >= 0) & (above > 1e-18)).any():
            distance += 1
            above = above * rate / (mode + distance)
            below = below * (mode - distance + 1) / rate
            counts = np.where(undecided & (left < above + below), mode - distance, counts)
            counts = np.where(undecided & (left < above), mode + distance, counts)
            left = left - (above + below)
        return counts.astype(z.dtype)

    def log_partition(self, z: Array) -> Array:
        return np.exp(z)

    def log_base(self, state: Array) -> Array:
        return -special.gammaln(state + 1)

    def input_for(self, mean: Array, least: float) -> Array:
        return np.log(np.maximum(mean, least))

    def rivals(self, state: Array, expected: Array) -> tuple[Array, Array]:
        margin = 8 * np.sqrt(np.maximum(state, expected)) + 8
        low = np.floor(np.maximum(np.minimum(state, expected) - margin, 0))
        spacing = np.ceil((np.maximum(state, expected) + margin - low) / 63)
        return low + np.multiply.outer(np.arange(64), spacing), np.log(spacing)


UNITS: dict[str, Unit] = {
    "bernoulli": Bernoulli(),
    "spin": Spin(),
    "softmax": Softmax(),
    "gaussian": Gaussian(),
    "rectified": Rectified(),
    "poisson": Poisson(),
}
