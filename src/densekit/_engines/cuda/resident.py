"""The resident path: which plans it takes, and where their matrices lie in shared memory."""

from dataclasses import dataclass, replace
from functools import lru_cache

from densekit._engines.cuda import jobs, tuning
from densekit._engines.cuda.layout import Arena, Floor
from densekit._engines.cuda.source import Source
from densekit._engines.cuda.step import Schedule, StepBuilder
from densekit._engines.cuda.tuning import CHUNK, THREADS, WARPS, Target, ceil_div, padded
from densekit._math.optimizers import OPTIMIZERS
from densekit._plan import primitives as op

#: A thread's squares of the gradient take four registers each, of its 255.
_MOST_SQUARES, _CROWDED = 34, 28
_LARGEST_CLUSTER = 8
_DATA_FLOATS = 32


@dataclass(kw_only=True)
class Input(jobs.Config):
    source: int
    sparse: bool
    packed: bool
    width: int
    k: int
    site: int
    #: What a thread can give to values that are on their way.
    registers: int
    panel: int = 0


@dataclass(kw_only=True)
class Layer(jobs.Config):
    """`k` inputs and `n` units, padded. Places in shared memory count floats."""

    k: int
    n: int
    width: int
    activation: str
    site: int
    is_first: bool
    is_last: bool
    #: A narrow layer is the last, and the one below it folds it into its own work.
    is_narrow: bool
    folds: bool
    #: Its first square of the gradient, and its first pair of sums for biases, among a thread's.
    square: int
    vector: int
    #: Where it lies among the padded parameters.
    stored_weights: int
    stored_biases: int
    stored_lines: int
    ld: int
    weights: int = 0
    biases: int = 0
    input: int = 0
    output: int = 0
    delta: int = 0
    #: Negative if its outputs give them. If they are not on the chip, it counts the arena's bytes.
    slopes: int = -1
    slopes_on_chip: bool = False


@dataclass(kw_only=True)
class Resident(jobs.Job):
    code = "Resident"
    input: Input
    layers: list[Layer]
    last: Layer
    loss: str
    optimizer: str
    decays_biases: bool
    #: Whether it multiplies by Hopper's warp groups.
    by_groups: bool
    squares: int
    vectors: int
    step_ns: int
    data: int = 0
    data_floats: int = _DATA_FLOATS
    rates: int = 0
    indices: int = 0
    #: Where a cluster's blocks receive each other's sums, and count them.
    exchange: int = 0
    tallies: int = 0
    #: The slots' place in the arena.
    spare: int = 0


def path_name(schedule: Schedule) -> str:
    return "cuda-resident" if schedule.resident else "cuda-graph"


def resident_schedule(
    plan: op.Plan, target: Target, source: Source, models: int
) -> Schedule | None:
    """None unless the plan fits, and is faster so than on the graph path for that many models."""
    found = _schedule(plan, replace(target, laned=models > 1), source)
    if found is None:
        return None
    shapes = [(layer.k, layer.n) for layer in found[1].layers]
    pays = tuning.resident_pays(shapes, found[1].blocks, plan.batch, models, target)
    return found[0] if pays else None


@lru_cache(maxsize=32)
def _schedule(plan: op.Plan, target: Target, source: Source) -> tuple[Schedule, Resident] | None:
    if not plan.is_plain or target.arch < 80 or target.precision not in ("tf32", "float32"):
        return None
    for blocks in range(1, (_LARGEST_CLUSTER if target.arch == 90 else 1) + 1):
        arena = Arena(plan, target)
        job = _job(arena, source, blocks)
        if blocks > 1 and (job.layers[0].n > 2 * CHUNK or len(job.layers) == 1):
            break
        if job.squares <= _MOST_SQUARES and _lay_out(job, arena):
            step = StepBuilder(arena, resident=True)
            step.loss_parts = WARPS
            step.launches.append(jobs.Phase(jobs=[job], cluster=blocks))
            return step.finish(penalty_parts=WARPS * blocks), job
    return None


def _job(arena: Arena, source: Source, blocks: int) -> Resident:
    gather, *rest = arena.plan.primitives
    passes = [p for p in rest if isinstance(p, op.Forward)]
    head, update = rest[len(passes)], rest[-1]
    assert isinstance(gather, op.Gather) and isinstance(head, op.RowLoss)  # noqa: PT018
    assert isinstance(update, op.Update)
    k = ceil_div(gather.out.width, blocks)
    k = padded(k, 16 if ceil_div(passes[0].out.width, CHUNK) % 2 else 8)
    narrow = len(passes) > 1 and passes[-1].out.width <= tuning.GRAIN
    layers, squares, vectors = list[Layer](), 0, 0
    for p in passes:
        stored, is_narrow = arena.layer(p.layer), narrow and p is passes[-1]
        n = padded(p.out.width, 8 if is_narrow else 16)
        layer = Layer(
            k=k,
            n=n,
            width=p.out.width,
            activation=str(p.activation),
            site=-1 if p.site is None else p.site,
            is_first=p is passes[0],
            is_last=p is passes[-1],
            is_narrow=is_narrow,
            folds=narrow and p is passes[-2],
            square=squares,
            vector=vectors,
            stored_weights=stored.offset,
            stored_biases=stored.bias_span.start,
            stored_lines=stored.fan_in,
            ld=stored.fan_out,
            slopes=0 if p.slope else -1,
        )
        layers.append(layer)
        # As `Owned` has them.
        tiles = ceil_div(k if is_narrow else n, CHUNK)
        own = tiles if tiles % 2 else tiles // 2
        squares += own * n // 8 if is_narrow else tiles * k // 16
        k, vectors = n, vectors + (1 if is_narrow else own)
    given = Input(
        source=source.source,
        sparse=source.sparse,
        packed=source.packed,
        width=gather.out.width,
        k=layers[0].k,
        site=-1 if gather.site is None else gather.site,
        registers=16 if squares > _CROWDED else 32,
    )
    return Resident(
        blocks=blocks,
        input=given,
        layers=layers,
        last=layers[-1],
        loss=f"{head.loss}_loss",
        optimizer=update.optimizer,
        decays_biases=update.decays_biases,
        by_groups=arena.target.multiplies_by_groups,
        step_ns=int(
            tuning.resident_ns([(x.k, x.n) for x in layers], blocks, arena.plan.batch, arena.target)
        ),
        squares=squares,
        vectors=vectors,
    )


def _lay_out(job: Resident, arena: Arena) -> bool:
    """Gives every matrix its place. False if shared memory is too small."""
    floor, layers, room = Floor(), job.layers, arena.target.shared_bytes
    slots, depth = OPTIMIZERS[job.optimizer].slots, len(layers)
    job.data, job.rates = floor.take(_DATA_FLOATS), floor.take(_DATA_FLOATS)
    job.indices = floor.take(2 * CHUNK)
    for layer in layers:
        layer.weights, layer.biases = (
            floor.take(layer.k * layer.n),
            floor.take((1 + slots) * layer.n),
        )
    below = job.input.panel = floor.take(CHUNK * layers[0].k)
    # Phase i makes layer i's outputs, phase `depth` the last deltas, and each later one the deltas
    # and the gradient of a layer below. The first layer's deltas stay in registers.
    for i, layer in enumerate(layers):
        size = CHUNK * layer.n * (1 + layer.is_narrow)
        layer.input, layer.output = below, floor.take(size, i - layer.is_narrow, 2 * depth - i - 1)
        below = layer.output
    for i, layer in sorted(enumerate(layers), key=lambda entry: -entry[1].n):
        if i or layer.is_last:
            layer.delta = floor.take(CHUNK * layer.n, 2 * depth - i - 1, 2 * depth - i)
    if job.blocks > 1:
        owned = ceil_div(layers[0].n // 16, job.blocks)
        job.tallies = floor.take(4 * WARPS)
        job.exchange = floor.take(4 * THREADS * owned * (job.blocks - 1), 0, 0)
    if floor.size > room:
        return False
    for i, layer in enumerate(layers):
        if layer.slopes >= 0:
            layer.slopes = floor.take(CHUNK * layer.n, i, 2 * depth - i - 1)
            layer.slopes_on_chip = floor.size <= room
            if not layer.slopes_on_chip:
                floor.taken.pop()
                layer.slopes = arena.reserve(4 * job.blocks * CHUNK * layer.n)
    job.shared_bytes = floor.size
    job.spare = arena.reserve(16 * THREADS * job.blocks * job.squares * slots)
    return True
