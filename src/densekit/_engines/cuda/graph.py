"""Runs a scheduled plan as CUDA graphs of many steps."""

import struct
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from densekit._engines.cuda import jobs
from densekit._engines.cuda.step import Schedule

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Graph, Stream

_FRAME = struct.Struct("=4Q3i4x")
_MOST_GRAPHS = 16
_ARENA = "One batch's activations"
WORKSPACE_BYTES = 32 << 20
LANE_KERNELS = '#include "cuda/lanes.cuh"\n'


class Memory(NamedTuple):
    """The addresses of one model's state, as in `Frame`."""

    parameters: int
    slots: int
    operands: int


class Program:
    """A plan's kernels, an arena for each lane, and a graph for each model and number of steps."""

    def __init__(
        self, schedule: Schedule, stream: "Stream", workspace: int = 0, lanes: int = 1
    ) -> None:
        self.schedule, self._lanes = schedule, lanes
        self._stream, self._workspace = stream, workspace
        self._target = schedule.arena.target
        self._graphs: dict[tuple[Memory, int], Graph] = {}
        self._warm = False
        device = stream.device
        self.arena = device.allocate(self._arena_bytes(1), _ARENA)
        phases = schedule.phases
        wanted = [(p.source(schedule.layout), jobs.KERNEL_NAME, p.shared_bytes) for p in phases]
        self._kernels = dict(zip(map(id, phases), device.kernels(wanted), strict=True))
        self._matmuls = {
            id(product): device.blas.prepare(product, self._target.precision, WORKSPACE_BYTES)
            for product in schedule.library_products
        }

    def _arena_bytes(self, steps: int) -> int:
        unused = max(0, self.schedule.steps_per_graph - steps) * self.schedule.stock_bytes
        return self._lanes * self.schedule.arena.size - unused

    def run(self, memory: Memory, task: bytes, steps: int) -> None:
        """Starts `steps` steps of a packed `Task`, and returns without waiting for them."""
        if (size := self._arena_bytes(steps)) > self.arena.size:
            self._stream.synchronize()
            self._close_graphs()
            self.arena = self._stream.device.allocate(size, _ARENA)
        if not self._warm:
            # cuBLAS loads its kernels on first use, which must not be during a capture. These
            # products write only to the arena.
            for product in self.schedule.library_products:
                self._multiply(product, memory, 0)
            self._warm = True
        cursor = bytes(8)
        at = self.arena.pointer + self.schedule.layout.task
        self._stream.upload(at, np.frombuffer(task + cursor, np.uint8))
        most = self.schedule.steps_per_graph
        for first in range(0, steps, most):
            self._graph(memory, min(most, steps - first)).launch()

    def predict(self, memory: Memory, task: bytes, steps: int, amend: Callable[[], bool]) -> bool:
        """Like `run`, but waits. `Engine.forward_into` describes `amend` and the result."""
        doubt = self.schedule.doubt
        if doubt is not None:
            self._stream.fill(self.arena.pointer + doubt, 4)
        self.run(memory, task, steps)
        if amend():
            self.run(memory, task, steps)
        if doubt is None:
            self._stream.synchronize()
            return False
        return not self._stream.download(np.empty(1, np.int32), self.arena.pointer + doubt)[0]

    def fits(self) -> bool:
        """Whether the device has room for all the clusters that wait for each other."""
        capacity = self._stream.device.capacity
        return all(
            p.blocks <= p.cluster * capacity(self._kernels[id(p)], p.cluster, p.shared_bytes)
            for p in self.schedule.phases
            if p.together
        )

    def capacity(self) -> int:
        """How many lanes the device runs at once."""
        phase = self.schedule.step[0]
        if not self.schedule.resident or not isinstance(phase, jobs.Phase):
            return self._lanes
        kernel = self._kernels[id(phase)]
        return max(1, self._stream.device.capacity(kernel, phase.blocks, phase.shared_bytes))

    def run_lanes(self, first: Memory, tickets: int, steps: int) -> None:
        """Starts the lanes' tickets, at that address, of which the longest has `steps`."""
        (deal,) = self._stream.device.kernels([(LANE_KERNELS, "deal", 0)])
        layout, most = self.schedule.layout, self.schedule.steps_per_graph
        for done in range(0, steps, most):
            where = tickets, self.arena.pointer + layout.task, layout.lane_bytes
            self._stream.launch(deal, self._lanes, 0, struct.pack("=2Q3q", *where, done, most))
            self._graph(first, min(most, steps - done)).launch()

    def _close_graphs(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].close()

    def close(self) -> None:
        self._close_graphs()
        for matmul in self._matmuls.values():
            matmul.close()
        self.arena.close()

    def _graph(self, memory: Memory, steps: int) -> "Graph":
        graph = self._graphs.pop((memory, steps), None)
        if graph is None:
            graph = self._stream.capture(lambda: self._enqueue(memory, steps))
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[memory, steps] = graph
        return graph

    def _enqueue(self, memory: Memory, steps: int) -> None:
        schedule = self.schedule

        def launch(
            phase: jobs.Phase, blocks: int, slot: int = 0, turn: int = 0, overlap: bool = False
        ) -> None:
            frame = _FRAME.pack(self.arena.pointer, *memory, slot, steps, turn)
            kernel = self._kernels[id(phase)]
            self._stream.launch(
                kernel,
                blocks,
                phase.shared_bytes,
                frame,
                overlap=overlap,
                together=phase.together,
                lanes=self._lanes,
            )

        for phase in schedule.begin:
            launch(phase, steps * phase.blocks)
        if schedule.gather:
            launch(schedule.gather, schedule.gather.blocks)
        # A kernel may start early only after the kernel that the schedule expects before it.
        overlap = False
        for slot in range(1 if schedule.resident else steps):
            turns: Counter[int] = Counter()
            for item in schedule.step:
                if isinstance(item, jobs.Phase):
                    launch(item, item.blocks, slot, turns[id(item)], overlap)
                    turns[id(item)] += 1
                else:
                    self._multiply(item, memory, slot)
                overlap = self._target.overlaps_kernels and isinstance(item, jobs.Phase)
        launch(schedule.end, steps)

    def _multiply(self, p: jobs.LibraryProduct, memory: Memory, slot: int) -> None:
        def address(view: jobs.View) -> int:
            base = self.arena.pointer if view.in_arena else memory.operands
            return base + view.offset + slot % 2 * view.flip

        biases = 0
        if p.biases is not None:  # cuBLAS wants them in the type of the output
            if p.out.exact:
                biases = memory.parameters + p.biases * self._target.real_bytes
            else:
                biases = memory.operands + p.biases * self._target.operand_bytes
        self._matmuls[id(p)].run(
            self._stream,
            address(p.a),
            address(p.b),
            address(p.out),
            biases,
            self._workspace,
        )
