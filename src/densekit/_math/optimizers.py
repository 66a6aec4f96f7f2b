"""Optimizers. Each has a struct of the same name in `_native/math/optimizers.h`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import final

import numpy as np

from densekit._typing import Array


@dataclass(frozen=True)
class Moments:
    """How fast an optimizer forgets. SGD's momentum is `beta_1`."""

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8


class Optimizer(ABC):
    """A rule that turns gradients into changes, with `slots` values kept for each parameter."""

    slots = 1

    def step_sizes(self, rates: Array, steps_done: int, moments: Moments) -> Array:
        """The `size` to use in each of the next steps, given their learning rates."""
        return rates

    @abstractmethod
    def change(self, gradient: Array, slots: Array, size: float, moments: Moments) -> Array:
        """What to add to the parameters. Updates `slots` in place."""


class _Velocity(Optimizer):
    @staticmethod
    def _accelerate(gradient: Array, slots: Array, size: float, moments: Moments) -> Array:
        slots[0] = moments.beta_1 * slots[0] - size * gradient
        return slots[0]


@final
class Momentum(_Velocity):
    def change(self, gradient: Array, slots: Array, size: float, moments: Moments) -> Array:
        return self._accelerate(gradient, slots, size, moments)


@final
class Nesterov(_Velocity):
    def change(self, gradient: Array, slots: Array, size: float, moments: Moments) -> Array:
        return moments.beta_1 * self._accelerate(gradient, slots, size, moments) - size * gradient


@lru_cache(maxsize=16)
def _corrections(beta_1: float, beta_2: float, done: int, count: int) -> tuple[Array, Array]:
    """Models that train side by side mostly share these."""
    step = np.arange(1.0, count + 1) + done
    return np.sqrt(1 - beta_2**step), 1 - beta_1**step


@final
class Adam(Optimizer):
    """Adam with the bias correction in the step size, which is where scikit-learn has it."""

    slots = 2

    def step_sizes(self, rates: Array, steps_done: int, moments: Moments) -> Array:
        above, below = _corrections(moments.beta_1, moments.beta_2, steps_done, len(rates))
        return rates * above / below

    def change(self, gradient: Array, slots: Array, size: float, moments: Moments) -> Array:
        slots[0] = moments.beta_1 * slots[0] + (1 - moments.beta_1) * gradient
        slots[1] = moments.beta_2 * slots[1] + (1 - moments.beta_2) * gradient * gradient
        return -size * slots[0] / (np.sqrt(slots[1]) + moments.epsilon)


@final
class Rmsprop(Optimizer):
    """Its decay is `beta_2`, and epsilon is added outside the root."""

    def change(self, gradient: Array, slots: Array, size: float, moments: Moments) -> Array:
        slots[0] = moments.beta_2 * slots[0] + (1 - moments.beta_2) * gradient * gradient
        return -size * gradient / (np.sqrt(slots[0]) + moments.epsilon)


OPTIMIZERS: dict[str, Optimizer] = {
    "momentum": Momentum(),
    "nesterov": Nesterov(),
    "adam": Adam(),
    "rmsprop": Rmsprop(),
}
