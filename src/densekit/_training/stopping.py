"""Validation, and the record of epochs by which training decides to stop."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from densekit._engines import ranks
from densekit._engines.places import Rows
from densekit._math.tallies import classifies
from densekit._typing import Array


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out rows, which may be some of the training set's, and the loss of their targets."""

    rows: Rows
    loss: str

    @cached_property
    def _totals(self) -> tuple[float, Array]:
        """The rows' weight and, for regression, each output's sum of squares about its mean."""
        y, weights = self.rows.targets()
        weights, summed = np.ones(len(y)) if weights is None else weights, ranks.current().summed
        total = float(summed(weights.sum()))
        if classifies(self.loss):
            return total, np.empty(0)
        mean = summed((weights[:, None] * y).sum(axis=0)) / total
        return total, summed(weights @ np.square(y - mean))

    def measure(self, tally: Array) -> tuple[float, float]:
        """`score`'s figure, and the mean loss with no smoothing or penalty. NaN on overflow."""
        (loss, *outcomes), (weight, spreads) = tally.tolist(), self._totals
        if not all(map(math.isfinite, outcomes)):
            return math.nan, loss / weight
        if classifies(self.loss):
            return outcomes[0] / weight, loss / weight
        # As in scikit-learn's R², a constant target scores 1 if it is hit exactly, and else 0.
        pairs = zip(outcomes, spreads.tolist(), strict=True)
        shares = [errors / spread if spread else float(errors > 0) for errors, spread in pairs]
        return 1 - sum(shares) / len(shares), loss / weight


@dataclass
class History:
    """What the epochs so far came to. It carries over from one call of the loop to the next."""

    rows_seen: int = 0
    losses: list[float] = field(default_factory=list)
    validation_scores: list[float] = field(default_factory=list)
    validation_losses: list[float] = field(default_factory=list)
    #: Epochs since the watched value last improved by the tolerance.
    stale_epochs: int = 0
    #: The lowest of `losses` before this call, so that no call has to search them.
    lowest_loss: float = math.inf


class Mark(NamedTuple):
    """How a model stood after `epoch` of this call, counted from 1; 0 is before the first."""

    epoch: int
    loss: float = math.nan
    validation_score: float = math.nan
    validation_loss: float = math.nan


@dataclass(frozen=True)
class Patience:
    """Watches "training loss", "validation loss" or "validation score" for a plateau."""

    watches: str
    tolerance: float
    epochs: float
    #: Whether, of equal scores, the one with the lower validation loss is the better.
    breaks_ties: bool = False

    @property
    def keeps_best(self) -> bool:
        return self.watches != "training loss"

    def cost(self, mark: Mark) -> float:
        """The watched value, signed so that lower is better. Overflow is the worst there is."""
        if self.watches == "validation score":
            cost = -mark.validation_score
            if self.breaks_ties:  # by less than a row in a billion
                cost -= 1e-9 / (1 + mark.validation_loss)
        else:
            cost = mark.validation_loss if self.keeps_best else mark.loss
        return math.inf if math.isnan(cost) else cost
