"""A search on a machine with several GPUs. CPU engines, or the emulator, stand in for them."""

import threading
from collections import Counter
from copy import copy
from types import SimpleNamespace

import numpy as np
import pytest

import densekit as dk
from densekit._engines import select
from densekit._training import spreading, together
from tests.models.search.cases import (
    FINE,
    RATES,
    TARGET,
    X,
    Y,
    assert_same_results,
    classifier,
    quiet,
    regressor,
)

pytestmark = quiet

GRID = {"alpha": [0.01, 0.1, 1]}


@pytest.fixture
def plenty_of_work(monkeypatch):
    monkeypatch.setattr(select, "_WORTH_STARTING", 0)
    monkeypatch.setattr(spreading, "_FLOPS_PER_SECOND", 1.0)


@pytest.fixture
def machine(monkeypatch):
    """Three GPUs. It lists their batches, calls `on_batch` before each, and lacks the `full`."""
    machine = SimpleNamespace(batches=[], full=set(), on_batch=lambda *_: None)
    open_engine, run_loops = select.open_engine, together.run_loops

    def opening(network, device, precision):
        if device in machine.full:
            raise MemoryError
        engine = open_engine(network, "cpu", precision)
        engine.stands_for = device
        return engine

    def running(engine, loops, halt):
        machine.batches.append((engine.stands_for, len(loops), threading.get_ident()))
        machine.on_batch(engine.stands_for, halt)
        return run_loops(engine, loops, halt)

    monkeypatch.setattr(select, "why_no_gpu", lambda *_: None)
    monkeypatch.setattr(select, "gpu_count", lambda: 3)
    monkeypatch.setattr(select, "open_engine", opening)
    monkeypatch.setattr(together, "run_loops", running)
    return machine


def results(device, grid=GRID, **options):
    model = classifier(device=device, **options)
    return dk.GridSearchCV(model, grid, scoring=FINE, cv=2, refit=False).fit(X, Y).cv_results_


def fits(machine):
    return Counter(device for device, count, _ in machine.batches for _ in range(count))


@pytest.mark.usefixtures("plenty_of_work")
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_every_gpu_trains_a_batch_at_once(machine, device):
    want = results("cpu")
    machine.batches.clear()
    barrier = threading.Barrier(3, timeout=60)
    machine.on_batch = lambda *_: barrier.wait()
    assert_same_results(results(device), want)
    assert sorted(b[:2] for b in machine.batches) == [("cuda:0", 2), ("cuda:1", 2), ("cuda:2", 2)]


@pytest.mark.usefixtures("plenty_of_work")
@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
def test_a_gpu_that_is_named_gets_everything(machine, device):
    results(device)
    assert machine.batches == [(device, 6, threading.get_ident())]


def test_little_work_starts_no_other_gpu(machine):
    results("cuda")
    assert machine.batches == [("cuda:0", 6, threading.get_ident())]


def test_small_models_are_divided_by_shape_as_half_a_batch_takes_as_long(machine, monkeypatch):
    monkeypatch.setattr(spreading, "_STEP_SECONDS", 0.1)
    results("cuda", GRID | {"hidden_layer_sizes": [(4,), (5,)]})
    assert sorted(b[:2] for b in machine.batches) == [("cuda:0", 6), ("cuda:1", 6)]


@pytest.mark.usefixtures("plenty_of_work")
def test_a_full_gpu_is_passed_over(machine):
    machine.full.add("cuda:1")
    assert np.isfinite(results("cuda")["mean_test_score"]).all()
    assert fits(machine) == {"cuda:0": 3, "cuda:2": 3}


@pytest.mark.usefixtures("plenty_of_work")
def test_an_error_on_one_gpu_stops_the_others(machine):
    barrier, halted = threading.Barrier(3, timeout=60), []

    def on_batch(device, halt):
        barrier.wait()
        if device == "cuda:2":
            raise dk.DeviceError("It has fallen off the bus.")
        halted.append(halt.wait(60))

    machine.on_batch = on_batch
    with pytest.raises(dk.DeviceError, match="fallen off"):
        dk.GridSearchCV(classifier(device="cuda"), GRID, error_score="raise").fit(X, Y)
    assert halted == [True, True]


@pytest.mark.usefixtures("plenty_of_work")
def test_a_checkpoint_keeps_the_work_of_every_gpu(machine, tmp_path):
    with dk.Checkpoint(tmp_path / "run", seconds=0):
        want = results("cuda", random_state=None)
    assert len(fits(machine)) == 3
    machine.batches.clear()
    with dk.Checkpoint(tmp_path / "run", resume=True):
        assert_same_results(results("cuda", random_state=None), want)
    assert not machine.batches


@pytest.mark.usefixtures("machine", "plenty_of_work")
def test_a_worker_s_turn_settles_its_gpu_unless_one_is_named():
    def chosen(turn, device):
        with select.taking_gpu(turn):
            return select.resolve(device, "float32", X.dtype, 1)[0]

    assert [chosen(turn, "cuda") for turn in range(4)] == ["cuda:0", "cuda:1", "cuda:2", "cuda:0"]
    assert [chosen(2, device) for device in ("auto", "cuda:0", "cpu")] == [
        "cuda:2",
        "cuda:0",
        "cpu",
    ]


@pytest.mark.emulated
@pytest.mark.usefixtures("plenty_of_work")
def test_the_cuda_engine_runs_on_two_devices_side_by_side(emulated_device, monkeypatch):
    gpus, compiling = [copy(emulated_device), copy(emulated_device)], threading.Lock()

    def kernels(wanted):
        with compiling:
            return emulated_device.kernels(wanted)

    for gpu in gpus:
        gpu.kernels, gpu.allocated_bytes, gpu.peak_bytes = kernels, 0, 0
    monkeypatch.setattr(select, "why_no_gpu", lambda *_: None)
    monkeypatch.setattr(select, "gpu_count", lambda: 2)
    monkeypatch.setattr(select, "_gpu", lambda ordinal, _: gpus[ordinal])
    scores = []
    for device in ("cuda", "cpu"):
        model = regressor(max_iter=1, shuffle=False, device=device, precision="float32")
        search = dk.GridSearchCV(model, RATES, cv=2, refit=False).fit(X[:32], TARGET[:32])
        scores.append(search.cv_results_["mean_test_score"])
    np.testing.assert_allclose(*scores, rtol=1e-4)
    assert [(gpu.peak_bytes > 0, gpu.allocated_bytes) for gpu in gpus] == [(True, 0)] * 2


@pytest.mark.gpu
@pytest.mark.usefixtures("plenty_of_work")
def test_real_gpus_score_as_the_cpu_does(monkeypatch):
    """A lone GPU stands in for two, so that two threads still drive the real driver."""
    count, gpu, used = select.gpu_count(), select._gpu, set()
    monkeypatch.setattr(select, "gpu_count", lambda: max(2, count))
    monkeypatch.setattr(select, "_gpu", lambda n, asked: used.add(n) or gpu(n % count, asked))
    assert_same_results(results("cuda"), results("cpu"))
    assert len(used) == min(6, max(2, count))
