"""The order of rows in each epoch. `rows` picks the training rows, if not all are."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from densekit._math.random import draw_64
from densekit._plan.inputs import Order
from densekit._typing import Array

_KEYS_AT_ONCE = 32


def draw_key(random: np.random.RandomState) -> int:
    return int.from_bytes(random.bytes(8), "little")


def key_at(seed: int, step: int) -> int:
    """The key of the epoch that starts at that step, from a site that no plan uses."""
    return draw_64(int(seed), int(step), 0xFFFF)


def fixed(count: int, rows: Array | None) -> Iterator[Order]:
    return repeat(Order(count, rows))


def keyed(count: int, rows: Array | None, random: np.random.RandomState) -> Iterator[Order]:
    """Permutations that the engine computes. Shuffling on the host can outlast a GPU's epoch."""
    while True:
        for key in np.frombuffer(random.bytes(8 * _KEYS_AT_ONCE), "<u8").tolist():
            yield Order(count, rows, key)


def shuffled(count: int, rows: Array | None, random: np.random.RandomState) -> Iterator[Order]:
    """scikit-learn's orders: each epoch permutes the one before."""
    current = np.arange(count, dtype=np.int32) if rows is None else rows
    while True:
        current = current[random.permutation(count)]
        yield Order(count, current)
