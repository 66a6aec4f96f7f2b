"""Hands stretches of steps to the C++ machine, which runs them with the GIL released."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, final

import numpy as np
from scipy import sparse

from densekit._engines.base import HostEngine
from densekit._engines.cpu import builds, gibbs
from densekit._engines.cpu.lowering import Form, lower
from densekit._engines.cpu.threads import threads_for
from densekit._engines.halting import between_pieces
from densekit._engines.records import NO_DATA, pack_data, pack_task
from densekit._plan.boltzmann import Boltzmann
from densekit._plan.inputs import Dataset, Order, Settings, State, Stretch
from densekit._plan.network import Architecture
from densekit._plan.primitives import Plan
from densekit._typing import Array

#: Below this share of non-zero values, the first layer multiplies the sparse rows themselves.
_VERY_SPARSE = 0.05


class _HostData:
    """A packed `Data`, and the arrays that it points to."""

    def __init__(self, data: Dataset, dtype: np.dtype[Any]) -> None:
        X, in_place = data.X, None
        self._arrays = [X]
        if sparse.issparse(X):
            special, form = X.nnz < _VERY_SPARSE * X.shape[0] * X.shape[1], Form.VERY_SPARSE
        else:
            special, form = X.dtype == dtype and X.strides[1] == X.itemsize, Form.READY
            in_place = X.ctypes.data, tuple(stride // X.itemsize for stride in X.strides)
        self.form = form if special and data.shift is None and data.mask is None else Form.GENERAL
        self.record = pack_data(data, dtype, self._place, in_place)

    def _place(self, array: Array) -> int:
        self._arrays.append(np.require(array, requirements=["C", "A"]))
        return int(self._arrays[-1].ctypes.data)


@final
class NativeEngine(HostEngine):
    name = "cpu"
    flops_per_second = 3e10

    def __init__(self, network: Architecture, precision: str, build: str | None = None) -> None:
        super().__init__(network, precision)
        self._build = build or builds.best()
        self._held: dict[Dataset, _HostData] = {}
        self._machines: dict[tuple[Plan, int, Form], Any] = {}

    def write(self, state: State) -> None:
        super().write(state)
        if state.slots.size:  # it will be trained, and a store that spans two cache lines is slow
            given = self._state
            given.parameters, given.slots = _aligned(given.parameters), _aligned(given.slots)

    @contextmanager
    def holding(self, *datasets: Dataset) -> Iterator[None]:
        self._held = {data: _HostData(data, self.dtype) for data in datasets}
        try:
            yield
        finally:
            self.close()

    def close(self) -> None:
        self._held.clear()
        self._machines.clear()

    def train(self, plan: Plan, data: Dataset, stretches: Sequence[Stretch]) -> list[Array]:
        assert plan.optimizer is not None
        state, results = self._state, []
        for model, stretch in enumerate(stretches):
            table = stretch.schedule(plan.optimizer, int(state.steps[model]))
            results.append(np.zeros_like(table))
            slots = state.slots[model]
            self._run(
                plan, self._held[data], stretch, model, slots, schedule=table, losses=results[-1]
            )
        return results

    def advance(self, plan: Plan, seed: int, schedule: Array) -> None:
        table = np.ascontiguousarray(schedule, np.float64)
        task = pack_task(
            NO_DATA,
            Order(0),
            Settings(seed),
            rows=0,
            batch=0,
            steps_done=int(self._state.steps[0]),
            schedule=_address(table),
        )
        machine = self._machine(plan, plan.batch, Form.GENERAL, len(table))
        self._state.steps[0] += len(table)
        self._call(machine, plan, task, len(table), 0, None)

    def add_gradient(
        self,
        sums: Array,
        plan: Plan,
        data: Dataset,
        order: Order,
        settings: Settings,
    ) -> float:
        loss = 0.0
        for stretch in _stretches(plan, order, settings, self.steps_per_call(plan)):
            losses = np.empty((len(stretch.rates), 2))
            self._run(plan, self._held[data], stretch, 0, sums, losses=losses)
            loss += float(losses[:, 0].sum())
        return loss

    def update(self, plan: Plan, gradient: Array, stretch: Stretch) -> float:
        assert plan.optimizer is not None
        table, losses = (
            stretch.schedule(plan.optimizer, int(self._state.steps[0])),
            np.empty((1, 2)),
        )
        slots = self._state.slots[0]
        self._run(plan, None, stretch, 0, slots, schedule=table, losses=losses, output=gradient)
        return float(losses[0, 1])

    def forward(
        self,
        plan: Plan,
        data: Dataset,
        order: Order,
        settings: Settings | None = None,
    ) -> Array:
        result = self._empty_output(plan, order)
        held, most = self._held.get(data) or _HostData(data, self.dtype), self.steps_per_call(plan)
        if held.form is Form.VERY_SPARSE and not isinstance(self.network, Boltzmann):
            # The first layer costs only its share of stored values.
            zeros = self.network.widths[0] - data.X.nnz / len(data)
            skipped = 2 * zeros * self.network.widths[1]
            most = int(most * plan.flops_per_row / max(plan.flops_per_row - skipped, 1))
        for stretch in _stretches(plan, order, settings or _NO_SETTINGS, most):
            self._run(plan, held, stretch, 0, None, output=result)
        return result

    def _run(
        self,
        plan: Plan,
        held: _HostData | None,
        stretch: Stretch,
        model: int,
        slots: Array | None,
        **arrays: Array,
    ) -> None:
        order = stretch.order
        if stretch.settings.dropout:
            arrays["dropout"] = np.array(stretch.settings.dropout, np.float64)
        rows = None if order.rows is None else np.ascontiguousarray(order.rows, np.int32)
        task = pack_task(
            held.record if held else NO_DATA,
            order,
            stretch.settings,
            rows=_address(rows),
            batch=plan.batch,
            group=plan.group,
            first=stretch.first,
            steps_done=int(self._state.steps[model]) + (0 if plan.optimizer else stretch.first),
            **{name: _address(array) for name, array in arrays.items()},
        )
        # A fit's threads are started once, for many calls.
        steps = 1000 if self._held else -(-order.count // plan.batch)
        most = plan.batch if plan.placed else max(1, min(plan.batch, order.count))
        machine = self._machine(plan, most, held.form if held else Form.GENERAL, steps)
        if plan.optimizer:  # counted first, as a Ctrl-C during the call is raised on its return
            self._state.steps[model] += len(stretch.rates)
        self._call(machine, plan, task, len(stretch.rates), model, slots)

    def _call(
        self, machine: Any, plan: Plan, task: bytes, steps: int, model: int, slots: Array | None
    ) -> None:
        rest: int | list[int] = self._state.slots.strides[1] // self.dtype.itemsize
        if isinstance(self.network, Boltzmann):
            rest = [_address(array) for array in self._carried(plan, model).values()]
        machine.run(task, steps, _address(self._state.parameters[model]), _address(slots), rest)

    def _machine(self, plan: Plan, rows: int, form: Form, steps: int) -> Any:
        machine = self._machines.get((plan, rows, form))
        if machine is None:
            if isinstance(self.network, Boltzmann):
                program = gibbs.lower(plan, rows, self._build)
            else:
                program = lower(plan, rows, self._build, form)
            gemm = None
            if program.uses_blas:
                from scipy.linalg import cython_blas

                gemm = cython_blas.__pyx_capi__["dgemm" if self.dtype == np.float64 else "sgemm"]
            threads = min(threads_for(plan.flops_per_row * rows, steps), self.most_threads)
            if program.uses_blas and self._build == "portable":
                threads = 1  # BLAS has nearly all the work, and its threads would compete with ours
            kind = getattr(
                builds.load(self._build), f"{program.interpreter}{8 * self.dtype.itemsize}"
            )
            machine = kind(*program.arguments, rows, threads, gemm)
            self._machines[plan, rows, form] = machine
        return machine


_NO_SETTINGS = Settings()


def _stretches(plan: Plan, order: Order, settings: Settings, most: int) -> Iterator[Stretch]:
    """A whole pass, in pieces of `most` steps, between which Ctrl-C is answered."""
    steps = -(-order.count // plan.batch)
    for first in range(0, steps, most):
        if first:
            between_pieces()
        yield Stretch(settings, order, first, np.zeros(min(most, steps - first)))


def _aligned(array: Array) -> Array:
    """A copy in which each row starts on a cache line."""
    *leading, width = array.shape
    line = 64 // array.itemsize
    ld = -(-width // line) * line
    memory = np.empty(math.prod(leading) * ld + line, array.dtype)
    first = -memory.ctypes.data % 64 // array.itemsize
    rows = memory[first : first + len(memory) - line].reshape(*leading, ld)[..., :width]
    rows[:] = array
    return rows


def _address(array: Array | None) -> int:
    return 0 if array is None else int(array.ctypes.data)
