"""A GPU's part in a step across ranks. NCCL sums if each has its own GPU, and else MPI does."""

import struct
import warnings
from typing import TYPE_CHECKING, final

import numpy as np

from densekit._engines.cuda import nccl
from densekit._engines.cuda.graph import Program
from densekit._engines.cuda.schedule import update_schedule
from densekit._engines.cuda.tuning import THREADS, ceil_div
from densekit._engines.partners import Partner
from densekit._engines.ranks import Ranks
from densekit._plan.inputs import Dataset, Order, Settings, Stretch
from densekit._plan.primitives import Plan

if TYPE_CHECKING:
    from densekit._engines.cuda.engine import CudaEngine

SCALING_KERNELS = '#include "cuda/scaling.cuh"\n'


def _link(ranks: Ranks, engine: "CudaEngine") -> nccl.Link | None:
    gpus = tuple(ranks.gathered(engine.device.identity))
    if len(set(gpus)) < ranks.size:
        return None
    if ranks.any(not nccl.is_installed()):
        warnings.warn("nccl4py is not installed, so gradients go through MPI.", stacklevel=1)
        return None
    if gpus not in ranks.links:
        ranks.links[gpus] = nccl.Link(ranks, engine.device)
    return ranks.links[gpus]


@final
class DevicePartner(Partner):
    def __init__(self, engine: "CudaEngine", ranks: Ranks) -> None:
        self._engine, self._ranks, self._link = engine, ranks, _link(ranks, engine)
        self._size = engine.state.padded.size
        self._updates: dict[Plan, Program] = {}

    def _update(self, plan: Plan) -> Program:
        """Its arena starts with the gradient."""
        if plan not in self._updates:
            engine = self._engine
            self._updates[plan] = Program(update_schedule(plan, engine.target), engine.stream)
        return self._updates[plan]

    def pool_gradient(
        self, plan: Plan, data: Dataset, order: Order, settings: Settings, update: Plan
    ) -> float:
        pointer = self._update(update).arena.pointer
        loss = self._engine.gradient_into(pointer, plan, data, order, settings)
        self._add_up(pointer, self._size)
        return loss

    def update(self, plan: Plan, stretch: Stretch) -> float:
        return self._engine.update(self._update(plan), stretch)

    def average(self, share: float, *, slots: bool) -> None:
        engine, memory = self._engine, self._engine.state.memory(0)
        (scale,) = engine.device.kernels([(SCALING_KERNELS, f"scale_{engine.dtype.name}", 0)])
        blocks = min(8 * engine.device.sms, ceil_div(self._size, THREADS))
        for pointer in (memory.parameters, *[memory.slots] * slots):
            engine.stream.launch(scale, blocks, 0, struct.pack("=Qqd", pointer, self._size, share))
            self._add_up(pointer, self._size)
        engine.state.shorten(0, 1)

    def _add_up(self, pointer: int, count: int) -> None:
        stream, dtype = self._engine.stream, self._engine.dtype
        if self._link:
            self._link.add_up(pointer, count, dtype, stream)
            return
        array = stream.download(np.empty(count, dtype), pointer)
        self._ranks.add_up(array)
        stream.upload(pointer, array)

    def close(self) -> None:
        self._engine.stream.synchronize()
        for program in self._updates.values():
            program.close()
