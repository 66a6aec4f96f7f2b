import numpy as np
from scipy import stats

from densekit._math import streams


def test_lfsr113_gives_its_known_outputs():
    words = np.full(4, 987654321, np.uint32)
    assert [streams.lfsr113(words) for _ in range(3)] == [3952563604, 1192989748, 2423800670]


def test_clcg4_gives_its_known_outputs():
    words = np.array([11111111, 22222222, 33333333, 44444444], np.uint32)
    outputs = [streams.clcg4(words) for _ in range(3)]
    np.testing.assert_allclose(
        outputs, [0.90587718250437, 0.47279111812207, 0.36845768553168], 1e-13
    )


def test_a_stream_is_their_sum_modulo_one():
    state = np.array([[[987654321] * 4 + [11111111, 22222222, 33333333, 44444444]]], np.uint32)
    wanted = (3952563604 / 2**32 + 0.90587718250437) % 1
    assert abs(streams.advance(state, 0, 0)[0, 0] / 2**32 - wanted) < 2**-32


def test_streams_are_seeded_apart_and_within_range():
    states = np.zeros((2, 2, 30, 40, 8), np.uint32)
    words = [streams.advance(states[seed, side], seed, side) for seed, side in np.ndindex(2, 2)]
    assert len(np.unique(states.reshape(-1, 8), axis=0)) == 4800
    assert (states[..., 4:] > 0).all()
    assert stats.kstest(np.ravel(words) / 2**32, "uniform").pvalue > 0.01
