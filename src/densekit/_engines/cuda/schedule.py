"""Fuses a plan's primitives into as few kernels as their dependencies allow.

A step becomes: a kernel for each wide forward product; one for the narrow layers, the loss and
their backward pass, which also gathers the next batch; one for each wide backward product; and one
for the gradients and updates that are left. No GPU is needed to work this out.
"""

from dataclasses import dataclass
from functools import lru_cache

from densekit._engines.cuda import epilogues, jobs, tuning
from densekit._engines.cuda.chain import build_chain, chain_length
from densekit._engines.cuda.gradients import Gradients
from densekit._engines.cuda.layout import Arena, parameters_name
from densekit._engines.cuda.step import Launch, StepBuilder
from densekit._engines.cuda.tuning import WARPS, Target, ceil_div
from densekit._engines.records import TASK_BYTES
from densekit._plan import primitives as op

_STEP_BYTES, _DROPOUT_BYTES = 128, 32


@dataclass(frozen=True, eq=False)
class Schedule:
    """A graph is `begin` and `gather`, then `step` up to `steps_per_graph` times, then `end`."""

    arena: Arena
    layout: jobs.Layout
    steps_per_graph: int
    begin: jobs.Phase
    gather: jobs.Phase
    step: list[Launch]
    end: jobs.Phase

    @property
    def phases(self) -> list[jobs.Phase]:
        launches = [self.begin, self.gather, *self.step, self.end]
        return [launch for launch in launches if isinstance(launch, jobs.Phase)]

    @property
    def library_products(self) -> list[jobs.LibraryProduct]:
        return [launch for launch in self.step if isinstance(launch, jobs.LibraryProduct)]


@lru_cache(maxsize=32)
def schedule(plan: op.Plan, target: Target) -> Schedule:
    return _Scheduler(plan, target).finish()


class _Scheduler:
    def __init__(self, plan: op.Plan, target: Target) -> None:
        self.plan = plan
        self.target = target
        self.arena = Arena(plan, target)
        self.step = StepBuilder(self.arena)
        self.gradients = Gradients(self.step, self.arena)

        forwards = [p for p in plan.primitives if isinstance(p, op.Forward)]
        head = next(p for p in plan.primitives if isinstance(p, op.RowLoss | op.Output))
        wide = len(forwards) - chain_length(forwards, head, self.arena)
        for forward in forwards[:wide]:
            self._forward(forward)
        self._middle(forwards, wide, head)
        for p in plan.primitives:
            if isinstance(p, op.Backward) and p.layer.index < wide:
                self._backward(p)
            elif isinstance(p, op.Gradient):
                self.gradients.add(p)
        self.gradients.finish()
        self._max_norm([p for p in plan.primitives if isinstance(p, op.MaxNorm)])

    def finish(self) -> Schedule:
        rows, real, reserve = self.arena.rows, self.target.real_bytes, self.arena.reserve
        drops = (p for p in self.plan.primitives if isinstance(p, op.Gather | op.Forward))
        sites = max((p.site + 1 for p in drops if p.site is not None), default=0)
        steps = tuning.steps_per_graph(rows * (4 + real) + self.gradients.square_parts * real)
        gather = jobs.Phase(jobs=[self._gather(ahead=0)])
        task = reserve(TASK_BYTES + 8)
        layout = jobs.Layout(
            precision=self.target.precision,
            rows=rows,
            size=self.arena.network.size,
            sites=sites,
            square_parts=self.gradients.square_parts,
            task=task,
            cursor=task + TASK_BYTES,
            steps=reserve(steps * _STEP_BYTES),
            dropouts=reserve(steps * sites * _DROPOUT_BYTES),
            indices=reserve(steps * rows * 4),
            row_losses=reserve(steps * rows * real),
            squares=reserve(steps * self.gradients.square_parts * real),
            task_bytes=TASK_BYTES,
            step_bytes=_STEP_BYTES,
            dropout_bytes=_DROPOUT_BYTES,
        )
        begin, end = jobs.Phase(jobs=[jobs.Begin(blocks=1)]), jobs.Phase(jobs=[jobs.End(blocks=1)])
        return Schedule(self.arena, layout, steps, begin, gather, self.step.finish(), end)

    def _gather(self, ahead: int) -> jobs.Gather:
        p = next(p for p in self.plan.primitives if isinstance(p, op.Gather))
        out = self.arena.view(p.out)
        quads = min(4, ceil_div(out.ld, 128))
        return jobs.Gather(
            blocks=self.arena.rows * ceil_div(out.ld, 128 * quads) // WARPS,
            out=out,
            width=p.out.width,
            site=-1 if p.site is None else p.site,
            quads=quads,
            ahead=ahead,
        )

    def _middle(self, forwards: list[op.Forward], wide: int, head: op.RowLoss | op.Output) -> None:
        job: jobs.Job
        if wide < len(forwards):
            job = build_chain(forwards[wide:], head, self.arena)
        else:
            scores, blocks = self.arena.view(forwards[-1].out), self.arena.rows // WARPS
            job = jobs.Rows(blocks=blocks, scores=scores, head=epilogues.head(head, self.arena))
        gather = self._gather(ahead=1)
        writes = {gather.out.name}
        for config in job.walk():
            if isinstance(config, jobs.Activate | jobs.Gate):
                writes.add(config.out.name)
            elif isinstance(config, jobs.RowLoss):
                writes.add(config.delta.name)
        self.step.emit([job, gather], writes)

    def _forward(self, p: op.Forward) -> None:
        layer, arena = self.arena.layer(p.layer), self.arena
        operands = jobs.Operands(
            m=arena.rows,
            n=layer.fan_out,
            k=layer.fan_in,
            a=arena.view(p.x),
            b=arena.weights(p.layer),
            a_k_major=True,
            b_k_major=False,
        )
        plain = p.activation in ("identity", "relu") and p.site is None
        if plain and self.target.has_own_products and self.step.is_large(operands):
            biases, relu = layer.bias_span.start, p.activation == "relu"
            out = arena.view(p.out)
            self.step.launches.append(
                jobs.LibraryProduct(**vars(operands), out=out, biases=biases, relu=relu)
            )
            arena.leave_unrounded(p.out)
        else:
            job = self.step.product(operands, epilogues.activate(p, arena))
            self.step.emit([job], {buffer.name for buffer in (p.out, p.slope) if buffer})

    def _backward(self, p: op.Backward) -> None:
        layer, arena = self.arena.layer(p.layer), self.arena
        operands = jobs.Operands(
            m=arena.rows,
            n=layer.fan_in,
            k=layer.fan_out,
            a=arena.view(p.delta),
            b=arena.weights(p.layer),
            a_k_major=True,
            b_k_major=True,
        )
        gate = epilogues.gate(p, arena)
        if self.step.is_large(operands) and tuning.slab_rows(arena.rows):
            self.step.launches.append(jobs.LibraryProduct(**vars(operands), out=arena.view(p.out)))
            self.gradients.sum_slabs(p.out, gate)
        else:
            self.step.emit([self.step.product(operands, gate)], {p.out.name})

    def _max_norm(self, limits: list[op.MaxNorm]) -> None:
        layers = [self.arena.layer(p.layer) for p in limits]
        work: list[jobs.Job] = [
            jobs.MaxNorm(**self.step.strips(w.fan_out), m=w.fan_in, n=w.fan_out, offset=w.offset)
            for w in layers
        ]
        self.step.emit(work, {parameters_name(layer) for layer in layers})
