"""`densekit predict` and `densekit evaluate`."""

import csv
import json
import re
import sys
import time
from pathlib import Path
from typing import IO, Any

from densekit._cli import data as reading
from densekit._io.datasets import DataSplit, load_dataset
from densekit._io.files import replacing
from densekit._models.persistence import load
from densekit._typing import Array

_ROWS_AT_ONCE = 8192


def predict(
    path: Path, source: str, output: Path | None, *, proba: bool, device: str | None
) -> None:
    model = load(path, device=device)
    if proba and not hasattr(model, "classes_"):
        raise ValueError(f"--proba needs a classifier, but {path} holds a regressor.")
    if output is not None:
        reading.check_output(output, path, source)
    X = _features(model, source)
    columns = [model.predict(X)]
    header = _names("prediction", columns[0])
    if proba:
        header += [f"proba_{label}" for label in model.classes_.tolist()]
        columns.append(model.predict_proba(X)[:, : len(model.classes_)])
    if output is None:
        _write_csv(sys.stdout, header, columns)
        return
    with replacing(output) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        _write_csv(file, header, columns)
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
    model = load(path, device=device)
    data = _as_in_training(model, source) if target is None and labels is None else None
    X, y = reading.scored_part(reading.read_labelled(source, target, labels, data))
    _check_width(model, X, source)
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


def _as_in_training(model: Any, source: str) -> DataSplit | None:
    """The data with the training's target set apart, or None if it does not have that column."""
    if model._notes.get("target") is None:
        return None
    try:
        data = load_dataset(source, target=model._notes["target"])
    except ValueError:
        return None
    return data if data.X_train.shape[1] == model.n_features_in_ else None


def _features(model: Any, source: str) -> Array:
    data = _as_in_training(model, source) or load_dataset(source)
    X, _ = reading.scored_part(data)
    if data.X_test is not None:
        reading.say(f"Predicting the test part of {source}")
    reading.require_finite(X, source)
    _check_width(model, X, source)
    return X


def _check_width(model: Any, X: Array, source: str) -> None:
    if X.shape[1] != model.n_features_in_:
        raise ValueError(
            f"{source} has {X.shape[1]} features, but the model takes {model.n_features_in_}."
        )


def _names(name: str, values: Array) -> list[str]:
    return [name] if values.ndim == 1 else [f"{name}_{i}" for i in range(values.shape[1])]


def _as_text(value: object) -> str:
    """A spreadsheet would run text that starts like a formula, unless a quote comes first."""
    text = str(value)
    formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not re.fullmatch(r"[+-]?[0-9.]+", text)
    return f"'{text}" if formula else text


def _write_csv(file: IO[str], header: list[str], columns: list[Array]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    for first in range(0, len(columns[0]), _ROWS_AT_ONCE):
        cells: list[Any] = []
        for values in columns:
            for column in values.reshape(len(values), -1)[first : first + _ROWS_AT_ONCE].T:
                cells.append(
                    column.astype(str) if column.dtype.kind in "biuf" else map(_as_text, column)
                )
        writer.writerows(zip(*cells, strict=True))
