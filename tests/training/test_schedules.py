import numpy as np

from densekit._training.schedules import Schedule


def test_cosine_falls_step_by_step_from_the_first_rate_to_zero():
    schedule = Schedule("cosine", 0.2, epochs=2)
    rates = schedule.rates(range(2), 3, [0, 9]).ravel()
    np.testing.assert_allclose(rates, [0.2, 0.18660254, 0.15, 0.1, 0.05, 0.01339746], rtol=1e-6)


def test_only_adaptive_answers_a_plateau_and_only_down_to_a_millionth():
    assert not Schedule("constant", 0.1, 9).cut()
    schedule = Schedule("adaptive", 1e-4, 9)
    assert [schedule.cut() for _ in range(5)] == [True, True, True, False, False]
    np.testing.assert_allclose(schedule.rates(range(1), 1, [0]), [[8e-7]])
