"""Sees an array of any number of axes as a stack of equally spaced matrices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from densekit._engines.cuda.ops.problem import ALIGNMENT, ELEMENTS, Operand


class Axis(NamedTuple):
    size: int
    stride: int


class Stack(NamedTuple):
    """Matrices at the address in `slot`. An axis that is broadcast has a stride of 0."""

    slot: int
    dtype: str
    aligned: bool
    matrices: Axis
    rows: Axis
    columns: Axis

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.matrices.stride, self.rows.stride, self.columns.stride

    @property
    def by_rows(self) -> bool:
        return runs_along(self.columns, self.rows)

    @property
    def ld(self) -> int | None:
        """The distance between lines, if they are contiguous, in order and do not overlap."""
        along, across = (self.columns, self.rows) if self.by_rows else (self.rows, self.columns)
        if along.size > 1 and along.stride != 1:
            return None
        if across.size == 1:
            return along.size
        return across.stride if across.stride >= along.size else None

    @property
    def alignment(self) -> int:
        """The bytes, up to `ALIGNMENT`, of which every line's address is a multiple."""
        size = ELEMENTS[self.dtype].size
        if self.ld is None or not self.aligned:
            return size
        return math.gcd(ALIGNMENT, size * self.ld, size * self.matrices.stride)

    def folded(self) -> "Stack | None":
        """The same rows as one tall matrix, if they are equally spaced."""
        rows, *others = merged([self.matrices, self.rows])
        return None if others else self._replace(matrices=Axis(1, 0), rows=rows)


def runs_along(axis: Axis, other: Axis) -> bool:
    """Whether `axis` is the better of a matrix's two to read along."""
    if axis.size == 1:
        return axis.stride == 1 or other.size == 1 or other.stride != 1
    if other.size == 1:
        return axis.stride == 1
    return abs(axis.stride) <= abs(other.stride)


def broadcast(operand: Operand, shape: Sequence[int]) -> list[Axis]:
    own = zip(operand.shape, operand.strides, strict=True)
    strides = [0] * (len(shape) - len(operand.shape)) + [step * (size > 1) for size, step in own]
    return [Axis(*pair) for pair in zip(shape, strides, strict=True)]


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest axes, at least one, that visit the same elements in the same order."""
    result: list[Axis] = []
    for size, stride in axes:
        if size == 1:
            continue
        if result and result[-1].stride == size * stride:
            size *= result.pop().size
        result.append(Axis(size, stride))
    return result or [Axis(1, 0)]
