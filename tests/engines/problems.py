"""Seeded random problems, and what an engine makes of them."""

from dataclasses import dataclass, field, replace

import numpy as np

from densekit._engines.cuda import engine as cuda_engine
from densekit._engines.cuda import tuning
from densekit._engines.reference.engine import ReferenceEngine
from densekit._math.optimizers import Moments
from densekit._plan.backprop import prediction_plan, training_plan
from densekit._plan.inputs import Dataset, Order, Settings, State, Stretch
from densekit._plan.network import Network, Stack, Stage

TOLERANCE = {"float64": 1e-10, "float32": 1e-5, "tf32": 3e-3, "bf16": 3e-2}
SMOOTH = ("identity", "logistic", "tanh", "gelu", "silu")


def force_path(monkeypatch, path):
    """Makes the CUDA engine take "graph", "resident" or "spread", if the plan can."""
    monkeypatch.setattr(tuning, "resident_pays", lambda *_: path == "resident")
    if path != "spread":
        monkeypatch.setattr(cuda_engine, "spread_schedule", lambda *_: None)


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@dataclass
class Problem:
    widths: tuple
    batch: int
    rows: int
    activation: str = "tanh"
    loss: str = "softmax"
    optimizer: str = "momentum"
    settings: Settings = field(default_factory=Settings)
    weighted: bool = False
    models: int = 1
    seed: int = 0

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        self.network = Network(self.widths, (self.activation,) * (len(self.widths) - 2), self.loss)
        shape = self.rows, self.widths[-1]
        y = {
            "softmax": rng.integers(shape[1], size=self.rows, dtype=np.int32),
            "logistic": rng.random(shape) < 0.3,
            "squared": rng.normal(1, 1, shape),
            "poisson": rng.poisson(2, shape),
        }[self.loss]
        weights = rng.random(self.rows) * (np.arange(self.rows) % 5 != 1) if self.weighted else None
        X = rng.standard_normal((self.rows, self.widths[0]), np.float32)
        self.data = Dataset(X, y, weights)
        self.order = Order(self.rows, key=0x0123456789ABCDEF + self.seed)
        self.parameters = rng.standard_normal((self.models, self.network.size), np.float32)
        for model in self.parameters:
            for layer in self.network.layers:
                layer.weights(model)[:] *= 0.8 / layer.fan_in**0.5
                layer.biases(model)[:] *= 0.2

    def reference(self):
        return ReferenceEngine(self.network, "float64")

    def plan(self, optimizer):
        sites = [site for site, rate in enumerate(self.settings.dropout) if rate]
        limited = optimizer is not None and self.settings.max_norm < np.inf
        return training_plan(
            self.network, self.batch, optimizer, dropout_sites=sites, max_norm=limited
        )

    def _start(self, engine, optimizer=None):
        engine.write(State.fresh(self.parameters.astype(engine.dtype), optimizer))
        return engine.holding(self.data)

    def train(self, engine, rate=0.05, cuts=()):
        """One pass over the rows, in stretches that end at `cuts`: the state, and the losses."""
        steps = -(-self.order.count // self.batch)
        rates = rate * np.linspace(1, 0.5, steps)
        losses = []
        with self._start(engine, self.optimizer):
            for first, stop in zip((0, *cuts), (*cuts, steps), strict=True):
                stretches = [
                    Stretch(
                        replace(self.settings, seed=m + 7 << 33),
                        self.order,
                        first,
                        rates[first:stop] / (m + 1),
                    )
                    for m in range(self.models)
                ]
                losses.append(engine.train(self.plan(self.optimizer), self.data, stretches))
            return engine.read(), np.concatenate(losses, axis=1)

    def step_gradient(self, engine):
        """The first batch's gradient as training itself makes it, read from SGD's velocity."""
        stretch = Stretch(replace(self.settings, moments=Moments(0)), self.order, 0, np.ones(1))
        with self._start(engine, "momentum"):
            engine.train(self.plan("momentum"), self.data, [stretch])
            return -engine.read().slots[0, 0]

    def gradient(self, engine):
        with self._start(engine):
            return engine.gradient(self.plan(None), self.data, self.order, self.settings)

    def predict(self, engine, layer=None, order=None):
        engine.write(State.fresh(self.parameters.astype(engine.dtype)))
        plan = prediction_plan(self.network, self.batch, layer)
        return engine.forward(plan, self.data, order or Order(self.rows))


def ragged(seed, widest, most_rows):
    """A problem of random depth, widths, batch, smooth activation and loss."""
    rng = np.random.default_rng(seed)
    widths = [int(rng.integers(2, widest)) for _ in range(rng.integers(2, 6))]
    batch = int(rng.integers(1, most_rows))
    loss = ("softmax", "squared", "logistic", "poisson")[seed % 4]
    return Problem(
        tuple(widths), batch, batch + 3, SMOOTH[seed % 5], loss, weighted=seed % 3 == 0, seed=seed
    )


def tabular(batch, sizes=(32, 96, 32, 32, 8224)):
    """A problem whose first stage is a table. Positions are whole, between entries, and outside."""
    rng, width = np.random.default_rng(0), 8 + 4 * len(sizes)
    sizes = sizes if batch > 100 else (*sizes[:-1], 64)
    problem = Problem((width, 9, 3), batch, 2 * batch - 3, settings=Settings(dropout=(0, 0.2)))
    table = Stage("table", width, trains=True, sizes=sizes)
    problem.network = Stack(8 + len(sizes), (table, *problem.network.stages), problem.loss)
    positions = rng.uniform(-2, np.add(sizes, 2), (problem.rows, len(sizes))).astype(np.float32)
    positions[:, 2] = positions[:, 2].round()
    problem.data = replace(problem.data, X=np.hstack([problem.data.X[:, :8], positions]))
    entries = rng.standard_normal((1, 4 * sum(sizes) + 16), np.float32)
    problem.parameters = np.hstack([entries, problem.parameters])
    return problem
