"""Every engine against the float64 reference, on Boltzmann machines.

All engines draw the same numbers, so they agree draw for draw. At TF32 and bf16 a number now and
then falls between two engines' probabilities, and a chain then goes its own way; the seeds and
sizes here are such that none does, or a test compares most rows only.
"""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from densekit._math.optimizers import Moments
from densekit._plan import gibbs
from densekit._plan.gibbs import Recipe, Sampler
from densekit._plan.inputs import Settings
from tests.engines.machines import PAIRS, Machine
from tests.engines.problems import error

STREAMS = Sampler(streams=True)
PENALTIES = Settings(
    alpha=0.1, l1=0.05, sparsity_target=0.1, sparsity_cost=0.4, moments=Moments(0.6)
)
TRAINING = {
    "cd": Machine(within_one=True),
    "cd-3": Machine(
        PAIRS[1], (33, 18), 5, 7, Recipe(3, centred=True, sampler=STREAMS), PENALTIES, True
    ),
    "pcd": Machine(
        PAIRS[0], (5, 17), 7, 12, Recipe(1, 3, 1, True, True, binarize=True), PENALTIES, False, True
    ),
    "pt": Machine(PAIRS[3], (6, 5), 4, 14, Recipe(2, 3, 6, momentum=True), PENALTIES, True),
    "potts-pt": Machine(PAIRS[2], (7, 3), 9, 11, Recipe(1, 2, 3, True, sampler=STREAMS)),
    "ratings": Machine(("softmax", "bernoulli"), (19, 4), 5, 8, Recipe(leaves_out=True), levels=2),
    "counts": Machine(PAIRS[4], (1, 1), 17, 18, Recipe(chains=1)),
}


def assert_states_match(machine, got, want, tolerance):
    net = machine.network
    for layer in net.layers:
        for part in (layer.weights, layer.biases):
            ours, theirs = part(got.parameters[0]), part(want.parameters[0])
            # A change is known only to within the rounding of the parameter that it was added to.
            bound = 5 * tolerance * (np.linalg.norm(theirs) + 0.02 * theirs.size**0.5)
            assert np.linalg.norm(ours - theirs) <= bound, (layer.index, part.__name__)
    if machine.recipe.momentum:
        assert error(got.slots, want.slots) < 5 * tolerance
    assert got.steps == want.steps
    assert got.carried.keys() == want.carried.keys()
    for name, array in want.carried.items():
        slack = 0 if "streams" in name else 5 * tolerance
        np.testing.assert_allclose(got.carried[name], array, rtol=slack, atol=slack)


def assert_rows_match(candidate, got, want):
    apart = np.abs(got - want).max(axis=1) > 20 * candidate.tolerance * (1 + np.abs(want).max())
    assert apart.mean() <= (0.2 if candidate.precision in ("tf32", "bf16") else 0)


@pytest.mark.parametrize("name", TRAINING)
def test_training(candidate, name):
    machine = TRAINING[name]
    with candidate.open(machine) as engine:
        got = machine.train(engine)
        cut = machine.train(engine, cuts=(1,))
    assert_states_match(machine, got, machine.train(machine.reference()), candidate.tolerance)
    assert cut.parameters.tobytes() == got.parameters.tobytes()


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_means_and_marginals(candidate, kinds):
    machine = Machine(kinds, (21, 5), 16, 19)
    net, tolerance = machine.network, 2 * candidate.tolerance
    hidden = machine.states(net.hidden, 3)
    cases = [
        (gibbs.means_plan(net, 16, (net.hidden, net.visible)), sparse.csr_array(machine.data.X)),
        (gibbs.marginal_plan(net, 16, net.hidden), None),
        (gibbs.marginal_plan(net, 16, net.visible), hidden),
    ]
    with candidate.open(machine) as engine:
        for plan, X in cases:
            want = machine.forward(machine.reference(), plan, X)
            assert error(machine.forward(engine, plan, X), want) < tolerance


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_annealing_and_clamped_sampling(candidate, kinds):
    machine = Machine(kinds, (6, 3), levels=3, within_one=kinds == PAIRS[0])
    net, rows = machine.network, 15
    start = machine.states(net.visible, rows)
    known = start.copy()
    net.visible.units.split(known)[machine.rng.random((rows, 6)) < 0.6] = np.nan
    schedule = np.array([[0, 0.4], [0.4, 0.5], [0.5, 1]])
    cases = [
        (gibbs.annealing_plan(net, rows), {}),
        (
            gibbs.sampling_plan(net, rows, Sampler(), clamped=True),
            {gibbs.VISIBLE: start, gibbs.KNOWN: known},
        ),
    ]
    with candidate.open(machine) as engine:
        for plan, carried in cases:
            got = machine.advance(engine, plan, schedule, **carried)
            want = machine.advance(machine.reference(), plan, schedule, **carried)
            for name in want.keys() - {gibbs.KNOWN}:
                assert_rows_match(candidate, got[name], want[name])


@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
def test_draws_far_out_in_the_tails(candidate, kinds):
    machine = Machine(kinds, (40, 40), levels=2)
    net, flat = machine.network, machine.parameters[0]
    net.layers[0].weights(flat)[:] = 0
    for side in (net.visible, net.hidden):
        reach = 12 if side.units.kind == "poisson" else 40
        side.biases.biases(flat)[:] = np.linspace(-40, reach, side.units.width)
    plan = gibbs.sampling_plan(net, 9, Sampler())
    with candidate.open(machine) as engine:
        got = machine.advance(engine, plan, np.ones((2, 2)))
    want = machine.advance(machine.reference(), plan, np.ones((2, 2)))
    slack = 3 * candidate.tolerance
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=slack, atol=slack)


def test_softmax_units_beyond_one_block_s_reach(candidate):
    machine = replace(TRAINING["ratings"], counts=(300, 2), levels=3, rows=3, batch=3)
    plan = gibbs.marginal_plan(machine.network, 3, machine.network.visible)
    hidden = np.array([[0, 1], [1, 1]], np.uint8)
    with candidate.open(machine) as engine:
        got, marginal = machine.train(engine), machine.forward(engine, plan, hidden)
    assert error(marginal, machine.forward(machine.reference(), plan, hidden)) < candidate.tolerance
    want = machine.train(machine.reference())
    rough = candidate.precision in ("tf32", "bf16")
    assert error(got.parameters, want.parameters) < (0.2 if rough else 10 * candidate.tolerance)
