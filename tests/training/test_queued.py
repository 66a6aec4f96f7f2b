"""One model's epochs, on an engine that is given several before the first is heard of."""

import signal
from itertools import count

import numpy as np
import pytest

import densekit as dk
from densekit import nn
from densekit._engines.base import Engine
from densekit._engines.reference.engine import ReferenceEngine
from densekit._models.sequential.training import Training
from densekit._training import loop

X = np.random.default_rng(0).random((40, 6))
ARGUMENTS = {"batch_size": 20, "n_iter_no_change": 2, "tol": 0, "random_state": 0}


@pytest.fixture
def courses(monkeypatch):
    """Makes the reference engine queue, and lists the epochs that each `start` is given."""
    lengths = []

    def start(self, plan, data, stretches):
        lengths.append(len(stretches))
        losses = Engine.start(self, plan, data, stretches)()
        return lambda: losses

    monkeypatch.setattr(ReferenceEngine, "queues", True)
    monkeypatch.setattr(ReferenceEngine, "start", start)
    return lengths


def fit(epochs):
    model = dk.MLPRegressor(hidden_layer_sizes=(5,), max_iter=epochs, device="reference")
    return model.set_params(**ARGUMENTS).fit(X, X[:, 0])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_ctrl_c_counts_every_epoch_that_was_trained(courses, monkeypatch):
    start, calls = ReferenceEngine.start, count()

    def interrupted(*arguments):
        wait = start(*arguments)
        if next(calls) == 1:
            signal.raise_signal(signal.SIGINT)
        return wait

    monkeypatch.setattr(ReferenceEngine, "start", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        cut = fit(100)
    assert 3 < cut.n_iter_ == sum(courses) < 100
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    whole = fit(cut.n_iter_)
    assert cut.loss_curve_ == whole.loss_curve_
    np.testing.assert_array_equal(cut.coefs_[0], whole.coefs_[0])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_few_shuffles_are_held_at_once(courses, monkeypatch):
    monkeypatch.setattr(loop, "_COURSE_ROWS", 2 * len(X))
    fit(9)
    assert (max(courses), sum(courses)) == (2, 9)


@pytest.mark.parametrize("steps_per_epoch", [None, 2])
def test_a_sequential_s_queued_epochs_equal_the_others(courses, monkeypatch, steps_per_epoch):
    sequences, queued, runs = X.reshape(20, 2, 6), [], []
    queue = Training._queue
    monkeypatch.setattr(Training, "_queue", lambda *a: queued.append(queue(*a)))
    for queues in (True, False):
        monkeypatch.setattr(ReferenceEngine, "queues", queues)
        layers = [nn.Input((2, 6)), nn.Dense(5, "tanh"), nn.Dropout(0.2), nn.Dense(1)]
        model = nn.Sequential(layers, device="reference", random_state=0)
        model.compile("adam", "mse")
        arguments = {"initial_epoch": 1, "steps_per_epoch": steps_per_epoch, "verbose": 0}
        history = model.fit(sequences, sequences[..., :1], 7, 5, **arguments)
        runs.append((history.epoch, history.history["loss"], model.get_weights()[0].tobytes()))
    assert len(queued) == (steps_per_epoch is None)
    assert runs[0] == ([1, 2, 3, 4], pytest.approx(runs[1][1], rel=1e-12), runs[1][2])
