"""Times stacks of matrix products, for docs/linear-layer.md. It needs a GPU, PyTorch and CuPy."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from densekit import ops
from densekit._engines import select
from densekit._engines.cuda.ops import tuning
from densekit._engines.cuda.tuning import Shape, Target, ceil_div
from densekit._ops import dispatch

TEACHING = Path(__file__).with_name("teaching.cuh")
SMALL, LARGE = (32, 128, 128), (100, 2048, 2048)
#: The largest relative error that passes.
BOUNDS = {"float32": 1e-5, "tf32": 2e-3, "bf16": 1e-2}
#: Counts, and m, n and k, on both sides of the choice between our kernel and cuBLAS.
ROUTE_SHAPES = [
    *((1, side, side, side) for side in (64, 256, 512, 768, 1024, 255, 511, 1023)),
    *((count, 128, 128, 128) for count in (32, 64, 128, 512)),
    *((1, 64, 64, k) for k in (512, 1024, 2048, 8192)),
    *((count, side, side, side) for count, side in ((1000, 8), (20_000, 8), (2000, 32))),
    (1, 128, 800, 784),
    (1, 1600, 256, 256),
    (1, 16_384, 64, 64),
    (1, 100_000, 10, 54),
    (1, 1, 2048, 2048),
]
Work = Callable[[], Any]


def pure_python(a: list[Any], b: list[Any]) -> list[Any]:
    return [
        [[sum(x * y for x, y in zip(row, c, strict=True)) for c in columns] for row in left]
        for left, right in zip(a, b, strict=True)
        for columns in [list(zip(*right, strict=True))]
    ]


def broadcasting(a: Any, b: Any) -> Any:
    return (a[:, :, :, None] * b[:, None, :, :]).sum(axis=2)


def teaching_kernel(name: str, a: Any, b: Any) -> Work:
    import torch
    from cuda.bindings import driver as cu

    from densekit._engines.cuda.driver import get_device

    device, (count, n, _) = get_device(0), a.shape
    (kernel,) = device.kernels([(TEACHING.read_text(), name, 0)])
    # densekit's own kernels give up most of the L1 cache for shared memory. These keep it.
    carveout = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
    device.call(cu.cuFuncSetAttribute, kernel, carveout, -1)
    launch = device.launcher(kernel, count * ceil_div(n, 16) ** 2, 0, 3, [n])

    def work() -> Any:
        out = torch.empty_like(a)
        launch(torch._C._cuda_getCurrentRawStream(0), a.data_ptr(), b.data_ptr(), out.data_ptr())
        return out

    return work


def by_route(a: Any, b: Any, precision: str, *, library: bool) -> Work:
    """What `ops.matmul` runs once it has looked its arguments up, with the route forced."""
    ops.matmul(a, b, precision=precision)
    arrays = dispatch._direct[type(a)]
    (left, p), (right, q) = arrays.look(a), arrays.look(b)
    with (
        mock.patch.object(tuning, "uses_library", return_value=library),
        mock.patch.object(dispatch, "_program", dispatch._program.__wrapped__),
    ):
        call = dispatch._bound.__wrapped__(
            arrays, ("a", "b"), left, right, None, None, "auto", precision
        )
    return partial(call, p, q, 0)


@contextmanager
def operands(precision: str, *shapes: tuple[int, ...]) -> Iterator[list[Any]]:
    """Random tensors on the GPU, with PyTorch set to multiply them in that precision."""
    import torch

    torch.manual_seed(0)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        yield [torch.randn(shape, device="cuda").to(dtype) for shape in shapes]
    finally:
        torch.set_float32_matmul_precision("highest")


def checked(name: str, result: Any, want: Any, precision: str) -> float:
    """The relative error of a result, which must be within the precision's bound."""
    import torch

    error = float((torch.as_tensor(result, device="cuda") - want).norm() / want.norm())
    if not error < BOUNDS[precision]:
        raise SystemExit(f"{name} is wrong in {precision}: its relative error is {error:.1e}.")
    return error


def in_turns(works: dict[str, Work], calls: int, repeats: int) -> dict[str, float]:
    """Microseconds a call, over `calls` in a row and the wait for the last: the median."""
    import torch

    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats + 1):
        for name, work in works.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: 1e6 * statistics.median(times[1:]) for name, times in seconds.items()}


def without_python(works: dict[str, Work], calls: int = 100) -> dict[str, float]:
    """Microseconds a call when a CUDA graph replays them, so that only the GPU's time counts."""
    import torch

    graphs, stream = {name: torch.cuda.CUDAGraph() for name in works}, torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for name, work in works.items():
            work()
            graphs[name].capture_begin()
            for _ in range(calls):
                work()
            graphs[name].capture_end()
    replays = in_turns({name: graph.replay for name, graph in graphs.items()}, 3, 5)
    return {name: micros / calls for name, micros in replays.items()}


def small() -> None:
    """32 products of 128 x 128, from pure Python up."""
    import torch

    print("| Method | Precision | us a call | One call, awaited | GPU alone | Error |")
    print("|---|---|--:|--:|--:|--:|")
    for precision in BOUNDS:
        with operands(precision, SMALL, SMALL) as (a, b):
            want, works = a.double() @ b.double(), {}
            if precision == "float32":
                _on_the_host(a.cpu().numpy(), b.cpu().numpy(), want)
                works["Naive kernel"] = teaching_kernel("naive", a, b)
                works["Tiled kernel"] = teaching_kernel("tiled", a, b)
            works |= {
                "Tensor-core kernel": by_route(a, b, precision, library=False),
                "cuBLAS": by_route(a, b, precision, library=True),
                "`ops.matmul`": partial(ops.matmul, a, b, precision=precision),
                "`torch.bmm`": partial(torch.bmm, a, b),
                "`torch.matmul`": partial(torch.matmul, a, b),
            }
            errors = {name: checked(name, work(), want, precision) for name, work in works.items()}
            columns = in_turns(works, 200, 51), in_turns(works, 1, 501), without_python(works)
            for name, error in errors.items():
                times = " | ".join(f"{column[name]:.1f}" for column in columns)
                print(f"| {name} | {precision} | {times} | {error:.0e} |")


def _on_the_host(a: Any, b: Any, want: Any) -> None:
    for name, precision, work, repeats in [
        ("Pure Python", "float64", partial(pure_python, a.tolist(), b.tolist()), 1),
        ("NumPy broadcasting", "float32", partial(broadcasting, a, b), 5),
        ("`numpy.matmul`", "float32", partial(np.matmul, a, b), 25),
    ]:
        seconds = []
        for _ in range(repeats):
            start = time.perf_counter()
            result = work()
            seconds.append(time.perf_counter() - start)
        error = checked(name, np.asarray(result), want, "float32")
        print(
            f"| {name} | {precision} | {1e6 * statistics.median(seconds):,.0f} | | | {error:.0e} |"
        )


def large() -> None:
    """100 products of 2048 x 2048, beside PyTorch and CuPy."""
    import cupy
    import torch

    print("| Method | Precision | ms a call | TFLOP/s | Error |\n|---|---|--:|--:|--:|")
    flops = 2 * LARGE[0] * LARGE[1] ** 3
    for precision in BOUNDS:
        with operands(precision, LARGE, LARGE) as (a, b):
            works = {
                "`ops.matmul`": partial(ops.matmul, a, b, precision=precision),
                "`torch.bmm`": partial(torch.bmm, a, b),
            }
            if precision == "float32":
                works["`cupy.matmul`"] = partial(cupy.matmul, *map(cupy.from_dlpack, (a, b)))
            want = a.double() @ b.double()
            errors = {name: checked(name, work(), want, precision) for name, work in works.items()}
            for name, micros in in_turns(works, 3, 9).items():
                figures = f"{micros / 1e3:.2f} | {flops / micros / 1e6:.0f} | {errors[name]:.0e}"
                print(f"| {name} | {precision} | {figures} |")


def routes() -> None:
    """Both routes on many shapes, and which of them `ops.matmul` takes."""
    from densekit._engines.cuda.driver import get_device

    gpu = get_device(0)
    print("| Count, m, n, k | Precision | Kernel | cuBLAS | Their GPU time | Chosen | Over best |")
    print("|---|---|--:|--:|--:|---|--:|")
    for precision in BOUNDS:
        target = Target(gpu.arch, gpu.sms, gpu.shared_bytes, precision)
        for count, m, n, k in ROUTE_SHAPES:
            with operands(precision, (count, m, k), (count, k, n)) as (a, b):
                works = {
                    name: by_route(a, b, precision, library=name == "cuBLAS")
                    for name in ("kernel", "cuBLAS")
                }
                for name, work in works.items():
                    checked(name, work(), a.double() @ b.double(), precision)
                times, alone = in_turns(works, 50, 11), without_python(works, 20)
            aligned = all(side * a.element_size() % 16 == 0 for side in (n, k))
            library = tuning.uses_library(count, Shape(m, n, k), target, aligned=aligned)
            chosen = "cuBLAS" if library else "kernel"
            print(
                f"| {count}, {m}, {n}, {k} | {precision} | {times['kernel']:.1f} | "
                f"{times['cuBLAS']:.1f} | {alone['kernel']:.1f}, {alone['cuBLAS']:.1f} | "
                f"{chosen} | {times[chosen] / min(times.values()):.2f} |"
            )


if __name__ == "__main__":
    parts = {"small": small, "large": large, "routes": routes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts), help="by default, small and large")
    part = parser.parse_args().part
    if reason := select.why_no_gpu():
        parser.error(f"it needs an NVIDIA GPU, but {reason}")
    print(select.describe_gpus()[0])
    for name in [part] if part else ["small", "large"]:
        print(f"\n{parts[name].__doc__}\n")
        parts[name]()
