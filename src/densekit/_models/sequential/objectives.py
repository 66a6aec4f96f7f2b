"""What a loss comes to on a given output, and the metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from densekit._math.activations import ACTIVATIONS
from densekit._math.formulas import Builder, Formula
from densekit._math.losses import LOSSES, loss_of
from densekit._math.parsing import parse
from densekit._models.sequential import activations, parts
from densekit._typing import Array

_CLIPPED = "clip(y_pred, 1e-7, 1 - 1e-7)"
_TEXTS = {
    parts.MeanSquaredError: "(y_pred - y_true) ** 2",
    parts.MeanAbsoluteError: "abs(y_pred - y_true)",
    parts.Huber: "(y_pred - y_true) ** 2 / 2 if abs(y_pred - y_true) <= {delta} else "
    "{delta} * (abs(y_pred - y_true) - {delta} / 2)",
    parts.BinaryCrossentropy: f"-y_true * log({_CLIPPED}) - (1 - y_true) * log(1 - {_CLIPPED})",
}


def checked_loss(given: Any) -> parts.Loss | str:
    """A loss, or the text of a formula."""
    if callable(given) and not isinstance(given, type):
        raise TypeError(
            f'A loss is a name or a formula, such as "abs(y_true - y_pred)", not {given!r}.'
        )
    if not isinstance(given, str) or given.isidentifier():
        return parts.find(given, parts.LOSSES, "a loss")
    _formula(given, "linear")
    if "y_pred" not in given:
        raise ValueError(f"The loss {given!r} does not depend on y_pred.")
    return given


@lru_cache(maxsize=64)
def _formula(text: str, ending: str) -> Formula:
    """In the raw scores. Through a softmax, the engine hands it their log-probabilities."""
    f, softmax = Builder(), ending == "softmax"
    try:
        prediction = f("exp", f.first) if softmax else activations.node(ending, f)
        variables = {"y_true": f.second, "y_pred": prediction}
        return f.finish(parse(text, f, variables), normalises=softmax)
    except ValueError as error:
        raise ValueError(f"The loss {text[:200]!r} cannot be used: {error}.") from None


def product_formula(sign: float, *, normalises: bool = False) -> Formula:
    """The score times the target, times `sign`."""
    f = Builder()
    product = f("multiply", f.first, f("multiply", f.constant(sign), f.second))
    return f.finish(product, normalises=normalises)


@dataclass(frozen=True)
class Objective:
    """A row's loss is `scale` times the plan's."""

    loss: str | Formula
    scale: float
    ending: str
    #: "labels", "classes" (a distribution over them), "binary" or "values".
    targets: str = "values"
    smoothing: float = 0.0
    from_logits: bool = False

    @classmethod
    def of(cls, loss: parts.Loss | str, ending: str, width: int) -> "Objective":
        output = activations.lowered(ending)
        if isinstance(loss, parts.Crossentropy):
            return cls._crossentropy(loss, ending, width)
        if isinstance(loss, parts.MeanSquaredError) and output == "identity":
            return cls("squared", 2 / width, ending)
        text = loss if isinstance(loss, str) else _TEXTS[type(loss)].format(**loss.get_config())
        return cls(_formula(text, ending), 1 / width, ending)

    @classmethod
    def _crossentropy(cls, loss: parts.Crossentropy, ending: str, width: int) -> "Objective":
        output, name = activations.lowered(ending), loss._aliases[0]
        rest = loss.label_smoothing, loss.from_logits
        if loss.from_logits and output in ("softmax", "logistic"):
            raise ValueError(f"{name} has from_logits=True, but the model ends in a {ending}.")
        if isinstance(loss, parts.BinaryCrossentropy):
            if output == "softmax" and width == 1:
                raise ValueError('A softmax of one output is always 1. Use activation="sigmoid".')
            if output == ("identity" if loss.from_logits else "logistic"):
                return cls("logistic", 1 / width, ending, "binary", *rest)
            if output != "identity" and not loss.from_logits:
                return cls(_formula(_TEXTS[type(loss)], ending), 1 / width, ending, "binary", *rest)
        elif output == ("identity" if loss.from_logits else "softmax"):
            if width == 1:
                raise ValueError(f"{name} needs an output for each class. Use binary_crossentropy.")
            if isinstance(loss, parts.SparseCategoricalCrossentropy):
                return cls("softmax", 1, ending, "labels", *rest)
            return cls(product_formula(-1, normalises=True), 1, ending, "classes", *rest)
        wanted = "sigmoid" if isinstance(loss, parts.BinaryCrossentropy) else "softmax"
        raise ValueError(
            f'{name} needs a model that ends in activation="{wanted}", not {ending!r}; or one with '
            f"no last activation, and {type(loss).__name__}(from_logits=True)."
        )

    def smoothed(self, y: Array) -> Array:
        """Targets for the engine, which smooths them itself only for its own losses."""
        if isinstance(self.loss, str) or not self.smoothing:
            return y
        share = 0.5 if self.targets == "binary" else 1 / y.shape[1]
        return y * (1 - self.smoothing) + self.smoothing * share

    def row_losses(self, scores: Array, y: Array) -> Array:
        loss = loss_of(self.loss)
        return self.scale * loss.value(
            scores, loss.target(self.smoothed(y), scores, self.smoothing)
        )

    def predictions(self, scores: Array) -> Array:
        ending = activations.lowered(self.ending)
        if ending == "softmax":
            return LOSSES["softmax"].mean(scores)
        return (ACTIVATIONS[ending] if isinstance(ending, str) else ending).value(scores)


Metric = Callable[[Array, Array], Any]


def _hits(y: Array, predicted: Array) -> Array:
    return predicted.argmax(axis=1) == (y if y.ndim == 1 else y.argmax(axis=1))


def _errors(y: Array, predicted: Array) -> Array:
    return predicted - (y if y.ndim == 2 else y[:, None] == np.arange(predicted.shape[1]))


def _mean(values: Any) -> float:
    """NaN, with no warning, if every step was masked."""
    return float(np.mean(values)) if np.size(values) else np.nan


_METRICS: dict[str, Metric] = {
    **dict.fromkeys(("categorical_accuracy", "sparse_categorical_accuracy"), _hits),
    **dict.fromkeys(("mse", "mean_squared_error"), lambda y, p: _errors(y, p) ** 2),
    **dict.fromkeys(("mae", "mean_absolute_error"), lambda y, p: np.abs(_errors(y, p))),
    **dict.fromkeys(
        ("rmse", "root_mean_squared_error"), lambda y, p: _mean(_errors(y, p) ** 2) ** 0.5
    ),
}
_ACCURACIES = ("accuracy", "acc", "binary_accuracy")


def checked_metrics(given: Any) -> list[str | Metric]:
    metrics = [given] if isinstance(given, str) or callable(given) else list(given or ())
    for metric in metrics:
        if not callable(metric) and metric not in (*_ACCURACIES, *_METRICS):
            raise ValueError(
                f"There is no metric {metric!r}. Give a function of (y_true, y_pred), or one of: "
                f"{', '.join((*_ACCURACIES, *_METRICS))}."
            )
    return metrics


def measure(
    metrics: Sequence[str | Metric], objective: Objective, scores: Array, y: Array
) -> dict[str, float]:
    predicted = objective.predictions(scores) if metrics else scores
    results: dict[str, float] = {}
    for metric in metrics:
        if not isinstance(metric, str):
            name, values = getattr(metric, "__name__", type(metric).__name__), metric(y, predicted)
        elif metric not in _ACCURACIES:
            name, values = metric, _METRICS[metric](y, predicted)
        elif y.ndim == 2 and (
            metric == "binary_accuracy" or objective.targets == "binary" or y.shape[1] == 1
        ):
            wanted = y > 0.5 if objective.targets == "binary" else y
            name, values = metric, (predicted > (0 if objective.from_logits else 0.5)) == wanted
        else:
            name, values = metric, _hits(y, predicted)
        taken = name == "loss" or name in results
        results[f"{name}_{len(results)}" if taken else name] = _mean(values)
    return results
