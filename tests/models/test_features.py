"""What the estimators add to scikit-learn's, and the parts of its contract that its tests omit."""

import doctest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import compute_sample_weight

import densekit as dk
from tests.models.test_failure_cases import X, Y, assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def classifier(device):
    return lambda **options: dk.MLPClassifier(
        **{"max_iter": 5, "random_state": 0, "device": device} | options
    )


def test_digits_are_learnt_and_the_same_seed_gives_the_same_bits(classifier, device):
    images, labels = load_digits(return_X_y=True)
    options = {
        "scaling": "max",
        "learning_rate": "cosine",
        "learning_rate_init": 0.01,
        "max_iter": 30,
    }
    first, second = (
        classifier(dropout=0.1, **options).fit(images[::2], labels[::2]) for _ in range(2)
    )
    assert first.score(images[1::2], labels[1::2]) > 0.93
    assert first.engine_ in {
        "cuda": ["cuda-graph", "cuda-resident"],
        "cpu": ["cpu", "reference"],
    }.get(device, [device])
    assert_same_weights(first, second)


@pytest.mark.parametrize("weights", ["balanced", {0: 3, 2: 0.5}])
def test_class_weights_are_sample_weights(classifier, weights):
    model = classifier(class_weight=weights).fit(X, Y)
    want = classifier().fit(X, Y, compute_sample_weight(weights, Y))
    np.testing.assert_allclose(model.coefs_[0], want.coefs_[0], atol=1e-12)
    assert model.loss_ != classifier().fit(X, Y).loss_


@pytest.mark.parametrize("classes", [2, 3])
def test_label_smoothing_sets_the_largest_probability(classifier, classes):
    model = classifier(label_smoothing=0.3, solver="lbfgs", alpha=0, max_iter=300, tol=1e-8)
    model.fit(np.eye(classes), np.arange(classes))
    np.testing.assert_allclose(
        np.diag(model.predict_proba(np.eye(classes))), 0.7 + 0.3 / classes, atol=1e-3
    )


def test_max_norm_bounds_hidden_units_only(classifier):
    model = classifier(max_norm=0.3, hidden_layer_sizes=(9, 9), learning_rate_init=0.1).fit(X, Y)
    norms = [np.linalg.norm(weights, axis=0).max() for weights in model.coefs_]
    assert norms[:2] == pytest.approx([0.3, 0.3], rel=1e-5)
    assert norms[2] > 0.5


def test_weight_decay_shrinks_weights_that_get_no_gradient(classifier):
    silent = np.column_stack([X, np.zeros(40)])
    plain, decayed = (classifier(alpha=0, weight_decay=rate).fit(silent, Y) for rate in (0, 20))
    np.testing.assert_allclose(decayed.coefs_[0][2], plain.coefs_[0][2] * 0.98**5, rtol=1e-5)


def test_dropout_acts_in_training_only(classifier):
    plain = classifier(shuffle=False).fit(X, Y)
    for option in ("dropout", "input_dropout"):
        model = classifier(shuffle=False, **{option: 0.5}).fit(X, Y)
        assert model.loss_curve_[0] != plain.loss_curve_[0]
        model.coefs_, model.intercepts_ = plain.coefs_, plain.intercepts_
        np.testing.assert_array_equal(model.predict_proba(X), plain.predict_proba(X))


def test_a_validation_set_is_measured_and_steers_nothing(classifier):
    weights = np.arange(1.0, 21)
    model = classifier().fit(X, Y, X_val=1 - X[:20], y_val=Y[:20], sample_weight_val=weights)
    assert_same_weights(model, classifier().fit(X, Y))
    assert len(model.validation_scores_) == len(model.validation_loss_curve_) == 5
    assert model.validation_scores_[-1] == pytest.approx(model.score(1 - X[:20], Y[:20], weights))
    want = log_loss(Y[:20], model.predict_proba(1 - X[:20]), sample_weight=weights)
    assert model.validation_loss_curve_[-1] == pytest.approx(want, rel=1e-5)


def test_probabilities_sum_to_one_in_their_own_type(classifier):
    totals = classifier(precision="float32").fit(X, Y).predict_proba(X).sum(axis=1)
    np.testing.assert_allclose(totals, 1, rtol=1e-15)


def test_hidden_outputs_and_changed_weights(classifier):
    model = classifier(hidden_layer_sizes=(5, 4), activation="tanh", precision="float64").fit(X, Y)
    model.coefs_[0][0] += 1
    first = np.tanh(X @ model.coefs_[0] + model.intercepts_[0])
    np.testing.assert_allclose(model.hidden_outputs(X, layer=0), first)
    model.intercepts_[1] = np.arange(4)
    np.testing.assert_allclose(
        model.hidden_outputs(X), np.tanh(first @ model.coefs_[1] + np.arange(4))
    )
    with pytest.raises(ValueError, match="layer=2 does not exist: the model has 2 hidden"):
        model.hidden_outputs(X, layer=2)
    model.coefs_[1] = np.ones((6, 4))
    with pytest.raises(ValueError, match="do not make a network"):
        model.predict(X)


def test_scaling_equals_a_scaler_even_with_a_large_offset(device):
    far, y = X * [1, 1000] + [1e9, 0], 5e4 + 300 * X[:, 0]
    options = {"max_iter": 20, "random_state": 0, "device": device, "precision": "float32"}
    model = dk.MLPRegressor(scaling="standard", **options).fit(far, y)
    scaled = StandardScaler().fit_transform(far)
    want = dk.MLPRegressor(**options).fit(scaled, (y - y.mean()) / y.std())
    for _ in range(2):
        np.testing.assert_allclose(
            model.predict(far), want.predict(scaled) * y.std() + y.mean(), rtol=1e-6
        )
        model.partial_fit(far, y)
        want.partial_fit(scaled, (y - y.mean()) / y.std())


def test_scales_come_from_the_training_rows_alone():
    rows = np.eye(40)
    model = dk.MLPRegressor(scaling="standard", early_stopping=True, max_iter=1).fit(rows, Y)
    assert np.count_nonzero(model.feature_mean_) == 36


def test_rows_of_no_weight_set_no_scale_and_scaling_cannot_start_late():
    rows, weights = np.vstack([X, [1e6, 1e6]]), np.append(np.ones(40), 0)
    for scaling, want in (("standard", X.std(axis=0)), ("max", X.max())):
        model = dk.MLPRegressor(scaling=scaling, max_iter=1).fit(rows, rows[:, 0], weights)
        np.testing.assert_allclose(model.feature_scale_, want)
    with pytest.raises(ValueError, match="scaling has changed"):
        model.set_params(scaling=None).partial_fit(X, Y)


def test_a_warm_start_with_early_stopping_learns_new_targets_and_keeps_good_weights(classifier):
    model = classifier(
        warm_start=True, early_stopping=True, learning_rate_init=0.05, max_iter=200, monitor="loss"
    )
    for y in (X[:, 0] > 0.5, X[:, 1] > 0.5):
        assert model.fit(X, y, X_val=X, y_val=y).score(X, y) > 0.95
    good = model.coefs_[0]
    model.set_params(max_iter=2).fit(X, ~y, X_val=X, y_val=y)
    np.testing.assert_array_equal(model.coefs_[0], good)


def test_a_cosine_runs_to_its_end(classifier):
    assert classifier(learning_rate="cosine", tol=1, max_iter=30).fit(X, Y).n_iter_ == 30


def test_metadata_is_routed_through_a_pipeline_and_a_search():
    weights = np.arange(40.0)
    with sklearn.config_context(enable_metadata_routing=True):
        model = dk.MLPClassifier(max_iter=3, random_state=0)
        model.set_fit_request(sample_weight=True, X_val=True, y_val=True).set_score_request(
            sample_weight=False
        )
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        pipeline = Pipeline([("scale", scaler), ("mlp", model)], transform_input=["X_val"])
        pipeline.fit(X, Y, sample_weight=weights, X_val=X, y_val=Y)
        search = GridSearchCV(model, {"dropout": [0, 0.1]}, cv=2).fit(X, Y, sample_weight=weights)
    assert model.validation_scores_[-1] == pipeline.score(X, Y)
    assert_same_weights(
        search.best_estimator_, sklearn.clone(search.best_estimator_).fit(X, Y, weights)
    )


def test_threads_can_predict_at_once_and_close_loses_nothing(classifier):
    model = classifier().fit(X, Y)
    want = model.predict_proba(X)
    model.close()
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(model.predict_proba, [X] * 16):
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"X_val": X[:1], "y_val": Y[:1]}, "at least two rows"),
        ({}, {"X_val": X}, "needs both X_val and y_val"),
        ({}, {"X_val": X[:, :1], "y_val": Y}, "X has 1 features"),
        ({}, {"X_val": X, "y_val": Y + 1}, "`y_val` has classes not in"),
        ({"solver": "lbfgs", "dropout": 0.1}, {}, "cannot use dropout"),
        ({"class_weight": {7: 1}}, {}, "not in class_weight"),
        ({"class_weight": {0: -1}}, {}, "not negative"),
        ({"class_weight": {0: 0, 1: 0, 2: 0}}, {}, "Every training row has a weight of zero"),
        ({"dropout": 1}, {}, "'dropout' parameter"),
        ({"hidden_layer_sizes": (4, 0)}, {}, "must be > 0"),
        ({"hidden_layer_sizes": (4.5,)}, {}, "whole numbers"),
    ],
)
def test_options_that_cannot_work_are_named(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        dk.MLPClassifier(**options).fit(X, Y, **arguments)


@pytest.mark.parametrize("kind", [dk.MLPClassifier, dk.MLPRegressor])
def test_the_docstring_names_every_argument_and_its_example_runs(kind):
    assert all(
        f"{name} :" in kind.__doc__ or f"{name}, " in kind.__doc__ for name in kind().get_params()
    )
    (example,) = (test for test in doctest.DocTestFinder().find(kind) if test.name == kind.__name__)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, len(example.examples))
