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

// Which of the data's rows a warp has in a chunk, or -1. They come by way of shared memory, since
// the compiler puts loads into registers off until they hold up the features' own.
template <class C> struct ChunkRows {
  int slot, start; // its step, and its first row in that batch
  int side;        // chunks take turns in two places

  DK_INLINE int *indices() const {
    return reinterpret_cast<int *>(on_chip(C::indices)) + side * chunk_rows + 8 * warp();
  }
  DK_INLINE int index() const { return indices()[lane() % 8]; }

  // They have come after `await_copies` and a barrier.
  template <class Plan> DK_INLINE void request(const Frame<Plan> &graph) const {
    const int top = start + 8 * warp();
    if (lane() < 2 && slot < graph.count && top < Plan::rows)
      copy_async_16(indices() + 4 * lane(), graph.later(slot).indices() + top + 4 * lane());
    else if (lane() < 2)
      store(indices() + 4 * lane(), {{-1, -1, -1, -1}});
    commit_copies();
  }
};

// A chunk's features, of which a block takes `C::k` columns. Lanes read
// neighbouring columns, and a quad is four rows of one.
template <class Plan, class C, class Rows> struct ChunkInput {
  using S = typename SourceType<C::source>::type;
  static constexpr int quads = 2 * ceil_div(C::k, 32);
  // So many are in flight at once.
  static constexpr int most = C::registers / (sizeof(S) < 8 ? 4 : 8);
  static constexpr int held = quads < most ? quads : most;

  const Data &data;
  const Rows rows;
  const int first;
  Quad<S> raw[held];

  DK_INLINE ChunkInput(const Data &data, const Rows &rows, int rank)
      : data(data), rows(rows), first(rank * C::k) {}

  DK_INLINE const S *top_of(int column) const {
    const S *top = static_cast<const S *>(data.values) +
                   smaller(column, C::width - 1) * (C::packed ? 1 : data.column_stride);
    pin(top); // and so each row's address takes one instruction
    return top;
  }
  DK_INLINE const S *below(const S *top, int row) const {
    const u32 down = larger(row, 0);
    return C::packed ? top + u64(down) * C::width : top + down * data.row_stride;
  }
  DK_INLINE int column(int quad) const { return first + quad / 2 * 32 + lane(); }

  DK_INLINE void prefetch() const {
    constexpr int line = 128 / sizeof(S);
#pragma unroll
    for (int place = 0; place < C::k + line && !C::sparse; place += 4 * line)
      prefetch_line(
          below(top_of(first + smaller(place + row_part() * line, C::k - 1)), rows.index()));
  }

  DK_INLINE Quad<S> read(int quad) const {
    const int *indices = rows.indices() + quad % 2 * 4;
    if constexpr (C::sparse) {
      const int row = larger(indices[lane() % 4], 0);
      return turned(read_sparse(data, static_cast<const S *>(data.values), row, column(quad) & ~3));
    } else {
      const Quad<int> four = load(indices);
      const S *top = top_of(column(quad));
      Quad<S> q;
#pragma unroll
      for (int i = 0; i < 4; i++)
        q[i] = *below(top, four[i]);
      return q;
    }
  }

  DK_INLINE void request() {
#pragma unroll
    for (int quad = 0; quad < held; quad++)
      raw[quad] = read(quad);
  }

  template <bool scaled> DK_INLINE void place(const Frame<Plan> &graph) {
    float *panel = on_chip(C::panel) + panel_offset<chunk_rows>(lane(), 8 * warp());
    const Quad<int> indices[2] = {load(rows.indices()), load(rows.indices() + 4)};
    Dropout<float> dropout;
    if constexpr (C::site >= 0)
      dropout = graph.later(rows.slot).dropout(C::site);
#pragma unroll
    for (int quad = 0; quad < quads; quad++) {
      Quad<u32> draws;
      if constexpr (C::site >= 0) {
        const int row = rows.start + 8 * warp() + quad % 2 * 4 + lane() % 4;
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
  DK_INLINE void place(const Frame<Plan> &graph) {
    if (rows.slot < graph.count)
      data.shift ? place<true>(graph) : place<false>(graph);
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
