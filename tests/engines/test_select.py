import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import densekit as dk
from densekit._engines import cuda, select

F32, F64 = np.dtype("float32"), np.dtype("float64")


@pytest.fixture
def a_gpu(monkeypatch):
    monkeypatch.setattr(select, "why_no_gpu", lambda ordinal=0: None)
    monkeypatch.setattr(select, "_gpu", lambda *_: SimpleNamespace(arch=90))


def test_auto_weighs_the_job(a_gpu):
    digits = 6 * 7510 * 1797 * 200
    assert select.resolve("auto", "auto", F64, digits) == ("cpu", "float64")
    assert select.resolve("auto", "auto", F32, digits) == ("cpu", "float32")
    assert select.resolve("auto", "auto", F64, 1e12) == ("cuda:0", "tf32")
    assert select.resolve("auto", "bf16", F64, 1) == ("cuda:0", "bf16")
    assert select.resolve("cuda:1", "float64", F32, 1) == ("cuda:1", "float64")
    assert select.resolve("reference", "auto", F32, 1e12) == ("reference", "float64")


def test_a_small_job_never_looks_for_a_gpu(monkeypatch):
    monkeypatch.setattr(select, "why_no_gpu", lambda *_: pytest.fail("CUDA was started"))
    assert select.resolve("auto", "auto", F32, 1e10) == ("cpu", "float32")


def test_with_no_gpu_auto_takes_the_cpu_and_the_rest_are_errors(no_gpu):
    assert select.resolve("auto", "auto", F32, 1e15) == ("cpu", "float32")
    with pytest.raises(dk.DeviceError, match='device="cuda" cannot be used: no NVIDIA driver'):
        dk.MLPRegressor(device="cuda").fit([[1.0]], [1.0])
    with pytest.raises(dk.DeviceError, match='precision="tf32" needs an NVIDIA GPU'):
        select.resolve("auto", "tf32", F32, 1)
    with pytest.raises(ValueError, match="runs only on a GPU"):
        select.resolve("cpu", "bf16", F32, 1)
    with pytest.raises(ValueError, match="device must be .* not 'gpu'"):
        select.resolve("gpu", "auto", F32, 1)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delattr(cuda, "driver", raising=False)
    monkeypatch.setitem(sys.modules, "densekit._engines.cuda.driver", None)
    with pytest.raises(dk.DeviceError, match='the "cuda" extra is not installed'):
        dk.MLPRegressor(device="cuda").fit([[1.0]], [1.0])


@pytest.mark.gpu
def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(dk.DeviceError, match="there is no GPU 99"):
        dk.MLPRegressor(device="cuda:99").fit([[1.0]], [1.0])


@pytest.mark.gpu
def test_in_a_forked_child_auto_takes_the_cpu_and_cuda_says_why_not(monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: -1)
    assert select.resolve("auto", "auto", F32, 1e15) == ("cpu", "float32")
    with pytest.raises(dk.DeviceError, match="before this process was forked"):
        select.resolve("cuda", "auto", F32, 1)
