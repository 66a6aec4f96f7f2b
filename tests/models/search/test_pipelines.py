"""A pipeline's earlier steps see a fold's training rows alone, and are fitted once for it."""

from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.decomposition import PCA, KernelPCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import Binarizer, OneHotEncoder, StandardScaler

import densekit as dk
from tests.models.search.cases import (
    BITS,
    FINE,
    GROUPS,
    WEIGHTS,
    X,
    Y,
    classifier,
    quiet,
    rbm,
    same_search,
    same_validation,
)

pytestmark = quiet
RATES = {"net__learning_rate_init": [0.003, 0.05]}


def piped(first, last=None, **options):
    return Pipeline([("first", first), ("net", last or classifier())], **options)


class Spy(StandardScaler):
    seen: ClassVar[list] = []

    def fit(self, X, y=None):
        self.seen.append((self.with_std, X.tobytes()))
        return super().fit(X)


class Uneven(StandardScaler):
    """Like a target encoder, it gives the training rows something else while it is fitted."""

    def fit_transform(self, X, y=None):
        return 2 * self.fit(X).transform(X)


def test_earlier_steps_are_fitted_once_on_each_fold_s_training_rows(monkeypatch):
    monkeypatch.setattr(Spy, "seen", [])
    grid = {"first__with_std": [True, False], "net": [classifier(), classifier(alpha=1)], **RATES}
    dk.GridSearchCV(piped(Spy()), grid, cv=KFold(3), refit=False).fit(X, Y)
    folds = [X[train].tobytes() for train, _ in KFold(3).split(X)]
    assert sorted(Spy.seen) == sorted((std, rows) for std in (True, False) for rows in folds)


@pytest.mark.parametrize(
    "first",
    [StandardScaler().set_output(transform="pandas"), Uneven(), "passthrough", rbm()],
    ids=["frames", "uneven", "passthrough", "rbm"],
)
def test_scores_are_the_whole_pipeline_s(first, batched):
    same_search(piped(first), RATES, BITS, scoring=FINE, return_train_score=True)
    assert len(batched) == 4


def test_steps_are_swapped_and_only_our_last_steps_batched(batched):
    grid = [
        {"first": [PCA(2), None], **RATES},
        {"net": [LogisticRegression(), classifier(activation="tanh")]},
        {"steps": [[("other", classifier())]], "other__alpha": [1.0]},
    ]
    same_search(piped(StandardScaler()), grid, scoring=FINE, return_train_score=True)
    assert len(batched) == 12


def test_a_foreign_last_step_is_left_to_scikit_learn(batched):
    same_search(piped(rbm(), LogisticRegression()), {"first__n_components": [2, 3]}, BITS)
    assert not batched


def test_an_rbm_as_the_last_step():
    same_search(piped(Binarizer(), rbm()), {"net__n_components": [2, 3]}, y=None)


def test_a_scoring_function_gets_the_pipeline_and_untouched_rows():
    def scoring(pipeline, X, y):
        return pipeline.predict_proba(X)[:, 0].mean() + pipeline["first"].mean_[0]

    grid = {"first__with_std": [True, False], **RATES}
    same_search(piped(StandardScaler(copy=False)), grid, X + 3, scoring=scoring, refit=False)


def test_a_precomputed_kernel():
    first = KernelPCA(2, kernel="precomputed", eigen_solver="dense")
    same_search(piped(first), RATES, X @ X.T, scoring=FINE)


def test_rows_that_cannot_be_transformed_fail_to_score():
    frame = pd.DataFrame({"kind": np.where(np.arange(90) == 0, 9, GROUPS)})
    with pytest.warns(UserWarning, match="Scoring failed"):
        results = same_validation(piped(OneHotEncoder()), frame, cv=KFold(2), error_score=-1)
    assert results["test_score"][0] == -1 < results["test_score"][1]


def test_fit_parameters_reach_their_steps():
    params = {"first__sample_weight": WEIGHTS, "net__sample_weight": WEIGHTS[::-1]}
    same_search(piped(StandardScaler()), RATES, params=params, scoring=FINE)


def test_routed_parameters_and_a_transformed_validation_set():
    with sklearn.config_context(enable_metadata_routing=True):
        first = StandardScaler().set_fit_request(sample_weight=True)
        last = classifier(early_stopping=True, monitor="loss")
        last.set_fit_request(sample_weight=False, X_val=True, y_val=True)
        last.set_score_request(sample_weight=True)
        params = {"sample_weight": WEIGHTS, "X_val": 9 * X[:20], "y_val": Y[:20]}
        same_search(piped(first, last, transform_input=["X_val"]), RATES, 9 * X, params=params)


def test_returned_pipelines_are_fitted_and_independent():
    pipeline = piped(StandardScaler())
    results = same_validation(pipeline, return_estimator=True, return_indices=True)
    folds = zip(results["estimator"], *results["indices"].values(), strict=True)
    for fitted, train, test in folds:
        alone = sklearn.clone(pipeline).fit(X[train], Y[train])
        np.testing.assert_allclose(fitted.predict_proba(X[test]), alone.predict_proba(X[test]))
    assert not hasattr(pipeline["first"], "mean_")
