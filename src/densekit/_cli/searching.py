"""`densekit search`."""

import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np
from joblib import parallel_config
from scipy.stats import loguniform
from sklearn.base import clone
from sklearn.model_selection import KFold, ParameterSampler, StratifiedKFold

from densekit._cli import training
from densekit._cli.flags import by_their_own_names
from densekit._cli.problem import Outputs, Problem
from densekit._cli.results import Search, Trial
from densekit._cli.writing import say
from densekit._io.tables.source import counted
from densekit._models.search.searches import GridSearchCV
from densekit._training import checkpoints
from densekit._typing import Array

_SPACE = {
    "learning_rate_init": loguniform(5e-4, 2e-2),
    "dropout": [0.0, 0.05, 0.1, 0.2, 0.3],
    "weight_decay": [0.0, 0.001, 0.01, 0.1],
}
#: From so many rows, the second architecture is twice as wide as the first, and not half.
_ROWS_FOR_WIDER = 10_000


@contextmanager
def on_cluster(address: str | None) -> Iterator[None]:
    """Within it, searches run on the workers of the Dask scheduler at `address`, if any."""
    if address is None:
        yield
        return
    try:
        from distributed import Client
    except ImportError:
        raise ValueError(
            '--scheduler needs the "dask" extra (pip install "densekit[dask]").'
        ) from None
    if not address.strip():  # for which Dask would start a cluster of its own
        raise ValueError("--scheduler needs an address, such as tcp://HOST:8786.")
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"--scheduler {address} cannot be reached: {error}") from error
    # With no timeout it waits for workers, which a queue may take hours to start.
    with client, parallel_config(backend="dask", client=client, wait_for_workers_timeout=0):
        workers = len(client.nthreads())
        say(f"Using {counted(workers, 'Dask worker')}" if workers else "Waiting for a Dask worker")
        yield


def search(
    problem: Problem, trials: int, folds: int, outputs: Outputs, *, tune_widths: bool
) -> None:
    space = _SPACE | ({"hidden_layer_sizes": _architectures(problem)} if tune_widths else {})
    splits, settings = _splits(problem, folds), _settings(space, trials, problem.model.random_state)
    single = clone(problem.model).set_params(n_models=1)
    if single.batch_size is not None:
        single.batch_size = min(single.batch_size, *(len(rows) for rows, _ in splits))
    problem.tell(f"Searching {counted(trials, 'trial')} on {folds} folds of the training rows.")
    start = time.perf_counter()
    scores = _scores(problem, single, settings, splits)
    seconds = time.perf_counter() - start
    if failures := np.isnan(scores).sum():
        problem.tell(f"{counted(failures, 'trial')} failed, as happens when training diverges.")
    ranked = [Trial(settings[i], abs(float(scores[i]))) for i in np.argsort(-scores, kind="stable")]
    problem.model.set_params(**ranked[0].settings)
    say("Training the best on all the training rows")
    training.train(problem, outputs, Search(ranked, folds, seconds))


def _architectures(problem: Problem) -> list[tuple[int, ...]]:
    """Only two, as each compiles its own kernels."""
    first = tuple(problem.model.hidden_layer_sizes)
    factor = 2 if len(problem.y) >= _ROWS_FOR_WIDER else 0.5
    return [first, tuple(max(1, int(width * factor)) for width in first)]


def _settings(space: dict[str, Any], trials: int, seed: int) -> list[dict[str, Any]]:
    """The defaults, then random draws."""
    draws = list(ParameterSampler(space, trials - 1, random_state=seed))
    for draw in draws:  # short enough to type
        draw["learning_rate_init"] = float(f"{draw['learning_rate_init']:.2g}")
    return [{}, *draws]


def _splits(problem: Problem, folds: int) -> list[tuple[Array, Array]]:
    y = problem.y
    if 2 * folds > len(y):
        raise ValueError(f"--cv {folds} needs {2 * folds} training rows, but there are {len(y):,}.")
    labelled = problem.classes is not None and y.ndim == 1
    stratified = labelled and np.unique(y, return_counts=True)[1].max() >= folds
    kind = StratifiedKFold if stratified else KFold
    with warnings.catch_warnings(action="ignore"):  # a rare class is simply absent from some folds
        return list(kind(folds, shuffle=True, random_state=problem.model.random_state).split(y, y))


def _scores(
    problem: Problem, model: Any, settings: list[dict[str, Any]], splits: list[tuple[Array, Array]]
) -> Array:
    """Each setting's mean over the folds. Higher is better, and NaN is a failure."""
    grids = [{name: [value] for name, value in setting.items()} for setting in settings]
    scoring = "neg_root_mean_squared_error" if problem.classes is None else None
    tuner = GridSearchCV(model, grids, scoring=scoring, cv=splits, refit=False, verbose=2)
    # What a trial warns of, the last fit will too if it matters.
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        try:
            scores = tuner.fit(problem.X, problem.y).cv_results_["mean_test_score"]
        except ValueError as error:
            if "fits failed" not in str(error):
                raise
            scores = np.array([np.nan])
        if np.isnan(scores).all():  # for the cause alone, with no summary of tracebacks
            with by_their_own_names(), checkpoints.suspended():
                tuner.set_params(error_score="raise", verbose=0).fit(problem.X, problem.y)
            raise ValueError("No trial could be scored.")
    return scores
