import os
import signal
from pathlib import Path

import pytest

from densekit._engines import select
from tests import emulator


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if there is no usable GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and (reason := select.why_no_gpu()):
        raise pytest.UsageError(f"--require-gpu: {reason}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := select.why_no_gpu()):
        pytest.skip(reason)
    if item.get_closest_marker("emulated") and not emulator.USABLE:
        pytest.skip("the kernel emulator needs g++ on x86-64 Linux")


@pytest.fixture(scope="session")
def emulated_device(tmp_path_factory):
    return emulator.Device(tmp_path_factory.mktemp("emulator"))


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(select, "why_no_gpu", lambda ordinal=0: "no NVIDIA driver is installed.")


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("DENSEKIT_DATA")
    if not folder or not Path(folder, "mnist").is_dir():
        pytest.skip("DENSEKIT_DATA does not name a folder that holds mnist/")
    return Path(folder)


@pytest.fixture
def gpu():
    from densekit._engines.cuda.driver import get_device

    return get_device(0)


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_is_heard():
    """A shell's background job starts with Ctrl-C ignored, and the tests of it would never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
