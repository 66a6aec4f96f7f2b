"""Reads LIBSVM files, through scikit-learn. A feature's name is its index in the file."""

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from densekit._io import limits
from densekit._io.tables import values
from densekit._io.tables.evidence import is_whole
from densekit._io.tables.names import folded
from densekit._io.tables.source import PIECE_CELLS, Table, piece_rows, shown
from densekit._io.tables.text import Text
from densekit._typing import Array

TARGET = "label"
MOST_FRAME_INDEX = 1000  # a file with a higher one stays sparse

Piece = tuple[sparse.csr_array, Array]


def read(text: Text, kinds: Mapping[str, str]) -> Table:
    pieces = list(_pieces(text))
    layout = _layout(iter(pieces), text, kinds)
    for matrix, _ in pieces:
        matrix.resize(matrix.shape[0], layout.width)
    matrices, labels = zip(*pieces, strict=True)
    limits.check_cells(sum(map(len, labels)), len(layout.columns), text.path)
    return layout.table(sparse.vstack(matrices, "csr"), np.concatenate(labels), text.notes)


def stream(text: Text, kinds: Mapping[str, str]) -> Iterator[Table]:
    layout, notes = _layout(_pieces(text), text, kinds), text.notes
    for matrix, labels in _pieces(text):
        matrix.resize(matrix.shape[0], layout.width)
        yield layout.table(matrix, labels, notes)
        notes = []


@dataclass(frozen=True)
class _Layout:
    """`columns` are the indices that a frame holds. With none, the features stay a matrix."""

    width: int
    columns: range
    whole_labels: bool
    kinds: Mapping[str, str]
    description: str

    def table(self, matrix: sparse.csr_array, labels: Array, notes: list[str]) -> Table:
        dense = matrix[:, self.columns.start : self.columns.stop].toarray()
        frame = pd.DataFrame(dense, columns=list(map(str, self.columns)), copy=False)
        label = pd.Series(labels.astype(np.int64) if self.whole_labels else labels, name=TARGET)
        frame = pd.concat([frame, label], axis=1)
        for name in frame:
            if self.kinds.get(name) == "text":
                frame[name] = values.as_text(frame[name])
        features = None if self.columns else matrix
        return Table(frame, list(notes), self.description, target=TARGET, matrix=features)


def _layout(pieces: Iterator[Piece], text: Text, kinds: Mapping[str, str]) -> _Layout:
    """A file leaves out zeros, so an index that `kinds` names is a column even if it is absent."""
    rows, lowest, highest, whole = 0, 1, 1, True
    for matrix, labels in pieces:
        rows, whole = rows + len(labels), whole and is_whole(labels)
        lowest = int(matrix.indices.min(initial=lowest))
        highest = int(matrix.indices.max(initial=highest))
    if not rows:
        raise ValueError(f"{text.path} has no rows of data.")
    wanted = [int(name) for name in kinds if re.fullmatch("[0-9]{1,5}", name)]
    lowest, last = min([lowest, *wanted]), max(wanted, default=0)
    if highest <= MOST_FRAME_INDEX:
        last = max(last, highest)
    columns = range(lowest, last + 1) if last else range(0)
    kinds = {folded(name): kind for name, kind in kinds.items()}
    return _Layout(max(highest, last) + 1, columns, whole, kinds, text.describe("LIBSVM"))


def _pieces(text: Text) -> Iterator[Piece]:
    block: list[str] = []
    first, size, most = 1, 0, piece_rows(MOST_FRAME_INDEX // 10)
    for line in text.lines():
        block.append(line.strip())
        if (size := size + len(line)) > 10 * PIECE_CELLS or len(block) == most:
            yield from _parsed(block, first, text)
            block, first, size = [], first + len(block), 0
    yield from _parsed(block, first, text)


def _parsed(lines: list[str], first: int, text: Text) -> list[Piece]:
    """The lines as one piece, or as none if they hold no row. Halving finds a bad line."""
    most = limits.MOST_LIBSVM_INDEX
    try:
        matrix, labels = load_svmlight_file(io.BytesIO("\n".join(lines).encode()), zero_based=True)
        if matrix.shape[1] <= most + 1:
            return [(sparse.csr_array(matrix), labels)] if len(labels) else []
        raise OverflowError
    except OverflowError:
        cause = f"has an index above the limit of {most:,}"
    except (ValueError, IndexError):
        cause = "is not one label and then index:value pairs in rising order"
    if half := len(lines) // 2:
        return _parsed(lines[:half], first, text) + _parsed(lines[half:], first + half, text)
    raise ValueError(f"Line {first:,} of {text.path} {cause}: {shown(lines[0])}.")
