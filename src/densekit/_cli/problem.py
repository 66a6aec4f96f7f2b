"""What `train` and `search` are asked for, and what they make of it before they fit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from densekit._cli.data import holds_classes
from densekit._cli.flags import Dialect
from densekit._cli.writing import check_output, say
from densekit._engines import ranks
from densekit._engines.ranks import ALONE, Ranks
from densekit._io.report.content import Curves, Listing
from densekit._io.tables.source import counted
from densekit._models.tabular.columns import taken
from densekit._training.loop import Observer
from densekit._typing import Array

#: Features, as an array, a data frame or a sparse matrix; and their targets.
Part = tuple[Any, Array]
_MOST_HELD_CELLS = 5_000_000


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
            check_output(path, sources.data, sources.test, sources.labels)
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
    #: Data that lies in a file is not copied. Its rows that must not be trained on get no weight.
    weights: Array | None = None

    @property
    def rows(self) -> int:
        """The number that are trained on."""
        own = len(self.y) if self.weights is None else int(np.count_nonzero(self.weights))
        return int(ranks.current().summed(own))

    def hold_out(self, held: Array, job: Ranks = ALONE) -> None:
        """Takes those rows for scoring. If they are a shard's, all the ranks get all of them."""
        if not job.any(held.any()):
            return
        self.test = job.joined(rows_of(self.X, held)), job.joined(self.y[held])
        self.test_name = "held-out"
        if self.weights is None:
            self.X, self.y = rows_of(self.X, ~held), self.y[~held]
        else:
            self.weights = self.weights * ~held

    def held_share(self, asked: float) -> float:
        """Rows to score on are in memory, so data that is not gives fewer."""
        cells = len(self.y) * self.X.shape[1] * ranks.current().size
        return asked if self.weights is None else min(asked, _MOST_HELD_CELLS / cells)

    def without_weights(self) -> "Problem":
        """The same, with its training rows in memory."""
        if self.weights is not None:
            kept = self.weights > 0
            self.X, self.y, self.weights = rows_of(self.X, kept), self.y[kept], None
        return self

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
            say(fact)

    def summary(self) -> str:
        kind = "regression"
        if self.classes is not None:
            kind = f"{len(self.classes) if self.y.ndim == 1 else self.y.shape[1]:,} classes"
        scored = "no rows left to score on"
        if self.test:
            scored = counted(len(self.test[1]), f"{self.test_name} row")
        features = counted(self.X.shape[1], "feature")
        return f"{self.rows:,} training rows of {features}; {kind}; {scored}"

    def trivial_guess(self, rows: int) -> tuple[Array, str]:
        """The prediction that ignores the features, and its name."""
        y = ranks.current().joined(self.y if self.weights is None else self.y[self.weights > 0])
        if self.classes is None:
            guess, name = y.mean(axis=0, dtype=np.float64), "the training mean"
        else:
            values, counts = np.unique(y, axis=0 if y.ndim > 1 else None, return_counts=True)
            guess, name = values[counts.argmax()], "the most common class"
        return np.broadcast_to(guess, (rows, *self.y.shape[1:])), name


def classifies(y: Array, task: str) -> bool:
    if task == "regression" and y.dtype.kind == "U":
        raise ValueError("--task regression needs numbers, but the targets are text.")
    if task == "classification" and y.dtype.kind == "f" and (y != np.round(y)).any():
        raise ValueError("--task classification needs labels, but the targets have fractions.")
    return holds_classes(y) if task == "auto" else task == "classification"


def rows_of(X: Any, chosen: Array | slice) -> Any:
    if not hasattr(X, "iloc"):
        return X[chosen]
    if isinstance(chosen, np.ndarray) and chosen.dtype == bool:
        return taken(X, np.flatnonzero(chosen))
    return X.iloc[chosen]
