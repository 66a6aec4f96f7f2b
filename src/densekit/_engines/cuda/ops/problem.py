"""What a product on a GPU depends on, apart from the arrays' addresses."""

import math
from typing import NamedTuple

#: Addresses and rows on a multiple of this many bytes can be read in the widest pieces.
ALIGNMENT = 16


class Element(NamedTuple):
    code: str  # the type in C++
    size: int


ELEMENTS = {
    "float64": Element("double", 8),
    "float32": Element("float", 4),
    "bfloat16": Element("dk::Half<true>", 2),
    "float16": Element("dk::Half<false>", 2),
    "int64": Element("long long", 8),
    "int32": Element("int", 4),
    "int16": Element("short", 2),
    "int8": Element("signed char", 1),
    "uint64": Element("unsigned long long", 8),
    "uint32": Element("unsigned", 4),
    "uint16": Element("unsigned short", 2),
    "uint8": Element("unsigned char", 1),
    "bool": Element("bool", 1),
}
#: For each precision, the type that products read.
OPERAND_TYPES = {
    "float64": "float64",
    "float32": "float32",
    "tf32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
}


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    #: Whether its address is a multiple of `ALIGNMENT`.
    aligned: bool = True


class Problem(NamedTuple):
    """`activation(a @ b + bias)`, as a packed array of that `shape` and `dtype`."""

    a: Operand
    b: Operand
    bias: Operand | None
    activation: str
    precision: str
    shape: tuple[int, ...]
    dtype: str


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def sums_type(dtype: str) -> str:
    """The type in which numbers of a floating-point type are added."""
    return "float64" if dtype == "float64" else "float32"
