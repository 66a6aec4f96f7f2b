"""Trains on data that an engine cannot hold: it holds one window while the next is being loaded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import final

import numpy as np

from densekit._engines.base import Engine, host_bytes
from densekit._engines.feeding import Feed
from densekit._engines.forwarding import Forwarding
from densekit._io.spool import is_mapped
from densekit._plan.inputs import Dataset, DeviceArray, Order, Stretch
from densekit._plan.primitives import Plan
from densekit._plan.windows import Windows, arrays_of
from densekit._typing import Array

_HOST_BUDGET, _DEVICE_BUDGET = 512 << 20, 2 << 30
#: Left to itself, a GPU takes two windows of this size in all, unless two batches are larger.
_DEVICE_WINDOWS = 384 << 20
#: Under this size it is not worth asking a GPU whether the data fits.
_SMALL_BYTES = 64 << 20
#: Given a number's name and its value now, it returns the value before a checkpoint, if any.
Recall = Callable[[str, int], int]


def as_now(name: str, value: int) -> int:
    """The `Recall` of a run with no checkpoint."""
    return value


def _size(datasets: Sequence[Dataset]) -> int:
    return sum({id(a): a.nbytes for data in datasets for a in arrays_of(data)}.values())


def host_budget(
    datasets: Sequence[Dataset], cap: float | None, recall: Recall = as_now
) -> int | None:
    """The bytes for two windows, if the data is over its cap or is a file too large to cache."""
    if isinstance(datasets[0].X, DeviceArray):
        return None
    if cap is not None and _size(datasets) > cap:
        return int(cap)
    if not is_mapped(datasets[0].X):
        return None
    memory = recall("host memory", host_bytes())
    return _HOST_BUDGET if _size(datasets) > memory / 2 else None


def streamed(
    engine: Engine, datasets: Sequence[Dataset], cap: float | None, recall: Recall = as_now
) -> Engine:
    """The engine itself, if it can hold the data. The first data set is the one to train on."""
    budget = host_budget(datasets, cap, recall)
    asks = budget is None and engine.on_gpu and not isinstance(datasets[0].X, DeviceArray)
    if asks and (size := _size(datasets)) > _SMALL_BYTES:
        free = engine.free_bytes()
        # A power of two, so that the order of rows seldom depends on what else is on the GPU.
        chosen = min(_DEVICE_BUDGET, 1 << (free // 4).bit_length() >> 1) * (size > 0.75 * free)
        budget = recall(f"windows for {size} bytes", chosen) or None
        return engine if budget is None else Streamed(engine, budget, _DEVICE_WINDOWS)
    return engine if budget is None else Streamed(engine, budget)


@final
class Streamed(Forwarding):
    """Rows to score are read from the host, a piece at a time, as for any prediction."""

    def __init__(self, inner: Engine, budget: int, preferred: int | None = None) -> None:
        super().__init__(inner)
        self._budget, self._preferred, self.queues = budget, preferred or budget, inner.queues
        self._windows: Windows | None = None
        self._given: Order | None = None
        self._sorted: tuple[Array, Array] | None = None

    @contextmanager
    def holding(self, *datasets: Dataset) -> Iterator[None]:
        self._windows = None
        #: Waits for the window that was started last.
        self._finish: Callable[[], Array] = partial(np.empty, 0)
        self._in_use: list[tuple[Dataset, ExitStack]] = []
        with (
            closing(self.inner.loader()) as self._loader,
            closing(Feed(self._loader)) as self._feed,
        ):
            try:
                yield
            finally:
                self._release()

    def _train(self, plan: Plan, data: Dataset, stretch: Stretch) -> Array:
        return self.start(plan, data, [stretch])()

    def start(self, plan: Plan, data: Dataset, stretches: Sequence[Stretch]) -> Callable[[], Array]:
        """Returns while at most one window is still training."""
        waits = []
        for stretch in stretches:
            windows, done = self._cut(plan, data, stretch.order), 0
            steps = windows.size * stretch.order.steps // plan.batch
            while done < len(stretch.rates):
                number, first = divmod(stretch.first + done, steps)
                rates = stretch.rates[done : done + steps - first]
                some = replace(stretch, first=first, rates=rates)
                waits.append(self._start_within(windows, number, plan, some))
                done += len(rates)
        self.name = self.inner.name
        return lambda: np.concatenate([finish() for finish in waits])

    def _start_within(
        self, windows: Windows, number: int, plan: Plan, steps: Stretch
    ) -> Callable[[], Array]:
        window, part = self._feed.take(windows, number)
        own = replace(steps, order=window.order)
        if not self.queues:
            self._feed.request(number + 1)
            with self._loader.using(part):
                (losses,) = self.inner.train(plan, part, [own])
            return lambda: losses
        if not self._in_use or self._in_use[-1][0] is not part:
            stack = ExitStack()
            stack.enter_context(self._loader.using(part))
            self._in_use.append((part, stack))
        before, self._finish = self._finish, self.inner.start(plan, part, [own])
        before()
        self._release(keep=1)
        self._feed.request(number + 1)  # whose slot is now free
        return self._finish

    def _release(self, keep: int = 0) -> None:
        while len(self._in_use) > keep:
            self._in_use.pop(0)[1].close()

    def _cut(self, plan: Plan, data: Dataset, order: Order) -> Windows:
        given = self._given
        if self._windows and given and self._windows.data is data and _same(given, order):
            return self._windows
        row_bytes, self._given = _size([data]) / len(data), order
        if not (batches := int(self._budget / 2 / row_bytes) // plan.batch):
            raise ValueError(
                f"Two batches of the data take {2 * row_bytes * plan.batch:,.0f} bytes, but the "
                f"limit is {self._budget:,}. Raise max_data_memory, or use a smaller batch."
            )
        batches = min(batches, max(1, int(self._preferred / 2 / row_bytes) // plan.batch))
        if order.key is not None and order.rows is not None:
            if self._sorted is None or self._sorted[0] is not order.rows:
                self._sorted = order.rows, np.sort(order.rows)
            order = replace(order, rows=self._sorted[1])
        self._windows = Windows(data, order, batches * plan.batch // order.steps)
        return self._windows


def _same(one: Order, other: Order) -> bool:
    return one.rows is other.rows and (one.count, one.key) == (other.count, other.key)
