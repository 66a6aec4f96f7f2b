// The two ends of a resident model's pass: a chunk of the data's rows, and their loss.
//
// A warp has 8 of the rows. The reads of global memory are made well before their values are used.
#pragma once
#include "cuda/gather.cuh"
#include "cuda/resident_model.cuh"
#include "math/losses.h"

namespace dk {

// For the loss, four lanes share each row.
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

template <int source> struct SourceType;
template <> struct SourceType<int(Source::float64)> : Choice<true, double, void> {};
template <> struct SourceType<int(Source::float32)> : Choice<true, float, void> {};
template <> struct SourceType<int(Source::uint8)> : Choice<true, u8, void> {};
template <> struct SourceType<int(Source::int32)> : Choice<true, int, void> {};
template <> struct SourceType<int(Source::int64)> : Choice<true, i64, void> {};

// Four neighbouring lanes each have a row of four columns. This gives each a column instead.
template <class T> DK_INLINE Quad<T> turned(Quad<T> q) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2)
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (!(i & distance)) {
        const bool later = lane() & distance;
        const T low = q[i], high = q[i + distance];
        const T other = __shfl_xor_sync(~0u, later ? low : high, distance);
        q[i] = later ? other : low, q[i + distance] = later ? high : other;
      }
  return q;
}

// The chunk from the row `start` of a batch, of which a block takes `C::k` columns. Lanes read
// neighbouring columns, and a quad is four rows of one.
template <class Plan, class C> struct ChunkInput {
  using S = typename SourceType<C::source>::type;
  static constexpr int quads = 2 * ceil_div(C::k, 32);
  // So many are in flight at once.
  static constexpr int most = C::registers / (sizeof(S) < 8 ? 4 : 8);
  static constexpr int held = quads < most ? quads : most;

  const Data &data;
  const Frame<Plan> frame;
  const int start, first;
  // The data's rows, or -1: the warp's, and the lane's for the loss.
  Quad<int> indices[2] = {{{-1, -1, -1, -1}}, {{-1, -1, -1, -1}}};
  int index = -1;
  Quad<S> raw[held];

  DK_INLINE ChunkInput(const Data &data, const Frame<Plan> &frame, int start, int rank)
      : data(data), frame(frame), start(start), first(rank * C::k) {
    if (const int top = start + 8 * warp(); frame.slot < frame.count && top < Plan::rows) {
      indices[0] = load(frame.indices() + top), indices[1] = load(frame.indices() + top + 4);
      index = frame.indices()[start + chunk_row()];
    }
  }

  DK_INLINE const S *at(int row, int column) const {
    return static_cast<const S *>(data.values) + larger(row, 0) * data.row_stride +
           smaller(column, C::width - 1) * (C::packed ? 1 : data.column_stride);
  }
  DK_INLINE int column(int quad) const { return first + quad / 2 * 32 + lane(); }

  DK_INLINE void prefetch() const {
    constexpr int line = 128 / sizeof(S);
#pragma unroll
    for (int place = 0; place < C::k + line && !C::sparse; place += 4 * line)
      prefetch_line(at(index, first + smaller(place + row_part() * line, C::k - 1)));
  }

  DK_INLINE Quad<S> read(int quad) const {
    const Quad<int> &rows = indices[quad % 2];
    if constexpr (C::sparse) {
      const int row = larger(pick(rows.at, lane() % 4), 0);
      return turned(read_sparse(data, static_cast<const S *>(data.values), row, column(quad) & ~3));
    } else {
      Quad<S> q;
#pragma unroll
      for (int i = 0; i < 4; i++)
        q[i] = *at(rows[i], column(quad));
      return q;
    }
  }

  DK_INLINE void request() {
#pragma unroll
    for (int quad = 0; quad < held; quad++)
      raw[quad] = read(quad);
  }

  template <bool scaled> DK_INLINE void place(float *panel) {
    panel += panel_offset<chunk_rows>(lane(), 8 * warp());
    Dropout<float> dropout;
    if constexpr (C::site >= 0)
      dropout = frame.dropout(C::site);
#pragma unroll
    for (int quad = 0; quad < quads; quad++) {
      Quad<u32> draws;
      if constexpr (C::site >= 0) {
        const int row = start + 8 * warp() + quad % 2 * 4 + lane() % 4;
        const Words own = dropout.draws(row, column(quad) / 4);
        draws = turned(Quad<u32>{{own.at[0], own.at[1], own.at[2], own.at[3]}});
      }
      Quad<float> q;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const S value = raw[quad % held][i];
        q[i] =
            scaled ? data.scaled<float>(value, smaller(column(quad), C::width - 1)) : float(value);
        q[i] = indices[quad % 2][i] >= 0 && column(quad) < C::width ? q[i] : 0;
        if constexpr (C::site >= 0)
          q[i] *= dropout.factor(draws[i]);
      }
      if (quad + held < quads)
        raw[quad % held] = read(quad + held);
      if (quad / 2 * 32 + 32 <= C::k || lane() < C::k % 32)
        store(panel + quad / 2 * 32 * chunk_rows + quad % 2 * 32,
              as_operand<typename Plan::Precision>(q));
    }
  }
  DK_INLINE void place(float *panel) {
    if (frame.slot < frame.count)
      data.shift ? place<true>(panel) : place<false>(panel);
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
