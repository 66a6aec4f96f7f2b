"""The resident path against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from densekit._engines.cuda import resident
from densekit._engines.cuda.engine import CudaEngine
from densekit._engines.cuda.layout import Arena
from densekit._engines.cuda.source import Source
from densekit._engines.cuda.tuning import Target
from densekit._math.activations import ACTIVATIONS
from densekit._math.losses import LOSSES
from densekit._math.optimizers import OPTIMIZERS, Moments
from densekit._plan.backprop import training_plan
from densekit._plan.inputs import Order, Settings
from densekit._plan.network import Network
from tests.engines.problems import TOLERANCE, Problem, force_path, ragged
from tests.engines.test_conformance import assert_gradients_match, assert_trains_alike
from tests.engines.test_cuda import BAND, Guarded, assert_bands_are_poisoned

FLOATS = Source(1, False, True, True)
H100 = Target(90, 132, 227 << 10, "tf32")


@pytest.fixture(autouse=True)
def _always_resident(request, monkeypatch):
    if "any_gpu" in request.fixturenames or "gpu" in request.fixturenames:
        force_path(monkeypatch, "resident")


class Resident:
    """A candidate that fails if the graph path runs instead."""

    def __init__(self, device, precision="tf32"):
        self.device, self.precision, self.tolerance = device, precision, TOLERANCE[precision]

    def open(self, problem):
        self.engine = CudaEngine(problem.network, self.precision, self.device)
        return self.engine

    def check(self, problem, rate=0.05):
        assert_trains_alike(problem, self, rate)
        assert self.engine.name == "cuda-resident"

    def check_gradient(self, problem):
        with self.open(problem) as engine:
            got = problem.step_gradient(engine)
            (program,) = engine._programs.values()
        assert engine.name == "cuda-resident"
        want = problem.step_gradient(problem.reference())
        assert_gradients_match(problem, got, want, self.tolerance)
        return program.schedule.step[0].jobs[0]


@pytest.mark.parametrize(("seed", "precision"), [(0, "tf32"), (1, "float32"), (2, "tf32")])
def test_one_step_s_gradient_on_ragged_shapes(any_gpu, seed, precision):
    Resident(any_gpu, precision).check_gradient(ragged(seed, 70, 150))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "float32"])
@pytest.mark.parametrize(
    ("widths", "batch", "blocks"),
    [
        ((54, 128, 128, 7), 256, 1),
        ((51, 131, 61, 9), 250, 1),
        ((784, 100, 10), 200, 4),
        ((1401, 60, 33, 3), 77, 5),
        ((20, 270, 1), 1000, 1),
        ((33, 64, 64, 64, 4), 5000, 1),
    ],
)
def test_gradients_at_real_sizes(gpu, precision, widths, batch, blocks):
    job = Resident(gpu, precision).check_gradient(
        Problem(widths, batch, batch + 70, loss="squared")
    )
    assert job.blocks == blocks


@pytest.mark.parametrize(
    ("widths", "batch"), [((1, 1, 1), 1), ((7, 130, 1, 7), 65), ((130, 70), 9), ((66, 9), 70)]
)
def test_extreme_widths_and_batches(any_gpu, widths, batch):
    Resident(any_gpu).check(Problem(widths, batch, batch + 1, loss="squared"))


@pytest.mark.parametrize(
    "widths", [(9, 250, 16), (9, 150, 20, 8), (20, 100, 17), (9, 12, 200), (40, 100, 100, 9)]
)
def test_each_way_that_the_warp_groups_share_units(any_gpu, widths):
    Resident(any_gpu).check_gradient(Problem(widths, 70, 70, "logistic"))


def test_a_cluster_whose_slices_end_within_a_warp(any_gpu):
    job = Resident(any_gpu).check_gradient(Problem((784, 100, 10), 9, 9))
    assert (job.blocks, job.input.k % 16) == (4, 8)


def test_every_activation(any_gpu):
    problem = Problem((9, *[21] * len(ACTIVATIONS), 3), 20, 50, activation="relu")
    problem.network = Network(problem.widths, tuple(ACTIVATIONS), problem.loss)
    Resident(any_gpu, "float32").check(problem, rate=0.5)


def with_every_option(widths, batch, loss="softmax", optimizer="adam"):
    settings = Settings(
        alpha=0.3,
        weight_decay=0.2,
        label_smoothing=0.1,
        moments=Moments(0.8, 0.95, 1e-2),
        dropout=(0.1, 0.3, 0.5),
    )
    return Problem(widths, batch, 2 * batch + 9, "silu", loss, optimizer, settings, weighted=True)


@pytest.mark.parametrize(("loss", "optimizer"), list(zip(LOSSES, OPTIMIZERS, strict=True)))
def test_every_loss_and_optimizer_with_every_option(any_gpu, loss, optimizer):
    Resident(any_gpu).check(with_every_option((13, 37, 18, 19), 70, loss, optimizer))


def test_without_hopper_s_products(any_gpu, monkeypatch):
    monkeypatch.setattr(Target, "multiplies_by_groups", False)
    Resident(any_gpu).check(with_every_option((13, 100, 18, 5), 70))


@pytest.mark.parametrize("precision", ["tf32", "float32"])
def test_a_cluster_with_slopes_off_the_chip_keeps_within_guard_bands(
    any_gpu, monkeypatch, precision
):
    monkeypatch.setattr(Arena, "gap", BAND)
    device = Guarded(any_gpu)
    device.shared_bytes = 54 << 10
    problem, candidate = with_every_option((150, 30, 10, 3), 70), Resident(device, precision)
    monkeypatch.setattr(CudaEngine, "close", lambda _: None)
    candidate.check(problem)
    (program,) = candidate.engine._programs.values()
    job = program.schedule.step[0].jobs[0]
    assert (job.blocks > 1, job.layers[0].slopes_on_chip) == (True, False)
    assert_bands_are_poisoned(device, candidate.engine)


@pytest.mark.parametrize("form", ["uint8", "float64", "sparse", "sparse uint8"])
def test_forms_of_data_with_scaling(any_gpu, form):
    rng, width = np.random.default_rng(0), 136 if form == "uint8" else 135
    problem = Problem((width, 3), 8, 11)
    X = rng.integers(256, size=(11, width)) * (rng.random((11, width)) < 0.4)
    X = X.astype(np.int64 if form == "sparse" else form.split()[-1])
    X = sparse.csr_array(X) if "sparse" in form else X
    problem.order = Order(9, rng.permutation(11)[:9].astype(np.int32), key=5)
    problem.data = replace(problem.data, X=X, shift=rng.random(width), scale=rng.random(width) / 99)
    Resident(any_gpu).check(problem)


def test_the_same_bits_however_the_epoch_is_cut_and_no_hidden_overflow(any_gpu):
    problem, runs = with_every_option((13, 37, 18, 19), 70), []
    for cuts in ((), (), (1, 2)):
        with Resident(any_gpu).open(problem) as engine:
            state, losses = problem.train(engine, cuts=cuts)
            runs.append(state.parameters.tobytes() + state.slots.tobytes() + losses.tobytes())
    assert runs[0] == runs[1] == runs[2]
    problem.parameters.view(np.uint32)[0, 0] = 0x7FFFFFFF
    with Resident(any_gpu).open(problem) as engine:
        state, losses = problem.train(engine)
    assert np.isnan([losses[0, 0].sum(), state.parameters[0, 0]]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(54, 128, 128, 7), (784, 100, 10)])
def test_long_runs_repeat_bit_for_bit(gpu, widths):
    problem, runs = Problem(widths, 70, 50_000, "relu", optimizer="adam"), []
    for cuts in ((), (1, 2, 7)):
        with Resident(gpu).open(problem) as engine:
            runs.append(problem.train(engine, 1e-3, cuts)[0].parameters.tobytes())
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("widths", "batch", "models", "chosen"),
    [
        ((54, 128, 128, 7), 256, 1, False),
        ((54, 128, 128, 7), 256, 128, True),
        ((784, 100, 10), 200, 32, True),
        ((784, 800, 10), 128, 32, False),
        ((20, 64, 64, 1), 32, 1, False),
        ((30, 3), 32, 1, True),
    ],
)
def test_it_is_chosen_where_it_fits_and_pays(widths, batch, models, chosen):
    plan = training_plan(Network(widths, ("relu",) * (len(widths) - 2), "softmax"), batch, "adam")
    assert bool(resident.resident_schedule(plan, H100, FLOATS, models)) is chosen
