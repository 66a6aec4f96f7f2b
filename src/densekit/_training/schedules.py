"""Learning rates over time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from densekit._typing import Array

SCHEDULES = ("constant", "invscaling", "adaptive", "cosine")
_SMALLEST_ADAPTIVE_RATE = 1e-6


@dataclass
class Schedule:
    """`cosine` and `linear` fall step by step, to zero after `epochs`. Others change by epoch."""

    kind: str
    initial: float
    epochs: int
    power: float = 0.5
    #: How many times `adaptive` has divided the rate by 5.
    cuts: int = 0

    def rates(self, epochs: range, steps: int, rows_seen: Sequence[int]) -> Array:
        """The rate of each of the `steps` of some epochs, given the rows seen before each."""
        if self.kind in ("cosine", "linear"):
            progress = (np.array(epochs)[:, None] + np.arange(steps) / steps) / self.epochs
            if self.kind == "linear":
                return self.initial * (1 - progress)
            return self.initial * (0.5 + 0.5 * np.cos(np.pi * progress))
        if self.kind == "invscaling":
            each = [[self.initial / (seen + 1) ** self.power] for seen in rows_seen]
            return np.repeat(each, steps, axis=1)
        return np.full((len(epochs), steps), self.plateau_rate)

    @property
    def plateau_rate(self) -> float:
        return self.initial / 5.0**self.cuts if self.kind == "adaptive" else self.initial

    def cut(self) -> bool:
        """Answers a plateau with a lower rate. False if this schedule has none to offer."""
        if self.kind != "adaptive" or self.plateau_rate <= _SMALLEST_ADAPTIVE_RATE:
            return False
        self.cuts += 1
        return True
