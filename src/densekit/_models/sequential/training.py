"""One call of `fit` or `train_on_batch`: an engine that holds the weights, and the callbacks."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from densekit._engines.base import Engine
from densekit._math.optimizers import OPTIMIZERS
from densekit._models.devices import EngineKeeper
from densekit._models.sequential import running
from densekit._models.sequential.callbacks import Callback, Logs
from densekit._models.sequential.feeding import Run
from densekit._models.sequential.samples import Samples
from densekit._plan.backprop import training_plan
from densekit._plan.inputs import Settings, State, Stretch
from densekit._plan.primitives import Plan
from densekit._training.loop import run_pass
from densekit._training.orders import key_at

if TYPE_CHECKING:
    from densekit._models.sequential.model import Sequential

#: The training metrics of an epoch are measured on about this many rows.
_MEASURED_ROWS = 2048
_BATCH_HOOKS = [f"on_{train}batch_{when}" for train in ("", "train_") for when in ("begin", "end")]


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
        self.objective, self.optimizer = model._objective(first), model._compiled().optimizer
        self.by_batch = any(c._overrides(hook) for c in callbacks for hook in _BATCH_HOOKS)
        self._held: Samples | None = None
        self._plans: dict[Any, Plan] = {}
        if not any(stage.trains for stage in first.lowered.stages):
            warnings.warn("The model has no trainable weights.", stacklevel=3)

    @contextmanager
    def session(self, keeper: EngineKeeper, passes: float) -> Iterator[None]:
        """While it lasts, an engine has the weights. Ctrl-C keeps what it has reached."""
        model, rule = self.model, self.optimizer._rule()[0]
        with model._engine(self.first, passes, keeper) as engine:
            self.engine: Engine = engine
            engine.require_room(OPTIMIZERS[rule].slots)
            state = State.fresh(self.first.lowered.flat(engine.dtype)[None], rule)
            kept = model._compiled()
            if kept.slots is not None and kept.slots.shape == state.slots[0].shape:
                state.slots[0], state.steps[0] = kept.slots, kept.steps
            self._steps, self._shown = int(state.steps[0]), True
            engine.write(state)
            model.engine_ = engine.name
            try:
                yield
            except KeyboardInterrupt:
                self._show()
                raise
            self._show()

    def _show(self) -> None:
        """Gives the model the engine's state, unless it has it already."""
        if self._shown:
            return
        state, compiled = self.engine.read(), self.model._compiled()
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
        if wanted := [c for c in self.callbacks if any(map(c._overrides, names))]:
            self._show()
            before = self.first.lowered.flat(self.engine.dtype)
            for callback in wanted:
                getattr(callback, hook)(*arguments)
            if not np.array_equal(after := self.first.lowered.flat(self.engine.dtype), before):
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

    def run(
        self, samples: Samples, batch: int, *, shuffle: bool, steps: int | None = None
    ) -> Iterator[tuple[int, float]]:
        """One pass over held samples. Yields some samples' number, and the sum of their losses."""
        optimizer, objective, seed = self.optimizer, self.objective, self.model._compiled().seed
        settings = Settings(
            seed,
            weight_decay=optimizer.weight_decay,
            label_smoothing=objective.smoothing,
            moments=optimizer._rule()[1],
            dropout=samples.lowered.dropout,
            loss_scale=objective.scale,
        )
        order = replace(samples.order, key=key_at(seed, self._steps) if shuffle else None)
        rates = np.full(-(-samples.count // batch), optimizer.learning_rate)[:steps]
        plan, each = self._plan(samples, batch), samples.lowered.steps
        whole, most = Stretch(settings, order, 0, rates), 1 if self.by_batch else None
        self._shown = False
        for rows, loss, penalty in run_pass(self.engine, plan, samples.data, whole, most):
            self._steps += -(-rows // plan.batch)
            self._shown = False
            yield rows // each, (loss + penalty) / each
            rates[:], self._shown = optimizer.learning_rate, False  # a callback may have run

    def _epoch(self, runs: Iterable[Run], **options: Any) -> Logs | None:
        count, total, step, last = 0, 0.0, 0, None
        for given, batch in runs:
            last = given.beside(self.first)
            with self._holding(last):
                pieces = self.run(last, batch, **options)
                for _ in range(-(-last.count // batch))[: options.get("steps")]:
                    if self.by_batch:
                        self.call("on_train_batch_begin", step, {})
                    if (piece := next(pieces, None)) is None:
                        break
                    count, total = count + piece[0], total + piece[1]
                    if self.by_batch:
                        self.call("on_train_batch_end", step, {"loss": total / count})
                        step += 1
                    if self.model.stop_training:
                        break
            if self.model.stop_training:
                break
        if last is None:
            return None
        if not math.isfinite(total):
            self._show()
        return {"loss": total / count} | self.metrics(last)

    def _holding(self, samples: Samples) -> Any:
        return nullcontext() if samples is self._held else self.engine.holding(samples.data)

    def metrics(self, samples: Samples, *, whole: bool = False) -> Logs:
        metrics, most = (
            self.model._compiled().metrics,
            len(samples.data) if whole else _MEASURED_ROWS,
        )
        return (
            running.scores_of(self.engine, [samples], self.objective, metrics, most)
            if metrics
            else {}
        )

    def _validate(self, held: Samples) -> Logs:
        logs = running.scores_of(
            self.engine, [held], self.objective, self.model._compiled().metrics
        )
        if any(any(s.weight_penalty) or any(s.bias_penalty) for s in held.lowered.stages):
            logs["loss"] += held.lowered.penalty(self.engine.read_parameters()[0])
        return {f"val_{name}": value for name, value in logs.items()}

    def fit(
        self,
        source: Samples | Callable[[], Iterable[Run]],
        epochs: range,
        validation: Samples | None,
        batch: int,
        **options: Any,
    ) -> None:
        """`source` is the samples, or else gives each epoch's runs of them."""
        self._held = source if isinstance(source, Samples) else None
        held = [
            s.data for s in (self._held, validation) if s is not None and self._held is not None
        ]
        logs: Logs = {}
        self.call("on_train_begin", logs)
        with self.engine.holding(*held):
            for epoch in epochs:
                if self.model.stop_training:
                    break
                self.call("on_epoch_begin", epoch, {})
                runs = (
                    [(source, min(batch, source.count))]
                    if isinstance(source, Samples)
                    else source()
                )
                if (found := self._epoch(runs, **options)) is None:
                    warnings.warn(
                        f"The iterator ran out of batches before epoch {epoch + 1}. Pass something "
                        "that can be iterated again, or set steps_per_epoch.",
                        stacklevel=3,
                    )
                    break
                logs = found | (self._validate(validation) if validation else {})
                self.call("on_epoch_end", epoch, logs)
        self.call("on_train_end", logs)
