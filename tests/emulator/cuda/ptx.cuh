// Takes the place of _native/cuda/ptx.cuh, and of CUDA's built-ins, when a host compiler builds
// the kernels.
#pragma once
#include <math.h>
#include <string.h>

#define __CUDACC__
#define __CUDA_ARCH__ 900
#define __device__
#define __forceinline__ inline
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#include "math/scalar.h"

struct Index {
  unsigned x;
};
extern "C" {
extern Index threadIdx, blockIdx, gridDim;
char *emulated_shared_memory();
void __syncthreads();
void emulated_await_previous_kernel();
dk::u64 emulated_shuffle(dk::u64 value, int distance);
void emulated_copy(void *shared, const void *global);
void emulated_commit();
void emulated_await_copies(int pending);
void emulated_load_matrices(dk::u32 *r, int count, const void *row, bool transposed);
void emulated_mma(float *c, const dk::u32 *a, const dk::u32 *b, bool bf16);
void emulated_check_alignment(const void *pointer, int bytes);
}

template <class To, class From> To same_bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
inline float __uint_as_float(dk::u32 bits) { return same_bits<float>(bits); }
inline dk::u32 __float_as_uint(float value) { return same_bits<dk::u32>(value); }
inline double __hiloint2double(dk::u32 high, dk::u32 low) {
  return same_bits<double>(dk::u64(high) << 32 | low);
}
template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
  return same_bits<T>(emulated_shuffle(same_bits<dk::u64>(value), distance));
}

namespace dk {

inline char *shared_memory() { return emulated_shared_memory(); }
inline void await_previous_kernel() { emulated_await_previous_kernel(); }
template <int n> void load_fresh(u32 (&r)[n], const void *global) {
  emulated_check_alignment(global, 4 * n);
  memcpy(r, global, 4 * n);
}
inline void copy_async_16(void *shared, const void *global) { emulated_copy(shared, global); }
inline void commit_copies() { emulated_commit(); }
template <int pending> void await_copies() { emulated_await_copies(pending); }
template <int n> void load_matrices(u32 (&r)[n], const void *row) {
  emulated_load_matrices(r, n, row, false);
}
template <int n> void load_matrices_transposed(u32 (&r)[n], const void *row) {
  emulated_load_matrices(r, n, row, true);
}
inline void mma_tf32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulated_mma(c, a, b, false);
}
inline void mma_bf16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulated_mma(c, a, b, true);
}

inline u32 round_off(float value, int bits) {
  const u32 word = value == value ? __float_as_uint(value) : 0x7FC00000u;
  return (word + (1u << (bits - 1)) - 1 + (word >> bits & 1)) >> bits << bits;
}
inline u32 round_to_tf32(float value) { return round_off(value, 13); }
inline u32 round_to_bf16_pair(float low, float high) {
  return round_off(low, 16) >> 16 | round_off(high, 16);
}

} // namespace dk

template <class Argument> void call_kernel(void (*kernel)(Argument), const void *bytes) {
  Argument argument;
  memcpy(&argument, bytes, sizeof argument);
  kernel(argument);
}
