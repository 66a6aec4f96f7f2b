"""From what a user passes to a tabular estimator, to checked targets and the network's input."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.validation import column_or_1d

from densekit._engines import ranks
from densekit._io import spool
from densekit._io.tables import values
from densekit._models import inputs
from densekit._models.tabular import columns, encoding
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._models.tabular.base import BaseTabular

_SAMPLE_CELLS, _LEAST_SAMPLE = 5_000_000, 10_000


def targets(model: "BaseTabular", y: Any, rows: int) -> Array:
    if y is None:
        name = type(model).__name__
        raise ValueError(
            f"This {name} estimator requires y to be passed, but the target y is None."
        )
    y = np.asarray(inputs.to_host(y, "y"))
    if y.ndim not in (1, 2) or len(y) != rows:
        raise ValueError(f"X has {rows:,} rows, but y has the shape {y.shape}.")
    if (missing := pd.isna(y).reshape(rows, -1).any(axis=1)).any():
        raise ValueError(
            f"y is missing, or NaN, in {missing.sum():,} rows, the first of them row "
            f"{missing.argmax()} (from 0). Leave those rows out."
        )
    if y.dtype == object:  # as pandas gives booleans and numbers that could have been missing
        held = pd.api.types.infer_dtype(y.ravel())
        if held in ("boolean", "integer", "floating", "mixed-integer-float"):
            y = np.array(y.tolist())
        elif held not in ("string", "decimal"):
            kinds = " and ".join(sorted({type(value).__name__ for value in y.flat}))
            raise ValueError(
                f"Unknown label type: y holds {kinds}, but must be all text or all numbers. "
                "For classes, y.astype(str) will do."
            )
    return column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y


def learn_features(model: "BaseTabular", X: Any, weights: Any) -> tuple[Any, Counter[str]]:
    """Sets what the model knows of its columns, and encodes them."""
    model.column_kinds_, model._parts_learnt = {}, []
    model._sparse_columns = model._sparse_scales = None
    job = ranks.current()
    if sparse.issparse(X):
        job.refuse("A tabular model of a sparse matrix")
        if model.column_kinds:
            raise ValueError("column_kinds does not apply to a sparse matrix.")
        X = sparse.csr_array(inputs.check_host_matrix(X), dtype=np.float64)
        used, places = np.unique(X.indices[X.data != 0], return_inverse=True)
        if not len(used):
            raise ValueError("No column is left to learn from: the sparse matrix is all zeros.")
        largest = np.full(len(used), np.finfo(float).tiny)
        np.maximum.at(largest, places, np.abs(X.data[X.data != 0]))
        model._sparse_columns, model._sparse_scales = used, 1 / largest
        model.n_features_in_, model.notes_ = X.shape[1], []
        return features(model, X)
    frame, named = columns.as_frame(X)
    model.n_features_in_ = columns.distinct(frame).shape[1]
    if named:
        model.feature_names_in_ = frame.columns.to_numpy(object)
    some = _sample(frame, inputs.check_weights(weights, len(frame)))
    some = pd.concat(job.gathered(some)) if job.are_joined else some
    kinds = _kinds(some, model.column_kinds or {}, job.summed(len(frame)) * named)
    model._parts_learnt = encoding.learn(some, kinds)
    idle = kinds.keys() - {part["column"] for part in model._parts_learnt}
    model.column_kinds_ = {
        name: "constant" if name in idle and kind in columns.USED else kind
        for name, kind in kinds.items()
    }
    model.notes_ = columns.notes_on(model.column_kinds_)
    if not model._parts_learnt:
        raise ValueError(
            f"No column is left to learn from, in {len(frame):,} sample(s). "
            f"{' '.join(model.notes_)} column_kinds can say what a column is."
        )
    X, unread = _encoded(frame, model._parts_learnt)
    # A category may be absent from the sample.
    return X, Counter({name: n for name, n in unread.items() if kinds[name] != "category"})


def _sample(frame: pd.DataFrame, weights: Array | None) -> pd.DataFrame:
    """The rows that preprocessing is learnt from: those of any weight, or some of very many."""
    rows = np.arange(len(frame)) if weights is None else np.flatnonzero(weights)
    most = max(_LEAST_SAMPLE, _SAMPLE_CELLS // frame.shape[1])
    if len(rows) > (most := most * len(rows) // ranks.current().summed(len(rows))):
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    return frame if len(rows) == len(frame) else columns.taken(frame, rows)


def _encoded(frame: pd.DataFrame, parts: list[encoding.Part]) -> tuple[Array, Counter[str]]:
    (passed, sizes), unfamiliar = encoding.shape_of(parts), Counter[str]()

    def rows_of(rows: slice) -> Array:
        X, counts = encoding.encode(frame.iloc[rows], parts)
        unfamiliar.update(counts)
        return X

    return spool.assembled((len(frame), passed + len(sizes)), np.float32, rows_of), unfamiliar


def _kinds(frame: pd.DataFrame, given: dict[Any, str], count: int) -> dict[str, str]:
    """A first column may be an identifier for counting up to about `count`."""
    if unknown := {kind for kind in given.values() if kind not in (*columns.USED, "ignore")}:
        raise ValueError(
            f'column_kinds takes "number", "category", "date" and "ignore", not {unknown.pop()!r}.'
        )
    names = columns.matched(
        list(frame.columns), [str(name) for name in given], "column_kinds names"
    )
    told, kinds = dict(zip(names, given.values(), strict=True)), {}
    for place, name in enumerate(frame.columns):
        column = frame[name]
        if name in told:
            kinds[name] = told[name]
        elif isinstance(column.dtype, pd.CategoricalDtype):
            kinds[name] = "category" if column.nunique(dropna=False) > 1 else "constant"
        else:
            most = count * (place == 0 and frame.shape[1] > 1)
            kinds[name] = columns.kind_of(name, values.typed(column), most)
    return kinds


def features(model: "BaseTabular", X: Any) -> tuple[Any, Counter[str]]:
    """The input of a model that knows its columns, and the counts of unfamiliar cells."""
    if model._sparse_scales is not None:
        X = sparse.csr_array(inputs.check_host_matrix(X), dtype=np.float64)
        _check_width(model, X.shape[1])
        return _scaled(X, model._sparse_columns, model._sparse_scales), Counter()
    frame, named = columns.as_frame(X.toarray() if sparse.issparse(X) else X)
    if named and hasattr(model, "feature_names_in_"):
        used = list(dict.fromkeys(part["column"] for part in model._parts_learnt))
        found = columns.matched(list(frame.columns), used, "the model uses")
        frame = columns.distinct(frame[found]).set_axis(used, axis=1)
    else:
        _check_width(model, frame.shape[1])
        frame = frame.set_axis(list(model.column_kinds_), axis=1)
    return _encoded(frame, model._parts_learnt)


def _scaled(X: sparse.csr_array, used: Array, scales: Array) -> sparse.csr_array:
    """Only the columns that are `used`, at a cost that does not grow with the others' number."""
    places = np.searchsorted(used, X.indices).clip(max=len(used) - 1)
    kept = used[places] == X.indices
    with np.errstate(over="ignore"):
        scaled = (X.data * scales[places])[kept].clip(-1e6, 1e6).astype(np.float32)
    starts = np.append(0, kept.cumsum())[X.indptr]
    return inputs.check_host_matrix(
        sparse.csr_array((scaled, places[kept], starts), (X.shape[0], len(used)))
    )


def _check_width(model: "BaseTabular", width: int) -> None:
    if width != model.n_features_in_:
        raise ValueError(
            f"X has {width} features, but {type(model).__name__} is expecting "
            f"{model.n_features_in_} features as input."
        )
