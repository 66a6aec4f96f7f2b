"""Fits of every kind. Each returns all that must repeat. As a script, it resumes `long_run`."""

import sys
import warnings

import numpy as np
from scipy.stats import loguniform
from sklearn.decomposition import PCA
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline

import densekit as dk
from densekit import nn

RANDOM = np.random.default_rng(0)
X = RANDOM.random((300, 12))
Y = (X[:, :3] + 0.3 * RANDOM.random((300, 3))).argmax(axis=1)
SMALL = {"hidden_layer_sizes": (9,), "batch_size": 32, "max_iter": 5, "dropout": 0.2}


def mlp(seed=0, **on):
    model = dk.MLPClassifier(**SMALL | on, early_stopping=True, random_state=seed).fit(X, Y)
    return [*model.coefs_, model.loss_curve_, model.validation_scores_, model.t_, model.n_iter_]


def adaptive(seed=0, **on):
    model = dk.MLPRegressor(**SMALL | on, solver="sgd", scaling="standard", random_state=seed)
    model.set_params(learning_rate="adaptive", tol=10, n_iter_no_change=1, warm_start=True)
    model.fit(X, 9 * Y).fit(X[:200], Y[:200]).partial_fit(X, Y)
    return [*model.coefs_, model.loss_curve_, model.best_loss_]


def ensemble(seed=0, **on):
    model = dk.MLPClassifier(**SMALL | on, n_models=3, random_state=seed).fit(X, Y)
    return [model.predict_proba(X), model.loss_curve_]


def tabular(seed=0, **on):
    model = dk.TabularRegressor(**SMALL | on, n_models=2, random_state=seed).fit(X, Y)
    return [model.predict(X), model.loss_curves_, model.best_epochs_]


def rbm(seed=0, **on):
    model = dk.RBM(7, method="pt", momentum=0.5, rng="taus-clcg4", batch_size=32, n_iter=4)
    model.set_params(**on, random_state=seed).fit(X)
    return [model.components_, model.h_samples_, model.partial_fit(X).components_]


def dbn(seed=0, **on):
    model = dk.DBNClassifier((6, 5), pretrain_iter=2, max_iter=2, random_state=seed, **on)
    return model.fit(X, Y).coefs_


def recommender(seed=0, **on):
    pairs = (X[:, :2] * 20).astype(int)
    model = dk.RBMRecommender(4, n_iter=5, batch_size=4, random_state=seed, **on).fit(pairs, Y)
    return [model.predict(pairs)]


def sequential(seed=0, *, batches=False, epochs=4, **on):
    layers = [nn.Dense(8, "relu"), nn.BatchNormalization(), nn.Dropout(0.1), nn.Dense(3, "softmax")]
    model = nn.Sequential(layers, random_state=seed, **on)
    model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"])
    callbacks = [
        nn.LearningRateScheduler(lambda _, rate: rate * 0.999),
        nn.EarlyStopping("val_accuracy", patience=10**6, restore_best_weights=True),
    ]
    given = [[(X[i : i + 70], Y[i : i + 70]) for i in range(0, 300, 70)]] if batches else [X, Y]
    options = {"steps_per_epoch": 7, "callbacks": callbacks, "validation_data": (X, Y)}
    history = model.fit(*given, epochs=epochs, verbose=0, **options)
    return [*model.weights, *history.history.values(), history.epoch, model.optimizer.learning_rate]


def batches(seed=0, **on):
    return sequential(seed, batches=True, **on)


def search(seed=0, **on):
    model = dk.MLPClassifier(**SMALL | {"max_iter": 2} | on, random_state=seed)
    pipeline = make_pipeline(PCA(5, svd_solver="randomized", random_state=seed), model)
    space, folds = {"mlpclassifier__alpha": loguniform(1e-3, 1)}, KFold(2, shuffle=True)
    folds.random_state = seed
    tuner = dk.RandomizedSearchCV(pipeline, space, n_iter=3, cv=folds, random_state=seed)
    tuner.set_params(scoring="neg_log_loss").fit(X, Y)
    return [tuner.cv_results_["mean_test_score"], tuner.predict_proba(X)]


def folds(seed=0, **on):
    model = dk.MLPRegressor(**SMALL | on, random_state=seed)
    results = dk.cross_validate(model, X, Y, cv=2, return_estimator=True)
    return [results["test_score"], results["estimator"][0].coefs_[0]]


PROGRAMS = [mlp, adaptive, ensemble, tabular, rbm, dbn, recommender, sequential, batches, search]
PROGRAMS += [folds]


def long_run():
    """Several kinds, one after another."""
    cpu = {"device": "cpu"}
    return [
        *mlp(max_iter=300, n_iter_no_change=300, **cpu),
        *rbm(n_iter=300, **cpu),
        *sequential(epochs=150, **cpu),
        *search(max_iter=60, **cpu),
    ]


def flattened(results):
    return np.concatenate([np.ravel(part).astype(float) for part in results])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with dk.Checkpoint(sys.argv[1], resume=True, seconds=0.002):
        np.save(sys.argv[2], flattened(long_run()))
