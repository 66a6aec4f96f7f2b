"""Collects the launches of one step, and makes the jobs for its products."""

from dataclasses import replace
from typing import Any

from densekit._engines.cuda import jobs, tuning
from densekit._engines.cuda.layout import Arena
from densekit._engines.cuda.tuning import THREADS, WARPS, ceil_div
from densekit._plan import primitives as op

Launch = jobs.Phase | jobs.LibraryProduct


class StepBuilder:
    def __init__(self, arena: Arena) -> None:
        self.target = arena.target
        self.training = any(isinstance(p, op.RowLoss) for p in arena.plan.primitives)
        self.launches: list[Launch] = []

    def emit(self, work: list[jobs.Job], writes: set[str]) -> None:
        if work:
            # Jobs that only stream rows hide their latency behind more blocks.
            streams = isinstance(work[0], jobs.Rows | jobs.SlabSums)
            blocks_per_sm = 1 if self.target.precision == "float64" else 3 if streams else 2
            self.launches.append(jobs.Phase(jobs=work, writes=writes, blocks_per_sm=blocks_per_sm))

    def is_large(self, operands: jobs.Operands) -> bool:
        return tuning.uses_library(operands.shape, self.target, training=self.training)

    def product(self, operands: jobs.Operands, epilogue: jobs.Activate | jobs.Gate) -> jobs.Job:
        """Our own product, or else the job that finishes cuBLAS's in place."""
        if self.is_large(operands):
            return self.library(operands, replace(epilogue.out), epilogue)
        (tile,) = tuning.choose_tiles([operands.shape], self.target)
        return jobs.Product(
            **vars(operands), **self.tiling(operands, tile, alone=True), epilogue=epilogue
        )

    def tiling(
        self, operands: jobs.Operands, tile: tuple[int, int], *, alone: bool = False
    ) -> dict[str, Any]:
        k_major = operands.a_k_major, operands.b_k_major
        return tuning.tiling(operands.shape, tile, k_major, self.target, alone=alone)._asdict()

    def library(
        self, operands: jobs.Operands, sums: jobs.View, epilogue: jobs.Epilogue
    ) -> jobs.Finish:
        self.launches.append(jobs.LibraryProduct(**vars(operands), out=sums))
        m, n = operands.m, operands.n
        quads = 4 if m * n >= 1 << 20 else 1
        blocks = ceil_div(m * n, 4 * quads * THREADS)
        return jobs.Finish(blocks=blocks, m=m, n=n, quads=quads, sums=sums, epilogue=epilogue)

    def strips(self, width: int, columns: int = 32) -> dict[str, int]:
        return {
            "blocks": ceil_div(width, columns),
            "shared_bytes": WARPS * columns * self.target.real_bytes,
            "columns": columns,
        }

    def finish(self) -> list[Launch]:
        """The launches, with each read marked early if the kernel before does not write it."""
        launches = self.launches
        for before, launch in zip([launches[-1], *launches], launches, strict=False):
            if isinstance(before, jobs.Phase):
                for reader in launch.walk():
                    if isinstance(reader, jobs.Reader):
                        reader.early = reader.name not in before.writes
        return launches
