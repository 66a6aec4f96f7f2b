"""The processes that train one model together. Outside `DataParallel` there is just this one.

Every method that combines values must be called by all the ranks, in the same order.
"""

import sys
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np

from densekit._typing import Array

Value = TypeVar("Value")


class OutOfStepError(RuntimeError):
    """Ranks have come to different exchanges, whose values must not be combined."""


def _caller() -> str:
    frame = sys._getframe()
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_qualname


class Ranks:
    def __init__(self, comm: Any = None) -> None:
        """`comm` is an mpi4py communicator."""
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size
        #: This rank's number among those on its machine, and their count.
        self.local_rank, self.local_size = 0, 1
        #: NCCL's communicators, which are slow to make, by the GPUs that they join.
        self.links: dict[Any, Any] = {}
        if comm is not None:
            from mpi4py import MPI

            machine = MPI.Get_processor_name()
            beside = [name == machine for name in self.gathered(machine)]
            self.local_rank, self.local_size = sum(beside[: self.rank]), sum(beside)

    @property
    def are_joined(self) -> bool:
        return self.comm is not None

    def gathered(self, value: Value) -> list[Value]:
        if self.comm is None:
            return [value]
        callers, values = zip(*self.comm.allgather((_caller(), value)), strict=True)
        if stray := next((rank for rank, name in enumerate(callers) if name != callers[0]), 0):
            raise OutOfStepError(
                f"The ranks are out of step: rank 0 is in {callers[0]}, and rank {stray} in "
                f"{callers[stray]}. All must make the same fits, with the same kinds of arguments."
            )
        return list(values)

    def first(self, value: Value) -> Value:
        """That of rank 0."""
        return cast(Value, self.gathered(value if self.rank == 0 else None)[0])

    def summed(self, value: Any) -> Any:
        """For small values. The sum has the same bits on every rank."""
        first, *others = self.gathered(value)
        return sum(others, first)

    def any(self, flag: object) -> bool:
        return any(self.gathered(bool(flag)))

    def joined(self, array: Array) -> Array:
        return array if self.comm is None else np.concatenate(self.gathered(array))

    def add_up(self, array: Array) -> None:
        """Sums a large contiguous array, in place."""
        from mpi4py import MPI

        self.comm.Allreduce(MPI.IN_PLACE, array)

    def wait(self) -> None:
        self.gathered(None)

    def refuse(self, what: str) -> None:
        if self.are_joined:
            raise ValueError(f"{what} cannot be used across MPI ranks.")


ALONE = Ranks()
active: ContextVar[Ranks] = ContextVar("ranks", default=ALONE)


def current() -> Ranks:
    return active.get()


def shares(totals: Array, counts: list[int]) -> Array:
    """How many of its `counts` each rank has given when `totals` have been, (ranks, totals).

    They are in proportion, add up exactly, and never fall as the total rises.
    """
    left, rest, given = np.array(totals, np.int64), sum(counts), []
    for count in counts:
        given.append(left * count // max(rest, 1))
        left, rest = left - given[-1], rest - count
    return np.array(given)
