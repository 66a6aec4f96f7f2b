"""`predict` and `evaluate` for a tabular model. Both take the file a piece at a time."""

import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from densekit._cli.flags import Dialect
from densekit._cli.problem import rows_of
from densekit._cli.tables import targets
from densekit._cli.tables.layout import Layout
from densekit._cli.writing import say
from densekit._models.tabular.columns import Unfamiliar
from densekit._typing import Array

#: With many classes, a piece is cut so that it has about this many probabilities.
_MOST_OUTPUTS = 2_000_000


def features(model: Any, path: Path, source: str, dialect: Dialect) -> Iterator[Any]:
    """The rows of `source` in order, in pieces for the model."""
    for X, _ in Layout.of(model, path).pieces(source, dialect, labelled=False):
        yield from _cut(X, model)


def outcomes(
    model: Any, path: Path, source: str, dialect: Dialect, target: str | None, labels: Path | None
) -> tuple[Array, Array, float]:
    """The targets of the rows that have one, their predictions, and the seconds to predict."""
    columns, predictions, seconds = [], list[Array](), 0.0
    pieces = Layout.of(model, path).pieces(source, dialect, labelled=not labels, target=target)
    with one_warning():
        for X, column in pieces:
            start = time.perf_counter()
            predictions += map(model.predict, _cut(X, model))
            seconds += time.perf_counter() - start
            columns.append(None if column is None else column.copy())  # a view keeps the piece
    predicted = np.concatenate(predictions)
    column = targets.from_file(labels, len(predicted), source) if labels else pd.concat(columns)
    known, y, notes = targets.for_scoring(column, getattr(model, "classes_", None), source)
    for note in notes:
        say(note)
    return y, predicted[known], seconds


@contextmanager
def one_warning() -> Iterator[None]:
    """Adds up the unfamiliar cells of all the pieces."""
    counts = Counter[str]()
    with warnings.catch_warnings():
        warnings.simplefilter("always", Unfamiliar)
        show = warnings.showwarning

        def gather(message: Warning | str, *details: Any, **more: Any) -> None:
            if isinstance(message, Unfamiliar):
                counts.update(message.counts)
            else:
                show(message, *details, **more)

        warnings.showwarning = gather
        yield
    if counts:
        warnings.warn(Unfamiliar(counts), stacklevel=3)


def _cut(X: Any, model: Any) -> Iterator[Any]:
    rows = max(1, _MOST_OUTPUTS // model._outputs)
    return (rows_of(X, slice(first, first + rows)) for first in range(0, X.shape[0], rows))
