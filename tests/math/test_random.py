import numpy as np
import pytest
from scipy.stats import chisquare

from densekit._math.random import draw_64, draws, dropout_factors, permute, philox


def test_philox_gives_the_published_answers():
    assert philox((0, 0, 0, 0), 0).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = philox((2**32 - 1,) * 4, 2**64 - 1)
    assert ones.tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 1000, 65537])
def test_a_permutation_takes_each_row_once(count):
    np.testing.assert_array_equal(np.sort(permute(np.arange(count), count, 99)), np.arange(count))


def test_any_two_rows_are_as_likely_to_start_an_epoch():
    keys = np.random.default_rng(0).integers(2**63, size=1500).tolist()
    starts = np.array([permute(np.arange(2), 6, key) for key in keys])
    counts = np.bincount(6 * starts[:, 0] + starts[:, 1], minlength=36)
    assert chisquare(counts[np.arange(36) % 7 != 0]).pvalue > 0.001


def test_dropout_keeps_the_mean_and_differs_by_seed_step_and_site():
    factors = dropout_factors(0.3, (300, 301), 1, 2, 3)
    assert (factors == 0).mean() == pytest.approx(0.3, abs=0.005)
    assert factors.mean() == pytest.approx(1, abs=0.01)
    for other in ((2, 2, 3), (1, 3, 3), (1, 2, 4), (1, 2 + 2**32, 3)):
        correlation = np.corrcoef(factors.ravel(), dropout_factors(0.3, (300, 301), *other).ravel())
        assert abs(correlation[0, 1]) < 0.02


def test_one_wide_draw_is_the_first_two_words():
    for seed, step in [(0, 0), (2**64 - 5, 2**40 + 3)]:
        assert draw_64(seed, step, 9) == draws((1, 2), seed, step, 9).view(np.uint64)[0, 0]
