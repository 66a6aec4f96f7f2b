"""Runs of half sweeps in clusters, against the float64 reference.

The parameters here are exact in every precision, so that a step's chains take the reference's path
however long they are.
"""

from dataclasses import replace

import numpy as np
import pytest

from densekit._engines.cuda import sweeps, tuning
from densekit._engines.cuda.engine import CudaEngine
from densekit._engines.cuda.layout import Arena
from densekit._engines.cuda.schedule import schedule
from densekit._plan import gibbs
from densekit._plan.gibbs import Recipe
from tests.engines.machines import PAIRS, Machine
from tests.engines.problems import TOLERANCE
from tests.engines.test_cuda import BAND, Guarded, assert_bands_are_poisoned
from tests.engines.test_gibbs import PENALTIES, STREAMS, assert_states_match

CASES = {
    "cd-1": Machine(PAIRS[0], (70, 37), 9, 9, within_one=True),
    "cd-4": Machine(
        ("spin", "bernoulli"), (33, 90), 20, 17, Recipe(4, centred=True), PENALTIES, True
    ),
    "pcd": Machine(PAIRS[0], (40, 81), 5, 5, Recipe(3, 19, sampler=STREAMS), within_one=True),
    "pt": Machine(PAIRS[0], (35, 33), 4, 4, Recipe(4, 3, 4), within_one=True),
    "gaussian": Machine(("gaussian", "spin"), (35, 20), 3, 3, Recipe(2)),
}


def force(monkeypatch, cluster, rows):
    monkeypatch.setattr(tuning, "sweeps_pay", lambda *_: True)
    monkeypatch.setattr(tuning, "sweeps_ns", lambda *a: a[2:4] != (cluster, rows))


def check(machine, precision, device):
    machine = replace(machine)
    machine.parameters = np.round(32 * machine.parameters) / 32
    with CudaEngine(machine.network, precision, device) as engine:
        got = machine.train(engine)
        (program,) = engine._programs.values()
    assert_states_match(machine, got, machine.train(machine.reference()), TOLERANCE[precision])
    (job,) = (p.jobs[0] for p in program.schedule.phases if p.cluster > 1)
    return engine, job


@pytest.mark.parametrize("name", CASES)
def test_each_method(any_gpu, monkeypatch, name):
    force(monkeypatch, 2, 8)
    check(CASES[name], "tf32", any_gpu)


@pytest.mark.parametrize(("precision", "registers"), [("bf16", 20), ("tf32", 8)])
def test_weights_left_in_shared_memory_keep_within_guard_bands(
    any_gpu, monkeypatch, precision, registers
):
    force(monkeypatch, 4, 16)
    monkeypatch.setattr(sweeps, "_REGISTERS", registers)
    monkeypatch.setattr(Arena, "gap", BAND)
    monkeypatch.setattr(CudaEngine, "close", lambda _: None)
    device = Guarded(any_gpu)
    engine, job = check(Machine(PAIRS[0], (70, 140), 18, 18, Recipe(2)), precision, device)
    assert (job.cluster, job.rows, job.hidden.held) == (4, 16, 0)
    assert bool(job.visible.held) == (precision == "bf16")
    assert_bands_are_poisoned(device, engine)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("counts", "batch"), [((784, 500), 100), ((811, 470), 210), ((300, 130), 9)]
)
def test_real_sizes(gpu, reschedule, counts, batch):
    check(Machine(PAIRS[0], counts, batch, batch, Recipe(6), within_one=True), "tf32", gpu)


@pytest.mark.gpu
def test_long_runs_repeat_bit_for_bit(gpu, reschedule):
    machine = Machine(PAIRS[0], (784, 500), 100, 20_000, Recipe(10, 100), within_one=True)
    with CudaEngine(machine.network, "tf32", gpu) as engine:
        whole, cut = (machine.train(engine, cuts).parameters for cuts in ((), (1, 2, 7)))
    assert whole.tobytes() == cut.tobytes()


@pytest.mark.parametrize(
    ("counts", "batch", "k", "chosen"),
    [
        ((784, 500), 100, 25, True),
        ((784, 500), 10_000, 1, False),
        ((4000, 2000), 100, 25, False),
        ((784, 10), 100, 25, False),
    ],
)
def test_it_is_chosen_where_it_fits_and_pays(counts, batch, k, chosen):
    plan = gibbs.training_plan(Machine(counts=counts).network, batch, Recipe(k))
    phases = schedule(plan, tuning.Target(90, 132, 227 << 10, "fp16")).phases
    assert any(phase.cluster > 1 for phase in phases) == chosen
