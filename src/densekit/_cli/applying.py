"""`densekit predict` and `densekit evaluate`."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from densekit._cli.data import labelled, require_finite, scored_part
from densekit._cli.flags import Dialect, refuse_dialect
from densekit._cli.scoring import measure, score_text
from densekit._cli.tables import applying as tables
from densekit._cli.writing import check_csv_output, say, text_output, write_csv
from densekit._io.datasets import DataSplit, load_dataset, matching
from densekit._io.tables.source import counted
from densekit._models.mlp.base import BaseMLP
from densekit._models.persistence import load
from densekit._models.rbm.base import BaseRBM
from densekit._models.tabular.base import BaseTabular
from densekit._typing import Array


def predict(
    path: Path,
    source: str,
    dialect: Dialect,
    output: Path | None,
    *,
    proba: bool,
    device: str | None,
) -> None:
    model, rows = _load(path, device, dialect), 0
    if proba and not hasattr(model, "classes_"):
        raise ValueError(f"--proba needs a classifier, but {path} holds a regressor.")
    if output is not None:
        check_csv_output(output, path, source)
    tabular = isinstance(model, BaseTabular)
    pieces = tables.features(model, path, source, dialect) if tabular else _features(model, source)
    with tables.one_warning(), text_output(output) as file:
        for X in pieces:
            header, columns = _predictions(model, X, proba=proba)
            write_csv(file, None if rows else header, columns)
            rows += X.shape[0]
    if output is not None:
        say(f"Wrote {counted(rows, 'prediction')} to {output}")


def evaluate(
    path: Path,
    source: str,
    dialect: Dialect,
    target: str | None,
    labels: Path | None,
    *,
    device: str | None,
    as_json: bool,
) -> None:
    model = _load(path, device, dialect)
    if isinstance(model, BaseTabular):
        y, predicted, seconds = tables.outcomes(model, path, source, dialect, target, labels)
    else:
        y, predicted, seconds = _outcomes(model, source, target, labels)
    score = measure(y, predicted, getattr(model, "classes_", None))
    result = {"engine": model._keeper.last_used, "seconds": seconds, "rows": len(y), **score}
    text = f"{score_text(score)} on {counted(len(y), 'row')}"
    print(json.dumps(result) if as_json else text)


def _features(model: Any, source: str) -> Iterator[Array]:
    data = _read(model, source)
    X, _, name = _scored_part(model, data, source)
    require_finite(X, name)
    if data.X_test is not None:
        say(f"Predicting the test part of {source}")
    yield X


def _predictions(model: Any, X: Any, *, proba: bool) -> tuple[list[str], list[Array]]:
    """The header and the columns."""
    if not proba:
        predicted = model.predict(X)
        return _names("prediction", predicted), [predicted]
    classes, chances = model.classes_, model.predict_proba(X)
    # A tabular model would encode the rows, and count the unfamiliar ones, a second time.
    predicted = classes[chances.argmax(1)] if isinstance(model, BaseTabular) else model.predict(X)
    header = _names("prediction", predicted) + [f"proba_{label}" for label in classes.tolist()]
    return header, [predicted, chances[:, : len(classes)]]


def _outcomes(
    model: Any, source: str, target: str | None, labels: Path | None
) -> tuple[Array, Array, float]:
    data = load_dataset(source, target=target) if target is not None else _read(model, source)
    X, y, name = _scored_part(model, data, source)
    X, y = labelled(X, y, labels, name)
    start = time.perf_counter()
    return y, model.predict(X), time.perf_counter() - start


def _load(path: Path, device: str | None, dialect: Dialect) -> Any:
    model = load(path, device=device)
    if isinstance(model, BaseTabular):
        return model
    if not isinstance(model, BaseMLP):
        hint = (
            "Use densekit rbm sample or score."
            if isinstance(model, BaseRBM)
            else "Use it from Python."
        )
        raise ValueError(f"{path} holds a {type(model).__name__}, not a predictor of rows. {hint}")
    refuse_dialect(dialect, f"{path} holds a model of arrays")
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
        say(f"{source} has no {target!r}, the training's target, but has targets of its own.")
    return data


def _scored_part(model: Any, data: DataSplit, source: str) -> tuple[Array, Array | None, str]:
    X, y, name = scored_part(data, source)
    columns = model._notes.get("columns")
    return matching(X, data.feature_names, model.n_features_in_, columns, name), y, name


def _names(name: str, values: Array) -> list[str]:
    return [name] if values.ndim == 1 else [f"{name}_{i}" for i in range(values.shape[1])]
