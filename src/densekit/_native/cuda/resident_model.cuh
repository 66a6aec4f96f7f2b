// A model in shared memory: its way there and back, its gradient in registers, and its update.
//
// Each thread owns the same squares of the weights, their gradient and the optimizer's slots. The
// slots do not fit on the chip, so they lie in the arena in the order in which threads read them.
#pragma once
#include "cuda/frame.cuh"
#include "cuda/panels.cuh"

namespace dk {

template <class Plan, class C> struct ResidentModel {
  using Precision = typename Plan::Precision;
  using Optimizer = typename C::Optimizer;
  static constexpr int slots = Optimizer::slots;
  // So many squares' slots are on their way from memory while one is updated.
  static constexpr int window = C::squares < 8 ? C::squares : 8;
  // Two lanes sum each unit's deltas.
  static constexpr int units_at_once = threads / 2;

  const Frame<Plan> &frame;
  const int rank;
  Quad<float> sums[C::squares] = {};
  float bias_sums[C::vectors] = {};

  DK_INLINE float *spare(int square, int slot) const {
    return frame.template at<float>(C::spare) + 4 * threadIdx.x +
           4 * threads * (rank * C::squares * slots + square * slots + slot);
  }
  static DK_INLINE int own_unit(int turn) {
    return turn * units_at_once + warp() * 16 + lane() % 16;
  }

  // A cluster's blocks each hold a slice of the first layer's weights, and a copy of all else.
  template <class L> DK_INLINE bool owns() const { return L::is_first || rank == 0; }

  template <class L, bool inward> DK_INLINE void move() const {
    using S = Share<L::k, L::n>;
#pragma unroll 1
    for (int at = 0; at < S::tiles * S::squares; at++) {
      const int tile = at / S::squares, across = at % S::squares * 8;
      const int line = S::line(tile) + (L::is_first ? rank * L::k : 0);
      const bool stored = S::inside(tile) && line < L::stored_lines;
      const Squares<L::n> weights(on_chip(L::weights), S::safe_line(tile), S::column());
#pragma unroll
      for (int part = 0; part <= slots; part++) {
        float *home = frame.state(part) + L::stored_weights + line * L::ld + S::column() + across;
        Quad<float> q;
        if (!inward)
          q = part ? fetch(spare(L::square + at, part - 1)) : weights.get(0, across);
        move_square<Precision, inward>(q, home, L::ld, stored && (inward || owns<L>()), part == 0);
        if (inward && part)
          store(spare(L::square + at, part - 1), q);
        else if (inward && S::inside(tile))
          weights.put(0, across, q);
      }
    }
    // The biases' slots follow them in shared memory.
    for (int at = threadIdx.x; at < (1 + slots) * L::n; at += threads) {
      const int part = at / L::n;
      float *home = frame.state(part) + L::stored_biases + at % L::n;
      if (inward)
        on_chip(L::biases)[at] = *home;
      else if (rank == 0)
        *home = on_chip(L::biases)[at];
    }
  }

  // Adds one chunk's part of a layer's gradient.
  template <class L> DK_INLINE void accumulate() {
    using S = Share<L::k, L::n>;
#pragma unroll
    for (int tile = 0; tile < S::tiles; tile++)
      multiply_panels<Precision, C::by_groups, S::squares, L::k, chunk_rows>(
          sums + L::square + tile * S::squares, on_chip(L::input), S::safe_line(tile),
          on_chip(L::delta), S::first_column());
#pragma unroll
    for (int turn = 0; turn < ceil_div(L::n, units_at_once); turn++)
      if (const int unit = own_unit(turn); unit < L::n) {
        const float *line = on_chip(L::delta) + panel_offset<chunk_rows>(unit, lane() / 16 * 32);
        Quad<float> total = load(line);
#pragma unroll
        for (int block = 1; block < 8; block++)
          total += load(line + 32 * block);
        bias_sums[L::vector + turn] += (total[0] + total[1]) + (total[2] + total[3]);
      }
  }

  DK_INLINE void request(Quad<float> (&coming)[window][slots], int square) const {
#pragma unroll
    for (int s = 0; s < slots; s++)
      if (square < C::squares)
        coming[square % window][s] = fetch(spare(square, s));
  }

  // Returns the sum of the squares of this thread's weights, before the step.
  template <class L>
  DK_INLINE float update(Quad<float> (&coming)[window][slots], const Rates<float> &rates) {
    using S = Share<L::k, L::n>;
    float total = 0;
#pragma unroll
    for (int tile = 0; tile < S::tiles; tile++) {
      const Squares<L::n> weights(on_chip(L::weights), S::safe_line(tile), S::column());
      const bool inside = S::inside(tile);
      Quad<float> next = {};
      if (inside)
        next = weights.get(0, 0);
#pragma unroll
      for (int j = 0; j < S::squares; j++) {
        const int square = L::square + tile * S::squares + j;
        Quad<float> w = next, kept[slots];
        if (inside && j + 1 < S::squares)
          next = weights.get(0, 8 * (j + 1));
#pragma unroll
        for (int s = 0; s < slots; s++)
          kept[s] = coming[square % window][s];
        const float squares = update_square<Precision, Optimizer>(w, sums[square], kept, rates);
        total += inside ? squares : 0;
        request(coming, square + window);
        sums[square] = {};
        if (inside) {
          weights.put(0, 8 * j, w);
#pragma unroll
          for (int s = 0; s < slots; s++)
            store(spare(square, s), kept[s]);
        }
      }
    }
#pragma unroll
    for (int turn = 0; turn < ceil_div(L::n, units_at_once); turn++) {
      float &part = bias_sums[L::vector + turn];
      const float sum = part + __shfl_xor_sync(~0u, part, 16);
      part = 0;
      if (const int unit = own_unit(turn); unit < L::n && lane() < 16) {
        float *bias = on_chip(L::biases) + unit, slot[slots];
#pragma unroll
        for (int s = 0; s < slots; s++)
          slot[s] = bias[(1 + s) * L::n];
        *bias = updated<Optimizer, C::decays_biases, false>(*bias, sum, slot, rates, {});
#pragma unroll
        for (int s = 0; s < slots; s++)
          bias[(1 + s) * L::n] = slot[s];
      }
    }
    return owns<L>() ? total : 0;
  }

  // Takes the step, and reports its loss, of which this thread has a part, and its penalty.
  template <class... Layers>
  DK_INLINE void step(List<Layers...>, const Frame<Plan> &now, float loss) {
    const Rates<float> rates = now.step().rates;
    Quad<float> coming[window][slots];
#pragma unroll
    for (int square = 0; square < window; square++)
      request(coming, square);
    float squares = 0;
    ((squares += update<Layers>(coming, rates)), ...);
    squares = warp_sum(squares), loss = warp_sum(loss);
    if (lane() == 0)
      now.penalties()[rank * warps + warp()] = alpha_penalty(squares, rates);
    if (lane() == 0 && rank == 0)
      now.row_losses()[warp()] = loss;
  }
};

} // namespace dk
