"""The experiment of Zhang, Liu and Fan (2016): the GPU against one CPU thread, in float64.

An RBM learns MNIST's first rows by CD-1, at a rate of 0.01, with all of them as one batch.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from threadpoolctl import threadpool_limits

import densekit as dk

HIDDEN, ROWS = (100, 200, 400, 800), (1000, 10_000, 30_000, 60_000)
#: Both sides are compared after this many steps.
STEPS = 3


def run(device: str, hidden: int, rows: int, rng: str) -> tuple[float, float]:
    """The seconds of a step, as the difference between two fits; and the reconstruction error."""
    X = dk.load_dataset("mnist").X_train[:rows]
    rbm = dk.RBM(hidden, method="cd", centered=False, batch_size=rows, learning_rate=0.01, rng=rng)
    rbm.set_params(scaling="max", precision="float64", device=device, random_state=0)

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        rbm.set_params(n_iter=steps).fit(X)
        return time.perf_counter() - start

    with threadpool_limits(1):
        if device == "cpu":
            short = seconds(1)
            step = (seconds(STEPS) - short) / (STEPS - 1)
        else:
            seconds(1)  # compiles
            many = 3_000_000 // rows
            step = (seconds(STEPS + many) - seconds(STEPS)) / many
        return step, rbm.reconstruction_error(X[:1000])


def plot(ratios: dict[tuple[int, int], float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for hidden in HIDDEN:
        axes.plot(
            ROWS, [ratios[hidden, rows] for rows in ROWS], "o-", label=f"{hidden} hidden units"
        )
    axes.axhline(41.3, color="grey", linestyle="--", label="the paper's best")
    axes.set(xlabel="Rows in the batch", ylabel="GPU speed over one CPU thread", ylim=0)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("--plot", type=Path, help="where to draw the ratios; needs matplotlib")
    parser.add_argument("--rng", default="philox", choices=["philox", "taus-clcg4"])
    parser.add_argument("--jobs", type=int, default=1, help="CPU cases to run side by side")
    options = parser.parse_args()
    cases = sorted(product(HIDDEN, ROWS), key=lambda case: -case[0] * case[1])
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        on_cpu = {case: pool.submit(run, "cpu", *case, options.rng) for case in cases}
        on_gpu = {case: run("cuda", *case, options.rng) for case in cases}
    print(
        "| Hidden | Rows | CPU ms | GPU ms | Ratio | CPU's error | GPU's error |\n"
        + "|--:" * 7
        + "|"
    )
    ratios, alike = {}, True
    for case in sorted(cases):
        (cpu, cpu_error), (gpu, gpu_error) = on_cpu[case].result(), on_gpu[case]
        ratios[case] = cpu / gpu
        alike &= abs(gpu_error / cpu_error - 1) < 1e-6
        times = f"{1e3 * cpu:.0f} | {1e3 * gpu:.2f} | {cpu / gpu:.0f}"
        print(f"| {case[0]} | {case[1]} | {times} | {cpu_error:.8f} | {gpu_error:.8f} |")
    if options.plot:
        plot(ratios, options.plot)
    sys.exit(0 if alike else "The two reconstruction errors differ.")


if __name__ == "__main__":
    main()
