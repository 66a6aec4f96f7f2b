from dataclasses import dataclass

import pytest

from densekit._engines import select
from densekit._engines.cpu import builds, gibbs, lowering
from densekit._engines.cpu import engine as cpu_engine
from densekit._engines.cpu.engine import NativeEngine
from densekit._engines.cuda import resident, schedule, spread, tuning
from densekit._engines.cuda.engine import CudaEngine
from tests.engines.problems import TOLERANCE, force_path

# The CUDA engine picks a route for each product by its size. These force each one on small shapes.
ROUTES = {
    "chosen": {},
    "tiles": {"chain_pays": lambda *_: False},
    "library": {"chain_pays": lambda *_: False, "uses_library": lambda *_, **__: True},
}


@dataclass
class Candidate:
    """An engine and precision under test."""

    kind: str
    precision: str
    device: object

    @property
    def tolerance(self):
        return TOLERANCE[self.precision]

    def open(self, problem):
        if self.kind == "emulated":
            return CudaEngine(problem.network, self.precision, self.device)
        if self.kind == "cpu":
            return NativeEngine(problem.network, self.precision, self.device)
        return select.open_engine(problem.network, self.kind, self.precision)


def _candidates():
    yield "reference-float32"
    for precision in ("float64", "float32"):
        for rest in ("avx512", "avx2", "portable", "best-blas", "best-threads", "portable-threads"):
            yield f"cpu-{precision}-{rest}"
    for precision in TOLERANCE:
        for route in ["chosen"] if precision == "float64" else ROUTES:
            yield pytest.param(f"cuda-{precision}-{route}", marks=pytest.mark.gpu)
    for rest in ("float64-chosen", "float32-chosen", "tf32-tiles", "bf16-chosen", "bf16-library"):
        yield pytest.param(f"emulated-{rest}", marks=pytest.mark.emulated)


@pytest.fixture
def reschedule():
    """Forgets schedules, for tests that change how they are made."""
    caches = schedule.schedule, resident._schedule, spread.spread_schedule
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture(params=list(_candidates()))
def candidate(request, monkeypatch, reschedule):
    kind, precision, *rest = request.param.split("-")
    force_path(monkeypatch, "graph")
    for name, choice in ROUTES.get("".join(rest), {}).items():
        monkeypatch.setattr(tuning, name, choice)
    device = None
    if kind == "emulated":
        device = request.getfixturevalue("emulated_device")
    elif kind == "cpu":
        device = _native_build(request, monkeypatch, *rest)
    return Candidate(kind, precision, device)


def _native_build(request, monkeypatch, build, route="tiles"):
    if reason := builds.why_missing():
        pytest.skip(reason)
    build = builds.best() if build == "best" else build
    if build not in builds.load("portable").supported_builds():
        pytest.skip(f"this CPU has no {build}")
    monkeypatch.setitem(lowering.BLAS_FROM, build, 1 if route == "blas" else 10**9)
    monkeypatch.setattr(cpu_engine, "threads_for", lambda *_: 5 if route == "threads" else 1)
    for lower in (lowering.lower, gibbs.lower):
        lower.cache_clear()
        request.addfinalizer(lower.cache_clear)
    return build


@pytest.fixture(
    params=[pytest.param(n, marks=getattr(pytest.mark, n)) for n in ("gpu", "emulated")]
)
def any_gpu(request, reschedule):
    return request.getfixturevalue("emulated_device" if request.param == "emulated" else "gpu")
