"""One hidden layer spread over the GPU, against the float64 reference."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from densekit._engines.cuda import spread
from densekit._engines.cuda.engine import CudaEngine
from densekit._engines.cuda.layout import Arena
from densekit._engines.streaming import Streamed
from densekit._math.losses import LOSSES
from densekit._math.optimizers import OPTIMIZERS
from densekit._plan.inputs import Order
from tests.engines.problems import Problem, force_path
from tests.engines.test_conformance import assert_trains_alike
from tests.engines.test_cuda import BAND, Guarded, assert_bands_are_poisoned
from tests.engines.test_resident import H100, Resident, with_every_option


@pytest.fixture(autouse=True)
def _always_spread(request, monkeypatch):
    if "any_gpu" in request.fixturenames or "gpu" in request.fixturenames:
        force_path(monkeypatch, "spread")


def wide_open(device):
    """The emulator then has room for three clusters."""
    device = Guarded(device)
    device.sms = max(device.sms, 30)
    device.capacity = lambda *_: device.sms // 10
    return device


def two_layers(widths, batch, *others):
    problem = with_every_option(widths, batch, *others)
    problem.settings = replace(problem.settings, dropout=(0.1, 0.3))
    return problem


@pytest.mark.parametrize(
    ("widths", "batch", "activation"),
    [((1, 1, 1), 1, "tanh"), ((70, 67, 16), 33, "logistic"), ((12, 17, 7), 130, "gelu")],
)
def test_one_step_s_gradient_on_ragged_shapes(any_gpu, widths, batch, activation):
    problem = Problem(widths, batch, batch + 3, activation, "squared")
    assert isinstance(Resident(wide_open(any_gpu)).check_gradient(problem), spread.Spread)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("widths", "batch"),
    [
        ((784, 100, 10), 200),
        ((784, 800, 10), 128),
        ((777, 90, 11), 211),
        ((1024, 200, 16), 256),
        ((301, 830, 16), 97),
        ((54, 500, 2), 200),
        ((900, 1200, 3), 32),
    ],
)
def test_real_sizes(gpu, reschedule, widths, batch):
    problem = two_layers(widths, batch)
    assert isinstance(Resident(gpu).check_gradient(problem), spread.Spread)
    Resident(gpu).check(problem)


@pytest.mark.parametrize(("loss", "optimizer"), list(zip(LOSSES, OPTIMIZERS, strict=True)))
def test_every_loss_and_optimizer_with_every_option(any_gpu, loss, optimizer):
    Resident(wide_open(any_gpu)).check(two_layers((13, 21, 5), 19, loss, optimizer))


def test_scaled_sparse_rows_keep_within_guard_bands(any_gpu, monkeypatch):
    monkeypatch.setattr(Arena, "gap", BAND)
    monkeypatch.setattr(CudaEngine, "close", lambda _: None)
    monkeypatch.setattr(spread, "_STOCK_BYTES", 20_000)
    rng, problem, device = np.random.default_rng(0), Problem((35, 20, 3), 8, 60), wide_open(any_gpu)
    X = sparse.csr_array(rng.integers(256, size=(60, 35)) * (rng.random((60, 35)) < 0.4))
    problem.order = Order(51, rng.permutation(60)[:51].astype(np.int32), key=5)
    problem.data = replace(problem.data, X=X, shift=rng.random(35), scale=rng.random(35) / 99)
    candidate = Resident(device)
    candidate.check(problem)
    (program,) = candidate.engine._programs.values()
    assert program.schedule.steps_per_graph == 3
    assert_bands_are_poisoned(device, candidate.engine)


def test_the_same_bits_however_the_epoch_is_cut_and_no_hidden_overflow(any_gpu):
    problem, candidate, runs = Problem((13, 21, 5), 9, 50), Resident(wide_open(any_gpu)), []
    for cuts in ((), (1, 3)):
        with candidate.open(problem) as engine:
            state, losses = problem.train(engine, cuts=cuts)
            runs.append(state.parameters.tobytes() + state.slots.tobytes() + losses.tobytes())
    assert runs[0] == runs[1]
    problem.parameters.view(np.uint32)[0, 0] = 0x7FFFFFFF
    with candidate.open(problem) as engine:
        state, losses = problem.train(engine)
    assert np.isnan([losses[0, 0].sum(), state.parameters[0, 0]]).all()


def test_memory_for_batches_grows_only_with_the_steps_asked_for(any_gpu):
    problem = Problem((13, 21, 5), 9, 50)
    with Resident(wide_open(any_gpu)).open(problem) as engine:
        grown, _ = problem.train(engine, cuts=(1, 3))
        (program,) = engine._programs.values()
        whole, each = program.schedule.arena.size, program.schedule.stock_bytes
        assert program.arena.size == whole - (512 - 3) * each < whole / 4
        assert problem.train(engine)[0].parameters.tobytes() == grown.parameters.tobytes()


def test_data_that_streams_is_not_stocked(any_gpu):
    problem = Problem((13, 21, 5), 9, 50)
    with Resident(wide_open(any_gpu)).open(problem) as engine:
        problem.train(engine)
        assert engine.name == "cuda-resident"
        problem.train(Streamed(engine, 2000))
        assert engine.name == "cuda-graph"
        assert not any(program.schedule.stock_bytes for program in engine._programs.values())
        problem.train(engine)
        assert engine.name == "cuda-resident"


def test_a_device_with_no_room_for_every_cluster_runs_the_graph_path(any_gpu):
    candidate = Resident(wide_open(any_gpu))
    candidate.device.capacity = lambda *_: 1
    assert_trains_alike(Problem((13, 21, 5), 9, 20), candidate)
    assert candidate.engine.name == "cuda-graph"


@pytest.mark.gpu
@pytest.mark.parametrize(("widths", "batch"), [((784, 100, 10), 200), ((784, 800, 10), 128)])
def test_long_runs_side_by_side_repeat_bit_for_bit(gpu, reschedule, widths, batch):
    problem = Problem(widths, batch, 50_000, "relu", optimizer="adam")

    def run(cuts):
        with Resident(gpu).open(problem) as engine:
            return [problem.train(engine, 1e-3, cuts)[0].parameters.tobytes() for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        runs = pool.map(run, [(), (), (1, 2, 7), range(10, 200, 10)])
    assert len({result for results in runs for result in results}) == 1


@pytest.mark.parametrize(
    ("widths", "batch", "chosen"),
    [
        ((784, 100, 10), 200, True),
        ((784, 830, 10), 120, True),
        ((784, 800, 10), 256, False),
        ((784, 100, 17), 200, False),
        ((1025, 100, 10), 200, False),
        ((784, 100, 10), 257, False),
        ((784, 100, 100, 10), 200, False),
    ],
)
def test_it_is_chosen_where_it_fits(widths, batch, chosen):
    assert bool(spread.spread_schedule(Problem(widths, batch, 1).plan("adam"), H100)) is chosen
