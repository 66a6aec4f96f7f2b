"""A fit that fails is reported as scikit-learn reports it, and harms no other."""

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline

import densekit as dk
from tests.models.search.cases import (
    RATES,
    TARGET,
    X,
    Y,
    classifier,
    quiet,
    regressor,
    same_search,
    same_validation,
)

pytestmark = [quiet, pytest.mark.filterwarnings("ignore:One or more of the")]


@pytest.mark.parametrize(
    "scoring", [None, ["r2", "neg_max_error"], lambda model, X, y: {"r2": model.score(X, y)}]
)
def test_invalid_and_diverging_candidates_beside_a_healthy_one(scoring):
    grid = {"learning_rate_init": [-1, 1e30, 0.01]}
    options = {"scoring": scoring, "refit": "r2", "return_train_score": True}
    with pytest.warns(FitFailedWarning, match="4 fits failed out of a total of 6") as caught:
        search = same_search(regressor(solver="sgd"), grid, y=TARGET, **options)
    ours, _ = (str(w.message) for w in caught if w.category is FitFailedWarning)
    assert "Training diverged" in ours
    assert "InvalidParameterError" in ours
    assert search.best_index_ == 2


def test_an_earlier_step_that_fails():
    grid = {"pca__n_components": [2, 99], "mlpclassifier__alpha": [0.1, 1]}
    with pytest.warns(FitFailedWarning, match="4 fits failed"):
        same_search(make_pipeline(PCA(), classifier()), grid, error_score=0)


def test_a_bad_row_fails_the_fits_and_the_scores_that_read_it():
    spoilt = X.copy()
    spoilt[0, 0] = np.nan
    with pytest.warns(FitFailedWarning), pytest.warns(UserWarning, match="Scoring failed"):
        results = same_validation(classifier(), spoilt, cv=KFold(2), return_estimator=True)
    assert [hasattr(model, "coefs_") for model in results["estimator"]] == [True, False]


@pytest.mark.parametrize(("rate", "message"), [(-1, "must be a float"), (1e30, "diverged")])
def test_error_score_raise(rate, message):
    grid = {"learning_rate_init": [0.01, rate]}
    with pytest.raises(ValueError, match=message):
        dk.GridSearchCV(regressor(solver="sgd"), grid, error_score="raise").fit(X, TARGET)


@pytest.mark.parametrize(
    ("grid", "options", "params", "message"),
    [
        (RATES, {}, {"unknown": 1}, "All the 10 fits failed"),
        ({"unknown": [1]}, {}, {}, "Invalid parameter 'unknown'"),
        ("alpha", {}, {}, "'param_grid' parameter of GridSearchCV"),
        ([], {}, {}, "nothing to fit"),
        (RATES, {"cv": []}, {}, "nothing to fit"),
        (RATES, {"n_jobs": 0}, {}, "n_jobs == 0"),
    ],
)
def test_mistakes_are_named(grid, options, params, message):
    with pytest.raises(ValueError, match=message):
        dk.GridSearchCV(classifier(), grid, **options).fit(X, Y, **params)
