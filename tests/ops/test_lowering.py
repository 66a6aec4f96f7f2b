"""Which steps a product takes, and that their kernels compile. No GPU is needed."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from densekit._engines.cuda.ops import tuning
from densekit._engines.cuda.ops.lowering import Lowering
from densekit._engines.cuda.ops.problem import Operand, Problem, packed_strides
from densekit._engines.cuda.ops.steps import Launch
from densekit._engines.cuda.tuning import Shape, Target

SHARED_KIB = {75: 64, 80: 163, 90: 227, 120: 99}


def target(precision, arch=90):
    return Target(arch, 132, SHARED_KIB[arch] << 10, precision)


def lower(a, b, bias=None, activation="identity", *, precision="tf32", dtype="float32", arch=90):
    """Each operand is a shape, or a shape and strides."""

    def operand(given):
        shape, strides = given if isinstance(given[0], tuple) else (given, packed_strides(given))
        return Operand(shape, strides, dtype)

    a, b = operand(a), operand(b)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    problem = Problem(a, b, bias and operand(bias), activation, precision, shape, dtype)
    return Lowering(problem, target(precision, arch)).steps


def names(steps):
    return [
        re.search(r"(\w+)<Config>", step.source)[1] if isinstance(step, Launch) else "cuBLAS"
        for step in steps
    ]


@pytest.mark.parametrize(
    ("count", "shape", "precision", "library"),
    [
        (1, (1, 1, 1), "tf32", False),
        (32, (128, 128, 128), "float32", False),
        (32, (128, 128, 128), "bf16", False),
        (1, (256, 128, 54), "tf32", False),
        (1, (8, 8, 100_000), "tf32", True),
        (1, (4096, 4096, 4096), "bf16", True),
        (100, (2048, 2048, 2048), "float32", True),
        (1, (8, 8, 8), "float64", True),
    ],
)
def test_our_kernel_takes_short_products_and_cublas_long_ones(count, shape, precision, library):
    for aligned in (True, False):
        chosen = tuning.uses_library(count, Shape(*shape), target(precision), aligned=aligned)
        assert chosen == library
    assert tuning.uses_library(count, Shape(*shape), target(precision, 75), aligned=True)


def test_small_tiles_are_for_products_that_would_leave_sms_idle():
    assert tuning.choose_tile(1, Shape(128, 128, 128), target("tf32")) == 32
    assert tuning.choose_tile(32, Shape(128, 128, 128), target("tf32")) == 64


def test_a_small_layer_is_one_kernel_whatever_its_strides():
    assert names(lower(((3, 9, 7), (-200, 2, 20)), (7, 5), (5,), "gelu")) == ["Matmul"]


def test_cublas_reads_transposes_in_place_and_gets_copies_of_what_it_cannot_read():
    square = (4096, 4096)
    assert names(lower((square, (1, 4096)), square)) == ["cuBLAS"]
    assert names(lower((square, (8192, 2)), square)) == ["Pack", "cuBLAS"]
    assert names(lower(square, square, (4096,))) == ["cuBLAS"]
    assert names(lower(square, square, (4096,), "tanh")) == ["cuBLAS", "Finish"]


def test_matrices_that_share_their_weights_make_one_product():
    (call,) = lower((8, 50, 100, 1024), (1024, 1024))
    assert (call.a.matrices.size, call.a.rows.size) == (1, 40_000)


def test_a_shared_operand_is_converted_once():
    pack, *_ = lower((64, 48), (100, 48, 32), precision="bf16")
    assert pack.numbers[:2] == (64, 48)


def test_a_new_shape_needs_no_new_kernel():
    assert lower((5, 12), (12, 8))[0].source == lower((3, 20, 44), (3, 44, 16))[0].source


@pytest.mark.skipif(sys.platform != "linux", reason="the tests install NVRTC only on Linux")
@pytest.mark.parametrize(
    ("arch", "precision"), [(75, "float32"), (80, "tf32"), (90, "float32"), (120, "bf16")]
)
def test_every_kernel_compiles_fits_and_spills_nothing(arch, precision):
    from densekit._engines.cuda import jit

    options = {"precision": precision, "arch": arch}
    steps = [
        *lower((32, 128, 128), (32, 128, 128), **options),
        *lower(((32, 127, 65), (9000, 1, 127)), (32, 65, 99), (99,), "softmax", **options),
        *lower((4096, 4096), (4096, 4096), (4096,), "gelu", dtype="float64", **options),
    ]
    kinds = {"Pack", "Finish", "SoftmaxRows", "cuBLAS"} | ({"Matmul"} if arch >= 80 else set())
    assert set(names(steps)) == kinds
    launches = {step.source: step for step in steps if isinstance(step, Launch)}
    assert max(step.shared_bytes for step in launches.values()) <= SHARED_KIB[arch] << 10
    with ThreadPoolExecutor(jit.compile_threads()) as pool:
        for code, report in pool.map(lambda source: jit.compile_source(source, arch), launches):
            assert code.startswith(b"\x7fELF")
            assert "warning" not in report
            assert " 0 bytes stack frame, 0 bytes spill stores" in report
