// Reads the data's rows: into a dense batch or, if they are very sparse, straight into products.
#pragma once
#include "cpu/product.h"
#include "math/source.h"

namespace dk {

// Finds the rows of a step's batch, and returns their total weight.
inline double find_rows(const Task &task, int step, int *indices) {
  double weight = 0;
  for (int i = 0, rows = task.rows(step); i < rows; i++) {
    indices[i] = task.index(task.start(step) + i);
    weight += task.share(i, indices[i]);
  }
  return weight;
}

// Copies the data's rows `indices[block.row...]` into those rows of the batch.
template <class T>
void gather_rows(Block block, const Data &data, const int *indices, Matrix<T> out) {
  const int width = block.columns, stop = block.row + block.rows;
  data.visit([&](auto *values) {
    for (int i = block.row; i < stop; i++) {
      T *__restrict row = out.at(i);
      if (indices[i] < 0) {
        std::fill_n(row, width, 0);
        continue;
      }
      if (data.row_starts) {
        for (int j = 0; j < width; j++)
          row[j] = data.shift ? data.scaled<T>(0, j) : 0;
        for (i64 at = data.row_starts[indices[i]]; at < data.row_starts[indices[i] + 1]; at++) {
          const int j = data.columns[at];
          row[j] = data.shift ? data.scaled<T>(values[at], j) : T(values[at]);
        }
        continue;
      }
      const auto copy = [&](const auto *from, auto stride) {
        if (data.shift)
          for (int j = 0; j < width; j++)
            row[j] = data.scaled<T>(from[j * stride], j);
        else
          for (int j = 0; j < width; j++)
            row[j] = T(from[j * stride]);
      };
      if (data.column_stride != 1) {
        copy(values + indices[i] * data.row_stride, data.column_stride);
        continue;
      }
      // Shuffled rows defeat the hardware's prefetcher, so ask for the next 4 KiB or so.
      const int row_bytes = std::min<i64>(width * sizeof *values, 4096);
      if (const int ahead = i + std::min(16, 1 + 4096 / row_bytes);
          ahead < stop && indices[ahead] >= 0)
        for (int at = 0; at < row_bytes + 63; at += 64)
          simd::prefetch(reinterpret_cast<const char *>(values + indices[ahead] * data.row_stride) +
                         at);
      copy(values + indices[i] * data.row_stride, std::integral_constant<int, 1>());
    }
  });
}

template <class T> DK_INLINE void add_scaled(T *to, const T *from, T factor, int width) {
  using P = Pack<T>;
  for (int j = 0; j < width; j += P::lanes)
    (P::load(to + j) + P(factor) * P::load(from + j, width - j)).store(to + j);
}

// A block of out = (the sparse rows) @ weights.
template <class T>
void multiply_sparse(Block block, const Data &data, const int *indices, Matrix<T> weights,
                     Matrix<T> out) {
  data.visit([&](auto *values) {
    for (int i = block.row; i < block.row + block.rows; i++) {
      T *sums = out.at(i, block.column);
      std::fill_n(sums, block.columns, 0);
      for (i64 at = data.row_starts[indices[i]]; at < data.row_starts[indices[i] + 1]; at++)
        add_scaled(sums, weights.at(data.columns[at], block.column), T(values[at]), block.columns);
    }
  });
}

// A block of (the `rows` sparse rows).T @ delta, in `sums`, which starts at the block's corner.
template <class T>
void sparse_gradient(Block block, const Data &data, const int *indices, int rows, Matrix<T> delta,
                     Matrix<T> sums) {
  std::fill_n(sums.data, block.rows * sums.ld, 0);
  data.visit([&](auto *values) {
    for (int i = 0; i < rows; i++) {
      const int *end = data.columns + data.row_starts[indices[i] + 1];
      const int *p = std::lower_bound(data.columns + data.row_starts[indices[i]], end, block.row);
      for (; p < end && *p < block.row + block.rows; p++)
        add_scaled(sums.at(*p - block.row), delta.at(i, block.column), T(values[p - data.columns]),
                   block.columns);
    }
  });
}

// A block of an embedding's gradient, in `sums`. `x` has the entry that each of the rows looked up.
template <class T>
void table_gradient(Block block, Matrix<T> x, int rows, Matrix<T> delta, Matrix<T> sums) {
  std::fill_n(sums.data, block.rows * sums.ld, 0);
  for (int i = 0; i < rows; i++)
    if (const i64 entry = i64(*x.at(i)) - block.row; entry >= 0 && entry < block.rows)
      add_scaled(sums.at(entry), delta.at(i, block.column), T(1), block.columns);
}

} // namespace dk
