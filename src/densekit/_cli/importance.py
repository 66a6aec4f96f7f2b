"""Permutation importance, at a bounded cost.

scikit-learn's takes no sparse matrix, and shuffles every column alone, however many there are.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import diags_array, issparse

from densekit._cli.problem import Part, Problem, rows_of
from densekit._cli.scoring import score_of
from densekit._io.report.content import Importance
from densekit._io.tables.source import counted
from densekit._typing import Array

#: With more columns than this, groups of them are shuffled first, to find those worth the time.
_MOST_COLUMNS = 64
#: Rows are sampled so that about this many are predicted in all, of about this many values.
_ROWS_IN_ALL, _VALUES_IN_ALL = 200_000, 50_000_000
_FEWEST_ROWS, _MOST_ROWS = 200, 5000
_REPEATS = 3
_LEAST_CHANCE = 1e-7


def measure(problem: Problem, test: Part) -> Importance:
    random, names = np.random.default_rng(problem.model.random_state), problem.features()
    rounds = max(0.0, np.ceil(np.log2(len(names) / _MOST_COLUMNS) / 2))
    predictions = min(len(names), _MOST_COLUMNS) * (_REPEATS + rounds)
    affordable = min(_ROWS_IN_ALL, _VALUES_IN_ALL / len(names)) / predictions
    chosen = random.permutation(len(test[1]))[: int(np.clip(affordable, _FEWEST_ROWS, _MOST_ROWS))]
    X, y = rows_of(test[0], chosen), test[1][chosen]
    intact = _error(problem, X, y)

    def harm(columns: Array) -> float:
        return _error(problem, _shuffled(X, columns, random.permutation(len(y))), y) - intact

    places = np.array(list(names))
    if issparse(X) and np.isin(X.indices, places).any():
        places = np.intersect1d(places, X.indices)
    places = _narrowed(places, harm)
    harms = np.array([[harm(place) for _ in range(_REPEATS)] for place in places[:, None]])
    method = (
        f"The rise in {'RMSE' if problem.classes is None else 'log loss'} when one column is "
        "shuffled among "
        f"{counted(len(y), f'{problem.test_name} row')}: the mean and deviation of {_REPEATS} "
        "shuffles. Columns that carry the same information can hide each other."
    )
    if len(places) < len(names):
        method += f" Shuffling in groups first narrowed {len(names):,} columns to {len(places)}."
    return Importance([names[p] for p in places], harms.mean(axis=1), harms.std(axis=1), method)


def _error(problem: Problem, X: Any, y: Array) -> float:
    """Accuracy moves in steps, which on a few rows would drown all but the first columns."""
    if problem.classes is None:
        return score_of(y, problem.model.predict(X), classify=False)
    chances = problem.model.predict_proba(X).astype(np.float64)
    if y.ndim == 1:
        chances = (chances[:, : len(problem.classes)] * (y[:, None] == problem.classes)).sum(axis=1)
    else:
        chances = np.where(y, chances, 1 - chances)
    return float(-np.log(np.maximum(chances, _LEAST_CHANCE)).mean())


def _narrowed(places: Array, harm: Callable[[Array], float]) -> Array:
    """Keeps the groups that do the most harm, a quarter of them at a time, until few are left."""
    while len(places) > _MOST_COLUMNS:
        groups = sorted(np.array_split(places, _MOST_COLUMNS), key=harm, reverse=True)
        places = np.sort(np.concatenate(groups)[: max(_MOST_COLUMNS, len(places) // 4)])
    return places


def _shuffled(X: Any, columns: Array, order: Array) -> Any:
    if issparse(X):
        moved = np.isin(np.arange(X.shape[1]), columns).astype(X.dtype)
        return X @ diags_array(1 - moved) + X[order] @ diags_array(moved)
    changed = X.copy()
    if isinstance(X, np.ndarray):
        changed[:, columns] = X[np.ix_(order, columns)]
    else:
        for column in columns.tolist():
            changed.isetitem(column, X.iloc[:, column].array[order])
    return changed
