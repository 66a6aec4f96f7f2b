"""Lays out the job of `_native/cuda/chain.cuh` in shared memory."""

from collections.abc import Sequence
from copy import deepcopy

from densekit._engines.cuda import epilogues, jobs, tuning
from densekit._engines.cuda.layout import Arena, Tiles
from densekit._plan import primitives as op

_MOST_LINKS = 12


def chain_length(forwards: Sequence[op.Forward], head: op.RowLoss | op.Output, arena: Arena) -> int:
    """How many of the last layers should be one chain."""
    length = 0
    while arena.target.has_own_products and length < min(len(forwards), _MOST_LINKS):
        trial = build_chain(forwards[-length - 1 :], head, deepcopy(arena))
        if not tuning.chain_pays(arena.height(forwards[-1].out), trial.shared_bytes, arena.target):
            break
        length += 1
    return length


def build_chain(
    forwards: Sequence[op.Forward], head: op.RowLoss | op.Output, arena: Arena
) -> jobs.Chain:
    """The job for these layers, the head, and the layers' backward products if the plan has any."""
    builder = _Builder(arena, arena.height(forwards[-1].out))
    ups = [builder.up(p, len(forwards) - 1 - i) for i, p in enumerate(forwards)]
    scores = builder.tiles[forwards[-1].out]
    delta = builder.floor.fresh(head.delta) if isinstance(head, op.RowLoss) else scores
    backwards = (p for p in arena.plan.primitives if isinstance(p, op.Backward))
    downs = [builder.down(p) for p in backwards if p.layer.index in builder.weights]
    sums_bytes = max(link.parts * builder.rows * (link.n + 4) * 4 for link in (*ups, *downs))
    return jobs.Chain(
        blocks=arena.height(forwards[-1].out) // builder.rows,
        shared_bytes=builder.floor.size + sums_bytes,
        rows=builder.rows,
        sums=builder.floor.size,
        copies=builder.copies,
        ups=ups,
        downs=downs,
        scores=scores,
        delta=delta,
        head=epilogues.head(head, arena),
    )


class _Builder:
    def __init__(self, arena: Arena, height: int) -> None:
        self.arena = arena
        self.target = arena.target
        self.rows = tuning.chain_rows(height, arena.target)
        self.floor = Tiles(arena.target, self.rows)
        self.tiles = self.floor.of
        self.weights: dict[int, jobs.Tile] = {}
        self.copies: list[jobs.Copy] = []

    def _read(self, buffer: op.Buffer) -> jobs.Tile:
        """A buffer's tile, which is copied in if the chain does not make it."""
        if buffer not in self.tiles:
            self.copies.append(
                jobs.Copy(origin=self.arena.view(buffer), to=self.floor.fresh(buffer))
            )
        return self.tiles[buffer]

    def up(self, p: op.Forward, links_after: int) -> jobs.Up:
        layer = self.arena.layer(p.layer)
        weights = self.floor.weights(layer.fan_in, layer.fan_out)
        self.weights[layer.index] = weights
        return jobs.Up(
            n=layer.fan_out,
            k=layer.fan_in,
            parts=tuning.link_parts(layer.fan_out, layer.fan_in, self.target),
            rounded=p.x in self.tiles or self.arena.view(p.x).rounded,
            rows=self._read(p.x),
            weights=weights,
            epilogue=epilogues.activate(p, self.arena, in_chain=True),
            origin=self.arena.weights(p.layer),
            biases=self.floor.biases(layer.fan_out),
            out=self.floor.fresh(p.out),
            slope=self.floor.fresh(p.slope) if p.slope else None,
            keeps_slope=p.slope is not None,
            links_after=links_after,
        )

    def down(self, p: op.Backward) -> jobs.Down:
        layer = self.arena.layer(p.layer)
        self.tiles[p.out] = self._read(p.gate)
        return jobs.Down(
            n=layer.fan_in,
            k=layer.fan_out,
            parts=tuning.link_parts(layer.fan_in, layer.fan_out, self.target),
            rounded=True,
            rows=self.tiles[p.delta],
            weights=self.weights[layer.index],
            epilogue=epilogues.gate(p, self.arena, in_chain=True),
            gates=self.tiles[p.out],
        )
