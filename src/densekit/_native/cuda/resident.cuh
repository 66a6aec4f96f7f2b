// Many steps of one model in one block, or one cluster, whose shared memory keeps the weights.
//
// A batch passes through in chunks of 64 rows, with a barrier after each layer. A cluster's blocks
// divide the first layer's inputs among them. They add up that layer's sums, and from there on all
// make the same bits, with no further exchange.
#pragma once
#include "cuda/resident_cluster.cuh"
#include "cuda/resident_rows.cuh"
#include "math/activations.h"

namespace dk {

template <class Plan, class C> struct Resident {
  using Precision = typename Plan::Precision;
  using Model = ResidentModel<Plan, C>;
  using Input = ChunkInput<Plan, typename C::Input>;
  using Head = ChunkLoss<Plan, C, typename C::Last>;
  using Cluster = ResidentCluster<C>;

  static DK_INLINE void publish() {
    if constexpr (C::by_groups)
      show_to_tensor_cores();
    __syncthreads();
  }

  template <class L> static DK_INLINE float *slopes(const Frame<Plan> &frame, int rank) {
    return L::slopes_on_chip ? on_chip(L::slopes)
                             : frame.template at<float>(L::slopes) + rank * chunk_rows * L::n;
  }

  // The dropout factors of a square of two units and two rows. Two lanes share each row's draws.
  static DK_INLINE Quad<float> factors(const Dropout<float> &dropout, int unit, int row) {
    const bool odd = unit & 2;
    const Words draws = dropout.draws(row + odd, unit / 4);
    Quad<float> q;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 own = odd ? draws.at[2 + i] : draws.at[i];
      const u32 other = __shfl_xor_sync(~0u, odd ? draws.at[i] : draws.at[2 + i], 4);
      q[2 * i] = dropout.factor(odd ? other : own);
      q[2 * i + 1] = dropout.factor(odd ? own : other);
    }
    return q;
  }

  // Few scores are made by the warp that takes their loss, with no barrier between.
  template <class L> static constexpr bool is_narrow = L::is_last && L::n <= 16;

  static DK_INLINE float activated(Relu, float z) { return rectified(z); }
  template <class Activation> static DK_INLINE float activated(Activation, float z) {
    return Activation::value(z);
  }

  template <class L>
  static DK_INLINE void forward(const Frame<Plan> &frame, int start, Cluster &cluster) {
    const int rank = cluster.rank;
    using S = typename Choice<is_narrow<L>, NarrowShare<L::n>, Share<L::n, chunk_rows>>::type;
    using Activation = typename L::Activation;
    constexpr bool exchanges = L::is_first && C::blocks > 1;
    static_assert(!exchanges || S::tiles == 1, "a cluster exchanges one tile");
    Dropout<float> dropout;
    if constexpr (L::site >= 0)
      dropout = frame.dropout(L::site);
#pragma unroll 1
    for (int tile = 0; tile < S::tiles; tile++) {
      const int unit = S::safe_line(tile);
      const float *biases = on_chip(L::biases) + unit;
      Quad<float> start_from = {{biases[0], biases[0], biases[1], biases[1]}};
      if (exchanges && rank)
        start_from = {};
      Quad<float> c[S::squares];
#pragma unroll
      for (int j = 0; j < S::squares; j++)
        c[j] = start_from;
      multiply_panels<Precision, C::by_groups && !is_narrow<L>, S::squares, L::n, L::k>(
          c, on_chip(L::weights), unit, on_chip(L::input), S::first_column());
      if constexpr (exchanges)
        cluster.template add_up<L, S>(c, Plan::rows - start);
      const Squares<L::n> outputs(on_chip(L::output), S::column(), unit);
#pragma unroll
      for (int j = 0; j < S::squares; j++) {
        Quad<float> factor = {{1, 1, 1, 1}}, out, slope;
        if constexpr (L::site >= 0)
          factor = factors(dropout, S::line(tile), start + S::column() + 8 * j);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float z = c[j][i], value = activated(Activation{}, z);
          // Padding stays zero, so that the padded weights above it get no gradient.
          const bool real = L::width == L::n || unit + i / 2 < L::width;
          out[i] = real ? value * factor[i] : 0;
          slope[i] = Activation::slope(Activation::slope_from_output ? value : z) * factor[i];
        }
        if (!S::inside(tile))
          continue;
        outputs.put(8 * j, 0, transposed(L::is_last ? out : as_operand<Precision>(out)));
        if constexpr (L::slopes >= 0)
          Squares<L::n>(slopes<L>(frame, rank), S::column(), unit).put(8 * j, 0, transposed(slope));
      }
    }
  }

  // The deltas of `Below`, from those of `L`, `squares` at a time from the thread's square `done`.
  template <class L, class Below, int done = 0>
  static DK_INLINE void backward(const Frame<Plan> &frame, int rank) {
    using S = Share<chunk_rows, L::k>;
    constexpr int squares = S::squares - done < 8 ? S::squares - done : 8;
    constexpr bool stored = Below::slopes >= 0;
    Quad<float> c[squares] = {};
    multiply_panels<Precision, C::by_groups, squares, chunk_rows, L::n>(
        c, on_chip(L::delta), S::line(0), on_chip(L::weights), S::first_column() + 8 * done);
    const Squares<L::k> gates(stored ? slopes<Below>(frame, rank) : on_chip(L::input), S::line(0),
                              S::column());
#pragma unroll
    for (int j = 0; j < squares; j++) {
      const Quad<float> gate = gates.get(0, 8 * (done + j));
#pragma unroll
      for (int i = 0; i < 4; i++)
        c[j][i] *= stored ? gate[i] : Below::Activation::slope(gate[i]);
    }
    const Squares<chunk_rows> deltas(on_chip(Below::delta), S::column(), S::line(0));
#pragma unroll
    for (int j = 0; j < squares; j++)
      deltas.put(8 * (done + j), 0, transposed(as_operand<Precision>(c[j])));
    if constexpr (done + squares < S::squares)
      backward<L, Below, done + squares>(frame, rank);
  }

  // Up from `L` and down again, as far as its deltas. `at_top` makes the last layer's.
  template <class L, class... Above, class F>
  static DK_INLINE void pass(List<L, Above...>, Model &model, Cluster &cluster,
                             const Frame<Plan> &frame, int start, F at_top) {
    forward<L>(frame, start, cluster);
    if constexpr (sizeof...(Above) == 0) {
      is_narrow<L> ? __syncwarp() : __syncthreads();
      at_top();
    } else {
      using Next = decltype(first_of(List<Above...>{}));
      publish();
      pass(List<Above...>{}, model, cluster, frame, start, at_top);
      publish();
      backward<Next, L>(frame, model.rank);
      model.template accumulate<Next>();
    }
  }
  template <class L, class... Rest> static L first_of(List<L, Rest...>);

  template <class... Layers>
  static DK_INLINE void run(const Frame<Plan> &frame, int rank, List<Layers...> layers) {
    await_previous_kernel();
    static_assert(sizeof(Data) <= 4 * C::data_floats, "the data's record has no room");
    Data &data = *reinterpret_cast<Data *>(on_chip(C::data));
    if (threadIdx.x == 0)
      data = frame.task().data;
    Model model{frame, rank};
    (model.template move<Layers, true>(), ...);
    Cluster cluster(rank);
    __syncthreads();

    const auto index_at = [&](int slot, int start) {
      const int row = start + chunk_row();
      return slot < frame.count && row < Plan::rows ? frame.later(slot).indices()[row] : -1;
    };
    const auto place = [&](Input &input, int slot, int start) {
      if (data.shift)
        input.template place<true>(frame.later(slot), start);
      else
        input.template place<false>(frame.later(slot), start);
    };
    const float smoothing = frame.step().label_smoothing;
    // Only the last batch can be short.
    const int full = frame.step().rows, last = frame.later(frame.count - 1).step().rows;
    int index = index_at(0, 0);
    Input first(data, index, rank);
    first.request();
    place(first, 0, 0);
    // Models that all updated at one moment would queue for the L2 cache, so they start apart.
    if (Plan::lane_bytes && frame.count >= 32)
      for (int turn = 0; turn < blockIdx.y % 8; turn++)
        pause(C::step_ns / 8);
    float loss = 0;
#pragma unroll 1
    for (int slot = 0, start = 0; slot < frame.count;) {
      const bool ends = start + chunk_rows >= (slot + 1 < frame.count ? full : last);
      const int next_slot = slot + ends, next_start = ends ? 0 : start + chunk_rows;
      publish(); // which would wait for the loads below, if it came after them
      const Head head(data, index);
      index = index_at(next_slot, next_start);
      Input next(data, index, rank);
      pass(layers, model, cluster, frame.later(slot), start, [&] {
        loss += head.apply(smoothing);
        next.prefetch();
      });
      publish();
      next.request();
      model.template accumulate<decltype(first_of(layers))>();
      __syncthreads();
      cluster.invite();
      if (next_slot < frame.count)
        place(next, next_slot, next_start);
      if (ends)
        model.step(layers, frame.later(slot), loss), loss = 0;
      slot = next_slot, start = next_start;
    }
    __syncthreads();
    (model.template move<Layers, false>(), ...);
    cluster.leave();
  }

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    run(frame, C::blocks > 1 ? block : 0, typename C::Layers{});
  }
};

} // namespace dk
