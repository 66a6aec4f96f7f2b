"""Products on the CPU, by NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from densekit._math.activations import ACTIVATIONS
from densekit._typing import Array


def as_array(values: Any) -> Array:
    if hasattr(values, "detach"):  # PyTorch will not export a tensor that records gradients
        values = values.detach()
    array = np.asarray(values)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def linear(arrays: Sequence[Array], activation: str, precision: str, dtype: str) -> Array:
    """`arrays` are the two matrices, and then the bias if there is one."""
    a, b, *biases = (array.astype(precision, copy=False) for array in arrays)
    sums = np.matmul(a, b)
    for bias in biases:
        sums += bias
    if activation != "softmax":
        sums = ACTIVATIONS[activation].value(sums)
    elif sums.size:
        sums = softmax(sums, axis=-1 if sums.ndim else None)
    return sums.astype(dtype, copy=False)
