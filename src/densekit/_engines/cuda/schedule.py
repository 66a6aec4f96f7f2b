"""Fuses a plan's primitives into as few kernels as their dependencies allow.

A network's step becomes: a kernel for each wide forward product; one for the narrow layers, the
loss and their backward pass, which also gathers the next batch; one for each wide backward product;
and one for the gradients and updates that are left. A narrow network on a tall batch needs only
two: its whole pass, and the updates. No GPU is needed to work this out.
"""

from functools import lru_cache
from itertools import takewhile
from typing import cast

from densekit._engines.cuda import epilogues, jobs, tuning
from densekit._engines.cuda.chain import build_chain, chain_length
from densekit._engines.cuda.gibbs import GibbsScheduler
from densekit._engines.cuda.gradients import Gradients
from densekit._engines.cuda.layout import Arena, parameters_name
from densekit._engines.cuda.mixing import mixing_job
from densekit._engines.cuda.step import Schedule, StepBuilder
from densekit._engines.cuda.tall import Tall, build_tall
from densekit._engines.cuda.tuning import Target
from densekit._engines.cuda.wide import build_wide, folds
from densekit._plan import primitives as op
from densekit._plan.boltzmann import Boltzmann


@lru_cache(maxsize=32)
def schedule(plan: op.Plan, target: Target, *, plain_data: bool = False) -> Schedule:
    """`plain_data` is dense, aligned float32. A prediction's must also need no scaling."""
    if isinstance(plan.network, Boltzmann):
        return GibbsScheduler(plan, plan.network, target).finish()
    return _Scheduler(plan, target, plain_data).finish()


@lru_cache(maxsize=32)
def update_schedule(plan: op.Plan, target: Target) -> Schedule:
    """For a plan that only updates. Its arena starts with the gradient."""
    arena = Arena(plan, target)
    step = StepBuilder(arena)
    gradients = Gradients(step, arena)
    gradients.update_from(arena.reserve(arena.network.size * target.real_bytes))
    _limit_norms(step)
    return step.finish(penalty_parts=gradients.penalty_parts)


def _limit_norms(step: StepBuilder) -> None:
    limits = (p for p in step.arena.plan.primitives if isinstance(p, op.MaxNorm))
    layers = [step.arena.layer(p.layer) for p in limits]
    work: list[jobs.Job] = [
        jobs.MaxNorm(**step.strips(w.fan_out), m=w.fan_in, n=w.fan_out, offset=w.offset)
        for w in layers
    ]
    step.emit(work, {parameters_name(layer) for layer in layers})


class _Scheduler:
    def __init__(self, plan: op.Plan, target: Target, plain_data: bool) -> None:
        self.plan = plan
        self.target = target
        self.arena = Arena(plan, target)
        self.step = StepBuilder(self.arena, plain_data=plain_data)
        self.gradients = Gradients(self.step, self.arena)
        if job := build_tall(self.arena):
            self._tall(job)
        else:
            self._by_layers()
        _limit_norms(self.step)

    def _tall(self, job: Tall) -> None:
        parts = [(layer.weight_parts, layer.bias_parts) for layer in job.layers]
        self.step.loss_parts = job.blocks * tuning.WARPS
        writes = {view.name for views in parts for view in views}
        self.step.launches.append(jobs.Phase(jobs=[job], writes=writes))
        layers = [p.layer for p in self.plan.primitives if isinstance(p, op.Forward)]
        sums = [
            summing
            for layer, views in zip(layers, parts, strict=True)
            for summing in self.gradients.add_up(layer, job.blocks, *views)
        ]
        gather = self.step.gather(ahead=1)
        self.step.emit([gather, *sums], {gather.out.name, *map(parameters_name, layers)})

    def _by_layers(self) -> None:
        plan = self.plan
        place, head = next(
            (i, p) for i, p in enumerate(plan.primitives) if isinstance(p, op.RowLoss | op.Output)
        )
        passes = plan.primitives[1:place]
        top = [*takewhile(lambda p: isinstance(p, op.Forward), reversed(passes))][::-1]
        dense = cast(list[op.Forward], top)
        chained = dense[len(dense) - chain_length(dense, head, self.arena) :]
        waiting = list(passes)
        while len(waiting) > len(chained):
            if not self._wide(waiting):
                self._run(waiting.pop(0))
        chained = chained[len(chained) - len(waiting) :]
        self._middle(chained, head)
        for p in plan.primitives[place + 1 :]:
            if not (isinstance(p, op.Backward) and any(p.layer == q.layer for q in chained)):
                self._run(p)
        self.gradients.finish()

    def finish(self) -> Schedule:
        return self.step.finish(penalty_parts=self.gradients.penalty_parts)

    def _wide(self, waiting: list[op.Primitive]) -> bool:
        """Takes a prediction's next layer from the list, or two, if warp groups should make it."""
        p, gather = waiting[0], self.plan.primitives[0]
        predicts = not any(isinstance(q, op.RowLoss) for q in self.plan.primitives)
        if not (predicts and isinstance(p, op.Forward) and p.x.group == 1):
            return False
        tall = tuning.predicts_by_groups(self.arena.rows, self.target)
        if not tall or p.out.width <= tuning.GRAIN:
            return False
        last = cast(op.Forward, waiting.pop(1)) if waiting[1:] and folds(p, waiting[1]) else None
        reads_data = self.step.plain_data and gather == op.Gather(p.x)
        pack, job = build_wide(p, last, self.arena, reads_data=reads_data)
        if reads_data:
            self.step.gathers, self.step.doubt = False, job.doubt
        self.step.preparations.append(pack)
        writes = {(last or p).out.name}
        self.step.launches.append(jobs.Phase(jobs=[job], writes=writes, cluster=2))
        del waiting[0]
        return True

    def _run(self, p: op.Primitive) -> None:
        match p:
            case op.Forward():
                self._forward(p)
            case op.Backward():
                self._backward(p)
            case op.Mix() | op.Unmix():
                written = p.out, p.slope if isinstance(p, op.Mix) else p.scaled
                self.step.emit([mixing_job(p, self.arena)], {b.name for b in written if b})
            case op.Gradient():
                self.gradients.add(p)
            case op.Output():
                self.step.emit([self.step.output(p)], set())

    def _middle(self, chained: list[op.Forward], head: op.RowLoss | op.Output) -> None:
        job = build_chain(chained, head, self.arena) if chained else self.step.output(head)
        gathers = [self.step.gather(ahead=1)] if self.step.gathers else []
        writes = {gather.out.name for gather in gathers}
        for config in job.walk():
            if isinstance(config, jobs.Activate | jobs.Gate):
                writes.add(config.out.name)
            elif isinstance(config, jobs.RowLoss):
                writes.add(config.delta.name)
        self.step.emit([job, *gathers], writes)

    def _forward(self, p: op.Forward) -> None:
        layer, arena = self.arena.layer(p.layer), self.arena
        operands = self.step.through(p.x, p.layer, transposed=False)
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
        arena, operands = self.arena, self.step.through(p.delta, p.layer, transposed=True)
        gate = epilogues.gate(p, arena)
        if self.step.is_large(operands) and tuning.slab_rows(arena.height(p.out)):
            self.step.launches.append(jobs.LibraryProduct(**vars(operands), out=arena.view(p.out)))
            self.gradients.sum_slabs(p.out, gate)
        else:
            self.step.emit([self.step.product(operands, gate)], {p.out.name})
