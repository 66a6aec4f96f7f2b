// How the blocks of a resident model's cluster add up their parts of the first layer's sums.
//
// Each square has an owner, which is sent the others' parts and sends back the total. A warp deals
// only with the same warp of the other blocks. Pushing so takes half the traffic of every block
// reading every part, and no fence.
#pragma once
#include "cuda/resident_model.cuh"

namespace dk {

template <class C> struct ResidentCluster {
  static constexpr int others = C::blocks - 1, square_floats = 4 * 32;

  const int rank;
  int round = 0;

  static DK_INLINE u64 *tallies() {
    return reinterpret_cast<u64 *>(on_chip(C::tallies)) + 2 * warp();
  }

  DK_INLINE explicit ResidentCluster(int rank) : rank(rank) {
    if constexpr (others > 0)
      if (lane() < 2)
        open_tally(tallies() + lane());
    invite();
  }

  // Says that this block has done with the memory that the next round will write.
  static DK_INLINE void invite() {
    if constexpr (others > 0)
      arrive_at_cluster();
  }
  static DK_INLINE void leave() {
    if constexpr (others > 0)
      await_cluster();
  }

  DK_INLINE void receive(u64 *tally, int squares) const {
    if (lane() == 0)
      expect_bytes(tally, 4 * square_floats * squares);
    await_bytes(tally, round);
  }

  // Leaves out the warps past the chunk's `rows`, which have no deltas.
  template <class L, class S> DK_INLINE void add_up(Quad<float> (&c)[S::squares], int rows) {
    constexpr int most = ceil_div(S::squares, C::blocks);
    const int top = warp() % 4 * 16, live = top < rows ? S::squares : 0;
    const int owned = (live + others - rank) / C::blocks;
    float *parts = on_chip(C::exchange) + warp() * most * others * square_floats + 4 * lane();
    // A total comes to where the warp will write that square's outputs.
    float *totals =
        on_chip(L::output) + 4 * lane() + panel_offset<chunk_rows>(S::first_column(), top);
    await_cluster();
#pragma unroll
    for (int j = 0; j < S::squares; j++)
      if (const int owner = j % C::blocks; j < live && owner != rank)
        send_quad(parts + (j / C::blocks * others + rank - (rank > owner)) * square_floats, c[j],
                  tallies(), owner);
    receive(tallies(), owned * others);
#pragma unroll
    for (int j = 0; j < S::squares; j++)
      if (j < live && j % C::blocks == rank) {
#pragma unroll
        for (int other = 0; other < others; other++)
          c[j] += load(parts + (j / C::blocks * others + other) * square_floats);
#pragma unroll
        for (int other = 1; other <= others; other++)
          send_quad(totals + 8 * chunk_rows * j, c[j], tallies() + 1, (j + other) % C::blocks);
      }
    receive(tallies() + 1, live - owned);
#pragma unroll
    for (int j = 0; j < S::squares; j++)
      if (j < live && j % C::blocks != rank)
        c[j] = load(totals + 8 * chunk_rows * j);
    __syncwarp();
    round++;
  }
};

} // namespace dk
