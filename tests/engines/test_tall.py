"""A narrow network's pass over a tall batch, against the float64 reference."""

from dataclasses import replace

import pytest

from densekit._engines.cuda import tall, tuning
from densekit._engines.cuda.engine import CudaEngine
from densekit._engines.cuda.layout import Arena
from densekit._engines.cuda.schedule import schedule
from densekit._math.losses import LOSSES
from densekit._math.optimizers import OPTIMIZERS
from tests.engines.conftest import Candidate
from tests.engines.problems import TOLERANCE, Problem, error, force_path, ragged
from tests.engines.test_conformance import assert_gradients_match, assert_trains_alike
from tests.engines.test_cuda import BAND, Guarded, assert_bands_are_poisoned
from tests.engines.test_resident import H100, with_every_option


@pytest.fixture
def forced(monkeypatch):
    force_path(monkeypatch, "graph")
    monkeypatch.setattr(tuning, "tall_pays", lambda _: True)


class Tall(Candidate):
    """A candidate that keeps its engine, and the job that ran."""

    def __init__(self, device, precision="tf32"):
        super().__init__("emulated", precision, device)

    def open(self, problem):
        self.engine = super().open(problem)
        return self.engine

    def job(self, problem):
        job = schedule(problem.plan(problem.optimizer), self.engine.target).step[0].jobs[0]
        assert isinstance(job, tall.Tall)
        return job

    def check_gradient(self, problem):
        with self.open(problem) as engine:
            got = problem.step_gradient(engine)
        want = problem.step_gradient(problem.reference())
        assert_gradients_match(problem, got, want, self.tolerance)
        return self.job(problem)


@pytest.mark.parametrize(("seed", "precision"), [(0, "tf32"), (1, "float32"), (2, "bf16")])
def test_one_step_s_gradient_on_ragged_shapes(any_gpu, forced, seed, precision):
    Tall(any_gpu, precision).check_gradient(ragged(seed, 50, 200))


@pytest.mark.parametrize(("loss", "optimizer"), list(zip(LOSSES, OPTIMIZERS, strict=True)))
def test_every_loss_and_optimizer_with_every_option(any_gpu, forced, loss, optimizer):
    problem, candidate = with_every_option((13, 20, 9, 19), 40, loss, optimizer), Tall(any_gpu)
    problem.settings = replace(problem.settings, max_norm=0.8)
    assert_trains_alike(problem, candidate)
    assert candidate.job(problem).blocks == 1


def test_blocks_that_take_several_chunks_keep_within_guard_bands(any_gpu, forced, monkeypatch):
    monkeypatch.setattr(Arena, "gap", BAND)
    monkeypatch.setattr(CudaEngine, "close", lambda _: None)
    monkeypatch.setattr(tuning, "numbering_parts", lambda _: 3)
    device = Guarded(any_gpu)
    device.sms = 2
    problem, candidate = Problem((7, 75, 3), 530, 600, weighted=True), Tall(device, "bf16")
    assert_trains_alike(problem, candidate)
    assert (candidate.job(problem).blocks, candidate.job(problem).warp_rows) == (2, 32)
    assert_bands_are_poisoned(device, candidate.engine)


def test_a_gradient_with_no_update(any_gpu, forced):
    problem = Problem((5, 9, 3), 20, 50)
    with CudaEngine(problem.network, "float32", any_gpu) as engine:
        loss, got = problem.gradient(engine)
        (program,) = engine._programs.values()
    want_loss, want = problem.gradient(problem.reference())
    assert isinstance(program.schedule.step[0].jobs[0], tall.Tall)
    assert max(error(got, want), abs(loss / want_loss - 1)) < TOLERANCE["float32"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "bf16", "float32"])
@pytest.mark.parametrize(
    ("widths", "batch"), [((32, 64, 64, 64, 4), 65536), ((29, 60, 70, 3), 40_001), ((99, 7), 4000)]
)
def test_gradients_at_real_sizes(gpu, reschedule, precision, widths, batch):
    Tall(gpu, precision).check_gradient(Problem(widths, batch, batch + 70, loss="squared"))


@pytest.mark.gpu
def test_long_runs_repeat_bit_for_bit(gpu, reschedule):
    problem = Problem((32, 64, 64, 4), 40_000, 500_000, "relu", optimizer="adam")
    with CudaEngine(problem.network, "bf16", gpu) as engine:
        whole, cut = (problem.train(engine, 1e-3, cuts)[0] for cuts in ((), (1, 2, 7)))
    assert whole.parameters.tobytes() == cut.parameters.tobytes()


@pytest.mark.parametrize(
    ("widths", "batch", "chosen"),
    [
        ((32, 64, 64, 4), 9000, True),
        ((32, 64, 64, 4), 256, False),
        ((64, 256, 256, 9), 9000, False),
    ],
)
def test_it_is_chosen_where_it_fits_and_pays(widths, batch, chosen):
    first = schedule(Problem(widths, batch, 1).plan("adam"), H100).step[0]
    assert any(isinstance(part, tall.Tall) for part in first.walk()) == chosen
