// The tensor-core product of `densekit.ops`: stacks of matrices, of any sizes and strides.
//
// Each block makes one square tile of one matrix. k passes through shared memory in slices of 128
// bytes, several at a time, and the block's warps split both the tile and each slice.
#pragma once
#include "cuda/mma.cuh"
#include "cuda/strided.cuh"

namespace dk {

template <class C> struct Matmul {
  using Precision = typename C::Precision;
  using T = typename Precision::Operand;
  static constexpr int tile = C::tile, tile_k = 128 / sizeof(T), per_copy = 16 / sizeof(T);
  static constexpr int warps_n = tile / 32, warps_k = warps / (2 * warps_n);
  static constexpr int sums_stride = tile + 8;

  const T *a, *b;
  const typename C::Bias *bias;
  typename C::Out *out;
  i64 m, n, k;
  Strides a_strides, b_strides, bias_strides;

  // One operand's slices. A line runs along k if `k_major`, or else across the tile. If `aligned`,
  // lines are contiguous in global memory and start on multiples of 16 bytes.
  template <bool k_major, bool aligned> struct Slices {
    static constexpr int lines = k_major ? tile : tile_k, length = k_major ? tile_k : tile;
    static constexpr int stride = length + (k_major ? per_copy : 8), size = lines * stride;
    T *shared;
    const T *global;
    i64 across, along; // the strides across the tile and along k
    int extent, depth; // how much of the tile, and of k, lies inside the matrix

    // What lies outside the matrix is written as zeros.
    DK_INLINE void request(int slice) const {
      T *to = shared + slice % C::stages * size;
      const T *from = global + slice * tile_k * along;
      const int left = depth - slice * tile_k;
      const int line_limit = k_major ? extent : left, limit = k_major ? left : extent;
      const i64 ld = k_major ? across : along, step = k_major ? along : across;
      if constexpr (aligned) {
#pragma unroll
        for (int first = 0; first < lines * length; first += threads * per_copy) {
          const u32 i = first + threadIdx.x * per_copy;
          const int line = i / length, place = i % length;
          const int count = line < line_limit ? limit - place : 0;
          T *piece = to + line * stride + place;
          if (count >= per_copy) {
            copy_async_16(piece, from + line * ld + place);
          } else {
            store(reinterpret_cast<u32 *>(piece), {});
#pragma unroll 1
            for (int j = 0; j < count; j++)
              piece[j] = from[line * ld + place + j];
          }
        }
      } else {
        T values[lines * length / threads];
#pragma unroll
        for (u32 j = 0; j < lines * length / threads; j++) {
          const int line = (j * threads + threadIdx.x) / length, place = threadIdx.x % length;
          values[j] = line < line_limit && place < limit ? from[line * ld + place * step] : T{};
        }
#pragma unroll
        for (u32 j = 0; j < lines * length / threads; j++)
          to[(j * threads + threadIdx.x) / length * stride + threadIdx.x % length] = values[j];
      }
    }
    DK_INLINE auto operator[](int slice) const {
      return SharedOperand<Precision, k_major, stride, false>{shared + slice % C::stages * size};
    }
  };
  using A = Slices<C::a_k_major, C::a_aligned>;
  using B = Slices<C::b_k_major, C::b_aligned>;

  static_assert(C::stages * (A::size + B::size) * sizeof(T) <= C::shared_bytes, "slices overflow");
  static_assert(warps_k * tile * sums_stride * 4 <= C::shared_bytes, "sums overflow");

  // Splitting an infinity into TF32 parts makes NaN, so a sum that is NaN is worked out again.
  DK_INLINE float plain_sum(i64 matrix, i64 row, i64 column) const {
    float sum = 0;
#pragma unroll 1
    for (i64 i = 0; i < k && sum == sum; i++)
      sum += widened(a[a_strides(matrix, row, i)]) * widened(b[b_strides(matrix, i, column)]);
    return sum;
  }

  DK_INLINE void run() const {
    const u32 tiles_m = (m + tile - 1) / tile, tiles_n = (n + tile - 1) / tile;
    const u32 band = blockIdx.x / tiles_n;
    const i64 matrix = band / tiles_m, m0 = i64(band % tiles_m) * tile;
    const i64 n0 = i64(blockIdx.x % tiles_n) * tile;
    const int rows = smaller<i64>(m - m0, tile), columns = smaller<i64>(n - n0, tile);
    const int depth = k, slices = ceil_div(depth, tile_k);
    T *shared = reinterpret_cast<T *>(shared_memory()), *rest = shared + C::stages * A::size;
    const T *a0 = a + a_strides(matrix, m0, 0), *b0 = b + b_strides(matrix, 0, n0);
    const A left{shared, a0, a_strides.row, a_strides.column, rows, depth};
    const B right{rest, b0, b_strides.column, b_strides.row, columns, depth};
    const auto request = [&](int slice) {
      if (slice < slices) {
        left.request(slice);
        right.request(slice);
      }
      commit_copies();
    };

    const int part = warp() % warps_k, place = warp() / warps_k;
    const int row0 = place / warps_n * (tile / 2), column0 = place % warps_n * 32;
    WarpTile<Precision, tile / 2, 32> own;
#pragma unroll 1
    for (int slice = 0; slice < C::stages - 1; slice++)
      request(slice);
#pragma unroll 1
    for (int slice = 0; slice < slices; slice++) {
      await_copies<C::stages - 2>();
      __syncthreads();
      request(slice + C::stages - 1);     // into the stage that was read before that barrier
#pragma unroll(Precision::splits ? 1 : 2) // split operands leave no registers for a second step
      for (int i = 0; i < tile_k; i += warps_k * Precision::depth)
        own.add(left[slice], row0, right[slice], column0, i + part * Precision::depth);
    }

    // The sums pass through shared memory, to add the warps' parts and to regroup them in quads.
    struct alignas(8) Pair {
      float left, right;
    };
    float *sums = reinterpret_cast<float *>(shared);
    __syncthreads();
    own.each_pair([&](int row, int column, float first, float second) {
      float *p = sums + (part * tile + row0 + row) * sums_stride + column0 + column;
      *reinterpret_cast<Pair *>(p) = {first, second};
    });
    __syncthreads();
    const int column = threadIdx.x % (tile / 4) * 4, count = columns - column;
#pragma unroll 1
    for (int row = threadIdx.x / (tile / 4); row < rows && count > 0; row += 4 * threads / tile) {
      Quad<float> sum = load(sums + row * sums_stride + column);
#pragma unroll
      for (int p = 1; p < warps_k; p++)
        sum += load(sums + (p * tile + row) * sums_stride + column);
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (Precision::splits && sum[i] != sum[i] && i < count)
          sum[i] = plain_sum(matrix, m0 + row, n0 + column + i);
      const auto *added = bias + bias_strides(matrix, m0 + row, n0 + column);
      sum = activated<C>(sum, added, bias_strides.column, count);
      store_some(out + (matrix * m + m0 + row) * n + n0 + column, sum, count);
    }
  }
};

} // namespace dk
