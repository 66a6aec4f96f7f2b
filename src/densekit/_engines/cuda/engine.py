"""The graph path of the CUDA engine: state and data on the device, and programs to run on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, final

import numpy as np
from scipy import sparse

from densekit._engines.base import Engine, too_large
from densekit._engines.cuda.carried import Carried
from densekit._engines.cuda.graph import WORKSPACE_BYTES, Memory, Program
from densekit._engines.cuda.layout import PaddedNetwork
from densekit._engines.cuda.schedule import schedule
from densekit._engines.cuda.transfer import ResidentData, Scratch, run_array_kernel
from densekit._engines.cuda.tuning import GRAIN, Target, ceil_div
from densekit._engines.records import NO_DATA, pack_matrix, pack_task
from densekit._plan.inputs import Dataset, DeviceArray, Order, Settings, State, Stretch
from densekit._plan.network import Architecture
from densekit._plan.primitives import Draw, Plan
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Device

#: A prediction moves about this much input, and at most this much output, at a time.
_CHUNK_BYTES = 32 << 20
_MOST_PROGRAMS = 4


@final
class GraphEngine(Engine):
    name = "cuda-graph"
    flops_per_second = 2e13
    on_gpu = True

    def __init__(self, network: Architecture, precision: str, device: "Device") -> None:
        super().__init__(network, precision)
        self.device = device
        # fp16 rounds a number within its range just as TF32 does, and moves half the bytes.
        operands = "fp16" if precision == "tf32" and network.within_one else precision
        self._target = Target(device.arch, device.sms, device.shared_bytes, operands)
        self._padded = PaddedNetwork(network)
        self._stream = stream = device.stream()
        self._programs: dict[Plan, Program] = {}
        self._held: dict[Dataset, ResidentData] = {}
        self._workspace = Scratch(stream, "cuBLAS's workspace")
        self._parameters = Scratch(stream, "The model")
        self._slots = Scratch(stream, "The optimizer's state")
        self._operands = Scratch(stream, "The model's 16-bit copy")
        self._gradient = Scratch(stream, "The gradient")
        self._rows = Scratch(stream, "The order of rows")
        self._numbers = Scratch(stream, "The learning rates")
        self._results = Scratch(stream, "The results")
        self._uploaded_rows: Array | None = None
        self._memories: list[Memory] = []
        self._steps = np.zeros(0, np.int64)
        self._slot_count = 0
        self._carried = Carried({}, 0, stream)

    def require_room(self, slots: int) -> None:
        copy = 2 if self._target.operand_bytes == 2 else 0
        needed = self._padded.size * ((1 + slots) * self.dtype.itemsize + copy)
        if needed > (free := self.device.free_bytes()):
            raise too_large("The model", needed, free, self.device.name)

    def write(self, state: State) -> None:
        state = state.astype(self.dtype, copy=False)
        models, self._slot_count, _ = state.slots.shape
        size, item = self._padded.size, self.dtype.itemsize
        self._steps, self._carried = state.steps, Carried(state.carried, models, self._stream)
        parameters = operands = self._parameters.put(self._padded.pad(state.parameters))
        slot_bytes = self._slot_count * size * item
        slots = self._slots.reserve(models * slot_bytes)
        if state.steps.any():
            self._stream.upload(slots, self._padded.pad(state.slots))
        else:
            self._stream.fill(slots, models * slot_bytes)
        operand_bytes = size * self._target.operand_bytes
        if self._target.operand_bytes == 2:
            operands = self._operands.reserve(models * operand_bytes)
            matrix = pack_matrix(parameters, self.dtype, (size, 1))
            run_array_kernel(
                self._stream, f"to_{self._target.precision}", matrix, (models, size), operands
            )
        self._memories = [
            Memory(
                parameters + m * size * item, slots + m * slot_bytes, operands + m * operand_bytes
            )
            for m in range(models)
        ]

    def read(self) -> State:
        slots = self._download(self._memories[0].slots, len(self._memories), self._slot_count)
        return State(self.read_parameters(), slots, self._steps.copy(), self._carried.recall())

    def read_parameters(self) -> Array:
        return self._download(self._memories[0].parameters, len(self._memories))

    def _download(self, pointer: int, *shape: int) -> Array:
        wide = np.empty((*shape, self._padded.size), self.dtype)
        return self._padded.unpad(self._stream.download(wide, pointer))

    @contextmanager
    def holding(self, *datasets: Dataset) -> Iterator[None]:
        added = [data for data in dict.fromkeys(datasets) if data not in self._held]
        try:
            for data in added:
                self._held[data] = ResidentData(data, self.dtype, self._stream)
            yield
        finally:
            for data in added:
                if data in self._held:
                    self._held.pop(data).close()

    def train(self, plan: Plan, data: Dataset, stretches: Sequence[Stretch]) -> list[Array]:
        assert plan.optimizer is not None
        results = []
        for model, stretch in enumerate(stretches):
            table = stretch.schedule(plan.optimizer, int(self._steps[model]))
            results.append(self._descend(plan, data, stretch, model, self._memories[model], table))
        return results

    def advance(self, plan: Plan, seed: int, schedule: Array, model: int = 0) -> None:
        program = self._program(plan)
        task = pack_task(
            NO_DATA,
            Order(0),
            Settings(seed),
            rows=0,
            batch=0,
            steps_done=int(self._steps[model]),
            schedule=self._numbers.put(np.asarray(schedule, np.float64)),
            texture=self._texture(plan),
        )
        self._carried.lend(program, model)
        self._steps[model] += len(schedule)
        program.run(self._memories[model], task, len(schedule))
        self._stream.synchronize()

    def _texture(self, plan: Plan) -> int:
        looks_up = any(isinstance(p, Draw) and p.texture for p in plan.primitives)
        return self.device.sigmoid_texture if looks_up else 0

    def gradient(
        self, plan: Plan, data: Dataset, order: Order, settings: Settings, model: int = 0
    ) -> tuple[float, Array]:
        size = self._padded.size * self.dtype.itemsize
        memory = self._memories[model]._replace(slots=self._gradient.reserve(size))
        self._stream.fill(memory.slots, size)
        whole = Stretch(settings, order, 0, np.zeros(ceil_div(order.count, plan.batch)))
        losses = self._descend(plan, data, whole, model, memory, None)
        return float(losses[:, 0].sum()), self._download(memory.slots)

    def _descend(
        self,
        plan: Plan,
        data: Dataset,
        stretch: Stretch,
        model: int,
        memory: Memory,
        table: Array | None,
    ) -> Array:
        program = self._program(plan)
        losses = np.empty((len(stretch.rates), 2))
        dropout = stretch.settings.dropout
        numbers = self._numbers.put(np.append(dropout, () if table is None else table))
        results = self._results.reserve(losses.nbytes)
        task = pack_task(
            self._held[data].record,
            stretch.order,
            stretch.settings,
            rows=self._order_rows(stretch.order),
            batch=plan.batch,
            group=plan.group,
            first=stretch.first,
            steps_done=int(self._steps[model]),
            dropout=numbers,
            schedule=0 if table is None else numbers + 8 * len(dropout),
            losses=results,
            texture=self._texture(plan),
        )
        self._carried.lend(program, model)
        if table is not None:  # counted first, as a Ctrl-C cannot take back what has been launched
            self._steps[model] += len(table)
        program.run(memory, task, len(losses))
        return self._stream.download(losses, results)

    def forward(
        self,
        plan: Plan,
        data: Dataset,
        order: Order,
        model: int = 0,
        settings: Settings | None = None,
    ) -> Array:
        result, group = self._empty_output(plan, order), plan.output.group
        resident = data in self._held or isinstance(data.X, DeviceArray)
        chunk = _CHUNK_BYTES // max(result[:1].nbytes, 1 if resident else _row_bytes(data))
        chunk = chunk // plan.batch * plan.batch or max(chunk // group, 1) * group
        chunk = chunk if settings is None else order.count
        for start in range(0, order.count, chunk):
            stop = min(start + chunk, order.count)
            if stop - start == order.count and (resident or settings):
                piece = data, order
            elif resident:
                piece = data, Order(stop - start, order.take(start, stop))
            else:
                plain = order.rows is None and order.key is None
                rows = slice(start, stop) if plain else order.take(start, stop)
                mask = None if data.mask is None else data.mask[rows]
                some = replace(data, X=data.X[rows], y=None, weights=None, mask=mask)
                piece = some, Order(stop - start)
            part = result[start // group : stop // group]
            pointer = self._results.reserve(part.nbytes)
            self.forward_into(pointer, plan, *piece, model, settings)
            self._stream.download(part, pointer)
        return result

    def forward_into(
        self,
        output: int,
        plan: Plan,
        data: Dataset,
        order: Order,
        model: int = 0,
        settings: Settings | None = None,
    ) -> None:
        program = self._program(plan)
        with self.holding(data):
            task = pack_task(
                self._held[data].record,
                order,
                settings or Settings(),
                rows=self._order_rows(order),
                batch=plan.batch,
                group=plan.group,
                dropout=self._numbers.put(np.array(settings.dropout, float)) if settings else 0,
                output=output,
                texture=self._texture(plan),
            )
            program.run(self._memories[model], task, ceil_div(order.count, plan.batch))
            self._stream.synchronize()

    def prediction_batch(self) -> int:
        rows = min(2048, (48 << 20) // ((self.network.widths[0] + sum(self.network.widths)) * 4))
        return max(GRAIN, 1 << rows.bit_length() >> 1)

    def _order_rows(self, order: Order) -> int:
        if order.rows is None:
            return 0
        if order.rows is not self._uploaded_rows:
            self._rows.put(order.rows)
            self._uploaded_rows = order.rows
        return self._rows.reserve(order.rows.nbytes)

    def _program(self, plan: Plan) -> Program:
        if plan not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                self._carried.recall()
                self._programs.pop(next(iter(self._programs))).close()
            scheduled = schedule(plan, self._target)
            workspace = (
                self._workspace.reserve(WORKSPACE_BYTES) if scheduled.library_products else 0
            )
            self._programs[plan] = Program(scheduled, self._stream, workspace)
        return self._programs[plan]

    def close(self) -> None:
        while self._programs:
            self._programs.popitem()[1].close()
        for part in vars(self).values():
            if isinstance(part, Scratch):
                part.close()
        self._stream.close()


def _row_bytes(data: Dataset) -> int:
    """The size of an average row of X."""
    X = data.X
    if sparse.issparse(X):
        return int(X.nnz * (X.dtype.itemsize + 4) // X.shape[0] + 8)
    return int(X.shape[1] * X.dtype.itemsize)
