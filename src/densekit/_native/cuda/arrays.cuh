// Kernels on whole arrays, outside any plan. Each thread strides over the elements.
#pragma once
#include "cuda/memory.cuh"
#include "math/source.h"

namespace dk {

struct ArrayJob {
  Data data;
  i64 rows, columns;
  void *out;
};

template <class F> DK_INLINE void each_element(const ArrayJob &job, F f) {
  const Data &data = job.data;
  data.visit([&](auto *values) {
    const i64 count = job.rows * job.columns, stride = i64(gridDim.x) * threads;
    i64 i = i64(blockIdx.x) * threads + threadIdx.x;
    // Packed values need no division, and several can be on their way at once.
    if (data.row_stride == job.columns && data.column_stride == 1)
      for (; i + 3 * stride < count; i += 4 * stride) {
        const auto a = values[i], b = values[i + stride];
        const auto c = values[i + 2 * stride], d = values[i + 3 * stride];
        f(i, a), f(i + stride, b), f(i + 2 * stride, c), f(i + 3 * stride, d);
      }
    for (; i < count; i += stride)
      f(i, values[i / job.columns * data.row_stride + i % job.columns * data.column_stride]);
  });
}

template <class H> DK_INLINE void to_half(const ArrayJob &job) {
  each_element(job,
               [&](i64 i, auto value) { static_cast<H *>(job.out)[i].bits = H::pair(value, 0); });
}

} // namespace dk

// Sets the int at `out` if any value is NaN or infinite.
extern "C" __global__ void find_non_finite(dk::ArrayJob job) {
  dk::each_element(job, [&](dk::i64, auto value) {
    if (value - value != 0)
      *static_cast<int *>(job.out) = 1;
  });
}

// Writes the values to `out` in row-major order, in their own type.
extern "C" __global__ void to_packed(dk::ArrayJob job) {
  dk::each_element(
      job, [&](dk::i64 i, auto value) { static_cast<decltype(value) *>(job.out)[i] = value; });
}

// For each of `slabs` sets of rows and each column, writes five doubles to `out`: the weighted sums
// of the values' distances from the first row's and of their squares, that value, the least and the
// greatest.
extern "C" __global__ void summarise_columns(dk::ArrayJob job) {
  using dk::i64;
  constexpr int slabs = 64;
  const dk::Data &data = job.data;
  data.visit([&](auto *values) {
    const i64 stride = i64(gridDim.x) * dk::threads;
    for (i64 i = i64(blockIdx.x) * dk::threads + threadIdx.x; i < slabs * job.columns;
         i += stride) {
      const auto *column = values + i % job.columns * data.column_stride;
      double first = *column, sum = 0, squares = 0, least = first, greatest = first;
      for (i64 row = i / job.columns; row < job.rows; row += slabs) {
        const double value = column[row * data.row_stride], distance = value - first;
        const double weighted = distance * (data.weights ? data.weights[row] : 1);
        sum += weighted, squares += weighted * distance;
        least = dk::smaller(least, value), greatest = dk::larger(greatest, value);
      }
      double *out = static_cast<double *>(job.out) + 5 * i;
      out[0] = sum, out[1] = squares, out[2] = first, out[3] = least, out[4] = greatest;
    }
  });
}

#if __CUDA_ARCH__ >= 800
// These write the values to `out` in row-major order.
extern "C" __global__ void to_bf16(dk::ArrayJob job) { dk::to_half<dk::Half<true>>(job); }
extern "C" __global__ void to_fp16(dk::ArrayJob job) { dk::to_half<dk::Half<false>>(job); }
#endif
