"""Between `coefs_` and `intercepts_` and the flat buffer that engines take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from densekit._plan.network import Architecture, Network
from densekit._typing import Array


@lru_cache(maxsize=64)
def mlp_network(widths: tuple[int, ...], activation: str, loss: str) -> Network:
    return Network(widths, (activation,) * (len(widths) - 2), loss)


def initial_parameters(
    network: Architecture, activation: str, random: np.random.RandomState, dtype: np.dtype[Any]
) -> Array:
    """Glorot's uniform initialisation, draw for draw as scikit-learn makes it."""
    flat = np.empty(network.size, dtype)
    for layer in network.layers:
        bound = np.sqrt((2.0 if activation == "logistic" else 6.0) / (layer.fan_in + layer.fan_out))
        part = flat[layer.offset : layer.bias_span.stop]
        for first in range(0, len(part), 1 << 20):
            piece = part[first : first + (1 << 20)]
            piece[:] = random.uniform(-bound, bound, len(piece))
    return flat


@dataclass(frozen=True, eq=False)
class Weights:
    """A flat buffer, and the views of it that the user sees.

    Writing into a view changes the buffer, so a prediction copies nothing unless the user has put
    another array in a view's place.
    """

    widths: tuple[int, ...]
    flat: Array
    coefs: tuple[Array, ...]
    intercepts: tuple[Array, ...]

    @classmethod
    def of(cls, widths: tuple[int, ...], flat: Array) -> "Weights":
        layers = mlp_network(widths, "identity", "squared").layers
        coefs = tuple(layer.weights(flat) for layer in layers)
        return cls(widths, flat, coefs, tuple(layer.biases(flat) for layer in layers))

    @classmethod
    def collect(cls, coefs: Sequence[Any], intercepts: Sequence[Any]) -> "Weights":
        """Copies separate arrays into one buffer, checking that their shapes make a network."""
        coefs, intercepts = [np.asarray(c) for c in coefs], [np.asarray(b) for b in intercepts]
        shapes = [array.shape for array in (*coefs, *intercepts)]
        widths = (*(c.shape[0] for c in coefs[:1] if c.ndim), *(b.size for b in intercepts))
        expected = [*pairwise(widths), *zip(widths[1:])]
        if not coefs or shapes != expected or 0 in widths:
            raise ValueError(
                f"coefs_ of shapes {shapes[: len(coefs)]} and intercepts_ of shapes "
                f"{shapes[len(coefs) :]} do not make a network."
            )
        parts = [array.ravel() for pair in zip(coefs, intercepts, strict=True) for array in pair]
        single = all(part.dtype == np.float32 for part in parts)
        return cls.of(widths, np.concatenate(parts, dtype=np.float32 if single else np.float64))

    def is_shown_by(self, coefs: Sequence[Any], intercepts: Sequence[Any]) -> bool:
        theirs, ours = (*coefs, *intercepts), (*self.coefs, *self.intercepts)
        return len(theirs) == len(ours) and all(a is b for a, b in zip(theirs, ours, strict=True))

    def rescale_outputs(self, mean: Array, scale: Array) -> None:
        """Makes the network give `mean + scale * output`."""
        self.coefs[-1][:] *= scale
        self.intercepts[-1][:] = self.intercepts[-1] * scale + mean
