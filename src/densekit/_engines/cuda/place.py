"""One model on a GPU, whose epochs are queued so that the device never waits for the host."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, final

from densekit._engines.places import Course, OnePlace
from densekit._plan.inputs import Stretch
from densekit._plan.primitives import Plan
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.cuda.engine import CudaEngine


@final
class DevicePlace(OnePlace):
    engine: "CudaEngine"
    runs_ahead = True

    def __init__(self, engine: "CudaEngine", plan: Plan) -> None:
        super().__init__(engine, plan)
        self._collect: Callable[[], dict[int, Array]] = dict

    def start(self, courses: Mapping[int, Course]) -> Callable[[], dict[int, Array]]:
        course = courses[0]
        stretches = [
            Stretch(course.settings, order, course.first, rates)
            for order, rates in zip(course.orders, course.rates, strict=True)
        ]
        self._collect()  # since these losses will take the place of the last ones
        losses = self.engine.start(self.plan, course.data, stretches)
        self._collect = cache(lambda: {0: losses().reshape(*course.rates.shape, 2)})
        return self._collect
