"""Launch and tile choices, which are pure functions."""

import numpy as np
import pytest

from densekit._engines.cuda import jobs
from densekit._engines.cuda.schedule import schedule
from densekit._engines.cuda.tuning import Target
from densekit._plan.backprop import training_plan
from densekit._plan.network import Network

H100 = Target(90, 132, 227 << 10, "tf32")


def step(widths, batch, target=H100):
    network = Network(widths, ("relu",) * (len(widths) - 2), "softmax")
    return schedule(training_plan(network, batch, "adam"), target)


@pytest.mark.parametrize(
    ("widths", "batch", "kernels"),
    [((54, 128, 128, 7), 256, 2), ((784, 100, 10), 200, 3), ((784, 512, 512, 512, 10), 256, 7)],
)
def test_small_steps_take_few_kernels_and_no_cublas(widths, batch, kernels):
    scheduled = step(widths, batch)
    assert (len(scheduled.step), scheduled.library_products) == (kernels, [])


def test_large_products_and_float64_go_to_cublas_with_no_input_gradient():
    assert len(step((1024, 4096, 4096, 1024), 8192).library_products) == 3 + 2 + 3
    assert (
        len(step((5, 6, 7), 8, Target(90, 132, 227 << 10, "float64")).library_products) == 2 + 1 + 2
    )


def test_batches_that_pad_alike_share_their_kernels():
    first, second = step((30, 40, 5), 193), step((30, 40, 5), 200)
    assert [p.source(first.layout) for p in first.phases] == [
        p.source(second.layout) for p in second.phases
    ]


@pytest.mark.parametrize("seed", range(60))
def test_any_shape_fits_any_device(seed):
    rng = np.random.default_rng(seed)
    widths = tuple(int(2 ** rng.uniform(0, 14)) for _ in range(rng.integers(2, 7)))
    arch, shared = [(80, 163), (86, 99), (90, 227)][seed % 3]
    target = Target(
        arch, int(rng.integers(10, 150)), shared << 10, rng.choice(["float32", "tf32", "bf16"])
    )
    scheduled = step(widths, int(2 ** rng.uniform(0, 14)), target)
    for phase in scheduled.phases:
        assert phase.blocks > 0
        assert phase.shared_bytes <= target.shared_bytes - 1024
        for job in (job for job in phase.jobs if isinstance(job, jobs.Product)):
            assert job.blocks * job.tile_m * job.tile_n >= job.m * job.n
            assert job.tile_k % (8 // (job.warps_m * job.warps_n) * target.depth) == 0
    spans = sorted(scheduled.arena.spans)
    assert all(
        sum(a) <= b[0] for a, b in zip(spans, [*spans[1:], (scheduled.arena.size,)], strict=True)
    )
