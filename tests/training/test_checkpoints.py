import itertools
import multiprocessing
import os
import resource
import runpy
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import densekit as dk
from densekit import nn
from densekit._engines import streaming
from densekit._engines.base import Engine
from densekit._engines.cuda.lanes import Lanes
from densekit._io import model_file
from tests.training import programs
from tests.training.programs import PROGRAMS, X, Y, flattened

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


@pytest.fixture
def short_stretches(monkeypatch):
    """So that saves fall inside epochs."""
    monkeypatch.setattr(Engine, "steps_per_call", lambda *_: 4)
    monkeypatch.setattr(Lanes, "most_steps", 4)


@pytest.fixture
def writes(monkeypatch):
    """A copy of each checkpoint that is written."""
    copies, write = [], model_file.write

    def copying(path, document):
        write(path, document)
        copies.append(path.read_bytes())

    monkeypatch.setattr(model_file, "write", copying)
    return copies


@pytest.fixture
def steps(monkeypatch):
    """A count of the stretches that the CPU has trained."""
    from densekit._engines.cpu.engine import NativeEngine

    counter, train = itertools.count(), NativeEngine.train
    monkeypatch.setattr(NativeEngine, "train", lambda *a: (next(counter), train(*a))[1])
    return counter


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_run_resumed_from_any_save_ends_with_the_same_bits(program, on, path, writes):
    # A search's batch is smaller after some fits have ended, and TF32's sums depend on that.
    exact = {"precision": "float64"} if (program, on) == (programs.search, "cuda") else {}
    want = flattened(program(device=on, **exact))
    with dk.Checkpoint(path, seconds=0):
        np.testing.assert_array_equal(flattened(program(device=on, **exact)), want)
    assert len(writes) > 5
    for content in [*writes[:: len(writes) // 7 + 1], *writes[-2:]]:
        path.write_bytes(content)
        with dk.Checkpoint(path, resume=True):
            np.testing.assert_array_equal(flattened(program(device=on, **exact)), want)


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("program", PROGRAMS)
def test_with_no_seed_it_goes_on_as_it_began_and_repeats_no_work(program, path, writes, steps):
    with dk.Checkpoint(path, seconds=0):
        want = flattened(program(None, device="cpu"))
    whole = next(steps)
    path.write_bytes(writes[len(writes) * 2 // 3])
    with dk.Checkpoint(path, resume=True):
        np.testing.assert_array_equal(flattened(program(None, device="cpu")), want)
    assert next(steps) - whole < 0.55 * whole


def test_saves_by_epoch(path, writes):
    with dk.Checkpoint(path, seconds=None, epochs=2):
        programs.mlp(max_iter=7)
    epochs = []
    for content in writes:
        path.write_bytes(content)
        epochs.append(model_file.read(path)["pages"]["/1/1"]["progress"]["epochs"])
    assert epochs == [2, 4, 6, 7]


def test_a_search_keeps_only_the_scores_of_fits_that_have_ended(path):
    with dk.Checkpoint(path):
        dk.cross_val_score(dk.MLPClassifier((2000,), max_iter=1), X, Y)
    assert path.stat().st_size < 10_000


def _start_long_run(*arguments):
    sys.argv[1:] = map(str, arguments)
    runpy.run_module(programs.__name__, run_name="__main__")


@pytest.mark.filterwarnings("ignore")
def test_a_run_killed_at_twenty_random_moments_ends_with_the_same_bits(path, tmp_path):
    context, result = multiprocessing.get_context("forkserver"), tmp_path / "result.npy"
    context.set_forkserver_preload([programs.__name__, "densekit._models.persistence", __name__])
    random, kills = np.random.default_rng(0), 0
    while not result.exists():
        process = context.Process(target=_start_long_run, args=(path, result))
        process.start()
        # Each life lasts for a random number of saves, and then a random time.
        for _ in range(random.integers(1, 20) if kills < 20 else 0):
            seen = path.exists() and path.stat().st_mtime_ns
            while process.is_alive() and seen == (path.exists() and path.stat().st_mtime_ns):
                time.sleep(0.001)
        if kills < 20:
            time.sleep(random.random() / 200)
            process.kill()
            kills += 1
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
    assert (kills, process.exitcode) == (20, 0)
    np.testing.assert_array_equal(np.load(result), flattened(programs.long_run()))
    assert {file.name for file in tmp_path.iterdir()} == {path.name, result.name}


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.parametrize("name", ["mlp", "ensemble", "dbn", "sequential", "search"])
def test_a_signal_inside_an_epoch_keeps_the_work(name, number, stop, path, monkeypatch):
    from densekit._engines.cpu.engine import NativeEngine

    program, calls, train = getattr(programs, name), [], NativeEngine.train

    def signalling(*arguments):
        calls.append(None)
        if len(calls) == whole + 4:
            os.kill(os.getpid(), number)
            while not checkpoint._signals.received:  # by the main thread, if this is another
                time.sleep(0.001)
        return train(*arguments)

    whole = 10**6
    monkeypatch.setattr(NativeEngine, "train", signalling)
    want, whole = flattened(program(device="cpu")), len(calls)
    with pytest.raises(stop), dk.Checkpoint(path) as checkpoint:
        program(device="cpu")
    assert len(calls) < 2 * whole
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with dk.Checkpoint(path, resume=True):
        np.testing.assert_array_equal(flattened(program(device="cpu")), want)
    assert len(calls) == 2 * whole


def test_a_signal_as_a_thread_starts_still_waits_for_that_thread(path, monkeypatch):
    from densekit._engines.cpu.engine import NativeEngine

    started, start, train = [], threading.Thread.start, NativeEngine.train
    training = threading.Event()

    def slowly(*arguments):
        training.set()
        time.sleep(0.2)
        return train(*arguments)

    def signalling(thread):
        start(thread)
        started.append(thread)
        training.wait()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(NativeEngine, "train", slowly)
    monkeypatch.setattr(threading.Thread, "start", signalling)
    with pytest.raises(KeyboardInterrupt), dk.Checkpoint(path):
        programs.ensemble(device="cpu")
    assert [thread.is_alive() for thread in started] == [False]


@pytest.mark.parametrize("name", ["mlp", "sequential"])
def test_a_signal_cuts_a_validation_short_and_the_resumed_run_repeats_it(name, path, monkeypatch):
    from densekit._engines.cpu import engine

    program, begun, ended, stretches = getattr(programs, name), [], [], engine._stretches

    def signalling(plan, order, settings, most):
        """As if every pass had two pieces."""
        begun.append(None)
        if len(begun) == last:
            os.kill(os.getpid(), signal.SIGINT)
        list(stretches(plan, replace(order, count=2 * plan.batch), settings, 1))
        ended.append(None)
        return stretches(plan, order, settings, most)

    last = None
    monkeypatch.setattr(engine, "_stretches", signalling)
    want = flattened(program(device="cpu"))
    last = len(begun) + {"mlp": 3, "sequential": 4}[name]
    with pytest.raises(KeyboardInterrupt), dk.Checkpoint(path):
        program(device="cpu")
    assert len(ended) == last - 1
    with dk.Checkpoint(path, resume=True):
        np.testing.assert_array_equal(flattened(program(device="cpu")), want)


def test_an_interrupted_sequential_is_as_it_was_and_can_itself_resume(path):
    class Interrupting(nn.Callback):
        at = None

        def on_epoch_end(self, epoch, logs=None):
            if epoch == Interrupting.at:
                os.kill(os.getpid(), signal.SIGINT)

    def fitted(model):
        model.fit(X, Y, epochs=4, verbose=0, callbacks=[Interrupting(), _halving()])
        return model.weights

    want, model = fitted(_sequential()), _sequential()
    before, Interrupting.at = model.get_weights(), 1
    with pytest.raises(KeyboardInterrupt), dk.Checkpoint(path):
        fitted(model)
    np.testing.assert_equal(model.get_weights(), before)
    Interrupting.at = None
    with dk.Checkpoint(path, resume=True):
        np.testing.assert_equal(fitted(model), want)


def test_sigterm_ends_the_block_even_if_other_code_answers_it(path):
    with pytest.raises(SystemExit, match="143"), dk.Checkpoint(path), suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGTERM)


def test_a_resumed_run_streams_as_the_first_did(path, tmp_path, monkeypatch, writes):
    np.save(tmp_path / "X.npy", X)

    def fitted(memory):
        monkeypatch.setattr(streaming, "host_bytes", lambda: memory)
        model = dk.MLPClassifier(**programs.SMALL, random_state=0, device="cpu")
        return model.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), Y).coefs_[0]

    with dk.Checkpoint(path, seconds=0):
        want = fitted(10_000)
    assert not np.array_equal(fitted(1 << 40), want)
    path.write_bytes(writes[1])
    with dk.Checkpoint(path, resume=True):
        np.testing.assert_array_equal(fitted(1 << 40), want)


def test_a_full_disk_leaves_the_last_checkpoint_whole_and_says_so(path):
    with dk.Checkpoint(path):
        want = flattened(programs.mlp())
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)

    def both():
        with dk.Checkpoint(path, resume=True, seconds=0):
            return flattened(programs.mlp()), flattened(programs.rbm())

    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.warns(UserWarning, match="could not be written: .*The last one is whole"):
            results = both()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    np.testing.assert_equal(results, (want, both()[1]))


def _mlp(X=X, y=Y, **changes):
    return lambda: dk.MLPClassifier(**programs.SMALL | changes).fit(X, y)


def _sequential():
    model = nn.Sequential([nn.Input((12,)), nn.Dense(1)], random_state=0, device="cpu")
    model.compile("adam", "mse")
    return model


def _halving(factor=0.5):
    return nn.LearningRateScheduler(lambda _, rate: rate * factor)


def _scheduled(factor):
    return lambda: _sequential().fit(X, Y, verbose=0, callbacks=[_halving(factor)])


def _split_at(row):
    folds = [(np.arange(row), np.arange(row, 300))]
    return lambda: dk.cross_val_score(dk.MLPRegressor(max_iter=1), X, Y, cv=folds)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (_mlp(), _mlp(dropout=0.3), "dropout was 0.2, and is now 0.3"),
        (_mlp(), _mlp(X[:200], Y[:200]), r"X was shape \(300, 12\).*now shape \(200, 12\)"),
        (_mlp(), _mlp(y=np.append(Y[:-1], 2 - Y[-1] // 2)), "settings: the data y was"),
        (_mlp(), programs.rbm, "class was MLPClassifier, and is now RBM. Restore"),
        (programs.search, lambda: programs.search(tol=1), "steps__mlpclassifier__tol was 0.0001"),
        (programs.sequential, lambda: programs.sequential(epochs=9), "epochs was 4, and is now 9"),
        (
            lambda: dk.cross_val_score(dk.MLPRegressor(max_iter=1), X, Y, cv=2),
            lambda: dk.cross_val_score(dk.MLPRegressor(max_iter=1), X, Y, cv=3),
            "the folds was",
        ),
        (_split_at(200), _split_at(250), "the folds was"),
        (_scheduled(0.5), _scheduled(0.9), "0.5.*now.*0.9"),
    ],
)
def test_other_data_or_settings_are_refused_by_name(first, second, message, path):
    with dk.Checkpoint(path):
        first()
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message), dk.Checkpoint(path, resume=True):
        second()
    assert path.read_bytes() == before


def test_a_file_is_never_overwritten_or_mistaken(path, tmp_path):
    with dk.Checkpoint(path):
        dk.save(_mlp()(), model := tmp_path / "model")
    with pytest.raises(ValueError, match="exists. Go on from it with --resume"):
        dk.Checkpoint(path).__enter__()
    with pytest.raises(ValueError, match="holds a MLPClassifier, not a checkpoint"):
        dk.Checkpoint(model, resume=True).__enter__()
    with pytest.raises(ValueError, match="is a checkpoint, not a model"):
        dk.load(path)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        dk.Checkpoint(tmp_path / "absent" / "file").__enter__()


def test_a_forked_child_leaves_the_file_alone(path):
    with dk.Checkpoint(path, seconds=0):
        child = multiprocessing.get_context("fork").Process(target=_mlp(device="cpu"))
        child.start()
        child.join()
    assert (child.exitcode, path.exists()) == (0, False)


def test_a_forked_child_can_be_terminated(path):
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    with dk.Checkpoint(path):
        child = context.Process(target=lambda: (ready.set(), time.sleep(60)))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_lbfgs_says_that_it_would_start_again(path):
    with dk.Checkpoint(path), pytest.warns(UserWarning, match="cannot be saved in mid-fit"):
        dk.MLPClassifier((3,), solver="lbfgs", tol=1).fit(X, Y)


def test_a_released_checkpoint_resumes(path):
    from tests.models.test_persistence import RELEASED

    shutil.copy(RELEASED / "checkpoint-1.safetensors", path)
    np.random.seed(1)  # noqa: NPY002
    with dk.Checkpoint(path, resume=True):
        got = [flattened(p(None, precision="float64")) for p in (programs.mlp, programs.sequential)]
    np.testing.assert_allclose(np.concatenate(got), np.load(RELEASED / "checkpoint-1.npy"), 1e-9)
