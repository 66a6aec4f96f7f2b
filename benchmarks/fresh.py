"""Times 20 epochs of `default` on MNIST from the start of a process, with warm caches."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import roster
from benchmarks.workloads import WORKLOADS, Workload
from densekit._typing import Array

_EPOCHS = 20


@dataclass(frozen=True)
class _Saved(Workload):
    folder: Path = Path()

    def data(self) -> tuple[Array, Array]:
        return np.load(self.folder / "X.npy"), np.load(self.folder / "y.npy")


def train(contender: str, device: str, folder: str) -> None:
    """The timed process. It imports only that contender."""
    shape = vars(WORKLOADS["default"]) | {"epochs": (1, _EPOCHS)}
    roster.confine(device, None)
    print(roster.make_fit(contender, _Saved(**shape, folder=Path(folder)), device)(_EPOCHS))


def _run(contender: str, device: str, folder: str) -> tuple[float, float]:
    program = "import sys; from benchmarks.fresh import train; train(*sys.argv[1:])"
    # JAX keeps compiled code only if asked. PyTorch and densekit do so by themselves.
    cache = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-c", program, contender, device, folder]
    start = time.perf_counter()
    loss = subprocess.check_output(command, env=os.environ | cache)
    return time.perf_counter() - start, float(loss)


def main() -> None:
    from densekit import load_dataset

    parser = argparse.ArgumentParser(description=__doc__)
    roster.add_options(parser, roster.PEERS)
    options = parser.parse_args()
    device, contenders = roster.chosen(options)
    with tempfile.TemporaryDirectory() as folder:
        data = load_dataset("mnist")
        np.save(f"{folder}/X.npy", data.X_train / np.float32(255))
        np.save(f"{folder}/y.npy", data.y_train.astype(np.int64))
        _, *rounds = [
            [_run(contender, device, folder) for contender in contenders]
            for _ in range(1 + options.repeats)
        ]
    print("| Contender | Seconds | Last loss |\n|---|--:|--:|")
    for contender, runs in zip(contenders, zip(*rounds, strict=True), strict=True):
        seconds, loss = map(statistics.median, zip(*runs, strict=True))
        print(f"| {contender} | {seconds:.2f} | {loss:.4f} |")


if __name__ == "__main__":
    main()
