"""Starting weights, by Keras's names."""

import math
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from densekit._typing import Array

#: The deviation of a unit normal cut off at 2.
_TRUNCATED = 0.8796256610342398
_CONSTANTS = {"zeros": 0.0, "ones": 1.0}
_SCALED = [f"{who}_{how}" for who in ("glorot", "he", "lecun") for how in ("uniform", "normal")]
_NAMES = (
    *_CONSTANTS,
    *_SCALED,
    "uniform",
    "random_uniform",
    "normal",
    "random_normal",
    "orthogonal",
)


def checked(given: Any) -> Any:
    if not (
        callable(given) or isinstance(given, Real) or (isinstance(given, str) and given in _NAMES)
    ):
        raise ValueError(
            f"An initialiser is a number, a function of the shape, or one of {', '.join(_NAMES)}; "
            f"not {given!r}."
        )
    return given


def initial(given: Any, shape: tuple[int, ...], random: np.random.RandomState) -> Array:
    if callable(given):
        return np.asarray(given(shape))
    if not isinstance(given, str) or given in _CONSTANTS:
        return np.full(shape, float(_CONSTANTS.get(given, given)))
    who, _, how = given.rpartition("_")
    if how == "orthogonal":
        rows, columns = shape[0], math.prod(shape[1:])
        q, r = np.linalg.qr(random.normal(size=(max(rows, columns), min(rows, columns))))
        q *= np.sign(np.diag(r))
        return (q if rows >= columns else q.T).reshape(shape)
    if who in ("", "random"):
        return (
            random.uniform(-0.05, 0.05, shape)
            if how == "uniform"
            else random.normal(0, 0.05, shape)
        )
    variance = {"glorot": 2 / (shape[0] + shape[-1]), "he": 2 / shape[0], "lecun": 1 / shape[0]}[
        who
    ]
    if how == "uniform":
        return random.uniform(-1, 1, shape) * math.sqrt(3 * variance)
    return ndtri(random.uniform(ndtr(-2), ndtr(2), shape)) * math.sqrt(variance) / _TRUNCATED
