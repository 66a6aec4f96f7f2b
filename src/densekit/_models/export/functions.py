"""The activations, formulas and unit means of `_math`, as ONNX operators."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from densekit._io.onnx_file import Value
from densekit._math.activations import LeakyRelu
from densekit._math.formulas import Formula

#: Below this input, a rectified unit's mean is a continued fraction of so many terms.
_TAIL, _TAIL_TERMS = -1.5, 40


def _erf(x: Value) -> Value:
    """ONNX Runtime has it only in float32."""
    if x.graph.dtype == np.float32:
        return x.then("Erf")
    return x.cast(np.float32).then("Erf").cast(x.graph.dtype)


def _cos(x: Value) -> Value:
    """Not every release of ONNX Runtime has it in float64."""
    return x.then("Cos") if x.graph.dtype == np.float32 else (x + math.pi / 2).then("Sin")


def _normal_distribution(z: Value) -> Value:
    return (_erf(z * math.sqrt(0.5)) + 1) * 0.5


def _logistic(z: Value) -> Value:
    """ONNX Runtime's Sigmoid rounds small values to 0, whose logarithm a user may want."""
    return ((-z).then("Exp") + 1).then("Reciprocal")


def _log1p(x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    return rounded.then("Equal", 1).then("Where", x, rounded.then("Log") * (x / (rounded - 1)))


def _rectified_mean(z: Value) -> Value:
    """Far below zero the two terms cancel, so Laplace's fraction takes their place."""
    near = z + (z * z * -0.5).then("Exp") / (_normal_distribution(z) * math.sqrt(math.tau))
    fraction = distance = -z
    for term in range(_TAIL_TERMS, 1, -1):
        fraction = distance + z.graph.constant(term) / fraction
    return z.then("Less", _TAIL).then("Where", fraction.then("Reciprocal"), near)


def _operator(name: str) -> Callable[..., Value]:
    return lambda first, *others: first.then(name, *others)


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda z: z,
    "logistic": _logistic,
    "tanh": _operator("Tanh"),
    "relu": _operator("Relu"),
    "leaky_relu": lambda z: z.then("Max", z * LeakyRelu.leak),
    "gelu": lambda z: z * _normal_distribution(z),
    "silu": lambda z: z / ((-z).then("Exp") + 1),
}
#: A formula's slopes are left out: only its derivative has them.
OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": _operator("Add"),
    "subtract": _operator("Sub"),
    "multiply": _operator("Mul"),
    "divide": _operator("Div"),
    "power": lambda a, b: b.then("Equal", 0).then("Where", 1, (b * a.then("Log")).then("Exp")),
    "less": lambda a, b: a.then("Less", b).cast(a.graph.dtype),
    "select": lambda a, b, c: a.then("Equal", 0).then("Where", c, b),
    **{name: _operator(name.title()) for name in ("exp", "log", "sqrt", "sin")},
    "log1p": _log1p,
    "cos": _cos,
    "erf": _erf,
    "softplus": lambda z: z.then("Relu") + _log1p((-z.then("Abs")).then("Exp")),
    **{f"{name}_value": function for name, function in ACTIVATIONS.items()},
}
HIDDEN_MEANS: dict[str, Callable[[Value], Value]] = {
    "bernoulli": _logistic,
    "spin": ACTIVATIONS["tanh"],
    "gaussian": ACTIVATIONS["identity"],
    "rectified": _rectified_mean,
}


def activated(z: Value, activation: str | Formula) -> Value:
    if isinstance(activation, str):
        return ACTIVATIONS[activation](z)
    nodes = activation.nodes

    @cache
    def value(number: int) -> Value:
        operation, arguments, constant = nodes[number]
        if operation == "constant":
            return z.graph.constant(constant)
        return z if operation == "first" else OPERATIONS[operation](*map(value, arguments))

    result = value(activation.result)
    if nodes[activation.result].operation == "constant":
        return result.then("Expand", z.then("Shape"))
    return result
