"""Full-batch training by SciPy's L-BFGS-B, on any engine's gradient."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize

from densekit._engines.base import Engine
from densekit._plan.backprop import training_plan
from densekit._plan.inputs import Dataset, Order, Settings, State
from densekit._plan.network import Network
from densekit._typing import Array


@dataclass(frozen=True)
class Objective:
    """The mean loss, times `loss_scale`, plus the L2 penalty. The data must be held."""

    engine: Engine
    network: Network
    data: Dataset
    settings: Settings
    loss_scale: float = 1.0

    def __call__(self, parameters: Array) -> tuple[float, Array]:
        engine, data, alpha = self.engine, self.data, self.settings.alpha
        plan = training_plan(self.network, min(len(data), engine.prediction_batch()), None)
        engine.write(State.fresh(parameters[None]))
        loss, gradient = engine.gradient(plan, data, Order(len(data)), self.settings)
        loss, gradient = loss * self.loss_scale, gradient.astype(np.float64, copy=False)
        for layer in self.network.layers:
            weights = parameters[layer.weight_span]
            loss += 0.5 * alpha * float(np.einsum("i,i", weights, weights))
            gradient[layer.weight_span] += alpha * weights
        total = len(data) if data.weights is None else float(data.weights.sum())
        return loss / total, gradient / total


def minimize(
    objective: Objective, parameters: Array, *, max_iter: int, max_fun: int, tol: float
) -> optimize.OptimizeResult:
    options = {"maxiter": max_iter, "maxfun": max_fun, "gtol": tol}
    with objective.engine.holding(objective.data), np.errstate(all="ignore"):
        start = parameters.astype(np.float64)
        return optimize.minimize(objective, start, method="L-BFGS-B", jac=True, options=options)
