"""Faults that users of similar tools have met, on every engine."""

import copy
import gc
import pickle
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning, NotFittedError

import densekit as dk
from densekit._engines import select

pytestmark = pytest.mark.filterwarnings(
    "ignore:Stochastic Optimizer", "ignore:The model predicts one class"
)
X = np.random.default_rng(0).random((40, 2))
Y = (3 * X[:, 0]).astype(int)


def assert_same_weights(first, second):
    for a, b in zip(
        first.coefs_ + first.intercepts_, second.coefs_ + second.intercepts_, strict=True
    ):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("seed", [0, np.random.RandomState(0)])
def test_partial_fit_after_a_round_trip_makes_the_same_update(device, tmp_path, seed):
    model = dk.MLPClassifier(
        max_iter=3, batch_size=8, dropout=0.2, random_state=seed, device=device
    ).fit(X, Y)
    dk.save(model, tmp_path / "model")
    copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model), dk.load(tmp_path / "model")]
    before = model.coefs_[0]
    assert not np.array_equal(model.partial_fit(X, Y).coefs_[0], before)
    for other in copies:
        assert_same_weights(other.partial_fit(X, Y), model)
        assert other.loss_curve_ == model.loss_curve_


def test_a_model_from_a_gpu_loads_onto_the_cpu(device, tmp_path, monkeypatch):
    model = dk.MLPClassifier(max_iter=30, device=device).fit(X, Y)
    want = model.predict_proba(X)
    dk.save(model.set_params(device="cuda", precision="tf32"), tmp_path / "model")
    pickled = pickle.dumps(model)
    monkeypatch.setattr(select, "why_no_gpu", lambda *_: "no NVIDIA driver is installed.")
    for loaded in (dk.load(tmp_path / "model"), pickle.loads(pickled)):
        assert (loaded.device, loaded.precision) == ("cpu", "auto")
        np.testing.assert_allclose(loaded.predict_proba(X), want, atol=3e-3)


def test_text_labels_and_a_data_frame_with_early_stopping(device):
    frame, y = pd.DataFrame(X, columns=["a", "b"]), pd.Series(np.where(X[:, 0] > 0.5, "yes", "no"))
    model = dk.MLPClassifier(
        early_stopping=True, learning_rate_init=0.1, random_state=0, device=device
    )
    with warnings.catch_warnings(action="error"):
        predicted = model.fit(frame, y).predict(frame)
    assert set(predicted) == {"no", "yes"}
    assert list(model.feature_names_in_) == ["a", "b"]


def test_partial_fit_with_warm_start_takes_a_chunk_of_one_class(device):
    model = dk.MLPClassifier(warm_start=True, device=device).partial_fit(X, Y, classes=[0, 1, 2])
    model.partial_fit(X[Y == 1], Y[Y == 1])
    assert (model.t_, model.predict_proba(X).shape) == (40 + np.sum(Y == 1), (40, 3))


@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_a_new_rate_takes_effect_between_partial_fits(device, solver):
    changes = []
    for rate in (0.01, 0.03):
        model = dk.MLPRegressor(
            solver=solver, momentum=0, random_state=0, device=device
        ).partial_fit(X, Y)
        before = model.intercepts_[-1]
        changes.append(
            model.set_params(learning_rate_init=rate).partial_fit(X, Y).intercepts_[-1] - before
        )
    np.testing.assert_allclose(changes[1], 3 * changes[0], rtol=1e-4)


def test_divergence_is_named_and_under_early_stopping_only_warns(device):
    model = dk.MLPRegressor(
        solver="sgd", learning_rate_init=10, activation="identity", random_state=0, device=device
    )
    message = "^Solver produced non-finite parameter weights.*diverged: lower learning_rate_init"
    with pytest.raises(ValueError, match=message):
        model.fit(X, 100 * X[:, 0])
    with pytest.raises(NotFittedError):
        model.predict(X)
    with pytest.warns(ConvergenceWarning, match="diverged.*lower learning_rate_init"):
        model.set_params(early_stopping=True).fit(X, 100 * X[:, 0])
    assert np.isfinite(model.predict(X)).all()


def test_a_model_that_predicts_one_class_says_so(device):
    points = np.random.default_rng(0).random((300, 2))
    y = np.abs(points[:, 0] - 0.5) > 0.2
    model = dk.MLPClassifier((16, 16), "logistic", random_state=0, device=device)
    with pytest.warns(ConvergenceWarning, match="predicts one class"):
        model.fit(points, y)
    with warnings.catch_warnings(action="error"):
        model.set_params(scaling="standard", learning_rate_init=0.05, max_iter=2000).fit(points, y)
    assert model.score(points, y) > 0.95


def test_a_batch_of_zero_weights_trains_and_negative_weights_are_refused(device):
    model = dk.MLPRegressor(
        batch_size=2, shuffle=False, learning_rate_init=0.01, random_state=0, device=device
    )
    model.fit(X[:4], [50, 50, 1, 1], sample_weight=[0, 0, 1, 1])
    np.testing.assert_allclose(model.predict(X[2:4]), 1, atol=0.2)
    with pytest.raises(ValueError, match="Negative values"):
        model.fit(X[:4], Y[:4], sample_weight=[-1, 0, 1, 1])


@pytest.mark.parametrize("kind", [dk.MLPClassifier, dk.MLPRegressor])
def test_a_column_of_targets_gives_the_same_model(device, kind):
    options = {"max_iter": 3, "random_state": 0, "device": device}
    with pytest.warns(DataConversionWarning):
        model = kind(**options).fit(X, Y[:, None])
    assert_same_weights(model, kind(**options).fit(X, Y))


@pytest.mark.parametrize("y", [Y, Y > 0, np.column_stack([Y > 0, Y > 1])])
def test_log_probabilities_stay_finite(device, y):
    model = dk.MLPClassifier(
        max_iter=50, learning_rate_init=0.1, random_state=0, device=device
    ).fit(X, y)
    logs = model.predict_log_proba([[1e4, 1e4], [-1e4, -1e4], [1e4, -1e4]])
    assert np.isfinite(logs).all()
    assert logs.min() < -800


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_features_stay_finite(device, dtype):
    rows = np.array([[9e4, 1], [1, 9e4]], dtype)
    model = dk.MLPClassifier(max_iter=20, random_state=0, device=device).fit(rows, [0, 1])
    assert np.isfinite(model.loss_curve_).all()
    assert np.isfinite(model.predict_proba(rows)).all()
    assert model.coefs_[0].dtype == model.predict_proba(rows).dtype == dtype


@pytest.mark.parametrize("rows", [1, 127, 129])
@pytest.mark.parametrize("width", [1, 7, 130])
def test_ragged_rows_and_widths_match_the_reference(device, rows, width):
    data = np.random.default_rng(rows).random((rows, width))
    options = {"hidden_layer_sizes": (width,), "activation": "tanh", "solver": "sgd", "max_iter": 3}
    options |= {"batch_size": min(rows, 128), "shuffle": False, "random_state": 0}
    got, want = (
        dk.MLPRegressor(**options, device=name, precision=precision)
        .fit(data, data.sum(axis=1) / width)
        .predict(data)
        for name, precision in ((device, "float32"), ("reference", "float64"))
    )
    np.testing.assert_allclose(got, want, atol=1e-5)


def resident_bytes():
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * 4096 if statm.exists() else 0


def test_memory_stays_flat_over_fifty_models(device, request):
    gpu = request.getfixturevalue("gpu") if device == "cuda" else None

    def fit_and_drop(times):
        for _ in range(times):
            dk.MLPClassifier((500, 500), max_iter=1, device=device).fit(X, Y).predict(X)
        return resident_bytes(), gpu.allocated_bytes if gpu else 0

    gc.collect()
    gc.disable()  # dropping a model must be enough
    try:
        (host, on_device), (host_after, on_device_after) = fit_and_drop(5), fit_and_drop(50)
    finally:
        gc.enable()
    assert host_after - host < 40 << 20  # each model's state is 6 MiB
    assert on_device_after == on_device


@pytest.mark.parametrize("monitor", ["score", "loss"])
def test_the_best_epoch_is_kept_though_patience_never_ran_out(device, monitor):
    y = X[:, 0] > 0.5
    options = {"learning_rate_init": 0.02, "batch_size": 20, "random_state": 0, "device": device}
    model = dk.MLPClassifier(
        max_iter=4, n_iter_no_change=9, early_stopping=True, monitor=monitor, **options
    )
    model.fit(X, y, X_val=X, y_val=~y)
    costs = (
        model.validation_loss_curve_ if monitor == "loss" else np.negative(model.validation_scores_)
    )
    best = int(np.argmin(costs))
    assert (model.n_iter_, best < 3) == (4, True)
    assert_same_weights(model, dk.MLPClassifier(max_iter=best + 1, **options).fit(X, y))
    assert model.best_validation_score_ == model.score(X, ~y)


@pytest.mark.parametrize(
    ("features", "y", "message"),
    [
        (np.where(X > 0.9, np.nan, X), Y, "contains NaN"),
        (np.where(X > 0.9, np.inf, X), Y, "contains infinity"),
        (X, np.where(Y > 1, np.nan, Y), "y contains NaN"),
        (X[:, 0], Y, "Expected 2D array"),
        (X[:, :, None], Y, "dim 3"),
        (X[:0], Y[:0], "0 sample"),
        (X[:, :0], Y, "0 feature"),
        (X, Y[:39], "inconsistent numbers of samples"),
        (X, X[:, 0], "Unknown label type"),
        (sparse.csr_array(([1.0], [7], [0] + [1] * 40), shape=(40, 2)), Y, "damaged sparse matrix"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_whole(device, features, y, message):
    model = dk.MLPClassifier(max_iter=1, device=device).fit(np.hstack([X, X]), Y + 5)
    before = dict(vars(model))
    with pytest.raises(ValueError, match=message):
        model.fit(features, y)
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())


def test_a_model_too_large_for_the_machine_is_refused_at_once():
    with pytest.raises(MemoryError, match="The model would take .* GiB, but this machine has"):
        dk.MLPClassifier((3_000_000, 3_000_000), device="cpu").fit(X, Y)


@pytest.mark.parametrize("form", ["rows", "columns", "integers", "sparse"])
def test_a_million_rows_are_never_copied(form):
    rows = 1_000_000
    if form == "sparse":
        data = sparse.random_array((rows, 5000), density=2e-4, format="csr", rng=0)
    else:
        data = np.ones(
            (rows, 50), int if form == "integers" else float, "F" if form == "columns" else "C"
        )
    y = np.arange(rows) % 100
    model = dk.MLPClassifier(
        (4,),
        max_iter=1,
        batch_size=1000,
        early_stopping=True,
        validation_fraction=0.02,
        device="cpu",
    )
    tracemalloc.start()
    try:
        model.fit(data, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 << 20
