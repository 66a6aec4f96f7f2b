"""Lays out the jobs of `_native/cuda/spread.cuh`: one hidden layer, resident across the GPU."""

from dataclasses import dataclass, replace
from functools import lru_cache

from densekit._engines.cuda import epilogues, jobs, tuning
from densekit._engines.cuda.layout import Arena, Floor
from densekit._engines.cuda.step import Schedule, StepBuilder
from densekit._engines.cuda.tuning import GRAIN, WARPS, Target, ceil_div, padded
from densekit._math.optimizers import OPTIMIZERS
from densekit._plan import primitives as op

RANKS = 8
#: Each warp has 16 of a block's inputs, and 4 of the rows that it owns.
_MOST_INPUTS, _MOST_ROWS = 16 * WARPS * RANKS, 4 * WARPS * RANKS
#: What a thread can give to the batch, the gradient and the optimizer's slots.
_REGISTERS = 176
#: The batches that are gathered ahead take at most this.
_STOCK_BYTES = 64 << 20


@dataclass(kw_only=True)
class Stock(jobs.Job):
    code = "Stock"
    reading: jobs.Gather
    k: int
    batches: int = 0
    batch_floats: int
    #: It also clears this.
    board: int
    board_quads: int


@dataclass(kw_only=True)
class Spread(jobs.Job):
    code = "SpreadLayer"
    clusters: int
    ranks: int = RANKS
    #: A cluster's units, and a block's inputs and own rows.
    units: int
    k: int
    own: int
    epilogue: jobs.Activate
    head: jobs.Output
    optimizer: str
    decays_biases: bool
    #: The hidden layer's padded shape, and where the layers lie among the padded parameters.
    fan_in: int
    fan_out: int
    stored_weights: int
    stored_biases: int
    stored_top: int
    stored_top_biases: int
    #: The quads of a cluster's small parameters.
    top_quads: int
    #: Places in shared memory, which count floats.
    tallies: int
    batch: int
    weights: int
    inbox: int
    deltas: int
    lines: int
    top: int
    top_slots: int
    top_inbox: int
    #: Places in the arena.
    batches: int = 0
    board: int = 0


@lru_cache(maxsize=32)
def spread_schedule(plan: op.Plan, target: Target, plain_data: bool = False) -> Schedule | None:
    """None unless the plan trains one hidden layer and a few outputs, and fits."""
    if not (target.multiplies_by_groups and plan.is_plain and len(plan.network.layers) == 2):
        return None
    arena, (hidden, top) = Arena(plan, target), plan.network.layers
    if hidden.fan_in > _MOST_INPUTS or top.fan_out > GRAIN or arena.rows > _MOST_ROWS:
        return None
    units = tuning.spread_units(hidden.fan_out, target)
    job = _job(arena, units)
    registers = (arena.rows + (1 + OPTIMIZERS[job.optimizer].slots) * units) // 2
    if registers > _REGISTERS or job.shared_bytes > target.shared_bytes:
        return None
    step = StepBuilder(arena, resident=True, plain_data=plain_data)
    step.launches.append(jobs.Phase(jobs=[job], cluster=RANKS, together=True))
    stock = _stock(step, job)
    step.most_steps = _STOCK_BYTES // (size := 4 * stock.batch_floats)
    made = step.finish(penalty_parts=WARPS * job.blocks)
    job.batches = stock.batches = arena.reserve(size * made.steps_per_graph)
    return replace(made, stock_bytes=size)


def _stock(step: StepBuilder, job: Spread) -> Stock:
    quads, reading = 2 * 4 * job.own * job.blocks, step.gather(ahead=0, columns=RANKS * job.k)
    job.board = step.arena.reserve(16 * quads)
    stock = Stock(
        blocks=reading.blocks,
        reading=reading,
        k=job.k,
        batch_floats=RANKS * step.arena.rows * (job.k + 4),
        board=job.board,
        board_quads=quads,
    )
    step.for_each_step.append(stock)
    return stock


def _job(arena: Arena, units: int) -> Spread:
    _, first, _, head, *_, update = arena.plan.primitives
    assert isinstance(first, op.Forward) and isinstance(head, op.RowLoss)  # noqa: PT018
    assert isinstance(update, op.Update)
    (hidden, top), outputs, floor = arena.network.layers, head.scores.width, Floor()
    k, own = padded(ceil_div(first.x.width, RANKS), 8), padded(ceil_div(arena.rows, RANKS), 4)
    clusters, quads = ceil_div(first.out.width, units), (outputs + 1) * units // 4
    quads += ceil_div(outputs, 4)
    job = Spread(
        blocks=clusters * RANKS,
        clusters=clusters,
        units=units,
        k=k,
        own=own,
        epilogue=epilogues.activate(first, arena, on_chip=True),
        head=replace(epilogues.head(head, arena, on_chip=True), lanes=8),
        optimizer=update.optimizer,
        decays_biases=update.decays_biases,
        fan_in=hidden.fan_in,
        fan_out=hidden.fan_out,
        stored_weights=hidden.offset,
        stored_biases=hidden.bias_span.start,
        stored_top=top.offset,
        stored_top_biases=top.bias_span.start,
        top_quads=quads,
        tallies=floor.take(8),
        batch=floor.take(arena.rows * (k + 4)),
        weights=floor.take(units * k),
        inbox=floor.take(RANKS * own * units),
        deltas=floor.take(RANKS * own * units),
        lines=floor.take(own * (2 * units + 2 * GRAIN + 4)),
        top=floor.take((GRAIN + 1) * (units + 4) + GRAIN),
        top_slots=floor.take(4 * quads * OPTIMIZERS[update.optimizer].slots),
        top_inbox=floor.take(4 * quads * RANKS),
    )
    return replace(job, shared_bytes=floor.size)
