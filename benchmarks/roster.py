"""Who can be timed, and the options that choose among them."""

import argparse
import importlib.util
import os
from collections.abc import Sequence

from benchmarks import contenders as networks
from benchmarks.workloads import GibbsWorkload, Workload

#: For each contender: the modules that it needs, its function, and that one's other arguments.
_CONTENDERS = {
    "densekit": (("densekit",), "densekit_fit", {}),
    "sequential": (("densekit",), "sequential_fit", {}),
    "products": (("numpy",), "products_alone", {}),
    "jax": (("jax", "optax"), "jax_fit", {}),
    "torch-tuned": (("torch",), "torch_fit", {"tuned": True}),
    "torch": (("torch",), "torch_fit", {}),
    "sklearn": (("sklearn",), "sklearn_fit", {}),
}
#: Timed beside densekit's estimator, but in no ratio.
YARDSTICKS = ("sequential", "products")
PEERS = ("jax", "torch-tuned", "torch", "sklearn")
_NOT_ON = {"cpu": "torch-tuned", "cuda": "products"}


def make_fit(contender: str, workload: Workload, device: str) -> networks.Fit:
    _, name, arguments = _CONTENDERS[contender]
    module = networks
    if isinstance(workload, GibbsWorkload):
        from benchmarks import gibbs as module  # SciPy would slow a fresh process's start
    return getattr(module, name)(workload, device, **arguments)


def add_options(parser: argparse.ArgumentParser, others: Sequence[str]) -> None:
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], help="by default cuda, if there is one"
    )
    parser.add_argument("--peers", nargs="*", choices=others, default=others)
    parser.add_argument("--repeats", type=int, default=5)


def chosen(options: argparse.Namespace) -> tuple[str, list[str]]:
    """The device, and those of the contenders asked for that are installed and run on it."""
    from densekit._engines.select import why_no_gpu

    device = options.device or ("cpu" if why_no_gpu() else "cuda")
    os.environ.pop("OPENBLAS_CORETYPE", None)  # so that the workers' BLAS picks its best kernels
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    return device, [
        contender
        for contender in ("densekit", *options.peers)
        if all(map(importlib.util.find_spec, _CONTENDERS[contender][0]))
        and contender != _NOT_ON[device]
    ]


def confine(device: str, threads: int | None) -> None:
    """Sets up a contender's process, before it imports its library."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    if threads:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
