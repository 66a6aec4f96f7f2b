"""Checks what users pass, and brings it into a form that engines read, copying only if it must."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import _check_sample_weight, check_array, validate_data

from densekit._engines import select
from densekit._io import spool
from densekit._plan.inputs import SOURCE_TYPES, DeviceArray
from densekit._typing import Array

MOST_ROWS = 2**31 - 1
#: Gathering rows from columns is slow, so a column-major array up to this size is copied.
_REORDER_BYTES = 128 << 20
_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": (*SOURCE_TYPES, np.dtype(bool))}


def to_host(array: Any, name: str) -> Any:
    """`array` itself, unless it is on a GPU."""
    borrowed = select.borrow(array, name)
    if borrowed is not None and len(borrowed.shape) not in (1, 2):
        raise ValueError(f"{name} must have one or two dimensions, not the shape {borrowed.shape}.")
    return array if borrowed is None else borrowed.to_host()


def placed_like(array: Array, other: Any) -> Any:
    """`array`, on the GPU of `other` and in its library if that is a GPU array."""
    borrowed = select.borrow(other, "The prediction")
    return array if borrowed is None else borrowed.upload_like(array)


def beside_given(result: Any, X: Any) -> Any:
    """`result`, on the GPU if the checked features X are."""
    moves = isinstance(X, DeviceArray) and isinstance(result, np.ndarray)
    return X.upload_like(result) if moves else result


def check_features(model: Any, X: Any, *, reset: bool, defer: bool = False) -> Any:
    """X, fit for a `Dataset`. Its width and column names are checked, or recorded if `reset`.

    With `defer`, the caller must see to `require_finite` if it is given a `DeviceArray`.
    """
    if not reset and _is_plainly_valid(model, X):
        return X
    on_gpu = X if isinstance(X, DeviceArray) else select.borrow(X, "X")
    if on_gpu is not None:
        _check_gpu_shape(on_gpu)
        if reset or not _takes_unnamed(model, on_gpu.shape[1]):
            like = np.broadcast_to(0.0, on_gpu.shape)
            validate_data(model, like, reset=reset, skip_check_array=True)
        return _on_model_s_device(model, on_gpu, defer=defer)
    return _readable(validate_data(model, _typed(X), reset=reset, **_CHECKS))


def check_matrix(model: Any, X: Any, width: int) -> Any:
    """Like `check_features`, for rows of `width` values that are not the model's features."""
    if (on_gpu := select.borrow(X, "X")) is not None:
        _check_gpu_shape(on_gpu)
    X = check_host_matrix(X) if on_gpu is None else _on_model_s_device(model, on_gpu)
    if X.shape[1] != width:
        raise ValueError(f"X has {X.shape[1]} columns, but the model has {width} hidden units.")
    return X


def check_host_matrix(X: Any) -> Any:
    return _readable(check_array(_typed(X), **_CHECKS))


def _typed(X: Any) -> Any:
    """A mapped file of a type that engines do not read is converted through another file."""
    if (
        not spool.is_mapped(X)
        or X.dtype in _CHECKS["dtype"]
        or X.dtype.kind not in "iuf"
        or not X.ndim
    ):
        return X
    return spool.assembled(X.shape, np.result_type(X.dtype, np.float32).type, X.__getitem__)


def _readable(X: Any) -> Any:
    if X.dtype == np.bool_:
        X = X.astype(np.uint8) if sparse.issparse(X) else X.view(np.uint8)
    _check_row_count(X.shape[0])
    if sparse.issparse(X):
        return _canonical(X)
    if not X.flags.aligned or (X.strides[1] != X.itemsize and X.nbytes <= _REORDER_BYTES):
        return np.array(X, order="C")
    if X.strides[1] != X.itemsize and spool.is_mapped(X):
        return spool.assembled(X.shape, X.dtype, X.__getitem__)
    return X


def _is_plainly_valid(model: Any, X: Any) -> bool:
    """Spares a small prediction the general checks, which take longer than it does."""
    return (
        type(X) is np.ndarray
        and X.ndim == 2
        and 0 < X.size < 1 << 16
        and _takes_unnamed(model, X.shape[1])
        and X.dtype in SOURCE_TYPES
        and X.flags.aligned
        and bool(np.isfinite(X).all())
    )


def _takes_unnamed(model: Any, width: int) -> bool:
    named = hasattr(model, "feature_names_in_")
    return width == getattr(model, "n_features_in_", None) and not named


def _check_row_count(rows: int) -> None:
    if rows > MOST_ROWS:
        raise ValueError(f"X has {rows:,} rows, but densekit takes at most {MOST_ROWS:,} at once.")


def _canonical(X: Any) -> Any:
    """Engines trust a sparse matrix's indices, and search them."""
    starts, columns = X.indptr, X.indices[: X.indptr[-1]]
    in_order = starts[0] == 0 and starts[-1] <= len(X.data) and (np.diff(starts) >= 0).all()
    if not in_order or (columns.size and not 0 <= columns.min() <= columns.max() < X.shape[1]):
        raise ValueError("X is a damaged sparse matrix: its indices point outside it.")
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _check_gpu_shape(X: DeviceArray) -> None:
    if len(X.shape) != 2 or 0 in X.shape:
        raise ValueError(
            f"Expected a 2D array with at least one row and column, got shape {X.shape}."
        )
    _check_row_count(X.shape[0])


def require_finite(X: DeviceArray) -> None:
    if not X.is_finite():
        raise ValueError("Input X contains NaN or infinity.")


def _on_model_s_device(model: Any, X: DeviceArray, *, defer: bool = False) -> Any:
    leaves = model.device in ("cpu", "reference")
    if leaves or not defer:
        require_finite(X)
    if leaves:
        return X.to_host()
    if model.device not in ("auto", "cuda", f"cuda:{X.ordinal}"):
        raise ValueError(f'X is on cuda:{X.ordinal}, but the model has device="{model.device}".')
    return X


def check_weights(weights: Any, rows: int) -> Array | None:
    if weights is None:
        return None
    like = np.broadcast_to(0.0, (rows, 1))
    weights = to_host(weights, "sample_weight")
    return _check_sample_weight(weights, like, dtype=np.float64, ensure_non_negative=True)


def beside(X: Any, training: Any) -> Any:
    """Validation features where the engine that reads `training` can read them too."""
    elsewhere = isinstance(X, DeviceArray) and X.ordinal != getattr(training, "ordinal", None)
    return X.to_host() if elsewhere else X
