"""The benchmark's own checks. No speed is judged here."""

from dataclasses import replace

import pytest

from benchmarks import chart, floors, gibbs, prediction
from benchmarks.contenders import densekit_fit, sklearn_fit
from benchmarks.steps import Timing, report
from benchmarks.workloads import WORKLOADS, GibbsWorkload, Workload

SMALL = Workload((9, 16, 3), 32, 20)


@pytest.mark.parametrize("workload", [SMALL, replace(SMALL, regression=True, activation="tanh")])
def test_contenders_learn_the_same_thing(workload):
    ours, theirs = densekit_fit(workload, "cpu"), sklearn_fit(workload, "cpu")
    assert ours(20) == pytest.approx(theirs(20), rel=1e-3)
    assert ours(20) < 0.9 * ours(1)


def test_an_rbm_learns_the_benchmark_s_patterns():
    fit = gibbs.densekit_fit(GibbsWorkload((100, 40), 20, 50), "cpu")
    assert fit(20) < 0.7 * fit(1)


@pytest.mark.parametrize(("loss", "sound"), [(1.05, True), (1.2, False), (float("nan"), False)])
def test_the_ratio_is_to_the_fastest_peer_and_a_stray_loss_fails(capsys, loss, sound):
    timings = {
        "densekit": Timing(10, loss, SMALL),
        "a": Timing(90, 9, SMALL),
        "b": Timing(25, 1, SMALL),
    }
    assert report({"small": timings}, list(timings)) is sound
    assert "**2.50**" in capsys.readouterr().out


def test_floors_agree_with_a_count_by_hand():
    arithmetic, moved, phases = floors.floors(WORKLOADS["default"])
    assert arithmetic == pytest.approx(2 * 200 * (2 * 784 * 100 + 3 * 100 * 10) / 495e6, rel=0.02)
    assert (moved, phases) == (pytest.approx(4 * 200 * 784 / 3.35e6), None)
    assert floors.floors(WORKLOADS["deep"])[2] == pytest.approx(7 * 1.02)


def test_contenders_predict_the_same_thing():
    ours, theirs = (prediction.timed(name, 50, "cpu")[1] for name in ("densekit", "sklearn"))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_the_chart_has_every_workload_that_the_manual_has_timed():
    found = chart.ratios((chart.DOCS / "performance.md").read_text())
    assert found.keys() == WORKLOADS.keys()
