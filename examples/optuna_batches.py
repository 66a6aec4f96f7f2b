"""Optuna proposes trials a batch at a time, and densekit trains each batch's folds together.

It needs `pip install optuna`. Larger batches use a GPU better, and smaller ones let the sampler
learn from more of the earlier trials.
"""

import argparse
import math
import warnings

import optuna
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

import densekit as dk

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batches", type=int, default=4)
parser.add_argument("--batch-size", type=int, default=32, help="trials in a batch")
parser.add_argument("--folds", type=int, default=5)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
warnings.simplefilter("ignore", ConvergenceWarning)  # every trial has a fixed budget of epochs
optuna.logging.set_verbosity(optuna.logging.WARNING)


def grid_of_one_point(trial):
    # Models of one shape make one batch on a GPU, so there are few shapes and many rates.
    width = trial.suggest_categorical("width", [64, 128])
    return {
        "hidden_layer_sizes": [(width, width)],
        "learning_rate_init": [trial.suggest_float("learning_rate_init", 1e-4, 1e-1, log=True)],
        "alpha": [trial.suggest_float("alpha", 1e-6, 1, log=True)],
        "dropout": [trial.suggest_float("dropout", 0.01, 0.5)],
    }


X, y = load_digits(return_X_y=True)
model = dk.MLPClassifier(scaling="max", max_iter=options.epochs, random_state=options.seed)
# The constant liar keeps the trials of a batch from crowding on one spot.
sampler = optuna.samplers.TPESampler(seed=options.seed, constant_liar=True)
study = optuna.create_study(direction="maximize", sampler=sampler)

for batch in range(options.batches):
    trials = [study.ask() for _ in range(options.batch_size)]
    grids = [grid_of_one_point(trial) for trial in trials]
    search = dk.GridSearchCV(model, grids, cv=options.folds, refit=False).fit(X, y)
    for trial, score in zip(trials, search.cv_results_["mean_test_score"], strict=True):
        if math.isnan(score):
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        else:
            study.tell(trial, score)
    print(f"batch {batch + 1}: {search.best_score_:.2%}")

print(f"best of {len(study.trials)} trials: {study.best_value:.2%} with {study.best_params}")
