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
    for (i64 i = i64(blockIdx.x) * threads + threadIdx.x; i < count; i += stride)
      f(i, values[i / job.columns * data.row_stride + i % job.columns * data.column_stride]);
  });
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

#if __CUDA_ARCH__ >= 800
// Writes the values to `out` in row-major order, as bf16.
extern "C" __global__ void to_bf16(dk::ArrayJob job) {
  dk::each_element(job, [&](dk::i64 i, auto value) {
    static_cast<dk::Half *>(job.out)[i].bits = dk::round_to_bf16_pair(value, 0) & 0xFFFF;
  });
}
#endif
