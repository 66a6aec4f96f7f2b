"""The jobs of `_native/cuda/mixing.cuh`, for the stages that are not products."""

from dataclasses import dataclass

from densekit._engines.cuda import epilogues, jobs
from densekit._engines.cuda.layout import Arena
from densekit._engines.cuda.tuning import GRAIN, THREADS, WARPS, ceil_div, padded
from densekit._plan import primitives as op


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


def mixing_job(p: op.Mix | op.Unmix, arena: Arena) -> MixQuads:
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
    table = arena.layer(p.layer)
    return TableSums(
        blocks=table.fan_in // WARPS * ceil_div(table.fan_out, 128),
        shared_bytes=4 * 1024,
        m=arena.height(p.delta),
        x=arena.view(p.x),
        delta=arena.view(p.delta),
        epilogue=epilogue,
    )
