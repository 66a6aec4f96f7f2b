"""`DataParallel`, under which the processes that `mpiexec` starts train one model together."""

import os
import sys
import time
import traceback
from typing import Any, Self

from densekit._engines import ranks
from densekit._training import checkpoints
from densekit._training.together import Fit, Result


class DataParallel:
    """Within `with DataParallel() as ranks:`, each process passes `fit` its own shard of the rows.

    All must make the same calls with the same arguments, and all end with the same model.
    `batch_size` counts the rows of all of them. An exception on any rank is printed, and ends the
    whole job. It needs the `mpi` extra.

    Parameters
    ----------
    comm : mpi4py communicator, optional
        By default, all the processes.

    Attributes
    ----------
    rank, size : int
        This process's number from 0, and how many there are.
    """

    __module__ = "densekit"

    def __init__(self, comm: Any = None) -> None:
        if comm is None:
            try:
                from mpi4py import MPI
            except (ImportError, RuntimeError) as error:
                raise ImportError(
                    "Training on several ranks needs mpi4py and an MPI library (pip install "
                    f"'densekit[mpi]' mpich), but: {str(error).splitlines()[0]}"
                ) from None
            comm = MPI.COMM_WORLD
        self._comm, self.rank, self.size = comm, int(comm.rank), int(comm.size)

    def __enter__(self) -> Self:
        if ranks.current().are_joined or checkpoints.is_open():
            raise ValueError("DataParallel must be outside any Checkpoint or other DataParallel.")
        # A copy of the communicator keeps our messages apart from the program's.
        self._ranks = ranks.Ranks(self._comm.Dup()) if self.size > 1 else ranks.ALONE
        self._token = ranks.active.set(self._ranks)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        ranks.active.reset(self._token)
        if not self._ranks.are_joined:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            try:
                self._ranks.wait()
            except ranks.OutOfStepError as found:
                error = found
        status = 0 if error is None else 130 if isinstance(error, KeyboardInterrupt) else 1
        if isinstance(error, SystemExit):
            status = error.code if isinstance(error.code, int) else int(error.code is not None)
        if status:  # the others may be waiting for this one
            if isinstance(error, Exception) or isinstance(getattr(error, "code", 0), str):
                lines = "".join(traceback.format_exception(error))
                print(f"Rank {self.rank} failed, which ends the job.\n{lines}", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.2)  # for the launcher to pass the message on
            self._comm.Abort(status)
            os._exit(status)  # some libraries return from that
        for link in self._ranks.links.values():
            link.close()
        self._ranks.comm.Free()


def in_turn(task: Fit[Result]) -> Fit[Result]:
    """The same task. Across ranks its jobs run one by one, so that all are in the same one."""
    if not ranks.current().are_joined:
        return (yield from task)
    while True:
        try:
            jobs = next(task)
        except StopIteration as end:
            return end.value
        for job in jobs:
            yield [job]
