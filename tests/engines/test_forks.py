"""A forked child works on the CPU, says why it cannot use CUDA, and never hangs."""

import multiprocessing
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import densekit as dk
from densekit._engines import select
from densekit._engines.cpu import engine as cpu_engine
from densekit._models import inputs
from densekit._models.company import Whole
from densekit._training.loop import Observer
from tests.models.search.cases import FINE, X, Y, classifier, quiet

pytestmark = [quiet, pytest.mark.filterwarnings("ignore:.*fork.*")]

FORKED = "CUDA was started before this process was forked"


def in_child(work):
    """What `work` returns or raises in a fork of this process."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run():
        try:
            writer.send(work())
        except Exception as error:
            writer.send(error)

    child = context.Process(target=run)
    child.start()
    writer.close()
    try:
        assert reader.poll(60), "The child hangs."
        return reader.recv()
    finally:
        child.kill()
        child.join()


@contextmanager
def another_thread_inside(work):
    """Runs `work(pause)` on another thread, and holds it in `pause`."""
    inside, leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=[lambda *_: (inside.set(), leave.wait())])
    thread.start()
    try:
        assert inside.wait(60)
        yield
    finally:
        leave.set()
        thread.join()


def holding(*locks):
    def work(pause):
        for lock in locks:
            lock.acquire()
        pause()
        for lock in locks:
            lock.release()

    return another_thread_inside(work)


def scores():
    return dk.cross_val_score(classifier(), X, Y, scoring=FINE, n_jobs=1).tolist()


@pytest.fixture
def driver(monkeypatch):
    """densekit's driver module, not yet started, over a CUDA that starts and finds no GPU."""
    driver = pytest.importorskip("densekit._engines.cuda.driver")
    fine = driver.cu.CUresult.CUDA_SUCCESS
    stand_in = SimpleNamespace(
        CUresult=driver.cu.CUresult,
        cuInit=lambda _: (fine,),
        cuDriverGetVersion=lambda: (fine, 13000),
        cuDeviceGetCount=lambda: (fine, 0),
    )
    for name, value in {"cu": stand_in, "_starter": None, "_devices": {}}.items():
        monkeypatch.setattr(driver, name, value)
    return driver


def test_a_fork_while_another_thread_starts_cuda(driver):
    def start(pause):
        driver.cu.cuInit = lambda _: pause() and (driver.cu.CUresult.CUDA_SUCCESS,)
        select.why_no_gpu()

    with another_thread_inside(start):
        error = in_child(lambda: classifier(device="cuda").fit(X, Y))
        choice = in_child(lambda: select.resolve("auto", "auto", X.dtype, 1e15))
    assert (type(error), FORKED in str(error)) == (dk.DeviceError, True)
    assert choice == ("cpu", "float64")


def test_a_fork_before_cuda_starts_leaves_it_to_the_child(driver):
    with holding(driver._opening):
        assert in_child(select.why_no_gpu) == "there is no GPU 0: this machine has 0."


def test_a_fork_after_another_library_started_cuda(driver):
    driver.cu.cuInit = lambda _: (driver.cu.CUresult.CUDA_ERROR_NOT_INITIALIZED,)
    assert FORKED in select.why_no_gpu()


def test_a_child_leaves_its_parent_s_engine_alone(monkeypatch):
    closed, model = [], classifier().fit(X, Y)
    engine = SimpleNamespace(name="cuda-graph", close=lambda: closed.append(True))
    with monkeypatch.context() as patch:
        patch.setattr(select, "open_engine", lambda *_: engine)

        def predict(pause):
            with model._keeper.using(None, "cuda:0", "tf32"):
                patch.undo()
                pause()

        with another_thread_inside(predict):
            assert in_child(lambda: (model.fit(X, Y).engine_, closed)) == (model.engine_, [])
    model.close()
    assert closed == [True]


def test_a_fork_while_another_thread_works_out_a_cached_property(monkeypatch):
    want = scores()

    def read(pause):
        monkeypatch.setattr(inputs, "to_host", lambda X, _: (monkeypatch.undo(), pause(), X)[2])
        return Whole(X).X

    with another_thread_inside(read):
        assert in_child(scores) == want


def test_a_fork_during_and_after_a_fit_on_several_threads(monkeypatch):
    monkeypatch.setattr(cpu_engine, "threads_for", lambda *_: 3)

    def fit(pause=lambda *_: None):
        observer = Observer()
        observer.epoch_ended = pause
        model = classifier(hidden_layer_sizes=(64, 64))._train((X, Y, None), observer=observer)
        return model.predict_proba(X)

    want, found = fit(), [in_child(fit)]
    with another_thread_inside(fit):
        found.append(in_child(fit))
    fit(lambda *_: found.append(in_child(fit)))
    np.testing.assert_array_equal(found, [want] * 6)


@pytest.mark.gpu
def test_a_fork_with_a_model_at_work_on_a_gpu():
    model = classifier(device="cuda").fit(X, Y)
    want = model.predict_proba(X)
    with holding(model._keeper._lock):
        assert FORKED in str(in_child(lambda: model.predict(X)))
        moved = in_child(lambda: model.close() or model.set_params(device="auto").predict_proba(X))
    np.testing.assert_allclose(moved, want, rtol=1e-9)
    np.testing.assert_array_equal(model.predict_proba(X), want)
