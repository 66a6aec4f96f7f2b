"""Losses. Each has a struct of the same name in `_native/math/losses.h`.

A loss takes the last layer's raw scores and includes the output activation, `mean`, so that its
gradient with respect to the scores is `mean(scores) - target`. Only a user's formula differs.
"""

from abc import ABC, abstractmethod
from typing import final

import numpy as np
from scipy.special import expit, xlogy

from densekit._math.formulas import Formula
from densekit._typing import Array


class Loss(ABC):
    """A loss over rows of scores, shape (rows, outputs)."""

    #: scikit-learn's name for `mean`.
    out_activation: str

    def target(self, y: Array, scores: Array, smoothing: float) -> Array:
        """What `mean` should be, in the shape and type of `scores`."""
        return y.astype(scores.dtype, copy=False)

    @abstractmethod
    def mean(self, scores: Array) -> Array:
        """The prediction."""

    @abstractmethod
    def value(self, scores: Array, target: Array) -> Array:
        """Each row's loss."""

    def delta(self, scores: Array, target: Array) -> Array:
        """Its derivative with respect to the scores."""
        return self.mean(scores) - target


@final
class SoftmaxLoss(Loss):
    """Its `y` is one class index for each row, where the others take a value for each output."""

    out_activation = "softmax"

    def target(self, y: Array, scores: Array, smoothing: float) -> Array:
        target = np.full_like(scores, smoothing / scores.shape[1])
        target[np.arange(len(y)), y] += 1 - smoothing
        return target

    def log_mean(self, scores: Array) -> Array:
        shifted = scores - scores.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    def mean(self, scores: Array) -> Array:
        return np.exp(self.log_mean(scores))

    def value(self, scores: Array, target: Array) -> Array:
        return -(target * self.log_mean(scores)).sum(axis=1)


@final
class LogisticLoss(Loss):
    out_activation = "logistic"

    def target(self, y: Array, scores: Array, smoothing: float) -> Array:
        return y.astype(scores.dtype) * (1 - smoothing) + smoothing / 2

    def log_mean(self, scores: Array) -> Array:
        return -np.logaddexp(0, -scores)

    def mean(self, scores: Array) -> Array:
        return expit(scores)

    def value(self, scores: Array, target: Array) -> Array:
        return (np.logaddexp(0, scores) - target * scores).sum(axis=1)


@final
class SquaredLoss(Loss):
    out_activation = "identity"

    def mean(self, scores: Array) -> Array:
        return scores

    def value(self, scores: Array, target: Array) -> Array:
        return 0.5 * np.square(scores - target).sum(axis=1)


@final
class PoissonLoss(Loss):
    """Half the Poisson deviance."""

    out_activation = "exp"

    def mean(self, scores: Array) -> Array:
        return np.exp(scores)

    def value(self, scores: Array, target: Array) -> Array:
        return (xlogy(target, target) - target * (scores + 1) + np.exp(scores)).sum(axis=1)


@final
class FormulaLoss(Loss):
    def __init__(self, formula: Formula) -> None:
        self._formula = formula

    def mean(self, scores: Array) -> Array:
        """What the formula is given."""
        return SoftmaxLoss().log_mean(scores) if self._formula.normalises else scores

    def value(self, scores: Array, target: Array) -> Array:
        return self._formula.evaluate(self.mean(scores), target)[0].sum(axis=1)

    def delta(self, scores: Array, target: Array) -> Array:
        given = self.mean(scores)
        slopes = self._formula.evaluate(given, target)[1]
        if self._formula.normalises:
            return slopes - np.exp(given) * slopes.sum(axis=1, keepdims=True)
        return slopes


def loss_of(loss: str | Formula) -> Loss:
    return LOSSES[loss] if isinstance(loss, str) else FormulaLoss(loss)


LOSSES: dict[str, Loss] = {
    "softmax": SoftmaxLoss(),
    "logistic": LogisticLoss(),
    "squared": SquaredLoss(),
    "poisson": PoissonLoss(),
}
