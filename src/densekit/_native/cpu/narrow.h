// Products with few columns, where packed panels and whole packs would waste most of the work.
#pragma once
#include "cpu/product.h"

namespace dk {

// How many of a product's last columns would leave a pack nearly empty.
template <class T> int narrow_columns(int n, int depth) {
  constexpr int lanes = Pack<T>::lanes;
  return n % lanes <= lanes / 4 && depth >= 8 * lanes ? n % lanes : 0;
}

// A slice of those columns of the weights, transposed for dot products along k.
template <class T> class NarrowColumns {
  using P = Pack<T>;
  static constexpr int most = std::max(1, P::lanes / 4), rows = 4;

public:
  static constexpr int longest = 1024;

  NarrowColumns(Matrix<T> weights, int steps, int count) : steps(steps) {
    for (int k = 0; count && k < ceil_div(steps, P::lanes) * P::lanes; k++)
      for (int j = 0; j < most; j++)
        columns[j][k] = j < count && k < steps ? *weights.at(k, j) : 0;
  }

  void multiply(Block block, Rows<T> a, Matrix<T> out, bool accumulate) const {
    for (int first = block.row, stop = first + block.rows; first < stop; first += rows) {
      P sums[rows][most] = {};
      const T *starts[rows];
      for (int i = 0; i < rows; i++)
        starts[i] = a[std::min(first + i, stop - 1)];
      const auto add = [&](int k, int count) __attribute__((always_inline)) {
        DK_UNROLL
        for (int i = 0; i < rows; i++) {
          const P left = P::load(starts[i] + k, count);
          DK_UNROLL
          for (int j = 0; j < most; j++)
            sums[i][j] = sums[i][j] + left * P::load(columns[j] + k);
        }
      };
      for (int k = 0; k + P::lanes <= steps; k += P::lanes)
        add(k, P::lanes);
      if (const int rest = steps % P::lanes)
        add(steps - rest, rest);
      DK_UNROLL
      for (int i = 0; i < rows; i++)
        DK_UNROLL
      for (int j = 0; j < most; j++)
        if (T *sum = out.at(first + i, block.column + j); first + i < stop)
          *sum = (accumulate ? *sum : 0) + sums[i][j].sum();
    }
  }

private:
  alignas(64) T columns[most][longest];
  const int steps;
};

// A block of out = a @ weights that has only the `narrow_columns`.
template <class T>
void multiply_narrow(Block block, int depth, Rows<T> a, Matrix<T> weights, Matrix<T> out) {
  constexpr int longest = NarrowColumns<T>::longest;
  for (int top = 0; top < depth; top += longest)
    NarrowColumns<T>(weights.from(top, block.column), std::min(longest, depth - top), block.columns)
        .multiply(block, a.from(0, top), out, top > 0);
}

// Whether weights of `depth` x n need several packed panels, yet stay in the L2 cache as they are.
template <class T> bool suits_row_by_row(int n, int depth) {
  return n >= Pack<T>::lanes && depth > panel_depth && depth <= NarrowColumns<T>::longest &&
         i64(n) * depth * sizeof(T) <= (simd::bytes == 64 ? 400 : 200) << 10;
}

// Whole rows of out = a @ weights, a tile's worth at a time, so that A is read once and nothing is
// packed. The last `narrow` columns are dot products. Every sum is that of `multiply_by_weights`.
template <class T, class Finish>
void multiply_row_by_row(Block block, int narrow, int depth, Rows<T> a, Matrix<T> weights,
                         Matrix<T> out, const Finish &finish) {
  constexpr int lanes = Pack<T>::lanes;
  const int wide = block.columns - narrow, packs = ceil_div(wide, lanes), last = depth - 1;
  const NarrowColumns<T> tail(weights.from(0, wide), depth, narrow);
  const int height = tile_rows(ceil_div(packs, ceil_div(packs, most_packs)));
  each_piece(block.rows, height, [&](int first, int rows) {
    const int row = block.row + first;
    const Ahead<T> ahead(a, row + rows, block.row + block.rows);
    each_panel<T>({row, 0, rows, wide}, [&](Block tile, int packs) {
      const auto kernel = tile_kernel<T, false>(rows, packs);
      const Matrix<T> b = weights.from(0, tile.column), c = out.from(row, tile.column);
      // A ragged pack runs over into the next row of the weights, and the last row has none.
      const bool ragged = tile.columns % lanes;
      kernel(depth - ragged, a.from(row, 0), b, c, false, tile.column ? nullptr : &ahead);
      if (ragged) {
        alignas(64) T padded[most_packs * lanes];
        pack_panel({padded, 0}, b.from(last, 0), 1, tile.columns, false);
        kernel(1, a.from(row, last), {padded, 0}, c, true, nullptr);
      }
    });
    if (narrow)
      tail.multiply({row, wide, rows, narrow}, a, out, false);
    finish(Block{row, 0, rows, block.columns});
  });
}

} // namespace dk
