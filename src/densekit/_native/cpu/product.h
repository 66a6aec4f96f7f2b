// Register-tiled products, whose epilogue gets each tile while it is still in the L1 cache.
//
// A tile is a few rows by a few SIMD packs. Its sums stay in registers while k runs: each step
// loads one row of B's packs and broadcasts one value of A for each row. The order of a sum never
// depends on how a product is split, so neither does the result on the number of threads.
#pragma once
#include "cpu/pack.h"

#include <algorithm>
#include <array>

namespace dk {

using simd::Pack;

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

template <class T> struct Matrix {
  T *data;
  i64 ld;
  DK_INLINE T *at(i64 row, i64 column = 0) const { return data + row * ld + column; }
  DK_INLINE Matrix from(i64 row, i64 column) const { return {at(row, column), ld}; }
};

// A product's left operand, by the address of each row. So the first layer can read a batch where
// it lies in the data.
template <class T> struct Rows {
  const T *const *starts;
  i64 column = 0;
  DK_INLINE const T *operator[](int row) const { return starts[row] + column; }
  DK_INLINE Rows from(int row, i64 columns) const { return {starts + row, column + columns}; }
};

// A rectangle of a product's output. `column` is a multiple of the pack's lanes.
struct Block {
  int row, column, rows, columns;
};

// Asks for a rectangle in each of several arrays, some rows at each of `turns` calls of `advance`,
// so that the requests overlap arithmetic instead of queueing.
struct Prefetcher {
  std::array<const char *, 3> corners;
  int arrays, rows, row_bytes, turns;
  i64 stride;
  int next = 0, credit = 0;

  DK_INLINE void advance() {
    for (credit += rows; credit >= turns; credit -= turns, next++)
      for (int array = 0; array < arrays; array++)
        for (int at = 0; at < row_bytes + 60; at += 64)
          simd::prefetch(corners[array] + next * stride + at);
  }
};

// Enough sums to keep both multipliers busy, within 32 or 16 registers.
constexpr int most_packs = simd::bytes == 64 ? 4 : 2;
constexpr int most_rows = simd::bytes == 64 ? 8 : 6;
constexpr int tile_rows(int packs) { return packs == 4 ? 6 : most_rows; }
// The k of one packed panel of B, which then fills most of the L1 cache.
constexpr int panel_depth = (32 << 10) / (most_packs * simd::bytes);

// The next tile's rows of A. A tile asks for a line of them at each k, so that the requests overlap
// its arithmetic instead of queueing.
template <class T> struct Ahead {
  static constexpr unsigned count = 8;
  const T *starts[count];

  Ahead(Rows<T> a, int first, int stop) {
    for (unsigned i = 0; i < count; i++)
      starts[i] = a[std::min<int>(first + i, stop - 1)] + count;
  }
  DK_INLINE void ask(unsigned k) const { simd::prefetch(starts[k % count] + k); }
};

template <class T, bool a_transposed, int rows, int packs>
void multiply_tile(int depth, Rows<T> a, Matrix<T> b, Matrix<T> c, bool accumulate,
                   const Ahead<T> *ahead) {
  using P = Pack<T>;
  P sums[rows][packs];
#pragma GCC unroll 8
  for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
    for (int j = 0; j < packs; j++)
      sums[i][j] = accumulate ? P::load(c.at(i, j * P::lanes)) : P(0);
  for (int k = 0; k < depth; k++) {
    if constexpr (a_transposed)
      simd::prefetch(a[k] + 128 / sizeof(T));
    else if (ahead)
      ahead->ask(k);
    P right[packs];
#pragma GCC unroll 4
    for (int j = 0; j < packs; j++)
      right[j] = P::load(b.at(k, j * P::lanes));
#pragma GCC unroll 8
    for (int i = 0; i < rows; i++) {
      const P left(a_transposed ? a[k][i] : a[i][k]);
#pragma GCC unroll 4
      for (int j = 0; j < packs; j++)
        sums[i][j] = sums[i][j] + left * right[j];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < rows; i++)
#pragma GCC unroll 4
    for (int j = 0; j < packs; j++)
      sums[i][j].store(c.at(i, j * P::lanes));
}

template <class T, bool a_transposed, int... i>
constexpr auto tile_table(std::integer_sequence<int, i...>) {
  return std::array{
      &multiply_tile<T, a_transposed, std::min(i % most_rows + 1, tile_rows(i / most_rows + 1)),
                     i / most_rows + 1>...};
}

template <class T, bool a_transposed> auto tile_kernel(int rows, int packs) {
  static constexpr auto table =
      tile_table<T, a_transposed>(std::make_integer_sequence<int, most_packs * most_rows>());
  return table[(packs - 1) * most_rows + rows - 1];
}

// Calls f(first, size) for nearly equal pieces of `count`, none over `most`.
template <class F> DK_INLINE void each_piece(int count, int most, F f) {
  for (int left = ceil_div(count, most), first = 0; left > 0; left--) {
    const int size = ceil_div(count - first, left);
    f(first, size);
    first += size;
  }
}

// Calls f(panel, packs) for each panel of a block: all its rows, and as many columns as a tile has.
template <class T, int most = most_packs, class F> DK_INLINE void each_panel(Block block, F f) {
  constexpr int lanes = Pack<T>::lanes;
  each_piece(ceil_div(block.columns, lanes), most, [&](int first, int packs) {
    const int columns = std::min(packs * lanes, block.columns - first * lanes);
    f(Block{block.row, block.column + first * lanes, block.rows, columns}, packs);
  });
}

// Copies `depth` rows of `columns` values of B, or of its transpose, into whole packs.
template <class T>
void pack_panel(Matrix<T> to, Matrix<T> b, int depth, int columns, bool transposed) {
  using P = Pack<T>;
  if (!transposed) {
    for (int k = 0; k < depth; k++)
      for (int j = 0; j < columns; j += P::lanes) {
        simd::prefetch(b.at(k + 12, j));
        P::load(b.at(k, j), columns - j).store(to.at(k, j));
      }
    return;
  }
  // From the right, so that a last pack which runs over into the next row is overwritten.
  for (int j = (columns - 1) / P::lanes * P::lanes; j >= 0; j -= P::lanes)
    for (int k = 0; k < depth; k += P::lanes) {
      P square[P::lanes];
#pragma GCC unroll 16
      for (int i = 0; i < P::lanes; i++)
        square[i] = j + i < columns ? P::load(b.at(j + i, k), depth - k) : P(0);
      simd::transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < P::lanes; i++)
        square[i].store(to.at(k + i, j));
    }
}

// A block of out = a @ weights, or a @ weights.T. Rows of `out` must be padded to whole packs; what
// lands in the padding has no meaning. finish(block) is called on each finished tile.
template <class T, class Finish>
void multiply_by_weights(Block block, int depth, Rows<T> a, Matrix<T> weights, bool transposed,
                         Matrix<T> out, const Finish &finish) {
  constexpr int lanes = Pack<T>::lanes;
  alignas(64) T packed[(panel_depth + lanes) * most_packs * lanes];
  each_piece(depth, panel_depth, [&](int k, int steps) {
    each_panel<T>(block, [&](Block panel, int packs) {
      // Packing does not pay for a few rows.
      const bool in_place = !transposed && panel.rows <= most_rows && panel.columns % lanes == 0;
      Matrix<T> b = transposed ? weights.from(panel.column, k) : weights.from(k, panel.column);
      if (!in_place) {
        pack_panel({packed, packs * lanes}, b, steps, panel.columns, transposed);
        b = {packed, packs * lanes};
      }
      each_piece(panel.rows, tile_rows(packs), [&](int first, int rows) {
        const int row = panel.row + first;
        // The first panel brings this slice of A into the cache, a tile ahead of its use.
        const Ahead<T> ahead(a.from(0, k), row + rows, panel.row + panel.rows);
        tile_kernel<T, false>(rows, packs)(steps, a.from(row, k), b, out.from(row, panel.column),
                                           k > 0, panel.column == block.column ? &ahead : nullptr);
        if (k + steps == depth)
          finish(Block{row, panel.column, rows, panel.columns});
      });
    });
  });
}

// A block of x.T @ delta, which is never stored: use.apply(block, sums) gets each tile, and
// use.prefetcher(block, turns) asks for what that will need.
template <class T, class Use>
void multiply_for_gradient(Block block, int depth, Rows<T> x, Matrix<T> delta, Use &use) {
  constexpr int width = most_packs * Pack<T>::lanes;
  alignas(64) T sums[most_rows * width];
  each_panel<T>(block, [&](Block panel, int packs) {
    each_piece(panel.rows, tile_rows(packs), [&](int first, int rows) {
      const Block tile{panel.row + first, panel.column, rows, panel.columns};
      use.prefetcher(tile, 1).advance();
      tile_kernel<T, true>(rows, packs)(depth, x.from(0, tile.row), delta.from(0, tile.column),
                                        {sums, width}, false, nullptr);
      use.apply(tile, {sums, width});
    });
  });
}

// Cuts an m x n output into at most `most` blocks, each with little to compute and little to read.
template <class T> struct Split {
  int m, n, down = 1, across = 1;

  Split(int m, int n, int most) : m(m), n(n) {
    const int packs = ceil_div(n, Pack<T>::lanes);
    double least = INFINITY;
    for (int a = std::min(most, packs); a >= 1; a--) {
      const int d = std::min(most / a, m);
      const double rows = ceil_div(m, d), own = ceil_div(packs, a);
      // Cycles for each k: two multiplications a cycle, one to fetch each row's factor, and some
      // twenty to bring a pack from another core.
      if (const double cost = rows * (own / 2 + 1) + 20 * (rows / Pack<T>::lanes + own);
          cost < least)
        least = cost, down = d, across = a;
    }
  }

  int parts() const { return down * across; }

  Block operator[](int part) const {
    const i64 packs = ceil_div(n, Pack<T>::lanes), i = part % down, j = part / down;
    const int row = m * i / down, column = packs * j / across * Pack<T>::lanes;
    const int stop = std::min<i64>(n, packs * (j + 1) / across * Pack<T>::lanes);
    return {row, column, int(m * (i + 1) / down) - row, stop - column};
  }
};

} // namespace dk
