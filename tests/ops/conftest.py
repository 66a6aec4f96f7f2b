import pytest

from densekit._engines import select
from densekit._engines.cuda.ops import tuning
from densekit._ops import dispatch


def _forget():
    dispatch._bound.cache_clear()
    dispatch._program.cache_clear()


@pytest.fixture(params=["kernel", "library"])
def route(request, monkeypatch):
    """Sends every product to our kernel, where it can run, or to cuBLAS."""

    def uses_library(count, shape, target, **_):
        return request.param == "library" or not target.has_own_products

    monkeypatch.setattr(tuning, "uses_library", uses_library)
    _forget()
    yield request.param
    _forget()


@pytest.fixture
def emulated(monkeypatch, emulated_device):
    """Makes the emulator the machine's GPU."""
    monkeypatch.setattr(select, "_gpu", lambda *_: emulated_device)
    return emulated_device


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.emulated),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def cuda(request):
    """A GPU or the emulator, which `device="cuda"` then means."""
    return request.getfixturevalue(request.param)
