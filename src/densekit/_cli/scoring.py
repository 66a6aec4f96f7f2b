"""The scores that the commands give, and how they are shown."""

import numpy as np
from scipy.linalg import norm

from densekit._cli.data import is_one_hot
from densekit._cli.writing import say
from densekit._typing import Array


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
