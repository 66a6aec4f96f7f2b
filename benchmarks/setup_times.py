"""Times what the per-step benchmark leaves out: start-up, whole fits, small jobs and memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from sklearn import datasets, neural_network

import densekit as dk
from densekit._io.downloads import locate

_MAIN_JOB = ["train", "mnist", "--hidden", "800", "--epochs", "20", "--json"]


def _medians(works: list[Callable[[], object]], repeats: int) -> list[float]:
    """Seconds for each piece of work, taken in turns."""
    seconds: list[list[float]] = [[] for _ in works]
    for _ in range(repeats):
        for work, times in zip(works, seconds, strict=True):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]


def main_job() -> None:
    """The MNIST command in fresh processes, and then its `fit` in this one."""
    with tempfile.TemporaryDirectory() as folder:
        # A temporary cache would not hold a downloaded MNIST, so name the folder that does.
        environment = {"DENSEKIT_CACHE": folder, "DENSEKIT_DATA": str(locate("mnist").parent)}
        command = [sys.executable, "-m", "densekit", *_MAIN_JOB, "-o", f"{folder}/model"]
        for cache in ("cold", "warm"):
            start = time.perf_counter()
            done = subprocess.run(
                command, env=os.environ | environment, capture_output=True, check=True
            )
            seconds, result = time.perf_counter() - start, json.loads(done.stdout)
            print(
                f"The command, {cache} cache: {seconds:.2f} s, "
                f"{result['accuracy']:.2%} on {result['engine']}"
            )
        model = dk.load(f"{folder}/model")
    data = dk.load_dataset("mnist")
    fit = partial(model.fit, data.X_train, data.y_train, X_val=data.X_test, y_val=data.y_test)
    fit()
    print(f"Its fit, in a warm process: {_medians([fit], 5)[0]:.3f} s")


def small_jobs() -> None:
    """Default models, on `device="auto"`, beside scikit-learn's."""
    for name in ("iris", "digits"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        models = [module.MLPClassifier(random_state=0) for module in (dk, neural_network)]
        ours, theirs = _medians([partial(model.fit, X, y) for model in models], 5)
        print(
            f"Fit on {name}: {ours * 1e3:.1f} ms on {models[0].engine_}; "
            f"scikit-learn {theirs * 1e3:.1f} ms"
        )
        for method in ("predict", "predict_proba"):
            ours, theirs = _medians([partial(getattr(m, method), X[:1]) for m in models], 2000)
            print(f"  {method} of one row: {ours * 1e6:.0f} us; scikit-learn {theirs * 1e6:.0f} us")


def memory() -> None:
    """How far a fit on a million rows raises the peak of resident memory. Linux only."""

    def mebibytes(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    X = np.random.default_rng(0).random((1_000_000, 100), np.float32)
    y = (10 * X[:, 0]).astype(int)
    for device in ("cpu", "auto"):
        model = dk.MLPClassifier((256,), max_iter=2, early_stopping=True, device=device)
        model.fit(X[:400_000], y[:400_000])  # CUDA's own start-up is not the fit's
        Path("/proc/self/clear_refs").write_text("5")
        before = mebibytes("VmRSS")
        model.fit(X, y)
        print(
            f"Peak memory above X ({X.nbytes >> 20} MiB) on {model.engine_}: "
            f"{mebibytes('VmHWM') - before:.0f} MiB"
        )


if __name__ == "__main__":
    parts = {"main": main_job, "small": small_jobs, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=list(parts))
    with warnings.catch_warnings(action="ignore"):
        parts[parser.parse_args().part]()
