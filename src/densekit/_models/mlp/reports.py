"""What a fit tells the user: progress lines, and what to do when training goes wrong."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import entr
from sklearn.exceptions import ConvergenceWarning

from densekit._engines import select
from densekit._models.mlp.examples import class_indices
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import Dataset, DeviceArray, Order, State
from densekit._training.loop import Observer
from densekit._training.schedules import Schedule
from densekit._training.stopping import Patience

if TYPE_CHECKING:
    from densekit._models.mlp.base import BaseMLP


class Diverged(ValueError):
    """Training left weights that are not finite."""


class Printer(Observer):
    """`verbose=True`, in the format that scripts written for scikit-learn parse."""

    def epoch_ended(self, number: int, loss: float, score: float | None) -> None:
        print(f"Iteration {number}, loss = {loss:.8f}")
        if score is not None:
            print(f"Validation score: {score:f}")

    def reached_plateau(self, patience: Patience, schedule: Schedule, *, stopping: bool) -> None:
        if not stopping:
            outcome = f"Setting learning rate to {schedule.plateau_rate:f}"
        else:
            outcome = "Learning rate too small. " * (schedule.kind == "adaptive") + "Stopping."
        print(
            f"{patience.watches.capitalize()} did not improve more than tol={patience.tolerance:f} "
            f"for {patience.epochs} consecutive epochs. {outcome}"
        )


def describe_classes(classes: Any) -> str:
    labels = classes.tolist()
    return f"classes ({len(labels)}): {', '.join(map(repr, labels[:20]))}" + ", ..." * (
        len(labels) > 20
    )


def _remedy(model: "BaseMLP") -> str:
    scale = 'scale the data, for example with scaling="standard"'
    if model.solver == "lbfgs":
        return f"{scale}."
    return f"lower learning_rate_init (now {model.learning_rate_init:g}), or {scale}."


def diverged_error(model: "BaseMLP") -> str:
    # Programs written for scikit-learn look for the first two sentences.
    return (
        "Solver produced non-finite parameter weights. The input data may contain large values "
        f"and need to be preprocessed. Training diverged: {_remedy(model)}"
    )


def diverged_warning(model: "BaseMLP", best_epoch: int) -> Warning:
    kept = f"the weights of epoch {best_epoch}" if best_epoch else "the starting weights"
    return ConvergenceWarning(f"Training diverged, and {kept} were kept: {_remedy(model)}")


def lbfgs_warning(result: Any, iterations: int) -> Warning:
    return ConvergenceWarning(
        f"lbfgs failed to converge after {iterations} iteration(s) (status={result.status}): "
        f"{result.message}. Raise max_iter or max_fun, or scale the data."
    )


def one_class_warning(model: "BaseMLP", data: Dataset) -> Warning | None:
    """A classifier that is no better than the class frequencies may have learnt nothing else."""
    binary = model._is_binary
    if data.y is None or not (binary or model.out_activation_ == "softmax"):
        return None
    counts = np.bincount(class_indices(data.y), data.weights)
    if np.count_nonzero(counts) < 2 or model.loss_ < 0.9 * entr(counts / counts.sum()).sum():
        return None
    for _, scores, _ in getattr(model, "_answers", ()):  # which cost nothing to look at
        if np.ptp((scores[:, 0] > 0).view(np.int8) if binary else scores.argmax(axis=1)):
            return None
    weights = model._weights()
    network = model._network(weights.widths)
    most = int(np.clip(1e9 // network.size, 32, 2000))
    if isinstance(data.X, DeviceArray):
        starts = np.unique(np.linspace(0, len(data) - 1, 16, dtype=int))
        data = replace(data, X=np.vstack([data.X.to_host(i, i + most // 16) for i in starts]))
    rows = np.linspace(0, len(data) - 1, min(most, len(data)), dtype=np.int32)
    with select.open_engine(network, "cpu", weights.flat.dtype.name) as engine:
        engine.write(State.fresh(weights.flat[None]))
        plan = prediction_plan(network, engine.prediction_batch())
        means = engine.forward(plan, replace(data, y=None, weights=None), Order(len(rows), rows))
    if len(np.unique(means[:, 0] > 0.5 if binary else means.argmax(axis=1))) > 1:
        return None
    relu = 'activation="relu" or ' * ("activation" in model.get_params())
    return ConvergenceWarning(
        f"The model predicts one class for all {len(rows)} training rows that were tried. "
        f"Scale the features, try {relu}another learning_rate_init, or train for "
        "longer by raising max_iter and n_iter_no_change."
    )
