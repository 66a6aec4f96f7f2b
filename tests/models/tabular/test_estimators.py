import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection
from sklearn.utils.estimator_checks import parametrize_with_checks

import densekit as dk
from tests.models.tabular.frames import QUICK, shop

X, Y = shop()
LABELS = np.array(["=1+1", "b", "é"])[Y.astype(int) % 3]


def test_it_learns_from_categories_dates_and_missing_values(device):
    model = dk.TabularRegressor((32, 32), n_models=2, max_iter=60, device=device, random_state=0)
    assert model.fit(X, Y).score(*shop(seed=1)) > 0.9


def test_embeddings_learn_a_rough_function_of_one_number_among_noise():
    X = np.random.default_rng(0).random((8000, 4))
    y = (X[:, 2] * 40).astype(int) % 2
    model = dk.TabularClassifier((16,), n_models=1, max_iter=30, random_state=0)
    assert model.fit(X[:6000], y[:6000]).score(X[6000:], y[6000:]) > 0.88


@pytest.mark.parametrize(
    ("on", "precision", "tolerance"),
    [
        ("cpu", "float64", 1e-9),
        ("cpu", "float32", 1e-3),
        pytest.param("cuda", "float64", 1e-9, marks=pytest.mark.gpu),
        pytest.param("cuda", "tf32", 1e-2, marks=pytest.mark.gpu),
    ],
)
def test_every_member_follows_the_reference(on, precision, tolerance):
    arguments = QUICK | {"activation": "tanh", "n_models": 3}
    got, want = (
        dk.TabularClassifier(**arguments, device=name, precision=kind).fit(X, LABELS)
        for name, kind in ((on, precision), ("reference", "float64"))
    )
    np.testing.assert_allclose(got.loss_curves_, want.loss_curves_, tolerance)
    np.testing.assert_allclose(got.predict_proba(X), want.predict_proba(X), atol=10 * tolerance)


def test_each_member_keeps_its_best_epoch_and_the_loss_breaks_ties():
    noise = np.random.default_rng(0).normal(size=len(X))
    model = dk.TabularRegressor(**QUICK | {"max_iter": 30}).fit(X, noise)
    assert model.best_epochs_ == [np.argmax(scores) + 1 for scores in model.validation_scores_]
    assert max(model.best_epochs_) < 30
    easy = dk.TabularClassifier(**QUICK | {"max_iter": 60}).fit(X[["town"]], X.town == "Lima")
    assert max(scores.index(1) for scores in easy.validation_scores_) < 30 < min(easy.best_epochs_)


def test_rows_of_no_weight_teach_nothing():
    weights = np.arange(len(X)) % 2
    first, second = (
        dk.TabularRegressor(**QUICK).fit(X, y, weights).predict(X)
        for y in (Y, Y.where(weights > 0, -1e200))
    )
    np.testing.assert_allclose(first, second, 1e-5)


@pytest.mark.parametrize(
    ("kind", "y"), [(dk.TabularClassifier, LABELS), (dk.TabularRegressor, np.c_[Y, -Y])]
)
def test_a_saved_model_holds_its_preprocessing(kind, y, tmp_path):
    model = kind(**QUICK).fit(X, y)
    dk.save(model, tmp_path / "model")
    pickled = pickle.dumps(model)
    assert b"densekit._" not in pickled
    method = "predict_proba" if kind is dk.TabularClassifier else "predict"
    want = getattr(model, method)(X, return_std=True)
    assert want[1].max() > 0
    for copy in (dk.load(tmp_path / "model"), pickle.loads(pickled)):
        np.testing.assert_array_equal(getattr(copy, method)(X, return_std=True), want)
        assert (copy.notes_, copy.column_kinds_) == (model.notes_, model.column_kinds_)


def test_a_batched_search_equals_scikit_learn_s(device):
    model = dk.TabularRegressor(**QUICK, device=device, precision="float64")
    ours, theirs = (
        search(model, {"dropout": [0.1, 0.3]}, cv=2).fit(X, Y).cv_results_["mean_test_score"]
        for search in (dk.GridSearchCV, model_selection.GridSearchCV)
    )
    np.testing.assert_allclose(ours, theirs, 1e-9)


def test_too_many_classes_are_refused():
    with pytest.raises(ValueError, match="10,001 classes, but the most is 10,000"):
        dk.TabularClassifier().fit(pd.DataFrame({"a": np.arange(30003) % 5}), np.arange(30003) // 3)


def test_divergence_is_an_error():
    with pytest.raises(ValueError, match="diverged. Lower learning_rate_init"):
        dk.TabularRegressor(**QUICK, learning_rate_init=1e30).fit(X, Y)


_CHECKED = {"hidden_layer_sizes": (16,), "n_models": 2, "max_iter": 30, "learning_rate_init": 0.02}
_REPEATS = {
    f"check_sample_weight_equivalence_on_{form}_data": "repeated rows get other dropout and knots"
    for form in ("dense", "sparse")
}


@parametrize_with_checks(
    [dk.TabularClassifier(**_CHECKED), dk.TabularRegressor(**_CHECKED)],
    expected_failed_checks=lambda _: _REPEATS,
)
def test_scikit_learn_s_contract(estimator, check):
    check(estimator)
