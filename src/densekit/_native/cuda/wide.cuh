// A wide layer's forward pass over many rows, by Hopper's warp groups, for predictions.
//
// A block takes 128 rows through `C::passes` tiles of the units. The weights come in packets of 16
// inputs, which the two blocks of a cluster fetch half each for both, since the L2 cache could not
// feed them apart. A tile's last packet has its biases and, if the job `folds`, its part of a
// narrow last layer. That layer is then applied to the sums in registers, and they are never
// written.
#pragma once
#include "cuda/epilogues.cuh"
#include "cuda/panels.cuh"

namespace dk {

template <class C> struct Packets {
  static constexpr int depth = 16, count = C::k / depth + 1, floats = (depth + 1) * C::tile;

  // A lane reads four neighbouring inputs at once, which stand at these places in two products.
  static DK_INLINE int input_at(int place) { return place % 4 * 4 + place / 4; }
};

// Lays the parameters out in packets, with a thread for each float.
template <class Plan, class C> struct Pack {
  using W = typename C::Packing;
  using P = Packets<W>;

  static DK_INLINE float value(const float *parameters, int pass, int packet, int at) {
    const int first = pass * W::tile, body = P::depth * W::tile;
    if (const int unit = first + at - body; at >= body)
      return unit < W::n ? parameters[W::biases + unit] : 0;
    const int eight = first + at / 128 * 8;
    float weight = 0;
    if (eight < W::n && packet + 1 < P::count) { // as `panel_offset` has them
      const int input = packet * P::depth + P::input_at(at % 128 / 32 * 4 + at % 4);
      weight = parameters[W::weights + input * i64(W::n) + eight + at % 32 / 4];
    } else if (eight < W::n && W::folds) { // each lane's fragments for 16 outputs
      const int unit = eight + at % 16 / 4 * 2 + at % 2, output = at % 128 / 16 + at % 4 / 2 * 8;
      weight = parameters[W::last_weights + unit * 16 + output];
    }
    return __uint_as_float(round_to_tf32(weight));
  }

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    await_previous_kernel();
    const i64 at = i64(block) * threads + threadIdx.x;
    if (const int packet = at / P::floats; packet < W::passes * P::count)
      frame.template at<float>(W::packets)[at] =
          value(frame.parameters, packet / P::count, packet % P::count, at % P::floats);
  }
};

// Fetches packets and rows into a ring of stages, ahead of the products.
template <class Plan, class C> struct WideFeed {
  using W = typename C::Packing;
  using P = Packets<W>;
  static constexpr int row_floats = 8 * threads,
                       stage_floats = row_floats + ceil_div(P::floats, 32) * 32;

  const Frame<Plan> &frame;
  int top;                   // the first of the block's rows that are being fetched
  int packet = 0, stage = 0; // the next to be fetched, and to be filled
  const float *rows[2];

  static DK_INLINE u64 *tally(int stage) {
    return reinterpret_cast<u64 *>(shared_memory()) + stage;
  }
  static DK_INLINE float *own_inputs(int stage, int half) {
    return reinterpret_cast<float *>(shared_memory() + C::ring) + stage * stage_floats +
           4 * (half * threads + threadIdx.x);
  }
  static DK_INLINE float *packet_in(int stage) {
    return reinterpret_cast<float *>(shared_memory() + C::ring) + stage * stage_floats + row_floats;
  }
  static DK_INLINE int own_row(int half) { return 16 * warp() + 8 * half + lane() / 4; }

  DK_INLINE void find_rows() {
#pragma unroll
    for (int half = 0; half < 2; half++)
      if constexpr (C::has_input) {
        rows[half] = frame.template view<typename C::Input>(top + own_row(half));
      } else {
        const Data &data = frame.task().data;
        const int index = larger(frame.indices()[top + own_row(half)], 0);
        rows[half] = static_cast<const float *>(data.values) + index * data.row_stride;
      }
  }

  // `stop` is where the batch's rows end, rounded up to a cluster's.
  DK_INLINE void request(int stop) {
    if (top < stop) {
      if (packet == 0)
        find_rows();
      if (threadIdx.x == 0) {
        const int half = blockIdx.x % 2 * (P::floats / 2);
        const float *from = frame.template at<float>(W::packets) + packet * i64(P::floats);
        expect_bytes(tally(stage), 4 * P::floats);
        copy_to_both(packet_in(stage) + half, from + half, 2 * P::floats, tally(stage));
      }
      const int column = packet % P::count * P::depth + lane() % 4 * 4;
#pragma unroll
      for (int half = 0; half < 2; half++)
        if (column < C::width)
          copy_async_16_and_prefetch(own_inputs(stage, half), rows[half] + column);
        else if (C::width < W::k)
          store(own_inputs(stage, half), Quad<float>{});
      stage = stage + 1 < C::stages ? stage + 1 : 0;
      if (++packet == W::passes * P::count)
        packet = 0, top += 128 * C::blocks;
    }
    commit_copies();
  }
};

template <class Plan, class C> struct Wide {
  using W = typename C::Packing;
  using P = Packets<W>;
  using Feed = WideFeed<Plan, C>;
  using Sums = WarpTile<Tf32, 16, W::tile>;
  static constexpr int squares = W::tile / 8;

  static DK_INLINE void start_products(Sums &tile, const float *packet, const Quad<float> &upper,
                                       const Quad<float> &lower) {
    u32 r[2][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      r[i / 2][i % 2 * 2] = round_to_tf32(upper[i]);
      r[i / 2][i % 2 * 2 + 1] = round_to_tf32(lower[i]);
    }
    const u32 described = describe(packet);
    begin_group_mmas();
#pragma unroll
    for (int i = 0; i < 2; i++)
      issue<squares, P::depth>(reinterpret_cast<Quad<float> *>(tile.sums), r[i],
                               described + 16 * i);
    commit_group_mmas();
  }

  static DK_INLINE void fold(const Frame<Plan> &frame, const Sums &tile, const float *packet,
                             int top, int pass) {
    using Activation = typename C::Epilogue::Activation;
    float scores[2][4] = {};
#pragma unroll
    for (int j = 0; j < squares; j++) {
      const float *biases = packet + P::depth * W::tile + 8 * j + lane() % 4 * 2;
      const Quad<float> weights = load(packet + 128 * j + 4 * lane());
      u32 a[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        a[i % 2 * 2 + i / 2] = round_to_tf32(Activation::value(tile.sums[0][j][i] + biases[i % 2]));
#pragma unroll
      for (int i = 0; i < 2; i++)
        mma_tf32(scores[i], a,
                 {__float_as_uint(weights[2 * i]), __float_as_uint(weights[2 * i + 1])});
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int column = i / 4 * 8 + lane() % 4 * 2 + i % 2;
      float *score =
          frame.template view<typename C::Scores>(top + Feed::own_row(i % 4 / 2), column);
      *score = scores[i / 4][i % 4] + (pass ? *score : frame.parameters[C::last_biases + column]);
    }
  }

  static DK_INLINE void write(const Frame<Plan> &frame, const Sums &tile, const float *packet,
                              int top, int pass) {
    const EpilogueOf<Plan, C> epilogue(frame);
    tile.each_quad([&](int row, int column, const Quad<float> &sum) {
      if (W::passes * W::tile == W::n || pass * W::tile + column < W::n)
        epilogue.apply(top + 16 * warp() + row, pass * W::tile + column, sum,
                       load(packet + P::depth * W::tile + column));
    });
  }

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const int stop = ceil_div(frame.step().rows, 256) * 256;
    if (threadIdx.x < C::stages)
      open_tally(Feed::tally(threadIdx.x));
    arrive_at_cluster();
    await_previous_kernel();
    await_cluster();
    Feed feed{frame, 128 * block};
#pragma unroll 1
    for (int stage = 1; stage < C::stages; stage++)
      feed.request(stop);
    int stage = 0, round = 0;
    // The products of one stage run until the next has been read. It is filled again once both
    // blocks have then arrived.
    const auto take = [&](Sums &tile, auto use) {
      await_bytes(Feed::tally(stage), round);
      await_copies<C::stages - 2>();
      const Quad<float> upper = load(Feed::own_inputs(stage, 0));
      const Quad<float> lower = load(Feed::own_inputs(stage, 1));
      await_group_mmas<0>();
      pin(reinterpret_cast<float (&)[4 * squares]>(tile.sums));
      arrive_at_cluster();
      use(Feed::packet_in(stage), upper, lower);
      await_cluster();
      feed.request(stop);
      if (++stage == C::stages)
        stage = 0, round++;
    };
#pragma unroll 1
    for (int top = 128 * block; top < stop; top += 128 * C::blocks)
#pragma unroll 1
      for (int pass = 0; pass < W::passes; pass++) {
        Sums tile;
#pragma unroll 1
        for (int packet = 1; packet < P::count; packet++)
          take(tile, [&](const auto &...given) {
            // In step, both groups would leave the tensor cores idle while they fetch.
            const int group = warp() / 4;
            if (group || packet > 1)
              await_turn(group);
            start_products(tile, given...);
            if (!group || packet + 1 < P::count)
              give_turn(1 - group);
          });
        take(tile, [&](const float *packet, const auto &...) {
          // An input that is not finite spoils all of its row's sums.
          if (const float *sums = tile.sums[0][0]; !C::has_input && sums[0] * 0 + sums[2] * 0 != 0)
            *frame.template at<int>(C::doubt) = 1;
          if constexpr (W::folds)
            fold(frame, tile, packet, top, pass);
          else
            write(frame, tile, packet, top, pass);
        });
      }
  }
};

} // namespace dk
