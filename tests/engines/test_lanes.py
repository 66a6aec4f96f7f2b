"""Batches of models on a GPU, through the loop, each against the same fit on the reference."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from densekit._engines.cuda import lanes, tuning
from densekit._engines.cuda.engine import CudaEngine
from densekit._engines.places import Rows
from densekit._engines.reference.engine import ReferenceEngine
from densekit._math.losses import LOSSES
from densekit._math.optimizers import Moments
from densekit._models.tabular.fitting import with_lasso
from densekit._plan import gibbs
from densekit._plan.boltzmann import Boltzmann, Units
from densekit._plan.inputs import Dataset, Order, Settings, State
from densekit._training.loop import Ending, Loop, Observer
from densekit._training.rounds import run_loops
from densekit._training.schedules import Schedule
from densekit._training.stopping import History, Patience, Validation
from tests.engines.problems import Problem, error, force_path, tabular

NEVER = Patience("training loss", 0, np.inf)


@pytest.fixture(params=["cuda-graph", "cuda-resident"])
def path(request, monkeypatch):
    force_path(monkeypatch, request.param.removeprefix("cuda-"))
    return request.param


def loop_of(plan, data, parameters, rows, settings, rate, epochs, patience=NEVER, **others):
    rows = np.asarray(rows, np.int32)
    return Loop(
        plan=plan,
        state=State.fresh(parameters[None].copy(), plan.optimizer),
        data=data,
        rows=len(rows),
        orders=(Order(len(rows), rows, key + settings.seed) for key in count(2**63)),
        settings=settings,
        schedule=Schedule("cosine", rate, epochs),
        patience=patience,
        history=History(),
        observer=Observer(),
        **others,
    )


def together_and_alone(engine, make, models):
    batch, alone = ([make(m) for m in range(models)] for _ in range(2))
    with engine:
        assert run_loops(engine, batch)
    # Beside other workers, BLAS's spinning threads make thousands of small products take minutes.
    with threadpool_limits(1):
        for loop in alone:
            run_loops(ReferenceEngine(engine.network, "float64"), [loop])
    return zip(batch, alone, strict=True)


def differing(problem, m, epochs, patience=NEVER, **others):
    """A model with its own seed, rate, penalties, dropout, rows and number of epochs."""
    settings = Settings(
        seed=m,
        alpha=0.01 * m,
        weight_decay=0.01 * (m % 3),
        moments=Moments(0.9, 0.99 - 0.01 * (m % 4), 1e-4),
        dropout=(0, 0.1 + 0.1 * (m % 3), *[0] * (len(problem.widths) - 3)),
    )
    rows = np.arange(m % 7, problem.rows - problem.batch * (m % 2))
    plan, rate = problem.plan("adam"), 0.002 * (1 + m % 5)
    start = problem.parameters[m]
    return loop_of(plan, problem.data, start, rows, settings, rate, epochs, patience, **others)


def small(loss="softmax"):
    settings = Settings(dropout=(0, 0.1))
    return Problem((6, 11, 3), 8, 23, loss=loss, settings=settings, weighted=True, models=5)


@pytest.mark.parametrize("most_steps", [2, 7])
def test_models_wait_for_places_and_a_diverged_one_harms_none(
    any_gpu, path, monkeypatch, most_steps
):
    monkeypatch.setattr(tuning, "lane_count", lambda *_: 3)
    monkeypatch.setattr(lanes.Lanes, "most_steps", most_steps)
    problem = small()
    problem.parameters[1, 0] = np.nan
    engine = CudaEngine(problem.network, "float32", any_gpu)
    pairs = together_and_alone(engine, lambda m: differing(problem, m, 2 + m % 2), 5)
    for m, (got, want) in enumerate(pairs):
        assert got.ending is want.ending is (Ending.DIVERGED if m == 1 else Ending.OUT_OF_EPOCHS)
        np.testing.assert_allclose(got.history.losses, want.history.losses, rtol=1e-4)
        assert m == 1 or error(got.state.parameters, want.state.parameters) < 1e-4
        assert got.state.steps == want.state.steps
    assert engine.name == path


@pytest.mark.parametrize("loss", LOSSES)
def test_validation_stops_each_on_its_own_and_answers_come_from_the_best(
    any_gpu, monkeypatch, loss
):
    force_path(monkeypatch, "graph")
    monkeypatch.setattr(lanes, "_SCORES_BYTES", 100)
    monkeypatch.setattr(lanes, "_SCORING_BATCH", 16)
    problem = small(loss)
    if loss == "logistic":  # so that some rows are wholly right
        problem.data.y[::2] = False
        problem.parameters[:, -3:] = -3

    def make(m):
        held = Order(19 - m, np.arange(m, 19, dtype=np.int32))
        validation = Validation(Rows(problem.data, held), loss)
        patience = Patience("validation loss", 10, m)
        return differing(problem, m, 3, patience, validation=validation, asked=[held] * (m + 1))

    engine = CudaEngine(problem.network, "float32", any_gpu)
    for m, (got, want) in enumerate(together_and_alone(engine, make, 3)):
        assert got.epochs_run == want.epochs_run == min(3, m + 2)
        for name in ("validation_scores", "validation_losses"):
            curves = getattr(got.history, name), getattr(want.history, name)
            np.testing.assert_allclose(*curves, rtol=1e-4, atol=1e-6)
        assert error(np.array(got.answers), np.array(want.answers)) < 1e-4


def test_models_keep_their_own_tables(any_gpu):
    problem = tabular(9, (32, 64, 32))
    problem.network = with_lasso(problem.network, 1000)
    problem.parameters = problem.parameters * np.float32([[1], [-1], [0.5]])
    validation = Validation(Rows(problem.data, Order(problem.rows)), "softmax")
    engine = CudaEngine(problem.network, "float32", any_gpu)
    pairs = together_and_alone(engine, lambda m: differing(problem, m, 2, validation=validation), 3)
    for got, want in pairs:
        assert error(got.state.parameters, want.state.parameters) < 1e-4
        for name in ("losses", "validation_losses"):
            curves = getattr(got.history, name), getattr(want.history, name)
            np.testing.assert_allclose(*curves, rtol=1e-4)


def test_boltzmann_machines_keep_their_own_chains(any_gpu):
    machine, rng = Boltzmann(Units("bernoulli", 9), Units("bernoulli", 5)), np.random.default_rng(0)
    plan = gibbs.training_plan(machine, 8, gibbs.Recipe(1, 6, momentum=True))
    data, starts = Dataset(rng.random((20, 9))), np.zeros((3, machine.size))
    starts[:, :45] = rng.normal(size=(3, 45))

    def make(m):
        settings = Settings(seed=m, moments=Moments(0.1 * m))
        return loop_of(
            plan, data, starts[m], range(20 - 3 * m), settings, 0.1, 2, gauge=lambda _: 0
        )

    for got, want in together_and_alone(CudaEngine(machine, "float32", any_gpu), make, 3):
        assert error(got.state.parameters, want.state.parameters) < 1e-5
        hidden = (loop.state.carried[gibbs.HIDDEN] for loop in (got, want))
        np.testing.assert_array_equal(*hidden)


def test_the_device_holds_the_data_once_and_runs_no_more_models_than_fit(any_gpu, monkeypatch):
    problem, sizes, allocate = small(), [], any_gpu.allocate
    problem.data = replace(problem.data, X=np.resize(problem.data.X, (1001, 6)))
    monkeypatch.setattr(any_gpu, "allocate", lambda n, why: sizes.append(n) or allocate(n, why))
    monkeypatch.setattr(any_gpu, "free_bytes", lambda: 2 * lanes._SCORES_BYTES + 800_000)
    force_path(monkeypatch, "graph")
    loops = [differing(problem, m, 1) for m in range(5)]
    for loop in loops:  # as folds have their own weights
        loop.data = replace(loop.data, weights=loop.data.weights.copy())
    before = any_gpu.allocated_bytes
    with CudaEngine(problem.network, "float32", any_gpu) as engine:
        assert run_loops(engine, loops)
        assert engine._lanes.count == 2
    assert sizes.count(problem.data.X.nbytes) == 1
    assert any_gpu.allocated_bytes <= before


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("widths", "batch", "models"), [((54, 128, 128, 7), 256, 150), ((784, 100, 10), 200, 40)]
)
def test_in_tf32_every_model_follows_its_reference_for_five_epochs(
    gpu, path, widths, batch, models
):
    settings = Settings(dropout=(0, 0.1))
    problem = Problem(widths, batch, 3 * batch + 40, "relu", settings=settings, models=models)
    engine = CudaEngine(problem.network, "tf32", gpu)
    for got, want in together_and_alone(engine, lambda m: differing(problem, m, 5), models):
        np.testing.assert_allclose(got.history.losses, want.history.losses, rtol=0.01)
    assert engine.name == path


def test_launches_take_whole_waves():
    turns = tuning.take_turns([15] * 32 + [0], 30)
    assert turns.sum(axis=0).tolist() == [15] * 32 + [0]
    assert turns.sum(axis=1).tolist() == [30] * 16
