"""Chooses an engine for a device, a precision and a size of job."""

import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

from densekit._engines.base import DeviceError, Engine
from densekit._engines.cpu import builds
from densekit._engines.cpu.engine import NativeEngine
from densekit._engines.reference.engine import ReferenceEngine
from densekit._plan.inputs import DeviceArray
from densekit._plan.network import Architecture

PRECISIONS = ("auto", "float64", "float32", "tf32", "bf16")
GPU_PRECISIONS = ("tf32", "bf16")
_DLPACK_GPU_KINDS = (2, 13)  # device memory, managed memory
_DRIVER = "densekit._engines.cuda.driver"
_NO_EXTRA = 'the "cuda" extra is not installed (pip install "densekit[cuda]").'
#: `device="auto"` takes a GPU for more arithmetic than this: about what one CPU core does in the
#: time that CUDA needs to start.
_WORTH_STARTING = 1e11
#: The same for a prediction, in a process that has already started CUDA.
_WORTH_CALLING = 2e8
_turn: ContextVar[int] = ContextVar("turn", default=0)


def gpu_ordinal(device: str) -> int | None:
    """The number of the GPU that `device` names, if it names one."""
    match = re.fullmatch(r"auto|cpu|reference|(cuda)(?::([0-9]+))?", device)
    if match is None:
        raise ValueError(
            f'device must be "auto", "cpu", "cuda", "cuda:N" or "reference", not {device!r}.'
        )
    return int(match[2] or 0) if match[1] else None


def why_no_gpu(ordinal: int = 0) -> str | None:
    """Why that GPU cannot be used, or None if it can."""
    try:
        from densekit._engines.cuda import driver, jit
    except ImportError:
        return _NO_EXTRA
    try:
        driver.get_device(ordinal)
    except DeviceError as error:
        return str(error)
    try:
        jit.compiler_version()
    except RuntimeError:
        return _NO_EXTRA
    return None if _has_nvmath() else _NO_EXTRA


@cache
def _has_nvmath() -> bool:
    return importlib.util.find_spec("nvmath") is not None


def gpu_count() -> int:
    if why_no_gpu():
        return 0
    from densekit._engines.cuda.driver import device_count

    return device_count()


@contextmanager
def taking_gpu(turn: int) -> Iterator[None]:
    """Within it, "auto" and "cuda" mean that GPU, counting round them again after the last."""
    token = _turn.set(turn)
    try:
        yield
    finally:
        _turn.reset(token)


def _has_started() -> bool:
    # Another thread may be in the middle of importing the driver.
    return getattr(sys.modules.get(_DRIVER), "has_started", bool)()


def resolve(
    device: str, precision: str, dtype: np.dtype[Any], flops: float, *, predicting: bool = False
) -> tuple[str, str]:
    """Settles "auto" in a device and a precision, for `flops` of work on data of type `dtype`."""
    ordinal = gpu_ordinal(device)
    if device == "auto":
        started = predicting and _has_started()
        large = flops > (_WORTH_CALLING if started else _WORTH_STARTING)
        if precision in GPU_PRECISIONS and (reason := why_no_gpu()):
            raise DeviceError(f'precision="{precision}" needs an NVIDIA GPU, but {reason}')
        if precision in GPU_PRECISIONS or (large and why_no_gpu() is None):
            ordinal = 0
    if ordinal is not None:
        if ":" not in device and _turn.get():
            ordinal = _turn.get() % max(1, gpu_count())
        if precision == "auto":
            precision = "tf32" if _gpu(ordinal, device).arch >= 80 else "float32"
        return f"cuda:{ordinal}", precision
    if precision in GPU_PRECISIONS:
        raise ValueError(
            f'precision="{precision}" runs only on a GPU, not on device="{device}". '
            'Use "float32" or "float64".'
        )
    if precision == "auto":
        precision = "float64" if device == "reference" else dtype.name
    return ("cpu" if device == "auto" else device), precision


def open_engine(network: Architecture, device: str, precision: str) -> Engine:
    """An engine for a device and a precision that `resolve` has settled."""
    ordinal = gpu_ordinal(device)
    if ordinal is None:
        native = device == "cpu" and builds.why_missing() is None
        return (NativeEngine if native else ReferenceEngine)(network, precision)
    gpu = open_gpu(ordinal, device, precision)
    from densekit._engines.cuda.engine import CudaEngine

    return CudaEngine(network, precision, gpu)


def open_gpu(ordinal: int, device: str, precision: str) -> Any:
    """The `Device` of that number, which `device` led to, if it can multiply in `precision`."""
    gpu = _gpu(ordinal, device)
    if precision in GPU_PRECISIONS and gpu.arch < 80:
        raise DeviceError(f'{gpu.name} has no tensor cores for "{precision}". Use "float32".')
    return gpu


def gpu_of(array: Any) -> int | None:
    """The number of the GPU whose memory holds `array`, if one does."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, ordinal = array.__dlpack_device__()
    return ordinal if kind in _DLPACK_GPU_KINDS else None


def borrow(array: Any, name: str) -> DeviceArray | None:
    """A view of `array`, if that is in a GPU's memory."""
    if (ordinal := gpu_of(array)) is None:
        return None
    _gpu(ordinal, f"cuda:{ordinal}")
    from densekit._engines.cuda.dlpack import BorrowedArray

    return BorrowedArray(array, ordinal, name)


def describe_gpus() -> list[str]:
    """A line for each GPU. Call it only if `why_no_gpu` has no objection."""
    from densekit._engines.cuda.driver import device_count

    lines = []
    for ordinal in range(device_count()):
        if (text := why_no_gpu(ordinal)) is None:
            gpu = _gpu(ordinal, "cuda")
            text = f"{gpu.name}, sm_{gpu.arch}, {gpu.sms} SMs, {gpu.total_bytes / 2**30:.0f} GiB"
        lines.append(f"cuda:{ordinal}: {text}")
    return lines


def _gpu(ordinal: int, asked: str) -> Any:
    if reason := why_no_gpu(ordinal):
        raise DeviceError(f'device="{asked}" cannot be used: {reason}')
    from densekit._engines.cuda.driver import get_device

    return get_device(ordinal)
