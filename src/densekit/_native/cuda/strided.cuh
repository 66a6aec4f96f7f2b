// The kernels of `densekit.ops` that visit each element of an array once.
//
// Unlike a plan's kernels, those of `ops` take sizes and strides at run time, so a new shape
// compiles nothing. Their configuration `C` holds only types and flags. Strides count elements.
#pragma once
#include "cuda/memory.cuh"
#include "math/activations.h"

namespace dk {

template <class T> DK_INLINE T widened(T value) { return value; }
template <bool brain> DK_INLINE float widened(Half<brain> value) {
  return Half<brain>::widen(value.bits);
}

template <class To, class From> DK_INLINE void assign(To &to, From from) { to = To(widened(from)); }
template <bool brain, class From> DK_INLINE void assign(Half<brain> &to, From from) {
  to.bits = Half<brain>::pair(float(widened(from)), 0);
}

// Of a stack of matrices.
struct Strides {
  i64 matrix, row, column;
  DK_INLINE i64 operator()(i64 i, i64 r, i64 c) const { return i * matrix + r * row + c * column; }
};

// Writes the first `count` of four neighbouring values, at once if their address allows.
template <class T, class Real> DK_INLINE void store_some(T *to, const Quad<Real> &from, i64 count) {
  Quad<T> values;
#pragma unroll
  for (int i = 0; i < 4; i++)
    assign(values[i], from[i]);
  if (count >= 4 && reinterpret_cast<u64>(to) % alignof(Quad<T>) == 0) {
    *reinterpret_cast<Quad<T> *>(to) = values;
  } else {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (i < count)
        to[i] = values[i];
  }
}

// Adds the bias to the first `count` of four neighbouring sums, and applies the activation.
template <class C, class Real>
DK_INLINE Quad<Real> activated(Quad<Real> sums, const typename C::Bias *bias, i64 stride,
                               i64 count) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if (C::has_bias && i < count)
      sums[i] += Real(widened(bias[i * stride]));
    sums[i] = C::Activation::value(sums[i]);
  }
  return sums;
}

// Calls f(row, column) for this thread's share of the groups of four columns.
template <class F> DK_INLINE void each_group(i64 rows, i64 columns, F f) {
  const i64 groups = (columns + 3) / 4, stride = i64(gridDim.x) * threads;
  for (i64 i = i64(blockIdx.x) * threads + threadIdx.x; i < rows * groups; i += stride)
    f(i / groups, i % groups * 4);
}

// Copies an array into rows `ld` apart, in another type. `C::rank` axes come before its columns.
template <class C> struct Pack {
  const typename C::From *from;
  typename C::To *to;
  i64 rows, columns, column_stride, ld, sizes[C::rank], strides[C::rank];

  DK_INLINE void run() const {
    each_group(rows, columns, [&](i64 row, i64 column) {
      i64 place = column * column_stride, rest = row;
#pragma unroll
      for (int axis = C::rank - 1; axis > 0; axis--) {
        place += rest % sizes[axis] * strides[axis];
        rest /= sizes[axis];
      }
      place += rest * strides[0];
      Quad<typename C::From> values = {};
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (column + i < columns)
          values[i] = from[place + i * column_stride];
      store_some(to + row * ld + column, values, columns - column);
    });
  }
};

// Follows a product by cuBLAS with the bias and the activation. `sums` may be `out`.
template <class C> struct Finish {
  const typename C::Sums *sums;
  const typename C::Bias *bias;
  typename C::Out *out;
  i64 count, m, n;
  Strides bias_strides;

  DK_INLINE void run() const {
    each_group(count * m, n, [&](i64 row, i64 column) {
      Quad<typename C::Real> values = {};
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (C::has_sums && column + i < n)
          assign(values[i], sums[row * n + column + i]);
      const auto *own = bias + bias_strides(row / m, row % m, column);
      values = activated<C>(values, own, bias_strides.column, n - column);
      store_some(out + row * n + column, values, n - column);
    });
  }
};

// Softmax in place, with a warp for each row.
template <class C> struct SoftmaxRows {
  using Real = typename C::Real;
  typename C::Out *out;
  i64 rows, n;

  DK_INLINE void run() const {
    for (i64 row = i64(blockIdx.x) * warps + warp(); row < rows; row += i64(gridDim.x) * warps) {
      auto *values = out + row * n;
      Real top = widened(values[0]), total = 0;
      for (i64 i = lane(); i < n; i += 32)
        top = larger(top, widened(values[i]));
      top = across_lanes(top, [](Real a, Real b) { return larger(a, b); });
      for (i64 i = lane(); i < n; i += 32)
        total += exp(widened(values[i]) - top);
      total = warp_sum(total);
      for (i64 i = lane(); i < n; i += 32)
        assign(values[i], exp(widened(values[i]) - top) / total);
    }
  }
};

} // namespace dk

// A kernel whose argument is a job, such as `Pack<C>`.
#define DK_OPS_KERNEL(name, Job)                                                                   \
  extern "C" __global__ void __launch_bounds__(dk::threads, 2) name(Job job) { job.run(); }
