"""What `RBM` and `BernoulliRBM` share: the fitted attributes, training's entry point, features."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from densekit._engines import ranks
from densekit._models import inputs
from densekit._models.base import Interrupted, Model
from densekit._models.company import Company
from densekit._models.rbm import cautions
from densekit._models.rbm.coding import Coding, row_block
from densekit._models.rbm.fitted import Fitted
from densekit._models.rbm.learning import Arguments, Learning, Progress
from densekit._models.scaling import Summary
from densekit._plan import gibbs
from densekit._plan.boltzmann import Boltzmann, Units
from densekit._plan.inputs import Dataset
from densekit._training.loop import Ending, Observer
from densekit._training.together import Fit
from densekit._typing import Array

#: The figure shown after each epoch, and the check of the features, use this many training rows.
_WATCHED_ROWS = 128
#: The attribute that holds each of a machine's layers' biases.
_VECTORS = (
    *("intercept_hidden_", "_hidden_centres", "_hidden_base"),
    *("intercept_visible_", "_visible_centres", "_visible_base"),
)


class BaseRBM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    sigmoid: str

    _stored: ClassVar[dict[str, str]] = {
        name.strip("_"): name
        for name in (
            *("components_", *_VECTORS, "h_samples_", "engine_", "n_iter_"),
            *("n_features_in_", "feature_names_in_", "_seed", "_steps", "_velocity", "_streams"),
        )
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    # What differs between the two.

    @abstractmethod
    def _coding(self, columns: int) -> Coding:
        """That of the fitted model, whose `components_` has so many columns."""

    @abstractmethod
    def _start(self, X: Any, weights: Array | None) -> tuple[Dataset, Summary]:
        """Sets the fitted attributes to what training starts from. Returns the data, summarised."""

    @abstractmethod
    def _gauge(self, fitted: Fitted, X: Array) -> float:
        """The figure that is shown after each epoch."""

    @abstractmethod
    def _printer(self) -> Observer:
        """What `verbose` shows it with."""

    # Between the attributes and the flat buffer that engines take.

    def _fitted(self) -> Fitted:
        """The model as its attributes now are. Users may have assigned them."""
        self._check_fitted()
        components = np.asarray(self.components_)
        if components.ndim != 2 or not components.size:
            raise ValueError(f"components_ must be a matrix, not of shape {components.shape}.")
        coding = self._coding(components.shape[1])
        machine = Boltzmann(coding.units, Units(self.hidden, len(components)))
        flat = np.zeros(machine.size, np.float32 if components.dtype == np.float32 else np.float64)
        machine.layers[0].weights(flat)[:] = components.T
        for layer, name in zip(machine.layers, _VECTORS, strict=True):
            values = getattr(self, name, None)
            if np.shape(values) == (layer.fan_out,):  # type: ignore[arg-type]
                layer.biases(flat)[:] = values
            elif name.endswith("_"):
                raise ValueError(
                    f"{name} must have {layer.fan_out} values, to match components_ of shape "
                    f"{components.shape}."
                )
            elif layer == machine.visible.base:
                layer.biases(flat)[:] = self.intercept_visible_
        if not np.isfinite(flat).all():
            raise ValueError("components_ and the intercepts must be finite.")
        sampler = gibbs.Sampler(self.rng == "taus-clcg4", self.sigmoid == "texture")
        return Fitted(machine, flat, coding, self.device, self.precision, sampler, self._keeper)

    def _show(self, fitted: Fitted) -> None:
        self.components_: Array = fitted.weights.T
        for layer, name in zip(fitted.machine.layers, _VECTORS, strict=True):
            setattr(self, name, fitted.vector(layer))

    def _check_consistent(self) -> None:
        self._progress(self._fitted())

    def _describe(self) -> list[str]:
        fitted = self._fitted()
        visible, hidden = fitted.machine.visible_units, fitted.machine.hidden_units
        states = f" of {visible.levels} states" * fitted.coding.has_states
        count = fitted.weights.size + visible.width + hidden.width
        lines = [
            f"units: {visible.count} {visible.kind}{states}, {hidden.count} {hidden.kind}",
            f"parameters: {count:,} in {fitted.parameters.dtype}",
        ]
        if hasattr(self, "engine_"):
            lines.append(f"trained on {self.engine_} for {self.n_iter_} epochs")
        return lines

    # Training.

    def _arguments(self) -> Arguments:
        return Arguments.of(self)

    def _progress(self, fitted: Fitted) -> Progress:
        machine, carried = fitted.machine, dict(getattr(self, "_streams", {}))
        if getattr(self, "h_samples_", None) is not None:
            carried[gibbs.HIDDEN] = np.asarray(self.h_samples_, fitted.parameters.dtype)
        widths = {
            buffer.name: buffer.width
            for buffer in gibbs.sampling_plan(machine, 1, gibbs.Sampler(streams=True)).carried
        }
        # What an assignment to components_ has left with another shape starts again.
        carried = {name: a for name, a in carried.items() if a.shape[1:] == (widths.get(name),)}
        velocity = getattr(self, "_velocity", None)
        if velocity is not None and velocity.shape != (machine.size,):
            velocity = None
        return Progress(getattr(self, "_seed", 0), getattr(self, "_steps", 0), velocity, carried)

    def _train(
        self,
        X: Any,
        sample_weight: Any = None,
        *,
        incremental: bool = False,
        one_step: bool = False,
        whole: bool = False,
        observer: Observer | None = None,
    ) -> Self:
        """With `one_step`, all of X is one batch. If `whole`, Ctrl-C is raised, not answered."""
        task = self._task(X, sample_weight, Company(), incremental, one_step, observer, whole)
        return self._fit_alone(task, incremental=incremental, X=X, sample_weight=sample_weight)

    def _fitting(self, X: Any, y: Any, company: Company, sample_weight: Any = None) -> Fit[float]:
        """`fit`, as one of many, with arguments that have been validated. Returns its seconds."""
        return self._fit_in_company(self._task(X, sample_weight, company))

    def _task(
        self,
        given: Any,
        sample_weight: Any,
        company: Company,
        incremental: bool = False,
        one_step: bool = False,
        observer: Observer | None = None,
        whole: bool = False,
    ) -> Fit[tuple[float, list[Warning]]]:
        first = not self.__sklearn_is_fitted__() or not (incremental or self.warm_start)
        if first:
            self._forget()
        X = inputs.check_features(self, given, reset=first)
        X = company.once("checked", [given], lambda: X)
        weights = inputs.check_weights(sample_weight, X.shape[0])
        if weights is not None and not weights.any():
            raise ValueError("Every training row has a weight of zero.")
        data, summary = self._start(X, weights) if first else self._resume(X, weights)
        fitted, watched = self._fitted(), _some_rows(X)
        if fitted.coding.has_states:
            states = company.once(fitted.coding.units, [given], lambda: data.X)
            data = replace(data, X=states)
        low, high = summary.range(data)
        found = cautions.about_data(fitted.coding.units.kind, low, high)
        rows = ranks.current().summed(len(data))
        batch = 1 << (rows - 1).bit_length() if one_step else self.batch_size
        learning = Learning(
            arguments=self._arguments(),
            fitted=fitted,
            data=data,
            progress=self._progress(fitted),
            epochs=1 if incremental else int(self.n_iter),
            batch=int(batch if incremental else min(batch, rows)),
            falls=not incremental,
            within_one=max(-low, high) <= 1,
            observer=observer or (self._printer() if self._speaks and not one_step else None),
            gauge=lambda current: self._gauge(current, watched),
            company=company,
        )
        fitted, progress, outcome = yield from learning.run()
        self._record(fitted, progress)
        before = 0 if first else getattr(self, "n_iter_", 0)
        self.engine_, self.n_iter_ = outcome["engine"], before + outcome["epochs"]
        if not incremental:
            self.close()
            found += cautions.about_features(fitted.on_host(fitted.parameters), watched)
        if outcome["ending"] is Ending.INTERRUPTED:
            if whole:
                raise KeyboardInterrupt
            found.append(Interrupted("Training interrupted by user."))
        return float(outcome["seconds"]), found

    def _resume(self, X: Any, weights: Array | None) -> tuple[Dataset, Summary]:
        if self.n_components != len(self.components_):
            raise ValueError(
                f"The model has {len(self.components_)} hidden units, so it cannot go on training "
                f"with n_components={self.n_components}. Call fit, with warm_start=False."
            )
        data = self._fitted().coding.dataset(X, weights)
        return data, Summary.of(data.X, weights)

    def _record(self, fitted: Fitted, progress: Progress) -> None:
        self._show(fitted)
        self._seed, self._steps, self._velocity = progress.seed, progress.steps, progress.velocity
        self.h_samples_: Array | None = progress.carried.pop(gibbs.HIDDEN, None)
        self._streams = progress.carried

    # Use.

    def _given(self, X: Any) -> tuple[Fitted, Any]:
        return self._fitted(), inputs.check_features(self, X, reset=False)

    def transform(self, X: Any) -> Any:
        """The hidden units' means given each row, shape (n_samples, n_components).

        X may be an array, a data frame, a sparse matrix, or a GPU array, which gives one back.
        """
        fitted, checked = self._given(X)
        return inputs.beside_given(
            fitted.means(fitted.coding.dataset(checked), fitted.machine.hidden), checked
        )


def _some_rows(X: Any) -> Array:
    """Runs of rows from all over X, in host memory."""
    rows, run = X.shape[0], _WATCHED_ROWS // 8
    if rows <= _WATCHED_ROWS:
        return row_block(X, 0, rows)
    return np.vstack([row_block(X, i, i + run) for i in np.linspace(0, rows - run, 8, dtype=int)])
