"""Divides batches of models among the GPUs of one machine."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from densekit._engines import select
from densekit._engines.base import DeviceError
from densekit._training.loop import Loop

if TYPE_CHECKING:
    from densekit._training.together import Job

Batch = list["Job"]

#: Each GPU must get this many seconds of work, which is what it takes to start one.
_WORTH_A_GPU = 1.0
#: Rough figures for a GPU. A step takes its time however few models share it.
_FLOPS_PER_SECOND, _STEP_SECONDS, _LBFGS_SECONDS = 2e13, 15e-6, 0.25


def spread(batches: Sequence[Batch]) -> dict[str, list[Batch]]:
    """The batches of each device. The same work on the same GPUs is always divided alike."""
    shares: dict[str, list[Batch]] = {}
    movable = []
    for batch in batches:
        if batch[0].movable:
            movable.append(batch)
        else:
            shares.setdefault(batch[0].device, []).append(batch)
    if not movable:
        return shares
    devices = _devices(movable)
    loads = {device: sum(map(_seconds, shares.get(device, ()))) for device in devices}
    parts = [part for batch in movable for part in _cut(batch, len(devices))]
    for part in sorted(parts, key=_seconds, reverse=True):
        device = min(loads, key=loads.__getitem__)
        loads[device] += _seconds(part)
        shares.setdefault(device, []).append(part)
    return shares


def _devices(batches: Sequence[Batch]) -> list[str]:
    """The GPU that the jobs were given, and as many others as they can keep busy."""
    home = batches[0][0].device
    most = min(sum(map(len, batches)), int(sum(map(_seconds, batches)) / _WORTH_A_GPU))
    if most < 2:
        return [home]
    others = [name for n in range(select.gpu_count()) if (name := f"cuda:{n}") != home]
    devices = [home]
    with ThreadPoolExecutor(max(1, len(others))) as pool:  # asking a GPU starts it
        while asked := others[: most - len(devices)]:
            del others[: len(asked)]
            answers = list(pool.map(_can_run, asked, [batches] * len(asked)))
            devices += [device for device, able in zip(asked, answers, strict=True) if able]
    return devices


def _can_run(device: str, batches: Sequence[Batch]) -> bool:
    """A GPU may be too old for the precision, or be filled or reserved by another program."""
    try:
        for job, *_ in batches:
            with select.open_engine(job.network, device, job.precision) as engine:
                loop = job.work if isinstance(job.work, Loop) else None
                engine.require_room(loop.state.slots.shape[1] if loop else 1)
    except (DeviceError, MemoryError):
        return False
    return True


def _cut(batch: Batch, most: int) -> list[Batch]:
    """Into no more parts than make it end sooner."""
    arithmetic, least = _costs(batch)
    count = max(1, min(most, len(batch), int(arithmetic / least)))
    return [batch[first::count] for first in range(count)]


def _seconds(batch: Batch) -> float:
    return max(_costs(batch))


def _costs(batch: Batch) -> tuple[float, float]:
    """The seconds of all its arithmetic, and those of its longest model's steps alone."""
    loops = [job.work for job in batch if isinstance(job.work, Loop)]
    if not loops:
        return 0, _LBFGS_SECONDS
    rows, plan = [loop.rows * loop.schedule.epochs for loop in loops], loops[0].plan
    steps = max(1, max(rows) / plan.batch)
    return plan.flops_per_row * sum(rows) / _FLOPS_PER_SECOND, steps * _STEP_SECONDS
