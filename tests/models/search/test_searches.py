"""Searches give what scikit-learn's give around the same model."""

import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse, stats
from sklearn import model_selection
from sklearn.base import clone
from sklearn.callback import ScoringMonitor
from sklearn.linear_model import Ridge
from sklearn.metrics import get_scorer
from sklearn.model_selection import GroupKFold, KFold

import densekit as dk
from densekit._engines.cpu.threads import thread_limit
from tests.models.search.cases import (
    BITS,
    FINE,
    GROUPS,
    RATES,
    TARGET,
    WEIGHTS,
    X,
    Y,
    assert_same_results,
    classifier,
    quiet,
    rbm,
    regressor,
    same_search,
)

pytestmark = quiet


@pytest.mark.parametrize(
    "name", ["GridSearchCV", "RandomizedSearchCV", "cross_validate", "cross_val_score"]
)
def test_signatures_are_scikit_learn_s(name):
    ours, theirs = (
        [(p.name, p.kind, repr(p.default)) for p in inspect.signature(f).parameters.values()]
        for f in (getattr(dk, name), getattr(model_selection, name))
    )
    assert ours == theirs


def test_several_architectures(device, batched):
    grid = {"hidden_layer_sizes": [(6,), [5, 4]], **RATES}
    scoring = ["accuracy", FINE]
    model = classifier(device=device)
    search = same_search(model, grid, scoring=scoring, refit=FINE, return_train_score=True)
    assert len(batched) == 8
    assert (search.cv_results_["mean_fit_time"] > 0).all()
    assert vars(model) == vars(classifier(device=device))


def test_a_regressor_that_stops_early(device):
    model = regressor(device=device, early_stopping=True, n_iter_no_change=1, max_iter=12, tol=0.02)
    same_search(model, RATES, y=TARGET, return_train_score=True)


@pytest.mark.parametrize(
    "grid",
    [
        {"class_weight": ["balanced", {0: 3.0}, None]},
        {"early_stopping": [True, False], "validation_fraction": [0.2, 0.4]},
        {"solver": ["lbfgs", "sgd"]},
        {"scaling": ["standard", None], "dropout": [0.3]},
        {"random_state": [np.random.RandomState(1), 2]},
    ],
    ids=lambda grid: next(iter(grid)),
)
def test_candidates_that_prepare_the_data_differently(grid):
    same_search(classifier(), grid, params={"sample_weight": WEIGHTS}, scoring=FINE, refit=False)


def test_each_fit_gets_its_own_copy_of_a_random_state():
    random = np.random.RandomState(0)
    same_search(classifier(random_state=random), RATES, scoring=FINE)
    assert random.rand() == np.random.RandomState(0).rand()


@pytest.mark.parametrize(
    ("features", "y"),
    [
        (pd.DataFrame(X, columns=list("abcde")), pd.Series(np.array(list("xyz"))[Y])),
        (sparse.coo_array(X * (X > 0)), Y > 0),
        (X.tolist(), Y.tolist()),
        (X.astype(np.float32), np.eye(3, dtype=int)[Y]),
    ],
    ids=["frame", "sparse", "lists", "multilabel"],
)
def test_kinds_of_input(features, y):
    same_search(classifier(), RATES, features, y)


@pytest.mark.gpu
def test_gpu_arrays():
    torch = pytest.importorskip("torch")
    features, y, weights = (torch.as_tensor(a, device="cuda") for a in (X, Y, WEIGHTS))
    search = dk.GridSearchCV(classifier(device="cuda"), RATES, scoring=FINE, cv=2)
    want = clone(search).fit(X, Y, sample_weight=WEIGHTS)
    search.fit(features, y, sample_weight=weights)
    assert_same_results(search.cv_results_, want.cv_results_)
    assert search.predict(features).is_cuda


def test_groups_weights_and_a_validation_set():
    params = {"groups": GROUPS, "sample_weight": WEIGHTS, "X_val": X[:20], "y_val": Y[:20]}
    same_search(classifier(early_stopping=True), RATES, params=params, cv=GroupKFold(3))


def test_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        model = classifier().set_fit_request(sample_weight="fit_weight")
        scorer = get_scorer("accuracy").set_score_request(sample_weight="score_weight")
        params = {"fit_weight": WEIGHTS, "score_weight": WEIGHTS[::-1], "groups": GROUPS}
        same_search(model, RATES, params=params, scoring=scorer, cv=GroupKFold(2))


def test_a_fold_that_lacks_a_class():
    order = np.argsort(Y, kind="stable")
    assert len(set(Y[order][:45])) == 2
    same_search(classifier(), RATES, X[order], Y[order], cv=KFold(2), return_train_score=True)


def test_splits_as_masks_and_with_repeated_rows():
    drawn = np.random.default_rng(0).integers(60, size=70)
    splits = [(GROUPS < 4, GROUPS >= 4), (drawn, list(range(-30, 0)))]
    grid = {"early_stopping": [False, True]}
    same_search(classifier(), grid, params={"sample_weight": WEIGHTS}, cv=splits, scoring=FINE)


@pytest.mark.parametrize("kind", [dk.RBM, dk.BernoulliRBM])
def test_boltzmann_machines_need_no_scoring(kind, batched):
    same_search(rbm(kind), {"n_components": [3, 5]}, BITS, None, return_train_score=True)
    assert len(batched) == 4


def test_a_deep_belief_network():
    same_search(classifier(dk.DBNClassifier), RATES, BITS, scoring=FINE, refit=False)


def test_random_draws():
    space = {"alpha": stats.loguniform(1e-3, 1), "activation": ["relu", "tanh"]}
    options = {"name": "RandomizedSearchCV", "n_iter": 3, "random_state": 0}
    same_search(classifier(), space, scoring=FINE, **options)


def two_scores(model, X, y):
    return {"right": model.score(X, y), "loss": model.loss_}


@pytest.mark.parametrize("refit", [False, "loss", lambda results: 1])
def test_a_function_that_gives_several_scores(refit):
    same_search(classifier(), RATES, scoring=two_scores, refit=refit)


def test_several_scores_need_a_rule_to_refit_by():
    with pytest.raises(ValueError, match="refit must be set"):
        dk.GridSearchCV(classifier(), RATES, scoring=two_scores, cv=2).fit(X, Y)


class Flipped(dk.MLPClassifier):
    def fit(self, X, y):
        return super().fit(X, 2 - y)


class Harsh(dk.MLPClassifier):
    def score(self, X, y):
        return super().score(X, y) - 1


def test_other_estimators_are_left_to_scikit_learn(batched):
    same_search(Ridge(), {"alpha": [1, 10]}, y=TARGET)
    same_search(classifier(Flipped), RATES)
    assert not batched


def test_a_subclass_keeps_its_own_score(batched):
    assert same_search(classifier(Harsh), RATES).best_score_ < 0
    assert batched


def test_callbacks_are_left_to_scikit_learn(batched):
    search = dk.GridSearchCV(classifier(), RATES, cv=2)
    search.set_callbacks(ScoringMonitor(scoring="accuracy")).fit(X, Y)
    assert search.best_params_
    assert not batched


def test_pickling_cloning_and_saving(tmp_path):
    search = dk.GridSearchCV(classifier(), RATES, cv=2).fit(X, Y)
    stored = pickle.dumps(search)
    assert b"_models.search" not in stored
    assert (
        pickle.loads(stored).score(X, Y)
        == search.score(X, Y)
        == clone(search).fit(X, Y).score(X, Y)
    )
    with pytest.raises(TypeError, match="densekit saves its own"):
        dk.save(search, tmp_path / "model")
    dk.save(search.best_estimator_, tmp_path / "model")


def test_a_search_inside_cross_validation():
    ours, theirs = (
        library.cross_val_score(library.GridSearchCV(classifier(), RATES, cv=2), X, Y, cv=2)
        for library in (dk, model_selection)
    )
    np.testing.assert_array_equal(ours, theirs)


def test_n_jobs_caps_the_threads_of_this_process():
    before = thread_limit()
    for n_jobs, want in ((1, 1), (1000, before), (None, before)):
        options = {"scoring": lambda *_: thread_limit(), "n_jobs": n_jobs, "cv": 2}
        assert dk.GridSearchCV(classifier(), {}, **options).fit(X, Y).best_score_ == want
    assert thread_limit() == before


@pytest.mark.parametrize(("verbose", "lines"), [(0, 0), (1, 1), (2, 5), (3, 5)])
def test_verbose(verbose, lines, capsys):
    dk.GridSearchCV(classifier(), RATES, cv=2, verbose=verbose).fit(X, Y)
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) == lines
    assert ("test_score=" in printed) == (verbose == 3)


def test_the_optuna_example():
    pytest.importorskip("optuna")
    example = Path(__file__).parents[3] / "examples/optuna_batches.py"
    options = ["--batches", "2", "--batch-size", "3", "--folds", "2", "--epochs", "2"]
    done = subprocess.run([sys.executable, example, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "best of 6 trials" in done.stdout
