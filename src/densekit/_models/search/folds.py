"""One fold's rows, prepared once for all the candidates that train on them."""

import time
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.metaestimators import _safe_split
from sklearn.utils.validation import _check_method_params

from densekit._models import inputs
from densekit._models.company import Company, Whole
from densekit._models.search.scoring import Part
from densekit._typing import Array


@dataclass(frozen=True)
class Problem:
    """What every fit of a search is given. All but `given` is in host memory."""

    #: The user's X, which may be on a GPU.
    given: Any
    X: Any
    y: Any
    fit_params: dict[str, Any]
    score_params: dict[str, Any]
    scores_training: bool

    @cached_property
    def whole(self) -> Whole:
        return Whole(self.given)


def on_host(params: dict[str, Any]) -> dict[str, Any]:
    return {name: inputs.to_host(value, name) for name, value in params.items()}


class Fold:
    """The rows of one split, for models that read X as it is."""

    #: Seconds that its candidates share in their fit times.
    seconds = 0.0
    company: Company
    #: The test rows and, if they are scored, the training rows, as the model reads them.
    parts: list[Part]

    def __init__(self, problem: Problem, estimator: Any, train: Array, test: Array) -> None:
        self._problem, self._estimator, self._train = problem, estimator, train
        self._scored = [test, train] if problem.scores_training else [test]
        self.X, self.y = _safe_split(estimator, problem.X, problem.y, train)
        self.fit_params = _check_method_params(problem.X, problem.fit_params, train)

    def prepare(self, size: int) -> None:
        """Readies it for a search of `size` fits. What this raises is a failure of each fit."""
        self.parts = self._cut_parts()
        asked = [(part.X, rows) for part, rows in zip(self.parts, self._scored, strict=True)]
        self.company = Company(size=size, whole=self._problem.whole, rows=self._train, asked=asked)

    def estimator(self, model: Any) -> Any:
        """What the user's estimator has become, once `model` is trained."""
        return model

    def to_score(self, model: Any) -> tuple[Any, list[Part]]:
        return model, self.parts

    def _cut_parts(self) -> list[Part]:
        return [self._cut(rows) for rows in self._scored]

    def _cut(self, rows: Array) -> Part:
        problem = self._problem
        X, y = _safe_split(self._estimator, problem.X, problem.y, rows, self._train)
        return Part(X, y, _check_method_params(problem.X, problem.score_params, rows))


class PipelineFold(Fold):
    """The rows of one split, passed through earlier steps that saw its training rows alone.

    With `direct`, the scorer only wants the last step's answers, so the scored rows are
    transformed once too.
    """

    def __init__(
        self, problem: Problem, pipeline: Pipeline, train: Array, test: Array, *, direct: bool
    ) -> None:
        super().__init__(problem, pipeline, train, test)
        self._direct = direct

    def prepare(self, size: int) -> None:
        start = time.perf_counter()
        self._fitted = clone(self._estimator)
        *earlier, (name, last) = self._fitted.steps
        stand_in = _StandIn(last)
        self._fitted.steps = [*earlier, (name, stand_in)]
        self._fitted.fit(self.X, self.y, **self.fit_params)
        self.X, self.y, self.fit_params = stand_in.received_
        del stand_in.received_  # or it would keep these rows after they are stacked
        self.seconds = time.perf_counter() - start
        self.parts = self._transformed_parts() if self._direct else []
        self.company = self._company(size)

    def estimator(self, model: Any) -> Any:
        pipeline = copy(self._fitted)
        *earlier, (name, _) = pipeline.steps
        pipeline.steps = [*earlier, (name, model)]
        return pipeline

    def to_score(self, model: Any) -> tuple[Any, list[Part]]:
        # A step may transform in place, so each whole pipeline gets rows of its own.
        return (model, self.parts) if self.parts else (self.estimator(model), self._cut_parts())

    def _transformed_parts(self) -> list[Part]:
        """Training rows are transformed again, since `fit_transform` may give something else."""
        parts = self._cut_parts()
        try:
            for _, step in self._fitted.steps[:-1]:
                if step is not None and step != "passthrough":
                    parts = [Part(step.transform(part.X), part.y, part.params) for part in parts]
        except Exception:  # it recurs under the scorer, where it is a failure to score
            return []
        return parts

    def _company(self, size: int) -> Company:
        """Dense rows are stacked in one array, so that the batch answers for the scored ones."""
        blocks = [self.X, *(part.X for part in self.parts)]
        dense = all(type(block) is np.ndarray and block.ndim == 2 for block in blocks)
        if not self.parts or not dense or len({(b.dtype, b.shape[1]) for b in blocks}) > 1:
            return Company(size=size)
        stacked, ends = np.concatenate(blocks), np.cumsum([len(block) for block in blocks])[:-1]
        self.X, *views = np.split(stacked, ends)
        rows, *places = np.split(np.arange(len(stacked)), ends)
        self.parts = [Part(X, p.y, p.params) for X, p in zip(views, self.parts, strict=True)]
        asked = list(zip(views, places, strict=True))
        return Company(size=size, whole=Whole(stacked), rows=rows, asked=asked)


class _StandIn(BaseEstimator):
    """Takes a last step's place, and keeps what the pipeline would have fitted that step on."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        self.received_ = X, y, params
        return self

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.model)
