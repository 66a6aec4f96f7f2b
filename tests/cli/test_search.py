import json
import re
from pathlib import Path

import numpy as np
import pytest

import densekit as dk
from densekit._cli import searching
from tests.cli.tables import QUICK, write

SEARCH = "--trials 4 --cv 2"


def test_the_saved_model_is_what_train_gives_with_the_best_flags(run, frame):
    said = run(f"search customers.csv --target churn {SEARCH} {QUICK} -o best")
    assert "8 of them trained together" in said.err
    flags = re.search(r"Best of 4 trials, in [\d.]+ s: (.*)", said.out)[1]
    assert "--hidden" not in flags
    run(f"train customers.csv --target churn {QUICK} {flags.replace('the defaults', '')} -o again")
    np.testing.assert_array_equal(dk.load("best")._parameters, dk.load("again")._parameters)
    assert "on 400 rows" in run("evaluate best customers.csv").out


@pytest.mark.parametrize(("target", "metric"), [("churn", "accuracy"), ("spend", "rmse")])
def test_the_test_rows_never_steer_it(run, frame, target, metric):
    write(frame.assign(spend=100 - frame.spend), "flipped.csv")
    line = f"search customers.csv --target {target} {SEARCH} {QUICK} --json --test"
    first, second = (json.loads(run(f"{line} {n}.csv").out) for n in ("customers", "flipped"))
    assert (first["best"], first["cv_score"]) == (second["best"], second["cv_score"])
    assert first[metric] != second[metric]


@pytest.mark.parametrize("target", ["churn", "spend"])
def test_a_setting_that_learns_beats_one_that_cannot(run, frame, monkeypatch, target):
    settings = [{}, {"learning_rate_init": 1e-9}, {"learning_rate_init": 0.03}]
    monkeypatch.setattr(searching, "_settings", lambda *_: settings)
    line = f"search customers.csv --target {target} {SEARCH} {QUICK} --json"
    assert json.loads(run(line).out)["best"] != settings[1]


def test_arrays_are_searched_over_two_widths(run, frame):
    np.savez("set.npz", X=frame[["spend", "noise"]].to_numpy(), y=frame.spend.to_numpy() > 50)
    said = run("search set.npz --trials 6 --cv 2 --epochs 3 -o best --report page.html --json")
    result, model = json.loads(said.out), dk.load("best")
    assert (type(model), result["trials"], result["rows"]) == (dk.MLPClassifier, 6, 360)
    assert result["accuracy"] > result["baseline"]
    assert all(np.array_equal(model.get_params()[k], v) for k, v in result["best"].items())
    widths = set(re.findall(r"--hidden ([\d,]+)", Path("page.html").read_text()))
    assert widths == {"128,128", "256,256"}


def test_when_every_trial_fails_the_cause_is_given(run, frame):
    said = run(f"search customers.csv --target churn {SEARCH} --hidden 3000000,3000000", 2)
    assert "The model would take" in said.err.splitlines()[-1]
    assert "Traceback" not in said.err
