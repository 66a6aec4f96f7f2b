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
        for buffer in plan.carried:
            pointer, shape, dtype = _stored(program, buffer)
            if buffer.name not in self._arrays:
                self._stream.fill(pointer, shape[0] * shape[1] * dtype.itemsize)
                continue
            given = self._arrays[buffer.name][model]
            assert given.shape == plan.shape(buffer)
            if dtype == np.uint16:  # bf16
                given = (given.astype(np.float32).view(np.uint32) + 0x8000) >> 16
            wide = np.zeros(shape, dtype)
            wide[: len(given), : buffer.width] = given
            self._stream.upload(pointer, wide)
        self._holder = program, model

    def recall(self) -> dict[str, Array]:
        """All the arrays, up to date."""
        program, model = self._holder or (None, 0)
        for buffer in program.schedule.arena.plan.carried if program else ():
            assert program is not None
            pointer, shape, dtype = _stored(program, buffer)
            rows, width = program.schedule.arena.plan.shape(buffer)
            values = self._stream.download(np.empty((rows, shape[1]), dtype), pointer)[:, :width]
            if dtype == np.uint16:
                values = (values.astype(np.uint32) << 16).view(np.float32)
            values = values.astype(np.promote_types(dtype, "f4") if dtype == "f2" else values.dtype)
            others = self._arrays.get(buffer.name, np.zeros((self._models, 1, 1), values.dtype))
            parts = [values if m == model else others[m] for m in range(self._models)]
            self._arrays[buffer.name] = np.stack(np.broadcast_arrays(*parts), dtype=values.dtype)
        self._holder = None
        return dict(self._arrays)


def _stored(program: Program, buffer: Buffer) -> tuple[int, tuple[int, int], np.dtype[Any]]:
    """A buffer's address, its padded shape and its type."""
    arena = program.schedule.arena
    view = arena.view(buffer)
    return program.arena.pointer + view.offset, (arena.height(buffer), view.ld), arena.dtype(buffer)
