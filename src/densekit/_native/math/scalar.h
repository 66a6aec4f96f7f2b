// What the formulas in this folder are written in.
//
// They are templates on a number type T, which is float or double in CUDA and a SIMD pack on the
// CPU. So they branch by `choose`, and call functions that a pack can overload.
#pragma once

#ifdef __CUDACC__
#define DK_INLINE __device__ __forceinline__
#define DK_UNROLL _Pragma("unroll")
#else
#include <math.h>
#define DK_INLINE inline __attribute__((always_inline))
#define DK_UNROLL _Pragma("GCC unroll 16")
#endif

namespace dk {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <class T> DK_INLINE T choose(bool condition, T yes, T no) { return condition ? yes : no; }
template <class T> DK_INLINE T larger(T a, T b) { return choose(a < b, b, a); }
template <class T> DK_INLINE T smaller(T a, T b) { return choose(b < a, b, a); }
template <class T> DK_INLINE T sigmoid(T z) { return T(1) / (T(1) + exp(-z)); }

} // namespace dk
