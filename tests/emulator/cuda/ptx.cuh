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
#define __cluster_dims__(...)
inline float __fdividef(float a, float b) { return a / b; }
#include "math/scalar.h"

struct Index {
  unsigned x, y;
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
void emulated_mma(float *c, const dk::u32 *a, const dk::u32 *b, int exponent_bits);
void emulated_check_alignment(const void *pointer, int bytes);
void emulated_poll();
void emulated_arrive();
void emulated_await_cluster();
void emulated_open_tally(dk::u64 *tally);
void emulated_expect_bytes(dk::u64 *tally, int bytes);
void emulated_await_bytes(dk::u64 *tally, int round);
void emulated_send(void *shared, const dk::u32 *r, int bytes, dk::u64 *tally, int rank);
void emulated_group_mma(float *c, int n, const dk::u32 *a, int start, int band);
void emulated_commit_mmas();
void emulated_await_mmas(int pending);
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

inline void __syncwarp() { emulated_shuffle(0, 1); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned bits = unsigned(vote) << threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2)
    bits |= __shfl_xor_sync(~0u, bits, distance);
  return bits;
}

namespace dk {

inline char *shared_memory() { return emulated_shared_memory(); }
inline void await_previous_kernel() { emulated_await_previous_kernel(); }
template <int n> void load_fresh(u32 (&r)[n], const void *global) {
  emulated_check_alignment(global, 4 * n);
  memcpy(r, global, 4 * n);
}
inline void store_for_all(u32 *global, const u32 (&r)[4]) { memcpy(global, r, 16); }
inline void load_from_any(u32 (&r)[4], const u32 *global) { load_fresh(r, global); }
inline void let_others_run() { emulated_poll(); }
inline void copy_async_16(void *shared, const void *global) { emulated_copy(shared, global); }
inline void copy_async_16_and_prefetch(void *to, const void *from) { emulated_copy(to, from); }
inline void commit_copies() { emulated_commit(); }
template <int pending> void await_copies() { emulated_await_copies(pending); }
template <int n> void load_matrices(u32 (&r)[n], const void *row) {
  emulated_load_matrices(r, n, row, false);
}
template <int n> void load_matrices_transposed(u32 (&r)[n], const void *row) {
  emulated_load_matrices(r, n, row, true);
}
inline void mma_tf32(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulated_mma(c, a, b, 0);
}
inline void mma_bf16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulated_mma(c, a, b, 8);
}
inline void mma_fp16(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  emulated_mma(c, a, b, 5);
}

inline void prefetch_line(const void *global) { *static_cast<const volatile char *>(global); }
inline int same_in_warp(int value) { return __shfl_xor_sync(~0u, value, 1); }
inline void pause(u32) {}
inline float rectified(float value) { return value < 0 ? 0 : value; }
inline void arrive_at_cluster() { emulated_arrive(); }
inline void await_cluster() { emulated_await_cluster(); }
inline void open_tally(u64 *tally) { emulated_open_tally(tally); }
inline void expect_bytes(u64 *tally, int bytes) { emulated_expect_bytes(tally, bytes); }
inline void await_bytes(u64 *tally, int round) { emulated_await_bytes(tally, round); }
template <int n> void send_to_block(void *shared, const u32 (&r)[n], u64 *tally, int rank) {
  emulated_send(shared, r, 4 * n, tally, rank);
}
inline void copy_to_rank(void *shared, const void *global, int bytes, u64 *tally, int rank) {
  emulated_check_alignment(global, 16);
  for (int at = 0; at < bytes; at += 16)
    emulated_send((char *)shared + at, (const u32 *)global + at / 4, 16, tally, rank);
}
inline void copy_in_bulk(void *shared, const void *global, int bytes, u64 *tally) {
  copy_to_rank(shared, global, bytes, tally, -1);
}
inline void copy_to_both(void *shared, const void *global, int bytes, u64 *tally) {
  for (int rank = 0; rank < 2; rank++)
    copy_to_rank(shared, global, bytes, tally, rank);
}
inline void await_turn(int) {}
inline void give_turn(int) {}
inline void show_to_tensor_cores() {}
inline void begin_group_mmas() {}
inline void commit_group_mmas() { emulated_commit_mmas(); }
template <int pending> void await_group_mmas() { emulated_await_mmas(pending); }
template <class T> void pin(T &) {}
inline u32 describe(const void *shared) {
  return (static_cast<const char *>(shared) - shared_memory()) / 16;
}
template <int band, int n> void group_mma(float (&c)[n], const u32 (&a)[4], u32 described) {
  emulated_group_mma(c, 2 * n, a, 16 * described, band);
}

// A texture is the address of its length, as a float, and its entries.
inline float look_up(u64 texture, float place) {
  const float *table = reinterpret_cast<const float *>(texture) + 1;
  const float at = fminf(fmaxf(roundf((place - 0.5f) * 256) / 256, 0), table[-1] - 1);
  const int below = fminf(at, table[-1] - 2);
  return table[below] + (at - below) * (table[below + 1] - table[below]);
}

inline u32 round_off(float value, int bits) {
  const u32 word = value == value ? __float_as_uint(value) : 0x7FC00000u;
  return (word + (1u << (bits - 1)) - 1 + (word >> bits & 1)) >> bits << bits;
}
inline u32 round_to_tf32(float value) { return round_off(value, 13); }
inline float rough_tanh(float value) { return __uint_as_float(round_off(tanhf(value), 13)); }
inline u32 round_to_bf16_pair(float low, float high) {
  return round_off(low, 16) >> 16 | round_off(high, 16);
}

inline u32 round_to_fp16_pair(float low, float high) {
  return same_bits<u32>(_Float16(low)) | same_bits<u32>(_Float16(high)) << 16;
}
inline float widen_fp16(unsigned short bits) { return same_bits<_Float16>(bits); }

} // namespace dk

template <class Argument> void call_kernel(void (*kernel)(Argument), const void *bytes) {
  Argument argument;
  memcpy(&argument, bytes, sizeof argument);
  kernel(argument);
}
