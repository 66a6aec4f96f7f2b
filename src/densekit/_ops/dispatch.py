"""Sends a product to the CPU or to a GPU.

A small product on a GPU takes less time than checking its arguments does. So everything that
depends only on shapes, strides and types is done once, and looked up on later calls.
"""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from densekit._engines import select
from densekit._engines.base import DeviceError
from densekit._engines.cuda.ops import libraries, staging
from densekit._engines.cuda.ops.problem import Operand, Problem
from densekit._engines.cuda.ops.program import Program
from densekit._ops import host, rules

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Device

_REMEMBERED = 1024  # combinations of shapes, strides, types and options
_OWN_PRECISIONS = {"float64": "float64", "bfloat16": "bf16", "float16": "fp16"}
#: The types of array that have been seen on a GPU, and whose library can be called directly.
_direct: dict[type, libraries.Library] = {}


def compute(
    names: rules.Names,
    a: Any,
    b: Any,
    bias: Any,
    activation: str | None,
    device: str,
    precision: str,
) -> Any:
    library = _direct.get(type(a))
    if (
        library is not None
        and _direct.get(type(b)) is library
        and (bias is None or _direct.get(type(bias)) is library)
    ):
        left, a_pointer = library.look(a)
        right, b_pointer = library.look(b)
        added, bias_pointer = (None, 0) if bias is None else library.look(bias)
        call = _bound(library, names, left, right, added, activation, device, precision)
        if call is not None:
            return call(a_pointer, b_pointer, bias_pointer)
    arrays = [a, b] if bias is None else [a, b, bias]
    return _from_anywhere(names, arrays, rules.activation_name(activation), device, precision)


@lru_cache(_REMEMBERED)
def _bound(
    library: libraries.Library,
    names: rules.Names,
    left: Hashable,
    right: Hashable,
    added: Hashable,
    activation: str | None,
    device: str,
    precision: str,
) -> libraries.Call | None:
    """The call for arrays with these signatures, unless some are on the host."""
    described = [library.describe(one) for one in (left, right, added) if one is not None]
    operands, ordinals = zip(*described, strict=True)
    if None in ordinals:
        return None
    gpu = select.open_gpu(_common_gpu(names, ordinals, device), device, precision)
    return library.bind(
        _program(gpu, names, rules.activation_name(activation), precision, operands)
    )


def _from_anywhere(
    names: rules.Names, arrays: list[Any], activation: str, device: str, precision: str
) -> Any:
    rules.check_precision(precision)
    ordinals = [select.gpu_of(array) for array in arrays]
    on_gpu = [array for array, at in zip(arrays, ordinals, strict=True) if at is not None]
    arrays = [host.as_array(x) if at is None else x for x, at in zip(arrays, ordinals, strict=True)]
    if on_gpu:
        rules.check_types(names, [x if isinstance(x, np.ndarray) else None for x in arrays])
        ordinal = _common_gpu(names, ordinals, device)
    else:
        result = rules.result_of(names, arrays)
        flops = 2 * math.prod(result.shape) * arrays[0].shape[-1]
        real = np.dtype("float64" if result.dtype == "float64" else "float32")
        place, settled = select.resolve(device, precision, real, flops)
        if (chosen := select.gpu_ordinal(place)) is None:
            return host.linear(arrays, activation, settled, result.dtype)
        ordinal = chosen
    gpu = select.open_gpu(ordinal, device, precision)
    if (library := libraries.common_library(on_gpu)) is None:
        return staging.run(gpu, arrays, partial(_program, gpu, names, activation, precision))
    a, b, *biases = arrays = [
        library.upload(x, ordinal) if isinstance(x, np.ndarray) else x for x in arrays
    ]
    _direct.update(dict.fromkeys(map(type, arrays), library))
    return compute(names, a, b, biases[0] if biases else None, activation, device, precision)


def _common_gpu(names: rules.Names, ordinals: Sequence[int | None], device: str) -> int:
    """The GPU that holds the GPU arrays, which must be the one that `device` means."""
    pairs = zip((*names, "bias"), ordinals, strict=False)
    (first, ordinal), *others = [(name, at) for name, at in pairs if at is not None]
    for name, at in others:
        if at != ordinal:
            raise ValueError(f"{first} is on cuda:{ordinal}, but {name} is on cuda:{at}.")
    if device not in ("auto", "cuda") and select.gpu_ordinal(device) != ordinal:
        raise ValueError(
            f'{first} is on cuda:{ordinal}, but device is "{device}". Move the arrays, or use '
            'device="auto".'
        )
    return ordinal


@lru_cache(_REMEMBERED)
def _program(
    gpu: "Device",
    names: rules.Names,
    activation: str,
    precision: str,
    operands: tuple[Operand, ...],
) -> Program:
    rules.check_precision(precision)
    result = rules.result_of(names, operands)
    if precision == "auto":
        precision = _OWN_PRECISIONS.get(result.dtype, "tf32" if gpu.arch >= 80 else "float32")
    if gpu.arch < 80 and any(operand.dtype in ("float16", "bfloat16") for operand in operands):
        raise DeviceError(f"{gpu.name} is too old for 16-bit arrays. Convert them to float32.")
    a, b, *biases = operands
    return Program(gpu, Problem(a, b, next(iter(biases), None), activation, precision, *result))
