"""Data larger than memory, and training on several ranks.

`python -m benchmarks.large streaming`, `file --folder DIR` or `ranks`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

import densekit as dk
from benchmarks.workloads import WORKLOADS, Workload


def _step_seconds(w: Workload, X: object, y: object, repeats: int, **arguments: object) -> float:
    """The difference between a long fit and a short one, so that set-up cancels."""
    model = dk.MLPClassifier(w.widths[1:-1], batch_size=w.batch, n_iter_no_change=np.inf)
    model.set_params(random_state=0, **arguments)

    def seconds(epochs: int) -> float:
        return _timed(lambda: model.set_params(max_iter=epochs).fit(X, y))

    seconds(1)
    short, long = w.epochs
    extra = statistics.median(seconds(long) - seconds(short) for _ in range(repeats))
    return extra / ((long - short) * w.steps)


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def streaming(repeats: int) -> None:
    """`deep` on a million rows, with the device's data buffers capped at a tenth of them."""
    from densekit._engines.cuda.driver import get_device

    w, gpu = replace(WORKLOADS["deep"], steps=3907, epochs=(1, 6)), get_device(0)
    (X, y), stream, size = w.data(), gpu.stream(), 256 << 20
    pinned, target = gpu.pinned(size), gpu.allocate(size, "The upload")

    def upload() -> None:
        stream.upload(target.pointer, pinned.bytes)
        stream.synchronize()

    rates = {"A pinned upload": size / min(_timed(upload) for _ in range(10)) / X[0].nbytes}
    for name, cap in (("Resident", None), ("Streaming", X.nbytes // 10)):
        rates[name] = w.batch / _step_seconds(w, X, y, repeats, device="cuda", max_data_memory=cap)
    for name, rate in rates.items():
        print(f"{name}: {rate:,.0f} rows/s, {rate * X[0].nbytes / 1e9:.1f} GB/s")
    print(f"Streaming has {rates.pop('Streaming') / min(rates.values()):.0%} of the lower rate.")


def _write(path: Path, rows: int, width: int) -> None:
    """The last column is a label, which the first decides."""
    rng, piece = np.random.default_rng(0), 50_000

    def block() -> np.ndarray:
        values = rng.standard_normal((piece, width), np.float32)
        values[:, -1] = values[:, 0] > 0
        return values

    if path.suffix == ".npy":
        array = np.lib.format.open_memmap(path, "w+", np.float32, (rows, width))
        for first in range(0, rows, piece):
            array[first : first + piece] = block()
        return
    import pyarrow.parquet

    schema = pyarrow.schema([(f"x{i}", pyarrow.float32()) for i in range(width)])
    with pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for _ in range(0, rows, piece):
            writer.write(pyarrow.table(list(block().T.copy()), schema=schema))


def file(folder: str | None, gigabytes: float, device: str) -> None:
    """The most anonymous memory of `densekit train`, looked at every 10 ms."""
    for name in ("data.npy", "data.parquet"):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _write(path := Path(scratch, name), int(gigabytes * 20) * 50_000, 250)
            flags = f"--target 249 --epochs 1 --models 1 --hidden 64 --device {device} --json"
            start, most = time.perf_counter(), 0
            process = subprocess.Popen(
                [sys.executable, "-m", "densekit", "train", path, *flags.split()]
            )
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]
                most = max(most, 1024 * int([*status.split(), 0][0]))
                time.sleep(0.01)
            seconds, size = time.perf_counter() - start, path.stat().st_size / 1e9
        print(f"{name}, {size:.2f} GB: {most / 1e9:.2f} GB of anonymous memory, {seconds:.0f} s")
        if process.returncode:
            sys.exit(process.returncode)


def one_rank(repeats: int, device: str) -> None:
    w = replace(WORKLOADS["deep"], batch=2048, steps=10, epochs=(1, 4 if device == "cpu" else 101))
    with dk.DataParallel() as ranks:
        X, y = (part[ranks.rank :: ranks.size] for part in w.data())
        seconds = _step_seconds(w, X.copy(), y, repeats, device=device)
    if ranks.rank == 0:
        print(seconds)


def ranks(repeats: int, device: str) -> None:
    """`deep` at a global batch of 2048, with one thread for each rank."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    own = [sys.executable, "-m", "benchmarks.large", "one-rank", "--device", device]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    times: dict[int, list[float]] = {1: [], 2: []}
    for count in [*times] * repeats:
        command = ["mpiexec", "-n", str(count), *own, "--repeats", "1"]
        output = subprocess.check_output(command, env=os.environ | threads | {"PATH": path})
        times[count].append(float(output))
    one, two = (1e6 * statistics.median(times[count]) for count in times)
    print(f"A step takes {one:,.0f} µs on one rank and {two:,.0f} on two: {one / two:.2f} times.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    parser.add_argument("what", choices=["streaming", "file", "ranks", "one-rank"])
    parser.add_argument("--device", default="cpu", help="for file and ranks")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write the files")
    parser.add_argument("--gigabytes", type=float, default=5)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    if given.what == "streaming":
        streaming(given.repeats)
    elif given.what == "file":
        file(given.folder, given.gigabytes, given.device)
    else:
        (ranks if given.what == "ranks" else one_rank)(given.repeats, given.device)


if __name__ == "__main__":
    main()
