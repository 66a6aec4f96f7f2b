"""How many threads a step should use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

from densekit._engines.forks import freed_in_child

#: Each thread needs about this much of a step's arithmetic to be worth its hand-overs.
_FLOPS_PER_THREAD = 5e6
#: Starting a thread costs about as much as this.
_FLOPS_TO_START = 5e7
_capping = freed_in_child(threading.RLock())


@cache
def _pools() -> ThreadpoolController:
    return ThreadpoolController()


def thread_limit() -> int:
    """The lowest limit on any BLAS or OpenMP library, as `threadpoolctl` and joblib set them."""
    limits = [pool.num_threads for pool in _pools().lib_controllers]
    return max(1, min((limit for limit in limits if limit), default=_cores()))


@contextmanager
def capped(threads: int) -> Iterator[None]:
    """Lowers `thread_limit` for this thread.

    BLAS has one limit for the process, which threads that overlap would restore in the wrong order.
    So only the first sets it, and the others set OpenMP's, of which each thread has its own.
    """
    first = _capping.acquire(blocking=False)
    kinds = ["openmp", "blas"] if first else ["openmp"]
    try:
        with ThreadpoolController().select(user_api=kinds).limit(limits=threads):
            yield
    finally:
        if first:
            _capping.release()


@cache
def _cores() -> int:
    from joblib import cpu_count

    return int(cpu_count(only_physical_cores=True))


def usable_threads() -> int:
    """How many models to train side by side. Unlike one model's threads, these can share a core."""
    from joblib import cpu_count

    return min(thread_limit(), int(cpu_count()))


def threads_for(flops_per_step: float, steps: int) -> int:
    useful = int(min(flops_per_step / _FLOPS_PER_THREAD, flops_per_step * steps / _FLOPS_TO_START))
    return 1 if useful < 2 else min(useful, thread_limit(), _cores())
