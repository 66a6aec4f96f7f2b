"""Both routes against float64 NumPy, on a GPU and on the emulator."""

from contextlib import closing

import numpy as np
import pytest

from densekit import ops
from densekit._engines.cuda.ops.problem import ALIGNMENT, Operand, Problem
from densekit._engines.cuda.ops.program import Program
from tests.ops.cases import FORMULAS, ROOM, SHAPES, VIEWS, assert_close, draw, expected

_GUARD = 256


def test_shapes_follow_numpy(cuda, route):
    for shapes in SHAPES:
        a, b = draw(*shapes)
        got = ops.matmul(a, b, device="cuda")
        assert (type(got), got.dtype) == (type(a @ b), np.float32)
        assert_close(got, expected(a, b), "tf32")


@pytest.mark.parametrize("precision", ["float64", "float32", "tf32", "bf16"])
def test_precisions(cuda, route, precision):
    """The shape takes more slices than there are stages, and ends inside a tile and a slice."""
    a, b = draw((2, 70, 300), (2, 300, 68), dtype=np.float64)
    got = ops.matmul(a, b, device="cuda", precision=precision)
    assert got.dtype == np.float64
    assert_close(got, expected(a, b), precision)


def test_16_bit_and_integer_arrays(cuda, route):
    x, weight, bias = draw((9, 21), (21, 8), (8,), dtype=np.float16)
    pixels = (x * 4).astype(np.int8)
    for operand in (x, pixels):
        got = ops.linear(operand, weight, bias, "relu", device="cuda")
        assert got.dtype == np.float16
        assert_close(got, expected(operand, weight, bias, "relu"), "fp16")


def test_biases_broadcast(cuda, route):
    for shapes in [
        ((2, 5, 9), (9, 4), (4,)),
        ((2, 5, 9), (9, 4), (5, 1)),
        ((2, 5, 9), (9, 4), ()),
        ((5, 9), (3, 9, 4), (3, 1, 4)),
        ((3, 2, 5, 9), (9, 4), (3, 1, 1, 4)),
        ((3, 2, 5, 9), (9, 4), (2, 5, 1)),
        ((9,), (3, 9, 4), (3, 4)),
        ((3, 5, 9), (9,), (5,)),
        ((5, 0), (0, 4), (4,)),
    ]:
        arrays = draw(*shapes)
        assert_close(ops.linear(*arrays, "relu", device="cuda"), expected(*arrays, "relu"), "tf32")


def test_softmax_of_large_and_wide_rows(cuda, route):
    x, weight, bias = draw((11, 9), (9, 75), (75,))
    got = ops.linear(x, weight, bias + 200, "softmax", device="cuda")
    assert_close(got, expected(x, weight, bias, "softmax"), "tf32")


@pytest.mark.gpu
@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations(route, activation, dtype):
    arrays = draw((2, 35, 9), (9, 41), (41,), dtype=dtype)
    got = ops.linear(*arrays, activation, device="cuda", precision=dtype)
    assert_close(got, expected(*arrays, activation), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float64", "float32", "tf32", "bf16"])
def test_a_layer_in_each_precision(route, precision):
    for outputs in (41, 256):
        arrays = draw((3, 100, 72), (72, outputs), (outputs,))
        got = ops.linear(*arrays, "relu", device="cuda", precision=precision)
        assert got.dtype == np.float32
        assert_close(got, expected(*arrays, "relu"), precision.replace("64", "32"))


@pytest.mark.gpu
def test_whole_numbers_are_multiplied_in_float64():
    a, b = np.arange(12).reshape(3, 4) + 2**40, np.eye(4, 5, dtype=bool)
    got = ops.linear(a, b, np.arange(5, dtype=np.uint8), device="cuda")
    assert (got.dtype, got.tolist()) == (np.float64, (a @ b + np.arange(5)).tolist())


@pytest.mark.filterwarnings("ignore:invalid value")
def test_infinity_and_nan_stay_in_their_rows(cuda, route):
    x, weight, bias = draw((40, 12), (12, 8), (8,))
    x[1, 2], x[3, 4] = np.inf, np.nan
    got = ops.linear(x, weight, bias, "relu", device="cuda", precision="float32")
    np.testing.assert_allclose(got, expected(x, weight, bias, "relu"), atol=1e-5)


def _guarded(device, a, b, precision):
    """Multiplies views in place, in memory that is NaN around them, and checks the guard bands."""
    with closing(device.stream()) as stream:
        operands, pointers, held = [], [], []
        for view in (a, b):
            held.append(device.allocate(view.base.nbytes, ""))
            stream.upload(held[-1].pointer, view.base)
            pointers.append(held[-1].pointer + view.ctypes.data - view.base.ctypes.data)
            strides = tuple(step // view.itemsize for step in view.strides)
            aligned = pointers[-1] % ALIGNMENT == 0
            operands.append(Operand(view.shape, strides, view.dtype.name, aligned))
        out = np.empty_like(a @ b, order="C")
        problem = Problem(*operands, None, "identity", precision, out.shape, out.dtype.name)
        program = Program(device, problem)
        sizes = [out.nbytes, *[program.scratch_bytes] * bool(program.scratch_bytes)]
        written = [device.allocate(size + 2 * _GUARD, "") for size in sizes]
        for memory in written:
            stream.fill(memory.pointer, memory.size, 0xFF)
        program.run(int(stream.handle), *pointers, 0, *(m.pointer + _GUARD for m in written))
        for memory in written:
            raw = stream.download(np.empty(memory.size, np.uint8), memory.pointer)
            assert (raw[:_GUARD] == 0xFF).all()
            assert (raw[-_GUARD:] == 0xFF).all()
        return stream.download(out, written[0].pointer + _GUARD)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "tf32"), ("float16", "fp16")])
def test_strides_and_guard_bands(cuda, route, dtype, precision):
    pairs = [(name, name) for name in VIEWS] + [("transposed", "padded"), ("offset", "transposed")]
    for left, right in pairs[: 3 if dtype == "float16" else None]:
        a = VIEWS[left](np.full(ROOM, np.nan, dtype), 19, 37)
        b = VIEWS[right](np.full(ROOM, np.nan, dtype), 37, 35)
        a[...], b[...] = draw(a.shape, b.shape)
        assert_close(_guarded(cuda, a, b, precision), expected(a, b), precision)


def test_memory_is_given_back(cuda):
    before = cuda.allocated_bytes
    ops.matmul(*draw((3, 1, 5, 9), (2, 9, 4)), device="cuda")
    assert cuda.allocated_bytes <= before


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "tf32", "bf16"])
def test_large_and_lopsided_shapes(route, precision):
    for shapes in [
        ((70_000, 3, 4), (70_000, 4, 2)),
        ((1001, 515), (515, 777)),
        ((8, 3000), (3000, 8)),
        ((40, 128, 128), (40, 128, 128)),
    ]:
        a, b = draw(*shapes)
        got = ops.matmul(a, b, device="cuda", precision=precision)
        assert_close(got, expected(a, b), precision)
        np.testing.assert_array_equal(got, ops.matmul(a, b, device="cuda", precision=precision))


def test_random_layouts(cuda, route):
    """Sides of 1, broadcasting, steps and reversals, in each combination that chance gives."""
    rng = np.random.default_rng(0)

    def view(shape):
        order = rng.permutation(len(shape))
        room = rng.uniform(-1, 1, [2 * shape[axis] + 2 for axis in order]).astype(np.float32)
        cuts = [slice(None, None, rng.choice([1, 1, 1, 2, -1])) for _ in shape]
        return room.transpose(np.argsort(order))[tuple(cuts)][tuple(map(slice, shape))]

    for _ in range(40):
        m, n, k = (int(side) for side in rng.choice([1, 3, 8, 35], 3))
        a, b = (view((*rng.choice([1, 2], 2).tolist(), *sides)) for sides in ((m, k), (k, n)))
        assert_close(_guarded(cuda, a, b, "tf32"), expected(a, b), "tf32")
