"""The guide's ways to multiply give the product. No speed is judged here."""

import sys

import numpy as np
import pytest

from benchmarks import linear
from tests.ops.cases import assert_close, draw, expected


def test_the_host_s_ways():
    a, b = draw((2, 3, 5), (2, 5, 4), dtype=np.float64)
    assert_close(np.array(linear.pure_python(a.tolist(), b.tolist())), expected(a, b), "float64")
    assert_close(linear.broadcasting(a, b), expected(a, b), "float64")


@pytest.mark.skipif(sys.platform != "linux", reason="the tests install NVRTC only on Linux")
def test_the_teaching_kernels_compile():
    from densekit._engines.cuda import jit

    assert "warning" not in jit.compile_source(linear.TEACHING.read_text(), 75)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["naive", "tiled"])
def test_the_teaching_kernels_on_a_ragged_size(name):
    torch = pytest.importorskip("torch")
    a, b = draw((3, 37, 37), (3, 37, 37))
    work = linear.teaching_kernel(name, *(torch.as_tensor(x).cuda() for x in (a, b)))
    assert_close(work().cpu().numpy(), expected(a, b), "float32")
