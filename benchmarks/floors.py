"""Works out three lower limits on each workload's step on an H100. It needs no GPU."""

from itertools import pairwise
from math import prod

from benchmarks.workloads import WORKLOADS, GibbsWorkload, Workload
from densekit._engines.cuda.schedule import schedule
from densekit._engines.cuda.spread import spread_schedule
from densekit._engines.cuda.tuning import Target
from densekit._plan import gibbs
from densekit._plan.backprop import training_plan
from densekit._plan.boltzmann import Boltzmann, Units
from densekit._plan.network import Network
from densekit._plan.primitives import Plan

#: NVIDIA's figures for an H100 SXM: dense tensor-core operations and memory, a microsecond.
_OPERATIONS = {"tf32": 495e6, "bf16": 989e6, "fp16": 989e6}
_BYTES, _L2_BYTES = 3.35e6, 50e6
#: Microseconds from one kernel of a graph to the next that depends on it, measured on an H200.
_PHASE = 1.02


def planned(w: Workload) -> tuple[Plan, Target]:
    """One model's step, and an H100 in the precision that it multiplies in."""
    if isinstance(w, GibbsWorkload):
        machine = Boltzmann(*(Units("bernoulli", width) for width in w.widths))
        plan, precision = gibbs.training_plan(machine, w.batch, gibbs.Recipe(w.k)), "fp16"
    else:
        hidden, loss = (
            (w.activation,) * (len(w.widths) - 2),
            "squared" if w.regression else "softmax",
        )
        plan = training_plan(Network(w.widths, hidden, loss), w.batch * (w.length or 1), "adam")
        precision = w.precision
    return plan, Target(90, 132, 227 << 10, precision)


def floors(w: Workload) -> tuple[float, float, float | None]:
    """Microseconds for the arithmetic, the bytes, and the phases unless the models are resident.

    The bytes are the batch's features, and a read and a write of any state beyond the L2 cache.
    """
    plan, target = planned(w)
    copies = 1 if isinstance(w, GibbsWorkload) else 3  # with Adam's two moments
    state = 4 * w.models * sum(map(prod, pairwise(w.widths))) * copies
    moved = 4 * w.models * plan.batch * w.widths[0] + 2 * max(0, state - _L2_BYTES)
    resident = w.models > 1 or spread_schedule(plan, target)
    return (
        w.models * plan.batch * plan.flops_per_row / _OPERATIONS[target.precision],
        moved / _BYTES,
        None if resident else _PHASE * len(schedule(plan, target).step),
    )


if __name__ == "__main__":
    print("| Workload | Arithmetic | Bytes | Phases |\n|---|--:|--:|--:|")
    for name, workload in WORKLOADS.items():
        print(f"| `{name}` |", *(f"{us:.2f} |" if us else "|" for us in floors(workload)))
