"""Counter-based random draws, bit for bit those of `_native/math/random.h`.

A draw depends only on its key and its place, so engines agree and a run can resume anywhere.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from densekit._typing import Array

_WORD = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9
_FEISTEL_ROUNDS = 8


def philox(counter: tuple[Array | int, ...], key: int) -> Array:
    """Philox4x32-10 (Salmon et al. 2011): four words, on a new last axis, for each counter."""
    words = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    return np.stack(_rounds(words, key), axis=-1).astype(np.uint32)


def _rounds(counter: Sequence[Any], key: int) -> tuple[Any, ...]:
    """On arrays of uint64, or on Python's integers, which are far quicker for one counter."""
    a, b, c, d = counter
    key_low, key_high = key & _WORD, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32) ^ b ^ key_low, second & _WORD
        c, d = (first >> 32) ^ d ^ key_high, first & _WORD
        key_low, key_high = (key_low + _GOLDEN) & _WORD, (key_high + 0xBB67AE85) & _WORD
    return a, b, c, d


def draws(shape: tuple[int, ...], seed: int, step: int, site: int, first_row: int = 0) -> Array:
    """32 random bits for each row and column. A `site` numbers one place in a step."""
    rows, width = shape
    quads = np.arange(-(-width // 4))
    place = (quads, first_row + np.arange(rows)[:, None], *_moment(step, site))
    return philox(place, seed).reshape(rows, -1)[:, :width]


def draw_64(seed: int, step: int, site: int) -> int:
    """The first two words of `draws`, as one number."""
    low, high, *_ = _rounds((0, 0, *_moment(step, site)), seed)
    return int(high << 32 | low)


def _moment(step: int, site: int) -> tuple[int, int]:
    return step & _WORD, (step >> 32 << 16) | site


def uniform(words: Array) -> Array:
    """Numbers strictly between 0 and 1. They have 23 bits, so that float32 holds them exactly."""
    return ((words >> 9) + 0.5) / 2**23


def dropout_factors(
    rate: float, shape: tuple[int, ...], seed: int, step: int, site: int, first_row: int = 0
) -> Array:
    """0 for each dropped unit of a batch and 1 / (1 - rate) for each kept one."""
    return (draws(shape, seed, step, site, first_row) >= int(rate * 2**32)) / (1 - rate)


def permute(positions: Array, count: int, key: int) -> Array:
    """Where `positions` go under the permutation of range(count) that `key` names.

    A Feistel network permutes the next power of two, and is reapplied to results out of range.
    """
    bits = max(4, (count - 1).bit_length())
    result = _feistel(positions.astype(np.uint32), bits, key)
    while (outside := result >= count).any():
        result[outside] = _feistel(result[outside], bits, key)
    return result.astype(np.int32)


def _feistel(value: Array, bits: int, key: int) -> Array:
    low_bits = bits // 2
    high_bits = bits - low_bits
    for turn in range(_FEISTEL_ROUNDS):
        turn_key = ((key >> 32 * (turn & 1)) + turn * _GOLDEN) & _WORD
        low = value & ((1 << low_bits) - 1)
        high = ((value >> low_bits) ^ _mix(low + turn_key)) & ((1 << high_bits) - 1)
        value = (low << high_bits) | high
    return value


def _mix(word: Array) -> Array:
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)
