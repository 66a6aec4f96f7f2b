"""What only the native CPU engine has: vector formulas, threads, and the process's own state."""

import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import threadpool_limits

import densekit as dk
from densekit._engines import select
from densekit._engines.cpu import builds, engine, threads
from densekit._engines.cpu.engine import NativeEngine
from densekit._math.activations import ACTIVATIONS
from densekit._plan.inputs import Settings
from densekit._training.loop import Observer
from tests.engines.problems import Problem

native = pytest.mark.skipif(builds.why_missing() is not None, reason="no C++ engine")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.skipif(not shutil.which("c++"), reason="no compiler")
def test_where_there_is_a_compiler_the_engine_was_built():
    assert builds.why_missing() is None
    assert dk.MLPRegressor(max_iter=1).fit([[1.0]], [1.0]).engine_ == "cpu"


def test_without_the_engine_numpy_runs_and_says_so(monkeypatch):
    from densekit._cli.describing import machine

    monkeypatch.setattr(builds, "why_missing", lambda: "no compiler")
    monkeypatch.setattr(select, "why_no_gpu", lambda: "no driver")
    assert dk.MLPRegressor(max_iter=1, device="cpu").fit([[1.0]], [1.0]).engine_ == "reference"
    assert "cpu: missing, so NumPy takes its place: no compiler" in machine()


@native
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-7), ("float64", 1e-15)])
def test_vector_activations_are_accurate_everywhere(activation, precision, tolerance):
    sizes = np.concatenate([[0, 1e30], np.geomspace(1e-20, 900, 500), np.linspace(0, 20, 500)])
    z = np.concatenate([sizes, -sizes]).astype(np.float32)[:, None]
    problem = Problem((1, 1, 1), 64, len(z), activation)
    problem.parameters[:] = 1, 0, 1, 0
    problem.data = replace(problem.data, X=z)
    want = problem.predict(problem.reference(), layer=0)
    for build in builds.load("portable").supported_builds():
        got = problem.predict(NativeEngine(problem.network, precision, build), layer=0)
        floor = 2 * tolerance if activation == "gelu" else 1e-36
        np.testing.assert_allclose(got, want, rtol=2 * tolerance, atol=floor)


@native
@pytest.mark.parametrize("width", [16, 17, 20, 21, 45, 100, 109, 135])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_long_thin_weights_that_are_read_in_place(width, precision, tolerance):
    problem = Problem((541 if width < 40 else 261, width, 3), 19, 21, "tanh")
    want = problem.predict(problem.reference(), layer=0)
    for build in builds.load("portable").supported_builds():
        got = problem.predict(NativeEngine(problem.network, precision, build), layer=0)
        np.testing.assert_allclose(got, want, atol=tolerance)


@native
def test_the_number_of_threads_changes_no_bit(monkeypatch):
    settings = Settings(alpha=0.1, max_norm=1, dropout=(0, 0, 0.3, 0))
    problem = Problem(
        (300, 100, 404, 260, 9), 150, 500, "relu", optimizer="adam", settings=settings
    )
    results = set()
    for count in (1, 2, 3, 16):
        monkeypatch.setattr(engine, "threads_for", lambda *_, count=count: count)
        state, _ = problem.train(NativeEngine(problem.network, "float32"), 1e-3)
        results.add(state.parameters.tobytes())
    assert len(results) == 1


def test_threads_obey_threadpoolctl_and_only_large_steps_get_them(monkeypatch):
    monkeypatch.setattr(threads, "_cores", lambda: 64)
    for limit in (1, 2):
        with threadpool_limits(limit):
            assert threads.threads_for(1e9, 1000) == limit
            assert threads.threads_for(1e6, 1000) == 1


@native
def test_denormals_are_flushed_inside_and_not_after():
    problem = Problem((1, 1), 1, 1, loss="squared")
    problem.parameters[:] = 1e-20, 0
    problem.data = replace(problem.data, X=np.full((1, 1), 1e-20, np.float32))
    assert problem.predict(NativeEngine(problem.network, "float32")) == 0
    assert np.float32(1e-20) * np.float32(1e-20) > 0


def test_python_can_exit_while_a_daemon_thread_trains():
    script = """
import threading, time, numpy as np, densekit as dk
model = dk.MLPRegressor(max_iter=10**6, n_iter_no_change=np.inf, device="cpu")
threading.Thread(target=model.fit, args=(np.ones((900, 50)), np.ones(900)), daemon=True).start()
time.sleep(0.3)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@native
def test_wide_sparse_rows_are_predicted_in_few_calls(monkeypatch):
    X = sparse.random_array((3000, 2**20), density=1e-5, format="csr", rng=0)
    model = dk.MLPRegressor(hidden_layer_sizes=8, max_iter=1, device="cpu").fit(X[:5], np.ones(5))
    calls, run = [], NativeEngine._run
    monkeypatch.setattr(NativeEngine, "_run", lambda *a, **k: calls.append(run(*a, **k)))
    hidden = np.maximum(X @ model.coefs_[0] + model.intercepts_[0], 0)
    np.testing.assert_allclose(model.hidden_outputs(X), hidden, atol=1e-12)
    assert len(calls) == 1


def test_ctrl_c_ends_a_long_epoch_and_keeps_the_model(device):
    # One epoch would take hours. The timer's thread can only run if the engine releases the GIL.
    X = np.broadcast_to(np.float32(0.5), (3_000_000, 20))
    model = dk.MLPRegressor(
        hidden_layer_sizes=(2000, 2000), batch_size=2, shuffle=False, device=device
    )
    timer = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])

    class Starter(Observer):
        def started(self, *_):
            timer.start()

    with pytest.warns(UserWarning, match="Training interrupted by user"):
        model._train((X, X[:, 0], None), observer=Starter())
    assert model.n_iter_ == 0
    kept = model._optimizer_state
    assert kept["steps"] > 0 or not kept["slots"].any()
    assert np.isfinite(model.predict(X[:3])).all()
