"""What runs on a Dask worker: one batch at a time, under the caller's settings."""

import os
import pickle
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from sklearn import config_context, get_config

from densekit._engines import select
from densekit._engines.forks import freed_in_child
from densekit._training import checkpoints

#: Given a batch, a number of threads, and an event that is set if it is no longer wanted.
Work = Callable[[list[Any], int, threading.Event], Any]

#: Warning filters belong to the process, and a batch takes all of a worker's threads anyway.
_one_batch = freed_in_child(threading.Lock())


class Equipment(NamedTuple):
    has_gpu: bool
    #: Workers on one host have the same GPUs under the same numbers only if this is the same.
    visible_gpus: str | None


@dataclass(frozen=True)
class Caught:
    """A warning on its way to the caller."""

    message: Warning
    filename: str
    line: int
    module: str

    def issue(self) -> None:
        names = getattr(sys.modules.get(self.module), "__dict__", {})
        seen = names.setdefault("__warningregistry__", {})
        place = self.filename, self.line, self.module
        warnings.warn_explicit(self.message, type(self.message), *place, seen)


def _dumps(value: Any) -> bytes:
    """Unlike plain pickle, it takes lambdas, and what a script or notebook defines."""
    from distributed.protocol.pickle import dumps

    return dumps(value)


def pack(work: Work) -> bytes:
    """The work and this thread's settings. As bytes, so that only a task can fail to open them."""
    filters = []
    for entry in warnings.filters:
        with suppress(Exception):
            filters.append(_dumps(entry))
    return _dumps((work, get_config(), filters))


def describe(parcel: bytes, wants_gpu: bool) -> Equipment:
    """It takes the parcel so that Dask cancels it if the worker, and so the parcel, is lost."""
    has_gpu = wants_gpu and select.why_no_gpu() is None
    return Equipment(has_gpu, os.environ.get("CUDA_VISIBLE_DEVICES"))


def run(parcel: bytes, batch: list[Any], threads: int, turn: int) -> bytes:
    """The pickled result and warnings. `turn` is the worker's number among those of its GPUs."""
    with _one_batch, _watching() as halt:
        work, config, filters = pickle.loads(parcel)
        with (
            config_context(**config),
            checkpoints.suspended(),
            select.taking_gpu(turn),
            _recording(filters) as caught,
        ):
            result = work(batch, threads, halt)
    return _dumps((result, _portable(caught)))


@contextmanager
def _watching() -> Iterator[threading.Event]:
    """An event that is set once the task is cancelled. Dask itself would let it run to its end."""
    from distributed import get_worker

    worker, halt = get_worker(), threading.Event()
    task = worker.state.tasks[worker.get_current_task()]

    def watch() -> None:
        while task.state != "cancelled" and not halt.wait(0.1):
            pass
        halt.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield halt
    finally:
        halt.set()


@contextmanager
def _recording(filters: list[bytes]) -> Iterator[list[warnings.WarningMessage]]:
    """The caller's filters apply here, since a warning that is an error fails its own fit."""
    entries = []
    for entry in filters:
        with suppress(Exception):  # a category that cannot be imported here cannot be issued here
            entries.append(pickle.loads(entry))
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        warnings.filters[:] = entries  # type: ignore[index]
        yield caught


def _portable(caught: list[warnings.WarningMessage]) -> list[Caught]:
    loaded = list(sys.modules.items()) if caught else []
    modules = {getattr(module, "__dict__", {}).get("__file__"): name for name, module in loaded}
    found = []
    for one in caught:
        try:
            message = pickle.loads(_dumps(one.message))
        except Exception:
            message = UserWarning(f"{one.category.__name__}: {one.message}")
        module = modules.get(one.filename, one.filename)
        found.append(Caught(message, one.filename, one.lineno, module))
    return found
