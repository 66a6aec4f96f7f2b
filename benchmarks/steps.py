"""Times a training step of densekit and of every peer installed, and prints the ratios."""

import argparse
import math
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

from benchmarks import roster
from benchmarks.contenders import Fit
from benchmarks.workloads import NEIGHBOURS, OPTIONS, WORKLOADS, GibbsWorkload, Workload

_LOSS_TOLERANCE = 0.1
_prepared: dict[Workload, Fit] = {}


@dataclass(frozen=True)
class Timing:
    microseconds: float
    loss: float
    workload: Workload


def _prepare(contender: str, workload: Workload, device: str) -> None:
    _prepared[workload] = fit = roster.make_fit(contender, workload, device)
    fit(1)


def _time(workload: Workload) -> Timing:
    """The difference between a long fit and a short one, so that set-up cancels."""
    fit, (short, long) = _prepared[workload], workload.epochs
    # Waking an idle GPU, or the last contender's threads still spinning, would lengthen the short
    # fit and flatter the result.
    time.sleep(0.2)
    fit(short)
    start = time.perf_counter()
    fit(short)
    middle = time.perf_counter()
    loss = fit(long)
    seconds = time.perf_counter() - middle - (middle - start)
    return Timing(seconds / ((long - short) * workload.steps) * 1e6, loss, workload)


def _sized_for(contender: str, workload: Workload, device: str) -> Workload | None:
    """Contenders that take milliseconds a step get fewer steps. None where one does not apply."""
    heavy = workload.batch > 4096
    if contender in roster.YARDSTICKS and (workload.length or isinstance(workload, GibbsWorkload)):
        return None
    if workload.models > 1 and (contender in ("sequential", "sklearn") or device == "cpu"):
        return None
    if isinstance(workload, GibbsWorkload):
        if workload.options and (contender != "densekit" or device == "cpu"):
            return None
        if workload.k > 1 and (contender == "sklearn" or device == "cpu"):
            return None
    if contender == "sklearn" and (heavy or workload.dropout or workload.length):
        return None
    if device == "cpu":
        steps = int(
            4e9
            / (
                workload.batch
                * (workload.length or 1)
                * sum(map(math.prod, pairwise(workload.widths)))
            )
        )
        return (
            None if heavy or contender == "torch-tuned" else workload.cut(min(100, steps), (1, 3))
        )
    return workload.cut(20, (1, 3)) if contender in ("torch", "sklearn") and not heavy else workload


def measure(
    workloads: dict[str, Workload],
    contenders: list[str],
    device: str,
    threads: int | None,
    repeats: int,
) -> dict[str, dict[str, Timing]]:
    """Contenders compile side by side, each in a process of its own, and are timed in turns."""
    results: dict[str, dict[str, Timing]] = {name: {} for name in workloads}
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {
            contender: stack.enter_context(
                ProcessPoolExecutor(1, context, roster.confine, (device, threads))
            )
            for contender in contenders
        }
        entries = [
            (name, contender, sized, workers[contender].submit(_prepare, contender, sized, device))
            for name, workload in workloads.items()
            for contender in contenders
            if (sized := _sized_for(contender, workload, device))
        ]
        ready: dict[str, dict[str, Workload]] = {name: {} for name in workloads}
        for name, contender, sized, preparation in entries:
            if failure := preparation.exception():
                print(f"{name}, {contender}: not timed: {failure!r}", file=sys.stderr)
            else:
                ready[name][contender] = sized
        for name, runs in ready.items():
            # In turns, so that a slow spell of the machine falls on all alike.
            rounds = [
                {c: workers[c].submit(_time, w).result() for c, w in runs.items()}
                for _ in range(repeats)
            ]
            for contender in runs:
                ordered = sorted((turn[contender] for turn in rounds), key=lambda t: t.microseconds)
                results[name][contender] = ordered[repeats // 2]
                times = " ".join(f"{t.microseconds:.1f}" for t in ordered)
                print(f"{name}, {contender}: {times}", file=sys.stderr)
    return results


def report(results: dict[str, dict[str, Timing]], contenders: list[str]) -> bool:
    """Prints a Markdown table. False if densekit did not run, or its loss strays from a peer's."""
    print(f"| Workload | Network | {' | '.join(contenders)} | Ratio | Loss, ours and the peer's |")
    print("|---|---|" + "--:|" * (len(contenders) + 2))
    sound = True
    for name, timings in results.items():
        if "densekit" not in timings:
            sound = False
            continue
        ours = timings["densekit"]
        peers = [t for c, t in timings.items() if c not in ("densekit", *roster.YARDSTICKS)]
        cells = [f"{timings[c].microseconds:.1f}" if c in timings else "" for c in contenders]
        fastest = min(peers, key=lambda t: t.microseconds, default=None)
        cells.append(f"**{fastest.microseconds / ours.microseconds:.2f}**" if fastest else "")
        alike = min(
            (t for t in peers if t.workload == ours.workload),
            key=lambda t: t.microseconds,
            default=None,
        )
        strays = alike is not None and not abs(ours.loss / alike.loss - 1) <= _LOSS_TOLERANCE
        cells.append(
            f"{ours.loss:.3f}, {alike.loss:.3f}{' (apart)' * strays}"
            if alike
            else f"{ours.loss:.4f}"
        )
        sound &= not strays and all(t.microseconds > 0 for t in timings.values())
        print(f"| {name} | {ours.workload} | {' | '.join(cells)} |")
    return sound


def main() -> None:
    from densekit._engines.select import describe_gpus

    known = WORKLOADS | NEIGHBOURS | OPTIONS
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of: {', '.join(known)}")
    parser.add_argument(
        "--neighbours", action="store_true", help="time the neighbouring shapes too"
    )
    parser.add_argument("--options", action="store_true", help="time an RBM's options instead")
    parser.add_argument("--threads", type=int, help="the CPU cores that each contender gets")
    roster.add_options(parser, roster.YARDSTICKS + roster.PEERS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - known.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    device, contenders = roster.chosen(options)
    chosen = OPTIONS if options.options else WORKLOADS | (NEIGHBOURS if options.neighbours else {})
    names = options.workloads or list(chosen)
    workloads = {name: known[name] for name in names if _sized_for("densekit", known[name], device)}
    if options.threads:
        for library in ("OMP", "OPENBLAS", "MKL"):
            os.environ[f"{library}_NUM_THREADS"] = str(options.threads)
    results = measure(workloads, contenders, device, options.threads, options.repeats)
    where = (
        describe_gpus()[0] if device == "cuda" else f"the CPU, threads: {options.threads or 'all'}"
    )
    print(f"Microseconds a step on {where}. The ratio is to the fastest peer.\n")
    sys.exit(0 if report(results, contenders) else 1)
