"""Runs samples through a model, for predictions and for its loss and metrics."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from densekit._engines.base import Engine
from densekit._engines.ranks import ALONE, Ranks
from densekit._models.devices import forward_beside
from densekit._models.sequential.objectives import Metric, Objective, measure
from densekit._models.sequential.samples import Samples
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import Order, Settings
from densekit._plan.primitives import Plan
from densekit._typing import Array


def batch_for(engine: Engine, samples: Samples) -> int:
    """The rows in a batch of prediction: whole samples."""
    steps = samples.lowered.steps
    return max(1, engine.prediction_batch() // steps) * steps


def output(
    engine: Engine,
    plan: Plan,
    samples: Samples,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    settings: Settings | None = None,
) -> Any:
    """A plan's output in that shape, on the device of the samples."""
    return forward_beside(engine, plan, samples.data, samples.order, shape, dtype, settings)


def _scored(engine: Engine, samples: Samples, most: int | None) -> tuple[Array, Array, Array]:
    """The raw scores, targets and weights of the rows that count, or of about `most` of them."""
    lowered, order, y = samples.lowered, samples.order, samples.y
    assert y is not None
    rows, each = np.arange(len(y)), len(y) // samples.count
    if most is not None and len(y) > most:
        chosen = np.linspace(0, samples.count - 1, max(1, most // each), dtype=np.int32)
        order = Order(len(chosen) * lowered.steps, chosen, steps=lowered.steps)
        rows = (chosen[:, None] * each + np.arange(each)).ravel()
    plan = prediction_plan(lowered.stack(), batch_for(engine, samples), len(lowered.stages) - 1)
    scores, weights = engine.forward(plan, samples.data, order), samples.data.weights
    if samples.present is not None:
        scores, rows = scores[samples.present[rows]], rows[samples.present[rows]]
    return scores, y[rows], np.ones(len(rows)) if weights is None else weights[rows]


def scores_of(
    engine: Engine,
    batches: Sequence[Samples],
    objective: Objective,
    metrics: Sequence[str | Metric],
    most: int | None = None,
    job: Ranks = ALONE,
) -> dict[str, float]:
    """The loss, with no penalty, and the metrics. With `most`, only those, on so many rows."""
    parts = zip(*(_scored(engine, samples, most) for samples in batches), strict=True)
    scores, y, weights = (job.joined(np.concatenate(part)) for part in parts)
    if not len(y) and most is None:
        raise ValueError("Every step is masked, so there is nothing to measure.")
    with np.errstate(all="ignore"):
        results = measure(metrics, objective, scores, y)
        if most is not None:
            return results
        losses = np.where(weights != 0, objective.row_losses(scores, y), 0) * weights
    return {"loss": float(losses.mean())} | results
