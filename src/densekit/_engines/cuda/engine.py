"""The CUDA engine: state and data on the device, and programs to run on them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, final

import numpy as np
from scipy import sparse

from densekit._engines.base import Engine, Loader, too_large
from densekit._engines.cuda import tuning
from densekit._engines.cuda.carried import Carried
from densekit._engines.cuda.graph import WORKSPACE_BYTES, Memory, Program
from densekit._engines.cuda.lanes import Lanes
from densekit._engines.cuda.partner import DevicePartner
from densekit._engines.cuda.resident import path_name, resident_schedule
from densekit._engines.cuda.schedule import schedule
from densekit._engines.cuda.source import Source
from densekit._engines.cuda.spread import spread_schedule
from densekit._engines.cuda.staging import DeviceLoader
from densekit._engines.cuda.state import DeviceState
from densekit._engines.cuda.transfer import Awaited, DeviceData, Scratch, Uploads
from densekit._engines.cuda.tuning import Target, ceil_div
from densekit._engines.partners import Partner
from densekit._engines.places import Places
from densekit._engines.ranks import Ranks
from densekit._engines.records import NO_DATA, pack_task
from densekit._plan.inputs import Dataset, DeviceArray, Order, Settings, State, Stretch
from densekit._plan.network import Architecture
from densekit._plan.primitives import Draw, Plan
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Device

#: A prediction moves about this much input, and at most this much output, at a time.
_CHUNK_BYTES = 32 << 20
_MOST_PROGRAMS = 4
#: A fitted model keeps no more than this of a long prediction's activations.
_KEPT_BYTES = 64 << 20


@final
class CudaEngine(Engine):
    name = "cuda-graph"
    flops_per_second = 2e13
    on_gpu = queues = True

    def __init__(self, network: Architecture, precision: str, device: "Device") -> None:
        super().__init__(network, precision)
        self.device = device
        # fp16 rounds a number within its range just as TF32 does, and moves half the bytes.
        operands = "fp16" if precision == "tf32" and network.within_one else precision
        self.target = Target(device.arch, device.sms, device.shared_bytes, operands)
        self.stream = stream = device.stream()
        self.state = DeviceState(network, self.dtype, self.target, stream)
        self.uploads = Uploads(stream)
        #: The packed `Data` of each set that is on the device.
        self.held: dict[Dataset, bytes] = {}
        self._programs: dict[tuple[Plan, Source | None], Program] = {}
        self._workspace = Scratch(stream, "cuBLAS's workspace")
        self._gradient = Scratch(stream, "The gradient")
        self._rows = Scratch(stream, "The order of rows")
        self._numbers = Scratch(stream, "The learning rates")
        self._losses = Awaited(stream, "The losses")
        self._results = Scratch(stream, "The results")
        self._uploaded_rows: Array | None = None
        self._carried = Carried({}, 0, stream)
        self._lanes: Lanes | None = None

    def require_room(self, slots: int) -> None:
        if (needed := self.state.bytes_for(slots)) > (free := self.device.free_bytes()):
            raise too_large("The model", needed, free, self.device.name)

    def write(self, state: State) -> None:
        self.state.reserve(*state.slots.shape[:2])
        self.state.write(0, state)
        self._carried = Carried(state.carried, len(state.steps), self.stream)

    def read(self) -> State:
        return replace(self.state.read(0, len(self.state.steps)), carried=self._carried.recall())

    def read_parameters(self) -> Array:
        return self.state.read_parameters(0, len(self.state.steps))

    def places(self, plan: Plan, data: Dataset, wanted: int) -> Places:
        if self._lanes:
            self._lanes.close()
        self._lanes = Lanes.open(self, plan, data, wanted) if wanted > 1 else None
        return self._lanes or super().places(plan, data, wanted)

    @contextmanager
    def holding(self, *datasets: Dataset) -> Iterator[None]:
        with ExitStack() as stack:
            for data in datasets:
                if data not in self.held:
                    copy = stack.enter_context(closing(DeviceData(data, self.dtype, self.uploads)))
                    stack.enter_context(self.lent(data, copy.record))
            yield

    @contextmanager
    def lent(self, data: Dataset, record: bytes) -> Iterator[None]:
        """Holds data that is already on the device."""
        self.held[data] = record
        try:
            yield
        finally:
            del self.held[data]

    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def loader(self) -> Loader:
        # A spread network's stock of batches would pass the data's limit.
        for key in [key for key, kept in self._programs.items() if kept.schedule.stock_bytes]:
            self._programs.pop(key).close()
        return DeviceLoader(self)

    def train(self, plan: Plan, data: Dataset, stretches: Sequence[Stretch]) -> list[Array]:
        return [self.start(plan, data, [each], model)() for model, each in enumerate(stretches)]

    def start(
        self, plan: Plan, data: Dataset, stretches: Sequence[Stretch], model: int = 0
    ) -> Callable[[], Array]:
        program = self._descending(plan, data)
        return self._start(program, self.held[data], stretches, model, self.state.memory(model))

    def advance(self, plan: Plan, seed: int, schedule: Array) -> None:
        program = self._program(plan)
        task = pack_task(
            NO_DATA,
            Order(0),
            Settings(seed),
            rows=0,
            batch=0,
            steps_done=int(self.state.steps[0]),
            schedule=self._numbers.put(np.asarray(schedule, np.float64)),
            texture=self.texture(plan),
        )
        self._carried.lend(program, 0)
        self.state.steps[0] += len(schedule)
        program.run(self.state.memory(0), task, len(schedule))
        self.stream.synchronize()

    def texture(self, plan: Plan) -> int:
        looks_up = any(isinstance(p, Draw) and p.texture for p in plan.primitives)
        return self.device.sigmoid_texture if looks_up else 0

    def gradient(
        self, plan: Plan, data: Dataset, order: Order, settings: Settings
    ) -> tuple[float, Array]:
        pointer = self._gradient.reserve(self.state.padded.size * self.dtype.itemsize)
        loss = self.gradient_into(pointer, plan, data, order, settings)
        return loss, self.state.download(pointer)

    def gradient_into(
        self,
        pointer: int,
        plan: Plan,
        data: Dataset,
        order: Order,
        settings: Settings,
    ) -> float:
        """Like `gradient`, which it leaves padded at that address."""
        self.stream.fill(pointer, self.state.padded.size * self.dtype.itemsize)
        memory = self.state.memory(0)._replace(slots=pointer)
        whole = Stretch(settings, order, 0, np.zeros(ceil_div(order.count, plan.batch)))
        losses = self._start(self._descending(plan, data), self.held[data], [whole], 0, memory)
        return float(losses()[:, 0].sum())

    def update(self, program: Program, stretch: Stretch) -> float:
        """Runs a step of a program that only updates, and returns the penalty."""
        return float(self._start(program, NO_DATA, [stretch], 0, self.state.memory(0))()[0, 1])

    def partner(self, ranks: Ranks) -> Partner:
        return DevicePartner(self, ranks)

    def _descending(self, plan: Plan, data: Dataset) -> Program:
        program = self._program(plan, None if plan.carried else Source.of(data))
        self.name = path_name(program.schedule)
        return program

    def _start(
        self,
        program: Program,
        data: bytes,
        stretches: Sequence[Stretch],
        model: int,
        memory: Memory,
    ) -> Callable[[], Array]:
        """The stretches share their settings."""
        plan, settings = program.schedule.arena.plan, stretches[0].settings
        before, rates = int(self.state.steps[model]), np.hstack([s.rates for s in stretches])
        table = np.empty(0)
        if plan.optimizer is not None:
            table = replace(stretches[0], rates=rates).schedule(plan.optimizer, before)
        dropout = self._numbers.put(np.append(settings.dropout, table))
        losses, done = self._losses.reserve(16 * len(rates)), 0
        self._carried.lend(program, model)
        for stretch in stretches:
            task = pack_task(
                data,
                stretch.order,
                settings,
                rows=self._order_rows(stretch.order),
                batch=plan.batch,
                group=plan.group,
                first=stretch.first,
                steps_done=before + done,
                dropout=dropout,
                schedule=table.size and dropout + 8 * len(settings.dropout) + 16 * done,
                losses=losses + 16 * done,
                texture=self.texture(plan),
            )
            done += len(stretch.rates)
            if table.size:  # counted first, as a Ctrl-C cannot take back what has been launched
                self.state.steps[model] = before + done
            program.run(memory, task, len(stretch.rates))
        return self._losses.later(np.empty((done, 2)))

    def forward(
        self,
        plan: Plan,
        data: Dataset,
        order: Order,
        settings: Settings | None = None,
    ) -> Array:
        result, group = self._empty_output(plan, order), plan.output.group
        there = data in self.held or isinstance(data.X, DeviceArray)
        chunk = _CHUNK_BYTES // max(result[:1].nbytes, 1 if there else _row_bytes(data))
        chunk = chunk // plan.batch * plan.batch or max(chunk // group, 1) * group
        chunk = chunk if settings is None else order.count
        for start in range(0, order.count, chunk):
            stop = min(start + chunk, order.count)
            if stop - start == order.count and (there or settings):
                piece = data, order
            elif there:
                piece = data, Order(stop - start, order.take(start, stop))
            else:
                plain = order.rows is None and order.key is None
                rows = slice(start, stop) if plain else order.take(start, stop)
                mask = None if data.mask is None else data.mask[rows]
                some = replace(data, X=data.X[rows], y=None, weights=None, mask=mask)
                piece = some, Order(stop - start)
            part = result[start // group : stop // group]
            pointer = self._results.reserve(part.nbytes)
            self.forward_into(pointer, plan, *piece, settings)
            self.stream.download(part, pointer)
        return result

    def forward_into(
        self,
        output: int,
        plan: Plan,
        data: Dataset,
        order: Order,
        settings: Settings | None = None,
        amend: Callable[[], bool] = bool,
    ) -> bool:
        as_it_is = data.shift is None and data.mask is None
        tall = tuning.predicts_by_groups(plan.batch, self.target)
        source = Source.of(data) if tall and as_it_is else None
        program = self._program(plan, source)
        with self.holding(data):
            task = pack_task(
                self.held[data],
                order,
                settings or Settings(),
                rows=self._order_rows(order),
                batch=plan.batch,
                group=plan.group,
                dropout=self._numbers.put(np.array(settings.dropout, float)) if settings else 0,
                output=output,
                texture=self.texture(plan),
            )
            finite = program.predict(
                self.state.memory(0), task, ceil_div(order.count, plan.batch), amend
            )
        if tall and program.arena.size > _KEPT_BYTES:
            self._programs.pop((plan, source)).close()
        return finite

    def prediction_batch(self, rows_on_device: int = 0) -> int:
        choose = partial(tuning.prediction_batch, self.network.widths, rows_on_device)
        best = choose(lambda: sys.maxsize, self.target)
        # The driver takes a tenth of a millisecond to say how much is free.
        has_room = any(plan.batch == best for plan, _ in self._programs)
        return best if has_room else choose(self.free_bytes, self.target)

    def _order_rows(self, order: Order) -> int:
        if order.rows is None:
            return 0
        if order.rows is not self._uploaded_rows:
            self._rows.put(order.rows)
            self._uploaded_rows = order.rows
        return self._rows.reserve(order.rows.nbytes)

    def _program(self, plan: Plan, source: Source | None = None) -> Program:
        """With a `source`, it takes only data of that form, and may be resident."""
        if (plan, source) not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                self._carried.recall()
                self._programs.pop(next(iter(self._programs))).close()
            self._programs[plan, source] = self._build(plan, source)
        return self._programs[plan, source]

    def _build(self, plan: Plan, source: Source | None) -> Program:
        plain = source is not None and source.plain_floats
        kept = source and (
            (not source.streamed and spread_schedule(plan, self.target, plain))
            or resident_schedule(plan, self.target, source, 1)
        )
        if kept:
            if (program := Program(kept, self.stream)).fits():
                return program
            program.close()
        scheduled = schedule(plan, self.target, plain_data=plain)
        workspace = self._workspace.reserve(WORKSPACE_BYTES) if scheduled.library_products else 0
        return Program(scheduled, self.stream, workspace)

    def close(self) -> None:
        while self._programs:
            self._programs.popitem()[1].close()
        for part in vars(self).values():
            if isinstance(part, Scratch | Awaited | DeviceState | Uploads | Lanes):
                part.close()
        self._lanes = None
        self.stream.close()


def _row_bytes(data: Dataset) -> int:
    """The size of an average row of X."""
    X = data.X
    if sparse.issparse(X):
        return int(X.nnz * (X.dtype.itemsize + 4) // X.shape[0] + 8)
    return int(X.shape[1] * X.dtype.itemsize)
