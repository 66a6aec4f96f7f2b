"""Trains a Boltzmann machine: from a model's arguments to the loop, and back."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import count
from typing import Any

import numpy as np

from densekit._engines import ranks
from densekit._math.optimizers import Moments
from densekit._models.company import Company, held_by
from densekit._models.rbm.fitted import Fitted
from densekit._plan import gibbs
from densekit._plan.inputs import Dataset, Order, Settings, State
from densekit._plan.primitives import Plan
from densekit._training import orders
from densekit._training.loop import Ending, Loop, Observer, Reader
from densekit._training.schedules import Schedule
from densekit._training.stopping import History, Patience
from densekit._training.together import Fit, Job
from densekit._typing import Array

#: With unbounded units, a weight this large has run away, though float64 can still hold it.
_RUNAWAY = 1e4


@dataclass(frozen=True)
class Arguments:
    """What learning reads of a model. A model that does not offer an argument has this value."""

    learning_rate: float
    max_data_memory: float | None
    method: str = "pcd"
    k: int = 1
    centered: bool = False
    schedule: str = "constant"
    momentum: float = 0.0
    l1: float = 0.0
    l2: float = 0.0
    sparsity_target: float | None = None
    sparsity_cost: float = 0.0
    n_chains: int | None = None
    n_temperatures: int = 1
    binarize: bool = False
    shuffle: bool = True

    @classmethod
    def of(cls, model: Any, **fixed: Any) -> "Arguments":
        offered = model._parameter_constraints.keys() & {each.name for each in fields(cls)}
        return cls(**{name: getattr(model, name) for name in offered}, **fixed)


@dataclass
class Progress:
    """All that training goes on from, besides the parameters."""

    seed: int
    steps: int = 0
    velocity: Array | None = None
    #: The hidden states of persistent chains, and the streams of "taus-clcg4".
    carried: dict[str, Array] = field(default_factory=dict)


@dataclass(kw_only=True)
class Learning:
    arguments: Arguments
    fitted: Fitted
    data: Dataset
    progress: Progress
    epochs: int
    batch: int
    falls: bool = True
    #: Whether the data, as the units see it, lies between -1 and 1.
    within_one: bool = False
    leaves_out: bool = False
    observer: Observer | None = None
    #: The figure that the observer is given after each epoch.
    gauge: Callable[[Fitted], float] | None = None
    company: Company = field(default_factory=Company)
    _checked: float = field(default_factory=time.monotonic)

    def run(self) -> Fit[tuple[Fitted, Progress, dict[str, Any]]]:
        """The trained machine, where it got to, and the `engine`, `epochs`, `ending`, `seconds`."""
        arguments, fitted, recipe = self.arguments, self.fitted, self._recipe()
        plan = gibbs.training_plan(fitted.machine, self.batch, recipe)
        rows_in_all = ranks.current().summed(len(self.data))
        flops = float(plan.flops_per_row) * rows_in_all * self.epochs * self.company.size
        # The statistics are multiplied by each row's signed weight, which must be modest too.
        modest = self.data.weights is None and arguments.sparsity_cost <= 10
        modest &= 1 / 16 <= self.batch / (recipe.chains or self.batch) <= 1
        choice = fitted.choose_engine(
            flops, self.data.X, brief=False, within_one=self.within_one and modest
        )
        # A softmax unit's columns are not the whole's.
        data, rows = (
            (self.data, None) if fitted.coding.has_states else self.company.on_whole(self.data)
        )
        kind = arguments.schedule if self.falls else "constant"
        loop = Loop(
            plan=plan,
            state=self._state(plan, recipe),
            data=data,
            rows=rows_in_all,
            orders=self._orders(rows, rows_in_all),
            settings=self._settings(),
            schedule=Schedule(kind, self._rate(), self.epochs),
            patience=Patience("training loss", 0, math.inf),
            history=History(),
            observer=self.observer or Observer(),
            gauge=lambda read: ranks.current().first(self._measure(read)),
            most_bytes=arguments.max_data_memory,
        )
        job = Job(*choice, loop, held_by(loop, self.data.X))
        yield [job]
        state, ending = loop.state, loop.ending
        weights = fitted.machine.layers[0].weights(state.parameters[0])
        if ending is Ending.DIVERGED or not (fitted.is_bounded or np.abs(weights).max() < _RUNAWAY):
            raise ValueError(
                "Training diverged: the weights grew without bound. Lower learning_rate (now "
                f"{arguments.learning_rate:g})."
            )
        parameters = state.parameters[0].astype(fitted.parameters.dtype)
        outcome = {"engine": job.engine, "epochs": loop.epochs_run, "ending": ending}
        outcome["seconds"] = job.seconds
        return replace(fitted, parameters=parameters), self._progress(state, recipe), outcome

    def _rate(self) -> float:
        """A Poisson unit's curvature is its mean count, so the largest one divides the rate."""
        side, rate = self.fitted.machine.visible, float(self.arguments.learning_rate)
        counts = self.fitted.vector(side.centres) if side.units.kind == "poisson" else 1
        return rate / max(1.0, float(np.max(counts)))

    def _recipe(self) -> gibbs.Recipe:
        arguments = self.arguments
        return gibbs.Recipe(
            sweeps=int(arguments.k),
            chains=None if arguments.method == "cd" else int(arguments.n_chains or self.batch),
            temperatures=int(arguments.n_temperatures) if arguments.method == "pt" else 1,
            centred=bool(arguments.centered),
            momentum=bool(arguments.momentum),
            binarize=bool(arguments.binarize),
            leaves_out=self.leaves_out,
            sampler=self.fitted.sampler,
        )

    def _settings(self) -> Settings:
        arguments = self.arguments
        return Settings(
            seed=self.progress.seed,
            alpha=float(arguments.l2),
            l1=float(arguments.l1),
            moments=Moments(float(arguments.momentum)),
            sparsity_target=float(arguments.sparsity_target or 0),
            sparsity_cost=0
            if arguments.sparsity_target is None
            else float(arguments.sparsity_cost),
        )

    def _orders(self, some: Array | None, rows_in_all: int) -> Iterator[Order]:
        """Keyed by the steps done, so that a fit equals as many calls of `partial_fit`."""
        rows = len(self.data)
        for step in count(self.progress.steps, -(-rows_in_all // self.batch)):
            key = orders.key_at(self.progress.seed, step)
            yield Order(rows, some, key if self.arguments.shuffle else None)

    def _measure(self, read: Reader) -> float:
        """The gauge's figure, or else 0. NaN tells the loop to look for divergence."""
        if self.gauge and self.observer:
            with np.errstate(all="ignore"):
                return self.gauge(self.fitted.on_host(read()[0]))
        if time.monotonic() < self._checked + 1:
            return 0.0
        self._checked = time.monotonic()
        return math.nan

    def _state(self, plan: Plan, recipe: gibbs.Recipe) -> State:
        progress = self.progress
        state = State.fresh(self.fitted.parameters[None].copy(), plan.optimizer)
        state.steps[0] = progress.steps
        if recipe.momentum and progress.velocity is not None:
            state.slots[0, 0] = progress.velocity
        for buffer in plan.carried:  # whose rows change with the number of chains
            if (kept := progress.carried.get(buffer.name)) is not None:
                resized = np.zeros((1, *plan.shape(buffer)), kept.dtype)
                resized[0, : len(kept)] = kept[: resized.shape[1]]
                state.carried[buffer.name] = resized
        if recipe.chains and recipe.temperatures > 1:
            betas = np.linspace(1, 0, recipe.temperatures).repeat(recipe.chains)
            state.carried[gibbs.BETAS] = betas[None, :, None]
        return state

    def _progress(self, state: State, recipe: gibbs.Recipe) -> Progress:
        dtype, carried = self.fitted.parameters.dtype, dict(self.progress.carried)
        for name, (array,) in state.carried.items():
            if array.dtype == np.uint32:
                # Streams that a shorter batch has no use for must not start again.
                carried[name] = np.concatenate([array, carried.get(name, array)[len(array) :]])
            elif name == gibbs.HIDDEN:
                carried[name] = array.astype(dtype)
        velocity = state.slots[0, 0].astype(dtype) if recipe.momentum else None
        return Progress(self.progress.seed, int(state.steps[0]), velocity, carried)
