"""What validation adds up. `_native/cuda/lanes.cuh` makes the same sums."""

import numpy as np

from densekit._math.losses import LOSSES
from densekit._typing import Array


def classifies(loss: str) -> bool:
    return loss in ("softmax", "logistic")


def tally_size(loss: str, outputs: int) -> int:
    return 2 if classifies(loss) else 1 + outputs


def tally(loss: str, y: Array, scores: Array, weights: Array | None) -> Array:
    """Weighted sums over rows: the loss, and then the rows right or each output's squared error.

    They are NaN if any score is not finite.
    """
    if not np.isfinite(scores).all():
        return np.full(tally_size(loss, scores.shape[1]), np.nan)
    formulas = LOSSES[loss]
    with np.errstate(all="ignore"):
        if not classifies(loss):
            outcomes = np.square(y - formulas.mean(scores))
        elif y.ndim == 1:
            outcomes = scores.argmax(axis=1) == y
        else:
            outcomes = ((scores > 0) == y).all(axis=1)
        columns = np.column_stack([formulas.value(scores, formulas.target(y, scores, 0)), outcomes])
        weighted = columns if weights is None else columns * weights[:, None]
        return weighted.sum(axis=0, dtype=np.float64)
