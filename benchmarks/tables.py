"""The tabular estimators with their defaults, beside XGBoost, on the tables in DENSEKIT_DATA."""

import argparse
import os
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.metrics import accuracy_score, root_mean_squared_error
from sklearn.model_selection import train_test_split

import densekit as dk

#: Each table's file, or its loader in scikit-learn; its target; and whether that is a class.
TABLES = {
    "adult": ("adult.data", "14", True),
    "covtype-subset": ("covtype-subset.csv.gz", "Cover_Type", True),
    "housing": ("housing.csv", "median_house_value", False),
    "winequality-red": ("winequality-red.csv", "quality", False),
    "titanic": ("titanic.csv", "Survived", True),
    "vote": ("vote.arff", "Class", True),
    "breast-cancer": (datasets.load_breast_cancer, "target", True),
    "digits": (datasets.load_digits, "target", True),
    "diabetes": (datasets.load_diabetes, "target", False),
}


class Split(NamedTuple):
    X: pd.DataFrame
    y: pd.Series
    X_test: pd.DataFrame
    y_test: pd.Series
    classifies: bool

    def score(self, predicted: Any) -> float:
        metric = accuracy_score if self.classifies else root_mean_squared_error
        return float(metric(self.y_test, predicted))


def split(name: str) -> Split:
    """Adult has a test file. Elsewhere the test rows are 4, 9, 14 and so on, from 0."""
    source, target, classifies = TABLES[name]
    folder = Path(os.environ["DENSEKIT_DATA"], "tables")
    frame = source(as_frame=True).frame if callable(source) else dk.read_table(folder / source)
    held = np.arange(len(frame)) % 5 == 4
    train, test = frame[~held], frame[held]
    if name == "adult":
        train, test = frame, dk.read_table(folder / "adult.test")
        test[target] = test[target].str.rstrip(".")
    X, X_test = (part.drop(columns=target) for part in (train, test))
    return Split(X, train[target], X_test, test[target], classifies)


def ours(data: Split, seed: int, **arguments: Any) -> tuple[Any, float, float]:
    """The model, its score, and the seconds of `fit`."""
    kind = dk.TabularClassifier if data.classifies else dk.TabularRegressor
    model, start = kind(random_state=seed, **arguments), time.perf_counter()
    model.fit(data.X, data.y)
    seconds = time.perf_counter() - start
    return model, data.score(model.predict(data.X_test)), seconds


def xgboost_score(data: Split, seed: int, kinds: dict[str, str]) -> float:
    """At a rate of 0.05, stopped on a tenth of the rows, with the columns that densekit used."""
    import xgboost

    both = pd.concat([data.X, data.X_test])
    both = both[[name for name, kind in kinds.items() if kind in ("number", "category")]]
    both = both.astype({name: "category" for name in both if kinds[name] == "category"})
    classes, y = np.unique(data.y, return_inverse=True) if data.classifies else (None, data.y)
    X, X_val, y, y_val = train_test_split(both[: len(y)], y, test_size=0.1, random_state=seed)
    kind = xgboost.XGBClassifier if data.classifies else xgboost.XGBRegressor
    model = kind(n_estimators=5000, learning_rate=0.05, early_stopping_rounds=100)
    model.set_params(enable_categorical=True).fit(X, y, eval_set=[(X_val, y_val)], verbose=False)
    predicted = model.predict(both[len(data.y) :])
    return data.score(predicted if classes is None else classes[predicted])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    print("| Table | Score | densekit | Each seed | Seconds of each fit | Engine | XGBoost |")
    print("|---|---|--:|---|---|---|--:|")
    for name in given.names or TABLES:
        data, seeds = split(name), range(given.seeds)
        models, scores, seconds = zip(
            *(ours(data, seed, device=given.device) for seed in seeds), strict=True
        )
        peer = "not installed"
        if find_spec("xgboost"):
            peer = (
                f"{np.mean([xgboost_score(data, s, models[0].column_kinds_) for s in seeds]):.5g}"
            )
        cells = [
            *(name, "accuracy" if data.classifies else "RMSE", f"{np.mean(scores):.5g}"),
            " ".join(f"{score:.5g}" for score in scores),
            " ".join(f"{taken:.2f}" for taken in seconds),
            *(models[0].engine_, peer),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
