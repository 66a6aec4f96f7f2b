"""Fits and scores every candidate on every fold, and keeps scikit-learn's record of each."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import product
from traceback import format_exc
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import clone
from sklearn.model_selection._validation import (
    _fit_and_score,
    _insert_error_scores,
    _warn_or_raise_about_fit_failures,
)
from sklearn.utils import check_random_state
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits

from densekit._engines.cpu.threads import thread_limit
from densekit._models.devices import EngineKeeper
from densekit._models.search.candidates import Candidate, Family, Setting, sort_out
from densekit._models.search.folds import Fold, PipelineFold, Problem
from densekit._models.search.progress import Progress
from densekit._models.search.scoring import Judge, named_scorers, routing_is_on
from densekit._training import checkpoints
from densekit._training.checkpoints import Page, next_page
from densekit._training.fingerprints import digest
from densekit._training.orders import draw_key
from densekit._training.together import Task, run_together, under
from densekit._typing import Array

Record = dict[str, Any]


@dataclass(frozen=True)
class Options:
    scorer: Any
    error_score: Any
    verbose: int
    n_jobs: int | None
    pre_dispatch: Any
    keeps_estimators: bool = False


def thread_cap(n_jobs: int | None) -> AbstractContextManager[Any]:
    """Lowers the limit on threads to `n_jobs`, and never raises it."""
    if n_jobs is None or effective_n_jobs(n_jobs) >= thread_limit():
        return nullcontext()
    return threadpool_limits(effective_n_jobs(n_jobs))


def evaluate(
    estimator: Any,
    settings: Sequence[Setting],
    splits: Iterable[tuple[Any, Any]],
    problem: Problem,
    options: Options,
) -> list[Record]:
    """A record of each fit, with one candidate's folds after another's."""
    pairs = [(np.asarray(train), np.asarray(test)) for train, test in splits]
    if not settings or not pairs:
        raise ValueError(
            f"There is nothing to fit: {len(settings)} candidates, and {len(pairs)} splits from cv."
        )
    records = _Evaluation(estimator, settings, pairs, problem, options).run()
    _warn_or_raise_about_fit_failures(records, options.error_score)
    if named_scorers(options.scorer) is None:  # a function may turn out to give several scores
        _insert_error_scores(records, options.error_score)
    return records


@dataclass
class _Evaluation:
    estimator: Any
    settings: Sequence[Setting]
    splits: list[tuple[Array, Array]]
    problem: Problem
    options: Options
    #: By the numbers of the candidate and of the fold.
    records: dict[tuple[int, int], Record] = field(default_factory=dict)

    def __post_init__(self) -> None:
        options = self.options
        self.judge = Judge(options.scorer, self.problem.score_params, options.error_score)
        self.progress = Progress(int(options.verbose), self.settings, len(self.splits))
        self.keeper, self.page = EngineKeeper(), next_page()
        if self.page:
            folds = digest(np.concatenate([rows for split in self.splits for rows in split]))
            self.page.require({"the folds": folds})
            self.page.keep(draw_key(check_random_state(None)))  # a seed, for models with none

    def run(self) -> list[Record]:
        routed = bool(self.problem.fit_params) and routing_is_on()
        families, foreign = sort_out(self.estimator, self.settings, routed=routed)
        for family in families:
            family.members[:] = filter(self._is_valid, family.members)
        size = len(self.splits) * sum(len(family.members) for family in families)
        self.progress.began(size)
        with closing(self.keeper), thread_cap(self.options.n_jobs):
            threads = None if self.options.n_jobs is None else thread_limit()
            run_together(self._tasks(families, size), threads)
        if foreign:
            self._hand_over(foreign)
        return [self.records[place] for place in sorted(self.records)]

    def _is_valid(self, candidate: Candidate) -> bool:
        try:
            candidate.blueprint.model._validate_params()
        except Exception:
            self._fail(product([candidate.number], range(len(self.splits))))
            return False
        return True

    def _tasks(self, families: list[Family], size: int) -> Iterator[Task]:
        """A fold's copies are made when its first task is wanted, and go with its last."""
        for (number, split), family in product(enumerate(self.splits), families):
            if not family.members:
                continue
            if family.pipeline is None:
                fold = Fold(self.problem, self.estimator, *split)
            else:
                direct = self.judge.sees_last_step_only
                fold = PipelineFold(self.problem, family.pipeline, *split, direct=direct)
            try:
                fold.prepare(size)
            except Exception:
                self._fail((candidate.number, number) for candidate in family.members)
                continue
            for candidate in family.members:
                if not self._recall(candidate.number, number):
                    task = self._task(candidate, fold, number, fold.seconds / len(family.members))
                    page = self._page_of(candidate.number, number)
                    yield under(page, task) if page else task

    def _page_of(self, candidate: int, fold: int) -> Page | None:
        return self.page and self.page.child(f"{candidate}-{fold}")

    def _recall(self, candidate: int, fold: int) -> bool:
        """Takes a fit's record from the checkpoint, if it is there."""
        page = self._page_of(candidate, fold)
        if page and page.saved:
            self.records[candidate, fold] = deepcopy(page.saved)
            self.progress.ended(candidate, fold, page.saved)
        return bool(page and page.saved)

    def _task(self, candidate: Candidate, fold: Fold, number: int, seconds: float) -> Task:
        model = candidate.blueprint.build()
        if self.page and model.random_state is None:  # threads would draw in any order
            seeds = np.random.SeedSequence([self.page.saved, candidate.number, number])
            model.random_state = int(seeds.generate_state(1)[0])
        try:
            seconds += yield from model._fitting(fold.X, fold.y, fold.company, **fold.fit_params)
        except Exception:
            self._fail([(candidate.number, number)], seconds)
            return
        model._engines = self.keeper
        try:
            start = time.perf_counter()
            scored, (test, *training) = fold.to_score(model)
            record = {"fit_error": None, "test_scores": self.judge.score(scored, test)}
            record |= {"fit_time": seconds, "score_time": time.perf_counter() - start}
            if training:
                record["train_scores"] = self.judge.score(scored, training[0])
        finally:
            del model._engines
            model._drop_answers()
        if self.options.keeps_estimators:
            record["estimator"] = fold.estimator(model)
        self._keep(candidate.number, number, record)

    def _fail(self, places: Iterable[tuple[int, int]], seconds: float = 0.0) -> None:
        """Records the exception that is being handled as the failure of some fits."""
        if self.options.error_score == "raise":
            raise
        error = format_exc()
        for candidate, fold in places:
            record = {"fit_error": error, "test_scores": self.judge.failed()}
            record |= {"fit_time": seconds, "score_time": 0.0}
            if self.problem.scores_training:
                record["train_scores"] = self.judge.failed()
            if self.options.keeps_estimators:
                record["estimator"] = clone(self.estimator)
            self._keep(candidate, fold, record)

    def _keep(self, candidate: int, fold: int, record: Record) -> None:
        self.records[candidate, fold] = record
        self.progress.ended(candidate, fold, record)
        # A fitted estimator is made again from its loops. A failure may not repeat.
        page = self._page_of(candidate, fold)
        if page and not (self.options.keeps_estimators or record["fit_error"]):
            page.keep(deepcopy(record), alone=True)
            page.flush()

    def _hand_over(self, candidates: list[int]) -> None:
        """Has scikit-learn fit the candidates whose last step is not ours."""
        problem, options = self.problem, self.options
        places = [p for p in product(candidates, range(len(self.splits))) if not self._recall(*p)]
        calls = (
            delayed(_fit_and_score)(
                *(clone(self.estimator), problem.X, problem.y),
                parameters=self.settings[candidate],
                train=self.splits[fold][0],
                test=self.splits[fold][1],
                fit_params=problem.fit_params,
                score_params=problem.score_params,
                scorer=options.scorer,
                error_score=options.error_score,
                return_train_score=problem.scores_training,
                return_times=True,
                verbose=0,
            )
            for candidate, fold in places
        )
        with checkpoints.suspended():
            records = Parallel(n_jobs=options.n_jobs, pre_dispatch=options.pre_dispatch)(calls)
        for place, record in zip(places, records, strict=True):
            self._keep(*place, record)
