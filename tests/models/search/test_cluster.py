"""Searches on a real Dask cluster of worker processes, on this machine."""

import gc
import os
import signal
import time
import warnings
from collections import Counter
from functools import partial

import joblib
import numpy as np
import pytest
from sklearn import config_context, model_selection
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, make_scorer, mean_squared_error
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.random_projection import GaussianRandomProjection

import densekit as dk
from densekit._engines import select
from densekit._models.search import cluster, evaluation, worker
from tests.models.search.cases import (
    BITS,
    FINE,
    RATES,
    TARGET,
    WEIGHTS,
    X,
    Y,
    assert_same_results,
    classifier,
    local_cluster,
    quiet,
    rbm,
    regressor,
)

distributed = pytest.importorskip("distributed")
pytestmark = [quiet, pytest.mark.filterwarnings("ignore:One or more of the")]

ALPHAS = {"alpha": np.logspace(-3, 0, 8)}


@pytest.fixture(scope="module")
def _client():
    with local_cluster(2) as client:
        yield client


@pytest.fixture
def client(_client):
    _client.wait_for_workers(2, timeout=120)
    return _client


def on_dask():
    return joblib.parallel_config(backend="dask", wait_for_workers_timeout=120)


def both(run):
    """What `run` gives with the cluster, and without."""
    with on_dask():
        there = run()
    return there, run()


def until(condition):
    for _ in range(2400):
        if condition():
            return True
        time.sleep(0.05)
    return False


def process_id(*_):
    return os.getpid()


def show_gpus(gpus):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update({} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus})


def turn_once_both_have_come(folder, *_):
    (folder / str(os.getpid())).touch()
    assert until(lambda: len(list(folder.iterdir())) == 2)
    return select._turn.get()


def dies_once(marker, model, X, y):
    """A scorer that kills its process, in the first fit of a late candidate to reach it."""
    if model[-1].alpha > 0.3:
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            pass
        else:
            os.kill(os.getpid(), signal.SIGKILL)
    return get_scorer(FINE)(model, X, y)


def test_each_worker_gets_the_data_once_and_fits_in_batches(client, monkeypatch, request):
    gc.disable()  # the workers' memory must be freed without it
    request.addfinalizer(gc.enable)
    sent, batches, scatter, submit = [], [], client.scatter, client.submit

    def scattering(data, workers, **options):
        sent.extend(workers)
        return scatter(data, workers, **options)

    def submitting(call, parcel, *rest, **options):
        assert isinstance(parcel, distributed.Future)
        batches.extend([len(rest[0])] if call is worker.run else [])
        return submit(call, parcel, *rest, **options)

    monkeypatch.setattr(client, "scatter", scattering)
    monkeypatch.setattr(client, "submit", submitting)
    with on_dask():
        search = dk.GridSearchCV(classifier(), ALPHAS, scoring=process_id, cv=3).fit(X, Y)
    used = {pid for fold in range(3) for pid in search.cv_results_[f"split{fold}_test_score"]}
    assert used <= set(client.run(os.getpid).values())
    assert Counter(sent) == Counter(client.nthreads().keys())
    assert (sum(batches), max(batches), len(batches) > len(sent)) == (24, 6, True)
    assert until(lambda: not client.who_has())


@pytest.mark.parametrize(
    ("search", "data"),
    [
        (dk.GridSearchCV(classifier(), RATES, scoring=FINE, return_train_score=True), (X, Y)),
        (dk.RandomizedSearchCV(rbm(), {"k": [1, 2, 3]}, n_iter=2, random_state=0), (BITS,)),
        (dk.GridSearchCV(regressor(n_models=2), RATES, scoring=lambda m, *_: m.loss_), (X, TARGET)),
        (
            dk.GridSearchCV(
                Pipeline([("scale", StandardScaler()), ("net", classifier())]),
                {"scale__with_std": [True, False], "net": [classifier(), LogisticRegression()]},
                scoring=FINE,
            ),
            (X, Y),
        ),
    ],
    ids=["grid", "random", "lambda", "pipeline"],
)
def test_a_search_gives_what_it_gives_here(client, search, data):
    assert_same_results(*both(lambda: search.set_params(cv=2).fit(*data).cv_results_))


def test_cross_validation_returns_the_models_and_routes_metadata(client):
    with config_context(enable_metadata_routing=True):
        model = regressor().set_fit_request(sample_weight=True)
        scorer = make_scorer(mean_squared_error).set_score_request(sample_weight=True)
        options = {"scoring": scorer, "params": {"sample_weight": WEIGHTS}, "n_jobs": 1}
        there, here = both(
            lambda: dk.cross_validate(model, X, TARGET, return_estimator=True, **options)
        )
    assert_same_results(there, here)
    for ours, theirs in zip(there["estimator"], here["estimator"], strict=True):
        np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))


def test_a_search_that_is_itself_a_task_stays_on_its_worker(client):
    search = dk.GridSearchCV(classifier(), RATES, scoring=FINE, cv=2)
    np.testing.assert_array_equal(
        *both(lambda: model_selection.cross_val_score(search, X, Y, cv=2))
    )


@pytest.mark.parametrize("action", ["always", "default", "ignore", "error"])
def test_warnings_and_failed_fits_reach_the_caller_as_they_do_here(client, action):
    grid = [{"learning_rate_init": [-1, 1e30, 0.01]}, {"tol": [1e9], "n_iter_no_change": [1]}]

    def run():
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.simplefilter(action, ConvergenceWarning)
            search = dk.GridSearchCV(regressor(solver="sgd"), grid, cv=2, refit=False)
            search.fit(X, TARGET)
        (failures,) = (str(w.message) for w in caught if w.category is FitFailedWarning)
        assert "Training diverged" in failures
        assert f"{6 if action == 'error' else 4} fits failed" in failures
        found = [(w.filename, w.lineno) for w in caught if w.category is ConvergenceWarning]
        return search.cv_results_, found

    there, here = both(run)
    assert_same_results(there[0], here[0])
    assert set(there[1]) == set(here[1])
    assert action == "default" or len(there[1]) == len(here[1]) == 2 * (action == "always")


def test_an_error_ends_the_search_and_stops_the_other_workers(client):
    endless = regressor(max_iter=10**8, n_iter_no_change=np.inf, solver="sgd")
    grid = [{"alpha": [0.1]}, {"learning_rate_init": [1e30]}]
    search = dk.GridSearchCV(endless, grid, cv=[(np.arange(80), np.arange(80, 90))] * 2)
    search.param_grid[1]["hidden_layer_sizes"] = [(7,)]  # so that it has a batch to itself
    with on_dask(), pytest.raises(ValueError, match="Training diverged"):
        search.set_params(error_score="raise").fit(X, TARGET)

    def running(dask_worker):
        return len(dask_worker.state.executing)

    assert until(lambda: not any(client.run(running).values()))


def test_a_checkpoint_passes_between_the_cluster_and_this_process(client, tmp_path, monkeypatch):
    def scores(resume):
        np.random.seed(int(resume))  # noqa: NPY002
        with dk.Checkpoint(tmp_path / name, resume=resume):
            search = dk.GridSearchCV(classifier(random_state=None), ALPHAS, scoring=FINE, cv=2)
            return search.fit(X, Y).cv_results_

    def keeping(self, *record):
        kept.append(keep(self, *record))
        if len(kept) == 5:
            raise KeyboardInterrupt

    name, kept, keep = "whole", [], evaluation._Evaluation._keep
    want, name = scores(resume=False), "broken"
    monkeypatch.setattr(evaluation._Evaluation, "_keep", keeping)
    with on_dask():
        with pytest.raises(KeyboardInterrupt):
            scores(resume=False)
        assert_same_results(scores(resume=True), want)
    assert_same_results(scores(resume=True), want)
    assert len(kept) == 16


def test_workers_that_see_the_same_gpus_take_one_each(client, tmp_path):
    def turns(folder):
        folder.mkdir()
        with on_dask():
            work = partial(turn_once_both_have_come, folder)
            farm = cluster.Farm(cluster.dask_backend(), work, range(4), wants_gpu=False)
            return sorted(farm.results())

    assert turns(tmp_path / "shared") == [0, 1]
    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        for address, gpus in zip(client.nthreads(), ["0,1", "1,0"], strict=True):
            client.run(show_gpus, gpus, workers=[address])
        assert turns(tmp_path / "own") == [0, 0]
    finally:
        client.run(show_gpus, before)


@pytest.mark.gpu
def test_workers_train_on_a_gpu(client):
    def run():
        return dk.cross_validate(
            classifier(device="cuda"), X, Y, scoring=FINE, return_estimator=True
        )

    there, here = both(run)
    assert_same_results(there, here)
    assert all(model.engine_.startswith("cuda") for model in there["estimator"])


def test_a_worker_killed_in_mid_search_changes_no_result(client, tmp_path):
    """Nothing has a seed, and the one worker that has the data is the one to die."""

    def scores(marker):
        np.random.seed(0)  # noqa: NPY002
        pipeline = make_pipeline(GaussianRandomProjection(4), classifier(random_state=None))
        grid = {"mlpclassifier__alpha": ALPHAS["alpha"]}
        with on_dask():
            search = dk.GridSearchCV(pipeline, grid, scoring=partial(dies_once, marker), cv=3)
            return search.fit(X, Y).cv_results_

    want = scores(tmp_path)
    client.cluster.scale(1)
    try:
        assert until(lambda: len(client.nthreads()) == 1)
        (before,) = client.run(os.getpid).values()
        assert_same_results(scores(tmp_path / "killed"), want)
        assert before not in client.run(os.getpid).values()
    finally:
        client.cluster.scale(2)


def test_work_that_kills_its_workers_ends_the_search(client, monkeypatch):
    def deadly(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(cluster, "_MOST_LOSSES", 2)
    with on_dask(), pytest.raises(dk.DeviceError, match="2 Dask workers were lost on the same"):
        dk.cross_val_score(classifier(), X, Y, scoring=deadly, cv=2)
