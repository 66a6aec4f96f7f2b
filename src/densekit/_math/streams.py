"""The generator "taus-clcg4", bit for bit that of `_native/math/streams.h`.

A stream is eight words, on an array's last axis: four of LFSR113 (L'Ecuyer 1999) and four of CLCG4
(L'Ecuyer and Andres 1997). One whose last word is zero has not been seeded yet.
"""

import numpy as np

from densekit._math.random import philox
from densekit._typing import Array

STREAM_WORDS = 8
_LEAST = np.array([2, 8, 16, 128], np.uint32)
_SHIFTS = np.array([[18, 2, 7, 13], [6, 2, 13, 3], [13, 27, 21, 12]], np.uint32)
_MODULI = np.array([2147483647, 2147483543, 2147483423, 2147483323], np.uint64)
_MULTIPLIERS = np.array([45991, 207707, 138556, 49689], np.uint64)


def lfsr113(words: Array) -> Array:
    """Steps four words in place, and returns their 32-bit output."""
    a, b, c = _SHIFTS
    words[:] = ((words & ~(_LEAST - 1)) << a) ^ (((words << b) ^ words) >> c)
    return np.bitwise_xor.reduce(words, axis=-1)


def clcg4(words: Array) -> Array:
    """Steps four words in place, and returns their output in [0, 1)."""
    words[:] = words * _MULTIPLIERS % _MODULI
    return (words / _MODULI) @ [1, -1, 1, -1] % 1


def advance(streams: Array, seed: int, side: int) -> Array:
    """The next 32 bits of each stream of (chains, units, 8), which is stepped in place."""
    if (fresh := streams[..., -1] == 0).any():
        chain, unit = np.nonzero(fresh)
        # No step's draws have a counter whose last word is this large.
        first, second = (philox((unit, chain, 2 * side + i, 0xFFFFFFFF), seed) for i in (0, 1))
        first = np.where(first < _LEAST, first + _LEAST, first)
        streams[fresh] = np.hstack([first, second % (_MODULI - 1) + 1])
    return lfsr113(streams[..., :4]) + (clcg4(streams[..., 4:]) * 2**32).astype(np.uint32)
