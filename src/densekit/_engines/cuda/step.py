"""Collects the launches of one step, and makes the jobs for its products."""

import sys
from collections import Counter
from dataclasses import dataclass, replace

from densekit._engines.cuda import epilogues, jobs, tuning
from densekit._engines.cuda.layout import Arena
from densekit._engines.cuda.tuning import THREADS, WARPS, ceil_div, padded
from densekit._engines.records import TASK_BYTES
from densekit._math.optimizers import OPTIMIZERS
from densekit._plan import primitives as op
from densekit._plan.network import Layer

Launch = jobs.Phase | jobs.LibraryProduct
_STEP_BYTES, _DROPOUT_BYTES = 192, 32


@dataclass(frozen=True, eq=False)
class Schedule:
    """A graph is `begin` and `gather`, then `step` up to `steps_per_graph` times, then `end`.

    A launch may be in `step` several times. A `resident` one is launched once, for all the steps.
    """

    arena: Arena
    layout: jobs.Layout
    steps_per_graph: int
    begin: list[jobs.Phase]
    gather: jobs.Phase | None
    step: list[Launch]
    end: jobs.Phase
    resident: bool = False
    #: If its kernels look whether the rows are finite: the int that they set unless all are.
    doubt: int | None = None
    #: The arena ends with this much for each step, so short graphs need only a part of it.
    stock_bytes: int = 0

    @property
    def phases(self) -> list[jobs.Phase]:
        launches = [*self.begin, self.gather, *_distinct(self.step), self.end]
        return [launch for launch in launches if isinstance(launch, jobs.Phase)]

    @property
    def library_products(self) -> list[jobs.LibraryProduct]:
        return [
            launch for launch in _distinct(self.step) if isinstance(launch, jobs.LibraryProduct)
        ]


def _distinct(launches: list[Launch]) -> list[Launch]:
    return list({id(launch): launch for launch in launches}.values())


def _company(job: jobs.Job) -> int:
    """The blocks that should share an SM. Jobs that only stream rows hide latency behind more."""
    if isinstance(job, jobs.Rows | jobs.SlabSums | jobs.ColumnSums):
        return 3
    return 4 if isinstance(job, jobs.Finish | jobs.Gather) else 2


class StepBuilder:
    def __init__(self, arena: Arena, *, resident: bool = False, plain_data: bool = False) -> None:
        self.arena, self.target, self.resident = arena, arena.target, resident
        self.plain_data = plain_data
        #: Whether a graph starts by gathering its first batch.
        self.gathers = isinstance(arena.plan.primitives[0], op.Gather) and not resident
        self.training = not any(isinstance(p, op.Output) for p in arena.plan.primitives)
        self.launches: list[Launch] = []
        #: The parts in which a step's loss is reported, if that is not one for each row.
        self.loss_parts = 0
        #: Jobs that run once, before a graph's steps.
        self.preparations: list[jobs.Job] = []
        #: Jobs that run before them too, with their blocks once for each step.
        self.for_each_step: list[jobs.Job] = []
        #: A limit on the steps of one graph.
        self.most_steps = sys.maxsize
        self.doubt: int | None = None

    def emit(self, work: list[jobs.Job], writes: set[str]) -> None:
        if work:
            blocks_per_sm = 1 if self.target.precision == "float64" else min(map(_company, work))
            self.launches.append(jobs.Phase(jobs=work, writes=writes, blocks_per_sm=blocks_per_sm))

    def output(self, p: op.Output | op.RowLoss) -> jobs.Rows:
        """The job for a head whose scores are in global memory."""
        scores = p.source if isinstance(p, op.Output) else p.scores
        rows, head = self.arena.height(scores), epilogues.head(p, self.arena)
        head.lanes = tuning.head_lanes(rows, scores.width, self.target)
        blocks = rows * head.lanes // THREADS
        return jobs.Rows(blocks=blocks, scores=self.arena.view(scores), head=head)

    def gather(self, ahead: int, *, marks: bool = False, columns: int = 0) -> jobs.Gather:
        p = next(p for p in self.arena.plan.primitives if isinstance(p, op.Gather))
        columns = columns or padded(p.out.width)
        lanes, quads = tuning.gather_split(self.arena.rows, columns, self.target)
        return jobs.Gather(
            blocks=ceil_div(
                self.arena.rows * ceil_div(columns, 4 * lanes * quads) * lanes, THREADS
            ),
            out=self.arena.view(p.out),
            width=p.out.width,
            columns=columns,
            plain=self.plain_data,
            site=-1 if p.site is None else p.site,
            coin=-1 if p.coin is None else p.coin,
            marks=marks,
            lanes=lanes,
            quads=quads,
            ahead=ahead,
        )

    def join_lightest(self, gather: jobs.Gather) -> None:
        """Adds the gather to the kernel with the least shared memory, of those that run once."""
        runs = Counter(map(id, self.launches))
        once = [p for p in self.launches if isinstance(p, jobs.Phase) and runs[id(p)] == 1]
        once = [p for p in once if p.cluster == 1]
        phase = min(once, key=lambda p: p.shared_bytes * (p.blocks + gather.blocks))
        phase.jobs.append(gather)
        phase.writes.add(gather.out.name)

    def through(self, rows: op.Buffer, layer: Layer, *, transposed: bool) -> jobs.Operands:
        """The product of a buffer and a layer's weights, or their transpose."""
        wide = self.arena.layer(layer)
        return jobs.Operands(
            m=self.arena.height(rows),
            n=wide.fan_in if transposed else wide.fan_out,
            k=wide.fan_out if transposed else wide.fan_in,
            a=self.arena.view(rows),
            b=self.arena.weights(layer),
            a_k_major=True,
            b_k_major=transposed,
        )

    def is_large(self, operands: jobs.Operands) -> bool:
        return tuning.uses_library(operands.shape, self.target, training=self.training)

    def product(self, operands: jobs.Operands, epilogue: jobs.Activate | jobs.Gate) -> jobs.Job:
        """Our own product, or else the job that finishes cuBLAS's in place."""
        if self.is_large(operands):
            return self.library(operands, replace(epilogue.out), epilogue)
        (tile,) = tuning.choose_tiles([operands.shape], self.target)
        return self.own_product(operands, epilogue, tile, alone=True)

    def own_product(
        self,
        operands: jobs.Operands,
        epilogue: jobs.Epilogue,
        tile: tuple[int, int],
        *,
        alone: bool = False,
    ) -> jobs.Product:
        cut = tuning.tiling(operands.shape, tile, self.target, alone=alone)
        return jobs.Product(**vars(operands), **cut._asdict(), epilogue=epilogue)

    def library(
        self, operands: jobs.Operands, sums: jobs.View, epilogue: jobs.Epilogue
    ) -> jobs.Finish:
        self.launches.append(jobs.LibraryProduct(**vars(operands), out=sums))
        return self.finishing(operands.m, operands.n, sums, epilogue)

    def finishing(self, m: int, n: int, sums: jobs.View, epilogue: jobs.Epilogue) -> jobs.Finish:
        quads = 2 if m * n >= 1 << 20 else 1
        blocks = ceil_div(m * n, 4 * quads * THREADS)
        return jobs.Finish(blocks=blocks, m=m, n=n, quads=quads, sums=sums, epilogue=epilogue)

    def strips(self, width: int, columns: int = 32) -> dict[str, int]:
        return {
            "blocks": ceil_div(width, columns),
            "shared_bytes": WARPS * columns * self.target.real_bytes,
            "columns": columns,
        }

    def _mark_early_reads(self) -> None:
        """A read is early if no kernel that can come just before writes it."""
        launches = self.launches
        written: dict[int, set[str]] = {}
        for before, launch in zip([launches[-1], *launches], launches, strict=False):
            if isinstance(before, jobs.Phase):
                written.setdefault(id(launch), set()).update(before.writes)
        for launch in _distinct(launches):
            for reader in launch.walk():
                if isinstance(reader, jobs.Reader) and id(launch) in written:
                    reader.early = reader.name not in written[id(launch)]

    def _begin(self, steps: int) -> list[jobs.Phase]:
        work: list[jobs.Job] = [jobs.Begin(blocks=1)]
        if parts := tuning.numbering_parts(self.arena.rows):
            weights = self.arena.reserve(8 * steps * parts)
            work = [
                jobs.NumberRows(blocks=parts, weights=weights),
                jobs.Begin(blocks=1, parts=parts, weights=weights),
            ]
        return [jobs.Phase(jobs=[job]) for job in work] + [
            jobs.Phase(jobs=[job], blocks_per_sm=4) for job in self.for_each_step
        ]

    def finish(self, *, penalty_parts: int = 0, marks: bool = False) -> Schedule:
        self._mark_early_reads()
        arena, primitives = self.arena, self.arena.plan.primitives
        rows, real, reserve = arena.rows, self.target.real_bytes, arena.reserve
        drops = (p for p in primitives if isinstance(p, op.Gather | op.Forward | op.Mix))
        groups = {p.site: p.out.group for p in drops if p.site is not None}
        sites = max(groups, default=-1) + 1
        step_bytes = rows * (4 + real) + penalty_parts * real
        launches = 0 if self.resident else len(self.launches)
        steps = min(self.most_steps, tuning.steps_per_graph(step_bytes, launches, self.target))
        loss_rows = sum(arena.height(p.scores) for p in primitives if isinstance(p, op.RowLoss))
        optimizer, first = arena.plan.optimizer, self.preparations
        if self.gathers:
            first = [self.gather(ahead=0, marks=marks), *first]
        gather = jobs.Phase(jobs=first, blocks_per_sm=3) if first else None
        begin, task = self._begin(steps), reserve(TASK_BYTES + 16)
        layout = jobs.Layout(
            precision=self.target.precision,
            rows=rows,
            loss_rows=self.loss_parts or loss_rows,
            size=arena.network.size,
            slots=OPTIMIZERS[optimizer].slots if optimizer else 0,
            lane_bytes=0,
            sites=sites,
            pooled_site=min((site for site in groups if groups[site] > 1), default=sites),
            penalty_parts=penalty_parts,
            task=task,
            cursor=task + TASK_BYTES,
            steps=reserve(steps * _STEP_BYTES),
            dropouts=reserve(steps * sites * _DROPOUT_BYTES),
            indices=reserve(steps * rows * 4),
            row_losses=reserve(steps * rows * real),
            penalties=reserve(steps * penalty_parts * real),
            task_bytes=TASK_BYTES,
            step_bytes=_STEP_BYTES,
            dropout_bytes=_DROPOUT_BYTES,
            placed=arena.plan.placed,
        )
        layout.lane_bytes = arena.size * self.target.laned
        end = jobs.Phase(jobs=[jobs.End(blocks=1)])
        return Schedule(
            arena, layout, steps, begin, gather, self.launches, end, self.resident, self.doubt
        )
