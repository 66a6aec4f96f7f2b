// What the formulas in this folder are written in.
//
// They are templates on a number type T, which is float or double in CUDA and a SIMD pack on the
// CPU. So they branch by `choose`, and call functions that a pack can overload.
#pragma once

#ifdef __CUDACC__
#define DK_INLINE __device__ __forceinline__
#define DK_UNROLL _Pragma("unroll")
#define DK_UNROLL_WHOLE DK_UNROLL
#else
#include <math.h>
#define DK_INLINE inline __attribute__((always_inline))
#define DK_UNROLL _Pragma("GCC unroll 16")
#define DK_UNROLL_WHOLE _Pragma("GCC unroll 32")
#endif

namespace dk {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr double log_root_tau = 0.9189385332046728; // of the square root of 2 pi

template <class T> constexpr bool is_single = sizeof(T) == 4;

template <class T> DK_INLINE T choose(bool condition, T yes, T no) { return condition ? yes : no; }
template <class T> DK_INLINE T larger(T a, T b) { return choose(a < b, b, a); }
template <class T> DK_INLINE T smaller(T a, T b) { return choose(b < a, b, a); }
template <class T> DK_INLINE T sigmoid(T z) { return T(1) / (T(1) + exp(-z)); }

// For a divisor that is at most a root, and so needs no care on the GPU for a float's largest.
template <class T> DK_INLINE T over_root(T a, T b) { return a / b; }
#ifdef __CUDA_ARCH__
DK_INLINE float over_root(float a, float b) { return __fdividef(a, b); }
#endif

// For a function of two numbers that cannot do without branches.
template <class F, class T> DK_INLINE T lane_by_lane(F f, T a, T b) { return T(f(a, b)); }

// By Stirling's series. The C library's lgamma writes a global, and so cannot serve threads.
DK_INLINE double log_factorial(double count) {
  double x = count + 1, product = 1;
  for (int i = 0; i < 16 && x < 16; i++)
    product *= x++;
  const double y = 1 / (x * x);
  const double rest = (1.0 / 12 - y * (1.0 / 360 - y * (1.0 / 1260 - y * (1.0 / 1680 - y / 1188))));
  return (x - 0.5) * log(x) - x + log_root_tau + rest / x - log(product);
}

} // namespace dk
