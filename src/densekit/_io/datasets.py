"""Finds the features, the targets and the test part in files, folders and named data sets."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from densekit._io import downloads, spool
from densekit._io.arrays import read_arrays
from densekit._io.tables.formats import is_table
from densekit._typing import Array

NAMES = ("digits", *downloads.SOURCES)
_ROLES = {
    "X": {"x", "data", "features", "images", "inputs"},
    "y": {"y", "target", "targets", "label", "labels"},
}


@dataclass(frozen=True, eq=False)
class DataSplit:
    """A data set. Features are matrices, with each image flattened to a row, in the file's type.

    `y_train` is None if the data has no targets, and `X_test` and `y_test` if it has no test part.
    `feature_names` is None unless the features are a table's columns or an array's fields.
    `row_shape` is the shape that a row had in the file, such as (28, 28).
    """

    __module__ = "densekit"

    X_train: Array
    y_train: Array | None = None
    X_test: Array | None = None
    y_test: Array | None = None
    feature_names: tuple[str, ...] | None = None
    row_shape: tuple[int, ...] | None = None


def load_dataset(source: str | os.PathLike[str], *, target: str | int | None = None) -> DataSplit:
    """Read a data set.

    Parameters
    ----------
    source : str or path
        "digits", "mnist" or "fashion-mnist"; a folder of IDX files; an IDX, NPY or NPZ file,
        plain or gzipped; or a table that `read_table` reads, whose features are all numbers. A name
        is looked for in the folder `DENSEKIT_DATA`, then in the user's cache, and then downloaded.
    target : str or int, optional
        The name of the array, field or column that holds the targets or, failing that, the index
        of their column. A LIBSVM file needs none.

    Returns
    -------
    DataSplit
    """
    column = None if target is None else str(target)
    if source == "digits":
        parts = _digits()
    else:
        path = downloads.locate(str(source)) if source in downloads.SOURCES else Path(source)
        if not path.exists():
            raise FileNotFoundError(
                f"There is no file or folder {source}, "
                f"and the named data sets are {', '.join(NAMES)}."
            )
        if is_table(path):
            from densekit._io.tables import numeric  # pandas is slow to import

            X, y, names = numeric.read(path, column)
            return DataSplit(X, y, feature_names=names, row_shape=X.shape[1:])
        parts, column = (_read_folder(path), column) if path.is_dir() else _read_file(path, column)
    if "X_train" not in parts:  # a test part alone is the whole of the data
        parts = {
            key.replace("test", "train"): array for key, array in parts.items() if "test" in key
        }
    X, y, names = _table(parts, "train", column, str(source))
    shape = parts["X_train"].shape[1:]
    shape = shape if math.prod(shape) == X.shape[1] and shape else X.shape[1:]
    if "X_test" not in parts:
        return DataSplit(X, y, feature_names=names, row_shape=shape)
    X_test, y_test, test_names = _table(parts, "test", column, str(source))
    X_test = matching(X_test, test_names, X.shape[1], names, f"The test part of {source}")
    return DataSplit(X, y, X_test, y_test, names, shape)


def matching(
    X: Array, names: Sequence[str] | None, width: int, wanted: Sequence[str] | None, source: str
) -> Array:
    """X with the columns of the training data: by name if both have names, or else by place."""
    if names and wanted:
        places = {name: place for place, name in enumerate(names)}
        if missing := [name for name in wanted if name not in places]:
            raise ValueError(f"{source} lacks the column {missing[0]!r} of the training data.")
        return X if tuple(names) == tuple(wanted) else X[:, [places[name] for name in wanted]]
    if X.shape[1] != width:
        raise ValueError(f"{source} has {X.shape[1]} features, but the training data has {width}.")
    return X


def read_one_array(path: Path) -> Array:
    """The array of a file that should hold just one."""
    content = read_arrays(path)
    if isinstance(content, dict):
        if len(content) > 1:
            raise ValueError(f"{path} should hold one array, but has {', '.join(content)}.")
        (content,) = content.values()
    return content


def checked_targets(y: Array, rows: int, source: str) -> Array:
    if y.ndim not in (1, 2) or len(y) != rows or not y.size or y.dtype.kind not in "biufUS":
        raise ValueError(
            f"{source} has {rows:,} rows, but targets of shape {y.shape} and type {y.dtype}."
        )
    y = np.char.decode(y, "utf-8", "replace") if y.dtype.kind == "S" else y
    return y[:, 0] if y.shape[1:] == (1,) else y


def _digits() -> dict[str, Array]:
    from sklearn.datasets import load_digits  # slow to import

    X, y = load_digits(return_X_y=True)
    X, test = X.astype(np.uint8).reshape(-1, 8, 8), np.arange(len(y)) % 5 == 4
    return {"X_train": X[~test], "y_train": y[~test], "X_test": X[test], "y_test": y[test]}


def _key(name: str) -> str | None:
    """What a name such as `x_train`, `t10k-labels-idx1-ubyte` or `data` says that it holds."""
    words = set(re.findall(r"[a-z0-9]+", re.sub(r"(?i)train|test", r" \g<0> ", name).lower()))
    if words & {"val", "valid", "validation", "names"}:
        return None
    part = "test" if words & {"test", "t10k"} else "train"
    return next((f"{role}_{part}" for role in "yX" if words & _ROLES[role]), None)


def _by_key(names: list[str], source: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if (key := _key(name)) and found.setdefault(key, name) != name:
            raise ValueError(
                f"{source} has both {found[key]} and {name}, and either could be {key}."
            )
    return found


def _read_folder(folder: Path) -> dict[str, Array]:
    files = {file.name for file in folder.iterdir() if file.is_file() and file.name[0] != "."}
    names = [name for name in sorted(files) if re.search(r"idx|ubyte|\.npy", name.lower())]
    found = _by_key(
        [name for name in names if not (name.endswith(".gz") and name[:-3] in files)], folder
    )
    if not {"X_train", "X_test"} & found.keys():
        raise ValueError(f"{folder} has no IDX file of images, such as train-images-idx3-ubyte.")
    return {key: read_one_array(folder / name) for key, name in found.items()}


def _read_file(path: Path, target: str | None) -> tuple[dict[str, Array], str | None]:
    """The file's parts, and `target` again unless it named one of the file's arrays."""
    content = read_arrays(path)
    if not isinstance(content, dict):
        name = path.name.replace("images", "labels").replace("idx3", "idx1")
        beside = [path.with_name(n) for n in (name, f"{name}.gz", name.removesuffix(".gz"))]
        labels = next((file for file in beside if "images" in path.name and file.is_file()), None)
        return {"X_train": content} | (
            {"y_train": read_one_array(labels)} if labels else {}
        ), target
    chosen = {"y_train": content.pop(target)} if target in content and len(content) > 1 else {}
    if chosen:
        content = {name: array for name, array in content.items() if _key(name) != "y_train"}
    found = _by_key(list(content), path)
    if not {"X_train", "X_test"} & found.keys():
        others = [name for name in content if name not in found.values()]
        if others == ["arr_0", "arr_1"]:  # numpy.savez(path, X, y)
            found = {"X_train": "arr_0", "y_train": "arr_1"}
        elif len(others) == 1:
            found["X_train"] = others[0]
        else:
            raise ValueError(
                f"{path} holds {', '.join(content)}, and it is not clear which are the features. "
                "Name them X and y, or X_train, y_train, X_test and y_test."
            )
    parts = {key: content[name] for key, name in found.items()}
    return parts | chosen, None if chosen else target


def _table(
    parts: dict[str, Array], part: str, target: str | None, source: str
) -> tuple[Array, Array | None, tuple[str, ...] | None]:
    """The features, the targets and the features' names."""
    X, y, names = parts[f"X_{part}"], parts.get(f"y_{part}"), None
    if X.ndim == 0 or X.size == 0:
        raise ValueError(f"{source} is an empty set: its features have the shape {X.shape}.")
    if X.dtype.names:
        fields = list(X.dtype.names)
        if target is not None:
            y = X[fields.pop(_column(target, fields, source))]
        columns = [_numbers(X[field], f"The field {field!r} of {source}") for field in fields]
        names = tuple(
            field if block.shape[1] == 1 else f"{field}[{i}]"
            for field, block in zip(fields, columns, strict=True)
            for i in range(block.shape[1])
        )
        X = np.hstack(columns or [np.empty((len(X), 0))])
    else:
        X = _numbers(X, source)
        if target is not None:
            index = _column(target, X.shape[1], source)
            X, y = _without(X, index % X.shape[1]), X[:, index].copy()
    if X.shape[1] == 0:
        raise ValueError(f"{source} has no column besides the target.")
    return X, None if y is None else checked_targets(y, len(X), source), names


def _without(X: Array, column: int) -> Array:
    if spool.is_mapped(X) and column in (0, X.shape[1] - 1):
        return X[:, :-1] if column else X[:, 1:]
    shape = len(X), X.shape[1] - 1
    return spool.assembled(shape, X.dtype, lambda rows: np.delete(X[rows], column, axis=1))


def _numbers(array: Array, what: str) -> Array:
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"{what} holds values of type {array.dtype}, but features must be numbers."
        )
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _column(target: str, columns: list[str] | int, source: str) -> int:
    names, count = ([], columns) if isinstance(columns, int) else (columns, len(columns))
    if target in names:
        return names.index(target)
    if re.fullmatch(r"-?[0-9]{1,12}", target) and -count <= int(target) < count:
        return int(target) % count
    choices = f"one of {', '.join(names)}, or " if names else ""
    raise ValueError(
        f"{source} has no column {target!r}. Give {choices}an index from 0 to {count - 1}."
    )
