"""`--report`: gathers what the page shows."""

import math
import warnings
from pathlib import Path

import numpy as np

from densekit import __version__
from densekit._cli import importance
from densekit._cli.results import Result, Search
from densekit._io.report import page
from densekit._io.report.content import Figure, Listing, Outcomes, Report
from densekit._io.tables.source import counted
from densekit._typing import Array


def write(path: Path, result: Result) -> None:
    problem, outcomes, importances = result.problem, None, None
    facts, listings = list(problem.facts), problem.listings()
    if problem.test and result.predicted is not None:
        outcomes = _outcomes(problem.test[1], result.predicted, problem.classes is not None)
        with warnings.catch_warnings(action="ignore"):  # scoring these rows has given them
            importances = importance.measure(problem, problem.test)
    else:
        facts.append("With no rows to score on, there are no errors or importances to show.")
    if result.search:
        listings.insert(0, _trials(result, result.search))
    name, target = Path(problem.source).name or problem.source, problem.notes["target"]
    if target is not None and target.lstrip("-").isdecimal():
        target = f"column {target}"
    report = Report(
        title=f"Predicting {target} in {name}" if target else f"A model of {name}",
        figures=_figures(result),
        facts=facts,
        curves=problem.curves(),
        outcomes=outcomes,
        importance=importances,
        listings=listings,
        footer=f"{type(problem.model).__name__}, seed {problem.model.random_state}, "
        f"densekit {__version__}",
    )
    page.write(path, report)


def _figures(result: Result) -> list[Figure]:
    problem, metric = result.problem, "RMSE" if result.metric == "rmse" else "accuracy"
    figures = []
    if problem.test and result.score is not None and result.baseline is not None:
        name, rows = problem.test_name.capitalize(), counted(len(problem.test[1]), "row")
        figures += [
            Figure(f"{name} {metric}", result.figure(result.score), f"on {rows}"),
            Figure("Baseline", result.figure(result.baseline), result.baseline_name),
        ]
    if search := result.search:
        remark = f"best of {counted(len(search.trials), 'trial')}, in {search.seconds:.1f} s"
        figures.append(Figure("Cross-validated", result.figure(search.trials[0].score), remark))
    remark = f"{counted(problem.model.n_iter_, 'epoch')} on {problem.model.engine_}"
    return [*figures, Figure("Training", f"{result.seconds:.2f} s", remark)]


def _outcomes(actual: Array, predicted: Array, classify: bool) -> Outcomes:
    """Several numbers for a row are pooled, and several labels are shown as one set."""
    if not classify:
        return Outcomes(actual.astype(np.float64).ravel(), predicted.ravel(), are_classes=False)
    if actual.dtype == object:  # it has words among labels that are numbers
        actual, predicted = actual.astype(str), predicted.astype(str)
    if actual.ndim == 2:
        actual, predicted = (
            np.array([", ".join(map(str, np.flatnonzero(row))) or "none" for row in labels])
            for labels in (actual, predicted)
        )
    return Outcomes(actual, predicted, are_classes=True)


def _trials(result: Result, search: Search) -> Listing:
    rows = [
        (trial.flags(), "failed" if math.isnan(trial.score) else result.figure(trial.score))
        for trial in search.trials
    ]
    title = f"Trials, each as one model on {search.folds} folds"
    return Listing(title, ["Settings", "RMSE" if result.metric == "rmse" else "Accuracy"], rows)
