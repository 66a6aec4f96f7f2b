"""Models' parameters and slots in device memory, padded, one model after another."""

from typing import TYPE_CHECKING, Any

import numpy as np

from densekit._engines.cuda.graph import Memory
from densekit._engines.cuda.layout import PaddedNetwork
from densekit._engines.cuda.transfer import Scratch, run_array_kernel
from densekit._engines.cuda.tuning import Target
from densekit._engines.records import pack_matrix
from densekit._plan.inputs import State
from densekit._plan.network import Architecture
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Stream


class DeviceState:
    def __init__(
        self, network: Architecture, dtype: np.dtype[Any], target: Target, stream: "Stream"
    ) -> None:
        self.padded, self.steps = PaddedNetwork(network), np.zeros(0, np.int64)
        self._dtype, self._target, self._stream = dtype, target, stream
        self._is_short = target.operand_bytes == 2
        purposes = "The model", "The optimizer's state", "The model's 16-bit copy"
        self._parts = [Scratch(stream, purpose) for purpose in purposes]

    def _sizes(self, slots: int) -> tuple[int, int, int]:
        """The bytes of one model's parameters, slots and 16-bit copy."""
        size, item = self.padded.size, self._dtype.itemsize
        return size * item, slots * size * item, 2 * size * self._is_short

    def bytes_for(self, slots: int) -> int:
        return sum(self._sizes(slots))

    def reserve(self, models: int, slots: int) -> None:
        """Makes room, and loses what was there."""
        self._slots, self.steps = slots, np.zeros(models, np.int64)
        parts = zip(self._parts[: 2 + self._is_short], self._sizes(slots), strict=False)
        self._spans = [(part.reserve(models * size), size) for part, size in parts]

    def memory(self, model: int) -> Memory:
        parameters, slots, *short = (start + model * size for start, size in self._spans)
        return Memory(parameters, slots, short[0] if short else parameters)

    def write(self, first: int, state: State) -> None:
        """Its models take the places from `first`."""
        memory, models = self.memory(first), len(state.steps)
        self.steps[first : first + models] = state.steps
        self._stream.upload(memory.parameters, self.padded.pad(state.parameters, self._dtype))
        if state.steps.any():
            self._stream.upload(memory.slots, self.padded.pad(state.slots, self._dtype))
        else:
            self._stream.fill(memory.slots, models * self._spans[1][1])
        self.shorten(first, models)

    def shorten(self, first: int, models: int) -> None:
        """Brings the 16-bit copy of some models' parameters up to date, if there is one."""
        memory, size = self.memory(first), self.padded.size
        if self._is_short:
            matrix = pack_matrix(memory.parameters, self._dtype, (size, 1))
            name = f"to_{self._target.precision}"
            run_array_kernel(self._stream, name, matrix, (models, size), memory.operands)

    def read(self, first: int, models: int) -> State:
        slots = self.download(self.memory(first).slots, models, self._slots)
        steps = self.steps[first : first + models].copy()
        return State(self.read_parameters(first, models), slots, steps)

    def read_parameters(self, first: int, models: int) -> Array:
        return self.download(self.memory(first).parameters, models)

    def download(self, pointer: int, *shape: int) -> Array:
        """Padded buffers of parameters, or the like, as (*shape, P)."""
        wide = np.empty((*shape, self.padded.size), self._dtype)
        return self.padded.unpad(self._stream.download(wide, pointer))

    def close(self) -> None:
        for part in self._parts:
            part.close()
