"""A table's target: what task it sets, and how another file's labels match it."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from densekit._cli.data import holds_classes
from densekit._io.datasets import checked_targets, read_one_array
from densekit._io.limits import MOST_CLASSES
from densekit._io.tables.reading import Options, is_table, read
from densekit._io.tables.source import counted
from densekit._typing import Array

#: Text is taken for an identifier if it has more values than this, and most rows have their own.
_SURELY_CLASSES = 20


def from_file(path: Path, rows: int, source: str) -> pd.Series:
    """The targets that `--labels` names: an array, or a table of one column."""
    if is_table(path):
        frame = read(path, Options()).frame
        if len(frame) == rows - 1:  # a first label that is a word can pass for a name
            frame = read(path, Options(header=False)).frame
    else:
        frame = pd.DataFrame(checked_targets(read_one_array(path), rows, source))
    if frame.shape != (rows, 1):
        raise ValueError(
            f"{source} needs {rows:,} targets in one column, but {path} has "
            f"{counted(len(frame), 'row')} of {counted(frame.shape[1], 'column')}."
        )
    return frame.iloc[:, 0].rename(path.name)


def present(column: pd.Series) -> tuple[Array, Array]:
    """Which rows have a target, and those targets: text, booleans, integers or floats."""
    if column.dtype.kind in "mM":
        raise ValueError(f"The target {column.name!r} holds dates, but must be labels or numbers.")
    known = column.notna().to_numpy()
    values = column[known]
    if values.dtype.kind not in "biuf":
        values = values.astype(object).infer_objects()
    if values.dtype.kind not in "biuf":
        return known, values.to_numpy(dtype=str)
    y = values.to_numpy(dtype=getattr(values.dtype, "numpy_dtype", values.dtype))
    if not np.isfinite(y).all():
        row = np.flatnonzero(known)[np.isinf(y).argmax()]
        raise ValueError(f"The target {column.name!r} is infinite in row {row + 1:,} of the data.")
    whole = y.dtype.kind == "f" and (y == np.round(y)).all() and (np.abs(y) <= 2**53).all()
    return known, y.astype(np.int64) if whole else y


def dropped(rows: int, source: str) -> list[str]:
    return [
        f"Dropped {counted(rows, 'row')} of {source} with no target (empty, NA or the like)."
    ] * bool(rows)


def settled(y: Array, name: str, task: str) -> tuple[Array, Array | None, str]:
    """The targets to fit, their classes if they are labels, and a sentence on that decision."""
    if not len(y):
        raise ValueError(f"The target {name!r} is missing in every row.")
    if task == "classification" and y.dtype.kind == "U":  # it was read as text, to keep all labels
        y = _as_integers(y)
    values, text = np.unique(y), y.dtype.kind == "U"
    some = ", ".join(repr(value)[:60] for value in values[:5].tolist())
    some += f" and {len(values) - 5:,} more" * (len(values) > 5)
    if len(values) == 1:
        raise ValueError(f"The target {name!r} is {some} in every row: there is nothing to learn.")
    if task == "regression" and text:
        raise ValueError(f"--task regression needs numbers, but {name!r} holds text: {some}.")
    if task == "regression" or (task == "auto" and not holds_classes(y)):
        span = f"numbers from {values[0]:g} to {values[-1]:g}"
        return y.astype(np.float64), None, f"Target {name!r}: regression, of {span}."
    if task == "auto" and text and len(values) > max(_SURELY_CLASSES, len(y) / 2):
        raise ValueError(
            f"The target {name!r} looks like an identifier or free text: its {len(y):,} rows have "
            f"{len(values):,} values, such as {values[0].item()[:60]!r}. Choose another --target "
            "or, if these are "
            "classes, add --task classification."
        )
    if len(values) > MOST_CLASSES:
        raise ValueError(
            f"The target {name!r} has {len(values):,} classes, but the most is {MOST_CLASSES:,}."
        )
    if y.dtype.kind == "f":  # scikit-learn refuses fractions as labels
        y = np.array([_written(value) for value in y.tolist()])
    ordered = task == "auto" and y.dtype.kind in "iu" and len(values) > 2
    hint = " Add --task regression if they are amounts." * ordered
    return y, np.unique(y), f"Target {name!r}: classification, with the labels {some}.{hint}"


def _as_integers(labels: Array) -> Array:
    """Unless that would change how any is written."""
    with suppress(ValueError, OverflowError):
        if ((numbers := labels.astype(np.int64)).astype(str) == labels).all():
            return numbers
    return labels


def _written(label: object) -> str:
    return str(label).removesuffix(".0") if isinstance(label, float) else str(label)


def _loosely(label: object) -> str | float:
    text = str(label).strip().removesuffix(".").casefold()
    with suppress(ValueError):
        return float({"false": "0", "true": "1"}.get(text, text))
    return text


def _matched(y: Array, classes: Array, source: str) -> tuple[Array, list[str]]:
    """The labels, spelt as the classes are, and a note if that took more than a change of type.

    A label that is no class matches the only one from which it differs by a final dot, by letter
    case, or by how a number is written. Others stay as they are, as text.
    """
    exact = {_written(label): label for label in classes.tolist()}
    loose: dict[str | float, list[object]] = {}
    for label in classes.tolist():
        loose.setdefault(_loosely(label), []).append(label)
    values, inverse = np.unique(y, return_inverse=True)
    spelt, changed = [], []
    for text in map(_written, values.tolist()):
        if text not in exact and len(near := loose.get(_loosely(text), [])) == 1:
            exact[text] = near[0]
            changed.append(text)
        spelt.append(exact.get(text, text))
    notes = []
    if changed:
        dots = all(text.endswith(".") for text in changed)
        pairs = ", ".join(f"{text!r} is {exact[text]!r}" for text in changed[:3])
        how = "end in a dot" if dots else "are spelt another way"
        notes.append(f"Labels in {source} {how}, and were matched to the training's: {pairs}.")
    mixed = len(set(map(type, spelt))) > 1
    return np.array(spelt, dtype=object if mixed else None)[inverse], notes


def for_scoring(
    column: pd.Series, classes: Array | None, source: str
) -> tuple[Array, Array, list[str]]:
    """Which rows have a target, those targets as a model would give them, and notes on both."""
    known, y = present(column)
    if not len(y):
        raise ValueError(f"The target {column.name!r} is missing in every row of {source}.")
    notes = dropped(len(known) - len(y), source)
    if classes is not None:
        y, spelling = _matched(y, classes, source)
        notes += spelling
    elif y.dtype.kind == "U":
        raise ValueError(f"The targets of {source} are text, but the model predicts numbers.")
    return known, y, notes
