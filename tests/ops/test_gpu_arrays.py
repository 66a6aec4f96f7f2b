"""Other libraries' GPU arrays. Each library's tests skip if it is not installed."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

from densekit import ops
from densekit._engines.cuda.ops import libraries
from densekit._ops import dispatch
from tests.ops.cases import ROOM, SHAPES, VIEWS, assert_close, draw, expected

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["torch", "cupy", "jax.numpy"])
def library(request, monkeypatch):
    """Functions that move an array to the GPU, as a type of some name, and back as float32."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        return (
            lambda a, dtype="float32": module.as_tensor(a).cuda().to(getattr(module, dtype)),
            lambda a: a.float().cpu().numpy(),
        )
    down = module.asnumpy if request.param == "cupy" else np.asarray
    return (
        lambda a, dtype="float32": module.asarray(np.asarray(a).astype(dtype)),
        lambda a: down(a).astype(np.float32),
    )


def test_results_belong_to_the_same_library_and_avoid_the_host(library, route, monkeypatch):
    from densekit._engines.cuda.driver import Stream

    up, down = library
    for name in ("upload", "download"):
        monkeypatch.delattr(Stream, name)
    for shapes in SHAPES:
        a, b = draw(*shapes)
        got = ops.matmul(up(a), up(b))
        assert (type(got), got.dtype, got.device) == (type(up(a)), up(a).dtype, up(a).device)
        assert_close(down(got), expected(a, b), "tf32")


@pytest.mark.parametrize(("dtype", "precision"), [("float16", "fp16"), ("bfloat16", "bf16")])
def test_16_bit_arrays(library, route, dtype, precision):
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes")
    up, down = library
    arrays = [up(array, dtype) for array in draw((3, 50, 72), (72, 40), (40,))]
    for activation in ("relu", "softmax"):
        got = ops.linear(*arrays, activation)
        assert got.dtype == arrays[0].dtype
        assert_close(down(got), expected(*map(down, arrays), activation), precision)


def test_views_of_one_shape_are_told_apart(library, route):
    up, down = library
    (room,) = draw(ROOM)
    on_gpu = up(room)
    for name, view in VIEWS.items():
        if name != "reversed" or not hasattr(on_gpu, "data_ptr"):  # PyTorch has no such views
            got = ops.matmul(view(on_gpu, 19, 37), view(on_gpu, 37, 35))
            assert_close(down(got), expected(view(room, 19, 37), view(room, 37, 35)), "tf32")


def test_numpy_weights_join_gpu_inputs(library):
    up, down = library
    x, weight, bias = draw((5, 9), (9, 4), (4,))
    for arrays in ((up(x), weight, bias), (x, up(weight), bias.tolist())):
        got = ops.linear(*arrays, "tanh")
        assert type(got) is type(up(x))
        assert_close(down(got), expected(x, weight, bias, "tanh"), "tf32")


def test_errors(library):
    up, _ = library
    a, b = map(up, draw((2, 3), (4, 5)))
    with pytest.raises(ValueError, match=r"a has shape \(2, 3\) and b has shape \(4, 5\)"):
        ops.matmul(a, b)
    with pytest.raises(ValueError, match='a is on cuda:0, but device is "cpu"'):
        ops.matmul(a, a.T, device="cpu")
    with pytest.raises(ValueError, match="precision must be"):
        ops.matmul(a, a.T, precision="fp8")
    with pytest.raises(TypeError, match="b holds complex64"):
        ops.matmul(a, up(np.ones((3, 2)), "complex64"))


def test_libraries_do_not_mix(torch):
    cupy = pytest.importorskip("cupy")
    with pytest.raises(TypeError, match="cupy and torch"):
        ops.matmul(torch.ones(2, device="cuda"), cupy.ones(2))


def test_parameters_and_host_tensors(torch):
    layer, x = torch.nn.Linear(9, 4).cuda(), torch.rand(5, 9, device="cuda")
    want = layer(x).detach().cpu().numpy()
    got = ops.linear(x, layer.weight.T, layer.bias)
    assert not got.requires_grad
    assert_close(got.cpu().numpy(), want, "tf32")
    assert_close(ops.linear(x.cpu(), layer.weight.T, layer.bias).cpu().numpy(), want, "tf32")
    assert_close(ops.linear(x.cpu(), layer.weight.T.cpu(), layer.bias.cpu()), want, "tf32")


def test_work_keeps_its_place_in_pytorch_s_current_stream(torch, route):
    a = torch.zeros(64, 64, device="cuda")
    ops.matmul(a, a).sum().item()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert ops.matmul(a.fill_(1), a).sum().item() == 64**3


def test_work_keeps_its_place_in_cupy_s_current_stream(route):
    cupy = pytest.importorskip("cupy")
    a, slow = cupy.zeros((64, 64), "float32"), cupy.ones((4096, 4096), "float32")
    ops.matmul(a, a).sum().item()
    with cupy.cuda.Stream(non_blocking=True):
        a[...] = (slow @ slow @ slow)[:64, :64] / 4096**2
        assert ops.matmul(a, a).sum().item() == 64**3


def test_pytorch_can_capture_a_call_in_a_graph(torch, route):
    a, graph = torch.zeros(64, 64, device="cuda"), torch.cuda.CUDAGraph()
    ops.matmul(a, a, precision="bf16")
    with torch.cuda.graph(graph):
        out = ops.matmul(a, a, precision="bf16")
    a.fill_(1)
    graph.replay()
    assert out.sum().item() == 64**3


def test_threads_share_a_program(torch, route):
    x = torch.zeros(8, 8, device="cuda")
    biases = [torch.full((8,), float(i), device="cuda") for i in range(4)]

    def work(bias):
        return torch.stack([ops.linear(x, x, bias) for _ in range(300)]).unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, biases)) == [[0], [1], [2], [3]]


def test_another_context_may_be_current(torch, route):
    from cuda.bindings import driver as cu

    a = torch.ones(8, 8, device="cuda")
    ops.matmul(a, a).zero_()  # the next result takes this memory
    _, other = cu.cuCtxCreate(None, 0, 0)
    try:
        got = ops.matmul(a, a)
        assert int(cu.cuCtxGetCurrent()[1]) == int(other)
    finally:
        cu.cuCtxDestroy(other)
    assert got.sum().item() == 8**3


def test_pytorch_s_public_functions_do_as_well(torch, route, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "_empty_strided_cuda")
    monkeypatch.setattr(libraries, "_open", cache(libraries._open.__wrapped__))
    monkeypatch.setattr(dispatch, "_direct", {})
    a = torch.ones(8, 8, device="cuda")
    assert ops.matmul(a, a, precision="bf16").sum().item() == 8**3


def test_a_result_owns_its_memory(library, gpu):
    up, down = library
    a, b = draw((5, 9), (9, 4))
    before, got = gpu.allocated_bytes, ops.matmul(up(a), up(b))
    ops.matmul(up(-a), up(b))
    assert_close(down(got), expected(a, b), "tf32")
    del got
    gc.collect()
    assert gpu.allocated_bytes <= before
