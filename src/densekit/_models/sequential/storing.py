"""What a file or a pickle holds of a `Sequential`, besides its configuration."""

from typing import Any

from densekit._models.devices import portable_choice
from densekit._models.sequential import parts
from densekit._models.sequential.model import Sequential

_KEYS = {"weights", "random", "engine", "compiled"}


def state_of(model: Sequential) -> dict[str, Any]:
    """A metric that is a function is code, and is left out."""
    state = {
        "weights": model.weights,
        "random": model._random,
        "engine": vars(model).get("engine_"),
    }
    if (compiled := model._compilation) is not None:
        loss = compiled.loss
        state["compiled"] = {
            "optimizer": compiled.optimizer._described(),
            "loss": loss._described() if isinstance(loss, parts.Loss) else loss,
            "metrics": [metric for metric in compiled.metrics if isinstance(metric, str)],
            "seed": compiled.seed,
            "slots": compiled.slots,
            "steps": compiled.steps,
        }
    return state


def rebuilt(config: dict[str, Any], state: dict[str, Any]) -> Sequential:
    if unknown := state.keys() - _KEYS:
        raise ValueError(
            f"this densekit does not know {', '.join(sorted(unknown))}. Upgrade densekit."
        )
    model = Sequential.from_config(config)
    if model.built:
        for layer in model.layers:  # in the types that they were saved in, whatever the device
            arrays = layer._core._arrays
            arrays.update({name: a.astype(state["weights"][0].dtype) for name, a in arrays.items()})
        model.set_weights(state["weights"])
    if kept := state.get("compiled"):
        model.compile(kept["optimizer"], kept["loss"], kept["metrics"])
        compiled = model._compiled()
        compiled.seed, compiled.slots, compiled.steps = kept["seed"], kept["slots"], kept["steps"]
    model._random = state["random"]
    if state["engine"]:
        model.engine_ = state["engine"]
    model.device, model.precision = portable_choice(model.device, model.precision)
    return model
