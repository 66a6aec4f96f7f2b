"""Small problems, and checks that ours gives what scikit-learn's gives around the same model."""

from contextlib import contextmanager

import numpy as np
import pytest
from sklearn import model_selection

import densekit as dk

_random = np.random.default_rng(0)
X = _random.normal(size=(90, 5))
Y = np.digitize(X[:, 0] + X[:, 1] + 0.3 * _random.normal(size=90), [-0.6, 0.6])
TARGET = X[:, 0] - X[:, 2] ** 2
BITS = (X > 0).astype(np.float64)
WEIGHTS = _random.uniform(0.2, 3, 90)
GROUPS = np.arange(90) % 6
RATES = {"learning_rate_init": [0.003, 0.05]}
#: Unlike accuracy, it shows the least difference between two models.
FINE = "neg_log_loss"

quiet = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
_SMALL = {"batch_size": 16, "random_state": 0, "device": "cpu", "precision": "float64"}


def classifier(kind=dk.MLPClassifier, **options):
    return kind(**{"hidden_layer_sizes": (6,), "max_iter": 4, **_SMALL, **options})


def regressor(**options):
    return classifier(dk.MLPRegressor, **options)


def rbm(kind=dk.RBM, **options):
    return kind(**{"n_components": 4, "n_iter": 2, **_SMALL, **options})


@contextmanager
def local_cluster(workers):
    """A Dask client with that many worker processes, of two threads each."""
    from distributed import Client, LocalCluster

    where = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    where["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # or it takes port 8787
    with (
        LocalCluster(n_workers=workers, threads_per_worker=2, **where) as local,
        Client(local) as client,
    ):
        yield client


def assert_same_results(ours, theirs):
    assert list(ours) == list(theirs)
    for key, want in theirs.items():
        if key.endswith("_time") or key == "estimator":
            assert len(ours[key]) == len(want)
        elif key.startswith("param") or key == "indices":
            assert repr(ours[key]) == repr(want)
        else:
            np.testing.assert_allclose(ours[key], want, 1e-9, 1e-12, err_msg=key, strict=True)


def same_search(estimator, space, X=X, y=Y, params=None, *, name="GridSearchCV", **options):
    """Runs both libraries' searches and compares them. Returns ours."""
    ours, theirs = (
        getattr(library, name)(estimator, space, **{"cv": 2, **options}).fit(X, y, **params or {})
        for library in (dk, model_selection)
    )
    assert_same_results(ours.cv_results_, theirs.cv_results_)
    fitted = [{name for name in vars(search) if name.endswith("_")} for search in (ours, theirs)]
    assert fitted[0] == fitted[1]
    for name in ("best_params_", "best_index_", "multimetric_", "n_splits_", "scorer_"):
        assert repr(getattr(ours, name, None)) == repr(getattr(theirs, name, None))
    if hasattr(theirs, "best_score_"):
        assert ours.best_score_ == pytest.approx(theirs.best_score_, rel=1e-9, nan_ok=True)
    if hasattr(theirs, "best_estimator_") and hasattr(theirs, "predict"):
        np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    return ours


def same_validation(estimator, X=X, y=Y, **options):
    ours, theirs = (
        library.cross_validate(estimator, X, y, **{"cv": 3, **options})
        for library in (dk, model_selection)
    )
    assert_same_results(ours, theirs)
    return ours
