"""Reads users, items and ratings in the forms that people have them."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from densekit._models import inputs
from densekit._typing import Array

MOST_RATINGS = 32


def _identifiers(column: Array, name: str) -> Array:
    """A column as numbers or as text."""
    if column.dtype.kind not in "biufU":
        values = column.tolist()
        kind = str if isinstance(values[0], str) else Real
        if odd := [row for row, value in enumerate(values) if not isinstance(value, kind)]:
            raise ValueError(
                f"Each {name} must be a number, or each must be text, but row {odd[0]} has "
                f"{values[odd[0]]!r}."
            )
        column = np.array(values)
        if column.dtype.kind in "fO" and all(isinstance(value, Integral) for value in values):
            if not 0 <= min(values) <= max(values) < 2**64:
                raise ValueError(f"The {name}s do not fit in 64 bits. Pass them as text.")
            column = np.array(values, np.uint64)
    if column.dtype.kind == "f":
        if (missing := ~np.isfinite(column)).any():
            raise ValueError(f"The {name} in row {missing.argmax()} is missing.")
        if (column == np.round(column)).all() and np.abs(column).max() <= 2**53:
            return column.astype(np.int64)
    return column


def column_names(X: Any) -> list[str] | None:
    names = list(getattr(X, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def read_pairs(X: Any, names: list[str] | None = None) -> tuple[Array, Array]:
    """The users and the items, by `names` if X has both. Each column keeps a type of its own."""
    if names and set(names) <= set(column_names(X) or ()):
        X = X[names]
    X = inputs.to_host(X, "X")
    if not hasattr(X, "shape"):
        X = np.array(X, dtype=object)
    if sparse.issparse(X) or len(X.shape) != 2 or X.shape[1] != 2 or not X.shape[0]:
        raise ValueError(
            f"X must be pairs of a user and an item, of shape (n, 2), not of shape {X.shape}."
        )
    users, items = (np.asarray(X.iloc[:, i] if hasattr(X, "iloc") else X[:, i]) for i in (0, 1))
    return _identifiers(users, "user"), _identifiers(items, "item")


def places(identifiers: Array, known: Array, name: str) -> Array:
    """Where each is in the sorted `known`, or -1."""
    if (identifiers.dtype.kind == "U") != (known.dtype.kind == "U"):
        raise ValueError(
            f"The {name} {identifiers.tolist()[0]!r} is not of the kind of the training data's, "
            f"such as {known.tolist()[0]!r}."
        )
    if {identifiers.dtype.kind, known.dtype.kind} == {"i", "u"}:  # NumPy would compare as floats
        identifiers, known = identifiers.astype(object), known.astype(object)
    found = np.minimum(np.searchsorted(known, identifiers), len(known) - 1)
    return np.where(known[found] == identifiers, found, -1)


@dataclass(frozen=True, eq=False)
class Ratings:
    """The distinct users, items and values; and each rating's places in them, in order of user."""

    users: Array
    items: Array
    values: Array
    indices: tuple[Array, Array]
    levels: Array

    @property
    def given(self) -> Array:
        return self.values[self.levels]

    @classmethod
    def read(cls, X: Any, y: Any) -> "Ratings":
        if sparse.issparse(X) == (y is not None):
            raise ValueError(
                "Give pairs of a user and an item with their ratings as y, or a sparse matrix of "
                "ratings with no y."
            )
        if sparse.issparse(X):
            entries = X.tocoo(copy=True)
            if X.format in ("bsr", "dia"):  # these fill their blocks with zeros
                entries.eliminate_zeros()
            X, y = np.column_stack([entries.row, entries.col]).astype(np.int64), entries.data
        y = check_array(inputs.to_host(y, "y"), ensure_2d=False, dtype=np.float64, input_name="y")
        (users, rows), (items, columns) = (np.unique(c, return_inverse=True) for c in read_pairs(X))
        if y.shape not in ((len(rows),), (len(rows), 1)):
            raise ValueError(f"X has {len(rows):,} pairs, but y has the shape {y.shape}.")
        _, from_end = np.unique((rows * len(items) + columns)[::-1], return_index=True)
        kept = len(rows) - 1 - from_end
        values, levels = np.unique(y.ravel()[kept], return_inverse=True)
        if len(values) > MOST_RATINGS:
            raise ValueError(
                f"The ratings take {len(values):,} distinct values, and at most {MOST_RATINGS} are "
                "allowed, since each has weights of its own. Round them."
            )
        return cls(users, items, values, (rows[kept], columns[kept]), levels)
