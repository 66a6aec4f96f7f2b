"""Matrix products and the linear layer, on NumPy arrays or on other libraries' GPU arrays."""

from typing import Any as _Any

from densekit._ops.dispatch import compute as _compute

__all__ = ["linear", "matmul"]


def matmul(a: _Any, b: _Any, *, device: str = "auto", precision: str = "auto") -> _Any:
    """The matrix product, by the rules of `numpy.matmul`.

    Parameters
    ----------
    a : array of shape (..., m, k) or (k,)
    b : array of shape (..., k, n) or (k,)
        NumPy arrays, or GPU arrays of PyTorch, CuPy, JAX or any library that speaks DLPack. Their
        leading axes broadcast.
    device : {"auto", "cpu", "cuda", "cuda:N", "reference"}, default="auto"
        GPU arrays are multiplied where they are. For NumPy arrays, "auto" takes a GPU only if the
        product is very large or the precision needs one.
    precision : {"auto", "float64", "float32", "tf32", "bf16"}, default="auto"
        How to multiply. "auto" is the result's type, except that float32 means TF32 on a GPU.

    Returns
    -------
    array of shape (..., m, n)
        In the wider of the operands' floating-point types, or in float64 if neither has one. It
        belongs to the GPU arrays' library, if there are any, and records no gradients.
    """
    return _compute(("a", "b"), a, b, None, None, device, precision)


def linear(
    x: _Any,
    weight: _Any,
    bias: _Any = None,
    activation: str | None = None,
    *,
    device: str = "auto",
    precision: str = "auto",
) -> _Any:
    """A dense layer: `activation(x @ weight + bias)`.

    Parameters
    ----------
    x : array of shape (..., inputs)
    weight : array of shape (inputs, outputs)
        Leading axes, for a stack of layers, broadcast as in `matmul`.
    bias : array of shape (outputs,), optional
        Or of any shape that broadcasts to the result's.
    activation : str, optional
        "relu", "leaky_relu", "gelu", "silu" or "swish", "tanh", "sigmoid" or "logistic",
        "linear" or "identity", or "softmax", which is over the last axis.
    device, precision : str, default="auto"
        As in `matmul`.

    Returns
    -------
    array of shape (..., outputs)
        Of the type and library that `matmul(x, weight)` has.
    """
    return _compute(("x", "weight"), x, weight, bias, activation, device, precision)
