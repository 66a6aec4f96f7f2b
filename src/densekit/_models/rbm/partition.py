"""The partition function: by enumeration, and by annealed importance sampling both ways."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from densekit._models.rbm import chains
from densekit._models.rbm.coding import Coding, row_block
from densekit._models.rbm.fitted import Fitted
from densekit._plan import gibbs
from densekit._plan.boltzmann import Side
from densekit._plan.inputs import Dataset
from densekit._training.orders import draw_key
from densekit._typing import Array

METHODS = ("auto", "exact", "ais", "reverse-ais")
#: "auto" enumerates up to 2**_AUTO_BITS states, and "exact" up to 2**_MOST_BITS.
_AUTO_BITS, _MOST_BITS = 20, 32
_STATES_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class LogPartition:
    """The log of a partition function, in nats.

    `stderr` is the standard error from the spread between chains, or 0 for "exact". It cannot show
    states that no chain has found: compare "ais", which errs low, with "reverse-ais", which errs
    high.
    """

    __module__ = "densekit"

    value: float
    stderr: float
    method: str

    def __float__(self) -> float:
        return self.value


def _choices(side: Side) -> int:
    """The states of one unit, or 0 if they have no end."""
    units = side.units
    return units.levels if units.kind == "softmax" else len(units.formulas.states or ())


def _bits(side: Side) -> float:
    return side.units.count * math.log2(_choices(side)) if _choices(side) else math.inf


def settle(fitted: Fitted, method: str) -> str:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}.")
    bits = min(_bits(fitted.machine.visible), _bits(fitted.machine.hidden))
    if method == "exact" and bits > _MOST_BITS:
        raise ValueError(
            f"The exact partition function is a sum over 2^{bits:.0f} states, and at most "
            f'2^{_MOST_BITS} can be enumerated. Use method="ais".'
        )
    return method if method != "auto" else "exact" if bits <= _AUTO_BITS else "ais"


def exact(fitted: Fitted) -> LogPartition:
    """Enumerates the side with fewer states, and sums the other out."""
    side = min(fitted.machine.hidden, fitted.machine.visible, key=_bits)
    units, choices = side.units, _choices(side)
    count, places = choices**units.count, choices ** np.arange(units.count, dtype=np.int64)
    parts = []
    for first in range(0, count, _STATES_AT_ONCE):
        digits = np.arange(first, min(first + _STATES_AT_ONCE, count))[:, None] // places % choices
        if units.kind == "softmax":
            data = Coding(units).dataset(digits)
        else:
            data = Dataset(np.array(units.formulas.states, np.float32)[digits])
        parts.append(logsumexp(fitted.marginals(data, fitted.machine.opposite(side), rows=count)))
    return LogPartition(float(logsumexp(parts)), 0.0, "exact")


def _at_infinite_temperature(fitted: Fitted) -> float:
    sides = fitted.machine.visible, fitted.machine.hidden
    inputs = ((s.units, fitted.vector(s.base).astype(np.float64)) for s in sides)
    return sum(float(units.formulas.log_partition(units.split(z)).sum()) for units, z in inputs)


def _anneal(
    fitted: Fitted, hidden: Array, betas: Array, random: np.random.RandomState
) -> tuple[Array, Array]:
    """Takes chains through `betas`. Returns their log weights and their last hidden states."""
    fitted = replace(fitted, sampler=gibbs.Sampler())
    schedule = np.column_stack([betas[:-1], betas[1:]])
    log_weights, hidden = np.empty(len(hidden)), hidden.copy()
    with fitted.engine(
        fitted.flops(3 * len(hidden) * len(betas)), within_one=True, faithful=True
    ) as engine:
        for rows in chains.groups(fitted, len(hidden)):
            engine.write(fitted.state(**{gibbs.HIDDEN: hidden[rows]}))
            plan = gibbs.annealing_plan(fitted.machine, len(hidden[rows]))
            chains.advance(engine, plan, draw_key(random), schedule)
            ended = engine.read().carried
            log_weights[rows], hidden[rows] = ended[gibbs.TALLY][0, :, 0], ended[gibbs.HIDDEN][0]
    return chains.require_finite(log_weights), hidden


def _forward(
    fitted: Fitted, count: int, temperatures: int, random: np.random.RandomState
) -> tuple[Array, Array]:
    # At beta = 0 the visible units take no notice of the hidden ones.
    hidden = np.zeros((count, fitted.machine.widths[1]))
    return _anneal(fitted, hidden, np.linspace(0, 1, temperatures), random)


def ais(
    fitted: Fitted, count: int, temperatures: int, random: np.random.RandomState
) -> LogPartition:
    """Neal (2001), from the training data's frequencies (Salakhutdinov and Murray 2008)."""
    log_weights, _ = _forward(fitted, count, temperatures, random)
    shares = softmax(log_weights)
    if (effective := 1 / float(shares @ shares)) < min(10, count / 2):
        warnings.warn(
            f"Only about {effective:.0f} of the {count} chains carry weight, so the estimate is "
            "likely too low, by more than its standard error. Raise n_temperatures.",
            stacklevel=4,
        )
    value = _at_infinite_temperature(fitted) + logsumexp(log_weights) - math.log(count)
    return LogPartition(float(value), float(shares.std(ddof=1) * math.sqrt(count)), "ais")


def reverse_ais(
    fitted: Fitted, count: int, temperatures: int, random: np.random.RandomState, X: Any
) -> LogPartition:
    """Burda, Grosse and Salakhutdinov (2015), from rows of X or else from the chains of `ais`."""
    if X is None:
        log_weights, hidden = _forward(fitted, count, temperatures, random)
        hidden = hidden[random.choice(count, count, p=softmax(log_weights))]
    else:
        chosen = np.resize(random.permutation(X.shape[0]), count)
        data = fitted.coding.dataset(np.vstack([row_block(X, i, i + 1) for i in chosen]))
        side = fitted.machine.hidden
        hidden = chains.draw_on_host(side.units, fitted.marginals(data, side, summed=False), random)
    log_weights, _ = _anneal(fitted, hidden, np.linspace(1, 0, temperatures), random)
    value = _at_infinite_temperature(fitted) - log_weights.mean()
    stderr = log_weights.std(ddof=1) / math.sqrt(count)
    return LogPartition(float(value), float(stderr), "reverse-ais")
