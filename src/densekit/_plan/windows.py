"""A pass over more rows than an engine holds, as windows that it holds one at a time.

A keyed pass is cut into runs of neighbouring samples, which are quick to read. The key shuffles the
runs among the windows, and then the samples within each. Any other pass keeps its exact order.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from densekit._math.random import draw_64, permute
from densekit._plan.inputs import Dataset, Order
from densekit._typing import Array

#: A window mixes about this many runs, so that sorted data is still well shuffled.
_RUNS = 128


def arrays_of(data: Dataset) -> list[Array]:
    """Those that grow with its rows, and are in host memory."""
    X = [data.X.data, data.X.indices, data.X.indptr] if sparse.issparse(data.X) else [data.X]
    return [a for a in (*X, data.y, data.weights, data.mask) if isinstance(a, np.ndarray)]


@dataclass(frozen=True, eq=False)
class Window:
    """Some `samples` of the data, each of `steps` rows, in the order that they are stored in."""

    data: Dataset
    samples: Array
    steps: int
    key: int | None

    @property
    def order(self) -> Order:
        return Order(len(self.samples) * self.steps, key=self.key, steps=self.steps)

    def rows(self, array: Any) -> Array:
        """Those of an array that has one or several for each sample."""
        each = array.shape[0] * self.steps // len(self.data)
        return (
            self.samples if each == 1 else (self.samples[:, None] * each + np.arange(each)).ravel()
        )

    def dataset(self, X: Any = None) -> Dataset:
        """A copy of its part of the data, or of all but the features if those are given."""
        names = ("y", "weights", "mask") if X is not None else ("X", "y", "weights", "mask")
        given = {name: getattr(self.data, name) for name in names}
        taken = {name: a[self.rows(a)] for name, a in given.items() if a is not None}
        return replace(self.data, **{"X": X, "is_window": True} | taken)


@dataclass(frozen=True, eq=False)
class Windows:
    """Each but the last has `size` samples. With a key, `order.rows` should be sorted."""

    data: Dataset
    order: Order
    size: int

    @property
    def _samples(self) -> int:
        return self.order.count // self.order.steps

    def __len__(self) -> int:
        return -(-self._samples // self.size)

    @cached_property
    def _runs(self) -> tuple[Array, Array]:
        """For each run in its turn: where it ends in the pass, and how far it has been moved."""
        assert self.order.key is not None
        length = max(1, self.size // _RUNS)
        count = -(-self._samples // length)
        starts = permute(np.arange(count), count, self.order.key).astype(np.int64) * length
        sizes = np.minimum(length, self._samples - starts)
        ends = sizes.cumsum()
        return ends, starts - (ends - sizes)

    def __getitem__(self, number: int) -> Window:
        order, first, key = self.order, number * self.size, None
        places = np.arange(first, min(first + self.size, self._samples))
        if order.key is not None:
            ends, moves = self._runs
            places += np.repeat(
                moves, np.diff(ends.clip(first, first + len(places)), prepend=first)
            )
            key = draw_64(order.key, number, 0)
        return Window(
            self.data, places if order.rows is None else order.rows[places], order.steps, key
        )
