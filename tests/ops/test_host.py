"""`ops` on the CPU, and its errors."""

import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest

from densekit import DeviceError, ops
from densekit._engines import select
from densekit._math.activations import ACTIVATIONS
from tests.ops.cases import FORMULAS, SHAPES, assert_close, draw, expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_shapes_follow_numpy(shapes, dtype):
    a, b = draw(*shapes, dtype=dtype)
    got = ops.matmul(a, b)
    assert (type(got), got.dtype) == (type(a @ b), dtype)
    assert_close(got, expected(a, b), dtype)
    assert ops.linear(a, b, 1.0, "softmax").shape == got.shape


@pytest.mark.parametrize("activation", FORMULAS)
def test_activations(activation):
    assert FORMULAS.keys() > ACTIVATIONS.keys()
    x, weight, bias = draw((2, 5, 9), (9, 4), (4,))
    got = ops.linear(x, weight, bias, activation)
    assert got.dtype == np.float32
    assert_close(got, expected(x, weight, bias, activation), "float32")


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("float16", "float16", "float16"),
        ("float16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("uint8", "float32", "float32"),
        ("int64", "bool", "float64"),
        (">f4", "float32", "float32"),
    ],
)
def test_the_result_has_the_wider_floating_type(a, b, result):
    got = ops.linear(np.ones((2, 3), a), np.ones((3, 2), b), [0.5, 1.5])
    assert (got.dtype, got.tolist()) == (result, [[3.5, 4.5]] * 2)


def test_precision_sets_the_arithmetic_and_not_the_result_s_type():
    a, b = np.float32([1e8, 1, -1e8]), np.ones(3, np.float32)
    assert repr(ops.matmul(a, b, precision="float64")) == "np.float32(1.0)"
    assert ops.matmul(a, b, device="reference") == 1
    assert repr(ops.matmul([1 + 1e-12], [1], precision="float32")) == "np.float64(1.0)"


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (((2, 3), (4, 5)), r"a has shape \(2, 3\) and b has shape \(4, 5\): the 3 columns of a"),
        (((3,), (4,)), r"\(3,\) and b has shape \(4,\)"),
        (((2, 1, 3), (5, 3, 1)), r"\(2, 1, 3\) and b has shape \(5, 3, 1\).*do not broadcast"),
        (((), (3,)), r"\(\) and b has shape \(3,\).*at least one axis"),
    ],
)
def test_a_mismatch_names_both_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        ops.matmul(*draw(*shapes))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.ones((4, 3))}, ValueError, r"x has shape \(2, 3\) and weight has shape"),
        ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\).*\(2, 4\)"),
        ({"bias": np.ones((5, 2, 4))}, ValueError, r"bias has shape \(5, 2, 4\)"),
        ({"activation": "rellu"}, ValueError, "\"relu\".*not 'rellu'"),
        ({"activation": np.tanh}, ValueError, "activation must be"),
        ({"weight": np.ones((3, 4), complex)}, TypeError, "weight holds complex128"),
        ({"bias": ["a"] * 4}, TypeError, "bias holds"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"precision": "fp8"}, ValueError, "precision must be"),
        ({"precision": "bf16", "device": "cpu"}, ValueError, "only on a GPU"),
        ({"precision": "tf32"}, DeviceError, "needs an NVIDIA GPU"),
        ({"device": "cuda"}, DeviceError, "no NVIDIA driver"),
        ({"device": "cuda:1", "precision": "float32"}, DeviceError, "no NVIDIA driver"),
    ],
)
def test_bad_arguments(no_gpu, change, error, message):
    with pytest.raises(error, match=message):
        ops.linear(**{"x": np.ones((2, 3)), "weight": np.ones((3, 4))} | change)


def test_the_cpu_needs_neither_nvidia_s_packages_nor_a_peer():
    script = (
        "import sys; from densekit import ops; ops.matmul([1], [1]);"
        "assert not {'cuda.bindings', 'nvmath', 'torch', 'jax', 'cupy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


class _OnGpu:
    def __init__(self, ordinal):
        self.__dlpack_device__ = lambda: (2, ordinal)


def test_gpu_arrays_are_never_moved_to_another_device(no_gpu):
    with pytest.raises(ValueError, match="a is on cuda:0, but b is on cuda:1"):
        ops.matmul(_OnGpu(0), _OnGpu(1))
    for device in ("cpu", "cuda:0"):
        with pytest.raises(ValueError, match=f'b is on cuda:1, but device is "{device}"'):
            ops.matmul([1], _OnGpu(1), device=device)
    with pytest.raises(DeviceError, match="no NVIDIA driver"):
        ops.matmul(_OnGpu(0), _OnGpu(0))


def test_an_old_gpu_refuses_what_it_cannot_do(monkeypatch):
    old = Mock(arch=75)
    old.name = "A T4"
    monkeypatch.setattr(select, "_gpu", lambda *_: old)
    with pytest.raises(DeviceError, match='A T4 has no tensor cores for "bf16"'):
        ops.matmul([1.0], [1.0], device="cuda", precision="bf16")
    with pytest.raises(DeviceError, match="A T4 is too old for 16-bit arrays"):
        ops.matmul(np.ones(1, np.float16), [1.0], device="cuda")
