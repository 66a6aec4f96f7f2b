"""`RBM` against sums over every state."""

import numpy as np
import pytest
from scipy import stats

from tests.models.rbm.small import PAIRINGS, Small

pairings = pytest.mark.parametrize("kinds", PAIRINGS, ids="-".join)
native = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
#: Every kind of unit once, for the slower checks.
EACH_KIND = [
    ("bernoulli", "rectified"),
    ("spin", "gaussian"),
    ("softmax", "bernoulli"),
    ("gaussian", "spin"),
    ("poisson", "bernoulli"),
]


def assert_frequencies_match(small, samples):
    if small.rbm.visible == "gaussian":  # a mixture of unit Gaussians, seen along three directions
        centres = small.rbm.intercept_visible_ + small.h @ small.rbm.components_
        for way in np.array([[1, 0], [0, 1], [0.6, -0.8]]):
            shares = stats.norm.cdf((samples @ way)[:, None] - centres @ way) @ small.joint.sum(0)
            assert stats.kstest(shares, "uniform").pvalue > 1e-4
        return
    expected = small.p * len(samples)
    common = expected > 10
    found = np.array([(samples == row).all(axis=1).sum() for row in small.X[common]])
    misfit = ((found - expected[common]) ** 2 / expected[common]).sum()
    assert expected[common].sum() > 0.98 * len(samples)
    assert stats.chi2(common.sum()).sf(misfit) > 1e-4


@native
@pairings
@pytest.mark.parametrize("rng", ["philox", "taus-clcg4"])
def test_samples_have_the_exact_frequencies(kinds, rng, device):
    small = Small(*kinds, rng=rng, device=device)
    assert_frequencies_match(small, small.rbm.sample(10_000, 50, random_state=0))


def test_that_check_notices_another_distribution():
    for kinds in EACH_KIND:
        samples = Small(*kinds, scale=0.3).rbm.sample(10_000, 30, random_state=0)
        with pytest.raises(AssertionError):
            assert_frequencies_match(Small(*kinds), samples)


@pairings
def test_exact_likelihoods(kinds, device):
    small = Small(*kinds, device=device)
    found = small.rbm.log_partition()
    assert (found.method, found.stderr) == ("exact", 0)
    assert found.value == pytest.approx(small.log_z, abs=1e-6)
    wanted = np.log(small.p)
    if kinds[0] == "gaussian":  # a density, where the grid has a probability
        wanted -= small.v_logs + (small.X**2).sum(axis=1) / 2
    np.testing.assert_allclose(small.rbm.log_likelihood(small.X), wanted, atol=1e-6)


@native
@pairings
def test_annealing_finds_the_partition_function_both_ways(kinds, device):
    small = Small(*kinds, device=device, random_state=0)
    rows = small.X[np.random.default_rng(0).choice(len(small.X), 50, p=small.p)]
    for method, X in (("ais", None), ("reverse-ais", None), ("reverse-ais", rows)):
        found = small.rbm.log_partition(method, X=X, n_chains=64, n_temperatures=500)
        assert 0 < found.stderr < 0.03
        assert abs(found.value - small.log_z) < min(0.1, 5 * found.stderr + 0.02)


@pytest.mark.parametrize("kinds", EACH_KIND, ids="-".join)
def test_pseudo_likelihood_and_imputation_follow_the_conditionals(kinds, device):
    small = Small(*kinds, device=device, random_state=0)
    row = small.p.argsort()[-3]
    x, log_density = small.X[row], small.rbm.log_likelihood(small.X[[row]])[0]
    wanted, asked, means = 0, [], []
    for unit in range(len(x)):
        alike = np.delete(x == small.X, unit, axis=1).all(axis=1)
        wanted += log_density - np.log(small.p[alike].sum())
        if kinds[0] == "gaussian":  # the other unit's share of the grid
            wanted += np.log(np.diff(_edges(small.X[:, 0]))[_place(small.X[:, 0], x[1 - unit])])
        asked.append(np.where(np.arange(len(x)) == unit, np.nan, x))
        shares = small.p[alike] / small.p[alike].sum()
        values = small.X[alike, unit]
        means.append(values[shares.argmax()] if kinds[0] == "softmax" else shares @ values)
    assert small.rbm.pseudo_likelihood([x])[0] == pytest.approx(wanted, abs=1e-5)
    filled = small.rbm.impute(np.repeat(asked, 40, axis=0), steps=100)
    found = np.diagonal(filled.reshape(len(x), 40, -1), axis1=0, axis2=2)
    np.testing.assert_allclose(np.mean(found, axis=0), means, atol=0.15)


def _edges(values):
    return np.append(0, 9 * np.polynomial.legendre.leggauss(len(np.unique(values)))[1].cumsum())


def _place(values, value):
    return np.searchsorted(np.unique(values), value)


@native
@pytest.mark.parametrize("kinds", EACH_KIND, ids="-".join)
@pytest.mark.parametrize(
    "chains",
    [
        {"method": "cd", "k": 30},
        {"method": "pcd", "k": 30, "n_chains": 30_000},
        {"method": "pt", "k": 1, "n_chains": 10_000, "n_temperatures": 3},
    ],
    ids=lambda chains: chains["method"],
)
def test_long_chains_give_the_exact_gradient(kinds, chains, device):
    arguments = {"centered": False, "batch_size": 30_000, "learning_rate": 1e-12, "random_state": 0}
    small = Small(*kinds, **chains, **arguments, device=device)
    rng, rbm = np.random.default_rng(0), small.rbm
    rows, weights = rng.choice(small.p.argsort()[-5:], 30_000), rng.random(30_000)
    for _ in range(15 * (chains["method"] == "pt")):
        rbm.partial_fit(small.X[rows[:100]])
    before = rbm.components_, rbm.intercept_visible_, rbm.intercept_hidden_
    rbm.set_params(learning_rate=1).partial_fit(small.X[rows], sample_weight=weights)
    after = rbm.components_, rbm.intercept_visible_, rbm.intercept_hidden_
    exact = small.gradient(rows, weights)
    assert np.abs(exact[0]).max() > 0.12
    for old, new, wanted in zip(before, after, exact, strict=True):
        np.testing.assert_allclose(new - old, wanted, atol=0.04)


@native
def test_tempering_crosses_between_modes_that_gibbs_sampling_cannot(device):
    shares = {}
    for method in ("pcd", "pt"):
        small = Small("spin", "spin", method=method, n_chains=2000, learning_rate=1e-12)
        rbm = small.rbm.set_params(batch_size=1, random_state=0, device=device)
        rbm.components_, rbm.intercept_hidden_ = np.full((3, 3), 2.0), np.full(3, 0.2)
        rbm.intercept_visible_, rbm.h_samples_ = np.zeros(3), -np.ones((2000, 3))
        shares[method] = (rbm.partial_fit(np.ones((300, 3))).h_samples_[:2000] > 0).mean()
    assert shares["pcd"] < 0.02
    assert shares["pt"] == pytest.approx(1 / (1 + np.exp(-1.2)), abs=0.03)
