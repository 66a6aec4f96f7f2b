"""Times a whole search beside scikit-learn's, and ensembles of growing size.

`python -m benchmarks.searches grid --device cuda`, or `growth`.
"""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import model_selection, neural_network
from sklearn.preprocessing import scale

import densekit as dk
from benchmarks.workloads import WORKLOADS

GRID = {
    "hidden_layer_sizes": [(128, 128), (64, 64)],
    "learning_rate_init": np.geomspace(3e-4, 2e-2, 8),
    "alpha": np.geomspace(1e-5, 1e-2, 4),
}
#: Every fit runs all its epochs, so that both sides do the same work.
ARGUMENTS = {"max_iter": 30, "n_iter_no_change": 30, "random_state": 0}


def covtype() -> tuple[Any, Any]:
    frame = pd.read_csv(Path(os.environ["DENSEKIT_DATA"], "tables", "covtype-subset.csv.gz"))
    return scale(frame.iloc[:, 1:-1].to_numpy(float)), frame.iloc[:, -1].to_numpy()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def grid(device: str, repeats: int, peer: bool) -> None:
    """Both processes are warm: scikit-learn's workers have started, and our kernels are loaded."""
    X, y = covtype()
    folds = model_selection.StratifiedKFold(5, shuffle=True, random_state=0)
    sides = [("densekit", dk.GridSearchCV, dk.MLPClassifier(**ARGUMENTS, device=device), repeats)]
    theirs = neural_network.MLPClassifier(**ARGUMENTS)
    sides += [("scikit-learn", model_selection.GridSearchCV, theirs, 1)] * peer
    for name, kind, model, runs in sides:
        search = kind(model, GRID, cv=folds, n_jobs=-1)
        for hidden in GRID["hidden_layer_sizes"]:  # whichever the refit will have
            brief = {"hidden_layer_sizes": [hidden], "max_iter": [1]}
            kind(model, brief | {"alpha": GRID["alpha"]}, cv=folds, n_jobs=-1).fit(X, y)
        if device == "cuda" and name == "densekit":
            search.fit(X, y)
        seconds = [timed(lambda search=search: search.fit(X, y))[0] for _ in range(runs)]
        mean = search.cv_results_["mean_test_score"].mean()
        print(
            f"{name}: {statistics.median(seconds):.3f} s (of {len(seconds)}); best accuracy "
            f"{search.best_score_:.4f}, mean {mean:.4f}"
        )


def growth(repeats: int) -> None:
    from densekit._engines.cuda.driver import get_device

    w, gpu = WORKLOADS["sweep"], get_device(0)
    X, y = w.data()
    print("| Models | Seconds for 10 epochs | Device memory, MiB |\n|--:|--:|--:|")
    for models in (128, 1280):
        model = dk.MLPClassifier(w.widths[1:-1], batch_size=w.batch, n_models=models, device="cuda")
        model.set_params(max_iter=1).fit(X, y)
        gpu.peak_bytes = 0
        model.set_params(max_iter=10)
        seconds = [timed(lambda model=model: model.fit(X, y))[0] for _ in range(repeats)]
        print(f"| {models} | {statistics.median(seconds):.3f} | {gpu.peak_bytes / 2**20:.0f} |")
    print(f"The data takes {X.nbytes / 2**20:.0f} MiB.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.searches", description=__doc__)
    parser.add_argument("what", choices=["grid", "growth"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--repeats", type=int, default=5, help="of ours; scikit-learn runs once")
    parser.add_argument("--alone", action="store_true", help="leave scikit-learn out")
    options = parser.parse_args()
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # so that workers pick their best BLAS
        os.environ.pop(name, None)
    os.environ["PYTHONWARNINGS"] = "ignore"
    warnings.simplefilter("ignore")
    if options.what == "grid":
        grid(options.device, options.repeats, not options.alone)
    else:
        growth(options.repeats)


if __name__ == "__main__":
    main()
