// A resident model's layer, forward. Each warp group makes half of the units, for all the rows.
#pragma once
#include "cuda/resident_cluster.cuh"
#include "math/activations.h"

namespace dk {

// Where a layer's slopes are kept, if its outputs do not give them. They lie as the outputs do.
template <class L, class Plan> DK_INLINE float *kept_slopes(const Frame<Plan> &frame, int rank) {
  return L::slopes_on_chip ? on_chip(L::slopes)
                           : frame.template at<float>(L::slopes) + rank * chunk_rows * L::n;
}

template <class Plan, class C, class L> struct ResidentForward {
  using Precision = typename Plan::Precision;
  using Activation = typename L::Activation;
  using Last = typename C::Last;
  using S = Share<chunk_rows, L::n>;

  const Frame<Plan> &frame;
  ResidentCluster<C> &cluster;
  const int start;
  // If it `folds`, the narrow layer above is applied to the outputs while they are in registers.
  Quad<float> scores[L::folds ? Last::n / 8 : 1] = {};

  static DK_INLINE float activated(Relu, float z) { return rectified(z); }
  static DK_INLINE float activated(Tanh, float z) {
    return Precision::rounds ? rough_tanh(z) : Tanh::value(z);
  }
  template <class Other> static DK_INLINE float activated(Other, float z) {
    return Other::value(z);
  }

  static DK_INLINE Quad<float> biases(const float *pair, bool counts) {
    return counts ? Quad<float>{{pair[0], pair[1], pair[0], pair[1]}} : Quad<float>{};
  }

  // The dropout factors of a square of two units and two rows. Two lanes share each row's draws.
  static DK_INLINE Quad<float> factors(const Dropout<float> &dropout, int unit, int row) {
    const bool odd = lane() & 1;
    const Words draws = dropout.draws(row + odd, unit / 4);
    Quad<float> q;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 own = odd ? draws.at[2 + i] : draws.at[i];
      const u32 other = __shfl_xor_sync(~0u, odd ? draws.at[i] : draws.at[2 + i], 1);
      q[2 * i] = dropout.factor(odd ? other : own);
      q[2 * i + 1] = dropout.factor(odd ? own : other);
    }
    return q;
  }

  DK_INLINE void fold(const Quad<float> &out, int down) {
    const float *weights = on_chip(Last::weights) + panel_offset<L::n>(lane() / 4, S::column());
    u32 r[4];
    as_fragment(r, out);
#pragma unroll
    for (int j = 0; j < Last::n / 8; j++) {
      const Pair pair = *reinterpret_cast<const Pair *>(weights + 8 * (j * L::n + down));
      multiply_add<Precision>(scores[j].at, r,
                              {__float_as_uint(pair.left), __float_as_uint(pair.right)});
    }
  }

  // Takes a square of sums, as (unit, row), that lies `down` from the thread's first unit.
  DK_INLINE void activate(const Quad<float> &sums, int down, const Dropout<float> &dropout) {
    const int unit = S::column(), row = S::line(0);
    Quad<float> factor = {{1, 1, 1, 1}}, out, slope;
    if constexpr (L::site >= 0)
      factor = factors(dropout, unit + down, start + row);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float z = sums[i], value = activated(Activation{}, z);
      // Padding stays zero, so that the padded weights above it get no gradient.
      const bool real = L::n / 2 + down + 8 <= L::width || unit + down + i / 2 < L::width;
      out[i] = real ? value * factor[i] : 0;
      slope[i] = Activation::slope(Activation::slope_from_output ? value : z) * factor[i];
    }
    out = as_operand<Precision>(out);
    if constexpr (L::folds)
      fold(out, down);
    Squares<chunk_rows>(on_chip(L::output), unit, row).put(down, 0, out);
    if constexpr (L::slopes >= 0)
      Squares<chunk_rows>(kept_slopes<L>(frame, cluster.rank), unit, row).put(down, 0, slope);
  }

  // Up to 8 squares at a time, from the thread's square `done`.
  template <int done> DK_INLINE void multiply(const Dropout<float> &dropout) {
    constexpr int squares = S::squares - done < 8 ? S::squares - done : 8;
    constexpr bool exchanges = L::is_first && C::blocks > 1;
    Quad<float> c[squares];
#pragma unroll
    for (int j = 0; j < squares; j++)
      c[j] = biases(on_chip(L::biases) + S::column() + 8 * (done + j), !exchanges || !cluster.rank);
    multiply_panels<Precision, C::by_groups, squares, chunk_rows, L::k>(
        c, on_chip(L::input), S::line(0), on_chip(L::weights), S::first_column() + 8 * done);
    if constexpr (exchanges)
      cluster.template add_up<L, S>(c, Plan::rows - start);
#pragma unroll
    for (int j = 0; j < squares; j++)
      if constexpr (L::is_last)
        Squares<L::n>(on_chip(L::output), S::line(0), S::column()).put(0, 8 * (done + j), c[j]);
      else
        activate(transposed(c[j]), 8 * (done + j), dropout);
    if constexpr (done + squares < S::squares)
      multiply<done + squares>(dropout);
  }

  DK_INLINE void run() {
    Dropout<float> dropout;
    if constexpr (L::site >= 0)
      dropout = frame.dropout(L::site);
    multiply<0>(dropout);
    if constexpr (L::folds) {
      const int group = warp() / 4, output = lane() % 4 * 2;
      const Squares<Last::n> part(on_chip(Last::output) + group * chunk_rows * Last::n, S::line(0),
                                  output);
#pragma unroll
      for (int j = 0; j < Last::n / 8; j++) {
        scores[j] += biases(on_chip(Last::biases) + output + 8 * j, group == 0);
        part.put(0, 8 * j, scores[j]);
      }
    }
  }
};

} // namespace dk
