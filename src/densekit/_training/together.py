"""Runs many fits at once: in batches on a GPU, and over threads on the CPU.

A fit is a generator. It prepares, yields the jobs that need an engine, and is resumed to finish.
"""

import threading
import time
import warnings
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import (
    FIRST_COMPLETED,
    CancelledError,
    Future,
    ThreadPoolExecutor,
    as_completed,
    wait,
)
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from scipy import sparse

from densekit._engines import select
from densekit._engines.base import Engine
from densekit._engines.cpu.threads import usable_threads
from densekit._plan.inputs import DeviceArray
from densekit._plan.network import Architecture
from densekit._training.checkpoints import Page, current_page
from densekit._training.fingerprints import digest
from densekit._training.loop import Ending, Loop
from densekit._training.rounds import run_loops
from densekit._training.signals import are_heard
from densekit._training.spreading import spread

#: Jobs wait for a GPU until they hold this much of the host's memory. Then they run, as a wave.
_WAVE_BYTES = 2 << 30


@dataclass(eq=False)
class Job:
    """Work for an engine, on a device and in a precision that `select.resolve` has settled."""

    network: Architecture
    device: str
    precision: str
    work: Loop | Callable[[Engine], None]
    #: The size of each array that waits with it, by identity.
    holds: dict[int, int] | None = None
    #: Whether any of the machine's GPUs may run it.
    movable: bool = False
    #: What ran it, its share of the time, and why it failed.
    engine: str = ""
    seconds: float = 0.0
    error: Exception | None = None

    @property
    def kind(self) -> Hashable:
        """Jobs of one kind can be one batch."""
        if not isinstance(self.work, Loop):
            return self
        X = self.work.data.X
        # A GPU's array has a layout of its own, for which kernels may be specialised.
        form = X if isinstance(X, DeviceArray) else (X.dtype, sparse.issparse(X))
        return self.device, self.movable, self.precision, self.work.plan, form

    def check_checkpoint(self) -> None:
        """Its arguments are known to be the same, but "auto" may have been settled another way."""
        if not isinstance(loop := self.work, Loop):
            if current_page():
                message = 'solver="lbfgs" cannot be saved in mid-fit, and would start again.'
                warnings.warn(message, stacklevel=1)
        elif loop.page:
            conditions = {"the device": self.device.split(":")[0], "the precision": self.precision}
            conditions |= {"the rows": str(loop.rows), "the layers": str(self.network.widths)}
            weights = digest(loop.state.parameters if loop.warm else None)
            loop.page.require(conditions | {"the starting weights": weights})


Result = TypeVar("Result")
Fit = Generator[list[Job], None, Result]
Task = Fit[Any]
Opener = Callable[[Architecture, str, str], AbstractContextManager[Engine]]


def run_alone(task: Fit[Result], opened: Opener) -> Result:
    """Runs one fit, which Ctrl-C ends early. A lone job gets its engine from `opened`."""
    jobs = next(task)
    while True:
        if len(jobs) == 1:
            jobs[0].check_checkpoint()
            with opened(jobs[0].network, jobs[0].device, jobs[0].precision) as engine:
                _perform(engine, jobs)
        else:
            try:
                run_together([(given for given in [jobs])])
            except KeyboardInterrupt:
                if (
                    current_page()
                    or are_heard()
                    or not all(isinstance(job.work, Loop) for job in jobs)
                ):
                    raise
        for job in jobs:
            if isinstance(job.work, Loop) and job.work.ending is None:
                job.work.ending = Ending.INTERRUPTED
        try:
            jobs = next(task)
        except StopIteration as end:
            return end.value


def placed(task: Task, page: Page | None, *, movable: bool) -> Task:
    """The task, with its loops' pages under `page`, however it is interleaved with others.

    If `movable`, its jobs may leave the GPU that they were given for another.
    """
    error: Exception | None = None
    while True:
        try:
            with page.opened() if page else nullcontext():
                jobs = task.throw(error) if error else next(task)
        except StopIteration:
            return
        for job in jobs:
            job.movable = movable
        try:
            error = None
            yield jobs
        except Exception as thrown:
            error = thrown


def run_together(
    tasks: Iterable[Task], threads: int | None = None, halt: threading.Event | None = None
) -> None:
    """Advances the tasks on this thread, taking each only when there is room for its jobs.

    A job's exception is thrown into its task. One that escapes a task, or Ctrl-C, ends them all.
    So does `halt`, with a `CancelledError`. It is set on return.
    """
    threads = threads or usable_threads()
    with ThreadPoolExecutor(threads) as pool:
        queues = _Queues(pool, threads, halt or threading.Event())
        try:
            for task in tasks:
                queues.advance(task)
                while queues.are_full():
                    queues.work()
            while queues.tasks:
                queues.work()
        finally:
            queues.halt.set()


def _perform(engine: Engine, jobs: Sequence[Job], halt: threading.Event | None = None) -> bool:
    """Runs jobs of one kind. False if that was cut short."""
    start, work, whole = time.perf_counter(), jobs[0].work, True
    if isinstance(work, Loop):
        engine.require_room(work.state.slots.shape[1])
        whole = run_loops(engine, [job.work for job in jobs if isinstance(job.work, Loop)], halt)
    else:
        work(engine)
    for job in jobs:
        job.engine, job.seconds = engine.name, (time.perf_counter() - start) / len(jobs)
    return whole


def _submitted(pool: ThreadPoolExecutor, *call: Any) -> Future[None]:
    """A pool that is interrupted as it starts a thread would not wait for that one to save."""
    page = current_page()
    with page.signals.deferred() if page else nullcontext():
        return pool.submit(*call)


class _Queues:
    def __init__(self, pool: ThreadPoolExecutor, threads: int, halt: threading.Event) -> None:
        self._pool, self._threads, self.halt = pool, threads, halt
        #: For each job that has not ended: its task, and all the jobs that the task waits for.
        self.tasks: dict[Job, tuple[Task, list[Job]]] = {}
        self._for_cpu: list[Job] = []
        self._running: dict[Future[None], Job] = {}
        self._for_gpu: dict[Hashable, list[Job]] = {}
        self._held, self._bytes = set[int](), 0

    def advance(self, task: Task, error: Exception | None = None) -> None:
        jobs: list[Job] = []
        with suppress(StopIteration):
            jobs = task.throw(error) if error else next(task)
        for job in jobs:
            job.check_checkpoint()
            self.tasks[job] = task, jobs
            if not job.device.startswith("cuda"):
                self._for_cpu.append(job)
                continue
            self._for_gpu.setdefault(job.kind, []).append(job)
            holds = job.holds or {}
            self._bytes += sum(holds[key] for key in holds.keys() - self._held)
            self._held.update(holds)

    def are_full(self) -> bool:
        return len(self._for_cpu) >= self._threads or self._bytes > _WAVE_BYTES

    def work(self) -> None:
        """Ends at least one job."""
        if self._for_gpu and (self._bytes > _WAVE_BYTES or not (self._for_cpu or self._running)):
            shares = spread(list(self._for_gpu.values()))
            self._for_gpu, self._held, self._bytes = {}, set(), 0
            self._run_wave(shares)
            return
        share = self._threads // min(self._threads, len(self._for_cpu) + len(self._running))
        for job in self._for_cpu[: 2 * self._threads - len(self._running)]:
            self._for_cpu.remove(job)
            self._running[_submitted(self._pool, self._run, [job], share)] = job
        if len(self._running) > self._threads or not self._for_cpu:
            done = wait(self._running, return_when=FIRST_COMPLETED).done
            for future in done:
                future.result()  # which raises only an interrupt
                self._end([self._running.pop(future)])

    def _run_wave(self, shares: dict[str, list[list[Job]]]) -> None:
        """One GPU is driven from this thread, and several from a thread each."""
        if len(shares) == 1:
            ((device, batches),) = shares.items()
            while batches:
                self._run(jobs := batches.pop(0), self._threads, device)
                self._end(jobs)
            return
        with ExitStack() as stack:
            running: dict[Future[None], list[Job]] = {}
            try:
                for device, batches in shares.items():
                    thread = stack.enter_context(ThreadPoolExecutor(1))
                    while batches:
                        jobs = batches.pop(0)
                        running[_submitted(thread, self._run, jobs, self._threads, device)] = jobs
                for future in as_completed(running):
                    future.result()
                    self._end(running.pop(future))
            except BaseException:
                self.halt.set()  # before the threads are waited for
                raise

    def _run(self, jobs: list[Job], threads: int, device: str | None = None) -> None:
        first = jobs[0]
        device = device or first.device
        try:
            if not self.halt.is_set():
                with select.open_engine(first.network, device, first.precision) as engine:
                    engine.most_threads = threads
                    if not _perform(engine, jobs, self.halt) and not self.halt.is_set():
                        raise KeyboardInterrupt
        except Exception as error:
            for job in jobs:
                job.error = error

    def _end(self, jobs: list[Job]) -> None:
        if self.halt.is_set():
            raise CancelledError
        for job in jobs:
            task, all_of_its = self.tasks.pop(job)
            if not any(other in self.tasks for other in reversed(all_of_its)):
                self.advance(task, next((j.error for j in all_of_its if j.error), None))
