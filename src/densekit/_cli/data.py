"""What the commands read, and what they infer from it."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from densekit._io.datasets import DataSplit, checked_targets, load_dataset, read_one_array
from densekit._io.files import check_writable
from densekit._typing import Array

_BLOCK_VALUES = 1 << 22


def say(text: str) -> None:
    print(text, file=sys.stderr)


def read_labelled(
    source: str, target: str | None, labels: Path | None, data: DataSplit | None = None
) -> DataSplit:
    """A data set with finite features and targets in each part. `data` is it, if already read."""
    if target is not None and labels is not None:
        raise ValueError("Give --target or --labels, not both.")
    data = data or load_dataset(source, target=target)
    y_train = data.y_train
    if labels is not None:
        y_train = checked_targets(read_one_array(labels), len(data.X_train), source)
    if y_train is None or (data.X_test is not None and data.y_test is None):
        raise ValueError(
            f"{source} has no targets{'' if y_train is None else ' for its test part'}. Name their "
            "column with --target (-1 is the last), or their file with --labels."
        )
    data = DataSplit(data.X_train, y_train, data.X_test, data.y_test)
    for name, array in vars(data).items():
        if array is not None:
            require_finite(array, f"{source} ({name})")
    return data


def scored_part(data: DataSplit) -> tuple[Array, Any]:
    """The test part if there is one, or else all rows."""
    return (data.X_train, data.y_train) if data.X_test is None else (data.X_test, data.y_test)


def require_finite(array: Array, source: str) -> None:
    rows = max(1, _BLOCK_VALUES // array[0].size)
    for first in range(0, len(array) if array.dtype.kind == "f" else 0, rows):
        block = array[first : first + rows]
        if not (finite := np.isfinite(block)).all():
            row, *column = np.argwhere(~finite)[0]
            kind = "NaN" if np.isnan(block[(row, *column)]) else "an infinite value"
            place = f"row {first + row}" + "".join(f", column {c}" for c in column)
            raise ValueError(f"{source} has {kind} at {place} (from 0). Fill or remove it.")


def check_output(output: Path, *inputs: str | Path | None) -> None:
    check_writable(output)
    for source in filter(None, inputs):
        if output.is_file() and Path(source).exists() and output.samefile(source):
            raise ValueError(f"The output would overwrite the input {source}.")


def holds_classes(y: Array) -> bool:
    """Text; a matrix of 0 and 1; or whole numbers that are few, or number well-filled classes."""
    if y.dtype.kind in "bU":
        return True
    values = np.unique(y)
    if y.ndim == 2:
        return set(values.tolist()) <= {0, 1}
    numbered = values[0] in (0, 1) and values[-1] == values[0] + len(values) - 1
    few = len(values) <= 20 or (numbered and 10 * len(values) <= len(y) and y.dtype.kind != "f")
    return bool(few and (values == np.round(values)).all())


def is_one_hot(y: Array) -> bool:
    return (
        y.ndim == 2
        and holds_classes(y)
        and y.dtype.kind != "U"
        and bool((y.sum(axis=1) == 1).all())
    )


def looks_like_pixels(X: Array) -> bool:
    """Many columns, none negative, most of which reach about the same largest value."""
    tops = X.max(axis=0).astype(np.float64)
    return X.shape[1] >= 64 and X.min() >= 0 and bool(np.median(tops) >= 0.9 * tops.max())


def measure(y: Array, predicted: Array, classes: Array | None) -> dict[str, float]:
    """The accuracy of a classifier with those classes, or else the RMSE."""
    if classes is not None and predicted.ndim == 1 and is_one_hot(y):
        y = y.argmax(axis=1)
    if y.shape != predicted.shape:
        raise ValueError(
            f"The targets have the shape {y.shape}, but the model predicts {predicted.shape}."
        )
    if classes is None:
        if y.dtype.kind == "U":
            raise ValueError("The targets are text, but the model predicts numbers.")
        return {"rmse": float(np.sqrt(np.mean(np.square(y.astype(np.float64) - predicted))))}
    if y.ndim == 1 and not (known := known_labels(y, classes)).all():
        unknown = f"such as {y[~known][0].item()!r}; the model's are {classes[:10].tolist()}"
        if not known.any():
            raise ValueError(
                f"None of the targets is a class of the model: they are labels {unknown}."
            )
        say(
            f"Warning: {np.sum(~known):,} rows count as wrong, for labels that training never "
            f"saw, {unknown}."
        )
    return {"accuracy": float((y == predicted).reshape(len(y), -1).all(axis=1).mean())}


def known_labels(y: Array, classes: Array) -> Array:
    values, inverse = np.unique(y, return_inverse=True)
    known = set(classes.tolist())
    return np.array([value in known for value in values.tolist()])[inverse]


def score_text(score: dict[str, float]) -> str:
    return (
        f"accuracy {score['accuracy']:.2%}" if "accuracy" in score else f"RMSE {score['rmse']:.6g}"
    )
