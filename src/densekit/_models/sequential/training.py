"""One call of `fit` or `train_on_batch`: an engine that holds the weights, and the callbacks."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from densekit._engines import ranks
from densekit._engines.base import DeviceError, Engine
from densekit._engines.halting import abandoned_if
from densekit._engines.ranked import sharing_work
from densekit._math.optimizers import OPTIMIZERS
from densekit._models.devices import EngineKeeper
from densekit._models.sequential import resuming, running
from densekit._models.sequential.callbacks import Callback, History, Logs
from densekit._models.sequential.feeding import Arrays, Batches, Run
from densekit._models.sequential.samples import Samples
from densekit._plan.backprop import training_plan
from densekit._plan.inputs import Settings, State, Stretch
from densekit._plan.primitives import Plan
from densekit._training.checkpoints import Page, current_page, recall_from
from densekit._training.loop import run_pass, start_stretch
from densekit._training.orders import key_at

if TYPE_CHECKING:
    from densekit._models.sequential.model import Sequential

#: The training metrics of an epoch are measured on about this many rows.
_MEASURED_ROWS = 2048
_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Training:
    """`callbacks` are the user's, which see the weights; `reporters` see only the logs."""

    def __init__(
        self,
        model: "Sequential",
        first: Samples,
        callbacks: Sequence[Callback] = (),
        reporters: Sequence[Callback] = (),
    ) -> None:
        self.model, self.first = model, first
        self.callbacks, self.reporters = callbacks, reporters
        self.compiled, self.objective = model._compiled(), model._objective(first)
        self.optimizer, self._trainable = (
            self.compiled.optimizer,
            [x.trainable for x in model.layers],
        )
        self._ranks = ranks.current()
        #: The hooks that any rank's callbacks have.
        self._hooks = set(
            self._ranks.summed([h for h in _HOOKS for c in callbacks if c._overrides(h)])
        )
        self.by_batch = any("batch" in hook for hook in self._hooks)
        self._plans: dict[Any, Plan] = {}
        self.position = resuming.Position()
        self._page: Page | None = None
        self.compiled.seed = self._ranks.first(self.compiled.seed)
        if not any(stage.trains for stage in first.lowered.stages):
            raise ValueError("The model has no trainable weights. Set a layer's trainable to True.")

    @contextmanager
    def session(self, keeper: EngineKeeper, passes: float) -> Iterator[None]:
        """While it lasts, an engine has the weights. An error or Ctrl-C keeps the work so far."""
        model, rule = self.model, self.optimizer._rule()[0]
        rows = len(self.first.data)
        with model._engine(self.first, passes * self._ranks.summed(rows) / rows, keeper) as engine:
            cap, recall = model.max_data_memory, recall_from(current_page())
            self.engine: Engine = sharing_work(engine, [self.first.data], cap, recall)
            engine.require_room(OPTIMIZERS[rule].slots)
            state = State.fresh(self.first.lowered.flat(engine.dtype)[None], rule)
            kept = self.compiled
            if kept.slots is not None and kept.slots.shape == state.slots[0].shape:
                state.slots[0], state.steps[0] = kept.slots, kept.steps
            self.load(state)
            # Across ranks, the engine has taken the weights of the first.
            self._shown, model.engine_ = not self._ranks.are_joined, engine.name
            try:
                yield
            except BaseException:
                with suppress(ValueError, DeviceError):  # if the weights or the device are lost
                    self._show()
                raise
            self._show()

    def load(self, state: State) -> None:
        self._steps, self._shown = int(state.steps[0]), False
        self.engine.write(state)

    def _show(self) -> None:
        """Gives the model the engine's state, unless it has it already."""
        if self._shown:
            return
        state, compiled = self.engine.read(), self.compiled
        if not np.isfinite(state.parameters).all():
            raise ValueError(
                "Training diverged, and the model keeps its earlier weights. Lower "
                f"learning_rate (now {self.optimizer.learning_rate:g}), scale the data, or check "
                "that a formula and its derivative are finite."
            )
        self.first.lowered.store(state.parameters[0])
        compiled.slots, compiled.steps = state.slots[0].copy(), int(state.steps[0])
        self._shown = True

    def call(self, hook: str, *arguments: Any) -> None:
        names = hook, hook.replace("train_batch", "batch")
        if self._hooks.intersection(names):
            self._show()
            before = self.first.lowered.flat(self.engine.dtype)
            for callback in self.callbacks:
                getattr(callback, hook)(*arguments)
            trainable = [layer.trainable for layer in self.model.layers]
            if hook != "on_train_end" and (
                self.model._compiled() is not self.compiled or trainable != self._trainable
            ):
                raise ValueError(
                    "A callback cannot compile the model, or change its layers or which of them "
                    "train. Do that between two calls of fit, the second with initial_epoch."
                )
            self.model.stop_training = self._ranks.any(self.model.stop_training)
            after = self.first.lowered.flat(self.engine.dtype)
            if self._ranks.any(not np.array_equal(after, before)):
                self.engine.write(replace(self.engine.read(), parameters=after[None]))
        for reporter in self.reporters:
            getattr(reporter, hook)(*arguments)

    def _plan(self, samples: Samples, batch: int) -> Plan:
        lowered, decays = samples.lowered, bool(self.optimizer.weight_decay)
        key = lowered.steps, lowered.stages, tuple(lowered.sites), batch, decays
        if key not in self._plans:
            self._plans[key] = training_plan(
                lowered.stack(self.objective.loss),
                batch * lowered.steps,
                self.optimizer._rule()[0],
                dropout_sites=lowered.sites,
                decays_biases=decays,
            )
        return self._plans[key]

    def _stretch(self, run: Run) -> Stretch:
        optimizer, objective, samples = self.optimizer, self.objective, run.samples
        settings = Settings(
            self.compiled.seed,
            weight_decay=optimizer.weight_decay,
            label_smoothing=objective.smoothing,
            moments=optimizer._rule()[1],
            dropout=samples.lowered.dropout,
            loss_scale=objective.scale,
        )
        key = key_at(settings.seed, self._steps - run.steps.start) if run.shuffled else None
        rates = np.full(len(run.steps), optimizer.learning_rate)
        order = replace(samples.order, key=key, count=self._ranks.summed(len(samples.data)))
        return Stretch(settings, order, run.steps.start, rates)

    def run(self, run: Run) -> Iterator[tuple[int, float]]:
        """Its samples must be held. Yields some samples' number, and the sum of their losses."""
        samples, whole = run.samples, self._stretch(run)
        plan, each = self._plan(samples, run.batch), samples.lowered.steps
        self._shown = False
        for rows, loss, penalty in run_pass(
            self.engine, plan, samples.data, whole, 1 if self.by_batch else None
        ):
            self.model.engine_ = self.engine.name
            self._steps += -(-rows // plan.batch)
            yield rows // each, (loss + penalty) / each
            # A callback may have run.
            whole.rates[:], self._shown = self.optimizer.learning_rate, False

    def _is_unwatched(self, feed: Arrays | Batches) -> bool:
        """Whether nothing needs the engine between epochs, each of which is one short run."""
        if self._hooks or self._page or self.compiled.metrics or not isinstance(feed, Arrays):
            return False
        most = self.engine.steps_per_call(self._plan(self.first, feed.batch))
        silent = all(isinstance(reporter, History) for reporter in self.reporters)
        return silent and feed.passes == 1 and (feed.steps or 0) <= most

    def _queue(self, feed: Arrays | Batches, epochs: range) -> None:
        """Starts each epoch before the last is heard of, so that the engine never waits."""

        def start() -> Callable[[], tuple[int, float, float]]:
            (run,) = feed.epoch(joined=True)
            plan, stretch = self._plan(self.first, run.batch), self._stretch(run)
            self._steps, self._shown = self._steps + len(run.steps), False
            return start_stretch(self.engine, plan, self.first.data, stretch)

        following = start()
        for epoch in epochs:
            finish, following = following, following if epoch == epochs[-1] else start()
            rows, loss, penalty = finish()
            self.model.engine_ = self.engine.name
            if not math.isfinite(loss + penalty):
                self._show()
            self.call("on_epoch_end", epoch, {"loss": (loss + penalty) / rows})

    def _epoch(self, feed: Arrays | Batches) -> Logs | None:
        at, steps, recent = self.position, 0, list[Samples]()
        for given in feed.epoch(joined=not self.by_batch):
            run = at.rest_of(given._replace(samples=given.samples.beside(self.first)), steps)
            steps += len(given.steps)
            recent = _enough([*recent, run.samples]) if not feed.held else feed.held
            with nullcontext() if feed.held else self.engine.holding(run.samples.data):
                self._follow(run, steps)
            if self.model.stop_training:
                break
        if not math.isfinite(at.loss):
            self._show()
        if not at.samples:
            return None
        return {"loss": at.loss / at.samples} | self.metrics(recent, _MEASURED_ROWS)

    def _follow(self, run: Run, last_step: int) -> None:
        at, pieces = self.position, self.run(run)
        while at.steps < last_step and not self.model.stop_training:
            if self.by_batch:
                self.call("on_train_batch_begin", at.steps, {})
            before, (count, loss) = self._steps, next(pieces)
            at.samples, at.loss = at.samples + count, at.loss + loss
            if self.by_batch:
                self.call("on_train_batch_end", at.steps, {"loss": at.loss / at.samples})
            at.steps += self._steps - before
            if not self.model.stop_training:
                self._save_if_due()

    def _save_if_due(self, *, ended: bool = False) -> None:
        if page := self._page:
            stopping = page.is_stopping()
            if ended or stopping or page.is_due(self.position.epochs):
                page.keep(resuming.progress(self))
                page.flush()
                page.begin(self.position.epochs)
            if stopping:
                page.flush_if_stopping()
                raise KeyboardInterrupt

    def metrics(self, batches: Sequence[Samples], most: int) -> Logs:
        if not (metrics := self.compiled.metrics):
            return {}
        return running.scores_of(self.engine, batches, self.objective, metrics, most, self._ranks)

    def _validate(self, batches: Sequence[Samples]) -> Logs:
        page, metrics, logs = self._page, self.compiled.metrics, Logs()
        with abandoned_if(lambda: bool(page and page.is_stopping())):
            logs = running.scores_of(
                self.engine, batches, self.objective, metrics, None, self._ranks
            )
        if not logs:
            self._save_if_due()  # which stops the fit
        lowered = self.first.lowered
        if any(any(s.weight_penalty) or any(s.bias_penalty) for s in lowered.stages):
            logs["loss"] += lowered.penalty(self.engine.read_parameters()[0])
        return {f"val_{name}": value for name, value in logs.items()}

    def _open_page(self, feed: Arrays | Batches) -> dict[str, Any] | None:
        """Goes on from a checkpoint's progress, which it returns, if there is any."""
        if (page := self._page) is None:
            return None
        device = "cuda" if self.engine.on_gpu else "cpu"
        page.require({"the device": device, "the precision": self.engine.precision})
        if page.saved:
            resuming.resume(self, page.saved)
            for _ in range(self.position.epochs):
                deque(feed.epoch(joined=False), 0)
        page.begin(self.position.epochs)
        return page.saved

    def fit(
        self,
        feed: Arrays | Batches,
        epochs: range,
        validation: Sequence[Samples],
        page: Page | None,
    ) -> None:
        self._page = page
        validation, logs = [samples.beside(self.first) for samples in validation], Logs()
        held = [*feed.held, *validation] if feed.held else []
        self.call("on_train_begin", logs)
        saved = self._open_page(feed)
        with (
            self.engine.holding(*(samples.data for samples in held)),
            self._page.signals.deferred() if self._page else nullcontext(),
        ):
            if epochs and self.engine.queues and not validation and self._is_unwatched(feed):
                self._queue(feed, epochs)
                return
            for epoch in epochs[self.position.epochs :]:
                if self.model.stop_training:
                    break
                self.call("on_epoch_begin", epoch, {})
                if saved and self.position.steps:  # it holds what that hook did the first time
                    resuming.resume(self, saved)
                if (found := self._epoch(feed)) is None:
                    warnings.warn(
                        f"The iterator ran out of batches before epoch {epoch + 1}. Pass something "
                        "that can be iterated again, or set steps_per_epoch.",
                        stacklevel=3,
                    )
                    break
                logs = found | (self._validate(validation) if validation else {})
                self.call("on_epoch_end", epoch, logs)
                self.position = resuming.Position(self.position.epochs + 1)
                self._save_if_due()
            self._save_if_due(ended=True)
        self.call("on_train_end", logs)


def _enough(batches: list[Samples]) -> list[Samples]:
    """The last of them, which have the rows to measure."""
    while sum(len(samples.data) for samples in batches[1:]) >= _MEASURED_ROWS:
        del batches[0]
    return batches
