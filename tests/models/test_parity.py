"""With the same seed and float64, densekit's model is scikit-learn's."""

import inspect

import numpy as np
import pytest
from scipy import sparse
from sklearn import neural_network as theirs

import densekit as dk
from tests.engines.problems import error

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((333, 21)) * (RNG.random((333, 21)) < 0.6)
TARGETS = {
    "multiclass": ("MLPClassifier", np.array(list("dcba"))[X[:, :4].argmax(axis=1)]),
    "binary": ("MLPClassifier", X[:, 0] > 0),
    "multilabel": ("MLPClassifier", (X[:, :3] > 0).astype(int)),
    "regression": ("MLPRegressor", X[:, 0] - X[:, 1] ** 2),
    "multioutput": ("MLPRegressor", np.abs(X[:, :3])),
}


def pair(target, device, **options):
    name, y = TARGETS[target]
    options = {
        "hidden_layer_sizes": (30, 17),
        "max_iter": 5,
        "batch_size": 50,
        "random_state": 3,
    } | options
    return (
        getattr(dk, name)(device=device, precision="float64", **options),
        getattr(theirs, name)(**options),
        y,
    )


def assert_same_model(ours, model, tolerance=1e-9):
    for got, want in zip(
        ours.coefs_ + ours.intercepts_, model.coefs_ + model.intercepts_, strict=True
    ):
        assert error(got, want) < tolerance
    for name in vars(model):
        if name.endswith("_") and name not in ("coefs_", "intercepts_"):
            got, want = getattr(ours, name), getattr(model, name)
            if np.asarray(want).dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=100 * tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(got, want, err_msg=name)
    for method in ("predict", "predict_proba", "predict_log_proba"):
        if hasattr(model, method):
            got, want = getattr(ours, method)(X), getattr(model, method)(X)
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            assert (
                error(got, want) < 10 * tolerance if want.dtype.kind == "f" else (got == want).all()
            )


@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize("target", TARGETS)
def test_five_epochs(device, solver, target):
    ours, model, y = pair(target, device, solver=solver, alpha=0.1)
    assert_same_model(ours.fit(X, y), model.fit(X, y))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (
            "multiclass",
            {"activation": "logistic", "shuffle": False, "beta_1": 0.5, "epsilon": 1e-3},
        ),
        ("multiclass", {"activation": "tanh", "solver": "sgd", "nesterovs_momentum": False}),
        ("multiclass", {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2}),
        ("multiclass", {"learning_rate": "invscaling", "hidden_layer_sizes": ()}),
        (
            "binary",
            {
                "solver": "sgd",
                "learning_rate": "adaptive",
                "tol": 1,
                "n_iter_no_change": 1,
                "max_iter": 99,
            },
        ),
        ("binary", {"early_stopping": True, "n_iter_no_change": 2, "max_iter": 99}),
        ("multilabel", {"early_stopping": True, "activation": "identity"}),
        ("multioutput", {"early_stopping": True, "tol": 0.05, "max_iter": 99}),
        ("multioutput", {"loss": "poisson", "early_stopping": True}),
    ],
)
def test_each_option_with_weights_and_a_warm_start(device, target, options, capsys):
    ours, model, y = pair(target, device, warm_start=True, verbose=True, **options)
    weights = np.random.default_rng(1).random(len(y)) + 0.1
    # A warm start with early stopping is one of the documented differences.
    for _ in range(1 if ours.early_stopping else 2):
        ours.fit(X, y, weights)
        printed = capsys.readouterr().out
        assert_same_model(ours, model.fit(X, y, weights))
        assert printed == capsys.readouterr().out


@pytest.mark.parametrize("target", TARGETS)
def test_lbfgs(device, target):
    ours, model, y = pair(target, device, solver="lbfgs", activation="tanh", max_iter=8, alpha=0.1)
    assert_same_model(ours.fit(X, y), model.fit(X, y), 1e-7)


@pytest.mark.parametrize("options", [{}, {"solver": "sgd", "learning_rate": "invscaling"}])
def test_partial_fit_on_sparse_chunks(device, options):
    ours, model, y = pair("multiclass", device, **options)
    for rows in np.array_split(np.arange(len(y)), 3):
        for estimator in (ours, model):
            estimator.partial_fit(sparse.csc_matrix(X[rows]), y[rows], classes=list("abcd"))
    assert_same_model(ours, model)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
@pytest.mark.parametrize("method", ["__init__", "fit", "partial_fit", "score"])
def test_every_argument_has_its_place_and_default(name, method):
    ours, want = (
        list(inspect.signature(getattr(getattr(m, name)(), method)).parameters.values())
        for m in (dk, theirs)
    )
    assert [(p.name, p.kind, p.default) for p in ours[: len(want)]] == [
        (p.name, p.kind, p.default) for p in want
    ]
    assert all(p.kind is p.KEYWORD_ONLY for p in ours[len(want) :])
