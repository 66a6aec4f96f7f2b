// The top of a resident model's pass: a chunk's loss, and the last layer's deltas.
#pragma once
#include "cuda/frame.cuh"
#include "cuda/panels.cuh"
#include "math/losses.h"

namespace dk {

// Four lanes share each row.
DK_INLINE int chunk_row() { return warp() * 8 + lane() % 8; }
DK_INLINE int row_part() { return lane() / 8; }

// A row's line among the deltas. A product's result has a lane's two columns side by side, and its
// left operand has them 4 apart. In this order, the backward product's feeds the gradient's as it
// is.
DK_INLINE int delta_line(int row) { return (row & ~7) + row % 4 * 2 + row / 4 % 2; }

template <class T, class Combine> DK_INLINE T across_row(T value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 8));
  return combine(value, __shfl_xor_sync(~0u, value, 16));
}

// The loss of the row `index` of the data, from the scores of the last layer, `L`. A thread takes
// two neighbouring scores in each eight.
template <class Plan, class C, class L> struct ChunkLoss {
  using Loss = typename C::Loss;
  static constexpr int pairs = ceil_div(L::width, 8), unrolled = pairs <= 4 ? pairs : 1;

  const float *targets;
  double weight;
  int label;
  float first_targets[2];

  DK_INLINE ChunkLoss(const Data &data, int index) : weight(index >= 0) {
    if (data.weights && index >= 0)
      weight = data.weights[index];
    targets = static_cast<const float *>(data.y) + larger(index, 0) * i64(L::width);
    if constexpr (Loss::takes_labels)
      label = static_cast<const int *>(data.y)[larger(index, 0)];
    else
      first_targets[0] = target(2 * row_part()), first_targets[1] = target(2 * row_part() + 1);
  }

  DK_INLINE float target(int column) const {
    return Loss::takes_labels ? column == label : targets[smaller(column, L::width - 1)];
  }

  // Each warp group made a part of a narrow layer's.
  static DK_INLINE float score_at(int offset) {
    const float *own = on_chip(L::output) + offset;
    return L::is_narrow ? own[0] + own[chunk_rows * L::n] : own[0];
  }

  // Calls f(pair, i, column, whether that is a real one, its score), with no branch.
  template <class F> static DK_INLINE void each(F f) {
    const int own = panel_offset<L::n>(chunk_row(), 2 * row_part());
#pragma unroll(unrolled)
    for (int pair = 0; pair < pairs; pair++) {
      const float scores[2] = {score_at(own + 64 * pair), score_at(own + 64 * pair + 1)};
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int column = 8 * pair + 2 * row_part() + i;
        f(pair, i, column, column < L::width, scores[i]);
      }
    }
  }

  // Writes the deltas, and returns this thread's part of the weighted loss.
  DK_INLINE float apply(float smoothing) const {
    float top = 0, log_sum = 0, loss = 0;
    if constexpr (Loss::normalises) {
      top = score_at(panel_offset<L::n>(chunk_row(), 0));
      each([&](int, int, int, bool real, float z) { top = real ? larger(top, z) : top; });
      top = across_row(top, [](float a, float b) { return larger(a, b); });
      each([&](int, int, int, bool real, float z) {
        const float share = exp(z - top);
        log_sum += choose(real, share, 0.0f);
      });
      log_sum = log(across_row(log_sum, [](float a, float b) { return a + b; }));
    }
    const float share = float(weight);
    float *deltas = on_chip(L::delta) + panel_offset<L::n>(delta_line(chunk_row()), 2 * row_part());
    each([&](int pair, int i, int column, bool real, float z) {
      const float y = pair || Loss::takes_labels ? target(column) : first_targets[i];
      const float score = z - top - log_sum, wanted = Loss::target(y, smoothing, L::width);
      const bool counts = real && share != 0;
      loss += choose(counts, Loss::value(score, wanted), 0.0f);
      const Quad<float> delta = {{choose(counts, (Loss::mean(score) - wanted) * share, 0.0f)}};
      deltas[64 * pair + i] = as_operand<typename Plan::Precision>(delta)[0];
    });
    if constexpr (8 * pairs < L::n)
      deltas[64 * pairs] = deltas[64 * pairs + 1] = 0;
    return loss * share;
  }
};

} // namespace dk
