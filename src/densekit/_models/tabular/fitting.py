"""Trains an ensemble on encoded rows. Each member holds out a share, to find its best epoch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from densekit._engines import ranks, select
from densekit._engines.places import Rows
from densekit._math.optimizers import Moments
from densekit._models.company import held_by
from densekit._models.devices import choose_engine
from densekit._models.mlp.weights import initial_parameters
from densekit._models.tabular import encoding
from densekit._plan.backprop import training_plan
from densekit._plan.inputs import Dataset, Order, Settings, State
from densekit._plan.network import ENTRY_WIDTH, Penalty, Stack
from densekit._training import orders
from densekit._training.chorus import Chorus
from densekit._training.loop import Loop, Observer
from densekit._training.schedules import Schedule
from densekit._training.stopping import History, Patience, Validation
from densekit._training.together import Job
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._models.tabular.base import BaseTabular

#: Each member holds out one of this many shares, if a share has enough rows to judge by.
_SHARES, _LEAST_HELD, _MOST_HELD = 8, 16, 20_000
#: Unless told otherwise, a member takes about this many steps, within these numbers of epochs.
_STEPS, _LEAST_EPOCHS, _MOST_EPOCHS = 6000, 5, 150
_MOMENTS = Moments(0.9, 0.95, 1e-8)
#: The spread of a category's first entry, and the entries' L1 penalty times the root of the rows.
_CATEGORY_SPREAD, _LASSO = 0.3, 0.3


def with_lasso(network: Stack, rows: int) -> Stack:
    """Adds an L1 penalty that holds a table's entries at zero where their gradient is only noise.

    That noise falls as the root of the rows. They are rounded, so that folds share their kernels.
    """
    first, *rest = network.stages
    if first.kind != "table":
        return network
    penalty = Penalty(l1=_LASSO / 2 ** (rows.bit_length() / 2 - 0.25))
    return replace(network, stages=(replace(first, weight_penalty=penalty), *rest))


@dataclass
class Members:
    model: "BaseTabular"
    network: Stack
    data: Dataset
    random: np.random.RandomState

    def jobs(self, fits: int, observer: Observer | None) -> list[Job]:
        """`fits` is the number of such ensembles in the whole job."""
        model, network, weights = self.model, self.network, self.data.weights
        rows = np.arange(len(self.data)) if weights is None else np.flatnonzero(weights)
        rows = self.random.permutation(rows).astype(np.int32)
        if network.loss == "softmax":  # so that each share has its part of each class
            rows = rows[np.argsort(self.data.y[rows], kind="stable")]
        shares = max(_SHARES, len(rows) // _MOST_HELD)
        counts = ranks.current().gathered(len(rows))
        held = (
            len(rows) // shares * (sum(counts) >= _SHARES * _LEAST_HELD and min(counts) >= shares)
        )
        count = ranks.current().summed(len(rows) - held)
        batch = min(
            count, model.batch_size or (64 if count < 4000 else 256 if count < 2e5 else 1024)
        )
        epochs = model.max_iter or int(
            np.clip(_STEPS * batch // count, _LEAST_EPOCHS, _MOST_EPOCHS)
        )
        depth = len(model._hidden)
        dense = sum(layer.fan_in * layer.fan_out for layer in network.layers[-depth - 1 :])
        flops = 6.0 * dense * count * epochs * model.n_models * fits
        choice = choose_engine(model, None, model.precision, np.dtype(np.float32), flops)
        with select.open_engine(network, *choice) as engine:
            engine.require_room(2)
        rates = [0.0] * (len(network.stages) - depth) + [model.dropout] * depth
        sites = [site for site, rate in enumerate(rates) if rate]
        plan = training_plan(network, batch, "adam", dropout_sites=sites)
        chorus = Chorus(observer, model.n_models) if observer else Observer()
        jobs = []
        for member, seed in enumerate(self.random.randint(2**31, size=(model.n_models,))):
            random, places = np.random.RandomState(seed), member % shares + shares * np.arange(held)
            validation = Validation(Rows(self.data, Order(held, rows[places])), str(network.loss))
            own = np.delete(rows, places)
            loop = Loop(
                plan=plan,
                state=State.fresh(self._initial(random)[None], "adam"),
                data=self.data,
                rows=count,
                orders=orders.keyed(len(own), own, random),
                settings=Settings(
                    seed=orders.draw_key(random),
                    weight_decay=float(model.weight_decay),
                    moments=_MOMENTS,
                    dropout=tuple(map(float, rates)),
                ),
                schedule=Schedule("cosine", float(model.learning_rate_init), epochs),
                patience=Patience(
                    "validation score" if held else "training loss", 0, np.inf, breaks_ties=True
                ),
                history=History(),
                observer=chorus,
                most_bytes=model.max_data_memory,
                validation=validation if held else None,
            )
            jobs.append(Job(network, *choice, loop, held_by(loop, own)))
        return jobs

    def _initial(self, random: np.random.RandomState) -> Array:
        """A number's entries start at zero, so that the network starts smooth in it."""
        network = self.network
        flat = initial_parameters(network, self.model.activation, random, np.dtype(np.float32))
        if network.stages[0].kind == "table":
            flat[: network.layers[1].offset] = 0
            entries = network.layers[0].weights(flat).reshape(-1, ENTRY_WIDTH)
            for span in encoding.category_entries(self.model._parts_learnt):
                entries[span] = random.normal(0, _CATEGORY_SPREAD, entries[span].shape)
        return flat
