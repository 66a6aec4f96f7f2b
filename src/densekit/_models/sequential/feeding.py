"""The batches of an epoch: from arrays, or from an iterable."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from densekit._engines import ranks
from densekit._models.sequential.objectives import Objective
from densekit._models.sequential.samples import Samples, as_array, classes_of
from densekit._plan.inputs import Dataset

#: Makes samples of x, y, sample weights and a mask.
Reader = Callable[[Any, Any, Any, Any], Samples]
#: Consecutive batches of one shape are joined, up to this many or this much.
_MOST_BATCHES, _MOST_BYTES = 64, 16 << 20


class Run(NamedTuple):
    """Some steps of a pass over samples, `batch` at a time."""

    samples: Samples
    batch: int
    steps: range
    shuffled: bool = False


def is_feed(x: Any) -> bool:
    """Whether it gives batches, rather than being an array."""
    if isinstance(x, tuple | list):
        return bool(x) and isinstance(x[0], tuple | list) and any(hasattr(p, "shape") for p in x[0])
    return not hasattr(x, "shape") and (isinstance(x, Iterable) or hasattr(x, "__getitem__"))


def four_parts(batch: Any, what: str) -> tuple[Any, Any, Any, Any]:
    if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
        raise ValueError(
            f"{what} must be (x, y), (x, y, sample_weight) or (x, y, sample_weight, mask), not "
            f"a {type(batch).__name__}"
            + (f" of {len(batch)}." if hasattr(batch, "__len__") else ".")
        )
    padded: list[Any] = list(batch) + [None] * 2
    return padded[0], padded[1], padded[2], padded[3]


def split(
    read: Reader, read_held: Reader, given: tuple[Any, ...], share: float
) -> tuple[Samples, Samples]:
    """The first samples, and the last `share` of them."""
    whole = read(*given)
    cut = int(whole.count * (1 - share))
    if not 0 < cut < whole.count:
        raise ValueError(
            f"validation_split={share} of {whole.count} samples leaves none to "
            f"{'validate' if cut else 'train'} on."
        )
    arrays: list[Any] = [part if part is None else as_array(part) for part in given]
    arrays[2] = given[2] if given[2] is None or np.ndim(given[2]) > 1 else arrays[2][:, 0]
    first, last = (
        [a if a is None else a[span] for a in arrays] for span in (slice(cut), slice(cut, None))
    )
    return read(*first), read_held(*last)


def warn_of_held_classes(objective: Objective, training: Samples, held: Samples) -> None:
    assert training.y is not None
    if objective.targets == "values" or (objective.targets == "binary" and training.y.shape[1] > 1):
        return
    seen, wanted = (
        set(classes_of(s.y if s.present is None else s.y[s.present]).tolist())
        for s in (training, held)
        if s.y is not None
    )
    if unseen := sorted(wanted - seen):
        warnings.warn(
            f"validation_split takes the last samples, so the classes {unseen[:10]} are held out "
            "whole and are never trained on. Shuffle the data first.",
            stacklevel=3,
        )


class Arrays:
    """An epoch is one pass over the samples or, with `steps`, goes on where the last one ended."""

    def __init__(self, samples: Samples, batch: int, steps: int | None, *, shuffle: bool) -> None:
        self.first, self.held, count = samples, [samples], ranks.current().summed(samples.count)
        self.batch, self._shuffle, self._next = min(batch, count), shuffle, 0
        self._whole = -(-count // self.batch)
        self.steps: int | None = steps or self._whole
        #: An epoch's work, in passes over `first`.
        self.passes = (steps or self._whole) / self._whole

    def epoch(self, *, joined: bool) -> Iterator[Run]:
        left = self.steps
        while left:
            steps = range(self._next, min(self._next + left, self._whole))
            left, self._next = left - len(steps), steps.stop % self._whole
            yield Run(self.first, self.batch, steps, self._shuffle)


class Batches:
    """An iterable of batches. It starts again when it ends, unless it is an iterator."""

    def __init__(self, source: Any, read: Reader, steps: int | None) -> None:
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise ValueError(f"x must be an array, or an iterable of batches, not {source!r}.")
        ranks.current().refuse("An iterable of batches")
        self._source, self._read, self.steps, self.held = source, read, steps, list[Samples]()
        self.passes = float(steps or (len(source) if hasattr(source, "__len__") else 1000))
        rest = self._pass()
        if (first := next(rest, None)) is None:
            raise ValueError("The iterable has no batches.")
        self.first = first
        self._rest: Iterator[Samples] = chain([first], rest)

    def _pass(self) -> Iterator[Samples]:
        for batch in each_batch(self._source):
            yield self._read(*four_parts(batch, "Each batch"))
        if hasattr(self._source, "on_epoch_end"):  # as Keras's loaders do, to shuffle
            self._source.on_epoch_end()

    def _next(self) -> Samples | None:
        if (samples := next(self._rest, None)) is None:
            self._rest = self._pass()
            return next(self._rest, None) if self.steps else None
        return samples

    def epoch(self, *, joined: bool) -> Iterator[Run]:
        waiting: list[Samples] = []
        for samples in islice(iter(self._next, None), self.steps):
            if waiting and _form(samples) != _form(waiting[0]):
                yield _joined(waiting)
            if not isinstance(samples.data.X, np.ndarray):
                yield Run(samples, samples.count, range(1))
                continue
            waiting.append(_copied(samples))
            if not joined or len(waiting) >= min(
                _MOST_BATCHES, _MOST_BYTES / samples.data.X.nbytes
            ):
                yield _joined(waiting)
        if waiting:
            yield _joined(waiting)


def each_batch(source: Any) -> Iterable[Any]:
    by_index = not isinstance(source, Iterable) and hasattr(source, "__len__")
    return map(source.__getitem__, range(len(source))) if by_index else source


def collected(source: Any, read: Reader, steps: int | None) -> list[Samples]:
    return [run.samples for run in Batches(source, read, steps).epoch(joined=True)]


def _arrays(samples: Samples) -> list[Any]:
    data = samples.data
    return [data.X, data.y, data.weights, data.mask, samples.y]


def _with(samples: Samples, count: int, arrays: list[Any]) -> Samples:
    X, y, weights, mask, given = arrays
    return replace(samples, data=Dataset(X, y, weights, mask=mask), count=count, y=given)


def _copied(samples: Samples) -> Samples:
    """A loader may fill the same arrays with its next batch."""
    return _with(samples, samples.count, [a if a is None else a.copy() for a in _arrays(samples)])


def _form(samples: Samples) -> list[Any]:
    return [samples.count, *(a is None or (type(a), a.shape, a.dtype) for a in _arrays(samples))]


def _joined(waiting: list[Samples]) -> Run:
    """One run of those batches, which are taken out of the list."""
    columns = zip(*map(_arrays, waiting), strict=True)
    arrays = [parts[0] if parts[0] is None else np.concatenate(parts) for parts in columns]
    batch, count = waiting[0].count, len(waiting)
    run = Run(_with(waiting[0], batch * count, arrays), batch, range(count))
    waiting.clear()
    return run
