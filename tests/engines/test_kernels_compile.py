"""Compiles every family of kernels by the product's own path. No GPU is needed."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from benchmarks.floors import planned
from benchmarks.workloads import WORKLOADS
from densekit._engines.cuda import gibbs_jobs, jobs, mixing, resident, spread, sweeps, tall, wide
from densekit._engines.cuda.graph import LANE_KERNELS
from densekit._engines.cuda.partner import SCALING_KERNELS
from densekit._engines.cuda.schedule import schedule, update_schedule
from densekit._engines.cuda.source import Source
from densekit._engines.cuda.transfer import ARRAY_KERNELS
from densekit._engines.cuda.tuning import Target
from densekit._math.activations import ACTIVATIONS
from densekit._plan import gibbs, sharing
from densekit._plan.backprop import prediction_plan, training_plan
from densekit._plan.boltzmann import Boltzmann, Units
from densekit._plan.network import Network
from tests.engines.problems import tabular
from tests.models.sequential.cases import CASES

if sys.platform != "linux":
    pytest.skip("the tests install NVRTC only on Linux", allow_module_level=True)
from densekit._engines.cuda import jit

SHARED_KIB = {75: 64, 80: 163, 90: 227, 120: 99}


def plans():
    everything = Network(
        (70, *[200] * (len(ACTIVATIONS) - 1), 40, 5), tuple(ACTIVATIONS), "softmax"
    )
    yield training_plan(everything, 64, "adam", dropout_sites=(0, 1, 7), max_norm=True)
    yield training_plan(Network((3000, 3000, 3000), ("tanh",), "poisson"), 2048, "nesterov")
    yield training_plan(Network((9, 1), (), "logistic"), 16, None)
    yield training_plan(Network((9, 20, 3), ("gelu",), "softmax"), 30_000, "adam")
    yield gibbs.training_plan(Boltzmann(Units("spin", 40), Units("spin", 40)), 9, gibbs.Recipe(9))
    yield prediction_plan(Network((9, 40, 900, 1), ("relu",) * 2, "squared"), 12_800)
    yield prediction_plan(Network((9, 20, 1), ("relu",), "squared"), 16)
    for case in (CASES["pooled"], CASES["tagged"], CASES["formula"]):
        model = case.model()
        samples = model._samples(case.arrays["x"], case.arrays["mask"])
        stack = samples.lowered.stack(model._objective(samples).loss)
        yield training_plan(stack, 4 * stack.steps, "rmsprop")
    yield tabular(16).plan("adam")
    potts = Boltzmann(Units("softmax", 9, 3), Units("rectified", 5))
    yield gibbs.training_plan(potts, 16, gibbs.Recipe(1, 4, 3, True, True))
    counts = Boltzmann(Units("poisson", 9), Units("spin", 5))
    yield gibbs.sampling_plan(counts, 16, gibbs.Sampler(True, True), clamped=True)
    yield gibbs.marginal_plan(counts, 16, counts.hidden)


@pytest.mark.parametrize(
    ("arch", "precision"),
    [(75, "float32"), (80, "tf32"), (90, "tf32"), (90, "float32"), (90, "float64"), (120, "bf16")],
)
def test_every_family_compiles(arch, precision):
    target = Target(arch, 100, SHARED_KIB[arch] << 10, precision)
    schedules = [schedule(plan, target) for plan in plans()]
    laned = replace(target, laned=True, shared_bytes=54 << 10)
    for widths, is_sparse in (((9, 40, 3), True), ((150, 30, 3), False)):  # and then a cluster
        plan = training_plan(Network(widths, ("gelu",), "logistic"), 70, "adam", dropout_sites=[0])
        found = resident._schedule(plan, laned, Source(0, is_sparse, False, False))
        schedules += found[:1] if found else []
    plan = training_plan(
        Network((70, 300, 3), ("gelu",), "poisson"), 40, "rmsprop", dropout_sites=[0, 1]
    )
    schedules += filter(None, [spread.spread_schedule(plan, target)])
    # A graph's two ends differ little, so only those with dropout or with more jobs are compiled.
    whole = [schedules[0], *(s for s in schedules if len(s.begin) > 1)]
    phases = [(s, phase) for s in schedules for phase in (s.phases if s in whole else s.step)]
    phases = [(s, phase) for s, phase in phases if isinstance(phase, jobs.Phase)]
    families = {config.code for _, phase in phases for config in phase.walk()} - {None}
    modules = jobs, gibbs_jobs, mixing, resident, spread, sweeps, tall, wide
    kinds = [kind for module in modules for kind in vars(module).values()]
    known = {kind.code for kind in kinds if getattr(kind, "code", None)}
    known -= set() if target.has_own_products else {"Product", "Chain", "Tall"}
    known -= (
        set()
        if (arch, precision) == (90, "tf32")
        else {"Sweeps", "Wide", "Pack", "SpreadLayer", "Stock"}
    )
    assert families == known - (set() if arch >= 80 and "32" in precision else {"Resident"})
    sources = [ARRAY_KERNELS, LANE_KERNELS, *(phase.source(s.layout) for s, phase in phases)]
    with ThreadPoolExecutor(jit.compile_threads()) as pool:
        for code, report in pool.map(lambda source: jit.compile_source(source, arch), sources):
            assert code.startswith(b"\x7fELF")
            assert "warning" not in report


@pytest.mark.parametrize(("arch", "precision"), [(75, "float64"), (90, "tf32")])
def test_a_rank_s_kernels_compile(arch, precision):
    target = Target(arch, 100, SHARED_KIB[arch] << 10, precision)
    gradient, update = sharing.halves(tabular(16).plan("adam"), 7)
    schedules = schedule(gradient, target), update_schedule(update, target)
    sources = [SCALING_KERNELS, *(p.source(s.layout) for s in schedules for p in s.phases)]
    with ThreadPoolExecutor(jit.compile_threads()) as pool:
        for code, report in pool.map(lambda source: jit.compile_source(source, arch), sources):
            assert (code[:4], "warning" in report) == (b"\x7fELF", False)


@pytest.mark.parametrize("name", [name for name, w in WORKLOADS.items() if w.models == 1])
def test_the_benchmark_s_kernels_spill_nothing(name):
    plan, target = planned(WORKLOADS[name])
    plain = WORKLOADS[name].widths[0] % 4 == 0
    paths = [spread.spread_schedule(plan, target, plain), schedule(plan, target, plain_data=plain)]
    for scheduled, phase in ((s, phase) for s in paths if s for phase in s.phases):
        _, report = jit.compile_source(phase.source(scheduled.layout), 90)
        local = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
        assert local.groups() == ("0", "0"), [job.code for job in phase.jobs]
        assert "serialized" not in report


def test_the_sweep_s_resident_kernel_spills_nothing_and_overlaps_its_products():
    plan = training_plan(
        Network(WORKLOADS["tabular"].widths, ("relu",) * 2, "softmax"), 256, "adam"
    )
    target, source = Target(90, 132, 227 << 10, "tf32"), Source(1, False, True, False)
    scheduled = resident.resident_schedule(plan, target, source, 128)
    _, report = jit.compile_source(scheduled.step[0].source(scheduled.layout), 90)
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report
    assert "warning" not in report


def test_a_long_prediction_s_kernel_spills_nothing_and_overlaps_its_products():
    plan = prediction_plan(Network(WORKLOADS["mnist"].widths, ("relu",), "softmax"), 16_896)
    scheduled = schedule(plan, Target(90, 132, 227 << 10, "tf32"), plain_data=True)
    _, report = jit.compile_source(scheduled.step[0].source(scheduled.layout), 90)
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report


def test_the_cache_is_used_repaired_and_optional(tmp_path, monkeypatch):
    monkeypatch.setenv("DENSEKIT_CACHE", str(tmp_path))
    compiled, compile_source = [], jit.compile_source
    monkeypatch.setattr(jit, "compile_source", lambda *a: compiled.append(a) or compile_source(*a))
    source = 'extern "C" __global__ void nothing() {}'
    code = jit.cubin(source, 90)
    assert (jit.cubin(source, 90), len(compiled)) == (code, 1)
    (stored,) = (tmp_path / "kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert (jit.cubin(source, 90), jit.cubin(source, 90), len(compiled)) == (code, code, 2)
    assert jit.cubin(source, 80) != code
    monkeypatch.setenv("DENSEKIT_CACHE", str(stored))  # a file, where no folder can be made
    assert jit.cubin(source, 90) == code


def test_text_cannot_become_kernel_source():
    with pytest.raises(TypeError, match="cannot be part of a kernel"):
        jobs._member("activation", "Relu; evil()")
