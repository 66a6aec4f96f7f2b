"""Where things lie in device memory: padded parameters, and a plan's buffers in one arena."""

from dataclasses import replace
from typing import Any

import numpy as np

from densekit._engines.cuda import jobs
from densekit._engines.cuda.tuning import GRAIN, Target, padded
from densekit._plan import primitives as op
from densekit._plan.network import Architecture, Layer
from densekit._typing import Array


class PaddedNetwork:
    """A network whose widths are padded with zeros, which stay zero in training."""

    def __init__(self, network: Architecture) -> None:
        self._plain = network
        self.layers: list[Layer] = []
        self.size = 0
        for layer in network.layers:
            self.layers.append(
                Layer(layer.index, padded(layer.fan_in), padded(layer.fan_out), self.size)
            )
            self.size = padded(self.layers[-1].bias_span.stop, 64)

    def pad(self, flat: Array, dtype: np.dtype[Any] | None = None) -> Array:
        """(..., P) to (..., `size`)."""
        if self.size == self._plain.size:
            return np.asarray(flat, dtype)
        wide = np.zeros((*flat.shape[:-1], self.size), dtype or flat.dtype)
        for plain_part, wide_part in self._parts(flat, wide):
            wide_part[:] = plain_part
        return wide

    def unpad(self, wide: Array) -> Array:
        """(..., `size`) to (..., P)."""
        if self.size == self._plain.size:
            return wide
        flat = np.empty((*wide.shape[:-1], self._plain.size), wide.dtype)
        for plain_part, wide_part in self._parts(flat, wide):
            plain_part[:] = wide_part
        return flat

    def _parts(self, flat: Array, wide: Array) -> list[tuple[Array, Array]]:
        parts, leading = [], flat.shape[:-1]
        for plain, layer in zip(self._plain.layers, self.layers, strict=True):
            shapes = [(*leading, each.fan_in, each.fan_out) for each in (plain, layer)]
            # Splitting the last axis gives a view, whatever the strides.
            weights = wide[..., layer.weight_span].reshape(shapes[1])
            parts += [
                (
                    flat[..., plain.weight_span].reshape(shapes[0]),
                    weights[..., : plain.fan_in, : plain.fan_out],
                ),
                (flat[..., plain.bias_span], wide[..., layer.bias_span][..., : plain.fan_out]),
            ]
        return parts


class Arena:
    """Hands out offsets in one allocation. A buffer that stays in shared memory never asks."""

    #: Bytes left unused after each buffer. Tests widen and poison these bands.
    gap = 0

    def __init__(self, plan: op.Plan, target: Target) -> None:
        self.plan = plan
        self.target = target
        self.network = PaddedNetwork(plan.network)
        self.rows = padded(plan.batch)
        self.size = 0
        self.spans: list[tuple[int, int]] = []
        self._views: dict[op.Buffer, jobs.View] = {}

    def reserve(self, size: int) -> int:
        offset = self.size
        self.spans.append((offset, size))
        self.size += padded(size + self.gap, 256)
        return offset

    def height(self, buffer: op.Buffer) -> int:
        return padded(self.plan.shape(buffer)[0])

    def dtype(self, buffer: op.Buffer) -> np.dtype[Any]:
        """The type of its elements. uint16 stands for bf16."""
        short = {"bf16": "uint16", "fp16": "float16"}.get(self.target.precision)
        return np.dtype(
            buffer.dtype or (not buffer.exact and short) or f"f{self.target.real_bytes}"
        )

    def view(self, buffer: op.Buffer) -> jobs.View:
        """A buffer's matrix. The gathered input has two copies, for this step and the next."""
        if buffer not in self._views:
            ld = buffer.width if buffer.dtype else padded(buffer.width)
            gathered = any(
                isinstance(p, op.Gather) and p.out == buffer for p in self.plan.primitives
            )
            self._views[buffer] = self._matrix(buffer, self.height(buffer), ld, gathered)
        return replace(self._views[buffer])

    def stack(self, name: str, top: op.Buffer, bottom: op.Buffer, *, alternates: bool) -> jobs.View:
        """Puts two buffers in one matrix, with `GRAIN` more columns. If it `alternates`, twice."""
        ld = padded(padded(top.width) + GRAIN, 4 * GRAIN)  # whole cache lines
        height = self.height(top) + self.height(bottom)
        self._views[top] = whole = self._matrix(replace(top, name=name), height, ld, alternates)
        below = self.height(top) * ld * self.target.operand_bytes
        self._views[bottom] = replace(whole, offset=whole.offset + below)
        return replace(whole)

    def _matrix(self, buffer: op.Buffer, height: int, ld: int, twice: bool) -> jobs.View:
        size = height * ld * self.dtype(buffer).itemsize
        offset = self.reserve(size)
        flip = self.reserve(size) - offset if twice else 0
        return jobs.View(
            name=buffer.name, offset=offset, ld=ld, flip=flip, exact=buffer.exact, rounded=True
        )

    def leave_unrounded(self, buffer: op.Buffer) -> None:
        """Notes that cuBLAS is the last to write `buffer`, so its readers must round it."""
        self._views[buffer] = replace(self.view(buffer), rounded=False)

    def layer(self, layer: Layer) -> Layer:
        return self.network.layers[layer.index]

    def weights(self, layer: Layer) -> jobs.View:
        wide = self.layer(layer)
        offset = wide.offset * self.target.operand_bytes
        return jobs.View(
            name=parameters_name(layer), offset=offset, ld=wide.fan_out, in_arena=False
        )


class Tiles:
    """Hands out shared memory to a job that has that many `rows` of each buffer there."""

    def __init__(self, target: Target, rows: int) -> None:
        self._target, self._rows = target, rows
        self.size = 0
        self.of: dict[op.Buffer, jobs.Tile] = {}

    def _reserve(self, rows: int, stride: int, item: int) -> jobs.Tile:
        tile = jobs.Tile(offset=self.size, stride=stride)
        self.size += rows * stride * item
        return tile

    def fresh(self, buffer: op.Buffer) -> jobs.Tile:
        item = self._target.real_bytes if buffer.exact else self._target.operand_bytes
        self.of[buffer] = self._reserve(self._rows, padded(buffer.width) + 16 // item, item)
        return self.of[buffer]

    def weights(self, fan_in: int, fan_out: int) -> jobs.Tile:
        return self._reserve(fan_in, fan_out + 8, self._target.operand_bytes)

    def biases(self, count: int) -> jobs.Tile:
        return self._reserve(1, count, self._target.real_bytes)


class Floor:
    """Hands out shared memory. Matrices that are never alive in the same phase may overlap."""

    def __init__(self) -> None:
        self.taken: list[tuple[int, int, range]] = []

    @property
    def size(self) -> int:
        return 4 * max(stop for _, stop, _ in self.taken)

    def take(self, floats: int, first: int = 0, last: int = 1 << 30) -> int:
        start, floats = 0, padded(floats, 32)
        for begin, end, life in sorted(self.taken, key=lambda entry: entry[0]):
            if life.start <= last and first < life.stop and begin < start + floats:
                start = max(start, end)
        self.taken.append((start, start + floats, range(first, last + 1)))
        return start


def parameters_name(layer: Layer) -> str:
    """What jobs call a layer's parameters and slots, when they say what they read and write."""
    return f"layer{layer.index}"
