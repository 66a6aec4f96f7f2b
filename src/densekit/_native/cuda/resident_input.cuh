// A resident model's next chunk of the data's rows, of which each warp brings 8.
//
// The reads of global memory are made well before their values are used.
#pragma once
#include "cuda/gather.cuh"
#include "cuda/panels.cuh"

namespace dk {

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
          below(top_of(first + smaller(place + lane() / 8 * line, C::k - 1)), rows.index()));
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

} // namespace dk
