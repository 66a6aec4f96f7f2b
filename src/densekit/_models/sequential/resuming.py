"""What a checkpoint holds of a `Sequential`'s fit, and how the fit is told apart from others."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from densekit._models.sequential.feeding import Run
from densekit._plan.inputs import State
from densekit._training.checkpoints import current_page
from densekit._training.fingerprints import digest

if TYPE_CHECKING:
    from densekit._models.sequential.model import Sequential
    from densekit._models.sequential.training import Training


@dataclass
class Position:
    """The whole epochs of this fit; and the steps, samples and summed loss of the one in hand."""

    epochs: int = 0
    steps: int = 0
    samples: int = 0
    loss: float = 0.0

    def rest_of(self, run: Run, steps_before: int) -> Run:
        return run._replace(steps=run.steps[max(0, self.steps - steps_before) :])


def settings(model: "Sequential", arguments: dict[str, Any]) -> dict[str, Any]:
    """With no seed, the starting weights differ in each process, and the checkpoint's prevail."""
    compiled, config = model._compiled(), model.get_config()
    layers = {f"layer {i}": layer for i, layer in enumerate(config.pop("layers"))}
    seeded = model.random_state is not None
    weights = np.concatenate([array.ravel() for array in model.weights]) if seeded else None
    watchers = [
        (type(callback), {k: v for k, v in vars(callback).items() if k in callback._arguments})
        for callback in arguments["callbacks"] or ()
    ]
    own = {name: getattr(compiled, name) for name in ("optimizer", "loss", "metrics")}
    own |= {"callbacks": watchers, "the starting weights": digest(weights)}
    return {"class": type(model)} | config | layers | arguments | own


@contextmanager
def undone_if_stopped(model: "Sequential") -> Iterator[None]:
    """The checkpoint has the work, and only the model that began it can go on from there."""
    if current_page() is None:
        yield
        return
    compiled = model._compiled()
    weights, before = (
        model.get_weights(),
        [(x, vars(x).copy()) for x in (compiled, compiled.optimizer)],
    )
    try:
        yield
    except KeyboardInterrupt:
        model.set_weights(weights)
        for part, attributes in before:
            vars(part).update(attributes)
        raise


def progress(training: "Training") -> dict[str, Any]:
    callbacks = (*training.callbacks, training.model.history)
    return {
        "position": asdict(training.position),
        "state": asdict(training.engine.read()),
        "seed": training.compiled.seed,
        "optimizer": training.optimizer.get_config(),
        "stopped": training.model.stop_training,
        "callbacks": [{name: deepcopy(getattr(c, name)) for name in c._kept} for c in callbacks],
    }


def resume(training: "Training", saved: dict[str, Any]) -> None:
    saved, model = deepcopy(saved), training.model
    training.position = replace(training.position, **saved["position"])
    training.load(State(**saved["state"]))
    training.compiled.seed, model.stop_training = saved["seed"], saved["stopped"]
    vars(training.optimizer).update(saved["optimizer"])
    for callback, kept in zip(
        (*training.callbacks, model.history), saved["callbacks"], strict=True
    ):
        vars(callback).update(kept)
