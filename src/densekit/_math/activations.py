"""Activations. Each has a struct of the same name in `_native/math/activations.h`."""

from abc import ABC, abstractmethod
from typing import final

import numpy as np
from scipy.special import expit, ndtr

from densekit._typing import Array


class Activation(ABC):
    """A function applied to each element."""

    #: Whether `slope` reads the output. If it reads the input, the forward pass stores the slope.
    slope_from_output = True

    @abstractmethod
    def value(self, z: Array) -> Array:
        """The output for the input `z`."""

    @abstractmethod
    def slope(self, at: Array) -> Array:
        """The derivative, given the output or the input as `slope_from_output` says."""


@final
class Identity(Activation):
    def value(self, z: Array) -> Array:
        return z

    def slope(self, at: Array) -> Array:
        return np.ones_like(at)


@final
class Logistic(Activation):
    def value(self, z: Array) -> Array:
        return expit(z)

    def slope(self, at: Array) -> Array:
        return at * (1 - at)


@final
class Tanh(Activation):
    def value(self, z: Array) -> Array:
        return np.tanh(z)

    def slope(self, at: Array) -> Array:
        return 1 - at * at


@final
class Relu(Activation):
    def value(self, z: Array) -> Array:
        return np.maximum(z, 0)

    def slope(self, at: Array) -> Array:
        return (at > 0).astype(at.dtype)


@final
class LeakyRelu(Activation):
    leak = 0.01

    def value(self, z: Array) -> Array:
        return np.maximum(z, self.leak * z)

    def slope(self, at: Array) -> Array:
        return np.where(at > 0, 1, self.leak).astype(at.dtype)


@final
class Gelu(Activation):
    """The exact form: z times the normal distribution function."""

    slope_from_output = False

    def value(self, z: Array) -> Array:
        return z * ndtr(z)

    def slope(self, at: Array) -> Array:
        return ndtr(at) + at * np.exp(-0.5 * at * at) * (2 * np.pi) ** -0.5


@final
class Silu(Activation):
    slope_from_output = False

    def value(self, z: Array) -> Array:
        return z * expit(z)

    def slope(self, at: Array) -> Array:
        gate = expit(at)
        return gate * (1 + at * (1 - gate))


ACTIVATIONS: dict[str, Activation] = {
    "identity": Identity(),
    "logistic": Logistic(),
    "tanh": Tanh(),
    "relu": Relu(),
    "leaky_relu": LeakyRelu(),
    "gelu": Gelu(),
    "silu": Silu(),
}
#: Other names for some of them.
ALIASES = {"linear": "identity", "sigmoid": "logistic", "swish": "silu"}
