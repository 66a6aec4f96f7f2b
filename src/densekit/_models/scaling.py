"""Scales that bring features near 1. Engines apply them while they gather each batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from densekit._engines import ranks
from densekit._plan.inputs import Dataset, DeviceArray
from densekit._typing import Array

_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True, eq=False)
class Summary:
    """Each column's weighted mean, its extremes, and its deviation or 1 if it has none."""

    means: Array
    lows: Array
    highs: Array
    deviations: Array

    @classmethod
    def of(cls, X: Any, weights: Array | None, *, spread: bool = False) -> "Summary":
        """Of all the ranks' rows. Only with `spread` are the deviations measured."""
        own, job = cls.of_shard(X, weights, spread=spread), ranks.current()
        if not job.are_joined:
            return own
        totals, parts = (
            job.gathered(X.shape[0] if weights is None else weights.sum()),
            job.gathered(own),
        )
        means = np.average([part.means for part in parts], 0, totals)
        lows, highs = np.min([p.lows for p in parts], 0), np.max([p.highs for p in parts], 0)
        return cls(means, lows, highs, own.deviations)

    @classmethod
    def of_shard(cls, X: Any, weights: Array | None = None, *, spread: bool = False) -> "Summary":
        """Of this rank's rows, with no word to the others unless `spread` pools the deviations."""
        ones = np.ones(X.shape[1])
        if isinstance(X, DeviceArray):
            means, variances, lows, highs = X.column_summary(weights)
            total = X.shape[0] if weights is None else weights.sum()
            return cls(means, lows, highs, _pooled(total, means, variances)[1] if spread else ones)
        counts = np.ones(X.shape[0]) if weights is None else weights
        if sparse.issparse(X):
            lows, highs = (extreme(axis=0).toarray().ravel() for extreme in (X.min, X.max))
            sums = X.T @ counts
        else:
            lows, highs, blocks = X.min(axis=0), X.max(axis=0), _blocks(X, counts)
            sums = X.sum(axis=0, dtype=float) if weights is None else sum(w @ b for b, w in blocks)
        deviations = fit_scaling("standard", X, counts)[1] if spread else ones
        return cls(sums / counts.sum(), lows.astype(float), highs.astype(float), deviations)

    def range(self, data: Dataset) -> tuple[float, float]:
        """The extremes of all columns, after that data set's scaling."""
        ends = np.stack([self.lows, self.highs])
        ends = ends if data.shift is None else (ends - data.shift) * data.scale
        return float(ends.min()), float(ends.max())


def fit_scaling(kind: str, X: Any, weights: Array) -> tuple[Array, Array]:
    """The mean to subtract from each column and the scale to divide it by. Rows count by weight.

    "standard" gives each column mean 0 and deviation 1. "max" divides all columns by the largest
    magnitude in any, which suits pixels: standardising would blow up those that are rarely lit.
    """
    job = ranks.current()
    if kind == "max":
        largest = max(max(float(b.max()), -float(b.min())) for b, _ in _blocks(X, weights))
        return np.zeros(X.shape[1]), np.full(X.shape[1], max(job.gathered(largest)) or 1.0)
    from sklearn.preprocessing import StandardScaler  # slow to import, and seldom needed

    scaler = StandardScaler()
    for block, counts in _blocks(X, weights):
        scaler.partial_fit(block.astype(np.float64), sample_weight=counts)
    if job.are_joined:
        return _pooled(weights.sum(), scaler.mean_, scaler.var_)
    return scaler.mean_, scaler.scale_


def _pooled(total: float, means: Array, variances: Array) -> tuple[Array, Array]:
    """The means and deviations over all the ranks, from each one's moments and total weight."""
    summed = ranks.current().summed
    share = total / summed(total)
    centre = summed(share * means)
    spread = summed(share * (variances + np.square(means - centre)))
    return centre, np.where(spread <= (1e-12 * centre) ** 2, 1, np.sqrt(spread))


def _blocks(X: Any, weights: Array) -> Iterator[tuple[Array, Array]]:
    """The rows of any weight, dense and a few at a time, with their weights."""
    size = max(1, _BLOCK_VALUES // X.shape[1])
    for first in range(0, len(weights), size):
        span = slice(first, first + size)
        if (wanted := weights[span] > 0).any():
            block: Any = X.to_host(first, span.stop) if isinstance(X, DeviceArray) else X[span]
            block = block.toarray() if sparse.issparse(block) else block
            yield block if wanted.all() else block[wanted], weights[span][wanted]


def learnt_scaling(model: Any, width: int) -> tuple[Array, Array] | None:
    """A model's `feature_mean_` and `feature_scale_`, which users may have assigned."""
    mean, scale = (getattr(model, f"feature_{name}_", None) for name in ("mean", "scale"))
    if mean is None and scale is None:
        return None
    if any(np.asarray(values).shape != (width,) for values in (mean, scale)):
        raise ValueError(f"feature_mean_ and feature_scale_ must each have {width} values.")
    return np.asarray(mean), np.asarray(scale)
