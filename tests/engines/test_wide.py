"""Predictions of many rows by warp groups, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest

from densekit._engines.cuda import engine as cuda_engine
from densekit._engines.cuda import tuning, wide
from densekit._engines.cuda.engine import CudaEngine
from densekit._engines.cuda.layout import Arena
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import Order, State
from tests.engines.problems import TOLERANCE, Problem, error
from tests.engines.test_cuda import BAND, Guarded, assert_bands_are_poisoned
from tests.engines.test_resident import H100


@pytest.fixture(autouse=True)
def _no_chain_and_programs_kept(monkeypatch, reschedule):
    monkeypatch.setattr(cuda_engine, "_KEPT_BYTES", 1 << 40)
    monkeypatch.setattr(tuning, "chain_pays", lambda *_: False)


def check(problem, device, layer=None, order=None):
    """Returns the engine, and for each wide job whether it reads the data and whether it folds."""
    with CudaEngine(problem.network, "tf32", device) as engine:
        got = problem.predict(engine, layer, order)
        (program,) = engine._programs.values()
    want = problem.predict(problem.reference(), layer, order)
    assert error(got, want) < TOLERANCE["tf32"]
    assert np.abs(got - want).max() < 5 * TOLERANCE["tf32"] * np.abs(want).max()
    found = (job for phase in program.schedule.phases for job in phase.jobs)
    return engine, [(not j.input, j.packing.folds) for j in found if isinstance(j, wide.Wide)]


@pytest.mark.parametrize(
    ("widths", "layer", "kinds"),
    [
        ((20, 37, 3), None, [(True, True)]),
        ((9, 70, 20, 11), None, [(False, False), (False, True)]),
        ((4, 20, 17), None, [(True, False), (False, False)]),
        ((16, 41, 3), 0, [(True, False)]),
    ],
)
def test_ragged_shapes_keep_within_guard_bands(any_gpu, monkeypatch, widths, layer, kinds):
    monkeypatch.setattr(Arena, "gap", BAND)
    monkeypatch.setattr(CudaEngine, "close", lambda _: None)
    monkeypatch.setattr(wide, "_WIDEST_TILE", 32)
    monkeypatch.setattr(wide, "_MOST_STAGES", 3)
    device = Guarded(any_gpu)
    device.sms = 2
    order = Order(530, np.random.default_rng(0).permutation(530).astype(np.int32))
    engine, found = check(Problem(widths, 512, 530, "logistic"), device, layer, order)
    assert found == kinds
    assert_bands_are_poisoned(device, engine, more_than=17)  # a prediction has few buffers


def test_it_vouches_only_for_finite_rows_that_it_read_itself(any_gpu):
    problem, device = Problem((8, 30, 2), 256, 300, "relu"), Guarded(any_gpu)
    device.sms, X, plan = 2, problem.data.X, prediction_plan(problem.network, 256)
    out = any_gpu.allocate(8 * 300, "The results")
    with CudaEngine(problem.network, "tf32", device) as engine:
        engine.write(State.fresh(np.zeros_like(problem.parameters)))

        def vouches(row=0, value=1.0, **changes):
            data = replace(problem.data, X=X.copy(), **changes)
            data.X[row, row % 8] = value
            return engine.forward_into(out.pointer, plan, data, Order(300))

        assert not any(
            vouches(row, value) for row, value in ((3, np.nan), (138, np.inf), (299, -np.inf))
        )
        assert vouches()
        assert not vouches(shift=np.ones(8), scale=np.ones(8))


def test_data_that_needs_scaling_is_gathered_first(any_gpu):
    problem, device = Problem((8, 30, 2), 256, 9), Guarded(any_gpu)
    problem.data, device.sms = replace(problem.data, shift=np.ones(8), scale=np.arange(8) / 4), 2
    assert check(problem, device)[1] == [(False, True)]


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(784, 800, 10), (203, 530, 270, 21), (64, 100, 1)])
def test_real_sizes(gpu, widths):
    batch = gpu.sms * tuning.CLUSTER_ROWS
    _, found = check(Problem(widths, batch, 2 * batch + 777, "relu", "squared"), gpu)
    assert bool(found) == (gpu.arch == 90)


@pytest.mark.parametrize(
    ("widths", "rows", "batch"),
    [
        ((784, 800, 10), 0, 2048),
        ((784, 800, 10), 40_000, 16_896),
        ((784, 800, 10), 10**6, 67_584),
        ((784, 8000, 10), 10**6, 16_896),
        ((784, 80_000, 10), 10**6, 128),
    ],
)
def test_a_batch_grows_with_the_rows_while_memory_allows(widths, rows, batch):
    assert tuning.prediction_batch(widths, rows, lambda: 70 << 30, H100) == batch
    assert tuning.prediction_batch(widths, rows, lambda: 1 << 30, H100) <= 2048


def test_the_batch_follows_the_memory_that_is_free_now(any_gpu):
    device = Guarded(any_gpu)
    with CudaEngine(Problem((784, 800, 10), 1, 1).network, "tf32", device) as engine:
        batches = []
        for free in (1 << 20, 70 << 30, 1 << 20):
            device.free_bytes = lambda free=free: free
            batches.append(engine.prediction_batch(10**6))
    assert batches == [
        2048,
        2 * device.sms * tuning.CLUSTER_ROWS if device.arch == 90 else 2048,
        2048,
    ]


def test_large_activations_are_not_kept(any_gpu, monkeypatch):
    monkeypatch.setattr(cuda_engine, "_KEPT_BYTES", 1000)
    problem, device = Problem((8, 30, 2), 256, 9), Guarded(any_gpu)
    device.sms = 2
    with CudaEngine(problem.network, "tf32", device) as engine:
        assert problem.predict(engine).tobytes() == problem.predict(engine).tobytes()
        assert not engine._programs
