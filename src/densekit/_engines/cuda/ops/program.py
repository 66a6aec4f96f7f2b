"""A product that is ready to run, given a stream and addresses."""

from collections.abc import Callable
from itertools import accumulate
from operator import itemgetter
from typing import TYPE_CHECKING

from densekit._engines.cuda.ops.lowering import Lowering
from densekit._engines.cuda.ops.problem import Problem
from densekit._engines.cuda.ops.steps import BIAS, KERNEL_NAME, OUT, A, B, Launch
from densekit._engines.cuda.tuning import Target, padded

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Device

_SCRATCH_ALIGNMENT = 256  # what cuBLAS asks of its workspace


class Program:
    """It holds no memory, so any number of streams and threads can share it.

    `run(stream, a, b, bias, out)` takes a raw stream and addresses. If `scratch_bytes` is not 0, it
    also takes the address of that much memory.
    """

    def __init__(self, device: "Device", problem: Problem) -> None:
        self.ordinal, self.shape, self.dtype = device.ordinal, problem.shape, problem.dtype
        target = Target(device.arch, device.sms, device.shared_bytes, problem.precision)
        lowered = Lowering(problem, target)
        launches = [step for step in lowered.steps if isinstance(step, Launch)]
        kernels = iter(device.kernels([(s.source, KERNEL_NAME, s.shared_bytes) for s in launches]))
        sizes = list(lowered.temporaries)
        calls: list[tuple[Callable[..., None], tuple[int, ...]]] = []
        for step in lowered.steps:
            slots = step.slots
            if isinstance(step, Launch):
                launch = step.blocks, step.shared_bytes, len(slots), step.numbers
                calls.append((device.launcher(next(kernels), *launch), slots))
                continue
            product = device.blas.prepare_stacked(step)
            if product.workspace_bytes:
                sizes.append(product.workspace_bytes)
                slots += (OUT + len(sizes),)
            calls.append((product.run, slots))
        *offsets, self.scratch_bytes = accumulate(
            (padded(size, _SCRATCH_ALIGNMENT) for size in sizes), initial=0
        )
        self.run = _in_turn(calls, offsets)


def _in_turn(
    calls: list[tuple[Callable[..., None], tuple[int, ...]]], offsets: list[int]
) -> Callable[..., None]:
    if [slots for _, slots in calls] == [(A, B, BIAS, OUT)]:
        return calls[0][0]
    picks = [(call, itemgetter(-1, *slots)) for call, slots in calls]

    def run(stream: int, a: int, b: int, bias: int, out: int, scratch: int = 0) -> None:
        values = (a, b, bias, out, *[scratch + offset for offset in offsets], stream)
        for call, pick in picks:
            call(*pick(values))

    return run
