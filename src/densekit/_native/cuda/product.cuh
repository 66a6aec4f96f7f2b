// A product with its epilogue: each block makes one tile of A times B.
//
// These products are too small to hide latency behind other work, so the block's warps also split
// k among them, and as much of k as fits is requested at once. An operand that the previous kernel
// does not write is requested while that kernel still runs.
#pragma once
#include "cuda/epilogues.cuh"
#include "cuda/mma.cuh"

namespace dk {

template <class Plan, class C> struct Product {
  using Precision = typename Plan::Precision;
  using T = typename Precision::Operand;
  using Epilogue = EpilogueOf<Plan, C>;
  static constexpr int warps_k = warps / (C::warps_m * C::warps_n);
  static constexpr int warp_m = C::tile_m / C::warps_m, warp_n = C::tile_n / C::warps_n;
  static constexpr int slices = ceil_div(C::k, C::tile_k);
  static constexpr int k_stride = warps_k * Precision::depth;
  static constexpr bool whole = C::stages == slices && !Precision::splits;
  static constexpr int sums_stride = C::tile_n + 8;
  static constexpr int quads = C::tile_m * C::tile_n / 4, own_quads = ceil_div(quads, threads);
  // The quads whose epilogue has the registers to fetch before the product.
  static constexpr int ahead = own_quads > 3 && sizeof(typename Epilogue::Fetched) >= 48
                                   ? 2
                                   : own_quads;

  // One operand's slices in shared memory: `extent` rows of the tile, of `limit` in the matrix.
  template <class View, bool k_major, int extent, int limit> struct Slices {
    static constexpr int stride = k_major ? C::tile_k : extent;
    static constexpr int size = (k_major ? extent : C::tile_k) * stride;
    static constexpr int lines = k_major ? extent : C::tile_k, per_copy = 16 / sizeof(T);
    static constexpr int per_line = (k_major ? C::tile_k : extent) / per_copy,
                         at_once = threads / per_line / 8 * 8;
    // Copies into lines padded by 16 bytes ran at 38 bytes/ns an SM, and these run at up to 100.
    using Shared = SharedOperand<Precision, k_major, stride, View::rounded, true>;
    T *const shared;
    const int line = threadIdx.x / per_line, place = threadIdx.x % per_line * per_copy;
    // The source of this thread's first copy, and the matrix's rows from that one's.
    const T *from;
    int rows;

    DK_INLINE Slices(T *shared, const T *global, int first)
        : shared(shared),
          from(global + (line + first * k_major) * i64(View::ld) + place + first * !k_major),
          rows(limit - first - (k_major ? line : place)) {
      if (at_once * per_line < threads && line >= at_once)
        rows = 0;
      pin(from);
    }

    DK_INLINE void request(int slice) const {
      T *to = shared + slice % C::stages * size + line * stride + (place ^ Shared::mask(line));
      const int k = slice * C::tile_k;
#pragma unroll
      for (int down = 0; down < lines; down += at_once) {
        const bool in_tile = down + at_once <= lines || line < lines - down;
        const bool in_rows =
            (limit % extent == 0 && at_once * per_line == threads) || (k_major ? down : 0) < rows;
        const int last = k + (k_major ? C::tile_k : down + at_once);
        const bool in_k =
            C::k % C::tile_k == 0 || last <= C::k || (k_major ? k + place : k + down + line) < C::k;
        if (in_tile && in_rows && in_k)
          copy_async_16(to + down * stride,
                        from + (k_major ? k + down * i64(View::ld) : (k + down) * i64(View::ld)));
      }
    }
    DK_INLINE Shared operator[](int slice) const { return {shared + slice % C::stages * size}; }
  };
  using A = Slices<typename C::A, C::a_k_major, C::tile_m, C::m>;
  using B = Slices<typename C::B, C::b_k_major, C::tile_n, C::n>;

  static_assert(C::stages * (A::size + B::size) * sizeof(T) <= C::shared_bytes, "slices overflow");
  static_assert(warps_k * C::tile_m * sums_stride * 4 <= C::shared_bytes, "sums overflow");
  static_assert(C::stages <= slices && (C::stages > 1 || slices == 1), "wrong number of stages");

  // Calls f(i, row, column) for this thread's quads of the tile that lie inside the matrix.
  template <int first = 0, int stop = own_quads, class F>
  static DK_INLINE void each_quad(int m0, int n0, F f) {
#pragma unroll
    for (int i = first; i < stop; i++) {
      const u32 quad = i * threads + threadIdx.x;
      const int row = quad / (C::tile_n / 4), column = quad % (C::tile_n / 4) * 4;
      if ((quads % threads == 0 || quad < quads) && (C::m % C::tile_m == 0 || m0 + row < C::m) &&
          (C::n % C::tile_n == 0 || n0 + column < C::n))
        f(i, row, column);
    }
  }

  // All of k is on its way.
  template <int slice = 0, class F> static DK_INLINE void take_whole(int first, F add) {
    constexpr int left = C::k - slice * C::tile_k;
    await_copies<slices - 1 - slice>();
    __syncthreads();
#pragma unroll
    for (int k = 0; k < C::tile_k && k < left; k += k_stride)
      if (k + k_stride <= left || first + k < left)
        add(slice, first + k);
    if constexpr (slice + 1 < slices)
      take_whole<slice + 1>(first, add);
  }

  template <class F> static DK_INLINE void take_in_turns(const A &a, const B &b, int first, F add) {
#pragma unroll 1
    for (int slice = 0; slice < slices; slice++) {
      // A stage is refilled one barrier after it was read, so the first slice has one more group
      // of copies behind it than the others have.
      if (slice == 0)
        await_copies<C::stages - 1>();
      else
        await_copies<(C::stages > 1 ? C::stages - 2 : 0)>();
      __syncthreads();
      if (slice > 0) {
        if (const int next = slice - 1 + C::stages; next < slices) {
          a.request(next);
          b.request(next);
        }
        commit_copies();
      }
      if (C::k % C::tile_k == 0 || slice + 1 < slices) {
#pragma unroll(own_quads < 4 ? 4 : 2)
        for (int k = 0; k < C::tile_k; k += k_stride)
          add(slice, first + k);
      } else {
#pragma unroll 1
        for (int k = first; k < C::k % C::tile_k; k += k_stride)
          add(slice, k);
      }
    }
  }

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    constexpr int tiles_n = ceil_div(C::n, C::tile_n);
    const int m0 = block / tiles_n * C::tile_m, n0 = block % tiles_n * C::tile_n;
    T *shared = reinterpret_cast<T *>(shared_memory());
    const A a{shared, frame.template view<typename C::A>(), m0};
    const B b{shared + C::stages * A::size, frame.template view<typename C::B>(), n0};
    Epilogue epilogue(frame);
    typename Epilogue::Fetched fetched[own_quads];

#pragma unroll 1
    for (int slice = 0; slice < C::stages; slice++) {
      if constexpr (C::A::early)
        a.request(slice);
      if constexpr (C::B::early)
        b.request(slice);
    }
    each_quad<0, ahead>(m0, n0, [&](int i, int row, int column) {
      if constexpr (C::Epilogue::early)
        fetched[i] = epilogue.prefetch(m0 + row, n0 + column);
      else
        begin_fetch(epilogue, fetched[i], m0 + row, n0 + column);
    });
    const int part = warp() % warps_k, place = warp() / warps_k;
    const int row0 = place / C::warps_n * warp_m, column0 = place % C::warps_n * warp_n;
    await_previous_kernel();
#pragma unroll(whole ? slices : 1)
    for (int slice = 0; slice < C::stages; slice++) {
      if constexpr (!C::A::early)
        a.request(slice);
      if constexpr (!C::B::early)
        b.request(slice);
      commit_copies();
    }
    if constexpr (!C::Epilogue::early)
      each_quad<0, ahead>(m0, n0, [&](int i, int row, int column) {
        end_fetch(epilogue, fetched[i], m0 + row, n0 + column);
      });

    WarpTile<Precision, warp_m, warp_n> tile;
    const auto add = [&](int slice, int k) { tile.add(a[slice], row0, b[slice], column0, k); };
    if constexpr (whole)
      take_whole(part * Precision::depth, add);
    else
      take_in_turns(a, b, part * Precision::depth, add);

    each_quad<ahead>(m0, n0, [&](int i, int row, int column) {
      fetched[i] = epilogue.prefetch(m0 + row, n0 + column);
    });

    // The sums pass through shared memory, to add the warps' parts and to regroup them in quads.
    struct alignas(8) Pair {
      float left, right;
    };
    float *sums = reinterpret_cast<float *>(shared);
    __syncthreads();
    tile.each_pair([&](int row, int column, float left, float right) {
      float *p = sums + (part * C::tile_m + row0 + row) * sums_stride + column0 + column;
      *reinterpret_cast<Pair *>(p) = {left, right};
    });
    __syncthreads();
    each_quad(m0, n0, [&](int i, int row, int column) {
      Quad<float> sum = load(sums + row * sums_stride + column);
#pragma unroll
      for (int p = 1; p < warps_k; p++)
        sum += load(sums + (p * C::tile_m + row) * sums_stride + column);
      epilogue.apply(m0 + row, n0 + column, sum, fetched[i]);
    });
    epilogue.finish(block);
  }
};

} // namespace dk
