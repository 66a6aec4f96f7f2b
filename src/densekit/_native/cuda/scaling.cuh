// Multiplies an array in place, before the ranks add theirs up.
#pragma once
#include "cuda/memory.cuh"

namespace dk {

template <class T> struct Scaling {
  T *values;
  i64 count;
  double factor;

  DK_INLINE void run() const {
    for (i64 i = i64(blockIdx.x) * threads + threadIdx.x; i < count; i += i64(gridDim.x) * threads)
      values[i] *= T(factor);
  }
};

} // namespace dk

extern "C" __global__ void scale_float32(dk::Scaling<float> job) { job.run(); }
extern "C" __global__ void scale_float64(dk::Scaling<double> job) { job.run(); }
