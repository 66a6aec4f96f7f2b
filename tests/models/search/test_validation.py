"""Cross-validation gives what scikit-learn's gives around the same model."""

import numpy as np
import pytest
import sklearn
from sklearn import model_selection
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, make_scorer, r2_score
from sklearn.model_selection import GroupKFold

import densekit as dk
from densekit._models.search.metrics import Truth
from tests.models.search.cases import (
    FINE,
    GROUPS,
    TARGET,
    WEIGHTS,
    X,
    Y,
    classifier,
    quiet,
    regressor,
    same_validation,
)

pytestmark = quiet


def test_everything_that_can_be_returned(batched):
    returns = dict.fromkeys(("return_train_score", "return_estimator", "return_indices"), True)
    options = {"groups": GROUPS, "cv": GroupKFold(3), "params": {"sample_weight": WEIGHTS}}
    results = same_validation(classifier(), scoring=["accuracy", FINE], **options, **returns)
    assert len(batched) == 3
    for model, train in zip(results["estimator"], results["indices"]["train"], strict=True):
        alone = classifier().fit(X[train], Y[train], WEIGHTS[train])
        assert vars(model).keys() - {"_engines"} == vars(alone).keys() - {"_engines"}
        np.testing.assert_allclose(model.predict_proba(X), alone.predict_proba(X), rtol=1e-9)


@pytest.mark.parametrize(
    ("model", "y", "scoring"),
    [
        (classifier(), Y, None),
        (classifier(), Y > 0, "roc_auc"),
        (classifier(), Y, make_scorer(accuracy_score, normalize=False)),
        (classifier(), Y, make_scorer(accuracy_score, greater_is_better=False)),
        (classifier(), Y, "r2"),
        (regressor(), TARGET, "r2"),
        (regressor(), X[:, :2], None),
        (Ridge(), TARGET, None),
    ],
)
def test_cross_val_score(model, y, scoring):
    ours, theirs = (
        library.cross_val_score(model, X, y, scoring=scoring, cv=2)
        for library in (dk, model_selection)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, strict=True)


def test_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        params = {"sample_weight": WEIGHTS, "groups": GROUPS}
        with pytest.raises(ValueError, match="not explicitly set as requested"):
            dk.cross_validate(regressor(), X, TARGET, params=params, cv=GroupKFold(2))
        with pytest.raises(ValueError, match="`groups` can only be passed"):
            dk.cross_validate(regressor(), X, TARGET, groups=GROUPS)
        model = regressor().set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        same_validation(model, y=TARGET, params=params, cv=GroupKFold(2))


@pytest.mark.parametrize("weights", [None, np.tile(WEIGHTS, 200)], ids=["plain", "weighted"])
def test_the_short_cuts_give_scikit_learn_s_bits(weights):
    y, target, noise = np.tile(Y, 200), np.tile(TARGET, 200), np.tile(X[:, 3], 200)
    for labels in (y, y > 0, y.astype(float), y.astype(str), y.astype(str).astype(object)):
        want = accuracy_score(labels, labels[::-1], sample_weight=weights)
        assert Truth(labels, weights).accuracy(labels[::-1]) == want
    for truth in (target, target.astype(np.float32), y):
        for predicted in (target + noise, (target + noise).astype(np.float32)):
            want = r2_score(truth, predicted, sample_weight=weights)
            assert Truth(truth, weights).r2(predicted) == want


def test_the_short_cuts_decline_what_scikit_learn_has_a_rule_for():
    assert Truth(TARGET, None).accuracy(Y.astype(float)) is None
    assert Truth(Y, 0 * WEIGHTS).accuracy(Y) is None
    assert Truth(Y.astype(str), None).accuracy(Y) is None
    assert Truth(np.ones(90), None).r2(TARGET) is None
    assert Truth(TARGET[:1], None).r2(TARGET[:1]) is None
    assert Truth(TARGET, None).r2(TARGET * np.inf) is None
