"""Operands of awkward shapes and strides, and the float64 answer that results are held to."""

import numpy as np
from scipy.special import expit, ndtr, softmax

#: The bound on the error of a result, relative to its largest value.
TOLERANCE = {"float64": 1e-13, "float32": 2e-6, "tf32": 2e-3, "bf16": 2e-2, "fp16": 2e-3}
FORMULAS = {
    None: lambda z: z,
    "linear": lambda z: z,
    "identity": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "leaky_relu": lambda z: np.where(z > 0, z, z / 100),
    "tanh": np.tanh,
    "sigmoid": expit,
    "logistic": expit,
    "gelu": lambda z: z * ndtr(z),
    "silu": lambda z: z * expit(z),
    "swish": lambda z: z * expit(z),
    "softmax": lambda z: softmax(z, axis=-1) if z.size else z,
}
SHAPES = [
    ((5,), (5,)),
    ((7,), (7, 3)),
    ((3, 7), (7,)),
    ((7,), (2, 7, 3)),
    ((2, 3, 7), (7,)),
    ((1, 1), (1, 1)),
    ((9, 1), (1, 6)),
    ((33, 37), (37, 35)),
    ((3, 5, 9), (3, 9, 1)),
    ((3, 5, 1), (3, 1, 1)),
    ((2, 16, 40), (2, 40, 24)),
    ((2, 3, 5, 9), (9, 4)),
    ((5, 9), (3, 9, 4)),
    ((3, 1, 5, 9), (2, 9, 4)),
    ((4, 0), (0, 3)),
    ((0, 4), (4, 3)),
    ((0, 2, 4), (4, 3)),
    ((2, 4), (4, 0)),
]
#: Each takes an array with room to spare, and cuts a view of (2, rows, columns) from it.
VIEWS = {
    "padded": lambda x, r, c: x[:2, :r, :c],
    "transposed": lambda x, r, c: x.swapaxes(1, 2)[:2, :r, :c],
    "offset": lambda x, r, c: x[1:3, 1 : r + 1, 1 : c + 1],
    "stepped": lambda x, r, c: x[::2, : 2 * r : 2, : 2 * c : 2],
    "interleaved": lambda x, r, c: x.reshape(160, 2, 80).swapaxes(0, 1)[:, :r, :c],
    "reversed": lambda x, r, c: x[::-1, ::-1, ::-1][:2, :r, :c],
}
ROOM = (4, 80, 80)


def draw(*shapes, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def expected(a, b, bias=None, activation=None):
    sums = np.matmul(np.asarray(a, np.float64), np.asarray(b, np.float64))
    return FORMULAS[activation](sums + (0 if bias is None else np.asarray(bias, np.float64)))


def assert_close(got, want, precision):
    assert got.shape == want.shape
    bound = TOLERANCE[precision] * np.abs(want).max(initial=1)
    np.testing.assert_allclose(np.asarray(got, np.float64), want, rtol=0, atol=bound)
