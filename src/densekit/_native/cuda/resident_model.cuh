// A model in shared memory: its way there and back, its gradient in registers, and its update.
//
// Each thread owns the same squares of the weights, their gradient and the optimizer's slots. The
// slots do not fit on the chip, so they lie in the arena in the order in which threads read them.
#pragma once
#include "cuda/frame.cuh"
#include "cuda/panels.cuh"

namespace dk {

// A thread's squares of a layer's weights. They lie along the two units whose deltas it makes: the
// layer's own, or in a narrow last layer, those of the layer below.
template <class L> struct Owned {
  using S = Share<L::is_narrow ? L::k : L::n, L::is_narrow ? 16 : L::k>;
  static constexpr int tiles = S::tiles, squares = L::is_narrow ? L::n / 8 : S::squares;
  // From one square to the next.
  static constexpr int down = L::is_narrow ? 8 : 0, across = 8 - down;

  static DK_INLINE bool inside(int tile) { return L::is_narrow ? S::leads(tile) : S::inside(tile); }
  static DK_INLINE int unit(int tile) { return L::is_narrow ? lane() % 4 * 2 : S::safe_line(tile); }
  static DK_INLINE int input(int tile) { return L::is_narrow ? S::safe_line(tile) : S::column(); }
  static DK_INLINE Squares<L::k> weights(int tile) {
    return {on_chip(L::weights), unit(tile), input(tile)};
  }
};

template <class Plan, class C> struct ResidentModel {
  using Precision = typename Plan::Precision;
  using Optimizer = typename C::Optimizer;
  using Inputs = RightPanel<Precision, C::by_groups, chunk_rows>;
  static constexpr int slots = Optimizer::slots;
  // So many squares' slots are on their way from memory while one is updated.
  static constexpr int window = C::squares < 4 ? C::squares : 4;

  const Frame<Plan> &frame;
  const int rank;
  Quad<float> sums[C::squares] = {};
  // Of four lanes, the even ones each have half of one unit's sum, and the odd ones of another's.
  float bias_sums[C::vectors] = {};

  DK_INLINE float *spare(int square, int slot) const {
    return frame.template at<float>(C::spare) + 4 * threadIdx.x +
           4 * threads * (rank * C::squares * slots + square * slots + slot);
  }

  // A cluster's blocks each hold a slice of the first layer's weights, and a copy of all else.
  template <class L> DK_INLINE bool owns() const { return L::is_first || rank == 0; }

  template <class L, bool inward> DK_INLINE void move() const {
    using O = Owned<L>;
#pragma unroll 1
    for (int at = 0; at < O::tiles * O::squares; at++) {
      const int tile = at / O::squares, down = at % O::squares * O::down;
      const int across = at % O::squares * O::across;
      const int line = O::input(tile) + across + (L::is_first ? rank * L::k : 0);
      const bool stored = O::inside(tile) && line < L::stored_lines && (inward || owns<L>());
      const Squares<L::k> weights = O::weights(tile);
#pragma unroll
      for (int part = 0; part <= slots; part++) {
        float *home = frame.state(part) + L::stored_weights + line * L::ld + O::unit(tile) + down;
        Quad<float> q;
        if (!inward)
          q = transposed(part ? fetch(spare(L::square + at, part - 1)) : weights.get(down, across));
        move_square<Precision, inward>(q, home, L::ld, stored, part == 0);
        if (inward && part)
          store(spare(L::square + at, part - 1), transposed(q));
        else if (inward && O::inside(tile))
          weights.put(down, across, transposed(q));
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

  // Adds 8 rows' part of a tile of a layer's gradient, from the thread's square of their deltas. It
  // may run until `settle`.
  template <class L>
  DK_INLINE void accumulate(int tile, int row, const Quad<float> &deltas, const Inputs &inputs,
                            float (&parts)[2]) {
    constexpr int squares = Owned<L>::squares;
    u32 r[4];
    as_fragment(r, transposed(deltas));
    if constexpr (C::by_groups)
      begin_group_mmas();
    inputs.template add<squares>(sums + L::square + tile * squares, r, row);
    if constexpr (C::by_groups)
      commit_group_mmas();
    parts[0] += deltas[0] + deltas[1], parts[1] += deltas[2] + deltas[3];
    if (row + 8 == chunk_rows)
      add_to_biases<L>(tile, parts);
  }

  // Adds a chunk's sums of the thread's deltas of two units. A shuffle keeps the compiler from
  // putting them off, and holding every delta until then.
  template <class L> DK_INLINE void add_to_biases(int tile, const float (&parts)[2]) {
    const bool odd = lane() & 1;
    const float first = parts[0], second = parts[1];
    bias_sums[L::vector + tile] +=
        (odd ? second : first) + __shfl_xor_sync(~0u, odd ? first : second, 1);
  }

  // All the rows' part for a narrow layer. `inputs(j)` is the thread's square of the j-th 8 rows.
  template <class L, class F> DK_INLINE void accumulate_narrow(int tile, F inputs) {
    constexpr int squares = Owned<L>::squares;
    const float *deltas = on_chip(L::delta) + panel_offset<L::n>(lane() % 4 * 2, lane() / 4);
    float parts[2] = {};
    Quad<float> *own = sums + L::square + tile * squares;
#pragma unroll
    for (int j = 0; j < chunk_rows / 8; j++, deltas += 8 * L::n) {
      u32 r[4];
      as_fragment(r, transposed(inputs(j)));
#pragma unroll
      for (int i = 0; i < squares; i++) {
        const float upper = deltas[64 * i], lower = deltas[64 * i + 4];
        multiply_add<Precision>(own[i].at, r, {__float_as_uint(upper), __float_as_uint(lower)});
        parts[i] += upper + lower;
      }
    }
    if (tile == 0)
      add_to_biases<L>(0, parts);
  }

  DK_INLINE void settle() {
    if constexpr (C::by_groups) {
      await_group_mmas<0>();
      pin(reinterpret_cast<float (&)[4 * C::squares]>(sums));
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
    using O = Owned<L>;
    float total = 0;
#pragma unroll
    for (int tile = 0; tile < O::tiles; tile++) {
      const Squares<L::k> weights = O::weights(tile);
      const bool inside = O::inside(tile);
      Quad<float> next = {};
      if (inside)
        next = weights.get(0, 0);
#pragma unroll
      for (int j = 0; j < O::squares; j++) {
        const int square = L::square + tile * O::squares + j;
        Quad<float> w = next, kept[slots];
        if (inside && j + 1 < O::squares)
          next = weights.get(O::down * (j + 1), O::across * (j + 1));
#pragma unroll
        for (int s = 0; s < slots; s++)
          kept[s] = coming[square % window][s];
        const Quad<float> sum = L::is_narrow ? transposed(sums[square]) : sums[square];
        const float squares = update_square<Precision, Optimizer>(w, sum, kept, rates);
        total += inside ? squares : 0;
        request(coming, square + window);
        sums[square] = {};
        if (inside) {
          weights.put(O::down * j, O::across * j, w);
#pragma unroll
          for (int s = 0; s < slots; s++)
            store(spare(square, s), kept[s]);
        }
      }
    }
    return owns<L>() ? total : 0;
  }

  template <class L> DK_INLINE void update_biases(const Rates<float> &rates) {
    using S = typename Owned<L>::S;
    const bool odd = lane() & 1;
#pragma unroll
    for (int tile = 0; tile < (L::is_narrow ? 1 : S::tiles); tile++) {
      float &half = bias_sums[L::vector + tile];
      const float sum = half + __shfl_xor_sync(~0u, half, 2);
      half = 0;
      const int unit = L::is_narrow ? lane() / 4 + 8 * odd : S::line(tile) + odd;
      if (lane() % 4 < 2 && (L::is_narrow ? warp() == 0 && unit < L::n : S::leads(tile))) {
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
  }

  static DK_INLINE void request_rates(const Frame<Plan> &now) {
    if (threadIdx.x < ceil_div(sizeof(Rates<float>), 16))
      copy_async_16(on_chip(C::rates) + 4 * threadIdx.x,
                    reinterpret_cast<const char *>(&now.step().rates) + 16 * threadIdx.x);
  }

  // Takes the step, and reports its loss, of which this thread has a part, and its penalty.
  template <class... Layers>
  DK_INLINE void step(List<Layers...>, const Frame<Plan> &now, float loss) {
    Quad<float> coming[window][slots];
#pragma unroll
    for (int square = 0; square < window; square++)
      request(coming, square);
    __syncthreads();
    const Rates<float> rates = *reinterpret_cast<const Rates<float> *>(on_chip(C::rates));
    (update_biases<Layers>(rates), ...);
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
