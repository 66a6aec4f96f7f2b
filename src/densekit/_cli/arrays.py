"""Arrays as a problem for a plain MLP."""

from pathlib import Path
from typing import Any

import numpy as np

from densekit._cli.data import is_one_hot, labelled, looks_like_pixels, scored_part
from densekit._cli.flags import refuse_dialect
from densekit._cli.launching import own_rows, own_source
from densekit._cli.problem import Part, Problem, Sources, classifies
from densekit._cli.scoring import known_labels
from densekit._engines import ranks
from densekit._io.datasets import load_dataset, matching
from densekit._io.report.content import Curves
from densekit._io.spool import is_mapped
from densekit._models.mlp.classifier import MLPClassifier
from densekit._models.mlp.regressor import MLPRegressor
from densekit._training.chorus import Chorus
from densekit._training.loop import Observer
from densekit._typing import Array

_DEFAULTS = {
    "hidden_layer_sizes": (256, 256),
    "batch_size": 128,
    "learning_rate_init": 3e-3,
    "learning_rate": "cosine",
}
#: Unless told otherwise, a small set gets more epochs, toward this many steps.
_STEPS = 2000


class ArrayProblem(Problem):
    def fit(self, observer: Observer) -> None:
        watched = _watched(self.test, self.y, self.classes)
        chorus = Chorus(observer, self.model.n_models)
        self.model._train((self.X, self.y, self.weights), (*watched, None), observer=chorus)

    def curves(self) -> list[Curves]:
        members = self.model._members
        scores = [getattr(member, "validation_scores_", None) or [] for member in members]
        return [
            Curves("Training loss", "loss", [member.loss_curve_ for member in members]),
            Curves(f"Score on the {self.test_name} rows", self.score_name, scores),
        ]

    def features(self) -> dict[int, str]:
        names = self.notes["columns"] or (f"column {i}" for i in range(self.X.shape[1]))
        return dict(enumerate(names))


def pose(sources: Sources, task: str, arguments: dict[str, Any]) -> Problem:
    if sources.kinds:
        raise ValueError(f"--ignore and --kind are for tables, but {sources.data} holds arrays.")
    refuse_dialect(sources.dialect, f"{sources.data} holds arrays")
    (X, y), test, columns = _read(sources)
    job = ranks.current()
    classify = classifies(job.joined(y), task)
    if classify and is_one_hot(job.joined(y)):
        y = y.argmax(axis=1)
        if test and is_one_hot(test[1]):
            test = test[0], test[1].argmax(axis=1)
    notes = {"target": sources.target, "columns": columns}
    problem = ArrayProblem(sources.data, None, X, y, test, "test" * bool(test), None, notes)
    problem.weights = np.ones(len(y)) if job.any(is_mapped(X)) else None
    if test is None:
        count = int(problem.held_share(sources.holdout) * len(X))
        problem.hold_out(
            np.random.default_rng(arguments["random_state"]).permutation(len(X)) < count, job
        )
    problem.classes = np.unique(job.joined(problem.y)) if classify else None
    _watched(problem.test, problem.y, problem.classes)  # its errors come before any work
    problem.model = _model(problem.X, _DEFAULTS | arguments, classify=classify)
    problem.tell(f"{problem.summary()}; scaling: {problem.model.scaling or 'none'}")
    return problem


def _read(sources: Sources) -> tuple[Part, Part | None, tuple[str, ...] | None]:
    """The training rows, the test rows, and the columns' names."""
    own, labels = own_source(sources.data), sources.labels and Path(own_source(str(sources.labels)))
    data = load_dataset(own, target=sources.target)
    rows = own_rows(len(data.X_train), sources.data)
    X, y = labelled(data.X_train, data.y_train, labels, own, rows)
    names = data.feature_names
    if sources.test is not None or data.y_test is not None:
        other = data
        if sources.test is not None:
            other = load_dataset(sources.test, target=sources.target)
        X_test, y_test, source = scored_part(other, sources.test or sources.data)
        X_test = matching(X_test, other.feature_names, X.shape[1], names, source)
        return (X, y), labelled(X_test, y_test, None, source), names
    return (X, y), None, names


def _model(X: Array, arguments: dict[str, Any], *, classify: bool) -> MLPClassifier | MLPRegressor:
    rows = ranks.current().summed(len(X))
    batch = min(arguments["batch_size"], rows)
    scaling = arguments.get("scaling") or ("max" if looks_like_pixels(X) else "standard")
    settled: dict[str, Any] = {
        "batch_size": batch,
        "max_iter": arguments.get("max_iter") or int(np.clip(_STEPS * batch // rows, 20, 200)),
        "scaling": None if scaling == "none" else scaling,
    }
    return (MLPClassifier if classify else MLPRegressor)(**arguments | settled)


def _watched(
    test: Part | None, y: Array, classes: Array | None
) -> tuple[Array | None, Array | None]:
    """The test rows whose score the progress bar can show. They never steer training."""
    if test is None:
        return None, None
    X_test, y_test = test
    if y_test.shape[1:] != y.shape[1:] or (y_test.dtype.kind == "U") != (y.dtype.kind == "U"):
        raise ValueError(
            f"The test targets ({y_test.dtype}, shape {y_test.shape}) are not of the kind of the "
            f"training targets ({y.dtype}, shape {y.shape})."
        )
    if classes is not None and y.ndim == 1 and not (known := known_labels(y_test, classes)).all():
        X_test, y_test = X_test[known], y_test[known]
    return (X_test, y_test) if len(y_test) > 1 else (None, None)
