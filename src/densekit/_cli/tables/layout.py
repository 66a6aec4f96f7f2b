"""Reads another file as a model's training table was read, and finds the same columns in it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from densekit._cli.data import names_a_table, scored_part
from densekit._cli.flags import Dialect, dialect_text, refuse_dialect
from densekit._cli.writing import say
from densekit._io.datasets import load_dataset
from densekit._io.tables.names import folded
from densekit._io.tables.reading import Options, Table, find_column, stream
from densekit._io.tables.source import counted
from densekit._models.tabular import columns

#: Features, as a data frame or a sparse matrix; and their targets, if those were asked for.
Piece = tuple[Any, pd.Series | None]


@dataclass(frozen=True)
class Layout:
    #: The features, in order. Each that is used has a kind for the reader, and must be present.
    names: list[str]
    kinds: Mapping[str, str]
    has_header: bool
    #: The width of features that are a sparse matrix, and so have no names.
    sparse_width: int | None = None
    target: str | None = None
    target_place: int = 0
    target_kind: str | None = None
    #: The flags that the training was read with, and that other files are unless told otherwise.
    dialect: Dialect = field(default_factory=dict)
    habits: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, path: Path) -> "Layout":
        notes, is_sparse = model._notes, model._sparse_scales is not None
        if is_sparse and "table" not in notes:
            raise ValueError(
                f"{path} was fitted on a sparse matrix, so it does not say which of a file's "
                "indices is which of its columns. Use it from Python."
            )
        kinds = model._reading_kinds()
        used = {name: kinds[name] for name in kinds if model.column_kinds_[name] in columns.USED}
        known = {"has_header": hasattr(model, "feature_names_in_")} | notes.get("table", {})
        width = model.n_features_in_ if is_sparse else None
        return cls(list(kinds), used, sparse_width=width, target=notes.get("target"), **known)

    def notes(self) -> dict[str, Any]:
        """What `of` needs, beyond what the model knows."""
        kept = ("has_header", "target_place", "target_kind", "dialect", "habits")
        return {"target": self.target, "table": {name: getattr(self, name) for name in kept}}

    def pieces(
        self, source: str, dialect: Dialect, *, labelled: bool, target: str | None = None
    ) -> Iterator[Piece]:
        """The rows of `source`, in order. `target` is its column if that is not the training's."""
        tables = self._tables(source, dialect, target)
        first = next(tables)
        found, column = self._find(first, source, target)
        if labelled and column is None:
            lacks = f"lacks the target {self.target!r}" if self.target else "has no targets"
            raise ValueError(f"{source} {lacks}. Name its column with --target.")
        for note in first.notes:
            say(f"{source}: {note}")
        if self.has_header and found and not self._by_name(first):
            say(f"{source} has no header, so its columns are taken in the training's order.")
        elif found and first.has_header and not self._by_name(first):
            say(f"The training had no header, so the columns of {source} are taken in order.")
        for table in chain([first], tables):
            if self.sparse_width is not None:
                X = _matrix(table, self.sparse_width)
            else:
                X = table.frame[list(found)].set_axis(list(found.values()), axis=1)
            yield X, table.frame[column] if labelled else None

    def _tables(self, source: str, dialect: Dialect, target: str | None) -> Iterator[Table]:
        """A column's kind cannot be given until its name is known, which may take a first look."""
        if not names_a_table(source):
            refuse_dialect(dialect, f"{source} holds arrays")
            yield _from_arrays(source)
            return
        if inherited := {name: flag for name, flag in self.dialect.items() if name not in dialect}:
            say(f"Reading {source} with {dialect_text(inherited)}, as in training.")
        path, guess = Path(source), self._likely_kinds()
        options = Options(**inherited | dialect, habits=self.habits)
        tables, sure = stream(path, options, guess), True
        try:
            first = next(tables)
        except ValueError:  # it may be in doubt only about a column that is not used
            if not path.is_file():
                raise
            settled = replace(options, decimal=options.decimal or ".", day_first=True)
            first, sure = next(stream(path, settled, guess)), False
        found, column = self._find(first, source, target)
        kinds = {name: self.kinds[own] for name, own in found.items()}
        if column is not None and self.target_kind:
            kinds[column] = self.target_kind
        guessed = {folded(name): kind for name, kind in guess.items()}
        right = sure and all(guessed.get(folded(name)) == kind for name, kind in kinds.items())
        if right or not path.is_file():  # a pipe can be read only once
            yield from chain([first], tables)
        else:
            unused = {} if sure else dict.fromkeys(first.frame.columns.drop(column or []), "text")
            yield from stream(path, options, unused | kinds)

    def _likely_kinds(self) -> dict[str, str]:
        """With no header, the columns after the target move up if it is absent."""
        kinds = dict(self.kinds)
        if self.target is not None and self.target_kind:
            kinds[self.target] = self.target_kind
        if self.has_header or (self.target and self.target_place == len(self.names)):
            return kinds
        return {name: kinds[name] for name in self.names[: self.target_place] if name in kinds}

    def _by_name(self, table: Table) -> bool:
        return table.has_header and (self.has_header or set(self.kinds) <= set(table.frame))

    def _find(
        self, table: Table, source: str, target: str | None
    ) -> tuple[dict[str, str], str | None]:
        """The training's name for each of the file's columns that is used; and its target."""
        given: list[str] = list(table.frame)
        column = table.target if target is None else find_column(given, target, source)
        if self.sparse_width is not None:
            if table.target is None:
                raise ValueError(f"The model reads LIBSVM files, but {source} is not one.")
            return {}, column
        if self._by_name(table):
            found = columns.matched(given, list(self.kinds), f"the model needs from {source}")
            others = sorted(set(given).difference(found))
            if target is None and self.target is not None:
                alike = [name for name in others if folded(name) == folded(self.target)]
                column = self.target if self.target in others else next(iter(alike), column)
            return dict(zip(found, self.kinds, strict=True)), column
        if column is None and self.target is not None and len(given) == len(self.names) + 1:
            column = given[self.target_place]
        features = [name for name in given if name != column]
        if len(features) != len(self.names):
            either = f", or {len(self.names) + 1:,} with the target" * (self.target is not None)
            raise ValueError(
                f"{source} has {counted(len(given), 'column')}. With no names to match them by, "
                f"the model needs its {len(self.names):,} in the training's order{either}."
            )
        pairs = zip(features, self.names, strict=True)
        return {name: own for name, own in pairs if own in self.kinds}, column


def _from_arrays(source: str) -> Table:
    data = load_dataset(source)
    X, y, _ = scored_part(data, source)
    frame = pd.DataFrame(X, columns=data.feature_names or list(map(str, range(X.shape[1]))))
    target = "targets" if y is not None and y.ndim == 1 and not data.feature_names else None
    if target:
        frame[target] = y
    return Table(frame, has_header=bool(data.feature_names), target=target)


def _matrix(table: Table, width: int) -> sparse.csr_array:
    """A LIBSVM file's features. An index beyond the training's is left out, as any new column."""
    if (matrix := table.matrix) is None:
        features = table.frame.drop(columns=table.target)
        narrow, indices = sparse.csr_array(features.to_numpy()), features.columns.astype(np.int32)
        parts = narrow.data, indices.to_numpy()[narrow.indices], narrow.indptr
        matrix = sparse.csr_array(parts, (len(features), indices.max() + 1))
    matrix.resize(matrix.shape[0], width)
    return matrix
