// The resident path's matrices, and the one product that it makes of them.
//
// A panel is made of blocks of 8 lines by 4 floats, which is how the tensor cores read shared
// memory. The product is c(m, n) += sum over k of a(k, m) b(n, k). With weights held as (unit,
// input), activations as (unit, row) and deltas as (row, unit), the forward and backward products
// have that form. The gradient's has a in registers, and so nothing is held twice.
#pragma once
#include "cuda/mma.cuh"
#include "cuda/updates.cuh"

namespace dk {

// The rows of a batch that are in shared memory at once, and the m of one product.
constexpr int chunk_rows = 64;

DK_INLINE float *on_chip(int offset) { return reinterpret_cast<float *>(shared_memory()) + offset; }

template <int width> DK_INLINE int panel_offset(u32 line, u32 place) {
  return line / 8 * 8 * width + place / 4 * 32 + line % 8 * 4 + place % 4;
}

struct alignas(8) Pair {
  float left, right;
};

// A thread's squares of a panel: two neighbouring floats in each of two lines, `apart`. Lanes in
// odd blocks take the second line first, which keeps a warp free of bank conflicts.
template <int width, int apart = 1> struct Squares {
  const bool odd;
  float *const first, *const second;

  DK_INLINE Squares(float *panel, int line, int place)
      : odd(place & 4), first(panel + panel_offset<width>(line + odd * apart, place)),
        second(panel + panel_offset<width>(line + !odd * apart, place)) {}

  // The square that lies further down and across by multiples of 8.
  DK_INLINE Quad<float> get(int down, int across) const {
    const Pair a = *reinterpret_cast<const Pair *>(first + down * width + 8 * across);
    const Pair b = *reinterpret_cast<const Pair *>(second + down * width + 8 * across);
    return {{odd ? b.left : a.left, odd ? b.right : a.right, odd ? a.left : b.left,
             odd ? a.right : b.right}};
  }
  DK_INLINE void put(int down, int across, const Quad<float> &q) const {
    const float a = q[0], b = q[1], c = q[2], d = q[3];
    *reinterpret_cast<Pair *>(first + down * width + 8 * across) = {odd ? c : a, odd ? d : b};
    *reinterpret_cast<Pair *>(second + down * width + 8 * across) = {odd ? a : c, odd ? b : d};
  }
};

DK_INLINE Quad<float> transposed(const Quad<float> &q) { return {{q[0], q[2], q[1], q[3]}}; }

// The tensor cores truncate. Held with half a unit in TF32's last place added to its bits, a weight
// is rounded by that, and loses nothing.
template <class Precision> DK_INLINE float held(float w, int sign = 1) {
  return __uint_as_float(__float_as_uint(w) + sign * (Precision::rounds ? 0x1000 : 0));
}

// Moves a square of weights or slots from or to global memory, unless it is padding there.
template <class Precision, bool inward>
DK_INLINE void move_square(Quad<float> &q, float *home, int ld, bool stored, bool is_weight) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float *place = home + i / 2 * ld + i % 2;
    if (inward)
      q[i] = held<Precision>(stored ? *place : 0, is_weight);
    else if (stored)
      *place = held<Precision>(q[i], -int(is_weight));
  }
}

// The optimizer's step for four held weights. Returns the sum of their squares, before it.
template <class Precision, class Optimizer>
DK_INLINE float update_square(Quad<float> &w, const Quad<float> &sums,
                              Quad<float> (&slots)[Optimizer::slots], const Rates<float> &rates) {
  float total = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const float before = held<Precision>(w[i], -1);
    total += before * before;
    w[i] =
        held<Precision>(updated_in_quad<Optimizer, true, false>(before, sums[i], slots, i, rates));
  }
  return total;
}

// How the block's two groups of four warps share an m x n result: by tiles of 64 lines if those
// are even in number, or else by columns. In each tile a thread has a square every 8 columns.
template <int m, int n> struct Share {
  static constexpr int all = ceil_div(m, chunk_rows);
  static constexpr bool by_tiles = all % 2 == 0;
  static constexpr int tiles = by_tiles ? all / 2 : all, squares = (by_tiles ? n : n / 2) / 8;
  static_assert(n % (by_tiles ? 8 : 16) == 0, "the columns cannot be shared");

  static DK_INLINE int line(int tile) {
    return (by_tiles ? 2 * tile + warp() / 4 : tile) * chunk_rows + warp() % 4 * 16 +
           lane() / 4 * 2;
  }
  static DK_INLINE bool inside(int tile) {
    return (tile + 1) * (by_tiles ? 2 : 1) * chunk_rows <= m || line(tile) < m;
  }
  // Whether it is the one to store what both groups make of the tile's lines.
  static DK_INLINE bool leads(int tile) { return inside(tile) && (by_tiles || warp() < 4); }
  // A thread past the last line works on that one, and its results are not stored.
  static DK_INLINE int safe_line(int tile) { return inside(tile) ? line(tile) : m - 2; }
  static DK_INLINE int first_column() { return by_tiles ? 0 : warp() / 4 * (n / 2); }
  static DK_INLINE int column() { return first_column() + lane() % 4 * 2; }
};

// One instruction's depth, for `squares` of the result, in as few of Hopper's products as serve.
template <int squares, int k>
DK_INLINE void issue(Quad<float> *c, const u32 (&a)[4], u32 described) {
  constexpr int now = squares >= 25 ? 25 : squares >= 16 ? 16 : squares >= 8 ? 8 : squares;
  group_mma<32 * k>(reinterpret_cast<float (&)[4 * now]>(*c), a, described);
  if constexpr (squares > now)
    issue<squares - now, k>(c + now, a, described + now * 2 * k);
}

DK_INLINE void as_fragment(u32 (&r)[4], const Quad<float> &q) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    r[i] = __float_as_uint(q[i]);
}

// The panel b of a product, which is `k` wide, from the warp group's line `column`.
template <class Precision, bool by_groups, int k> struct RightPanel {
  const float *const b;

  DK_INLINE RightPanel(const float *panel, int column)
      : b(panel + (by_groups ? same_in_warp(column) : column) * k) {}

  // Adds one instruction's depth, from `at`, to a thread's `squares` of c.
  template <int squares> DK_INLINE void add(Quad<float> *c, const u32 (&a)[4], int at) const {
    if constexpr (by_groups) {
      issue<squares, k>(c, a, describe(b) + 2 * at);
    } else {
#pragma unroll
      for (int j = 0; j < squares; j++) {
        u32 right[2];
        load_matrices(right, b + 8 * (j * k + at) + lane() % 16 * 4);
        multiply_add<Precision>(c[j].at, a, right);
      }
    }
  }
};

// Adds to a thread's `squares` of c: from line `line` of the panel a, which is `m` wide, and from
// the warp group's line `column` of b, which is `k` wide.
template <class Precision, bool by_groups, int squares, int m, int k>
DK_INLINE void multiply_panels(Quad<float> *c, float *a, int line, const float *b, int column) {
  const Squares<m, 4> left(a, lane() % 4, line);
  const RightPanel<Precision, by_groups, k> right(b, column);
  if constexpr (by_groups) {
    // A product holds up the warp that issues it, so each set of fragments is loaded a set early.
    constexpr int set = 2;
    Quad<float> coming[set] = {};
    const auto request = [&](int first) {
#pragma unroll
      for (int i = 0; i < set; i++)
        if (first + 8 * i < k)
          coming[i] = left.get(first + 8 * i, 0);
    };
    request(0);
#pragma unroll
    for (int first = 0; first < k; first += 8 * set) {
      u32 r[set][4];
      if (first > 8 * set)
        await_group_mmas<1>();
#pragma unroll
      for (int i = 0; i < set; i++)
        as_fragment(r[i], coming[i]);
      request(first + 8 * set);
      if (first == 0)
        pin(reinterpret_cast<float (&)[4 * squares]>(*c));
      begin_group_mmas();
#pragma unroll
      for (int i = 0; i < set; i++)
        if (first + 8 * i < k)
          right.template add<squares>(c, r[i], first + 8 * i);
      commit_group_mmas();
    }
    await_group_mmas<0>();
    pin(reinterpret_cast<float (&)[4 * squares]>(*c));
  } else {
#pragma unroll(Precision::splits ? 1 : 2)
    for (int at = 0; at < k; at += 8) {
      u32 r[4];
      as_fragment(r, left.get(at, 0));
      right.template add<squares>(c, r, at);
    }
  }
}

} // namespace dk
