"""`densekit predict` and `densekit evaluate`."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from densekit._cli import data as reading
from densekit._cli.writing import text_output, write_csv
from densekit._io.datasets import DataSplit, load_dataset, matching
from densekit._models.mlp.base import BaseMLP
from densekit._models.persistence import load
from densekit._models.rbm.base import BaseRBM
from densekit._typing import Array


def predict(
    path: Path, source: str, output: Path | None, *, proba: bool, device: str | None
) -> None:
    model = _load(path, device)
    if proba and not hasattr(model, "classes_"):
        raise ValueError(f"--proba needs a classifier, but {path} holds a regressor.")
    if output is not None:
        reading.check_output(output, path)
    data = _read(model, source)
    X, _, name = _scored_part(model, data, source)
    reading.require_finite(X, name)
    if data.X_test is not None:
        reading.say(f"Predicting the test part of {source}")
    columns = [model.predict(X)]
    header = _names("prediction", columns[0])
    if proba:
        header += [f"proba_{label}" for label in model.classes_.tolist()]
        columns.append(model.predict_proba(X)[:, : len(model.classes_)])
    with text_output(output) as file:
        write_csv(file, header, columns)
    if output is not None:
        reading.say(f"Wrote {len(X):,} predictions to {output}")


def evaluate(
    path: Path,
    source: str,
    target: str | None,
    labels: Path | None,
    *,
    device: str | None,
    as_json: bool,
) -> None:
    model = _load(path, device)
    data = load_dataset(source, target=target) if target is not None else _read(model, source)
    X, y, name = _scored_part(model, data, source)
    X, y = reading.labelled(X, y, labels, name)
    start = time.perf_counter()
    predicted = model.predict(X)
    seconds = time.perf_counter() - start
    score = reading.measure(y, predicted, getattr(model, "classes_", None))
    if as_json:
        print(
            json.dumps(
                {"engine": model._keeper.last_used, "seconds": seconds, "rows": len(X), **score}
            )
        )
    else:
        print(f"{reading.score_text(score)} on {len(X):,} rows")


def _load(path: Path, device: str | None) -> Any:
    model = load(path, device=device)
    if not isinstance(model, BaseMLP):
        hint = (
            "Use densekit rbm sample or score."
            if isinstance(model, BaseRBM)
            else "Use it from Python."
        )
        raise ValueError(f"{path} holds a {type(model).__name__}, not a predictor of rows. {hint}")
    return by_position(model)


def by_position(model: Any) -> Any:
    """A model fitted on a data frame gets arrays here, whose columns have been matched by name."""
    if (names := model.__dict__.pop("feature_names_in_", None)) is not None:
        model._notes["columns"] = list(names)
    return model


def _read(model: Any, source: str) -> DataSplit:
    """The data, with the training's target set apart if it has that column."""
    target = model._notes.get("target")
    if target is None:
        return load_dataset(source)
    with suppress(ValueError):
        data = load_dataset(source, target=target)
        if data.feature_names or data.X_train.shape[1] == model.n_features_in_:
            _scored_part(model, data, source)
            return data
    data = load_dataset(source)
    if data.y_train is not None:
        reading.say(
            f"{source} has no {target!r}, the training's target, but has targets of its own."
        )
    return data


def _scored_part(model: Any, data: DataSplit, source: str) -> tuple[Array, Array | None, str]:
    X, y, name = reading.scored_part(data, source)
    columns = model._notes.get("columns")
    return matching(X, data.feature_names, model.n_features_in_, columns, name), y, name


def _names(name: str, values: Array) -> list[str]:
    return [name] if values.ndim == 1 else [f"{name}_{i}" for i in range(values.shape[1])]
