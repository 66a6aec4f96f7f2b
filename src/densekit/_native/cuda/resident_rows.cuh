// The two ends of a resident model's pass: a chunk of the data's rows, and their loss.
//
// Four lanes share each row. The reads of global memory are made well before their values are used.
#pragma once
#include "cuda/gather.cuh"
#include "cuda/resident_model.cuh"
#include "math/losses.h"

namespace dk {

DK_INLINE int chunk_row() { return warp() * 8 + lane() % 8; }
DK_INLINE int row_part() { return lane() / 8; }

template <class T, class Combine> DK_INLINE T across_row(T value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 8));
  return combine(value, __shfl_xor_sync(~0u, value, 16));
}

template <int source> struct SourceType;
template <> struct SourceType<int(Source::float64)> : Choice<true, double, void> {};
template <> struct SourceType<int(Source::float32)> : Choice<true, float, void> {};
template <> struct SourceType<int(Source::uint8)> : Choice<true, u8, void> {};
template <> struct SourceType<int(Source::int32)> : Choice<true, int, void> {};
template <> struct SourceType<int(Source::int64)> : Choice<true, i64, void> {};

// A thread's quads of the row `index` of the data, of which a block takes `C::k` columns.
template <class Plan, class C> struct ChunkInput {
  using S = typename SourceType<C::source>::type;
  static constexpr int quads = ceil_div(C::k, 16);
  // As many as fit in 32 registers are in flight at once.
  static constexpr int most = sizeof(S) < 8 ? 8 : 4, held = quads < most ? quads : most;

  const Data &data;
  const int index, first;
  Quad<S> raw[held];

  DK_INLINE ChunkInput(const Data &data, int index, int rank)
      : data(data), index(index), first(rank * C::k + 4 * row_part()) {}

  DK_INLINE const S *row() const {
    return static_cast<const S *>(data.values) + larger(index, 0) * data.row_stride;
  }
  DK_INLINE bool inside(int quad) const { return 16 * quad + 16 <= C::k || row_part() < 2; }

  DK_INLINE void prefetch() const {
    constexpr int line = 128 / sizeof(S);
    const int begin = first - 4 * row_part(), last = smaller(begin + C::k, C::width) - 1;
#pragma unroll
    for (int at = 0; at < C::k + line && !C::sparse; at += 4 * line)
      prefetch_line(row() + smaller(begin + at + row_part() * line, last) * data.column_stride);
  }

  DK_INLINE Quad<S> read(int quad) const {
    const int column = first + 16 * quad;
    Quad<S> q;
    if constexpr (C::sparse) {
      q = read_sparse(data, static_cast<const S *>(data.values), larger(index, 0), column);
    } else if constexpr (C::aligned) {
      q = load(row() + smaller(column, C::width - 4));
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        q[i] = row()[smaller(column + i, C::width - 1) * (C::packed ? 1 : data.column_stride)];
    }
    return q;
  }

  DK_INLINE void request() {
#pragma unroll
    for (int quad = 0; quad < held; quad++)
      raw[quad] = read(quad);
  }

  // `start` is the chunk's first row in the batch of `frame`.
  template <bool scaled> DK_INLINE void place(const Frame<Plan> &frame, int start) {
    float *panel = on_chip(C::panel) + panel_offset<C::k>(chunk_row(), 4 * row_part());
    Dropout<float> dropout;
    if constexpr (C::site >= 0)
      dropout = frame.dropout(C::site);
#pragma unroll
    for (int quad = 0; quad < quads; quad++) {
      const int column = first + 16 * quad;
      Words draws;
      if constexpr (C::site >= 0)
        draws = dropout.draws(start + chunk_row(), column / 4);
      Quad<float> q;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const S value = raw[quad % held][i];
        q[i] = scaled ? data.scaled<float>(value, smaller(column + i, C::width - 1)) : float(value);
        q[i] = index >= 0 && column + i < C::width ? q[i] : 0;
        if constexpr (C::site >= 0)
          q[i] *= dropout.factor(draws.at[i]);
      }
      if (quad + held < quads)
        raw[quad % held] = read(quad + held);
      if (inside(quad))
        store(panel + 128 * quad, as_operand<typename Plan::Precision>(q));
    }
  }
};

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

  // Calls f(pair, i, column, whether that is a real one, its score), with no branch.
  template <class F> static DK_INLINE void each(F f) {
    const float *own = on_chip(L::output) + panel_offset<L::n>(chunk_row(), 2 * row_part());
#pragma unroll(unrolled)
    for (int pair = 0; pair < pairs; pair++) {
      const float scores[2] = {own[64 * pair], own[64 * pair + 1]};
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
      top = on_chip(L::output)[panel_offset<L::n>(chunk_row(), 0)];
      each([&](int, int, int, bool real, float z) { top = real ? larger(top, z) : top; });
      top = across_row(top, [](float a, float b) { return larger(a, b); });
      each([&](int, int, int, bool real, float z) {
        const float share = exp(z - top);
        log_sum += choose(real, share, 0.0f);
      });
      log_sum = log(across_row(log_sum, [](float a, float b) { return a + b; }));
    }
    const float share = float(weight);
    float *deltas = on_chip(L::delta) + panel_offset<chunk_rows>(2 * row_part(), chunk_row());
    each([&](int pair, int i, int column, bool real, float z) {
      const float y = pair || Loss::takes_labels ? target(column) : first_targets[i];
      const float score = z - top - log_sum, wanted = Loss::target(y, smoothing, L::width);
      const bool counts = real && share != 0;
      loss += choose(counts, Loss::value(score, wanted), 0.0f);
      const Quad<float> delta = {{choose(counts, (Loss::mean(score) - wanted) * share, 0.0f)}};
      deltas[8 * chunk_rows * pair + 4 * i] = as_operand<typename Plan::Precision>(delta)[0];
    });
    if constexpr (8 * pairs < L::n)
      deltas[8 * chunk_rows * pairs] = deltas[8 * chunk_rows * pairs + 4] = 0;
    return loss * share;
  }
};

} // namespace dk
