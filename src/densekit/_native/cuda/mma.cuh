// One warp's tensor-core product of operands in shared memory.
#pragma once
#include "cuda/memory.cuh"

namespace dk {

// An operand in shared memory. If `k_major`, k is the contiguous axis. `rounded` says that whoever
// wrote it has already rounded it to TF32.
//
// A stride of an odd number of 16-byte units keeps `ldmatrix` free of bank conflicts, and one of an
// odd multiple of 8 floats does the same for the plain loads of an operand that is not k-major. A
// `swizzled` one needs no such padding.
template <class Precision, bool k_major, int stride, bool rounded, bool swizzled = false>
struct SharedOperand {
  using T = typename Precision::Operand;
  const T *data;

  // What a line's columns are XORed with. It spreads over all the banks 8 lines of 16 bytes, for
  // `ldmatrix`, or else 4 lines of 32.
  static DK_INLINE int mask(u32 line) {
    constexpr int bytes = stride * sizeof(T);
    constexpr int in_banks = bytes % 128 == 0 ? 1 : bytes % 64 == 0 ? 2 : 4;
    if constexpr (!swizzled)
      return 0;
    return k_major || sizeof(T) == 2 ? line % 8 / in_banks * (16 / sizeof(T))
                                     : line % 4 / in_banks * 8;
  }

  // The element `across` in the line `top + down`, where `top` is a multiple of 8.
  DK_INLINE const T *at(int top, int down, int across) const {
    return data + (top + down) * stride + (across ^ mask(down));
  }

  // A fragment of 16 rows (four registers, the left operand) or 8 (two, the right) from `row`.
  template <int n> DK_INLINE void fragment(u32 (&r)[n], int row, int k) const {
    constexpr int rows = 4 * n, half = Precision::depth / 2;
    const int l = lane();
    if constexpr (k_major) {
      load_matrices(r, at(row, l % rows, k + l / rows % 2 * half));
    } else if constexpr (sizeof(T) == 2) {
      load_matrices_transposed(r, at(k, l % 8 + l / rows % 2 * 8, row + l % rows / 8 * 8));
    } else {
#pragma unroll
      for (int i = 0; i < n; i++)
        r[i] = __float_as_uint(*at(k, l % 4 + i / (n / 2) * half, row + l / 4 + i % (n / 2) * 8));
    }
    if constexpr (Precision::rounds && !rounded) {
#pragma unroll
      for (int i = 0; i < n; i++)
        r[i] = round_to_tf32(__uint_as_float(r[i]));
    }
  }
};

template <int n> DK_INLINE void split_tf32(const u32 (&x)[n], u32 (&high)[n], u32 (&low)[n]) {
#pragma unroll
  for (int i = 0; i < n; i++) {
    high[i] = round_to_tf32(__uint_as_float(x[i]));
    low[i] = round_to_tf32(__uint_as_float(x[i]) - __uint_as_float(high[i]));
  }
}

template <class Precision>
DK_INLINE void multiply_add(float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (Precision::splits) {
    // float32 from three TF32 products. The running sum is kept outside the tensor cores, which
    // truncate it.
    u32 a_high[4], a_low[4], b_high[2], b_low[2];
    split_tf32(a, a_high, a_low);
    split_tf32(b, b_high, b_low);
    float part[4] = {};
    mma_tf32(part, a_low, b_high);
    mma_tf32(part, a_high, b_low);
    mma_tf32(part, a_high, b_high);
#pragma unroll
    for (int i = 0; i < 4; i++)
      c[i] += part[i];
  } else if constexpr (Precision::depth == 8) {
    mma_tf32(c, a, b);
  } else if constexpr (Precision::Operand::is_brain) {
    mma_bf16(c, a, b);
  } else {
    mma_fp16(c, a, b);
  }
}

// From a product's square of two rows and two columns to four columns of one row: the upper in an
// even lane, and the lower in its odd neighbour.
DK_INLINE Quad<float> swap_pairs(const float (&square)[4]) {
  const bool odd = lane() & 1;
  Quad<float> q;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float upper = square[h], lower = square[2 + h];
    const float other = __shfl_xor_sync(~0u, odd ? upper : lower, 1);
    q[h] = odd ? other : upper, q[2 + h] = odd ? lower : other;
  }
  return q;
}

// The sums of an m x n tile, spread over a warp's registers.
template <class Precision, int m, int n> struct WarpTile {
  float sums[m / 16][n / 8][4] = {};

  // Adds one instruction's depth, from `k`, of a[row...] times b[column...].
  template <class A, class B> DK_INLINE void add(A a, int row, B b, int column, int k) {
    add([&](u32(&r)[4], int i) { a.fragment(r, row + 16 * i, k); }, b, column, k);
  }
  // The same, where fill(r, i) gives the left operand's i-th 16 rows.
  template <class Fill, class B> DK_INLINE void add(Fill fill, B b, int column, int k) {
    u32 right[n / 8][2];
#pragma unroll
    for (int j = 0; j < n / 8; j++)
      b.fragment(right[j], column + 8 * j, k);
#pragma unroll
    for (int i = 0; i < m / 16; i++) {
      u32 left[4];
      fill(left, i);
#pragma unroll
      for (int j = 0; j < n / 8; j++)
        multiply_add<Precision>(sums[i][j], left, right[j]);
    }
  }

  // Calls f(row, column, the sum there, the sum in the next column) for this lane's share.
  template <class F> DK_INLINE void each_pair(F f) const {
#pragma unroll
    for (int i = 0; i < m / 16; i++)
#pragma unroll
      for (int j = 0; j < n / 8; j++)
#pragma unroll
        for (int h = 0; h < 2; h++)
          f(16 * i + 8 * h + lane() / 4, 8 * j + lane() % 4 * 2, sums[i][j][2 * h],
            sums[i][j][2 * h + 1]);
  }

  // Calls f(i, j, row, column) for the quad that this lane takes of each of `sums`.
  template <class F> static DK_INLINE void each_place(F f) {
#pragma unroll
    for (int i = 0; i < m / 16; i++)
#pragma unroll
      for (int j = 0; j < n / 8; j++)
        f(i, j, 16 * i + lane() % 2 * 8 + lane() / 4, 8 * j + lane() % 4 / 2 * 4);
  }

  // Calls f(row, column, the quad from there) for this lane's share.
  template <class F> DK_INLINE void each_quad(F f) const {
    each_place([&](int i, int j, int row, int column) { f(row, column, swap_pairs(sums[i][j])); });
  }
};

} // namespace dk
