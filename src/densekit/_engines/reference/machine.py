"""What the NumPy interpreters keep from primitive to primitive."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from densekit._plan import primitives as op
from densekit._plan.inputs import Dataset, Settings
from densekit._typing import Array


@dataclass
class Machine(ABC):
    """Runs plans for one model, a batch at a time."""

    plan: op.Plan
    data: Dataset
    settings: Settings
    parameters: Array
    slots: Array
    gradient: Array
    step: int
    #: That of the batch's first row, in one that ranks share.
    place: int = 0
    # The step's two numbers from the schedule.
    size: float = 0.0
    decay: float = 1.0
    values: dict[op.Buffer, Array] = field(default_factory=dict)
    # Results of the last batch: its summed loss, 1 / its total weight, and its penalty.
    loss: float = 0.0
    per_weight: float = 0.0
    penalty: float = 0.0

    def run(self, rows: Array) -> None:
        self.penalty = 0.0
        # Overflow is reported once, by the training loop, as divergence.
        with np.errstate(all="ignore"):
            for primitive in self.plan.primitives:
                self._apply(primitive, rows)

    @abstractmethod
    def _apply(self, p: op.Primitive, rows: Array) -> None: ...

    def _row_weights(self, rows: Array) -> Array:
        """The batch's weights. Sets `per_weight`."""
        weights = np.ones(len(rows)) if self.data.weights is None else self.data.weights[rows]
        total = float(weights.sum())
        self.per_weight = 1 / total if total > 0 else 0.0
        return weights
