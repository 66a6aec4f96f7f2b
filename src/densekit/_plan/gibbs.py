"""Lowers a Boltzmann machine to plans for training, sampling and its likelihood.

The buffers that carry over from step to step are named here, since callers set and read them in
`State.carried`.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from densekit._math.streams import STREAM_WORDS
from densekit._plan import primitives as op
from densekit._plan.boltzmann import Boltzmann, Side
from densekit._plan.primitives import Buffer, Plan

HIDDEN, VISIBLE = "hidden", "visible"
BETAS, TALLY, KNOWN, TOTAL = "betas", "tally", "known", "total"
#: A step's random draws are told apart by a site under 2**16, of which each sweep takes two.
MOST_SWEEPS = 30_000
_COIN_SITE, _EXCHANGE_SITE, _DATA_SITE, _VISIBLE_SITE, _HIDDEN_SITE = range(5)


@dataclass(frozen=True)
class Sampler:
    """Whether units draw from streams of their own, and look the sigmoid up in a texture."""

    streams: bool = False
    texture: bool = False


@dataclass(frozen=True)
class Recipe:
    """How a step estimates the gradient."""

    sweeps: int = 1
    #: The number of persistent chains. With None, a chain starts at each row of the batch.
    chains: int | None = None
    temperatures: int = 1
    centred: bool = False
    momentum: bool = False
    #: Whether each value of the data is the chance of a 1, drawn anew in each step.
    binarize: bool = False
    #: Whether a softmax unit with no level set in a row is left out of that row's chain.
    leaves_out: bool = False
    sampler: Sampler = Sampler()


def _name(side: Side) -> str:
    return HIDDEN if side.is_hidden else VISIBLE


def _half_sweep(
    side: Side, given: Buffer, sample: Buffer | None, sampler: Sampler, site: int | None = None
) -> tuple[op.Propagate, op.Draw]:
    rows, units = given.rows, side.units
    inputs = Buffer(f"{_name(side)}_from_{given.name}", units.width, exact=True, rows=rows)
    streams = None
    if sampler.streams and sample is not None:
        width = units.count * STREAM_WORDS
        streams = Buffer(f"{_name(side)}_streams", width, rows=rows, dtype="uint32", carried=True)
    if site is None:
        site = _HIDDEN_SITE if side.is_hidden else _VISIBLE_SITE
    draw = op.Draw(side, inputs, sample, site=site, streams=streams, texture=sampler.texture)
    return op.Propagate(side, given, inputs), draw


def _column(name: str, rows: int) -> Buffer:
    return Buffer(name, 1, rows=rows, dtype="float64", carried=True)


@lru_cache(maxsize=64)
def training_plan(machine: Boltzmann, batch: int, recipe: Recipe) -> Plan:
    """One step of contrastive divergence, persistent or not, or of parallel tempering."""
    (visible, hidden), sampler = machine.widths, recipe.sampler
    rows = recipe.chains and recipe.chains * recipe.temperatures
    data, data_means = Buffer("data", visible), Buffer("data_means", hidden)
    v, means = Buffer(VISIBLE, visible, rows=rows), Buffer("means", hidden, rows=rows)
    h = Buffer(HIDDEN, hidden, rows=rows, carried=rows is not None)

    from_data, start = _half_sweep(machine.hidden, data, None if rows else h, sampler, _DATA_SITE)
    down, draw_v = _half_sweep(machine.visible, h, v, sampler)
    up, draw_h = _half_sweep(machine.hidden, v, h, sampler)
    if recipe.leaves_out:
        draw_v = replace(draw_v, present=data)
    if rows and recipe.temperatures > 1:
        draw_v, draw_h = (replace(d, betas=_column(BETAS, rows)) for d in (draw_v, draw_h))
    primitives: list[op.Primitive] = [
        op.Gather(data, coin=_COIN_SITE if recipe.binarize else None),
        from_data,
        replace(start, mean=data_means),
    ]
    if recipe.sweeps > 1:
        primitives.append(op.Repeat(recipe.sweeps - 1, (down, draw_v, up, draw_h)))
    energies = _column(TALLY, rows) if rows and recipe.temperatures > 1 else None
    last_v, last_h = (
        replace(d, site=d.site + 2 * (recipe.sweeps - 1), tally=energies) for d in (draw_v, draw_h)
    )
    if rows is None:  # these chains end here
        last_h = replace(last_h, sample=None, streams=None)
    primitives += [down, last_v, up, replace(last_h, mean=means)]
    if recipe.chains and energies and draw_h.betas:
        primitives.append(op.Exchange(h, energies, draw_h.betas, recipe.chains, _EXCHANGE_SITE))
    primitives.append(op.Contrast(data, data_means, v, means, recipe.chains, recipe.centred))
    primitives.append(op.Ascend(recipe.momentum))
    return Plan(machine, batch, tuple(primitives))


@lru_cache(maxsize=64)
def means_plan(
    machine: Boltzmann, batch: int, sides: tuple[Side, ...], *, texture: bool = False
) -> Plan:
    """The means of each of `sides` in turn, given the one before. The data precedes the first."""
    given = Buffer("data", machine.opposite(sides[0]).units.width)
    primitives: list[op.Primitive] = [op.Gather(given)]
    for side in sides:
        propagate, draw = _half_sweep(side, given, None, Sampler(texture=texture))
        given = Buffer(f"{_name(side)}_means", side.units.width, exact=side == sides[-1])
        primitives += [propagate, replace(draw, mean=given)]
    return Plan(machine, batch, (*primitives, op.Output(given)))


@lru_cache(maxsize=64)
def marginal_plan(machine: Boltzmann, batch: int, side: Side, *, summed: bool = True) -> Plan:
    """The log of each row's unnormalised probability with `side` summed out, or its inputs."""
    given = Buffer("data", machine.opposite(side).units.width)
    propagate, _ = _half_sweep(side, given, None, Sampler())
    if not summed:
        return Plan(machine, batch, (op.Gather(given), propagate, op.Output(propagate.out)))
    out = Buffer("marginal", 1, exact=True)
    marginal = op.Marginal(side, propagate.out, given, out)
    return Plan(machine, batch, (op.Gather(given), propagate, marginal, op.Output(out)))


@lru_cache(maxsize=64)
def sampling_plan(
    machine: Boltzmann, rows: int, sampler: Sampler, *, clamped: bool = False
) -> Plan:
    """One Gibbs sweep, from `VISIBLE` through `HIDDEN` and back.

    If `clamped`, visible units keep their values in `KNOWN`, but for those that are NaN, and their
    means are added to `TOTAL`.
    """
    v = Buffer(VISIBLE, machine.widths[0], rows=rows, carried=True)
    h = Buffer(HIDDEN, machine.widths[1], rows=rows, carried=True)
    down, draw = _half_sweep(machine.visible, h, v, sampler)
    if clamped:
        known, total = (replace(v, name=name, exact=True) for name in (KNOWN, TOTAL))
        draw = replace(draw, known=known, total=total)
    return Plan(machine, rows, (*_half_sweep(machine.hidden, v, h, sampler), down, draw))


@lru_cache(maxsize=64)
def annealing_plan(machine: Boltzmann, rows: int) -> Plan:
    """One step of annealed importance sampling, from `HIDDEN`. Log weights add up in `TALLY`."""
    v = Buffer(VISIBLE, machine.widths[0], rows=rows)
    h = Buffer(HIDDEN, machine.widths[1], rows=rows, carried=True)
    primitives: list[op.Primitive] = []
    for side, given, sample in ((machine.visible, h, v), (machine.hidden, v, h)):
        propagate, draw = _half_sweep(side, given, sample, Sampler())
        primitives += [propagate, replace(draw, anneals=True, tally=_column(TALLY, rows))]
    return Plan(machine, rows, tuple(primitives))
