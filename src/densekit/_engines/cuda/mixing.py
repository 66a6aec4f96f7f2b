"""The jobs of `_native/cuda/mixing.cuh` and `tables.cuh`, for the stages that are not products."""

from dataclasses import dataclass

from densekit._engines.cuda import epilogues, jobs
from densekit._engines.cuda.layout import Arena
from densekit._engines.cuda.tuning import GRAIN, THREADS, WARPS, ceil_div, padded
from densekit._plan import primitives as op
from densekit._plan.network import ENTRY_GRAIN, ENTRY_WIDTH


@dataclass(kw_only=True)
class MixQuads(jobs.Job):
    """The result is m x n. With a `delta`, it is the backward pass's."""

    code = "MixQuads"
    mixer: str
    m: int
    n: int
    x: jobs.View
    width: int
    group: int
    steps: int
    #: Offsets: of a table or of the scales, and of the running statistics.
    parameters: int
    means: int
    variances: int
    epsilon: float
    momentum: float
    batch_statistics: bool
    tracks: bool
    delta: jobs.View | None
    scaled: jobs.View | None
    epilogue: jobs.Epilogue | None


class MixRows(MixQuads):
    code = "MixRows"


class MixColumns(MixQuads):
    code = "MixColumns"


@dataclass(kw_only=True)
class TableSums(jobs.Job):
    code = "TableSums"
    m: int
    x: jobs.View
    delta: jobs.View
    epilogue: jobs.Epilogue


@dataclass(kw_only=True)
class EmbedColumns(jobs.Job):
    """The result is m x n. `width` of its columns are real, of which `passed` are copied."""

    code = "EmbedColumns"
    m: int
    n: int
    width: int
    passed: int
    starts: tuple[int, ...]
    x: jobs.View
    parameters: int
    epilogue: jobs.Epilogue


@dataclass(kw_only=True)
class EntrySums(TableSums):
    code = "EntrySums"
    passed: int
    starts: tuple[int, ...]
    #: For each block, the column whose entries it takes.
    columns: tuple[int, ...]


def _embed_columns(p: op.Mix, arena: Arena) -> EmbedColumns:
    m, n = arena.height(p.out), padded(p.out.width)
    return EmbedColumns(
        blocks=ceil_div(m * n // 4, THREADS),
        m=m,
        n=n,
        width=p.out.width,
        passed=p.stage.passed,
        starts=p.stage.starts,
        x=arena.view(p.x),
        parameters=arena.layer(p.layers[0]).offset,
        epilogue=epilogues.activate(p, arena),
    )


def mixing_job(p: op.Mix | op.Unmix, arena: Arena) -> jobs.Job:
    if isinstance(p, op.Mix) and p.stage.kind == "table":
        return _embed_columns(p, arena)
    mix, back = (p.mix, p) if isinstance(p, op.Unmix) else (p, None)
    result = mix.x if back else mix.out
    m, n = arena.height(result), padded(result.width)
    kind, blocks, shared_bytes = MixQuads, ceil_div(m * n // 4, THREADS), 0
    if mix.stage.kind in ("softmax", "layer_norm"):
        kind, blocks = MixRows, m // WARPS
    elif mix.stage.kind == "batch_norm":
        kind, blocks, shared_bytes = MixColumns, n // GRAIN, WARPS * GRAIN * arena.target.real_bytes
    epilogue: jobs.Epilogue | None
    if back:
        epilogue = epilogues.gate(back, arena) if back.out else None
    else:
        epilogue = epilogues.activate(mix, arena)
    offsets = [arena.layer(layer).offset for layer in mix.layers] + [0] * 4
    return kind(
        blocks=blocks,
        shared_bytes=shared_bytes,
        mixer=f"{mix.stage.kind}_mixer",
        m=m,
        n=n,
        x=arena.view(mix.x),
        width=mix.x.width,
        group=mix.x.group,
        steps=mix.steps,
        parameters=offsets[0],
        means=offsets[2],
        variances=offsets[3],
        epsilon=float(mix.stage.epsilon),
        momentum=float(mix.stage.momentum),
        batch_statistics=mix.batch_statistics,
        tracks=mix.tracks and not back,
        delta=arena.view(back.delta) if back else None,
        scaled=arena.view(back.scaled) if back and back.scaled else None,
        epilogue=epilogue,
    )


def table_sums(p: op.Gradient, arena: Arena, epilogue: jobs.Epilogue) -> TableSums:
    assert p.x is not None
    if p.table:
        columns = [j for j, size in enumerate(p.table.sizes) for _ in range(size // ENTRY_GRAIN)]
        return EntrySums(
            blocks=len(columns),
            shared_bytes=THREADS * ENTRY_WIDTH * arena.target.real_bytes,
            m=arena.height(p.delta),
            x=arena.view(p.x),
            delta=arena.view(p.delta),
            epilogue=epilogue,
            passed=p.table.passed,
            starts=p.table.starts,
            columns=tuple(columns),
        )
    table = arena.layer(p.layer)
    return TableSums(
        blocks=table.fan_in // WARPS * ceil_div(table.fan_out, 128),
        shared_bytes=4 * 1024,
        m=arena.height(p.delta),
        x=arena.view(p.x),
        delta=arena.view(p.delta),
        epilogue=epilogue,
    )
