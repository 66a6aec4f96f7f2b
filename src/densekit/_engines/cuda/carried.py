"""Moves a plan's carried buffers between the host and the arena of the program that runs it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from densekit._engines.cuda.graph import Program
from densekit._plan.primitives import Buffer
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Stream


class Carried:
    """`State.carried`. One model's part of it stays on the device until something else needs it."""

    def __init__(self, arrays: dict[str, Array], models: int, stream: "Stream") -> None:
        self._arrays, self._models, self._stream = dict(arrays), models, stream
        self._holder: tuple[Program, int] | None = None

    def lend(self, program: Program, model: int) -> None:
        plan = program.schedule.arena.plan
        if not plan.carried or self._holder == (program, model):
            return
        self.recall()
        put_carried(
            program, 0, {name: array[model] for name, array in self._arrays.items()}, self._stream
        )
        self._holder = program, model

    def recall(self) -> dict[str, Array]:
        """All the arrays, up to date."""
        if self._holder:
            program, model = self._holder
            for name, values in get_carried(program, 0, self._stream).items():
                others = self._arrays.get(name, np.zeros((self._models, 1, 1), values.dtype))
                parts = [values if m == model else others[m] for m in range(self._models)]
                self._arrays[name] = np.stack(np.broadcast_arrays(*parts), dtype=values.dtype)
        self._holder = None
        return dict(self._arrays)


def put_carried(program: Program, lane: int, arrays: dict[str, Array], stream: "Stream") -> None:
    """Fills the plan's carried buffers with one model's arrays, or with zeros."""
    plan = program.schedule.arena.plan
    for buffer in plan.carried:
        pointer, shape, dtype = _stored(program, lane, buffer)
        if (given := arrays.get(buffer.name)) is None:
            stream.fill(pointer, shape[0] * shape[1] * dtype.itemsize)
            continue
        assert given.shape == plan.shape(buffer)
        if dtype == np.uint16:  # bf16
            given = (given.astype(np.float32).view(np.uint32) + 0x8000) >> 16
        wide = np.zeros(shape, dtype)
        wide[: len(given), : buffer.width] = given
        stream.upload(pointer, wide)


def get_carried(program: Program, lane: int, stream: "Stream") -> dict[str, Array]:
    plan, arrays = program.schedule.arena.plan, {}
    for buffer in plan.carried:
        pointer, shape, dtype = _stored(program, lane, buffer)
        rows, width = plan.shape(buffer)
        values = stream.download(np.empty((rows, shape[1]), dtype), pointer)[:, :width]
        if dtype == np.uint16:
            values = (values.astype(np.uint32) << 16).view(np.float32)
        arrays[buffer.name] = values.astype(np.float32 if dtype == "f2" else values.dtype)
    return arrays


def _stored(
    program: Program, lane: int, buffer: Buffer
) -> tuple[int, tuple[int, int], np.dtype[Any]]:
    """A buffer's address, its padded shape and its type."""
    arena = program.schedule.arena
    view = arena.view(buffer)
    pointer = program.arena.pointer + lane * arena.size + view.offset
    return pointer, (arena.height(buffer), view.ld), arena.dtype(buffer)
