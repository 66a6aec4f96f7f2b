"""Hands batches to the workers of a Dask cluster, and hands out again those that are lost.

Each worker gets a copy of the data for itself, and tasks that only it may run. Dask would drop the
spare copies of data that is broadcast, and cannot restore it once its last holder has died.
"""

import pickle
import sys
import time
from collections import Counter, deque
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from joblib import parallel

from densekit._engines.base import DeviceError
from densekit._models.search import worker

#: A GPU needs many fits to be busy. A CPU's batches are short, so that little is lost with one.
_MOST_FOR_A_GPU, _MOST_FOR_A_THREAD = 1024, 16
#: Work that so many workers have died on is taken to be what kills them.
_MOST_LOSSES = 4
#: The seconds between looks at which workers there are.
_LOOK_SECONDS = 0.5


def dask_backend() -> Any:
    """joblib's backend, if that is Dask and this is not already one of its tasks."""
    backend, module = parallel.get_active_backend()[0], sys.modules.get("joblib._dask")
    if not isinstance(backend, getattr(module, "DaskDistributedBackend", ())):
        return None
    from distributed.worker import thread_state

    return None if hasattr(thread_state, "execution_state") else backend


@dataclass
class _Worker:
    address: str
    threads: int
    parcel: Any
    #: Its task in hand, which is to describe itself until it has `equipment`.
    future: Any
    batch: list[Hashable] = field(default_factory=list)
    equipment: worker.Equipment | None = None
    turn: int = -1

    @property
    def gpus(self) -> Hashable:
        """Equal for workers that see the same GPUs."""
        return self.address.rpartition(":")[0], self.equipment


class Farm:
    def __init__(
        self, backend: Any, work: worker.Work, items: Sequence[Hashable], *, wants_gpu: bool
    ) -> None:
        self._backend, self._client, self._wants_gpu = backend, backend.client, wants_gpu
        self._parcel, self._left, self._total = worker.pack(work), deque(items), len(items)
        self._workers: dict[str, _Worker] = {}
        #: For each item. Under None, those lost with no batch since a worker last started well.
        self._losses: Counter[Hashable] = Counter()

    def results(self) -> Generator[Any, None, None]:
        """What the work gives for each batch, as they end. Closing it stops the workers."""
        try:
            while self._left or any(one.batch for one in self._workers.values()):
                self._hand_out()
                for one in self._wait():
                    yield from self._collect(one)
        finally:
            for one in self._workers.values():
                self._release(one)

    def _hand_out(self) -> None:
        if not (alive := self._client.nthreads()):
            self._backend.effective_n_jobs(-1)  # waits for a worker, for as long as joblib was told
        for address in self._workers.keys() - alive.keys():
            self._lose(self._workers[address])
        for one in self._workers.values():
            if one.future is None and self._left:
                one.batch = [self._left.popleft() for _ in range(self._share(one, len(alive)))]
                arguments = one.parcel, one.batch, one.threads, one.turn
                one.future = self._submit(one.address, worker.run, *arguments)
        idle = sum(not one.batch for one in self._workers.values())
        for address in sorted(alive.keys() - self._workers.keys())[
            : max(0, len(self._left) - idle)
        ]:
            self._welcome(address, alive[address])

    def _share(self, one: _Worker, workers: int) -> int:
        left = len(self._left)
        if one.equipment and one.equipment.has_gpu:
            return min(left, _MOST_FOR_A_GPU, -(-self._total // workers))
        # They shrink toward the end, so that the workers finish together.
        return min(left, _MOST_FOR_A_THREAD * one.threads, max(one.threads, left // (2 * workers)))

    def _submit(self, address: str, *call: Any) -> Any:
        return self._client.submit(*call, workers=[address], pure=False)

    def _welcome(self, address: str, threads: int) -> None:
        try:
            (parcel,) = self._client.scatter([self._parcel], [address], hash=False, timeout=2)
        except OSError as error:
            self._count_loss([None], error)
            return
        future = self._submit(address, worker.describe, parcel, self._wants_gpu)
        self._workers[address] = _Worker(address, threads, parcel, future)

    def _wait(self) -> list[_Worker]:
        from distributed import wait

        busy = [one for one in self._workers.values() if one.future is not None]
        if not busy:
            time.sleep(_LOOK_SECONDS)
            return []
        with suppress(TimeoutError, CancelledError):
            wait([one.future for one in busy], _LOOK_SECONDS, "FIRST_COMPLETED")
        return [one for one in busy if one.future.done()]

    def _collect(self, one: _Worker) -> Generator[Any, None, None]:
        from distributed import KilledWorker

        try:
            answer = one.future.result()
        except (CancelledError, KilledWorker):
            self._lose(one)
            return
        one.future.release()  # a timeout's traceback may hold it until garbage is collected
        one.future, one.batch = None, []
        if one.equipment is None:
            one.equipment, self._losses[None] = answer, 0
            taken = {other.turn for other in self._workers.values() if other.gpus == one.gpus}
            one.turn = next(turn for turn in count() if turn not in taken)
            return
        result, caught = pickle.loads(answer)
        yield result
        for warning in caught:
            warning.issue()

    def _lose(self, one: _Worker) -> None:
        self._release(self._workers.pop(one.address))
        self._left.extendleft(reversed(one.batch))
        if one.future is not None:
            self._count_loss(one.batch or [None])

    def _count_loss(self, items: Sequence[Hashable], cause: Exception | None = None) -> None:
        self._losses.update(items)
        if max(self._losses[item] for item in items) >= _MOST_LOSSES:
            raise DeviceError(
                f"{_MOST_LOSSES} Dask workers were lost on the same part of the search. Their logs "
                "say why. Each needs memory for at least three copies of the data."
            ) from cause

    @staticmethod
    def _release(one: _Worker) -> None:
        """Dask cancels a task, and frees data, that no client wants."""
        for future in (one.future, one.parcel):
            if future is not None:
                future.release()
