"""Schedules the gradient products, the biases' sums and the updates fused with them."""

from dataclasses import replace

from densekit._engines.cuda import jobs, tuning
from densekit._engines.cuda.layout import Arena, parameters_name
from densekit._engines.cuda.mixing import table_sums
from densekit._engines.cuda.step import StepBuilder
from densekit._engines.cuda.tuning import ceil_div
from densekit._plan import primitives as op
from densekit._plan.network import Layer

#: cuBLAS makes a weight gradient in pieces of at most this size.
_GRADIENT_BYTES = 64 << 20


class Gradients:
    def __init__(self, step: StepBuilder, arena: Arena) -> None:
        self.step, self.arena, self.target = step, arena, arena.target
        self.waiting: list[op.Gradient] = []
        #: For each delta that has been summed in slabs: their number, and where the sums are.
        self.slabs: dict[op.Buffer, tuple[int, jobs.View]] = {}
        #: The number of blocks or warps that update weights, each of which reports their penalty.
        self.penalty_parts = 0
        self.scratch: int | None = None

    def add(self, p: op.Gradient) -> None:
        """A large gradient is made and used at once. The small ones wait to share a kernel."""
        multiplies = p.x is not None and not p.looks_up
        large = multiplies and self.step.is_large(self._operands(p))
        # Beside our own product, which is as tall, the biases' sums take no time of their own.
        if p.biases and (large or not multiplies):
            self.sum_slabs(p.delta)
        if not large:
            self.waiting.append(p)
            return
        layer, real = self.arena.layer(p.layer), self.target.real_bytes
        if self.scratch is None:
            sizes = (
                self._piece_rows(w.fan_in, w.fan_out) * w.fan_out for w in self.arena.network.layers
            )
            self.scratch = self.arena.reserve(max(sizes) * real)
        most = self._piece_rows(layer.fan_in, layer.fan_out)
        exact = self.target.precision != "bf16"  # there it is rounded once, as its operands were
        for first in range(0, layer.fan_in, most):
            sums = jobs.View(name="gradient", offset=self.scratch, ld=layer.fan_out, exact=exact)
            epilogue = self._use_gradient(
                p.layer, layer.offset + first * layer.fan_out, is_weight=True
            )
            job = self.step.library(self._operands(p, first, most), sums, epilogue)
            work = [self._counted(job), *([] if first else self._bias(p))]
            self.step.emit(work[::-1], {parameters_name(p.layer)})

    def finish(self) -> None:
        """One kernel for the gradients that have waited, largest first."""
        ready = sorted(self.waiting, key=lambda p: -p.layer.fan_in * p.layer.fan_out)
        products = {p: self._operands(p) for p in ready if p.x and not p.looks_up}
        shapes = [operands.shape for operands in products.values()]
        tiles = iter(tuning.choose_tiles(shapes, self.target) if shapes else ())
        work: list[jobs.Job] = []
        for p in (p for p in ready if p.x):
            use = self._use_gradient(p.layer, self.arena.layer(p.layer).offset, is_weight=True)
            if p in products:
                work.append(self._counted(self.step.own_product(products[p], use, next(tiles))))
            else:
                work.append(self._counted(table_sums(p, self.arena, use)))
        work += [job for p in ready for job in self._bias(p)]
        self.step.emit(work, {parameters_name(p.layer) for p in ready})

    def add_up(
        self, layer: Layer, count: int, weights: jobs.View, biases: jobs.View
    ) -> list[jobs.Job]:
        """The jobs that sum and use `count` parts of a layer's gradient, a row each."""
        wide = self.arena.layer(layer)
        return [
            self._column_sums(layer, offset, count, parts, is_weight=parts is weights)
            for offset, parts in ((wide.offset, weights), (wide.bias_span.start, biases))
        ]

    def _column_sums(
        self, layer: Layer, offset: int, rows: int, source: jobs.View, *, is_weight: bool = False
    ) -> jobs.Job:
        use = self._use_gradient(layer, offset, is_weight=is_weight)
        strips = self.step.strips(source.ld, 64 if is_weight else 32)
        return self._counted(jobs.ColumnSums(**strips, m=rows, delta=replace(source), epilogue=use))

    def _counted(self, job: jobs.Job) -> jobs.Job:
        """Gives each of a job's blocks a part of the penalty, if it has one to report."""
        for update in job.walk():
            if isinstance(update, jobs.Update) and update.reports:
                update.first_part, update.by_warps = (
                    self.penalty_parts,
                    isinstance(job, jobs.Product),
                )
                self.penalty_parts += job.blocks * (tuning.WARPS if update.by_warps else 1)
        return job

    def sum_slabs(self, delta: op.Buffer, gate: jobs.Gate | None = None) -> None:
        """Starts the biases' gradient, if the batch is tall and that is not yet done."""
        height = self.arena.height(delta)
        slab = tuning.slab_rows(height)
        if slab is None or delta in self.slabs:
            return
        source, count = self.arena.view(delta), ceil_div(height, slab)
        offset = self.arena.reserve(count * source.ld * self.target.real_bytes)
        out = jobs.View(name=f"{delta.name}_slabs", offset=offset, ld=source.ld, exact=True)
        self.slabs[delta] = count, replace(out)
        strips = self.step.strips(source.ld, 128)
        strips["blocks"] *= count
        job = jobs.SlabSums(
            **strips,
            m=height,
            slab=slab,
            delta=source,
            out=out,
            gated=gate is not None,
            epilogue=gate,
        )
        self.step.emit([job], {out.name, delta.name})

    def _operands(self, p: op.Gradient, first: int = 0, most: int | None = None) -> jobs.Operands:
        """The product for at most `most` rows of the weights, from row `first`."""
        assert p.x is not None
        layer, x = self.arena.layer(p.layer), self.arena.view(p.x)
        return jobs.Operands(
            m=min(layer.fan_in - first, most or layer.fan_in),
            n=layer.fan_out,
            k=self.arena.height(p.delta),
            a=replace(x, offset=x.offset + first * self.target.operand_bytes),
            b=self.arena.view(p.delta),
            a_k_major=False,
            b_k_major=False,
        )

    def _piece_rows(self, fan_in: int, fan_out: int) -> int:
        rows = _GRADIENT_BYTES // (fan_out * self.target.real_bytes)
        return min(fan_in, max(tuning.GRAIN, rows - rows % tuning.GRAIN))

    def update_from(self, start: int) -> None:
        """One kernel for all of a plan's updates, from a gradient at that place in the arena."""
        updates = [p for p in self.arena.plan.primitives if isinstance(p, op.Update)]
        work: list[jobs.Job] = []
        for p in updates:
            layer = self.arena.layer(p.layer)
            parts = [(layer.offset, layer.fan_in, True)] * bool(layer.fan_in)
            parts += [(layer.bias_span.start, 1, False)] * p.has_biases
            for offset, rows, is_weight in parts:
                at = start + offset * self.target.real_bytes
                sums = jobs.View(name="gradient", offset=at, ld=layer.fan_out, exact=True)
                use = self._use_gradient(p.layer, offset, is_weight=is_weight)
                work.append(self._counted(self.step.finishing(rows, layer.fan_out, sums, use)))
        self.step.emit(work, {parameters_name(p.layer) for p in updates})

    def _use_gradient(self, layer: Layer, offset: int, *, is_weight: bool) -> jobs.Accumulate:
        name, ld = parameters_name(layer), self.arena.layer(layer).fan_out
        for update in self.arena.plan.primitives:
            if isinstance(update, op.Update) and update.layer == layer:
                l1, l2 = update.weight_penalty if is_weight else update.bias_penalty
                return jobs.Update(
                    name=name,
                    offset=offset,
                    ld=ld,
                    optimizer=update.optimizer,
                    is_weight=is_weight or update.decays_biases,
                    l1=float(l1),
                    l2=float(l2),
                    first_part=0,
                )
        return jobs.Accumulate(name=name, offset=offset, ld=ld)

    def _bias(self, p: op.Gradient) -> list[jobs.Job]:
        if not p.biases:
            return []
        layer, whole = (
            self.arena.layer(p.layer),
            (self.arena.height(p.delta), self.arena.view(p.delta)),
        )
        rows, source = self.slabs.get(p.delta, whole)
        return [self._column_sums(p.layer, layer.bias_span.start, rows, source)]
