"""The contract that every engine meets."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from densekit._engines.partners import HostPartner, Partner
from densekit._engines.places import OnePlace, Places
from densekit._engines.ranks import Ranks
from densekit._plan.inputs import Dataset, Order, Settings, State, Stretch
from densekit._plan.network import Architecture
from densekit._plan.primitives import Buffer, Plan
from densekit._plan.windows import Window
from densekit._typing import Array


class DeviceError(RuntimeError):
    """The device that was asked for is missing, or has failed."""

    __module__ = "densekit"


def too_large(what: str, needed: int, available: int, where: str) -> MemoryError:
    return MemoryError(
        f"{what} would take {needed / 2**30:,.1f} GiB, but {where} has "
        f"{available / 2**30:,.1f} GiB to give. Use narrower layers, a smaller batch or fewer rows."
    )


@cache
def host_bytes() -> int:
    """The machine's memory, or the limit of this process's container if that is lower."""
    if not hasattr(os, "sysconf"):
        return sys.maxsize
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


class Loader:
    """Brings windows of data to an engine, by way of host memory."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine

    def stage(self, window: Window, slot: int) -> None:
        """Gets ready for `load`, on a thread of its own, while that slot is still in use."""

    def load(self, window: Window, slot: int) -> Dataset:
        """Runs on another thread, and takes the place of what was last loaded in that slot."""
        return window.dataset()

    def using(self, part: Dataset) -> AbstractContextManager[None]:
        return self.engine.holding(part)

    def close(self) -> None:
        """Frees its buffers."""


class Engine(ABC):
    """Holds the state of M models of one network, and runs that network's plans on it."""

    #: What `engine_` reports.
    name: str
    #: A low estimate of its speed, by which callers size work that should return promptly.
    flops_per_second: ClassVar[float]
    #: Whether the engine computes on a GPU.
    on_gpu = False
    #: Whether work goes on between `start` and the wait for it.
    queues = False
    #: Its share of the CPU's threads, where other engines work beside it.
    most_threads = sys.maxsize

    def __init__(self, network: Architecture, precision: str) -> None:
        self.network = network
        self.precision = precision
        #: The type of the parameters, and of all arithmetic outside products.
        self.dtype: np.dtype[Any] = np.dtype("float64" if precision == "float64" else "float32")

    @abstractmethod
    def require_room(self, slots: int) -> None:
        """Raises `MemoryError` if one model, with that many optimizer slots, cannot fit."""

    @abstractmethod
    def write(self, state: State) -> None:
        """Takes over `state`. Training may then change its arrays in place."""

    @abstractmethod
    def read(self) -> State:
        """The current state. Further training may change its arrays in place."""

    @abstractmethod
    def read_parameters(self) -> Array:
        """A copy of the parameters, (M, P)."""

    @abstractmethod
    def train(self, plan: Plan, data: Dataset, stretches: Sequence[Stretch]) -> list[Array]:
        """Runs a stretch of steps for each model.

        Returns, for each model, (steps, 2): each batch's mean loss and its L2 penalty.
        """

    def start(self, plan: Plan, data: Dataset, stretches: Sequence[Stretch]) -> Callable[[], Array]:
        """Takes the first model's stretches in turn, and returns what waits for all their losses.

        Unless the engine `queues`, they run only then, and it must be called just once.
        """
        return lambda: np.vstack([self.train(plan, data, [each])[0] for each in stretches])

    @abstractmethod
    def advance(self, plan: Plan, seed: int, schedule: Array) -> None:
        """Runs a plan that reads no data: a step for each row of `schedule`, (steps, 2)."""

    @abstractmethod
    def gradient(
        self, plan: Plan, data: Dataset, order: Order, settings: Settings
    ) -> tuple[float, Array]:
        """The weighted sum of the rows' losses, and its gradient, (P,). No penalty is included."""

    @abstractmethod
    def forward(
        self,
        plan: Plan,
        data: Dataset,
        order: Order,
        settings: Settings | None = None,
    ) -> Array:
        """The plan's output for the rows of `order`, (rows, width).

        A plan that drops units or mixes samples needs `settings`, and is then run in one piece.
        """

    def _empty_output(self, plan: Plan, order: Order) -> Array:
        return np.empty((order.count // plan.output.group, plan.output.width), self.dtype)

    def forward_into(
        self,
        output: int,
        plan: Plan,
        data: Dataset,
        order: Order,
        settings: Settings | None = None,
        amend: Callable[[], bool] = bool,
    ) -> bool:
        """Like `forward`, to an address on the GPU. Only for engines that are `on_gpu`.

        `amend` is called while the GPU works. If it says that it has written other parameters, the
        pass is made again. Returns True if it saw in passing that the rows are finite.
        """
        raise TypeError(f"The {self.name} engine cannot write to a GPU.")

    @contextmanager
    def holding(self, *datasets: Dataset) -> Iterator[None]:
        """Keeps data in the engine's own memory. `train` and `gradient` need theirs held."""
        yield

    def free_bytes(self) -> int:
        return host_bytes()

    def loader(self) -> Loader:
        return Loader(self)

    @abstractmethod
    def partner(self, ranks: Ranks) -> Partner:
        """For its one model. All the ranks must ask at once."""

    def places(self, plan: Plan, data: Dataset, wanted: int) -> Places:
        """Room for at most that many models at a time, on data like that. It replaces the state."""
        return OnePlace(self, plan)

    def steps_per_call(self, plan: Plan) -> int:
        """About a quarter of a second's steps: Ctrl-C is answered between calls."""
        # A step costs as much as some 30 more rows would, since it touches every parameter.
        flops = plan.flops_per_row * (plan.batch + 30)
        return max(1, min(8192, 200_000 // plan.length, int(0.25 * self.flops_per_second / flops)))

    def prediction_batch(self, rows_on_device: int = 0) -> int:
        """The batch size to use in prediction plans."""
        return max(1, min(1024, 2**22 // sum(self.network.widths)))

    def close(self) -> None:  # noqa: B027 - engines with no memory of their own need not override it
        """Frees the engine's memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class HostEngine(Engine):
    """An engine that works in place on a state in host memory."""

    _state: State

    def require_room(self, slots: int) -> None:
        needed = self.network.size * (2 + slots) * self.dtype.itemsize
        if needed > host_bytes():
            raise too_large("The model", needed, host_bytes(), "this machine")

    def write(self, state: State) -> None:
        self._state = state.astype(self.dtype, copy=False)

    def read(self) -> State:
        return self._state

    def read_parameters(self) -> Array:
        return self._state.parameters.copy()

    def gradient(
        self, plan: Plan, data: Dataset, order: Order, settings: Settings
    ) -> tuple[float, Array]:
        sums = np.zeros(self.network.size, self.dtype)
        return self.add_gradient(sums, plan, data, order, settings), sums

    @abstractmethod
    def add_gradient(
        self,
        sums: Array,
        plan: Plan,
        data: Dataset,
        order: Order,
        settings: Settings,
    ) -> float:
        """Like `gradient`, which it adds to `sums`."""

    @abstractmethod
    def update(self, plan: Plan, gradient: Array, stretch: Stretch) -> float:
        """Runs a step of a plan that only updates, and returns the penalty."""

    def partner(self, ranks: Ranks) -> Partner:
        return HostPartner(self, ranks)

    def _carried(self, plan: Plan, model: int) -> dict[Buffer, Array]:
        """One model's carried buffers, to be changed in place."""
        arrays = {}
        for buffer in plan.carried:
            dtype, carried = buffer.dtype or self.dtype, self._state.carried
            shape = len(self._state.steps), *plan.shape(buffer)
            given = carried[buffer.name] if buffer.name in carried else np.zeros(shape, dtype)
            assert given.shape == shape
            carried[buffer.name] = np.require(given, dtype, ["C", "A", "W"])
            arrays[buffer] = carried[buffer.name][model]
        return arrays
