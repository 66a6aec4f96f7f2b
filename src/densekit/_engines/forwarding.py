"""An engine that hands everything to another, for subclasses that change how one trains."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from densekit._engines.base import Engine
from densekit._plan.inputs import Dataset, State, Stretch
from densekit._plan.primitives import Plan
from densekit._typing import Array


class Forwarding(Engine):
    """It trains one model at a time. Closing it leaves the other open."""

    def __init__(self, inner: Engine) -> None:
        super().__init__(inner.network, inner.precision)
        self.inner, self.name, self.on_gpu = inner, inner.name, inner.on_gpu

    def require_room(self, slots: int) -> None:
        self.inner.require_room(slots)

    def write(self, state: State) -> None:
        self.inner.write(state)

    def read(self) -> State:
        return self.inner.read()

    def read_parameters(self) -> Array:
        return self.inner.read_parameters()

    def train(self, plan: Plan, data: Dataset, stretches: Sequence[Stretch]) -> list[Array]:
        (stretch,) = stretches
        losses = self._train(plan, data, stretch)
        self.name = self.inner.name
        return [losses]

    @abstractmethod
    def _train(self, plan: Plan, data: Dataset, stretch: Stretch) -> Array: ...

    def advance(self, *arguments: Any, **more: Any) -> None:
        self.inner.advance(*arguments, **more)

    def gradient(self, *arguments: Any, **more: Any) -> tuple[float, Array]:
        return self.inner.gradient(*arguments, **more)

    def forward(self, *arguments: Any, **more: Any) -> Array:
        return self.inner.forward(*arguments, **more)

    def holding(self, *datasets: Dataset) -> AbstractContextManager[None]:  # type: ignore[override]
        return self.inner.holding(*datasets)

    def partner(self, *arguments: Any, **more: Any) -> Any:
        return self.inner.partner(*arguments, **more)

    def steps_per_call(self, plan: Plan) -> int:
        return self.inner.steps_per_call(plan)

    def prediction_batch(self, rows_on_device: int = 0) -> int:
        return self.inner.prediction_batch(rows_on_device)
