"""One model's epochs: which steps come next, and what their losses mean for it."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import Any

import numpy as np

from densekit._engines.base import Engine
from densekit._engines.places import Course
from densekit._plan.inputs import Dataset, Order, Settings, State, Stretch
from densekit._plan.primitives import Plan
from densekit._training.checkpoints import Page, next_page
from densekit._training.schedules import Schedule
from densekit._training.stopping import History, Mark, Patience, Validation
from densekit._typing import Array

#: Reads the parameters of the model, (1, P), from wherever it is training.
Reader = Callable[[], Array]
#: A course's orders are all made at its start, and each may be an array.
_COURSE_ROWS = 1 << 24


class Ending(Enum):
    OUT_OF_EPOCHS = auto()
    CONVERGED = auto()
    DIVERGED = auto()
    INTERRUPTED = auto()


class Observer:
    """Hears how training goes. This one does nothing with it."""

    def started(self, epochs: int, rows: int) -> None:
        """The data is in place, and each of at most `epochs` will have `rows`."""

    def resumed(self, epochs: int, rows: int) -> None:
        """That many of each were done before a checkpoint."""

    def advanced(self, rows: int) -> None:
        """More rows have been trained on."""

    def epoch_ended(self, number: int, loss: float, score: float | None) -> None:
        """`number` counts from 1. `score` is the validation set's, if there is one."""

    def reached_plateau(self, patience: Patience, schedule: Schedule, *, stopping: bool) -> None:
        """Patience has run out. Unless training is `stopping`, the schedule has cut the rate."""


def _summed(parts: Array, batch: int, rows_left: int) -> tuple[int, Array]:
    """The rows in some steps, and the sums over them of the steps' means, (..., steps, 2)."""
    steps = parts.shape[-2]
    rows, sizes = min(steps * batch, rows_left), np.full(steps, float(batch))
    sizes[-1] -= steps * batch - rows
    with np.errstate(all="ignore"):
        return rows, sizes @ parts


def run_pass(
    engine: Engine, plan: Plan, data: Dataset, whole: Stretch, most: int | None = None
) -> Iterator[tuple[int, float, float]]:
    """Runs `most` steps at a time, or few enough for Ctrl-C to be answered.

    Yields their rows, and their mean losses and penalties, each summed over those rows.
    """
    most = most or engine.steps_per_call(plan)
    for first in range(0, len(whole.rates), most):
        stretch = Stretch(
            whole.settings, whole.order, whole.first + first, whole.rates[first : first + most]
        )
        yield start_stretch(engine, plan, data, stretch)()


def start_stretch(
    engine: Engine, plan: Plan, data: Dataset, stretch: Stretch
) -> Callable[[], tuple[int, float, float]]:
    """Returns what waits for one of `run_pass`'s results."""
    parts = engine.start(plan, data, [stretch])

    def finish() -> tuple[int, float, float]:
        rows, sums = _summed(parts(), plan.batch, stretch.order.count - stretch.first * plan.batch)
        return rows, float(sums[0]), float(sums[1])

    return finish


@dataclass(kw_only=True, eq=False)
class Loop:
    """`rounds.run_loops` drives it. `state`, `history` and `schedule` are updated in place."""

    plan: Plan
    state: State
    data: Dataset
    rows: int
    orders: Iterator[Order]
    settings: Settings
    schedule: Schedule
    patience: Patience
    history: History
    observer: Observer
    validation: Validation | None = None
    #: A factor on the losses that are reported and watched. The gradient does not have it.
    loss_scale: float = 1.0
    #: Whether the state has been trained before. Its own standing is then the one to beat.
    warm: bool = False
    #: For a model with no loss: what takes its place after each epoch.
    gauge: Callable[[Reader], float] | None = None
    #: Rows of the data whose raw scores are wanted, in `answers`, from the trained model.
    asked: Sequence[Order] = ()
    answers: list[Array] = field(default_factory=list)
    epochs_run: int = 0
    best: Mark = field(default_factory=lambda: Mark(0))
    ending: Ending | None = None
    #: Whether `validated` must be called before it goes on.
    awaits_validation: bool = False
    #: The most bytes of data that its engine may hold at once.
    most_bytes: float | None = None
    #: Where a checkpoint keeps its progress.
    page: Page | None = field(default_factory=next_page)

    def begin(self, read: Reader) -> None:
        """Afterwards `state` is what belongs in its place."""
        self._read, self._steps = read, -(-self.rows // self.plan.batch)
        self._kept = self.state.parameters.copy() if self.patience.keeps_best else None
        self._was_fresh, self._rows_before = not self.state.steps.any(), self.history.rows_seen
        self._epochs_begun, self._rest, self._first = 0, list[Course](), 0
        self._total, self._loss = 0.0, math.nan
        self.observer.started(self.schedule.epochs, self.rows)
        # Earlier scores were on other rows, so measure again.
        self.awaits_validation = self.warm and self.patience.keeps_best
        if self.warm:
            self.best = Mark(0, self.history.lowest_loss)
        if not self.schedule.epochs:
            self.ending = Ending.OUT_OF_EPOCHS
        if self.page:
            if self.page.saved:
                self._resume(self.page.saved)
            self.page.begin(self.epochs_run)

    def save(self, state: State) -> None:
        """Puts its progress on its page. Every course that was started must have been heard."""
        assert self.page is not None
        self.page.keep(
            {
                "state": asdict(state),
                "history": asdict(self.history),
                "cuts": self.schedule.cuts,
                "epochs": self.epochs_run,
                "step": self._rest[-1].first if self._rest else self._first,
                "loss_so_far": self._total,
                "unvalidated": (self._epochs_begun, self._loss) if self.awaits_validation else None,
                "best": tuple(self.best),
                "best_parameters": None if self._kept is None else self._kept.copy(),
                "ending": self.ending and self.ending.name,
            }
        )
        self.page.begin(self.epochs_run)

    def _resume(self, saved: dict[str, Any]) -> None:
        saved = deepcopy(saved)
        self.state, self.history = State(**saved["state"]), History(**saved["history"])
        self.epochs_run = self._epochs_begun = saved["epochs"]
        self.schedule.cuts, self._first = saved["cuts"], saved["step"]
        self._total, self.best = saved["loss_so_far"], Mark(*saved["best"])
        self._kept, self.ending = (
            saved["best_parameters"],
            saved["ending"] and Ending[saved["ending"]],
        )
        self.awaits_validation = saved["unvalidated"] is not None
        if self.awaits_validation:
            self._epochs_begun, self._loss = saved["unvalidated"]
        deque(islice(self.orders, self._epochs_begun), 0)
        rows = self._epochs_begun * self.rows + self._first * self.plan.batch
        self.observer.resumed(self.epochs_run, rows)

    def next_course(self, most: int, *, ahead: bool) -> Course | None:
        """At most that many steps, which will be run whatever the losses yet to come may be.

        Only `ahead` does it begin an epoch before the one before has been heard of.
        """
        is_busy = self._rest or self.ending or self.awaits_validation
        if not is_busy and (epochs := self._sure_epochs(ahead)) > 0:
            numbers = range(self._epochs_begun, self.schedule.epochs)
            fitting = max(1, min(most // self._steps, _COURSE_ROWS // self.rows))
            numbers = numbers[: min(epochs, 1 if self._first else fitting)]
            self._epochs_begun = numbers.stop
            seen = [self._rows_before + n * self.rows for n in numbers]
            if self._was_fresh and not numbers.start:
                seen[0] = 0
            rates = self.schedule.rates(numbers, self._steps, seen)
            orders = list(islice(self.orders, len(numbers)))
            self._rest = [
                Course(self.data, self.settings, orders, first, rates[:, first : first + most])
                for first in reversed(range(self._first, self._steps, most))
            ]
            self._first = 0
        return self._rest.pop() if self._rest else None

    def _sure_epochs(self, ahead: bool) -> int:
        sure = 1.0
        if ahead and self.validation is None and type(self.observer) is Observer:
            sure = max(1, self.patience.epochs + 1 - self.history.stale_epochs)
        return int(min(self.epochs_run + sure, self.schedule.epochs)) - self._epochs_begun

    def hear(self, course: Course, parts: Array) -> None:
        """Takes a course's losses."""
        left = self.rows - course.first * self.plan.batch
        rows, sums = _summed(parts, self.plan.batch, left)
        for loss, penalty in sums.tolist():
            self._total += loss * self.loss_scale + penalty
            self.observer.advanced(rows)
            if rows < left or self.ending:
                continue
            self._loss = self.gauge(self._read) if self.gauge else self._total / self.rows
            self._total, self.awaits_validation = 0.0, self.validation is not None
            if self.validation is None:
                self._end_epoch(Mark(self.epochs_run + 1, self._loss))

    def validated(self, tally: Array) -> None:
        assert self.validation is not None
        score, loss = self.validation.measure(tally)
        mark = Mark(self._epochs_begun, self._loss, score, loss * self.loss_scale)
        self.awaits_validation = False
        if not mark.epoch:
            self.best, self.history.stale_epochs = mark, 0
            return
        self.history.validation_scores.append(mark.validation_score)
        self.history.validation_losses.append(mark.validation_loss)
        self._end_epoch(mark)

    def _end_epoch(self, mark: Mark) -> None:
        history, observer = self.history, self.observer
        self.epochs_run = mark.epoch
        history.rows_seen += self.rows
        history.losses.append(mark.loss)
        score = mark.validation_score if self.validation else None
        observer.epoch_ended(mark.epoch, mark.loss, score)
        if not math.isfinite(mark.loss) and not np.isfinite(self._read()).all():
            self.ending = Ending.DIVERGED
        elif self._has_plateaued(mark):
            stopping = not self.schedule.cut()
            observer.reached_plateau(self.patience, self.schedule, stopping=stopping)
            if stopping:
                self.ending = Ending.CONVERGED
            else:
                history.stale_epochs = 0
        if self.ending is None and self.epochs_run == self.schedule.epochs:
            self.ending = Ending.OUT_OF_EPOCHS

    def _has_plateaued(self, mark: Mark) -> bool:
        history, patience = self.history, self.patience
        cost, lowest = patience.cost(mark), patience.cost(self.best)
        improved = cost < math.inf and cost <= lowest - patience.tolerance
        history.stale_epochs = 0 if improved else history.stale_epochs + 1
        if cost < lowest:
            self.best = mark
            if patience.keeps_best:
                self._kept = self._read()
        return history.stale_epochs > patience.epochs

    def finish(self, state: State) -> None:
        """Takes its state back. If patience keeps the best, those parameters replace the last."""
        self.ending = self.ending or Ending.INTERRUPTED
        if not np.isfinite(state.parameters).all():
            self.ending = Ending.DIVERGED
            state = State.fresh(state.parameters, self.plan.optimizer)
        if self._kept is not None:
            state.parameters = self._kept
        self.state = state
