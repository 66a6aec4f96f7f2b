"""What only the CUDA engine has: large shapes, device memory, and its own safety."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import densekit as dk
from densekit._engines.cuda import engine as cuda_engine
from densekit._engines.cuda import gradients, tuning
from densekit._engines.cuda.engine import CudaEngine
from densekit._engines.cuda.layout import Arena
from densekit._engines.cuda.step import StepBuilder
from densekit._engines.places import Course
from densekit._plan.gibbs import Recipe, marginal_plan, means_plan
from densekit._plan.inputs import Order, Settings
from tests.engines.machines import Machine
from tests.engines.problems import TOLERANCE, Problem, error, force_path
from tests.engines.test_conformance import assert_gradients_match
from tests.engines.test_gibbs import TRAINING

BAND = 1024


@pytest.fixture(autouse=True)
def _graph_path(monkeypatch):
    force_path(monkeypatch, "graph")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(
    ("widths", "batch"),
    [
        ((54, 128, 128, 7), 256),
        ((784, 100, 10), 200),
        ((784, 800, 10), 128),
        ((784, 512, 512, 512, 10), 256),
        ((1000, 2100, 1900, 1030), 1500),
        ((33, 64, 64, 4), 5000),
        ((20011, 40, 3), 50),
    ],
)
def test_gradients_and_predictions_at_real_sizes(gpu, precision, widths, batch):
    problem = Problem(widths, batch, batch + 70)
    with CudaEngine(problem.network, precision, gpu) as engine:
        gradient, predictions = problem.step_gradient(engine), problem.predict(engine)
    want = problem.step_gradient(problem.reference())
    assert_gradients_match(problem, gradient, want, TOLERANCE[precision])
    assert error(predictions, problem.predict(problem.reference())) < TOLERANCE[precision]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize(
    ("widths", "batch"), [((784, 512, 512, 10), 256), ((900, 2000, 2000, 900), 2048)]
)
def test_long_runs_repeat_bit_for_bit(gpu, precision, widths, batch):
    problem = Problem(widths, batch, 36_000, "relu", optimizer="adam")
    runs = []
    for cuts in ((), (1, 2, 7)):
        with CudaEngine(problem.network, precision, gpu) as engine:
            runs.append(problem.train(engine, 1e-3, cuts)[0].parameters.tobytes())
    assert runs[0] == runs[1]


@pytest.mark.parametrize("precision", ["float64", "tf32"])
def test_a_gradient_made_in_pieces(any_gpu, monkeypatch, precision):
    monkeypatch.setattr(tuning, "uses_library", lambda *_, **__: True)
    monkeypatch.setattr(gradients, "_GRADIENT_BYTES", 4096)
    problem = Problem((75, 30, 4), 16, 16, settings=Settings(alpha=0.5))
    with CudaEngine(problem.network, precision, any_gpu) as engine:
        state, losses = problem.train(engine)
    want, want_losses = problem.train(problem.reference())
    assert_gradients_match(problem, state.slots[0, 0], want.slots[0, 0], TOLERANCE[precision])
    np.testing.assert_allclose(losses, want_losses, rtol=TOLERANCE[precision])


@pytest.mark.parametrize("library", [False, True])
def test_a_tall_batch_sums_its_biases_in_slabs(any_gpu, monkeypatch, library):
    monkeypatch.setattr(tuning, "uses_library", lambda *_, **__: library)
    monkeypatch.setattr(tuning, "chain_pays", lambda *_: False)
    monkeypatch.setattr(tuning, "slab_rows", lambda _: 40)
    problem = Problem((5, 150, 4), 100, 100)
    with CudaEngine(problem.network, "float32", any_gpu) as engine:
        got = problem.step_gradient(engine)
    assert_gradients_match(problem, got, problem.step_gradient(problem.reference()), 1e-5)


@pytest.mark.parametrize("tile", tuning._TILES)
def test_every_tile_on_a_product_that_it_does_not_divide(any_gpu, monkeypatch, tile):
    monkeypatch.setattr(tuning, "_TILES", [tile])
    monkeypatch.setattr(tuning, "chain_pays", lambda *_: False)
    monkeypatch.setattr(tuning, "uses_library", lambda *_, **__: False)
    monkeypatch.setattr(tuning.Target, "stage_budget", lambda *_: 0)
    problem = Problem((300, 75, 70), 70, 70)
    with CudaEngine(problem.network, "tf32", any_gpu) as engine:
        got = problem.step_gradient(engine)
    assert_gradients_match(problem, got, problem.step_gradient(problem.reference()), 3e-3)


def test_prediction_in_many_chunks(any_gpu, monkeypatch):
    monkeypatch.setattr(cuda_engine, "_CHUNK_BYTES", 500)
    problem = Problem((6, 11, 3), 8, 75)
    want = problem.predict(problem.reference(), order=problem.order)
    with CudaEngine(problem.network, "float32", any_gpu) as engine:
        assert error(problem.predict(engine, order=problem.order), want) < 1e-5
        with engine.holding(problem.data):
            assert error(problem.predict(engine, order=problem.order), want) < 1e-5


class Guarded:
    """A device whose allocations start poisoned, between bands that must stay so."""

    def __init__(self, device):
        self._device, self._stream, self.wholes = device, device.stream(), []

    def __getattr__(self, name):
        return getattr(self._device, name)

    def stream(self):
        stream = self._device.stream()
        stream.device = self
        return stream

    def allocate(self, size, purpose):
        whole = self._device.allocate(size + 2 * BAND, purpose)
        self._stream.fill(whole.pointer, whole.size, 0xFF)
        self._stream.synchronize()
        self.wholes.append(whole)
        return type("Inner", (), {"pointer": whole.pointer + BAND, "size": size, "close": list})()

    def is_poisoned(self, pointer):
        return (self._stream.download(np.empty(BAND, np.uint8), pointer) == 0xFF).all()


def assert_bands_are_poisoned(device, engine, more_than=20):
    bands = [p for w in device.wholes for p in (w.pointer, w.pointer + w.size - BAND)]
    for program in engine._programs.values():
        bands += [program.arena.pointer + sum(span) for span in program.schedule.arena.spans]
    assert len(bands) > more_than
    assert all(map(device.is_poisoned, bands))


@pytest.mark.parametrize("precision", ["float64", "tf32", "bf16"])
def test_guard_bands_around_every_buffer_stay_untouched(any_gpu, monkeypatch, precision):
    monkeypatch.setattr(Arena, "gap", BAND)
    monkeypatch.setattr(tuning, "_CHAIN_BYTES", 30 << 10)
    device = Guarded(any_gpu)
    settings = Settings(max_norm=0.7, dropout=(0.1, 0.2, 0.2))
    problem = Problem((37, 150, 21, 5), 19, 45, "gelu", optimizer="adam", settings=settings)
    engine = CudaEngine(problem.network, precision, device)
    assert np.isfinite(problem.train(engine)[0].parameters).all()
    assert np.isfinite(problem.predict(engine)).all()
    assert_bands_are_poisoned(device, engine)


@pytest.mark.emulated
def test_the_emulator_catches_a_read_that_comes_too_early(emulated_device, monkeypatch, reschedule):
    emit = StepBuilder.emit
    monkeypatch.setattr(StepBuilder, "emit", lambda self, work, _: emit(self, work, set()))
    problem = Problem((6, 11, 3), 8, 24)
    with CudaEngine(problem.network, "float32", emulated_device) as engine:
        got = problem.train(engine)[0].parameters
    assert not error(got, problem.train(problem.reference())[0].parameters) < 1e-3


def test_closing_or_dropping_an_engine_frees_its_memory(any_gpu):
    gc.collect()
    problem, before = Problem((6, 11, 3), 8, 8), any_gpu.allocated_bytes
    for drop in (False, True):
        engine = CudaEngine(problem.network, "float32", any_gpu)
        problem.train(engine)
        assert any_gpu.allocated_bytes > before
        if drop:
            del engine
        else:
            engine.close()
        assert any_gpu.allocated_bytes == before


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("hidden", "batch", "precision"), [((800,), 128, "tf32"), ((9000, 9000), 4096, "bf16")]
)
def test_allocations_stay_within_data_state_one_batch_and_256_mib(gpu, hidden, batch, precision):
    rng = np.random.default_rng(0)
    X, y = rng.integers(256, size=(400_000, 784), dtype=np.uint8), np.arange(400_000) % 10
    model = dk.MLPClassifier(
        hidden, batch_size=batch, max_iter=1, early_stopping=True, scaling="max"
    )
    gc.collect()
    gpu.peak_bytes = before = gpu.allocated_bytes
    model.set_params(device="cuda", precision=precision).fit(X, y)
    parameters = sum(array.size for array in model.coefs_ + model.intercepts_)
    activations = batch * (784 + sum(hidden) + 10) * 4
    assert gpu.peak_bytes - before < X.nbytes + 12 * parameters + activations + (
        256 << 20
    ) + 2 * parameters * (precision == "bf16")
    assert gpu.allocated_bytes == before
    gpu.peak_bytes = before
    model.predict(X)
    assert gpu.peak_bytes - before < 6 * parameters + (256 << 20) < 6 * parameters + X.nbytes
    model.close()
    assert gpu.allocated_bytes == before


@pytest.mark.gpu
def test_what_is_too_large_for_the_device_is_named(gpu):
    problem = Problem((4, 3), 8, 8)
    with pytest.raises(MemoryError, match=f"The model would take .* GiB, but {gpu.name} has"):
        dk.MLPClassifier((300_000, 300_000), device="cuda").fit(problem.data.X, problem.data.y)
    huge = replace(problem.data, X=np.broadcast_to(np.float32(1), (2**31 - 1, 400)))
    with CudaEngine(problem.network, "tf32", gpu) as engine:
        with pytest.raises(MemoryError, match="The data would take"), engine.holding(huge):
            pass
        assert np.isfinite(problem.predict(engine)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(
    ("counts", "batch", "recipe"),
    [
        ((784, 500), 100, Recipe()),
        ((777, 530), 111, Recipe(1, 90, 3, True, True)),
        ((779, 830), 5003, Recipe(centred=True)),
    ],
)
def test_a_boltzmann_step_at_real_sizes(gpu, precision, counts, batch, recipe):
    machine = Machine(counts=counts, batch=batch, rows=batch, recipe=recipe, within_one=True)
    with CudaEngine(machine.network, precision, gpu) as engine:
        got = machine.train(engine, rate=1).parameters
    # Among so many draws a few do go the other way, and each changes a row of the statistics.
    slack = {"float64": 1e-10, "float32": 0.01, "tf32": 0.05, "bf16": 0.15}[precision]
    assert error(got, machine.train(machine.reference(), rate=1).parameters) < slack


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [Recipe(3), Recipe(2, 50, 4, True, True)])
def test_long_chains_repeat_bit_for_bit(gpu, recipe):
    machine = Machine(counts=(784, 500), batch=100, rows=15_050, recipe=recipe, within_one=True)
    with CudaEngine(machine.network, "tf32", gpu) as engine:
        first, second = (machine.train(engine, cuts).parameters for cuts in ((), (1, 2, 77)))
    assert first.tobytes() == second.tobytes()


def test_fp16_operands_give_what_tf32_does(any_gpu):
    machine = Machine(counts=(70, 40), rows=9)
    results = []
    for within_one in (False, True):
        network = replace(machine.network, within_one=within_one)
        with CudaEngine(network, "tf32", any_gpu) as engine:
            plan = marginal_plan(network, 16, network.hidden, summed=False)
            results.append(machine.forward(engine, plan))
    exact = machine.forward(machine.reference(), plan)
    assert error(*results) < 1e-6 < 1e-5 < error(results[0], exact)


def test_the_looked_up_sigmoid_follows_the_computed_one(any_gpu):
    machine = Machine(("spin", "bernoulli"))
    sides = machine.network.hidden, machine.network.visible
    with CudaEngine(machine.network, "float64", any_gpu) as engine:
        computed, looked_up = (
            machine.forward(engine, means_plan(machine.network, 16, sides, texture=texture))
            for texture in (False, True)
        )
    assert 1e-8 < np.abs(looked_up - computed).max() < 3e-5


@pytest.mark.parametrize("precision", ["float64", "tf32"])
def test_guard_bands_around_a_boltzmann_machine_stay_untouched(any_gpu, monkeypatch, precision):
    monkeypatch.setattr(Arena, "gap", BAND)
    device, machine = Guarded(any_gpu), TRAINING["potts-pt"]
    engine = CudaEngine(machine.network, precision, device)
    assert np.isfinite(machine.train(engine).parameters).all()
    assert_bands_are_poisoned(device, engine)


def test_queued_epochs_equal_those_run_one_at_a_time(any_gpu):
    problem = Problem((5, 9, 3), 8, 20, optimizer="adam", settings=Settings(dropout=(0.1, 0.2)))
    plan, rates = problem.plan("adam"), np.linspace(0.1, 0.01, 12).reshape(4, 3)
    orders = [Order(20, np.roll(np.arange(20, dtype=np.int32), turn)) for turn in range(4)]
    runs = []
    for parts in ([slice(0, 3), slice(3, 4)], [slice(i, i + 1) for i in range(4)]):
        with (
            CudaEngine(problem.network, "float32", any_gpu) as engine,
            problem._start(engine, "adam"),
        ):
            place = engine.places(plan, problem.data, 1)
            courses = (
                Course(problem.data, problem.settings, orders[p], 0, rates[p]) for p in parts
            )
            waits = [place.start({0: course}) for course in courses]
            losses = np.concatenate([wait()[0] for wait in waits])
            runs.append((losses.tobytes(), place.read(0).parameters.tobytes(), place.read(0).steps))
    assert runs[0] == runs[1]
    assert len(np.unique(losses[..., 0])) == 12
