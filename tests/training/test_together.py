import threading

import numpy as np
import pytest
from sklearn.datasets import load_iris

import densekit as dk
from densekit._engines import select
from densekit._plan.network import Network
from densekit._training import together
from densekit._training.together import Job, run_together

NETWORK = Network((2, 2), (), "squared")


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(together, "usable_threads", lambda: 3)


def test_jobs_run_side_by_side_and_tasks_are_taken_only_as_there_is_room(three_threads):
    barrier, alive, most = threading.Barrier(3, timeout=60), set(), []

    def task(number):
        alive.add(number)
        most.append(len(alive))
        yield [Job(NETWORK, "cpu", "float64", lambda _: barrier.wait())]
        alive.remove(number)

    run_together(map(task, range(30)))
    assert (len(most), alive) == (30, set())
    assert max(most) <= 9


def test_a_job_s_error_reaches_its_own_task_alone(three_threads):
    outcomes = {}

    def task(number):
        try:
            yield [Job(NETWORK, "cpu", "float64", lambda _: 1 / number) for _ in range(2)]
            outcomes[number] = "fine"
        except ZeroDivisionError:
            outcomes[number] = "failed"

    run_together(map(task, range(3)))
    assert outcomes == {0: "failed", 1: "fine", 2: "fine"}


@pytest.mark.emulated
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_search_runs_in_waves_on_a_gpu_and_scores_as_on_the_cpu(emulated_device, monkeypatch):
    monkeypatch.setattr(select, "why_no_gpu", lambda *_: None)
    monkeypatch.setattr(select, "_gpu", lambda *_: emulated_device)
    monkeypatch.setattr(together, "_WAVE_BYTES", 6000)
    batches, run_loops = [], together.run_loops
    monkeypatch.setattr(
        together, "run_loops", lambda e, x, h: batches.append(len(x)) or run_loops(e, x, h)
    )
    X, y = (part[::5] for part in load_iris(return_X_y=True))
    scores = []
    for device in ("cuda", "cpu"):
        model = dk.MLPRegressor(hidden_layer_sizes=(5,), max_iter=2, shuffle=False, random_state=0)
        model.set_params(device=device, precision="float32", scaling="standard")
        grid = {"learning_rate_init": [0.01, 0.03, 0.1]}
        search = dk.GridSearchCV(model, grid, cv=3, refit=False, scoring="neg_mean_squared_error")
        scores.append(search.fit(X, y).cv_results_["mean_test_score"])
    np.testing.assert_allclose(*scores, rtol=1e-4)
    on_gpu = batches[:-9]
    assert (sum(on_gpu), len(on_gpu) > 1, max(on_gpu) > 1) == (9, True, True)
