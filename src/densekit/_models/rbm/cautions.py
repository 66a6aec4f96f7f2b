"""What is wrong with a choice of units, with the data for them, or with what they have learnt."""

from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from densekit._math.units import UNITS
from densekit._models.rbm.fitted import Fitted
from densekit._typing import Array

_ROUNDING = 1e-6
_ONLY_FOR = {"scaling": ("bernoulli", "spin"), "binarize": ("bernoulli",), "n_states": ("softmax",)}
_HIDDEN_MEANS = {
    "bernoulli": (0, 1),
    "spin": (-1, 1),
    "gaussian": (-np.inf, np.inf),
    "rectified": (0, np.inf),
}


def check_combinations(model: Any) -> None:
    """Refuses an `RBM`'s arguments that do not go together."""
    _check_pairing(model.visible, model.hidden)
    for name, kinds in _ONLY_FOR.items():
        if getattr(model, name) and model.visible not in kinds:
            raise ValueError(
                f'{name} applies only to {" and ".join(kinds)} units, not "{model.visible}".'
            )
    if model.method == "cd" and model.n_chains is not None:
        raise ValueError(
            'method="cd" starts a chain at each row of the batch. For n_chains, use "pcd" or "pt".'
        )
    low, high = _HIDDEN_MEANS[model.hidden]
    if model.sparsity_target is not None and not low < model.sparsity_target < high:
        raise ValueError(
            f"sparsity_target must be between {low} and {high} for {model.hidden} units, got "
            f"{model.sparsity_target}."
        )


def _check_pairing(visible: str, hidden: str) -> None:
    """Refuses two sides that both have no bound."""
    if UNITS[visible].states or UNITS[hidden].states:
        return
    if visible == "poisson":
        reason = (
            "summing the hidden units out weighs a count v by exp(w² v² / 2), which outgrows v! "
            "for any weight w but zero"
        )
    else:
        reason = (
            "the weights' term w v h outgrows the units' own (v² + h²) / 2 once the weights have a "
            "singular value over 1, and nothing in training keeps them under it"
        )
    raise ValueError(
        f'visible="{visible}" with hidden="{hidden}" has no finite partition function: {reason}. '
        'Use hidden="bernoulli" or "spin".'
    )


def about_data(kind: str, low: float, high: float) -> list[Warning]:
    """`low` and `high` are the extremes that the visible units will see."""
    found = f"X runs from {low:g} to {high:g}"
    if kind == "poisson" and low < 0:
        raise ValueError(f"Poisson units take counts, which are not negative, but {found}.")
    if kind == "bernoulli" and (low < -_ROUNDING or high > 1 + _ROUNDING):
        remedy = "Scale it to that range, or use an RBM with Gaussian or Poisson units."
        return [UserWarning(f"Bernoulli units take values from 0 to 1, but {found}. {remedy}")]
    if kind == "spin" and (max(-low, high) > 1 + _ROUNDING or low == 0 < high):
        return [UserWarning(f"Spin units take values from -1 to 1, but {found}.")]
    return []


def about_features(fitted: Fitted, X: Array) -> list[Warning]:
    hidden = fitted.machine.hidden
    if hidden.units.kind == "gaussian" or not np.ptp(X, axis=0).any():
        return []
    features = fitted.means(fitted.coding.dataset(X), hidden)
    limits = np.array(hidden.units.formulas.states or (0,))
    gaps = np.abs(features.mean(axis=0) - limits[:, None]).min(axis=0)
    if gaps.max() > 0.05 or features.std(axis=0).max() > 0.01:
        return []
    return [
        ConvergenceWarning(
            "The hidden units have saturated, and give nearly the same features for every row. "
            "Lower learning_rate, or use an RBM with centered=True."
        )
    ]
