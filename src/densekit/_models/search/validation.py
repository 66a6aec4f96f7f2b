"""`cross_validate` and `cross_val_score`."""

from typing import Any

import numpy as np
from sklearn import model_selection
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection._validation import (
    _aggregate_score_dicts,
    _check_groups_routing_disabled,
    _normalize_score_results,
)
from sklearn.utils import indexable
from sklearn.utils._param_validation import validate_params
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from densekit._engines import ranks
from densekit._models import inputs
from densekit._models.search.candidates import may_be_batched
from densekit._models.search.evaluation import Options, evaluate
from densekit._models.search.folds import Problem, on_host
from densekit._models.search.scoring import routing_is_on
from densekit._training import checkpoints
from densekit._typing import Array


def _checked_like(original: Any) -> Any:
    constraints = original._skl_parameter_constraints
    return validate_params(constraints, prefer_skip_nested_validation=False)


@_checked_like(model_selection.cross_validate)
def cross_validate(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    return_train_score: bool = False,
    return_estimator: bool = False,
    return_indices: bool = False,
    error_score: float | str = np.nan,
) -> dict[str, Any]:
    """Fit and score an estimator on each fold, training the folds together.

    It takes the place of scikit-learn's function of this name, and gives the same results.
    MLPs, RBMs and tabular models are batched, even in a pipeline. scikit-learn fits all others.

    Parameters
    ----------
    estimator : estimator
        The model or pipeline. It is not changed.
    X : array-like, data frame, sparse matrix or GPU array of shape (n_samples, n_features)
        The features.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
        The targets, if the estimator or the scorer needs any.
    groups : array-like of shape (n_samples,), default=None
        Each row's group, for the splitter. Under metadata routing it belongs in `params`.
    scoring : str, callable, list, tuple or dict, default=None
        One scorer or several. None is the estimator's `score`.
    cv : int, splitter or iterable of (train, test), default=None
        The folds. None is five, stratified for a classifier.
    n_jobs : int, default=None
        The most CPU threads to use, counted as joblib does. None is all that threadpoolctl allows.
    verbose : int, default=0
        1 prints the number of fits, 2 a line for each, and 3 their scores too.
    params : dict, default=None
        Arguments for the estimator's `fit` and, under metadata routing, the scorer and splitter.
    pre_dispatch : int or str, default="2*n_jobs"
        Applies only to the fits that scikit-learn runs.
    return_train_score, return_estimator, return_indices : bool, default=False
        Whether to add the training rows' scores, the fitted estimators, and the folds' rows.
    error_score : float or "raise", default=np.nan
        The score of a fit that fails, or "raise" to end with its error.

    Returns
    -------
    dict
        An entry a fold under "fit_time", "score_time" and "test_score", or "test_<name>" for each
        of several scorers; and, if asked for, under "train_score", "estimator" and "indices".
    """
    ranks.current().refuse("Cross-validation")
    if not may_be_batched(estimator):
        return model_selection.cross_validate(**locals())

    _check_groups_routing_disabled(groups)
    settings = {
        "estimator": estimator,
        "scoring": scoring,
        "return_train_score": return_train_score,
    }
    data, given = {"X": X, "y": y, "groups": groups} | (params or {}), X
    X, y = indexable(inputs.to_host(X, "X"), inputs.to_host(y, "y"))
    splitter = model_selection.check_cv(cv, y, classifier=is_classifier(estimator))
    scorer = check_scoring(estimator, scoring, raise_exc=error_score == "raise")
    params = on_host(params or {})
    if routing_is_on():
        for_fit, for_score, for_split = _route(params, estimator, scorer, splitter)
    else:
        for_fit, for_score, for_split = params, {}, on_host({"groups": groups})

    problem = Problem(given, X, y, for_fit, for_score, return_train_score)
    options = Options(scorer, error_score, verbose, n_jobs, pre_dispatch, return_estimator)
    with checkpoints.fitting(lambda: settings, data):
        splits = list(splitter.split(X, y, **for_split))
        columns = _aggregate_score_dicts(evaluate(estimator, [{}], splits, problem, options))
    results = {key: columns[key] for key in ("fit_time", "score_time")}
    if return_estimator:
        results["estimator"] = columns["estimator"]
    if return_indices:
        results["indices"] = dict(zip(("train", "test"), zip(*splits, strict=True), strict=True))
    sides = ("test", "train") if return_train_score else ("test",)
    scores = {side: _normalize_score_results(columns[f"{side}_scores"]) for side in sides}
    return results | {f"{s}_{name}": scores[s][name] for name in scores["test"] for s in sides}


@_checked_like(model_selection.cross_val_score)
def cross_val_score(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    error_score: float | str = np.nan,
) -> Array:
    """An estimator's score on each fold, with the folds trained together.

    It takes the place of scikit-learn's function of this name, and gives the same results.

    Parameters
    ----------
    estimator, X, y, groups, cv, n_jobs, verbose, params, pre_dispatch, error_score
        As in `cross_validate`.
    scoring : str or callable, default=None
        One scorer. None is the estimator's `score`.

    Returns
    -------
    ndarray of shape (n_splits,)
    """
    arguments = locals() | {"scoring": {"score": check_scoring(estimator, scoring)}}
    return cross_validate(**arguments)["test_score"]


def _route(
    params: dict[str, Any], estimator: Any, scorer: Any, splitter: Any
) -> list[dict[str, Any]]:
    """What the estimator, the scorer and the splitter each request of `params`."""
    consumers = [
        ("estimator", estimator, "fit"),
        ("scorer", scorer, "score"),
        ("splitter", splitter, "split"),
    ]
    router = MetadataRouter(owner="cross_validate")
    for name, consumer, method in consumers:
        mapping = MethodMapping().add(caller="fit", callee=method)
        router.add(method_mapping=mapping, **{name: consumer})
    routes = process_routing(router, "fit", **params)
    return [routes[name][method] for name, _, method in consumers]
