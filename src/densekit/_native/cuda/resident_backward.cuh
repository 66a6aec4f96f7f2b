// A resident model's layer, backward. Its deltas go from registers straight into its gradient.
//
// The warp groups share the units by tiles of 64. Where those are odd in number, both groups make
// all the deltas, and share the gradient's inputs.
#pragma once
#include "cuda/resident_forward.cuh"

namespace dk {

template <class Plan, class C, class L> struct ResidentBackward {
  using Precision = typename Plan::Precision;
  using Model = ResidentModel<Plan, C>;
  using S = Share<L::n, L::k>;

  Model &model;
  const typename Model::Inputs inputs;

  DK_INLINE explicit ResidentBackward(Model &model)
      : model(model), inputs(on_chip(L::input), S::first_column()) {}

  // The thread's two units of a panel like the outputs', in the rows of its deltas from `row`.
  template <bool is_on_chip>
  static DK_INLINE Quad<float> beside(const float *panel, int tile, int row) {
    const int unit = S::safe_line(tile);
    Quad<float> q;
    if constexpr (is_on_chip) {
      // The upper half of each matrix takes the other line of its pair, and so other banks.
      const int line = unit / 16 * 16 + lane() % 8 * 2 + (lane() / 16 ^ lane() / 4 % 2);
      u32 r[4];
      load_matrices(r, panel + panel_offset<chunk_rows>(line, lane() / 8 % 2 * 4) + 8 * row);
#pragma unroll
      for (int i = 0; i < 4; i++)
        q[i] = __uint_as_float(lane() < 16 ? r[i] : r[i ^ 2]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        q[i] = panel[panel_offset<chunk_rows>(unit, lane() % 4) + 8 * row + i / 2 * 4 + i % 2 * 32];
    }
    return q;
  }

  static DK_INLINE Squares<L::n> deltas(int tile) {
    return {on_chip(L::delta), lane() % 4 * 2, S::safe_line(tile)};
  }

  // For a last layer that is not narrow.
  DK_INLINE void from_loss() {
#pragma unroll
    for (int tile = 0; tile < S::tiles; tile++) {
      float parts[2] = {};
#pragma unroll
      for (int row = 0; row < chunk_rows; row += 8)
        model.template accumulate<L>(tile, row, transposed(deltas(tile).get(row, 0)), inputs,
                                     parts);
      if (tile + 1 < S::tiles)
        model.settle();
    }
  }

  template <class Above> DK_INLINE void from() {
    constexpr bool stored = L::slopes >= 0, readable = !stored || L::slopes_on_chip;
    constexpr int squares = chunk_rows / 8;
    const float *gates = stored ? kept_slopes<L>(model.frame, model.rank) : on_chip(L::output);
#pragma unroll
    for (int tile = 0; tile < S::tiles; tile++) {
      float parts[2] = {};
      model.settle();
      // A product holds up the warp that issues it, so the gates are loaded ahead.
      constexpr int ahead = L::folds && !stored ? squares : 1;
      Quad<float> gate[squares], c[squares] = {};
      const auto request = [&](int j) {
        if (j < squares)
          gate[j] = beside<readable>(gates, tile, 8 * j);
      };
#pragma unroll
      for (int j = 0; j < ahead; j++)
        request(j);
      if constexpr (L::folds)
        model.template accumulate_narrow<Above>(tile, [&](int j) {
          return stored ? beside<true>(on_chip(L::output), tile, 8 * j) : gate[j];
        });
      multiply_panels<Precision, C::by_groups, squares, L::n, Above::n>(
          c, on_chip(Above::weights), S::safe_line(tile), on_chip(Above::delta), 0);
#pragma unroll
      for (int j = 0; j < squares; j++) {
        request(j + ahead);
#pragma unroll
        for (int i = 0; i < 4; i++)
          c[j][i] *= stored ? gate[j][i] : L::Activation::slope(gate[j][i]);
        c[j] = as_operand<Precision>(c[j]);
        if (!L::is_first && S::leads(tile))
          deltas(tile).put(8 * j, 0, transposed(c[j]));
        model.template accumulate<L>(tile, 8 * j, c[j], inputs, parts);
      }
    }
  }
};

} // namespace dk
