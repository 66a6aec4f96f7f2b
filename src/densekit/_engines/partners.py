"""What an engine does so that ranks can pool a step: its two halves, and the sum between."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, final

import numpy as np

from densekit._engines.ranks import Ranks
from densekit._plan.inputs import Dataset, Order, Settings, Stretch
from densekit._plan.primitives import Plan
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.base import HostEngine


def update_stretch(settings: Settings, rates: Array, per_weight: float) -> Stretch:
    """One step of a plan that only updates, whose gradient is multiplied by `per_weight`."""
    return Stretch(replace(settings, loss_scale=per_weight), Order(int(per_weight > 0)), 0, rates)


class Partner(ABC):
    @abstractmethod
    def pool_gradient(
        self, plan: Plan, data: Dataset, order: Order, settings: Settings, update: Plan
    ) -> float:
        """Sums the ranks' gradients of one batch each, for `update`. Returns its own summed loss.

        The batch may be empty.
        """

    @abstractmethod
    def update(self, plan: Plan, stretch: Stretch) -> float:
        """Takes a step along that sum, and returns the penalty."""

    @abstractmethod
    def average(self, share: float, *, slots: bool) -> None:
        """Replaces the parameters, and perhaps the slots, by the ranks' weighted mean."""

    def close(self) -> None:  # noqa: B027 - only a GPU's has memory of its own
        """Frees its memory."""


@final
class HostPartner(Partner):
    def __init__(self, engine: "HostEngine", ranks: Ranks) -> None:
        self._engine, self._ranks = engine, ranks
        # The CPU engine reads whole registers, which may reach past the end.
        self._gradient = np.zeros(engine.network.size + 16, engine.dtype)[:-16]

    def pool_gradient(
        self, plan: Plan, data: Dataset, order: Order, settings: Settings, update: Plan
    ) -> float:
        self._gradient[:] = 0
        loss = self._engine.add_gradient(self._gradient, plan, data, order, settings)
        self._ranks.add_up(self._gradient)
        return loss

    def update(self, plan: Plan, stretch: Stretch) -> float:
        return self._engine.update(plan, self._gradient, stretch)

    def average(self, share: float, *, slots: bool) -> None:
        state = self._engine.read()
        for array in (state.parameters[0], *state.slots[0][: None if slots else 0]):
            array *= share
            self._ranks.add_up(array)
