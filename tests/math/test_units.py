import numpy as np
import pytest
from scipy import stats

from densekit._math.units import UNITS

Z = np.array([-30.0, -3, -0.2, 0, 1.5, 9])[:, None]
EVENLY = (np.arange(20_000)[:, None, None] + 0.5) / 20_000


@pytest.mark.parametrize("name", UNITS)
def test_the_mean_is_the_slope_of_the_log_partition_and_the_average_draw(name):
    unit = UNITS[name]
    z = np.hstack([Z, 0 * Z, 0 * Z + 1]) if name == "softmax" else Z
    step = 1e-5 * np.eye(z.shape[1])[0]
    slope = (unit.log_partition(z + step) - unit.log_partition(z - step)) / 2e-5
    np.testing.assert_allclose(unit.mean(z)[:, :1], slope, rtol=1e-6, atol=1e-8)
    drawn = unit.draw(np.broadcast_to(z, (len(EVENLY), *z.shape)), EVENLY)
    np.testing.assert_allclose(drawn.mean(axis=0), unit.mean(z), rtol=2e-4, atol=2e-4)


def test_a_rectified_mean_far_below_zero():
    z = np.array([-99.999, -100.001, -1e5], np.float32)
    np.testing.assert_allclose(UNITS["rectified"].mean(z), [0.009998, 0.009998, 1e-5], rtol=3e-3)


def test_rectified_draws_are_a_truncated_normal_s_quantiles():
    drawn = UNITS["rectified"].draw(Z + 0 * EVENLY[::500], EVENLY[::500])
    np.testing.assert_allclose(drawn, stats.truncnorm(-Z, np.inf, Z).isf(EVENLY[::500]), 1e-7)


@pytest.mark.parametrize("rate", [0.01, 0.9, 7.3, 800, 70_000])
def test_poisson_draws_have_its_distribution(rate):
    drawn = UNITS["poisson"].draw(np.full(EVENLY.shape, np.log(rate)), EVENLY)
    counts = np.unique(drawn)
    below = np.searchsorted(np.sort(drawn.ravel()), counts, "right") / len(drawn)
    assert np.abs(below - stats.poisson(rate).cdf(counts)).max() < 1e-3
