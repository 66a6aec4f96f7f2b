"""The stages that are not products, in NumPy, short of their activation and their gate."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from densekit._plan import primitives as op
from densekit._plan.network import ENTRY_WIDTH, Stage
from densekit._typing import Array


def neighbours(table: Stage, x: Array) -> list[tuple[Array, Array]]:
    """The entries below and above each position, (rows, columns), and their shares."""
    last = np.array(table.sizes, x.dtype) - 1
    positions = np.fmin(np.fmax(x[:, table.passed :], 0), last)
    below = np.minimum(np.floor(positions), last - 1)
    at, share = below.astype(np.intp) + table.starts[:-1], (positions - below)[..., None]
    return [(at, 1 - share), (at + 1, share)]


@dataclass
class Mixing:
    p: op.Mix
    x: Array
    #: For each row of x, whether it counts. (rows, 1).
    present: Array
    parameters: Array

    def _vector(self, which: int) -> Array:
        return self.p.layers[which].biases(self.parameters)

    def _by_sample(self, rows: Array) -> Array:
        return rows.reshape(-1, self.p.steps, rows.shape[1])

    def _counts(self) -> Array:
        return np.maximum(self._by_sample(self.present).sum(axis=1), 1).astype(self.x.dtype)

    def _mean(self, values: Array) -> Array:
        """Over what is normalised together."""
        if self.p.stage.kind == "layer_norm":
            return values.mean(axis=1, keepdims=True)
        return (values * self.present).sum(axis=0) / max(int(self.present.sum()), 1)

    def _statistics(self) -> tuple[Array, Array]:
        if self.p.stage.kind == "batch_norm" and not self.p.batch_statistics:
            return self._vector(2), self._vector(3)
        mean = self._mean(self.x)
        return mean, self._mean(np.square(self.x - mean))

    def forward(self) -> Array:
        stage, x = self.p.stage, self.x
        match stage.kind:
            case "copy":
                return x
            case "softmax":
                return softmax(x, axis=1)
            case "embedding":
                return self.p.layers[0].weights(self.parameters)[x[:, 0].astype(np.intp)]
            case "table":
                entries = self.p.layers[0].weights(self.parameters).reshape(-1, ENTRY_WIDTH)
                vectors = sum(entries[at] * share for at, share in neighbours(stage, x))
                return np.hstack([x[:, : stage.passed], np.reshape(vectors, (len(x), -1))])
            case "pool":
                return self._by_sample(x * self.present).sum(axis=1) / self._counts()
            case "flatten":
                return (x * self.present).reshape(-1, stage.width)
        (mean, variance), count = self._statistics(), int(self.present.sum())
        if self.p.tracks and count:
            for which, now in ((2, mean), (3, variance * count / max(count - 1, 1))):
                self._vector(which)[:] += (1 - stage.momentum) * (now - self._vector(which))
        return (x - mean) / np.sqrt(variance + stage.epsilon) * self._vector(0) + self._vector(1)

    def backward(self, delta: Array) -> tuple[Array, Array]:
        """The derivative by x; and for a normalisation, each row's part of that by its scales."""
        stage, x = self.p.stage, self.x
        match stage.kind:
            case "copy":
                return delta, delta
            case "softmax":
                chances = softmax(x, axis=1)
                return chances * (delta - (chances * delta).sum(axis=1, keepdims=True)), delta
            case "pool":
                return (delta / self._counts()).repeat(self.p.steps, axis=0) * self.present, delta
            case "flatten":
                return delta.reshape(x.shape) * self.present, delta
        mean, variance = self._statistics()
        deviation, own = np.sqrt(variance + stage.epsilon), delta * self._vector(0)
        normalised = (x - mean) / deviation
        if stage.kind == "layer_norm" or self.p.batch_statistics:
            own = own - self._mean(own) - normalised * self._mean(own * normalised)
        return own / deviation * self.present, delta * normalised
