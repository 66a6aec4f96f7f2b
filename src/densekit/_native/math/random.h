// Counter-based random draws, bit for bit those of _math/random.py.
#pragma once
#include "math/scalar.h"

namespace dk {

constexpr u32 golden = 0x9E3779B9u;

struct Words {
  u32 at[4];
};

// Philox4x32-10 (Salmon et al. 2011).
DK_INLINE Words philox(u32 a, u32 b, u32 c, u32 d, u64 key) {
  u32 key_low = u32(key), key_high = u32(key >> 32);
  DK_UNROLL
  for (int turn = 0; turn < 10; turn++) {
    u64 first = u64(a) * 0xD2511F53u, second = u64(c) * 0xCD9E8D57u;
    a = u32(second >> 32) ^ b ^ key_low;
    b = u32(second);
    c = u32(first >> 32) ^ d ^ key_high;
    d = u32(first);
    key_low += golden;
    key_high += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// One place where random numbers are drawn, in one step.
struct Draws {
  u64 seed;
  u32 step, site; // the step's upper bits share a word with the site
  // Where the batch starts in one that ranks share. A GPU's other plans are spared the addition.
#if defined(DK_PLACED) || defined(DK_MODULE)
  u32 first_row = 0;
  DK_INLINE void place(u32 row) { first_row = row; }
#else
  static constexpr u32 first_row = 0;
  DK_INLINE void place(u32) {}
#endif

  static DK_INLINE Draws make(u64 seed, i64 step, int site) {
    return {seed, u32(step), u32(step >> 32 << 16) | u32(site)};
  }
  // The draws for columns 4 * quad to 4 * quad + 3 of a row of the batch.
  DK_INLINE Words draws(int row, int quad) const {
    return philox(quad, first_row + row, step, site, seed);
  }
};

template <class T> DK_INLINE T uniform(u32 word) {
  return (T(int(word >> 9)) + T(0.5)) * T(1.0 / (1 << 23));
}

template <class T> struct Dropout : Draws {
  u32 threshold;
  T kept;

  static DK_INLINE Dropout make(double rate, u64 seed, i64 step, int site) {
    return {Draws::make(seed, step, site), u32(rate * 4294967296.0), T(1 / (1 - rate))};
  }
  DK_INLINE T factor(u32 draw) const { return draw < threshold ? T(0) : kept; }
};

DK_INLINE u32 mix(u32 word) {
  word = (word ^ (word >> 16)) * 0x85EBCA6Bu;
  word = (word ^ (word >> 13)) * 0xC2B2AE35u;
  return word ^ (word >> 16);
}

// Where `position` goes under the permutation of [0, count) that `key` names.
DK_INLINE int permute(u32 position, u32 count, u64 key) {
  int bits = 4;
  while ((count - 1) >> bits)
    bits++;
  const int low_bits = bits / 2, high_bits = bits - low_bits;
  do {
    for (u32 turn = 0; turn < 8; turn++) {
      u32 turn_key = u32(key >> 32 * (turn & 1)) + turn * golden;
      u32 low = position & ((1u << low_bits) - 1);
      u32 high = ((position >> low_bits) ^ mix(low + turn_key)) & ((1u << high_bits) - 1);
      position = (low << high_bits) | high;
    }
  } while (position >= count);
  return int(position);
}

} // namespace dk
