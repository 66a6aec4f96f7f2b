"""`densekit train`."""

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from densekit._cli import data as reading
from densekit._cli.data import say
from densekit._cli.flags import by_their_own_names
from densekit._cli.progress import ProgressBar, showing
from densekit._engines import select
from densekit._io.datasets import load_dataset, matching
from densekit._models.mlp.classifier import MLPClassifier
from densekit._models.mlp.regressor import MLPRegressor
from densekit._models.persistence import save_with_notes
from densekit._typing import Array

#: Unless told otherwise, a small set gets more epochs, toward this many steps.
_STEPS = 2000

Part = tuple[Array, Array]


@dataclass(frozen=True)
class Sources:
    data: str
    target: str | None
    labels: Path | None
    test: str | None
    holdout: float

    def read(self, seed: int) -> tuple[Part, Part | None, str, tuple[str, ...] | None]:
        """The training rows, the rows to score on, what to call those, and the columns' names."""
        data = load_dataset(self.data, target=self.target)
        X, y = reading.labelled(data.X_train, data.y_train, self.labels, self.data)
        names = data.feature_names
        if self.test is not None or data.y_test is not None:
            other = data if self.test is None else load_dataset(self.test, target=self.target)
            X_test, y_test, source = reading.scored_part(other, self.test or self.data)
            X_test = matching(X_test, other.feature_names, X.shape[1], names, source)
            return (X, y), reading.labelled(X_test, y_test, None, source), "test", names
        held = np.random.default_rng(seed).permutation(len(X)) < int(self.holdout * len(X))
        if not held.any():
            return (X, y), None, "", names
        return (X[~held], y[~held]), (X[held], y[held]), "held-out", names


def parse_widths(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")] if text.strip() else []
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,8}", part) for part in parts):
        raise ValueError(
            f"--hidden takes positive widths with commas between, like 512,512, not {text!r}."
        )
    return tuple(map(int, parts))


def train(
    sources: Sources, task: str, arguments: dict[str, Any], output: Path | None, *, as_json: bool
) -> None:
    _check_flags(arguments)
    if output is not None:
        reading.check_output(output)
    (X, y), test, test_name, columns = sources.read(arguments["random_state"])
    classify = _classifies(y, task)
    if classify and reading.is_one_hot(y):
        y = y.argmax(axis=1)
        if test and reading.is_one_hot(test[1]):
            test = test[0], test[1].argmax(axis=1)
    classes = np.unique(y) if classify else None
    watched = _watched(test, y, classes)
    model = _model(X, arguments, classify=classify)
    what = (
        "regression"
        if classes is None
        else f"{len(classes) if y.ndim == 1 else y.shape[1]:,} classes"
    )
    scored = f"{len(test[0]):,} {test_name} rows" if test else "no rows left to score on"
    say(
        f"{len(X):,} training rows of {X.shape[1]:,} features; {what}; {scored}; "
        f"scaling: {model.scaling or 'none'}"
    )

    start = time.perf_counter()
    with showing(ProgressBar("accuracy" if classify else "R2")) as bar:
        model._train((X, y, None), (*watched, None), observer=bar)
    seconds = time.perf_counter() - start
    score = reading.measure(test[1], model.predict(test[0]), classes) if test else {}
    if output is not None:
        save_with_notes(model, output, {"target": sources.target, "columns": columns})
    say(f"Saved {output}" if output else "The model was not saved: add -o FILE to keep it.")
    if as_json:
        result = {
            "engine": model.engine_,
            "seconds": seconds,
            "rows": len(X),
            "epochs": model.n_iter_,
        }
        print(json.dumps(result | {"accuracy" if classify else "rmse": None} | score))
    else:
        outcome = f"; {test_name} {reading.score_text(score)}" if score else ""
        print(f"Trained for {model.n_iter_} epochs in {seconds:.2f} s on {model.engine_}{outcome}")


def _classifies(y: Array, task: str) -> bool:
    if task == "regression" and y.dtype.kind == "U":
        raise ValueError("--task regression needs numbers, but the targets are text.")
    if task == "classification" and y.dtype.kind == "f" and (y != np.round(y)).any():
        raise ValueError("--task classification needs labels, but the targets have fractions.")
    return reading.holds_classes(y) if task == "auto" else task == "classification"


def _check_flags(arguments: dict[str, Any]) -> None:
    """Reports a bad flag by its own name, before any data is read."""
    with by_their_own_names():
        MLPClassifier(**arguments).set_params(max_iter=1, scaling=None)._validate_params()
    select.resolve(arguments["device"], arguments["precision"], np.dtype(np.float32), 0)


def _model(X: Array, arguments: dict[str, Any], *, classify: bool) -> MLPClassifier | MLPRegressor:
    batch, scaling = min(arguments["batch_size"], len(X)), arguments["scaling"]
    if scaling == "auto":
        scaling = "max" if reading.looks_like_pixels(X) else "standard"
    settled: dict[str, Any] = {
        "batch_size": batch,
        "max_iter": arguments["max_iter"] or int(np.clip(_STEPS * batch // len(X), 20, 200)),
        "scaling": None if scaling == "none" else scaling,
        "learning_rate": "cosine",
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
    if (
        classes is not None
        and y.ndim == 1
        and not (known := reading.known_labels(y_test, classes)).all()
    ):
        X_test, y_test = X_test[known], y_test[known]
    return (X_test, y_test) if len(y_test) > 1 else (None, None)
