"""Turns a search's settings into models, and sorts out which of them can train together."""

import pickle
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from densekit._models.mlp.classifier import MLPClassifier
from densekit._models.mlp.regressor import MLPRegressor
from densekit._models.rbm.bernoulli import BernoulliRBM
from densekit._models.rbm.estimator import RBM
from densekit._models.tabular.base import BaseTabular

Setting = dict[str, Any]

_BATCHED = (MLPClassifier, MLPRegressor, RBM, BernoulliRBM, BaseTabular)
#: The arguments that most often part one batch on a GPU from another.
_SHAPING = ("hidden_layer_sizes", "n_components", "activation", "solver", "batch_size")
_SCALARS = (type(None), str, int, float, np.number, np.bool_)


class Blueprint:
    """Makes what `clone` would make of an unfitted model, without reading its signature."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._mutable = [name for name, value in vars(model).items() if not _is_constant(value)]

    def build(self) -> Any:
        copy, state = object.__new__(type(self.model)), vars(self.model)
        vars(copy).update(state, **{name: clone(state[name], safe=False) for name in self._mutable})
        return copy


@dataclass(frozen=True)
class Candidate:
    #: Its place among the search's settings.
    number: int
    #: The model to train, which is the last step if the estimator is a pipeline.
    blueprint: Blueprint


@dataclass(frozen=True)
class Family:
    """Candidates that train on the same rows, because any earlier steps are set alike."""

    pipeline: Pipeline | None
    members: list[Candidate] = field(default_factory=list)


def is_batched(model: Any) -> bool:
    return any(isinstance(model, kind) and type(model).fit is kind.fit for kind in _BATCHED)


def has_callbacks(estimator: Any) -> bool:
    """scikit-learn's callbacks expect each fit to begin and end by itself."""
    return bool(getattr(estimator, "_skl_callbacks", None))


def may_be_batched(estimator: Any, varied: Iterable[str] = ()) -> bool:
    """Whether some setting of the parameters named in `varied` can give a batched model."""
    if type(estimator) is not Pipeline:
        return is_batched(estimator)
    name, last = _last_step(estimator.steps)
    swapped = not {name, "steps"}.isdisjoint(varied)
    return (swapped or is_batched(last)) and not has_callbacks(estimator)


def sort_out(
    estimator: Any, settings: Mapping[int, Setting], *, routed: bool
) -> tuple[list[Family], list[int]]:
    """The families of batched candidates, and the numbers of the other settings.

    If fit parameters are `routed`, what the earlier steps hand on depends on what the last step
    requests, so candidates that swap it are kept apart.
    """
    if type(estimator) is not Pipeline:
        base = Blueprint(clone(estimator))
        return [Family(None, [_candidate(base, *pair) for pair in settings.items()])], []

    prototypes: dict[Hashable, tuple[Pipeline, Blueprint | None]] = {}
    families: dict[Hashable, Family] = {}
    foreign = []
    for number, setting in settings.items():
        name = _last_step(setting.get("steps", estimator.steps))[0]
        prefix = f"{name}__"
        outer = {key: value for key, value in setting.items() if not key.startswith(prefix)}
        if (identity := _identity(outer)) not in prototypes:
            pipeline = clone(estimator).set_params(**clone(outer, safe=False))
            last = _last_step(pipeline.steps)[1]
            prototypes[identity] = pipeline, Blueprint(last) if is_batched(last) else None
        pipeline, blueprint = prototypes[identity]
        if blueprint is None:
            foreign.append(number)
            continue
        inner = {key.removeprefix(prefix): setting[key] for key in setting if key not in outer}
        earlier = {key: value for key, value in outer.items() if routed or key != name}
        family = families.setdefault(_identity(earlier), Family(pipeline))
        family.members.append(_candidate(blueprint, number, inner))
    return list(families.values()), foreign


def batch_order(families: Sequence[Family], folds: int) -> list[tuple[int, int]]:
    """Each candidate's and fold's number. Neighbours tend to share their rows and their kernels."""
    places = []
    for family in families:
        shapes: dict[str, list[int]] = {}
        for member in family.members:
            shape = repr([getattr(member.blueprint.model, name, None) for name in _SHAPING])
            shapes.setdefault(shape, []).append(member.number)
        places += [(n, fold) for alike in shapes.values() for fold in range(folds) for n in alike]
    return places


def seeded(pipeline: Pipeline, entropy: list[int]) -> Pipeline:
    """A copy in which each step that has no seed has one."""
    arguments = sorted(pipeline.get_params().items())
    names = [name for name, value in arguments if name.endswith("__random_state") and value is None]
    seeds = np.random.SeedSequence(entropy).generate_state(len(names)).tolist()
    return clone(pipeline).set_params(**dict(zip(names, seeds, strict=True)))


def _candidate(base: Blueprint, number: int, setting: Setting) -> Candidate:
    return Candidate(number, Blueprint(base.build().set_params(**clone(setting, safe=False))))


def _last_step(steps: Any) -> tuple[str, Any]:
    try:
        name, step = steps[-1]
    except (LookupError, TypeError, ValueError):  # scikit-learn will say what is wrong
        return "", None
    return name, step


def _is_constant(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (type(value) is tuple and all(map(_is_constant, value)))


def _identity(setting: Setting) -> Hashable:
    """Equal for settings whose values are the same objects, or are equal constants of one type."""
    return frozenset(
        (name, pickle.dumps(value) if _is_constant(value) else id(value))
        for name, value in setting.items()
    )
