"""A table as a problem for a tabular model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from densekit._cli.flags import Dialect
from densekit._cli.launching import own_rows
from densekit._cli.problem import Part, Problem, Sources, rows_of
from densekit._cli.scoring import known_labels
from densekit._cli.tables import targets
from densekit._cli.tables.layout import Layout
from densekit._io.report.content import Curves, Listing
from densekit._io.tables.reading import Options, Table, find_column, read
from densekit._io.tables.source import counted, listed
from densekit._models.tabular import columns
from densekit._models.tabular.estimators import TabularClassifier, TabularRegressor
from densekit._training.loop import Observer
from densekit._typing import Array

_PLURALS = {"number": "numbers", "category": "categories", "date": "dates"}


class TableProblem(Problem):
    def fit(self, observer: Observer) -> None:
        self.model._train(self.X, self.y, self.weights, observer)

    def curves(self) -> list[Curves]:
        model, title = self.model, "Score on each member's validation rows"
        return [
            Curves("Training loss", "loss", model.loss_curves_, model.best_epochs_),
            Curves(title, self.score_name, model.validation_scores_, model.best_epochs_),
        ]

    def features(self) -> dict[int, str]:
        if sparse.issparse(self.X):
            return {index: f"index {index}" for index in np.unique(self.X.indices).tolist()}
        kinds = self.model.column_kinds_
        return {i: _title(name) for i, name in enumerate(kinds) if kinds[name] in columns.USED}

    def findings(self) -> list[str]:
        kinds, lines = self.model.column_kinds_, []
        for kind, plural in _PLURALS.items():
            if names := [name for name in kinds if kinds[name] == kind]:
                lines.append(f"Used as {plural}: {listed(names)}.")
        return [*lines, *self.model.notes_]

    def listings(self) -> list[Listing]:
        if sparse.issparse(self.X):
            return []
        missing = {name: column.isna().sum() for name, column in self.X.items()}
        rows = [
            (name, kind if kind in columns.USED else f"left out ({kind})", f"{missing[name]:,}")
            for name, kind in self.model.column_kinds_.items()
        ]
        return [Listing("Columns", ["Name", "Kind", "Missing"], rows, names=2)]


def pose(sources: Sources, task: str, arguments: dict[str, Any]) -> Problem:
    if "scaling" in arguments:
        raise ValueError(f"--scaling is for arrays, but {sources.data} is a table.")
    types = {name: columns.USED.get(kind, "text") for name, kind in sources.kinds.items()}
    if sources.target is not None and task == "classification":
        types[sources.target] = "text"
    table = read(Path(sources.data), Options(**sources.dialect), types, spools=True)
    column, told = _target(table, sources), _told(table, sources)
    if column.name in told:
        raise ValueError(
            f"--ignore and --kind are for features, but {column.name!r} is the target."
        )
    X = table.frame.drop(columns=column.name if sources.labels is None else table.target or [])
    X = X if table.matrix is None else table.matrix
    if not X.shape[1]:
        raise ValueError(f"{sources.data} has no column besides the target.")
    size = f"{counted(X.shape[0], 'row')} of {counted(X.shape[1], 'feature')}"
    known, y = targets.present(column)
    y, classes, decision = targets.settled(y, str(column.name), task)
    facts = [f"Read {sources.data} ({table.description}): {size}.", *table.notes]
    facts += [*targets.dropped(len(known) - len(y), sources.data), decision]
    if table.is_spooled:
        y = y[np.maximum(known.cumsum() - 1, 0)]  # a row with no target borrows one, but no weight
    elif not known.all():
        X = rows_of(X, known)
    layout = _layout(table, X, column, told, sources)
    if classes is None:
        layout = replace(layout, target_kind="number")
    kind = TabularRegressor if classes is None else TabularClassifier
    model = kind(**arguments, column_kinds=told or None)
    problem = TableProblem(sources.data, model, X, y, None, "", classes, layout.notes())
    problem.weights = known.astype(float) if table.is_spooled else None
    problem.tell(*facts)
    if sources.test is not None:
        problem.test = _test(problem, layout, sources.test, sources.dialect)
        problem.test_name = "test"
    else:
        held = _held_out(y, classes, problem.held_share(sources.holdout), arguments["random_state"])
        problem.hold_out(held & known if table.is_spooled else held)
    own = own_rows(len(problem.y))
    problem.X, problem.y = rows_of(problem.X, own), problem.y[own]
    problem.weights = None if problem.weights is None else problem.weights[own]
    problem.tell(problem.summary())
    return problem


def _target(table: Table, sources: Sources) -> pd.Series:
    names = list(table.frame)
    if sources.labels is not None:
        return targets.from_file(sources.labels, len(table.frame), sources.data)
    if (target := table.target if sources.target is None else sources.target) is None:
        choices = f"one of {listed(names, 20)}, or " * table.has_header
        raise ValueError(
            f"Name the column of {sources.data} to predict with --target: {choices}an index from 0 "
            f"to {len(names) - 1}, where -1 is the last."
        )
    return table.frame[find_column(names, target, sources.data)]


def _told(table: Table, sources: Sources) -> dict[str, str]:
    if sources.kinds and table.matrix is not None:
        raise ValueError(f"--ignore and --kind are for columns, but {sources.data} is kept sparse.")
    names = list(table.frame)
    return {find_column(names, name, sources.data): kind for name, kind in sources.kinds.items()}


def _layout(
    table: Table, X: Any, target: pd.Series, told: dict[str, str], sources: Sources
) -> Layout:
    """Before the fit, a column counts as used unless it will plainly be left out."""
    names, kinds = [] if sparse.issparse(X) else list(X), {}
    if sources.test is not None:
        for place, name in enumerate(names):
            most = len(X) * (place == 0 and len(names) > 1)
            kind = told.get(name) or columns.kind_of(name, X[name], most)
            if kind in columns.USED:
                kinds[name] = "text" if columns.is_spelt(X[name]) else columns.USED[kind]
    dialect = {k: v for k, v in sources.dialect.items() if k in ("header", "decimal", "day_first")}
    # In a few rows of nothing but words, the first would be taken for names.
    if not table.has_header and all(dtype.kind == "O" for dtype in X.dtypes):
        dialect["header"] = False
    layout = Layout(names, kinds, table.has_header, dialect=dialect, habits=table.habits)
    if sparse.issparse(X):
        layout = replace(layout, sparse_width=X.shape[1])
    if sources.labels is not None:
        return layout
    place, text = list(table.frame).index(target.name), "text" if target.dtype.kind == "O" else None
    return replace(layout, target=str(target.name), target_place=place, target_kind=text)


def _test(problem: Problem, layout: Layout, source: str, dialect: Dialect) -> Part:
    features, labels = zip(*layout.pieces(source, dialect, labelled=True), strict=True)
    known, y, notes = targets.for_scoring(pd.concat(labels), problem.classes, source)
    problem.tell(*notes)
    if problem.classes is not None:
        known_labels(y, problem.classes)  # its error comes before any work
    if sparse.issparse(problem.X):
        return rows_of(sparse.vstack(features, "csr"), known), y
    return rows_of(pd.concat(features, ignore_index=True).reindex(columns=layout.names), known), y


def _held_out(y: Array, classes: Array | None, share: float, seed: int) -> Array:
    """Each class gives its share of the rows, but keeps at least one for training."""
    order, count = np.random.default_rng(seed).permutation(len(y)), int(share * len(y))
    if classes is not None:
        order = order[np.argsort(y[order], kind="stable")]
        order = order[1:][y[order[1:]] == y[order[:-1]]]
    held, count = np.zeros(len(y), bool), min(count, len(order))
    held[order[((np.arange(count) + 0.5) * len(order) / max(count, 1)).astype(int)]] = True
    return held


def _title(name: str) -> str:
    return f"column {name}" if name.isdecimal() else name
