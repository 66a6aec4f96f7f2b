"""Checks the arguments of a product, and works out its result's shape and type."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from densekit._engines.cuda.ops.problem import ELEMENTS
from densekit._engines.select import PRECISIONS
from densekit._math.activations import ACTIVATIONS, ALIASES

#: What the caller's function calls its two matrices.
Names = tuple[str, str]


class Described(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> object: ...


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {_listed(PRECISIONS)}, not {precision!r}.")


def activation_name(activation: str | None) -> str:
    """A key of `ACTIVATIONS`, or "softmax"."""
    known = [*ACTIVATIONS, *ALIASES, "softmax"]
    if activation is not None and activation not in known:
        raise ValueError(f"activation must be None or one of {_listed(known)}, not {activation!r}.")
    return "identity" if activation is None else ALIASES.get(activation, str(activation))


def check_types(names: Names, operands: Sequence[Described | None]) -> None:
    for name, operand in zip((*names, "bias"), operands, strict=False):
        if operand is not None and str(operand.dtype) not in ELEMENTS:
            raise TypeError(
                f"{name} holds {operand.dtype}. Convert it to float64, float32 or another type "
                "of real number."
            )


def result_of(names: Names, operands: Sequence[Described]) -> Result:
    """`operands` are the two matrices, and then the bias if there is one."""
    check_types(names, operands)
    a, b, *biases = operands
    shape = _product_shape(names, a.shape, b.shape)
    for bias in biases:
        if _broadcast(bias.shape, shape) != shape:
            raise ValueError(
                f"bias has shape {bias.shape}, which does not broadcast to the result's, {shape}."
            )
    return Result(shape, _wider(str(a.dtype), str(b.dtype)))


def _product_shape(names: Names, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    both = f"{names[0]} has shape {a} and {names[1]} has shape {b}"
    if not a or not b:
        raise ValueError(f"{both}, but a matrix product needs at least one axis in each.")
    if a[-1] != (depth := b[-2:][0]):
        raise ValueError(
            f"{both}: the {a[-1]} columns of {names[0]} do not match the {depth} rows of "
            f"{names[1]}."
        )
    if (batch := _broadcast(a[:-2], b[:-2])) is None:
        raise ValueError(f"{both}: their leading axes, {a[:-2]} and {b[:-2]}, do not broadcast.")
    return (*batch, *a[-2:-1], *b[1:][-1:])


def _broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        return None


def _wider(a: str, b: str) -> str:
    floats = {name for name in (a, b) if "float" in name}
    if len(floats) == 1:
        return floats.pop()
    return "float64" if not floats or "float64" in floats else "float32"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)
