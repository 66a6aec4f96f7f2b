"""Runs a command as one of the ranks that `mpiexec` or `srun` has started, if it is one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from densekit._cli.errors import EXPECTED, message
from densekit._engines import ranks
from densekit._training.parallel import DataParallel

#: Where launchers say how many processes there are. PMIx says only that there is a launcher.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@contextmanager
def as_launched() -> Iterator[None]:
    """Only rank 0 prints, but any rank's error is shown and ends the job."""
    size = next((int(os.environ[name]) for name in _SIZES if name in os.environ), None)
    if size == 1 or (size is None and "PMIX_RANK" not in os.environ):
        yield
        return
    with DataParallel() as job, Path(os.devnull).open("w") as nowhere:
        if size not in (None, job.size):
            raise ValueError(
                f"{size} processes were started, but MPI sees {job.size}. Use the mpiexec of the "
                "MPI library that mpi4py loads."
            )
        out, err = (nowhere, nowhere) if job.rank else (sys.stdout, sys.stderr)
        try:
            with redirect_stdout(out), redirect_stderr(err):
                yield
        except EXPECTED as error:
            print(f"Error on rank {job.rank}: {message(error)}", file=sys.stderr)
            raise SystemExit(2) from None


def own_source(source: str) -> str:
    return source.replace("{rank}", str(ranks.current().rank))


def own_rows(count: int, source: str = "") -> slice:
    """This rank's shard of a source. One named with `{rank}` is all its own."""
    job = ranks.current()
    if "{rank}" in source:
        return slice(None)
    if count < job.size:
        raise ValueError(f"There are {job.size} ranks, but only {count} rows.")
    return slice(count * job.rank // job.size, count * (job.rank + 1) // job.size)
