"""The networks that are timed, and their data."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from densekit._typing import Array

LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Workload:
    widths: tuple[int, ...]
    batch: int
    steps: int  # in an epoch
    activation: str = "relu"
    dropout: float = 0.0
    regression: bool = False
    precision: str = "tf32"
    #: If not 0, each sample is a sequence of this many rows, with a target for each.
    length: int = 0
    #: A step is one of each of this many models, which have their own weights and shuffles.
    models: int = 1
    #: The epochs of a short fit and of a long one. Their difference is what is timed.
    epochs: tuple[int, int] = (2, 22)

    def cut(self, steps: int, epochs: tuple[int, int]) -> "Workload":
        return replace(self, steps=min(steps, self.steps), epochs=epochs)

    def __str__(self) -> str:
        extras = [self.activation] * (self.activation != "relu") + ["dropout"] * bool(self.dropout)
        extras += ["regression"] * self.regression + ["bf16"] * (self.precision == "bf16")
        extras += [f"{self.models} models"] * (self.models > 1)
        batch = f"batch {self.batch}" + f" x {self.length} steps" * bool(self.length)
        return ", ".join(["-".join(map(str, self.widths)), batch, *extras])

    def data(self) -> tuple[Array, Array]:
        """Rows repeat a few hundred patterns, with noisy targets.

        So the loss falls toward a floor above zero, and two correct runs end close together.
        """
        if self.length:
            X, y = replace(self, batch=self.batch * self.length, length=0).data()
            return X.reshape(-1, self.length, X.shape[1]), y.reshape(-1, self.length, *y.shape[1:])
        rng = np.random.default_rng(0)
        rows, outputs = self.batch * self.steps, self.widths[-1]
        patterns = rng.standard_normal((max(256, outputs), self.widths[0]), np.float32)
        answers = patterns @ rng.standard_normal((self.widths[0], outputs), np.float32)
        which = rng.integers(len(patterns), size=rows)
        if self.regression:
            noise = rng.standard_normal((rows, outputs), np.float32)
            return patterns[which], (np.tanh(answers[which]) + 0.5 * noise).astype(np.float32)
        noisy = rng.random(rows) < 0.3
        labels = np.where(noisy, rng.integers(outputs, size=rows), answers.argmax(axis=1)[which])
        labels[:outputs] = np.arange(outputs)
        return patterns[which], labels

    def initial_weights(self, seed: int = 0) -> list[tuple[Array, Array]]:
        """Those that densekit and scikit-learn draw for that `random_state`."""
        random = np.random.RandomState(seed)
        layers = []
        for shape in pairwise(self.widths):
            bound = np.sqrt(6 / sum(shape))
            weights = random.uniform(-bound, bound, shape).astype(np.float32)
            layers.append((weights, random.uniform(-bound, bound, shape[1]).astype(np.float32)))
        return layers

    def stacked_weights(self) -> list[tuple[Array, Array]]:
        """Those of densekit's ensemble for `random_state=0`, with a leading axis of models."""
        seeds = np.random.RandomState(0).randint(2**31, size=self.models)
        layers = zip(*map(self.initial_weights, seeds), strict=True)
        return [tuple(map(np.stack, zip(*layer, strict=True))) for layer in layers]

    def orders(self) -> Array:
        """A shuffle for each epoch. Peers get theirs ready-made, outside the timing."""
        rng, rows = np.random.default_rng(1), self.batch * self.steps
        orders = [rng.permutation(rows).astype(np.int32) for _ in range(self.epochs[1])]
        return np.reshape(orders, (-1, self.steps, self.batch))


@dataclass(frozen=True)
class GibbsWorkload(Workload):
    """A binary RBM, trained by CD-k."""

    k: int = 1
    #: More arguments of `densekit.RBM`. With any, no peer does the same work.
    options: tuple[tuple[str, object], ...] = ()

    def __str__(self) -> str:
        extras = [f"{name}={value}" for name, value in self.options]
        shape = " x ".join(map(str, self.widths))
        return ", ".join([f"RBM {shape}", f"k={self.k}", f"batch {self.batch}", *extras])

    def data(self) -> tuple[Array, Array]:
        """Noisy copies of a few patterns, with about as many ones as MNIST has; and which."""
        rng = np.random.default_rng(0)
        patterns = rng.random((32, self.widths[0])) < 0.12
        which = rng.integers(len(patterns), size=self.batch * self.steps)
        flips = rng.integers(100, size=(len(which), self.widths[0]), dtype=np.uint8) == 0
        return (patterns[which] ^ flips).astype(np.float32), which


WORKLOADS = {
    "tabular": Workload((54, 128, 128, 7), 256, 240, epochs=(2, 102)),
    "default": Workload((784, 100, 10), 200, 300, epochs=(2, 62)),
    "mnist": Workload((784, 800, 10), 128, 468, epochs=(2, 32)),
    "deep": Workload((784, 512, 512, 512, 10), 256, 234, epochs=(2, 32)),
    "wide": Workload((1024, 4096, 4096, 4096, 1024), 8192, 8, precision="bf16", epochs=(2, 62)),
    "narrow": Workload(
        (32, 64, 64, 64, 4), 65536, 16, regression=True, precision="bf16", epochs=(2, 202)
    ),
    "sequences": Workload((64, 256, 256, 16), 32, 120, length=50, epochs=(2, 52)),
    "sweep": Workload((54, 128, 128, 7), 256, 240, models=128, epochs=(2, 32)),
    "default-32": Workload((784, 100, 10), 200, 300, models=32, epochs=(2, 22)),
    "cd1": GibbsWorkload((784, 500), 100, 600, epochs=(2, 22)),
    "cd25": GibbsWorkload((784, 500), 100, 300, epochs=(1, 7), k=25),
    "paper": GibbsWorkload((784, 800), 10000, 6, epochs=(2, 202)),
}
#: Shapes and options near those above, to show that no gain is tied to one shape.
NEIGHBOURS = {
    "tabular-odd": replace(WORKLOADS["tabular"], widths=(51, 131, 117, 9), batch=250),
    "tabular-regression": replace(WORKLOADS["tabular"], widths=(54, 128, 128, 1), regression=True),
    "default-tanh": replace(
        WORKLOADS["default"], widths=(777, 90, 11), batch=211, activation="tanh"
    ),
    "mnist-dropout": replace(WORKLOADS["mnist"], widths=(784, 830, 10), batch=120, dropout=0.2),
    "deep-odd": replace(WORKLOADS["deep"], widths=(781, 500, 530, 490, 13), batch=270),
    "wide-odd": replace(WORKLOADS["wide"], widths=(1000, 4000, 4200, 4000, 1000), batch=8000),
    "narrow-odd": replace(WORKLOADS["narrow"], widths=(29, 60, 70, 56, 3), batch=60000),
    "sequences-odd": replace(
        WORKLOADS["sequences"], widths=(61, 250, 270, 13), batch=35, length=47
    ),
    "sweep-odd": replace(
        WORKLOADS["sweep"], widths=(51, 120, 117, 9), batch=250, activation="tanh", models=120
    ),
    "cd1-odd": replace(WORKLOADS["cd1"], widths=(777, 530), batch=111),
    "cd25-odd": replace(WORKLOADS["cd25"], widths=(811, 470), batch=90, k=21),
    "paper-odd": replace(WORKLOADS["paper"], widths=(779, 830), batch=9500),
}
#: An RBM's options, each beside the default.
OPTIONS = {
    f"cd1-{label}": replace(WORKLOADS["cd1"], options=tuple(options.items()))
    for label, options in {
        "default": {"rng": "philox"},
        "texture": {"sigmoid": "texture"},
        "taus": {"rng": "taus-clcg4"},
        "float64": {"precision": "float64"},
        "centred-pcd": {"method": "pcd", "centered": True},
    }.items()
}
