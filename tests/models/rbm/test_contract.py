"""scikit-learn's checks, on every estimator that is built on an RBM."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import densekit as dk

TUNED = {"hidden_layer_sizes": (16,), "pretrain_iter": 1, "learning_rate_init": 0.03}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        dk.RBM(8, n_iter=2),
        dk.BernoulliRBM(8, n_iter=2),
        dk.DBN((6, 4), n_iter=2),
        dk.DBNClassifier(**TUNED),
        dk.DBNRegressor(**TUNED),
    ],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{form}_data": "a repeated row draws other numbers"
        for form in ("dense", "sparse")
    },
)
def test_estimator_contract(estimator, check):
    check(estimator)
