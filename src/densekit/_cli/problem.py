"""What `train` and `search` are asked for, and what they make of it before they fit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from densekit._cli import data as reading
from densekit._cli.flags import Dialect
from densekit._io.report.content import Curves, Listing
from densekit._io.tables.source import counted
from densekit._training.loop import Observer
from densekit._typing import Array

#: Features, as an array, a data frame or a sparse matrix; and their targets.
Part = tuple[Any, Array]


@dataclass(frozen=True)
class Sources:
    data: str
    target: str | None
    labels: Path | None
    test: str | None
    holdout: float
    #: What the flags say of columns, in the terms of `column_kinds`.
    kinds: dict[str, str]
    dialect: Dialect


@dataclass(frozen=True)
class Outputs:
    model: Path | None
    report: Path | None
    as_json: bool

    def check(self, sources: Sources) -> None:
        for path in filter(None, (self.model, self.report)):
            reading.check_output(path, sources.data, sources.test, sources.labels)
        if self.model and self.report and self.model.resolve() == self.report.resolve():
            raise ValueError("The model and the report need a file each.")


@dataclass(eq=False)
class Problem(ABC):
    source: str
    #: Not yet fitted.
    model: Any
    X: Any
    y: Array
    #: The rows to score on, which never steer training, and what to call them.
    test: Part | None
    test_name: str
    #: None for a regression.
    classes: Array | None
    #: What the model's file keeps, so that other files are read as this one was.
    notes: dict[str, Any]
    #: What was read and decided.
    facts: list[str] = field(default_factory=list)

    @abstractmethod
    def fit(self, observer: Observer) -> None: ...

    @abstractmethod
    def curves(self) -> list[Curves]:
        """The fitted model's learning curves."""

    @abstractmethod
    def features(self) -> dict[int, str]:
        """The names of the columns that the fitted model uses, by their places in X."""

    def findings(self) -> list[str]:
        """What the fit decided."""
        return []

    def listings(self) -> list[Listing]:
        """More tables for the report."""
        return []

    @property
    def score_name(self) -> str:
        """That of the score that a model gives after each epoch."""
        return "R2" if self.classes is None else "accuracy"

    def tell(self, *facts: str) -> None:
        self.facts += facts
        for fact in facts:
            reading.say(fact)

    def summary(self) -> str:
        kind = "regression"
        if self.classes is not None:
            kind = f"{len(self.classes) if self.y.ndim == 1 else self.y.shape[1]:,} classes"
        scored = "no rows left to score on"
        if self.test:
            scored = counted(len(self.test[1]), f"{self.test_name} row")
        features = counted(self.X.shape[1], "feature")
        return f"{len(self.y):,} training rows of {features}; {kind}; {scored}"

    def trivial_guess(self, rows: int) -> tuple[Array, str]:
        """The prediction that ignores the features, and its name."""
        if self.classes is None:
            guess, name = self.y.mean(axis=0, dtype=np.float64), "the training mean"
        else:
            values, counts = np.unique(self.y, axis=0, return_counts=True)
            guess, name = values[counts.argmax()], "the most common class"
        return np.broadcast_to(guess, (rows, *self.y.shape[1:])), name


def classifies(y: Array, task: str) -> bool:
    if task == "regression" and y.dtype.kind == "U":
        raise ValueError("--task regression needs numbers, but the targets are text.")
    if task == "classification" and y.dtype.kind == "f" and (y != np.round(y)).any():
        raise ValueError("--task classification needs labels, but the targets have fractions.")
    return reading.holds_classes(y) if task == "auto" else task == "classification"


def rows_of(X: Any, chosen: Array | slice) -> Any:
    return X.iloc[chosen] if hasattr(X, "iloc") else X[chosen]
