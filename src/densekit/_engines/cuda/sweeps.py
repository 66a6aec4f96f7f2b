"""Lays out the job of `_native/cuda/sweeps.cuh` in clusters, registers and shared memory."""

from dataclasses import dataclass, replace

from densekit._engines.cuda import gibbs_jobs, jobs, tuning
from densekit._engines.cuda.tuning import THREADS, WARPS, Target, ceil_div, padded

#: A thread's registers for weights and sums. The rest of its 255 go to the draws.
_REGISTERS = 192
_TALLY_BYTES = 128


@dataclass(kw_only=True)
class Slice(jobs.Config):
    """A side of `n` units, of which a block draws at `most` that many, given the other's `k`."""

    hidden: bool
    n: int
    k: int
    most: int
    groups: int
    tiles: int
    held: int
    sums: int = 0
    sums_stride: int
    #: Where its states lie in shared memory, and the other's.
    state: int
    given: int
    #: Where the weights lie on their way to registers, and where the others stay.
    passing: jobs.Tile
    rest: jobs.Tile

    @property
    def parts(self) -> int:
        return WARPS // self.groups


@dataclass(kw_only=True)
class Half(jobs.Config):
    epilogue: gibbs_jobs.Draw
    #: Whether it is the job's first half sweep, and whether its last.
    opens: bool = False
    closes: bool = False


@dataclass(kw_only=True)
class Run(jobs.Config):
    count: int
    halves: list[Half]


@dataclass(kw_only=True)
class Sweeps(jobs.Job):
    code = "Sweeps"
    cluster: int
    rows: int
    weights: jobs.View
    start: jobs.View
    start_place: int
    start_width: int
    visible: Slice
    hidden: Slice
    runs: list[Run]
    tallies: int = 0


def build_sweeps(runs: list[Run], first: jobs.Operands, target: Target) -> Sweeps | None:
    """None if kernels of their own are faster. `first` is the first half sweep's product."""
    if target.arch != 90 or target.laned or target.precision not in ("fp16", "bf16", "tf32"):
        return None
    halves = sum(run.count * len(run.halves) for run in runs)
    options = [
        (tuning.sweeps_ns(halves, first.shape, cluster, rows, target), job)
        for cluster in (2, 4, 8)
        for rows in (8, 16)
        if (job := _lay_out(runs, first, cluster, rows, target))
    ]
    if not options:
        return None
    time, job = min(options, key=lambda option: option[0])
    if not tuning.sweeps_pay(time, halves, first.shape, target):
        return None
    runs[0].halves[0].opens = runs[-1].halves[-1].closes = True
    # Stores would add a fifth to a half sweep, so only the last of each sample is made.
    draws = [half.epilogue for run in runs for half in run.halves]
    for place, draw in enumerate(draws):
        draw.stores_sample = all(later.sample != draw.sample for later in draws[place + 1 :])
    return job


def _lay_out(
    runs: list[Run], first: jobs.Operands, cluster: int, rows: int, target: Target
) -> Sweeps | None:
    item, from_hidden = target.operand_bytes, not runs[0].halves[0].epilogue.side.hidden
    widths = (first.n, first.k) if from_hidden else (first.k, first.n)
    if min(widths) < 16 * cluster:
        return None
    states = _TALLY_BYTES, _TALLY_BYTES + rows * widths[0] * item
    size = _TALLY_BYTES + rows * sum(widths) * item
    slices = [_slice(hidden, widths, states, cluster, target) for hidden in (False, True)]
    # Each quad of draws takes about 12 registers while it waits for its sums.
    spare = _REGISTERS - max(
        s.tiles * rows // 2 + 12 * (ceil_div(rows * s.most, 4 * THREADS) - 1) for s in slices
    )
    if spare < 0:
        return None
    passed = kept = size
    for s in slices:
        s.sums, kept = kept, kept + 4 * s.parts * rows * s.sums_stride
        turn_k = s.parts * target.depth
        s.held = min(ceil_div(s.k, turn_k), spare // (4 * s.tiles))
        spare, held_k = spare - 4 * s.tiles * s.held, min(s.k, s.held * turn_k)
        s.passing, passed = _weights(s, held_k, passed, item)
        s.rest, kept = _weights(s, s.k - held_k, kept, item)
    if max(passed, kept) > target.shared_bytes - 1024:
        return None
    return Sweeps(
        blocks=first.m // rows * cluster,
        shared_bytes=max(passed, kept),
        cluster=cluster,
        rows=rows,
        weights=replace(first.b),
        start=replace(first.a),
        start_place=states[from_hidden],
        start_width=first.k,
        visible=slices[0],
        hidden=slices[1],
        runs=runs,
    )


def _slice(
    hidden: bool, widths: tuple[int, int], states: tuple[int, int], cluster: int, target: Target
) -> Slice:
    n, k = widths[hidden], widths[not hidden]
    tiles = ceil_div(n // 16, cluster)

    def traffic(groups: int) -> int:
        """Through shared memory, for 8 rows: weights, the given states, and the parts of sums."""
        fragments = ceil_div(tiles, groups) * ceil_div(k // target.depth, WARPS // groups)
        return 512 * WARPS * fragments + 256 * groups * k // target.depth + 8192 * tiles // groups

    groups, nowhere = min((1, 2, 4, 8), key=traffic), jobs.Tile(offset=0, stride=0)
    return Slice(
        hidden=hidden,
        n=n,
        k=k,
        most=16 * tiles,
        groups=groups,
        tiles=ceil_div(tiles, groups),
        held=0,
        sums_stride=padded(16 * tiles, 32) + 8,
        state=states[hidden],
        given=states[not hidden],
        passing=nowhere,
        rest=nowhere,
    )


def _weights(s: Slice, k: int, offset: int, item: int) -> tuple[jobs.Tile, int]:
    """A tile at that offset for `k` of a slice's weights, and where it ends."""
    lines, stride = (k, s.most + 8) if s.hidden else (s.most * bool(k), k + 16 // item)
    return jobs.Tile(offset=offset, stride=stride), padded(offset + lines * stride * item)
