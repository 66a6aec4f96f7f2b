"""Seeded random Boltzmann machines, and what an engine makes of them."""

from dataclasses import dataclass, field, replace

import numpy as np

from densekit._engines.reference.engine import ReferenceEngine
from densekit._plan import gibbs
from densekit._plan.boltzmann import Boltzmann, Units
from densekit._plan.inputs import Dataset, Order, Settings, State, Stretch

#: Every kind of unit, on each side that it can be on.
PAIRS = [
    ("bernoulli", "bernoulli"),
    ("spin", "gaussian"),
    ("softmax", "rectified"),
    ("gaussian", "spin"),
    ("poisson", "bernoulli"),
]
SEED = 0x1234567890AB


@dataclass
class Machine:
    kinds: tuple = PAIRS[0]
    counts: tuple = (19, 7)
    batch: int = 6
    rows: int = 16
    recipe: gibbs.Recipe = field(default_factory=gibbs.Recipe)
    settings: Settings = field(default_factory=Settings)
    weighted: bool = False
    within_one: bool = False
    levels: int = 5
    seed: int = 0

    def __post_init__(self):
        self.rng = rng = np.random.default_rng(self.seed)
        visible = Units(
            self.kinds[0], self.counts[0], self.levels if "softmax" in self.kinds else 1
        )
        self.network = net = Boltzmann(
            visible, Units(self.kinds[1], self.counts[1]), self.within_one
        )
        self.parameters = 0.3 * rng.standard_normal((1, net.size), np.float32)
        net.layers[0].weights(self.parameters[0])[:] *= 2 / max(self.counts) ** 0.5
        weights = rng.random(self.rows) * (np.arange(self.rows) % 5 != 1) if self.weighted else None
        X = self.states(net.visible, self.rows)
        if self.recipe.binarize:
            X = rng.random(X.shape, np.float32)
        if self.recipe.leaves_out:
            visible.split(X)[rng.random((self.rows, visible.count)) < 0.5] = 0
        self.data = Dataset(X, weights=weights)

    def states(self, side, rows):
        units = side.units
        z = units.split(np.zeros((rows, units.width), np.float32))
        return units.formulas.draw(z, self.rng.random((rows, units.count, 1))).reshape(rows, -1)

    def reference(self):
        return ReferenceEngine(self.network, "float64")

    def _write(self, engine, optimizer=None, **carried):
        state = State.fresh(self.parameters.astype(engine.dtype), optimizer)
        state.carried = {name: array[None].copy() for name, array in carried.items()}
        engine.write(state)

    def train(self, engine, cuts=(), rate=0.05):
        """The state after one pass over the rows, with its parameters as changes."""
        recipe, steps = self.recipe, -(-self.rows // self.batch)
        betas = np.linspace(1, 0.3, recipe.temperatures).repeat(recipe.chains or 1)[:, None]
        self._write(engine, "momentum", **{gibbs.BETAS: betas} if recipe.temperatures > 1 else {})
        plan = gibbs.training_plan(self.network, self.batch, recipe)
        settings, order = replace(self.settings, seed=SEED), Order(self.rows, key=7)
        with engine.holding(self.data):
            for first, stop in zip((0, *cuts), (*cuts, steps), strict=True):
                rates = np.full(stop - first, rate)
                engine.train(plan, self.data, [Stretch(settings, order, first, rates)])
            state = engine.read()
        return replace(state, parameters=state.parameters - self.parameters)

    def forward(self, engine, plan, X=None):
        self._write(engine)
        data = self.data if X is None else Dataset(X)
        return engine.forward(plan, data, Order(len(data)))

    def advance(self, engine, plan, schedule, **carried):
        """The carried buffers after those steps."""
        self._write(engine, **carried)
        engine.advance(plan, SEED, schedule[:1])
        engine.advance(plan, SEED, schedule[1:])
        return {name: array[0] for name, array in engine.read().carried.items()}
