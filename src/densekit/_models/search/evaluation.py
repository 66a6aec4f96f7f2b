"""Fits and scores every candidate on every fold, and keeps scikit-learn's record of each."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from traceback import format_exc
from typing import Any

import numpy as np
from joblib import cpu_count
from sklearn.base import clone
from sklearn.model_selection._validation import (
    _fit_and_score,
    _insert_error_scores,
    _warn_or_raise_about_fit_failures,
)
from sklearn.utils import check_random_state
from sklearn.utils.parallel import Parallel, delayed

from densekit._engines import select
from densekit._engines.cpu.threads import capped, thread_limit, usable_threads
from densekit._models.devices import EngineKeeper
from densekit._models.search.candidates import (
    Candidate,
    Family,
    Setting,
    batch_order,
    seeded,
    sort_out,
)
from densekit._models.search.cluster import Farm, dask_backend
from densekit._models.search.folds import Fold, PipelineFold, Problem
from densekit._models.search.progress import Progress
from densekit._models.search.scoring import Judge, named_scorers, routing_is_on
from densekit._training import checkpoints
from densekit._training.checkpoints import Page, next_page
from densekit._training.fingerprints import digest
from densekit._training.orders import draw_key
from densekit._training.together import Task, placed, run_together
from densekit._typing import Array

Record = dict[str, Any]
#: The numbers of a candidate and of a fold.
Place = tuple[int, int]


@dataclass(frozen=True)
class Options:
    scorer: Any
    error_score: Any
    verbose: int
    n_jobs: int | None
    pre_dispatch: Any
    keeps_estimators: bool = False


def _threads(n_jobs: int) -> int:
    """joblib's count for this machine. Its own function would count a cluster's cores."""
    if n_jobs == 0:
        raise ValueError("n_jobs == 0 has no meaning. Use None, or a number of threads.")
    return n_jobs if n_jobs > 0 else max(1, cpu_count() + 1 + n_jobs)


def thread_cap(n_jobs: int | None) -> AbstractContextManager[Any]:
    """Lowers the limit on threads to `n_jobs`, and never raises it."""
    if n_jobs is None or _threads(n_jobs) >= thread_limit():
        return nullcontext()
    return capped(_threads(n_jobs))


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
    #: What models with no seed get theirs from, where the order of their draws could change.
    seed: int | None = None
    #: On a cluster's worker, the fits of its batch.
    wanted: frozenset[Place] | None = None
    records: dict[Place, Record] = field(default_factory=dict)

    def __post_init__(self) -> None:
        options = self.options
        self.judge = Judge(options.scorer, self.problem.score_params, options.error_score)
        self.progress = Progress(int(options.verbose), self.settings, len(self.splits))
        self.keeper, self.page = EngineKeeper(), next_page()
        if self.page:
            sides = [rows for split in self.splits for rows in split]
            folds = digest(np.concatenate([*sides, [len(rows) for rows in sides]]))
            self.page.require({"the folds": folds})
            self.seed = draw_key(check_random_state(None))
            self.page.keep(self.seed)

    def run(self) -> list[Record]:
        families, foreign = self._sort_out(range(len(self.settings)))
        for family in families:
            family.members[:] = filter(self._is_valid, family.members)
        size = len(self.splits) * sum(len(family.members) for family in families)
        self.progress.began(size)
        with closing(self.keeper), thread_cap(self.options.n_jobs):
            if backend := dask_backend():
                self._farm_out(backend, families, size)
            else:
                run_together(self._tasks(families, size), usable_threads())
        if foreign:
            self._hand_over(foreign)
        return [self.records[place] for place in sorted(self.records)]

    def _sort_out(self, numbers: Iterable[int]) -> tuple[list[Family], list[int]]:
        routed = bool(self.problem.fit_params) and routing_is_on()
        return sort_out(self.estimator, {n: self.settings[n] for n in numbers}, routed=routed)

    def _farm_out(self, backend: Any, families: list[Family], size: int) -> None:
        """Has a cluster's workers make the fits, each with the seed that it would have on any."""
        places = [p for p in batch_order(families, len(self.splits)) if not self._recall(*p)]
        if not places:
            return
        seed = draw_key(check_random_state(None)) if self.seed is None else self.seed
        problem = replace(self.problem, given=self.problem.X)
        given = clone(self.estimator), self.settings, self.splits, problem
        make = partial(_Evaluation, *given, replace(self.options, verbose=0), seed)
        devices = {one.blueprint.model.device for family in families for one in family.members}
        wants_gpu = not devices <= {"cpu", "reference"}
        farm = Farm(backend, partial(_run_batch, make, size), places, wants_gpu=wants_gpu)
        with closing(farm.results()) as results:
            for records in results:
                for (candidate, fold), record in records.items():
                    self._keep(candidate, fold, record)

    def _is_valid(self, candidate: Candidate) -> bool:
        try:
            candidate.blueprint.model._validate_params()
        except Exception:
            self._fail(product([candidate.number], range(len(self.splits))))
            return False
        return True

    def _tasks(self, families: list[Family], size: int) -> Iterator[Task]:
        """A fold's copies are made when its first task is wanted, and go with its last."""
        for (number, split), (i, family) in product(enumerate(self.splits), enumerate(families)):
            members = [
                candidate
                for candidate in family.members
                if self.wanted is None or (candidate.number, number) in self.wanted
            ]
            if not members:
                continue
            if family.pipeline is None:
                fold = Fold(self.problem, self.estimator, *split)
            else:
                direct = self.judge.sees_last_step_only
                pipeline = family.pipeline
                if self.seed is not None:
                    pipeline = seeded(pipeline, [self.seed, number])
                fold = PipelineFold(self.problem, pipeline, *split, direct=direct)
            try:
                # By name, since a run that is resumed on a cluster does not come here.
                with (
                    self.page.child(f"steps-{i}-{number}").opened() if self.page else nullcontext()
                ):
                    fold.prepare(size)
            except Exception:
                self._fail((candidate.number, number) for candidate in members)
                continue
            # A cluster's worker keeps to its own GPU, and rows on a GPU are used where they are.
            roams = self.wanted is None and select.gpu_of(fold.X) is None
            for candidate in members:
                if not self._recall(candidate.number, number):
                    task = self._task(candidate, fold, number, fold.seconds / len(members))
                    movable = roams and candidate.blueprint.model.device in ("auto", "cuda")
                    yield placed(task, self._page_of(candidate.number, number), movable=movable)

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
        if self.seed is not None and model.random_state is None:
            seeds = np.random.SeedSequence([self.seed, candidate.number, number])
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

    def _fail(self, places: Iterable[Place], seconds: float = 0.0) -> None:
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


def _run_batch(
    make: Callable[..., _Evaluation],
    size: int,
    places: list[Place],
    threads: int,
    halt: threading.Event,
) -> dict[Place, Record]:
    """On a cluster's worker, some of the fits of a search of `size`."""
    part = make(wanted=frozenset(places))
    families, _ = part._sort_out(sorted({candidate for candidate, _ in places}))
    if (n_jobs := part.options.n_jobs) is not None:
        threads = min(threads, _threads(n_jobs))
    with closing(part.keeper), thread_cap(threads):
        run_together(part._tasks(families, size), threads, halt)
    return part.records
