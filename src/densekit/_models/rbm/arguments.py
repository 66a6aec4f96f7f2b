"""The limits of `RBM`'s arguments, some of which the models built on it share."""

from numbers import Integral, Real
from typing import Any

from sklearn.utils._param_validation import Interval, StrOptions

from densekit._math.units import UNITS, VisibleUnit
from densekit._models import limits
from densekit._models.rbm.coding import MOST_STATES
from densekit._plan.gibbs import MOST_SWEEPS

VISIBLE = {name for name, unit in UNITS.items() if isinstance(unit, VisibleUnit)}

CONSTRAINTS: dict[str, list[Any]] = {
    **limits.COMMON,
    "n_components": [limits.COUNT],
    "visible": [StrOptions(VISIBLE)],
    "hidden": [StrOptions(set(UNITS) - {"softmax", "poisson"})],
    "method": [StrOptions({"cd", "pcd", "pt"})],
    "k": [Interval(Integral, 1, MOST_SWEEPS, closed="both")],
    "centered": ["boolean"],
    "n_iter": [limits.WHOLE],
    "batch_size": [limits.COUNT],
    "learning_rate": [limits.POSITIVE],
    "schedule": [StrOptions({"constant", "linear", "cosine"})],
    "momentum": [limits.FRACTION],
    "l1": [limits.NOT_NEGATIVE],
    "l2": [limits.NOT_NEGATIVE],
    "sparsity_target": [Interval(Real, None, None, closed="neither"), None],
    "sparsity_cost": [limits.NOT_NEGATIVE],
    "n_chains": [limits.COUNT, None],
    "n_temperatures": [Interval(Integral, 2, None, closed="left")],
    "n_states": [Interval(Integral, 1, MOST_STATES, closed="both"), None],
    "sigma": [limits.POSITIVE],
    "scaling": [StrOptions({"max"}), None],
    "binarize": ["boolean"],
    "shuffle": ["boolean"],
    "warm_start": ["boolean"],
    "rng": [StrOptions({"philox", "taus-clcg4"})],
    "sigmoid": [StrOptions({"exp", "texture"})],
}


def constraints(*names: str) -> dict[str, list[Any]]:
    return limits.COMMON | {name: CONSTRAINTS[name] for name in names}
