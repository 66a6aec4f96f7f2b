"""Turns a product into steps: any copies that it needs, the product itself, and what follows."""

import math
from collections.abc import Sequence

from densekit._engines.cuda.ops import steps, tuning
from densekit._engines.cuda.ops.problem import (
    ALIGNMENT,
    ELEMENTS,
    OPERAND_TYPES,
    Operand,
    Problem,
    sums_type,
)
from densekit._engines.cuda.ops.stacks import Axis, Stack, broadcast, merged, runs_along
from densekit._engines.cuda.tuning import Shape, Target, padded

_ONE = Axis(1, 0)
_MOST_ROWS = 2**31 - 1  # in one of cuBLAS's matrices


class Lowering:
    """The `steps` of a problem, and the bytes of the `temporaries` that they use."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.steps: list[steps.Step] = []
        self.temporaries: list[int] = []
        self._target = target
        if not (size := math.prod(problem.shape)):
            return
        if problem.activation != "softmax":
            self._product(problem, problem.activation)
            return
        self._product(problem, "identity")
        width = math.prod(problem.shape[-1:])
        self.steps.append(steps.softmax(size // width, width, problem.dtype, target))

    def _product(self, problem: Problem, activation: str) -> None:
        target, k = self._target, problem.a.shape[-1]
        a_axes, b_axes, bias_axes = _matrix_axes(problem)
        count = math.prod(axis.size for axis in a_axes[:-2])
        m, n = a_axes[-2].size, b_axes[-1].size
        bias = problem.bias and self._stack(steps.BIAS, problem.bias, bias_axes, problem.bias.dtype)
        if k == 0:
            out = _packed(steps.OUT, problem.dtype, count, m, n, n)
            self.steps.append(steps.finish(None, bias, activation, out, target))
            return
        dtype = OPERAND_TYPES[target.precision]
        a = self._stack(steps.A, problem.a, a_axes, dtype)
        b = self._stack(steps.B, problem.b, b_axes, dtype)

        # Matrices that share their weights make one tall product.
        tall_a, tall_bias = a.folded(), bias and bias.folded()
        if not b.matrices.stride and tall_a and (tall_bias or not bias) and count * m <= _MOST_ROWS:
            a, b, bias, count, m = tall_a, b._replace(matrices=_ONE), tall_bias, 1, count * m

        out = _packed(steps.OUT, problem.dtype, count, m, n, n)
        aligned = a.alignment == b.alignment == ALIGNMENT
        if tuning.uses_library(count, Shape(m, n, k), target, aligned=aligned):
            self._by_library(self._for_library(a), self._for_library(b), bias, activation, out)
        else:
            self.steps.append(steps.matmul(a, b, bias, activation, out, target))

    def _by_library(
        self, a: Stack, b: Stack, bias: Stack | None, activation: str, out: Stack
    ) -> None:
        sums, precision = out, self._target.precision
        if out.dtype not in (a.dtype, sums_type(a.dtype)):
            count, m, n = out.matrices.size, out.rows.size, out.columns.size
            sums = self._temporary(sums_type(a.dtype), count, m, n, n)
        if bias and sums is out and activation in ("identity", "relu") and _is_row(bias, out):
            self.steps.append(steps.LibraryCall(a, b, out, precision, bias, activation == "relu"))
            return
        self.steps.append(steps.LibraryCall(a, b, sums, precision, None, False))
        if bias or activation != "identity" or sums is not out:
            self.steps.append(steps.finish(sums, bias, activation, out, self._target))

    def _stack(self, slot: int, operand: Operand, axes: Sequence[Axis], dtype: str) -> Stack:
        """The operand where it is or, if its type or the spacing of its matrices is off, a copy."""
        matrices, *others = merged(axes[:-2])
        if others or operand.dtype != dtype:
            return self._copy(slot, operand.dtype, axes, dtype)
        return Stack(slot, dtype, operand.aligned, matrices, *axes[-2:])

    def _for_library(self, stack: Stack) -> Stack:
        if stack.ld is not None and stack.matrices.stride >= 0:
            return stack
        axes = stack.matrices, stack.rows, stack.columns
        return self._copy(stack.slot, stack.dtype, axes, stack.dtype)

    def _copy(self, slot: int, source: str, axes: Sequence[Axis], dtype: str) -> Stack:
        """A copy with aligned lines, which run the same way as the source's."""
        *batch, rows, columns = axes
        count = math.prod(axis.size for axis in batch)
        shared = not any(axis.stride for axis in batch)
        repeats_row = slot == steps.BIAS and not rows.stride
        by_rows = repeats_row or runs_along(columns, rows)
        lines, line = (_ONE if repeats_row else rows, columns) if by_rows else (columns, rows)
        ld = padded(line.size, ALIGNMENT // ELEMENTS[dtype].size)
        copy = self._temporary(dtype, 1 if shared else count, lines.size, line.size, ld)
        leading = merged([lines] if shared else [*batch, lines])
        self.steps.append(steps.pack(slot, source, leading, line, copy, self._target))
        down, across = ((0 if repeats_row else ld), 1) if by_rows else (1, ld)
        return copy._replace(
            matrices=Axis(count, copy.matrices.stride),
            rows=Axis(rows.size, down),
            columns=Axis(columns.size, across),
        )

    def _temporary(self, dtype: str, count: int, rows: int, columns: int, ld: int) -> Stack:
        self.temporaries.append(count * rows * ld * ELEMENTS[dtype].size)
        return _packed(steps.OUT + len(self.temporaries), dtype, count, rows, columns, ld)


def _matrix_axes(problem: Problem) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """The axes of a, b and the bias: the result's leading axes, then a matrix's two."""
    a, b, shape = problem.a, problem.b, problem.shape
    batch = shape[: max(len(a.shape), len(b.shape), 2) - 2]
    bias = broadcast(problem.bias or Operand((), (), problem.dtype), shape)
    if len(b.shape) == 1:
        b = b._replace(shape=(*b.shape, 1), strides=(*b.strides, 0))
        bias.append(_ONE)
    if len(a.shape) == 1:
        a = a._replace(shape=(1, *a.shape), strides=(0, *a.strides))
        bias.insert(-1, _ONE)
    return broadcast(a, (*batch, *a.shape[-2:])), broadcast(b, (*batch, *b.shape[-2:])), bias


def _packed(slot: int, dtype: str, count: int, rows: int, columns: int, ld: int) -> Stack:
    matrices = Axis(count, rows * ld if count > 1 else 0)
    return Stack(slot, dtype, True, matrices, Axis(rows, ld), Axis(columns, 1))


def _is_row(bias: Stack, out: Stack) -> bool:
    """Whether cuBLAS can add the bias itself."""
    plain = bias.strides == (0, 0, 1) and bias.aligned and bias.dtype == out.dtype
    return plain and out.matrices.size == 1 and out.rows.size > 1
