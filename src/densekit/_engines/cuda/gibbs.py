"""Fuses the primitives of a Boltzmann machine into kernels.

Half a sweep is one kernel: product, bias, mean and draw. Softmax units and tallies need whole rows,
and so a second kernel. A long run of half sweeps of few chains is one kernel, where clusters can
hold the weights. One more makes the gradient and the update, after one that centres.
"""

from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Any

from densekit._engines.cuda import gibbs_jobs, jobs, lookup, sweeps, tuning
from densekit._engines.cuda.layout import Arena, parameters_name
from densekit._engines.cuda.step import Schedule, StepBuilder
from densekit._engines.cuda.tuning import GRAIN, WARPS, Target, padded
from densekit._plan import primitives as op
from densekit._plan.boltzmann import Boltzmann, Side


def _chained(
    primitives: tuple[op.Primitive, ...], before: op.Draw | None
) -> list[tuple[op.Propagate, op.Draw]]:
    """Their half sweeps, if each draws lone units from the sample before it. Otherwise none."""
    pairs = []
    for propagate, draw in zip_longest(primitives[::2], primitives[1::2]):
        if not (isinstance(propagate, op.Propagate) and isinstance(draw, op.Draw)):
            return []
        if _needs_rows(draw) or (before and before.sample != propagate.given):
            return []
        pairs.append((propagate, before := draw))
    return pairs


def _needs_rows(p: op.Draw) -> bool:
    return p.tally is not None or p.side.units.kind == "softmax"


class GibbsScheduler:
    def __init__(self, plan: op.Plan, machine: Boltzmann, target: Target) -> None:
        self.plan, self.machine = plan, machine
        self.arena = Arena(plan, target)
        self.step = StepBuilder(self.arena)
        self.weights = machine.layers[0]
        self.contrast = next((p for p in plan.primitives if isinstance(p, op.Contrast)), None)
        if (p := self.contrast) is not None:
            self.stacks = [
                self.arena.stack("visible_stack", p.data, p.visible, alternates=True),
                self.arena.stack("hidden_stack", p.data_means, p.means, alternates=False),
            ]
        self._schedule(plan.primitives)

    def finish(self) -> Schedule:
        if isinstance(self.plan.primitives[0], op.Gather):
            self.step.join_lightest(self.step.gather(ahead=1, marks=self.contrast is not None))
        return self.step.finish(marks=self.contrast is not None)

    def _schedule(self, primitives: tuple[op.Primitive, ...]) -> None:
        fused_until = 0
        for place, (p, following) in enumerate(pairwise((*primitives, None))):
            if place >= fused_until and primitives is self.plan.primitives:
                fused_until = place + self._sweeps(primitives[place:])
            if place < fused_until:
                continue
            match p, following:
                case op.Propagate() as propagate, op.Draw() as draw:
                    self._half_sweep(propagate, draw)
                case op.Propagate() as propagate, _:
                    self._inputs(propagate)
                case op.Repeat() as repeat, _:
                    first = len(self.step.launches)
                    self._schedule(repeat.body)
                    self.step.launches[first:] *= repeat.count
                case op.Contrast() as contrast, op.Ascend() as ascend:
                    self._learn(contrast, ascend)
                case op.Marginal() as marginal, _:
                    self._marginal(marginal)
                case op.Output() as output, _:
                    self.step.emit([self.step.output(output)], set())

    def _sweeps(self, primitives: tuple[op.Primitive, ...]) -> int:
        """Makes one kernel of the half sweeps at the start, if that pays. Returns what it took."""
        runs, pairs, taken = list[sweeps.Run](), list[tuple[op.Propagate, op.Draw]](), 0
        while taken < len(primitives):
            p = primitives[taken]
            body = p.body if isinstance(p, op.Repeat) else primitives[taken : taken + 2]
            more = _chained(body, pairs[-1][1] if pairs else None)
            if not more:
                break
            pairs += more
            halves = [sweeps.Half(epilogue=self._draw(draw)) for _, draw in more]
            runs.append(sweeps.Run(count=p.count if isinstance(p, op.Repeat) else 1, halves=halves))
            taken += 1 if isinstance(p, op.Repeat) else 2
        if len(pairs) < 2:
            return 0
        if runs[-1].count > 1:  # the last turn sends nothing, so it is code of its own
            runs[-1].count -= 1
            sites = 2 * runs[-1].count
            moved = (replace(h.epilogue, site=h.epilogue.site + sites) for h in runs[-1].halves)
            halves = [sweeps.Half(epilogue=draw) for draw in moved]
            runs.append(sweeps.Run(count=1, halves=halves))
        job = sweeps.build_sweeps(runs, self._operands(pairs[0][0]), self.arena.target)
        if job is None:
            return 0
        draws = [half.epilogue for run in runs for half in run.halves]
        writes = {view.name for draw in draws for view in (draw.sample, draw.mean) if view}
        self.step.launches.append(jobs.Phase(jobs=[job], writes=writes, cluster=job.cluster))
        return taken

    def _side(self, side: Side) -> gibbs_jobs.Side:
        units = side.units
        biases, centres, base = (
            self.arena.layer(layer).bias_span.start
            for layer in (side.biases, side.centres, side.base)
        )
        return gibbs_jobs.Side(
            hidden=side.is_hidden,
            unit=f"{units.kind}_unit",
            count=units.count,
            levels=units.levels,
            width=units.width,
            biases=biases,
            centres=centres,
            base=base,
        )

    def _operands(self, p: op.Propagate) -> jobs.Operands:
        return self.step.through(p.given, self.weights, transposed=not p.side.is_hidden)

    def _inputs(self, p: op.Propagate) -> None:
        add_biases = jobs.Activate(
            name=parameters_name(self.weights),
            activation="identity",
            biases=self._side(p.side).biases,
            width=p.out.width,
            site=-1,
            out=self.arena.view(p.out),
            slope=None,
            stores_out=True,
        )
        self.step.emit([self.step.product(self._operands(p), add_biases)], {p.out.name})

    def _half_sweep(self, propagate: op.Propagate, p: op.Draw) -> None:
        operands, draw = self._operands(propagate), self._draw(p)
        large = self.step.is_large(operands)
        job: jobs.Job
        if _needs_rows(p):
            if large:
                out = self.arena.view(p.inputs)
                self.step.launches.append(jobs.LibraryProduct(**vars(operands), out=out))
            else:
                self._inputs(propagate)
            draw.adds_biases = large
            job = gibbs_jobs.DrawRows(**vars(self._row_job(p.side, p.inputs)), epilogue=draw)
        elif large:
            job = self.step.library(operands, self.arena.view(p.inputs), draw)
        else:
            m, n, k = shape = operands.shape
            both = [shape, tuning.Shape(m, k, n)][:: 1 if p.side.is_hidden else -1]
            tile = tuning.choose_alternating_tiles(both, self.arena.target)[not p.side.is_hidden]
            job = self.step.own_product(operands, draw, tile, alone=True)
        self.step.emit([job], {view.name for view in (draw.sample, draw.mean) if view})

    def _draw(self, p: op.Draw) -> gibbs_jobs.Draw:
        contrast, sign = self.contrast, 0
        if contrast is not None:
            sign = (p.mean == contrast.data_means) - (p.mean == contrast.means)
        names = "sample", "mean", "streams", "betas", "tally", "known", "total", "present"
        views: dict[str, Any] = {
            name: getattr(p, name) and self.arena.view(getattr(p, name)) for name in names
        }
        return gibbs_jobs.Draw(
            name=parameters_name(self.weights),
            side=self._side(p.side),
            site=p.site,
            rows=(p.streams and p.streams.rows) or 0,
            adds_biases=True,
            anneals=p.anneals,
            texture_reach=lookup.REACH if p.texture else 0,
            texture_density=lookup.DENSITY,
            sign=sign,
            chains=(contrast and sign < 0 and contrast.chains) or 0,
            marks_sample=contrast is not None and p.sample == contrast.visible,
            **views,
        )

    def _row_job(self, side: Side, inputs: op.Buffer) -> gibbs_jobs.RowJob:
        span, shared_bytes = 0, 0
        if side.units.kind == "softmax":
            span, shared_bytes = tuning.softmax_span(
                side.units.count, side.units.levels, self.arena.target
            )
        return gibbs_jobs.RowJob(
            blocks=self.arena.height(inputs),
            shared_bytes=shared_bytes,
            inputs=self.arena.view(inputs),
            span=span,
        )

    def _marginal(self, p: op.Marginal) -> None:
        job = gibbs_jobs.Marginal(
            **vars(self._row_job(p.side, p.inputs)),
            summed=self._side(p.side),
            own=self._side(self.machine.opposite(p.side)),
            given=self.arena.view(p.given),
            out=self.arena.view(p.out),
        )
        self.step.emit([job], {p.out.name})

    def _learn(self, p: op.Contrast, ascend: op.Ascend) -> None:
        visible, hidden = sides = self._side(self.machine.visible), self._side(self.machine.hidden)
        depth = self.arena.rows + padded(p.chains or self.plan.batch)
        if p.centred:
            centring: list[jobs.Job] = [
                gibbs_jobs.Centre(blocks=depth // WARPS, side=side, stack=replace(stack))
                for side, stack in zip(sides, self.stacks, strict=True)
            ]
            self.step.emit(centring, {stack.name for stack in self.stacks})
        m, n = (padded(side.width) + GRAIN for side in sides)
        a, b = map(replace, self.stacks)
        operands = jobs.Operands(m=m, n=n, k=depth, a=a, b=b, a_k_major=False, b_k_major=False)
        name = parameters_name(self.weights)
        update = gibbs_jobs.Ascend(
            name=name, visible=visible, hidden=hidden, momentum=ascend.momentum, centred=p.centred
        )
        work: list[jobs.Job]
        if self.step.is_large(operands):
            offset = self.arena.reserve(m * n * self.arena.target.real_bytes)
            sums = jobs.View(name="gradient", offset=offset, ld=n, exact=True)
            work = [self.step.library(operands, sums, update)]
        else:
            work = self._ascent_in_parts(operands, update)
        exchanges = [self._exchange(q) for q in self.plan.primitives if isinstance(q, op.Exchange)]
        self.step.emit([*work, *exchanges], {name, *(job.state.name for job in exchanges)})

    def _ascent_in_parts(self, whole: jobs.Operands, update: gibbs_jobs.Ascend) -> list[jobs.Job]:
        """A product for the weights, and one for each side's marks."""
        target, marks, work = self.arena.target, tuning.GRAIN, list[jobs.Job]()
        m, n = whole.m - marks, whole.n - marks
        corners, shapes = ((0, 0), (0, n), (m, 0)), ((m, n), (m, marks), (marks, n))
        tiles = tuning.choose_tiles([tuning.Shape(*shape, whole.k) for shape in shapes], target)
        for (top, left), (rows, columns), tile in zip(corners, shapes, tiles, strict=True):
            a = replace(whole.a, offset=whole.a.offset + top * target.operand_bytes)
            b = replace(whole.b, offset=whole.b.offset + left * target.operand_bytes)
            part = replace(whole, m=rows, n=columns, a=a, b=b)
            use = replace(update, whole=False, top=top, left=left)
            work.append(self.step.own_product(part, use, tile))
        return work

    def _exchange(self, p: op.Exchange) -> gibbs_jobs.Exchange:
        return gibbs_jobs.Exchange(
            blocks=p.chains,
            chains=p.chains,
            temperatures=self.plan.shape(p.state)[0] // p.chains,
            site=p.site,
            state=self.arena.view(p.state),
            tally=self.arena.view(p.tally),
            betas=self.arena.view(p.betas),
        )
