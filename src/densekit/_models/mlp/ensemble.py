"""`n_models`: members that are fitted together, and the average of what they predict."""

from collections.abc import Iterator
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from densekit._math.losses import LogisticLoss, SoftmaxLoss
from densekit._models import inputs
from densekit._models.base import Interrupted
from densekit._models.company import Company
from densekit._models.mlp.examples import SHAPES, adopt, attributes
from densekit._models.mlp.fitting import Fitting, Given
from densekit._models.mlp.reports import Diverged
from densekit._training.loop import Observer
from densekit._training.together import Fit
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._models.mlp.base import BaseMLP


def fit_members(
    model: "BaseMLP",
    training: Given,
    validation: Given,
    company: Company,
    incremental: bool,
    observer: Observer | None,
) -> Fit[tuple[float, list[Warning]]]:
    """Returns the seconds that it took, and its warnings."""
    first = not model.__sklearn_is_fitted__() or not (model.warm_start or incremental)
    members = _fresh_members(model) if first else _continued_members(model)
    company = company.times(len(members))
    fits = [Fitting(m, company, incremental=incremental, observer=observer) for m in members]
    runs = [fitting.run(training, validation) for fitting in fits]
    yield [job for run in runs for job in next(run)]
    kept, found, failure = [], dict[str, Warning](), None
    for fitting, run in zip(fits, runs, strict=True):
        try:
            next(run, None)
        except Diverged as error:
            failure = error
            continue
        found |= {str(warning): warning for warning in fitting.warnings}
        if not (first and fitting.never_began):
            kept.append(fitting.model)
    if not kept:
        raise failure or KeyboardInterrupt
    warned = list(found.values())
    if len(kept) < len(members):
        kind = ConvergenceWarning if failure else Interrupted
        reason = failure or "The others had not begun."
        warned.append(kind(f"{len(kept)} of the {len(members)} members are kept. {reason}"))
    _record(model, kept)
    return sum(fitting.job.seconds for fitting in fits), warned


def _own_arguments(model: "BaseMLP") -> dict[str, Any]:
    return model.get_params() | {"n_models": 1, "verbose": False}


def _fresh_members(model: "BaseMLP") -> list["BaseMLP"]:
    """Each has a seed of its own, with which it would be the same model if fitted alone."""
    random = check_random_state(model.random_state)
    pattern = type(model)(**_own_arguments(model))
    adopt(pattern, attributes(model, ["classes_"]))  # which `partial_fit` has been told
    members = [copy(pattern) for _ in range(model.n_models)]
    for member, seed in zip(members, random.randint(2**31, size=len(members)), strict=True):
        member.random_state = int(seed)
    return members


def _continued_members(model: "BaseMLP") -> list["BaseMLP"]:
    if (size := getattr(model, "_ensemble_size", 1)) != model.n_models:
        raise ValueError(
            f"The model was fitted with n_models={size}, so it cannot go on training with "
            f"{model.n_models}. Restore that, or call fit with warm_start=False."
        )
    arguments, members = _own_arguments(model), list(map(copy, model.estimators_))
    for member in members:
        adopt(member, arguments | {"random_state": member.random_state})
    return members


def _record(model: "BaseMLP", members: list["BaseMLP"]) -> None:
    model._forget()
    adopt(model, attributes(members[0], [*SHAPES, "n_layers_", "engine_"]))
    model.estimators_, model._ensemble_size = members, model.n_models
    model.n_iter_ = max(member.n_iter_ for member in members)
    model.loss_ = float(np.mean([member.loss_ for member in members]))
    if all(curves := [getattr(member, "loss_curve_", None) or [] for member in members]):
        longest = max(map(len, curves))
        held = [curve + curve[-1:] * (longest - len(curve)) for curve in curves]
        model.loss_curve_ = np.mean(held, axis=0).tolist()
    for number, member in enumerate(members if model._speaks else (), 1):
        print(f"Member {number}: {member.n_iter_} iterations, loss = {member.loss_:.8f}")


def check_consistent(model: "BaseMLP") -> None:
    def shapes(one: "BaseMLP") -> list[Any]:
        return [np.asarray(value).tolist() for value in attributes(one, SHAPES).values()]

    for member in model.estimators_ or [None]:
        if (
            type(member) is not type(model)
            or member._is_ensemble
            or shapes(member) != shapes(model)
        ):
            raise ValueError("its members are not single models of its own features and targets.")
        member._check_consistent()


def outputs(model: "BaseMLP", X: Any, layer: int) -> Iterator[Array]:
    """Each member's output of that layer, in host memory. X is checked once."""
    checked = None
    for member in model.estimators_:
        found = member._answer(X) if layer == model._last_layer else None
        if found is None:
            checked = inputs.check_features(model, X, reset=False) if checked is None else checked
            found = member._computed(checked, layer, runner=model)
        yield found


def mean_scores(model: "BaseMLP", X: Any) -> Array:
    """The raw scores whose prediction is the mean of the members' predictions."""
    kind, sums, count = model.out_activation_, list[Array](), len(model.estimators_)
    for scores in outputs(model, X, model._last_layer):
        # But for the identity, the sums are of logarithms, which stay finite where chances are 0.
        parts = [SoftmaxLoss().log_mean(scores) if kind == "softmax" else scores]
        if kind == "logistic":
            parts = [LogisticLoss().log_mean(scores), LogisticLoss().log_mean(-scores)]
        add = np.add if kind == "identity" else np.logaddexp
        sums = list(map(add, sums, parts)) if sums else parts
    if kind == "logistic":
        return sums[0] - sums[1]
    return sums[0] / count if kind == "identity" else sums[0] - float(np.log(count))


def spread(predictions: Iterator[Array]) -> tuple[Array, Array]:
    """Their mean and standard deviation, by Welford's method."""
    mean = next(predictions)
    count, squares = 1, np.zeros_like(mean)
    for count, prediction in enumerate(predictions, 2):
        distance = prediction - mean
        mean = mean + distance / count
        squares += distance * (prediction - mean)
    return mean, np.sqrt(squares / count)
