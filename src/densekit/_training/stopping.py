"""Validation, and the record of epochs by which training decides to stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from densekit._engines.base import Engine
from densekit._math.losses import LOSSES
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import Dataset, Order
from densekit._plan.network import Network
from densekit._typing import Array

#: Takes encoded targets, raw scores and weights; higher is better.
Metric = Callable[[Array, Array, Array | None], float]


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out rows, which may be some of the training set's."""

    network: Network
    data: Dataset
    order: Order
    metric: Metric

    def measure(self, engine: Engine) -> tuple[float, float]:
        """The metric and the mean loss, with no dropout, smoothing or penalty. NaN on overflow."""
        network = self.network
        plan = prediction_plan(network, engine.prediction_batch(), len(network.layers) - 1)
        scores = engine.forward(plan, self.data, self.order)
        if not np.isfinite(scores).all():
            return math.nan, math.nan
        assert self.data.y is not None
        rows = slice(None) if self.order.rows is None else self.order.rows
        y = self.data.y[rows]
        weights = None if self.data.weights is None else self.data.weights[rows]
        loss = LOSSES[network.loss]
        with np.errstate(all="ignore"):
            mean = np.average(loss.value(scores, loss.target(y, scores, 0)), weights=weights)
            return float(self.metric(y, scores, weights)), float(mean)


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


@dataclass(frozen=True)
class Mark:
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

    @property
    def keeps_best(self) -> bool:
        return self.watches != "training loss"

    def cost(self, mark: Mark) -> float:
        """The watched value, signed so that lower is better. Overflow is the worst there is."""
        if self.watches == "validation score":
            cost = -mark.validation_score
        else:
            cost = mark.validation_loss if self.keeps_best else mark.loss
        return math.inf if math.isnan(cost) else cost
