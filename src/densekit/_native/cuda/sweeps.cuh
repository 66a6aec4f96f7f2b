// A run of Gibbs half sweeps as one job, with the chains and the weights held on the chip.
//
// Chains owe nothing to each other, so a cluster takes a few all the way. Each of its blocks draws
// a slice of each side's units and sends them to all. A block's weights would take too long to read
// from shared memory in every half sweep, so as many as fit stay in registers.
#pragma once
#include "cuda/draws.cuh"
#include "cuda/mma.cuh"

namespace dk {

// One side's states, as 16 bytes of each row and then the next 16 of each. So a slice of the units
// is all in one piece, and travels in whole packets.
template <class T, int rows, int offset> struct States {
  static constexpr int piece = 16 / sizeof(T);

  static DK_INLINE T *at(int row, int unit) {
    return reinterpret_cast<T *>(shared_memory() + offset) + (unit / piece * rows + row) * piece;
  }
  DK_INLINE void fragment(u32 (&r)[2], int row, int k) const {
    load_matrices(r, at(row + lane() % 8, 0) + (k + lane() / 8 % 2 * piece) * rows);
  }
  template <int width> static DK_INLINE void request(const T *global, int ld) {
    for (int i = threadIdx.x; i < rows * width / piece; i += threads)
      copy_async_16(at(0, 0) + i * piece, global + i % rows * ld + i / rows * piece);
  }
};

// A block's slice of one side. Its warps form `S::groups` that share the units, `S::tiles` of 16
// each, and within a group they take turns along k. The first `S::held` turns are in registers.
template <class Plan, class C, class S> struct SideSlice {
  using Precision = typename Plan::Precision;
  using T = typename Precision::Operand;
  static constexpr int parts = warps / S::groups, turn_k = parts * Precision::depth;
  static constexpr int turns = ceil_div(S::k, turn_k);
  static constexpr int held_k = S::held < turns ? S::held * turn_k : S::k;
  static constexpr int sums_stride = S::sums_stride;
  static constexpr int quads = ceil_div(C::rows * S::most / 4, threads);

  const int first, count; // of its units
  u32 held[S::held ? S::held : 1][S::tiles][4];
  int round = 0;

  DK_INLINE explicit SideSlice(int rank) : first(edge(rank)), count(edge(rank + 1) - first) {}
  static DK_INLINE int edge(int rank) { return S::n / 16 * rank / C::cluster * 16; }
  static DK_INLINE u64 *tally() {
    return reinterpret_cast<u64 *>(shared_memory() + C::tallies) + S::hidden;
  }
  static DK_INLINE int own_unit(int tile) {
    return smaller((warp() / parts * S::tiles + tile) * 16, S::most - 16);
  }
  static DK_INLINE int own_k(int turn) { return turn * turn_k + warp() % parts * Precision::depth; }
  static DK_INLINE bool takes(int turn) {
    return (turn + 1) * turn_k <= S::k || own_k(turn) < S::k;
  }

  template <class Tile, int begin, int end> DK_INLINE void request(const T *weights) const {
    constexpr int k = end - begin, ld = C::Weights::ld;
    if constexpr (k > 0 && S::hidden)
      stage<k, S::most, Tile::stride>(tile_at<Tile, T>(), weights + begin * ld + first, ld, k,
                                      count);
    else if constexpr (k > 0)
      stage<S::most, k, Tile::stride>(tile_at<Tile, T>(), weights + first * ld + begin, ld, count,
                                      k);
  }
  DK_INLINE void request_held(const T *weights) const {
    request<typename S::Passing, 0, held_k>(weights);
  }
  DK_INLINE void request_rest(const T *weights) const {
    request<typename S::Rest, held_k, S::k>(weights);
  }
  template <class Tile> static DK_INLINE void fragment(u32 (&r)[4], int tile, int k) {
    const SharedOperand<Precision, !S::hidden, Tile::stride, false> weights{tile_at<Tile, T>()};
    weights.fragment(r, own_unit(tile), k);
  }
  DK_INLINE void hold() {
#pragma unroll
    for (int turn = 0; turn < S::held; turn++)
#pragma unroll
      for (int tile = 0; tile < S::tiles; tile++)
        fragment<typename S::Passing>(held[turn][tile], tile, takes(turn) ? own_k(turn) : 0);
  }

  // The shift keeps both the writes and the reads free of bank conflicts.
  static DK_INLINE float *sums(int part, int row) {
    return reinterpret_cast<float *>(shared_memory() + S::sums) +
           (part * C::rows + row) * sums_stride + (row & 4) * 2;
  }

  // Leaves each warp's part of the units' inputs in shared memory.
  DK_INLINE void multiply() const {
    const States<T, C::rows, S::given> given;
    WarpTile<Precision, 16 * S::tiles, C::rows> product;
#pragma unroll
    for (int turn = 0; turn < turns; turn++)
      if (takes(turn))
        product.add(
            [&](u32(&r)[4], int tile) {
              if (turn >= S::held)
                return fragment<typename S::Rest>(r, tile, own_k(turn) - held_k);
#pragma unroll
              for (int i = 0; i < 4; i++)
                r[i] = held[turn < S::held ? turn : 0][tile][i];
            },
            given, 0, own_k(turn));
    product.each_pair([&](int unit, int row, float upper, float lower) {
      unit += warp() / parts * S::tiles * 16;
      float *p = sums(warp() % parts, row) + unit;
      if (S::groups * S::tiles * 16 == S::most || unit < S::most)
        p[0] = upper, p[sums_stride] = lower;
    });
  }

  // Calls f(i, row, column in the slice, whether that is in it) for this thread's quads.
  template <class F> DK_INLINE void each_quad(F f) const {
#pragma unroll
    for (int i = 0; i < quads; i++) {
      constexpr u32 together = 4 / sizeof(T);
      const u32 quad = i * threads + threadIdx.x;
      const int column = (quad / (together * C::rows) * together + quad % together) * 4;
      f(i, quad / together % C::rows, column, column < count);
    }
  }

  // Sends this thread's i-th quad to every block.
  DK_INLINE void send(int i, const Quad<float> &q) const {
    T *place = States<T, C::rows, S::state>::at(0, first) + 4 * (i * threads + threadIdx.x);
    u32 r[sizeof(T)];
#pragma unroll
    for (int j = 0; j < sizeof(T); j++) {
      if constexpr (sizeof(T) == 2)
        r[j] = T::pair(q[2 * j], q[2 * j + 1]);
      else
        r[j] = __float_as_uint(q[j]);
    }
#pragma unroll
    for (int rank = 0; rank < C::cluster; rank++)
      send_to_block(place, r, tally(), rank);
  }
  // A block sends only after it has read the other side, so no state is overwritten too soon.
  DK_INLINE void receive() {
    if (threadIdx.x == 0)
      expect_bytes(tally(), C::rows * S::n * sizeof(T));
    await_bytes(tally(), round++);
  }

  template <class Half, class Other>
  DK_INLINE void draw(const Frame<Plan> &frame, int row0, Other &other) const {
    Draw<Plan, typename Half::Epilogue> draw(frame);
    typename decltype(draw)::Fetched fetched[quads];
    each_quad([&](int i, int row, int column, bool inside) {
      if (inside)
        fetched[i] = draw.prefetch(row0 + row, first + column);
    });
    if (!Half::opens || frame.turn)
      other.receive();
    multiply();
    __syncthreads();
    each_quad([&](int i, int row, int column, bool inside) {
      if (!inside)
        return;
      Quad<float> q = {};
#pragma unroll
      for (int part = 0; part < parts; part++)
        q += load(sums(part, row) + column);
      q = draw.apply(row0 + row, first + column, q, fetched[i]);
      if constexpr (!Half::closes)
        send(i, as_operand<Precision>(q));
    });
  }
};

template <class Plan, class C> struct Sweeps {
  using T = typename Plan::Precision::Operand;
  using Visible = SideSlice<Plan, C, typename C::Visible>;
  using Hidden = SideSlice<Plan, C, typename C::Hidden>;

  Visible visible;
  Hidden hidden;

  template <class Half> DK_INLINE void half_sweep(const Frame<Plan> &frame, int row0) {
    if constexpr (Half::Epilogue::Side::hidden)
      hidden.template draw<Half>(frame, row0, visible);
    else
      visible.template draw<Half>(frame, row0, hidden);
  }
  template <class... Halves>
  DK_INLINE void repeat(Frame<Plan> frame, int row0, int count, List<Halves...>) {
#pragma unroll 1
    for (frame.turn = 0; frame.turn < count; frame.turn++)
      (half_sweep<Halves>(frame, row0), ...);
  }

  template <class... Runs> DK_INLINE void run(const Frame<Plan> &frame, int row0, List<Runs...>) {
    using Start = typename C::Start;

    const T *weights = frame.template view<typename C::Weights>();
    if (threadIdx.x < 2)
      open_tally(Visible::tally() + threadIdx.x);
    arrive_at_cluster();
    if constexpr (!C::Weights::early)
      await_previous_kernel();
    visible.request_held(weights), hidden.request_held(weights);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    visible.hold(), hidden.hold();
    __syncthreads();
    visible.request_rest(weights), hidden.request_rest(weights);
    if constexpr (C::Weights::early)
      await_previous_kernel();
    States<T, C::rows, C::start_place>::template request<C::start_width>(
        frame.template view<Start>(row0), Start::ld);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    await_cluster();
    (repeat(frame, row0, Runs::count, typename Runs::Halves{}), ...);
    // No block leaves while what it sent may be on its way.
    arrive_at_cluster();
    await_cluster();
  }

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const int rank = block % C::cluster;
    Sweeps sweeps{Visible(rank), Hidden(rank)};
    sweeps.run(frame, block / C::cluster * C::rows, typename C::Runs{});
  }
};

} // namespace dk
