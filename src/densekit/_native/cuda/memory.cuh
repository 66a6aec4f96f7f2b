// Number formats, and how kernels move them: four neighbouring columns at a time.
#pragma once
#include "cuda/ptx.cuh"

namespace dk {

constexpr int threads = 256, warps = threads / 32;

DK_INLINE int lane() { return threadIdx.x % 32; }
DK_INLINE int warp() { return threadIdx.x / 32; }
DK_INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Widths and batches are padded to whole tiles of the tensor cores.
DK_INLINE constexpr int padded(int count) { return ceil_div(count, 16) * 16; }

// bf16 if `brain`, or else fp16.
template <bool brain> struct Half {
  unsigned short bits;

  static constexpr bool is_brain = brain;
  static DK_INLINE u32 pair(float low, float high) {
    return brain ? round_to_bf16_pair(low, high) : round_to_fp16_pair(low, high);
  }
  static DK_INLINE float widen(u32 bits) {
    return brain ? __uint_as_float(bits << 16) : widen_fp16(bits);
  }
};

// `Real` is the type of parameters and of all arithmetic outside products, and `Operand` that of
// what products read. `depth` is the k of one tensor-core instruction.
struct Float64 {
  using Real = double;
  using Operand = double;
  static constexpr bool rounds = false;
};
struct Float32 {
  using Real = float;
  using Operand = float;
  static constexpr bool rounds = false, splits = true;
  static constexpr int depth = 8;
};
struct Tf32 {
  using Real = float;
  using Operand = float;
  static constexpr bool rounds = true, splits = false;
  static constexpr int depth = 8;
};
template <bool brain> struct Short {
  using Real = float;
  using Operand = Half<brain>;
  static constexpr bool rounds = false, splits = false;
  static constexpr int depth = 16;
};
using Bf16 = Short<true>;
using Fp16 = Short<false>;

template <class T> struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Quad {
  T at[4];
  DK_INLINE T &operator[](int i) { return at[i]; }
  DK_INLINE const T &operator[](int i) const { return at[i]; }
  DK_INLINE void operator+=(const Quad &other) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      at[i] += other[i];
  }
  DK_INLINE void add(T factor, const Quad &other) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      at[i] += factor * other[i];
  }
};

// values[i]. An index that is not a constant would move the array from registers to memory.
template <class T> DK_INLINE T pick(const T (&values)[4], int i) {
  const T a = values[0], b = values[1], c = values[2], d = values[3];
  return i < 2 ? (i == 0 ? a : b) : (i == 2 ? c : d);
}

template <class H> struct alignas(8) HalfQuad {
  u32 pairs[2];
  DK_INLINE Quad<float> widen() const {
    return {{H::widen(pairs[0]), H::widen(pairs[0] >> 16), H::widen(pairs[1]),
             H::widen(pairs[1] >> 16)}};
  }
};

template <class T> DK_INLINE Quad<T> load(const T *p) {
  return *reinterpret_cast<const Quad<T> *>(p);
}
template <bool brain> DK_INLINE Quad<float> load(const Half<brain> *p) {
  return reinterpret_cast<const HalfQuad<Half<brain>> *>(p)->widen();
}

template <class T> DK_INLINE void store(T *p, const Quad<T> &q) {
  *reinterpret_cast<Quad<T> *>(p) = q;
}
template <bool brain, class Real> DK_INLINE void store(Half<brain> *p, const Quad<Real> &q) {
  using H = Half<brain>;
  *reinterpret_cast<HalfQuad<H> *>(p) = {{H::pair(q[0], q[1]), H::pair(q[2], q[3])}};
}

// Global loads that are safe before `await_previous_kernel`.
DK_INLINE Quad<float> fetch(const float *p) {
  u32 r[4];
  load_fresh(r, p);
  return {
      {__uint_as_float(r[0]), __uint_as_float(r[1]), __uint_as_float(r[2]), __uint_as_float(r[3])}};
}
template <bool brain> DK_INLINE Quad<float> fetch(const Half<brain> *p) {
  HalfQuad<Half<brain>> q;
  load_fresh(q.pairs, p);
  return q.widen();
}
DK_INLINE Quad<double> fetch(const double *p) {
  u32 a[4], b[4];
  load_fresh(a, p);
  load_fresh(b, p + 2);
  return {{__hiloint2double(a[1], a[0]), __hiloint2double(a[3], a[2]), __hiloint2double(b[1], b[0]),
           __hiloint2double(b[3], b[2])}};
}

DK_INLINE double fetch_one(const double *p) {
  u32 r[2];
  load_fresh(r, p);
  return __hiloint2double(r[1], r[0]);
}

DK_INLINE void send_quad(float *place, const Quad<float> &q, u64 *tally, int rank) {
  const u32 r[4] = {__float_as_uint(q[0]), __float_as_uint(q[1]), __float_as_uint(q[2]),
                    __float_as_uint(q[3])};
  send_to_block(place, r, tally, rank);
}

// Rounds what will feed a product once, here, rather than each time that a warp reads it.
template <class Precision, class Real> DK_INLINE Quad<Real> as_operand(Quad<Real> q) {
  if constexpr (Precision::rounds) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      q[i] = __uint_as_float(round_to_tf32(q[i]));
  }
  return q;
}

// A row of a matrix in shared memory, at `Tile::offset`, with `Tile::stride` elements to a row.
template <class Tile, class T> DK_INLINE T *tile_at(int row = 0) {
  return reinterpret_cast<T *>(shared_memory() + Tile::offset) + row * Tile::stride;
}

// Starts the block's copy of a rows x columns tile into shared memory, as far as the limits allow.
template <int rows, int columns, int stride, class T>
DK_INLINE void stage(T *shared, const T *global, i64 ld, int row_limit = rows,
                     int column_limit = columns) {
  constexpr int per_copy = 16 / sizeof(T), per_row = columns / per_copy, copies = rows * per_row;
#pragma unroll 16
  for (int first = 0; first < copies; first += threads) {
    const u32 i = first + threadIdx.x;
    const int row = i / per_row, column = i % per_row * per_copy;
    if ((copies % threads == 0 || i < copies) && row < row_limit && column < column_limit)
      copy_async_16(shared + row * stride + column, global + row * ld + column);
  }
}

// Combines a value across the first `lanes` lanes of a warp, in a fixed order.
template <int lanes = 32, class T, class Combine>
DK_INLINE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32 && distance < lanes; distance *= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}
template <int lanes = 32, class T> DK_INLINE T warp_sum(T value) {
  return across_lanes<lanes>(value, [](T a, T b) { return a + b; });
}

// The block's sum, in every thread. Two calls need a barrier between them.
template <class T> DK_INLINE T block_sum(T value) {
  __shared__ T parts[warps];
  value = warp_sum(value);
  if (lane() == 0)
    parts[warp()] = value;
  __syncthreads();
  T total = 0;
#pragma unroll
  for (int i = 0; i < warps; i++)
    total += parts[i];
  return total;
}

} // namespace dk
