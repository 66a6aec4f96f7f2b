"""Trains one model on all the ranks' shards, with each batch drawn from them in proportion.

A network's gradients are summed before the update. A Boltzmann machine's step is linear in its
statistics, so each rank takes the whole step on its own rows and chains, and the results are
averaged.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import final

import numpy as np

from densekit._engines.base import Engine
from densekit._engines.forwarding import Forwarding
from densekit._engines.partners import update_stretch
from densekit._engines.ranks import Ranks, current, shares
from densekit._engines.streaming import Recall, streamed
from densekit._plan import sharing
from densekit._plan.boltzmann import Boltzmann
from densekit._plan.inputs import Dataset, Order, Settings, State, Stretch
from densekit._plan.primitives import Plan
from densekit._typing import Array

_MOST_STEPS = 500


@final
class Ranked(Forwarding):
    """Plans, states and losses are those of the whole job, and data and orders are this rank's.

    An order covers all of its `rows`, or else all of the data. Its `count` is not read.
    """

    def __init__(self, inner: Engine, ranks: Ranks) -> None:
        super().__init__(inner)
        self._ranks = ranks
        forms = ranks.gathered(
            (inner.network.widths, f"{inner.precision} on a {'GPU' if self.on_gpu else 'CPU'}")
        )
        if other := next((form for form in forms if form != forms[0]), None):
            raise ValueError(
                f"The ranks' models differ: one has layers {forms[0][0]} in {forms[0][1]}, and "
                f"another {other[0]} in {other[1]}. Give each the same arguments and kind of data."
            )
        inner.most_threads = max(1, (os.cpu_count() or 1) // ranks.local_size)
        #: The whole job's chains, until it is known which are this rank's; and then which are.
        self._carried: dict[str, Array] = {}
        self._chains: sharing.Chains | None = None

    @contextmanager
    def holding(self, *datasets: Dataset) -> Iterator[None]:
        self._partner = self.inner.partner(self._ranks)
        try:
            with self.inner.holding(*datasets):
                yield
        finally:
            self._partner.close()

    def write(self, state: State) -> None:
        state = self._ranks.first(state)
        self._carried, self._chains = state.carried, None
        self.inner.write(replace(state, carried={}))

    def read(self) -> State:
        state = self.inner.read()
        if self._chains is None:
            return replace(state, carried=self._carried)
        parts = self._ranks.gathered(state.carried)
        joined = {name: self._chains.joined([part[name] for part in parts]) for name in parts[0]}
        return replace(state, carried=joined)

    def steps_per_call(self, plan: Plan) -> int:
        return min(_MOST_STEPS, *self._ranks.gathered(self.inner.steps_per_call(plan)))

    def _train(self, plan: Plan, data: Dataset, stretch: Stretch) -> Array:
        ranks, order, each = self._ranks, stretch.order, stretch.order.steps
        count = len(data) // each if order.rows is None else len(order.rows)
        given = ranks.gathered((count, (plan.batch, stretch.first, len(stretch.rates))))
        if any(steps != given[0][1] for _, steps in given):
            raise ValueError("The ranks' batches differ. Give each the same arguments.")
        counts, batch = [count for count, _ in given], plan.batch // each
        ends = shares(np.arange(0, sum(counts) + batch, batch).clip(max=sum(counts)), counts)
        sizes = np.diff(ends)
        steps = slice(stretch.first, stretch.first + len(stretch.rates))
        first, stop = ends[ranks.rank, [steps.start, steps.stop]].tolist()
        samples = replace(order, count=count * each).take(first * each, stop * each)[::each] // each
        orders = [
            Order(len(own) * each, own, steps=each, place=int(place) * each)
            for own, place in zip(
                np.split(samples, sizes[ranks.rank, steps].cumsum()[:-1]),
                sizes[: ranks.rank, steps].sum(axis=0),
                strict=True,
            )
        ]
        settings, rates = ranks.first((stretch.settings, stretch.rates))
        own = np.array([_weight(plan, data, order, settings) for order in orders])
        totals, most = ranks.summed(own), max(1, int(sizes[ranks.rank].max())) * each
        if isinstance(plan.network, Boltzmann):
            parts = np.divide(own, totals, out=np.full(len(own), 1 / ranks.size), where=totals > 0)
            local = self._with_own_chains(plan, most, counts)
            return self._contrast(local, data, orders, Stretch(settings, order, 0, rates), parts)
        per_weight = np.divide(1, totals, out=np.zeros(len(totals)), where=totals > 0)
        return self._descend(plan, most, data, orders, settings, rates, per_weight)

    def _descend(
        self,
        plan: Plan,
        most: int,
        data: Dataset,
        orders: list[Order],
        settings: Settings,
        rates: Array,
        per_weight: Array,
    ) -> Array:
        (gradient, update), losses = sharing.halves(plan, most), np.empty((len(orders), 2))
        for i, order in enumerate(orders):
            losses[i, 0] = self._partner.pool_gradient(gradient, data, order, settings, update)
            step = update_stretch(settings, rates[i : i + 1], float(per_weight[i]))
            losses[i, 1] = self._partner.update(update, step)
        losses[:, 0] = self._ranks.summed(losses[:, 0]) * per_weight
        return self._ranks.first(losses)

    def _with_own_chains(self, plan: Plan, most: int, counts: list[int]) -> Plan:
        if self._chains is None and (total := sharing.chain_count(plan)):
            each = shares(np.array([total]), counts)[:, 0].tolist()
            if not all(each):
                raise ValueError(
                    f"{total} chains leave a rank with none. Use more, or more even shards."
                )
            rank = self._ranks.rank
            self._chains = chains = sharing.Chains.of(plan, sum(each[:rank]), each[rank])
            carried = {name: chains.own(array) for name, array in self._carried.items()}
            self.inner.write(replace(self.inner.read(), carried=carried))
        return sharing.gibbs_share(plan, most, self._chains)

    def _contrast(
        self, plan: Plan, data: Dataset, orders: list[Order], steps: Stretch, parts: Array
    ) -> Array:
        for i, order in enumerate(orders):
            # With no rows it still moves its chains, on a row whose share is zero.
            order = order if order.count else Order(1)
            order = replace(order, place=self._chains.place) if self._chains else order
            self.inner.train(
                plan, data, [replace(steps, order=order, rates=steps.rates[i : i + 1])]
            )
            self._partner.average(float(parts[i]), slots=sharing.has_momentum(plan))
        return np.zeros((len(orders), 2))


def _weight(plan: Plan, data: Dataset, order: Order, settings: Settings) -> float:
    """This rank's part of what the batch's loss is divided by: the twin of `Task::share`."""
    if not settings.loss_scale:
        assert order.rows is not None
        return order.count if data.weights is None else data.weights[order.rows].sum()
    if plan.group > 1 or data.mask is None:
        return order.count // plan.group / settings.loss_scale
    return data.mask[order.take(0, order.count)].sum() / settings.loss_scale


def sharing_work(
    engine: Engine, datasets: Sequence[Dataset], cap: float | None, recall: Recall
) -> Engine:
    """What to train with: the engine itself, or one that streams or works with other ranks."""
    if not (ranks := current()).are_joined:
        return streamed(engine, datasets, cap, recall)
    if cap is not None:
        ranks.refuse("max_data_memory")
    return Ranked(engine, ranks)
