"""Places in which models of one plan train side by side, each on its own rows and settings."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, final

from densekit._math.tallies import tally
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import Dataset, Order, Settings, State, Stretch
from densekit._plan.network import Feedforward
from densekit._plan.primitives import Plan
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.base import Engine


@dataclass(frozen=True, eq=False)
class Course:
    """The same steps, from batch `first`, of each of some orders of the same rows, in turn."""

    data: Dataset
    settings: Settings
    orders: list[Order]
    first: int
    rates: Array  # (orders, steps)


class Rows(NamedTuple):
    data: Dataset
    order: Order

    def targets(self) -> tuple[Array, Array | None]:
        """Theirs, and their weights."""
        data, rows = self.data, slice(None) if self.order.rows is None else self.order.rows
        return data.y[rows], None if data.weights is None else data.weights[rows]


class Places(ABC):
    """Each place holds one model's state. The engine must be holding all the data."""

    count: int

    def __init__(self, engine: "Engine", plan: Plan) -> None:
        self.engine, self.plan = engine, plan

    @property
    def most_steps(self) -> int:
        """The length of courses that end soon enough for Ctrl-C to be answered."""
        return self.engine.steps_per_call(self.plan)

    @abstractmethod
    def write(self, place: int, state: State) -> None: ...

    @abstractmethod
    def read(self, place: int) -> State: ...

    @abstractmethod
    def read_parameters(self, place: int) -> Array:
        """A copy, (1, P)."""

    @abstractmethod
    def start(self, courses: Mapping[int, Course]) -> Callable[[], dict[int, Array]]:
        """Returns what waits for their losses and penalties, (orders, steps, 2) for each place."""

    @abstractmethod
    def scores(self, asked: Mapping[int, Rows]) -> dict[int, Array]:
        """A network's raw scores for some rows."""

    @abstractmethod
    def tallies(self, asked: Mapping[int, Rows]) -> dict[int, Array]:
        """The `tally` of those scores."""

    @property
    def _network(self) -> Feedforward:
        assert isinstance(self.plan.network, Feedforward)
        return self.plan.network

    def _scoring_plan(self, batch: int) -> Plan:
        return prediction_plan(self._network, batch, len(self._network.stages) - 1)


@final
class OnePlace(Places):
    """Any engine's one model."""

    count = 1

    def write(self, place: int, state: State) -> None:
        self.engine.write(state)

    def read(self, place: int) -> State:
        return self.engine.read()

    def read_parameters(self, place: int) -> Array:
        return self.engine.read_parameters()

    def start(self, courses: Mapping[int, Course]) -> Callable[[], dict[int, Array]]:
        course = courses[0]
        stretches = [
            Stretch(course.settings, order, course.first, rates)
            for order, rates in zip(course.orders, course.rates, strict=True)
        ]
        losses = self.engine.start(self.plan, course.data, stretches)
        return lambda: {0: losses().reshape(*course.rates.shape, 2)}

    def scores(self, asked: Mapping[int, Rows]) -> dict[int, Array]:
        return {
            0: self.engine.forward(self._scoring_plan(self.engine.prediction_batch()), *asked[0])
        }

    def tallies(self, asked: Mapping[int, Rows]) -> dict[int, Array]:
        y, weights = asked[0].targets()
        return {0: tally(str(self._network.loss), y, self.scores(asked)[0], weights)}
