"""The `fit` that both searches share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

from sklearn.base import _fit_context, clone, is_classifier
from sklearn.model_selection import check_cv
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import indexable
from sklearn.utils.validation import _check_method_params

from densekit._engines import ranks
from densekit._models import inputs
from densekit._models.search.candidates import Setting, has_callbacks, may_be_batched
from densekit._models.search.evaluation import Options, evaluate, thread_cap
from densekit._models.search.folds import Problem, on_host
from densekit._models.search.scoring import named_scorers
from densekit._training import checkpoints


class BatchedSearch(BaseSearchCV, ABC):
    #: The class of scikit-learn whose place it takes, and its argument that holds the space.
    _original: ClassVar[Any]
    _space: ClassVar[str]

    @abstractmethod
    def _settings(self) -> Iterable[Setting]:
        """The candidates, in scikit-learn's order."""

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit and score every candidate on every fold, then refit the best if `refit` says so.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix or GPU array of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            The targets, if the estimator or the scorer needs any.
        **params : dict
            Arguments for the estimator's `fit`, the scorer and the splitter, such as
            `sample_weight`, `X_val` and `groups`. One with a value for each row is split as X is.

        Returns
        -------
        self
        """
        ranks.current().refuse("A search")
        if self._batches():
            with checkpoints.fitting(lambda: self, {"X": X, "y": y} | params):
                self._search(X, y, params)
            return self
        return super().fit(X, y, **params)

    def _batches(self) -> bool:
        if has_callbacks(self) or type(self)._run_search is not self._original._run_search:
            return False
        space = getattr(self, self._space)
        grids = space if isinstance(space, list) else [space]
        varied = [name for grid in grids if isinstance(grid, Mapping) for name in grid]
        return may_be_batched(self.estimator, varied)

    @_fit_context(prefer_skip_nested_validation=False)
    def _search(self, given: Any, y: Any, params: dict[str, Any]) -> None:
        scorer, metric = self._get_scorers()
        X, y = indexable(inputs.to_host(given, "X"), inputs.to_host(y, "y"))
        routes = self._get_routed_params_for_fit(_check_method_params(X, on_host(params)))
        problem = Problem(
            given, X, y, routes.estimator.fit, routes.scorer.score, self.return_train_score
        )
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        self.n_splits_ = splitter.get_n_splits(X, y, **routes.splitter.split)
        settings = list(self._settings())
        splits = list(splitter.split(X, y, **routes.splitter.split))
        if len(splits) != self.n_splits_:
            raise ValueError(
                f"cv gave {len(splits)} splits, but its get_n_splits says {self.n_splits_}."
            )

        options = Options(scorer, self.error_score, self.verbose, self.n_jobs, self.pre_dispatch)
        records = evaluate(self.estimator, settings, splits, problem, options)
        results = self._format_results(settings, len(splits), records)
        scores = records[0]["test_scores"]
        self.multimetric_ = isinstance(scores, dict)
        if self.multimetric_:
            self._check_refit_for_multimetric(scores)
            metric = self.refit
        if self.refit or not self.multimetric_:
            self._choose(results, metric)
        if self.refit:
            self._refit(problem)
        self.scorer_, self.cv_results_ = named_scorers(scorer) or scorer, results

    def _choose(self, results: dict[str, Any], metric: str) -> None:
        self.best_index_ = best = self._select_best_index(self.refit, metric, results)
        self.best_params_ = results["params"][best]
        if not callable(self.refit):
            self.best_score_ = results[f"mean_test_{metric}"][best]

    def _refit(self, problem: Problem) -> None:
        best = clone(self.estimator).set_params(**clone(self.best_params_, safe=False))
        # Only our models are sure to read a GPU array.
        X = problem.X if isinstance(best, Pipeline) else problem.given
        start = time.perf_counter()
        with thread_cap(self.n_jobs):
            best.fit(X, problem.y, **problem.fit_params)
        self.best_estimator_, self.refit_time_ = best, time.perf_counter() - start
        if hasattr(best, "feature_names_in_"):
            self.feature_names_in_ = best.feature_names_in_
