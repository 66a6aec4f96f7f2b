"""What the two tabular estimators share: fitting, the members' outputs, and stored state."""

import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import StrOptions

from densekit._engines import ranks
from densekit._math.activations import ACTIVATIONS
from densekit._models import inputs, limits
from densekit._models.base import Interrupted, Model
from densekit._models.company import Company
from densekit._models.devices import choose_engine
from densekit._models.mlp.examples import adopt, attributes
from densekit._models.mlp.reports import Printer, describe_classes
from densekit._models.tabular import columns, encoding, reading
from densekit._models.tabular.fitting import Members, with_lasso
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import Dataset, Order, State
from densekit._plan.network import ENTRY_WIDTH, Stack, Stage
from densekit._training.loop import Ending, Loop, Observer
from densekit._training.parallel import in_turn
from densekit._training.together import Fit
from densekit._typing import Array, Seed

#: What is learnt from the rows before any training.
_READ = (
    *("n_features_in_", "feature_names_in_", "column_kinds_", "notes_", "classes_"),
    *("_parts_learnt", "_sparse_columns", "_sparse_scales", "_target"),
)
_TRAINED = ("engine_", "n_iter_", "loss_curves_", "validation_scores_", "best_epochs_")


class BaseTabular(Model):
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "hidden_layer_sizes": ["array-like", limits.COUNT],
        "activation": [StrOptions(set(ACTIVATIONS))],
        "n_models": [limits.COUNT],
        "max_iter": [limits.COUNT, None],
        "batch_size": [limits.COUNT, None],
        "learning_rate_init": [limits.POSITIVE],
        "dropout": [limits.FRACTION],
        "weight_decay": [limits.NOT_NEGATIVE],
        "column_kinds": [dict, None],
        **limits.COMMON,
    }
    _stored: ClassVar[dict[str, str]] = {
        name.strip("_").removesuffix("_learnt"): name
        for name in (*_READ, *_TRAINED, "_hidden", "_activation", "_parameters")
    }
    _loss: ClassVar[str]

    def __init__(
        self,
        hidden_layer_sizes: Any = (256, 256, 256),
        *,
        activation: str = "relu",
        n_models: int = 8,
        max_iter: int | None = None,
        batch_size: int | None = None,
        learning_rate_init: float = 0.003,
        dropout: float = 0.15,
        weight_decay: float = 0.05,
        column_kinds: dict[str, str] | None = None,
        verbose: bool | int = False,
        random_state: Seed = None,
        device: str = "auto",
        precision: str = "auto",
        max_data_memory: float | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_parameters")

    @abstractmethod
    def _learn_targets(self, y: Array, weights: Array | None) -> Array:
        """Sets `classes_` or `_target`, and gives the targets as a `Dataset` holds them."""

    @property
    @abstractmethod
    def _outputs(self) -> int: ...

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the ensemble. If that fails, the model stays as it was.

        Parameters
        ----------
        X : data frame, array-like or sparse matrix of shape (n_samples, n_features)
            Numbers, text and dates, with missing values. A sparse matrix is only scaled.
        y : array-like of shape (n_samples,)
            The targets, of which none may be missing. A regressor also takes several columns.
        sample_weight : array-like of shape (n_samples,), default=None
        """
        return self._train(X, y, sample_weight)

    def _train(
        self, X: Any, y: Any, sample_weight: Any = None, observer: Observer | None = None
    ) -> Self:
        task = in_turn(self._task((X, y, sample_weight), Company(), observer))
        return self._fit_alone(task, X=X, y=y, sample_weight=sample_weight)

    def _fitting(self, X: Any, y: Any, company: Company, sample_weight: Any = None) -> Fit[float]:
        """`fit`, as one of many, with arguments that have been validated. Returns its seconds."""
        return self._fit_in_company(self._task((X, y, sample_weight), company, None))

    def _task(
        self, given: tuple[Any, Any, Any], company: Company, observer: Observer | None
    ) -> Fit[tuple[float, list[Warning]]]:
        self._forget()
        self._hidden, self._activation = (
            limits.hidden_widths(self.hidden_layer_sizes),
            self.activation,
        )
        key = type(self), repr(self.column_kinds)
        data, learnt, found = company.once(key, given, lambda: self._read(*given))
        adopt(self, learnt)
        members = Members(
            self,
            with_lasso(self._network(), ranks.current().summed(len(data))),
            data,
            check_random_state(self.random_state),
        )
        jobs = members.jobs(company.size, observer or (Printer() if self._speaks else None))
        yield jobs
        self.close()
        self.engine_ = jobs[0].engine
        loops = [job.work for job in jobs if isinstance(job.work, Loop)]
        return sum(job.seconds for job in jobs), [*found, *self._record(loops)]

    def _read(self, X: Any, y: Any, weights: Any) -> tuple[Dataset, dict[str, Any], list[Warning]]:
        X, unread = reading.learn_features(self, X, weights)
        weights = inputs.check_weights(weights, X.shape[0])
        data = Dataset(
            X, self._learn_targets(reading.targets(self, y, X.shape[0]), weights), weights
        )
        return data, attributes(self, _READ), [columns.Unfamiliar(unread)] if unread else []

    def _record(self, loops: list[Loop]) -> list[Warning]:
        kept = [x for x in loops if x.state.steps.any() and x.ending is not Ending.DIVERGED]
        diverged = sum(loop.ending is Ending.DIVERGED for loop in loops)
        advice = f"Lower learning_rate_init (now {self.learning_rate_init:g})."
        if not kept:
            raise ValueError(f"Training diverged. {advice}") if diverged else KeyboardInterrupt
        self._parameters = np.concatenate([loop.state.parameters for loop in kept])
        self.n_iter_ = max(loop.epochs_run for loop in kept)
        self.loss_curves_ = [loop.history.losses for loop in kept]
        self.validation_scores_ = [loop.history.validation_scores for loop in kept]
        self.best_epochs_ = [x.best.epoch if x.validation else x.epochs_run for x in kept]
        found: list[Warning] = []
        if diverged:
            found.append(
                ConvergenceWarning(f"{diverged} members diverged, and are left out. {advice}")
            )
        if any(loop.ending is Ending.INTERRUPTED for loop in loops):
            found.append(Interrupted("Training interrupted by user."))
        return found

    def _network(self) -> Stack:
        passed, sizes = encoding.shape_of(self._parts_learnt)
        if self._sparse_scales is not None:
            passed = len(self._sparse_scales)
        table = Stage("table", passed + ENTRY_WIDTH * len(sizes), trains=True, sizes=sizes)
        stages = [table] * bool(sizes)
        stages += [Stage("dense", width, self._activation, trains=True) for width in self._hidden]
        last = Stage("dense", self._outputs, trains=True)
        return Stack(passed + len(sizes), (*stages, last), self._loss)

    def _each_member(self, X: Any) -> Iterator[Array]:
        """What each predicts, in float64: chances, or standardised targets."""
        self._check_fitted()
        X, unfamiliar = reading.features(self, X)
        if unfamiliar:
            warnings.warn(columns.Unfamiliar(unfamiliar), stacklevel=4)
        network, data = self._network(), Dataset(X)
        flops = 2.0 * len(data) * self._parameters.size
        dtype = self._parameters.dtype
        choice = choose_engine(self, X, self.precision, dtype, flops, predicting=True)
        with self._keeper.using(network, *choice) as engine:
            plan = prediction_plan(network, engine.prediction_batch())
            for parameters in self._parameters:
                engine.write(State.fresh(parameters[None]))
                yield engine.forward(plan, data, Order(len(data))).astype(np.float64)

    def _reading_kinds(self) -> dict[str, str]:
        """How a file's columns should be typed for it. What it leaves out need not make sense."""
        spelt = {part["column"] for part in self._parts_learnt if part.get("spelt")}
        return {
            name: "text" if name in spelt else columns.USED.get(kind, "text")
            for name, kind in self.column_kinds_.items()
        }

    def _check_consistent(self) -> None:
        if self._parameters.shape[1:] != (self._network().size,) or not len(self._parameters):
            raise ValueError("its weights do not match its columns and layers.")
        if self._activation not in ACTIVATIONS:
            raise ValueError(f"it has the unknown activation {self._activation!r}.")
        if self._sparse_scales is None:
            empty = pd.DataFrame(np.nan, range(1), list(self.column_kinds_))
            encoding.encode(empty, self._parts_learnt)
        elif self._sparse_scales.shape != self._sparse_columns.shape:
            raise ValueError("its scales do not match its columns.")

    def _describe(self) -> list[str]:
        kinds = ", ".join(
            f"{kind} {n:,}" for kind, n in Counter(self.column_kinds_.values()).items()
        )
        layers = "-".join(map(str, self._network().widths[-len(self._hidden) - 2 :]))
        lines = [
            f"columns: {kinds or f'{self.n_features_in_:,}, sparse'}",
            *self.notes_,
            f"members: {len(self._parameters)}, each with layers {layers}, {self._activation}",
            f"parameters: {self._parameters.size:,} in {self._parameters.dtype}",
        ]
        if hasattr(self, "classes_"):
            lines.append(describe_classes(self.classes_))
        return [*lines, f"trained on {self.engine_} for {self.n_iter_} epochs"]
