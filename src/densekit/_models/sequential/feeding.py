"""The batches of an epoch: from arrays, or from an iterable."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from densekit._models.sequential.objectives import Objective
from densekit._models.sequential.samples import Samples, as_array, classes_of
from densekit._plan.inputs import Dataset

#: Makes samples of x, y, sample weights and a mask.
Reader = Callable[[Any, Any, Any, Any], Samples]
#: Samples, and how many of them make a batch.
Run = tuple[Samples, int]
#: Consecutive batches of one shape are joined, up to this many or this much.
_MOST_BATCHES, _MOST_BYTES = 64, 16 << 20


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


class Batches:
    """An iterable of batches. It starts again when it ends, unless it is an iterator."""

    def __init__(self, source: Iterable[Any], read: Reader, steps: int | None) -> None:
        if not isinstance(source, Iterable) and not hasattr(source, "__getitem__"):
            raise ValueError(f"x must be an array, or an iterable of batches, not {source!r}.")
        self._source, self._read, self._steps = source, read, steps
        rest = self._start()
        if (first := next(rest, None)) is None:
            raise ValueError("The iterable has no batches.")
        self.first, self._rest = first, chain[Samples]([first], rest)

    def _start(self) -> Iterator[Samples]:
        source: Any = self._source
        if not isinstance(source, Iterable) and hasattr(source, "__len__"):
            source = map(source.__getitem__, range(len(source)))
        return (self._read(*four_parts(batch, "Each batch")) for batch in source)

    def _forever(self) -> Iterator[Samples]:
        while True:
            yield from self._rest
            self._rest = chain(self._start())
            if (first := next(self._rest, None)) is None:
                return
            self._rest = chain([first], self._rest)

    def epoch(self, *, joined: bool) -> Iterator[Run]:
        batches = self._rest if self._steps is None else islice(self._forever(), self._steps)
        waiting: list[Samples] = []
        for samples in batches:
            if waiting and _form(samples) != _form(waiting[0]):
                yield _joined(waiting)
            if not joined or not isinstance(samples.data.X, np.ndarray):
                yield samples, samples.count
                continue
            waiting.append(_copied(samples))
            if len(waiting) >= min(_MOST_BATCHES, _MOST_BYTES / samples.data.X.nbytes):
                yield _joined(waiting)
        if waiting:
            yield _joined(waiting)
        if self._steps is None:
            self._rest = chain(self._lazily())

    def _lazily(self) -> Iterator[Samples]:
        yield from self._start()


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
    run = _with(waiting[0], waiting[0].count * len(waiting), arrays), waiting[0].count
    waiting.clear()
    return run
