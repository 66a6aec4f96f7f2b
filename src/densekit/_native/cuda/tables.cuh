// The stage "table", which embeds each of a row's last columns. An entry is one quad.
#pragma once
#include "cuda/epilogues.cuh"
#include "math/tables.h"

namespace dk {

template <class C, class Plan>
DK_INLINE auto position_of(const Frame<Plan> &frame, int row, int j) {
  const auto x = fetch(frame.template view<typename C::X>(row, C::passed + j / 4 * 4));
  return Between<typename Frame<Plan>::Real>::of(pick(x.at, j % 4),
                                                 C::starts(j + 1) - C::starts(j));
}

// A thread for each quad of the result.
template <class Plan, class C> struct EmbedColumns {
  using Real = typename Frame<Plan>::Real;

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const u64 quad = u64(block) * threads + threadIdx.x;
    const int row = quad / (C::n / 4), column = quad % (C::n / 4) * 4;
    const EpilogueOf<Plan, C> epilogue(frame);
    await_previous_kernel();
    if (row >= C::m)
      return;
    Quad<Real> q = {};
    if (const int j = (column - C::passed) / entry_width; column < C::passed) {
      q = fetch(frame.template view<typename C::X>(row, column));
    } else if (column < C::width) {
      const auto at = position_of<C>(frame, row, j);
      const Real *entry =
          frame.parameters + C::parameters + entry_width * (C::starts(j) + at.below);
      const Quad<Real> below = fetch(entry), above = fetch(entry + entry_width);
#pragma unroll
      for (int i = 0; i < 4; i++)
        q[i] = below[i] * (1 - at.share) + above[i] * at.share;
    }
    epilogue.apply(row, column, q, epilogue.prefetch(row, column));
  }
};

// The gradient. A block takes 32 entries of one column, a lane for each. Its warps share the rows.
template <class Plan, class C> struct EntrySums {
  using Real = typename Frame<Plan>::Real;

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const int j = C::columns(block), entry = block * entry_grain + lane();
    const int own = entry - C::starts(j);
    EpilogueOf<Plan, C> epilogue(frame);
    await_previous_kernel();
    Quad<Real> sum = {};
    for (int first = 32 * warp(); first < C::m; first += threads) {
      Between<Real> at = {-2, 0};
      Quad<Real> delta = {};
      if (const int row = first + lane(); row < C::m) {
        at = position_of<C>(frame, row, j);
        delta = fetch(frame.template view<typename C::Delta>(row, C::passed + entry_width * j));
      }
      // Each lane sees every row of the warp's once, in an order that is always the same.
#pragma unroll 4
      for (int distance = 0; distance < 32; distance++) {
        const int below = __shfl_xor_sync(~0u, at.below, distance);
        const Real share = __shfl_xor_sync(~0u, at.share, distance);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const Real value = __shfl_xor_sync(~0u, delta[i], distance);
          sum[i] += own == below ? value * (1 - share) : own == below + 1 ? value * share : 0;
        }
      }
    }
    Real *parts = reinterpret_cast<Real *>(shared_memory());
    store(parts + 4 * threadIdx.x, sum);
    __syncthreads();
    if (warp() == 0) {
#pragma unroll
      for (int part = 1; part < warps; part++)
        sum += load(parts + 4 * (32 * part + lane()));
      const int row = entry / 4, column = entry % 4 * entry_width;
      epilogue.apply(row, column, sum, epilogue.prefetch(row, column));
    }
    epilogue.finish(block);
  }
};

} // namespace dk
