// The generator "taus-clcg4", bit for bit that of _math/streams.py.
#pragma once
#include "math/random.h"

namespace dk {

struct Stream {
  Words lfsr, clcg;

  // The next 32 bits. `side` is 1 for a hidden unit.
  DK_INLINE u32 next(u64 seed, int side, int chain, int unit) {
    constexpr u32 least[] = {2, 8, 16, 128};
    constexpr int a[] = {18, 2, 7, 13}, b[] = {6, 2, 13, 3}, c[] = {13, 27, 21, 12};
    constexpr u32 moduli[] = {2147483647, 2147483543, 2147483423, 2147483323};
    constexpr u32 multipliers[] = {45991, 207707, 138556, 49689};
    if (clcg.at[3] == 0) {
      lfsr = philox(unit, chain, 2 * side, ~0u, seed);
      clcg = philox(unit, chain, 2 * side + 1, ~0u, seed);
      DK_UNROLL
      for (int i = 0; i < 4; i++) {
        lfsr.at[i] += lfsr.at[i] < least[i] ? least[i] : 0;
        clcg.at[i] = clcg.at[i] % (moduli[i] - 1) + 1;
      }
    }
    u32 bits = 0;
    double sum = 0;
    DK_UNROLL
    for (int i = 0; i < 4; i++) {
      u32 &z = lfsr.at[i], &s = clcg.at[i];
      bits ^= z = ((z & ~(least[i] - 1)) << a[i]) ^ (((z << b[i]) ^ z) >> c[i]);
      s = u32(u64(s) * multipliers[i] % moduli[i]);
      sum += s * ((i % 2 ? -1.0 : 1.0) / moduli[i]);
    }
    return bits + u32((sum - floor(sum)) * 4294967296.0);
  }
};

} // namespace dk
