"""One call of `fit` or `partial_fit`: from the user's arguments to the loop, and back."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from densekit._engines import ranks, select
from densekit._engines.base import Engine
from densekit._engines.streaming import host_budget
from densekit._math.optimizers import OPTIMIZERS, Moments
from densekit._models.base import Interrupted
from densekit._models.company import Company, held_by
from densekit._models.devices import choose_engine
from densekit._models.limits import hidden_widths
from densekit._models.mlp import reports
from densekit._models.mlp.examples import Examples
from densekit._models.mlp.weights import Weights, initial_parameters
from densekit._plan.backprop import training_plan
from densekit._plan.inputs import Order, Settings, State
from densekit._plan.network import Network
from densekit._plan.primitives import Plan
from densekit._training import lbfgs, orders
from densekit._training.checkpoints import current_page, recall_from
from densekit._training.loop import Ending, Loop, Observer
from densekit._training.schedules import Schedule
from densekit._training.stopping import History, Patience
from densekit._training.together import Fit, Job
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._models.mlp.base import BaseMLP

_NOT_FOR_LBFGS = ("dropout", "input_dropout", "weight_decay", "max_norm")
#: Before this many parameters are drawn, the engine is asked whether it has room for them.
_MANY_PARAMETERS = 10**7
#: Features, targets and sample weights.
Given = tuple[Any, Any, Any]


@lru_cache(maxsize=64)
def _plan(
    network: Network, batch: int, optimizer: str | None, sites: tuple[int, ...], limited: bool
) -> Plan:
    return training_plan(network, batch, optimizer, dropout_sites=sites, max_norm=limited)


class Fitting:
    """Draws from `random_state` in scikit-learn's order: weights, then the split, then shuffles."""

    def __init__(
        self, model: "BaseMLP", company: Company, *, incremental: bool, observer: Observer | None
    ) -> None:
        self.model, self.company, self.incremental = model, company, incremental
        self.observer = observer or (reports.Printer() if model._speaks else Observer())
        self.first = not hasattr(model, "coefs_") or not (model.warm_start or incremental)
        self.random = check_random_state(model.random_state)
        self.warnings: list[Warning] = []
        self.never_began = False
        self.optimizer: str | None = {
            "sgd": "nesterov" if model.nesterovs_momentum else "momentum",
            "adam": "adam",
        }.get(model.solver)

    def run(self, training: Given, validation: Given) -> Fit[None]:
        model, company = self.model, self.company
        self._check_combinations(validation)
        hidden = hidden_widths(model.hidden_layer_sizes)
        if self.first:
            model._forget("classes_")
        self.examples = examples = Examples.of(
            model, training, company, first=self.first, incremental=self.incremental
        )
        widths = (examples.X.shape[1], *hidden, model.n_outputs_)
        self.network = network = model._network(widths)
        # With several outputs scikit-learn reports the mean squared error but descends on the sum.
        self.loss_scale = 1 / widths[-1] if network.loss == "squared" else 1.0
        dtype = examples.dtype if self.first else model._weights().flat.dtype
        self._choose_engine(dtype)
        parameters = self._starting_parameters(dtype)
        split = bool(self.optimizer and model.early_stopping)
        examples.prepare(network.loss, validation, self.random, company, split=split)
        if self.first:
            model._pretrain(Weights.of(widths, parameters), examples, self.random)
        else:
            examples.standardise_outputs(Weights.of(widths, parameters))
        parameters = yield from (self._descend if self.optimizer else self._minimize)(parameters)
        weights = Weights.of(widths, parameters.astype(dtype, copy=False))
        model.engine_, model.n_layers_ = self.job.engine, len(widths)
        if not self.incremental:
            model.close()
        examples.restore_outputs(weights)
        if not np.isfinite(weights.flat).all():
            raise reports.Diverged(reports.diverged_error(model))
        model._show(weights)
        whole = not (self.incremental or ranks.current().are_joined)
        if whole and (warning := reports.one_class_warning(model, examples.training)):
            self.warnings.append(warning)

    def _choose_engine(self, dtype: np.dtype[Any]) -> None:
        model, X, size = self.model, self.examples.X, self.network.size
        epochs = 1 if self.incremental else model.max_iter
        flops = 6.0 * size * ranks.current().summed(X.shape[0]) * epochs * self.company.size
        # Rounding errors would derail L-BFGS's line search.
        exact = model.precision == "auto" and self.optimizer is None
        precision = "float64" if exact else model.precision
        self.device, self.precision = choose_engine(model, X, precision, dtype, flops)
        if size > _MANY_PARAMETERS:
            with select.open_engine(self.network, self.device, self.precision) as engine:
                engine.require_room(OPTIMIZERS[self.optimizer].slots if self.optimizer else 1)

    def _check_combinations(self, validation: Given) -> None:
        model = self.model
        X_val, y_val, weights = (part is not None for part in validation)
        if X_val != y_val or (weights and not X_val):
            raise ValueError("A validation set needs both X_val and y_val.")
        if self.incremental and model.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        if self.optimizer is None:
            ranks.current().refuse('solver="lbfgs"')
        unusable = [name for name in _NOT_FOR_LBFGS if getattr(model, name)] + ["X_val"] * X_val
        if self.optimizer is None and unusable:
            raise ValueError(
                f'solver="lbfgs" cannot use {" or ".join(unusable)}. Use "adam" or "sgd".'
            )

    def _starting_parameters(self, dtype: np.dtype[Any]) -> Array:
        model, network = self.model, self.network
        if self.first:
            return self._drawn_parameters(dtype)
        weights = model._weights()
        if weights.widths != network.widths:
            raise ValueError(
                f"The model has layers of {weights.widths} units, so it cannot go on training as "
                f"{network.widths}. Restore hidden_layer_sizes, or call fit with warm_start=False."
            )
        return weights.flat.copy()

    def _drawn_parameters(self, dtype: np.dtype[Any]) -> Array:
        """A search's candidates mostly have one seed, and so the same draws."""
        seed, given = self.model.random_state, (self.network, self.model.activation)
        if self.company.whole is None or not isinstance(seed, int) or self.network.size > 10**6:
            return initial_parameters(*given, self.random, dtype)

        def draw() -> tuple[Array, Any]:
            return initial_parameters(*given, self.random, dtype), self.random.get_state()

        parameters, state = self.company.once((seed, dtype, *given), [], draw)
        self.random.set_state(state)
        return parameters.copy()

    def _settings(self) -> Settings:
        model = self.model
        beta_1 = model.beta_1 if self.optimizer == "adam" else model.momentum
        dropout = (
            float(model.input_dropout),
            *[float(model.dropout)] * len(self.network.activations),
        )
        return Settings(
            alpha=float(model.alpha),
            weight_decay=float(model.weight_decay),
            max_norm=float(model.max_norm or np.inf),
            label_smoothing=float(getattr(model, "label_smoothing", 0)),
            moments=Moments(float(beta_1), float(model.beta_2), float(model.epsilon)),
            dropout=dropout,
        )

    def _minimize(self, parameters: Array) -> Fit[Array]:
        model, results = self.model, []
        limits = {name: getattr(model, name) for name in ("max_iter", "max_fun", "tol")}

        def minimize(engine: Engine) -> None:
            objective = lbfgs.Objective(
                engine, self.network, self.examples.training, self._settings(), self.loss_scale
            )
            results.append(lbfgs.minimize(objective, parameters, **limits))

        self.job = Job(self.network, self.device, self.precision, minimize)
        yield [self.job]
        (result,) = results
        model.n_iter_, model.loss_ = min(int(result.nit), model.max_iter), float(result.fun)
        model.t_ = getattr(model, "t_", 0)
        model.__dict__.pop("_optimizer_state", None)
        if result.status != 0:
            self.warnings.append(reports.lbfgs_warning(result, model.n_iter_))
        return result.x

    def _descend(self, parameters: Array) -> Fit[Array]:
        model, examples = self.model, self.examples
        history, settings = self._history(), self._settings()
        self.rows = ranks.current().summed(examples.count)
        sites = [site for site, rate in enumerate(settings.dropout) if rate]
        if sites:  # the rows seen make a warm start drop other units than the fit before it
            settings = replace(settings, seed=orders.draw_key(self.random) ^ history.rows_seen)
        limited = model.max_norm is not None
        state, cuts = self._state(parameters)
        schedule = self._schedule(cuts)
        data, rows, validation = examples.on_whole(self.company)
        loop = Loop(
            plan=_plan(self.network, self._batch(), self.optimizer, tuple(sites), limited),
            state=state,
            data=data,
            rows=self.rows,
            orders=self._orders(rows),
            settings=settings,
            schedule=schedule,
            patience=self._patience(schedule),
            history=history,
            observer=self.observer,
            validation=validation,
            loss_scale=self.loss_scale,
            warm=not self.first,
            most_bytes=model.max_data_memory,
            asked=() if data is examples.training else self.company.questions(),
        )
        holds = held_by(loop, examples.X, rows)
        self.job = Job(self.network, self.device, self.precision, loop, holds)
        yield [self.job]
        self._record(loop)
        ending = loop.ending
        self.never_began = ending is Ending.INTERRUPTED and not loop.state.steps.any()
        if ending is Ending.DIVERGED and model.early_stopping:
            self.warnings.append(reports.diverged_warning(model, loop.best.epoch))
        elif ending is Ending.INTERRUPTED:
            self.warnings.append(Interrupted("Training interrupted by user."))
        elif ending is Ending.OUT_OF_EPOCHS and not self.incremental and schedule.kind != "cosine":
            self.warnings.append(
                ConvergenceWarning(
                    f"Stochastic Optimizer: Maximum iterations ({model.max_iter}) reached and the "
                    "optimization hasn't converged yet."
                )
            )
        return loop.state.parameters[0]

    def _batch(self) -> int:
        asked, rows = self.model.batch_size, self.rows
        if asked != "auto" and asked > rows:
            message = (
                f"Got `batch_size` larger than sample size. It is going to be clipped to {rows}."
            )
            self.warnings.append(UserWarning(message))
        return min(200 if asked == "auto" else int(asked), rows)

    def _orders(self, rows: Array | None) -> Iterator[Order]:
        count = self.examples.count
        if not self.model.shuffle:
            return orders.fixed(count, rows)
        keyed = self.device.startswith("cuda") and self.precision != "float64"
        # scikit-learn's shuffle would read a file at random.
        cap, recall = self.model.max_data_memory, recall_from(current_page())
        keyed |= host_budget([self.examples.training], cap, recall) is not None
        return (orders.keyed if keyed else orders.shuffled)(count, rows, self.random)

    def _schedule(self, cuts: int) -> Schedule:
        model, kind = self.model, self.model.learning_rate
        applies = not self.incremental if kind == "cosine" else model.solver == "sgd"
        epochs = 1 if self.incremental else model.max_iter
        return Schedule(
            kind if applies else "constant",
            float(model.learning_rate_init),
            epochs,
            model.power_t,
            cuts,
        )

    def _patience(self, schedule: Schedule) -> Patience:
        model = self.model
        if model.early_stopping:
            return Patience(f"validation {model.monitor}", model.tol, model.n_iter_no_change)
        # Most of a cosine's gain comes at its end, after the loss has stalled at the higher rates.
        epochs = np.inf if schedule.kind == "cosine" else model.n_iter_no_change
        return Patience("training loss", model.tol, epochs)

    def _state(self, parameters: Array) -> tuple[State, int]:
        """The optimizer's state and the schedule's cuts, which only `partial_fit` carries on."""
        state = State.fresh(parameters[None], self.optimizer)
        kept = getattr(self.model, "_optimizer_state", None)
        if not (self.incremental and kept and kept["slots"].shape == state.slots[0].shape):
            return state, 0
        state.slots[0], state.steps[0] = kept["slots"], kept["steps"]
        return state, kept["rate_cuts"]

    def _history(self) -> History:
        model = self.model

        def curve(name: str) -> list[float]:
            return list(getattr(model, name, None) or ())

        scores, losses = curve("validation_scores_"), curve("validation_loss_curve_")
        stale = getattr(model, "_no_improvement_count", 0)
        training, lowest = curve("loss_curve_"), getattr(model, "best_loss_", None)
        if lowest is None:  # early stopping keeps no record of it
            lowest = min(filter(np.isfinite, training), default=np.inf)
        return History(getattr(model, "t_", 0), training, scores, losses, stale, lowest)

    def _record(self, loop: Loop) -> None:
        model, history, state = self.model, loop.history, loop.state
        if loop.answers:
            pairs = zip(self.company.asked, loop.answers, strict=True)
            dtype = np.promote_types(self.examples.dtype, self.examples.X.dtype)
            model._answers = [(X, self.examples.restored(z), dtype) for (X, _), z in pairs]
        model.n_iter_, model.t_ = loop.epochs_run, history.rows_seen
        model.loss_curve_ = history.losses
        model.loss_ = history.losses[-1] if history.losses else np.nan
        model.validation_scores_ = history.validation_scores or None
        model.validation_loss_curve_ = history.validation_losses or None
        model.best_loss_ = model.best_validation_score_ = model.best_validation_loss_ = None
        if model.early_stopping:
            model.best_validation_score_ = float(np.fmax(loop.best.validation_score, -np.inf))
            model.best_validation_loss_ = float(np.fmin(loop.best.validation_loss, np.inf))
        else:
            model.best_loss_ = loop.patience.cost(loop.best)
        model._no_improvement_count = history.stale_epochs
        model._optimizer_state = {
            "slots": state.slots[0],
            "steps": int(state.steps[0]),
            "rate_cuts": loop.schedule.cuts,
        }
