"""The one epoch loop."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from densekit._engines.base import Engine
from densekit._plan.inputs import Dataset, Order, Settings, State, Stretch
from densekit._plan.primitives import Plan
from densekit._training.schedules import Schedule
from densekit._training.stopping import History, Mark, Patience, Validation


class Ending(Enum):
    OUT_OF_EPOCHS = auto()
    CONVERGED = auto()
    DIVERGED = auto()
    INTERRUPTED = auto()


class Observer:
    """Hears how training goes. This one does nothing with it."""

    def started(self, epochs: int, rows: int) -> None:
        """The data is in place, and each of at most `epochs` will have `rows`."""

    def advanced(self, rows: int) -> None:
        """More rows have been trained on."""

    def epoch_ended(self, number: int, loss: float, score: float | None) -> None:
        """`number` counts from 1. `score` is the validation set's, if there is one."""

    def reached_plateau(self, patience: Patience, schedule: Schedule, *, stopping: bool) -> None:
        """Patience has run out. Unless training is `stopping`, the schedule has cut the rate."""


def run_pass(
    engine: Engine, plan: Plan, data: Dataset, whole: Stretch, most: int | None = None
) -> Iterator[tuple[int, float, float]]:
    """Runs `most` steps at a time, or few enough for Ctrl-C to be answered.

    Yields their rows, and their mean losses and penalties, each summed over those rows.
    """
    most, batch = most or engine.steps_per_call(plan), plan.batch
    for first in range(0, len(whole.rates), most):
        stretch = Stretch(
            whole.settings, whole.order, whole.first + first, whole.rates[first : first + most]
        )
        (parts,) = engine.train(plan, data, [stretch])
        rows = min(len(parts) * batch, whole.order.count - stretch.first * batch)
        sizes = np.full(len(parts), float(batch))
        sizes[-1] -= len(parts) * batch - rows
        with np.errstate(all="ignore"):
            loss, penalty = (sizes @ parts).tolist()
        yield rows, loss, penalty


@dataclass(kw_only=True)
class Loop:
    """Trains one model. `history` and `schedule` are updated in place."""

    engine: Engine
    plan: Plan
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
    gauge: Callable[[], float] | None = None
    epochs_run: int = 0
    best: Mark = field(default_factory=lambda: Mark(0))

    def run(self, state: State) -> tuple[State, Ending]:
        """Runs the schedule's epochs. If patience keeps the best, those parameters are returned."""
        engine = self.engine
        self._kept = state.parameters.copy() if self.patience.keeps_best else None
        self._has_stepped = bool(state.steps.any())
        engine.write(state)
        with engine.holding(self.data, *([self.validation.data] if self.validation else [])):
            try:
                ending = self._epochs()
            except KeyboardInterrupt:
                ending = Ending.INTERRUPTED
        state = engine.read()
        if not np.isfinite(state.parameters).all():
            ending = Ending.DIVERGED
            state = State.fresh(state.parameters, self.plan.optimizer)
        if self._kept is not None:
            state.parameters = self._kept
        return state, ending

    def _epochs(self) -> Ending:
        history, observer = self.history, self.observer
        observer.started(self.schedule.epochs, self.rows)
        if self.warm and self.patience.keeps_best:
            # Earlier scores were on other rows, so measure again.
            self.best, history.stale_epochs = self._measure(math.nan), 0
        elif self.warm:
            self.best = Mark(0, history.lowest_loss)
        while self.epochs_run < self.schedule.epochs:
            loss = self._epoch()
            loss = self.gauge() if self.gauge else loss
            self.epochs_run += 1
            mark = self._measure(loss)
            history.rows_seen += self.rows
            history.losses.append(loss)
            if self.validation:
                history.validation_scores.append(mark.validation_score)
                history.validation_losses.append(mark.validation_loss)
            observer.epoch_ended(
                mark.epoch, loss, mark.validation_score if self.validation else None
            )
            if not math.isfinite(loss) and not np.isfinite(self.engine.read_parameters()).all():
                return Ending.DIVERGED
            if self._has_plateaued(mark):
                stopping = not self.schedule.cut()
                observer.reached_plateau(self.patience, self.schedule, stopping=stopping)
                if stopping:
                    return Ending.CONVERGED
                history.stale_epochs = 0
        return Ending.OUT_OF_EPOCHS

    def _epoch(self) -> float:
        """One pass over the rows. Returns its mean loss."""
        batch, order = self.plan.batch, next(self.orders)
        steps = -(-self.rows // batch)
        rows_seen = self.history.rows_seen if self._has_stepped else 0
        rates = self.schedule.rates(self.epochs_run, steps, rows_seen)
        self._has_stepped = True
        total, whole = 0.0, Stretch(self.settings, order, 0, rates)
        for rows, loss, penalty in run_pass(self.engine, self.plan, self.data, whole):
            total += loss * self.loss_scale + penalty
            self.observer.advanced(rows)
        return total / self.rows

    def _measure(self, loss: float) -> Mark:
        if self.validation is None:
            return Mark(self.epochs_run, loss)
        score, validation_loss = self.validation.measure(self.engine)
        return Mark(self.epochs_run, loss, score, validation_loss * self.loss_scale)

    def _has_plateaued(self, mark: Mark) -> bool:
        history, patience = self.history, self.patience
        cost, lowest = patience.cost(mark), patience.cost(self.best)
        improved = cost < math.inf and cost <= lowest - patience.tolerance
        history.stale_epochs = 0 if improved else history.stale_epochs + 1
        if cost < lowest:
            self.best = mark
            if patience.keeps_best:
                self._kept = self.engine.read_parameters()
        return history.stale_epochs > patience.epochs
