"""What the commands read, and what they infer from it."""

import sys
from pathlib import Path

import numpy as np
from scipy.linalg import norm

from densekit._engines import ranks
from densekit._io.arrays import holds_arrays
from densekit._io.datasets import NAMES, DataSplit, checked_targets, read_one_array
from densekit._io.fasta import holds_sequences
from densekit._io.files import check_writable
from densekit._io.tables.formats import is_table
from densekit._typing import Array

_BLOCK_VALUES = 1 << 22


def say(text: str) -> None:
    print(text, file=sys.stderr)


def names_a_table(source: str) -> bool:
    return source not in NAMES and is_table(Path(source))


def labelled(
    X: Array, y: Array | None, labels: Path | None, source: str, rows: slice = slice(None)
) -> tuple[Array, Array]:
    """Those rows' finite features and targets. Those in the file `labels` take the place of `y`."""
    if labels is not None:
        y = checked_targets(read_one_array(labels), len(X), source)
    if y is None:
        raise ValueError(
            f"{source} has no targets. Name their column with --target (-1 is the last), or their "
            "file with --labels."
        )
    require_finite(X, source, rows)
    require_finite(y, f"The targets' array of {source}", rows)
    return X[rows], y[rows]


def scored_part(data: DataSplit, source: str) -> tuple[Array, Array | None, str]:
    """The test part if there is one, or else all rows; and what to call them."""
    if data.X_test is None:
        return data.X_train, data.y_train, source
    return data.X_test, data.y_test, f"The test part of {source}"


def require_finite(array: Array, source: str, span: slice = slice(None)) -> None:
    rows, (start, stop, _) = max(1, _BLOCK_VALUES // array[0].size), span.indices(len(array))
    for first in range(start, stop if array.dtype.kind == "f" else 0, rows):
        block = array[first : min(first + rows, stop)]
        if not (finite := np.isfinite(block)).all():
            row, *column = np.argwhere(~finite)[0]
            kind = "NaN" if np.isnan(block[(row, *column)]) else "an infinite value"
            place = f"row {first + row}" + "".join(f", column {c}" for c in column)
            raise ValueError(f"{source} has {kind} at {place} (from 0). Fill or remove it.")


def check_output(output: Path, *inputs: str | Path | None) -> None:
    check_writable(output)
    files = [Path(source) for source in inputs if source and Path(source).is_file()]
    if output.is_file() and (
        holds_arrays(output) or holds_sequences(output) or any(map(output.samefile, files))
    ):
        raise ValueError(f"The output would overwrite the input file {output}.")


def holds_classes(y: Array) -> bool:
    """Text; a matrix of 0 and 1; or whole numbers that are few, or number well-filled classes."""
    if y.dtype.kind in "bU":
        return True
    values = np.unique(y)
    if y.ndim == 2:
        return set(values.tolist()) <= {0, 1}
    numbered = values[0] in (0, 1) and values[-1] == values[0] + len(values) - 1
    few = len(values) <= min(20, max(2, len(y) / 2)) or (
        numbered and 10 * len(values) <= len(y) and y.dtype.kind != "f"
    )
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
    job = ranks.current()
    tops, least = (
        np.max(job.gathered(X.max(axis=0)), 0).astype(np.float64),
        min(job.gathered(X.min())),
    )
    return X.shape[1] >= 64 and least >= 0 and bool(np.median(tops) >= 0.9 * tops.max())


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
        return {"rmse": score_of(y, predicted, classify=False)}
    if y.ndim == 1 and not (known := known_labels(y, classes)).all():
        say(
            f"Warning: {np.sum(~known):,} rows count as wrong, for labels that training never "
            f"saw, {_example(y[~known], classes)}."
        )
    return {"accuracy": score_of(y, predicted, classify=True)}


def score_of(y: Array, predicted: Array, *, classify: bool) -> float:
    if classify:
        return float((y == predicted).reshape(len(y), -1).all(axis=1).mean())
    errors = (y.astype(np.float64) - predicted).ravel()
    if not np.isfinite(errors).all():
        raise ValueError("The model overflowed on these rows. Are they like its training data?")
    return float(norm(errors / np.sqrt(len(errors))))


def known_labels(y: Array, classes: Array) -> Array:
    """Which rows have one of `classes`. It is an error if none has."""
    known = set(classes.tolist())
    found = np.fromiter((value in known for value in y.tolist()), bool, len(y))
    if not found.any():
        raise ValueError(
            f"None of the targets is a class of the model: they are labels {_example(y, classes)}."
        )
    return found


def _example(unknown: Array, classes: Array) -> str:
    return f"such as {unknown[:1].tolist()[0]!r}; the model's are {classes[:10].tolist()}"


def figure_text(metric: str, value: float) -> str:
    return f"{value:.2%}" if metric == "accuracy" else f"{value:.6g}"


def score_text(score: dict[str, float]) -> str:
    ((metric, value),) = score.items()
    return f"{'RMSE' if metric == 'rmse' else metric} {figure_text(metric, value)}"
