"""One rank's part of a training plan."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np

from densekit._plan import primitives as op
from densekit._plan.primitives import Buffer, Plan
from densekit._typing import Array


@lru_cache(maxsize=16)
def halves(plan: Plan, batch: int) -> tuple[Plan, Plan]:
    """A plan for the gradient of at most `batch` rows, and one that updates from a gradient."""
    if any(isinstance(p, op.Mix) and p.batch_statistics for p in plan.primitives):
        raise ValueError(
            "BatchNormalization cannot train across MPI ranks, as each sees only part of a batch. "
            "Use LayerNormalization."
        )
    late = op.Update | op.MaxNorm
    first = tuple(p for p in plan.primitives if not isinstance(p, late))
    second = tuple(p for p in plan.primitives if isinstance(p, late))
    return Plan(plan.network, batch, first, placed=True), Plan(plan.network, 1, second)


def chain_count(plan: Plan) -> int | None:
    return next(p.chains for p in plan.primitives if isinstance(p, op.Contrast))


def has_momentum(plan: Plan) -> bool:
    return any(isinstance(p, op.Ascend) and p.momentum for p in plan.primitives)


@dataclass(frozen=True)
class Chains:
    """A rank's `count` persistent chains from `first`, at each temperature."""

    first: int
    count: int
    temperatures: int

    @classmethod
    def of(cls, plan: Plan, first: int, count: int) -> "Chains":
        contrast = next(p for p in plan.primitives if isinstance(p, op.Contrast))
        assert contrast.chains is not None
        return cls(first, count, plan.shape(contrast.visible)[0] // contrast.chains)

    @property
    def place(self) -> int:
        return self.first * self.temperatures

    def _split(self, array: Array) -> Array:
        return array.reshape(self.temperatures, -1, array.shape[-1])

    def own(self, whole: Array) -> Array:
        part = self._split(whole)[:, self.first : self.first + self.count]
        return part.reshape(1, -1, whole.shape[-1]).copy()

    def joined(self, parts: list[Array]) -> Array:
        return np.hstack([self._split(part) for part in parts]).reshape(1, -1, parts[0].shape[-1])


@lru_cache(maxsize=16)
def gibbs_share(plan: Plan, batch: int, chains: Chains | None) -> Plan:
    if any(buffer.dtype == "uint32" for buffer in plan.carried):
        raise ValueError('rng="taus-clcg4" cannot be used across MPI ranks.')

    def own(value: Any, name: str = "") -> Any:
        if chains and isinstance(value, Buffer) and value.rows:
            return replace(value, rows=chains.count * chains.temperatures)
        if chains and name == "chains":
            return chains.count
        if isinstance(value, tuple):
            return tuple(map(own, value))
        if isinstance(value, op.Primitive):
            return replace(
                value, **{f.name: own(getattr(value, f.name), f.name) for f in fields(value)}
            )
        return value

    return Plan(plan.network, batch, own(plan.primitives), placed=True)
