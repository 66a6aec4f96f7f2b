// Many steps of one model in one block, or one cluster, whose shared memory keeps the weights.
//
// A batch passes through in chunks of 64 rows, with a barrier after each layer. A cluster's blocks
// divide the first layer's inputs among them. They add up that layer's sums, and from there on all
// make the same bits, with no further exchange.
#pragma once
#include "cuda/resident_backward.cuh"
#include "cuda/resident_input.cuh"
#include "cuda/resident_loss.cuh"

namespace dk {

template <class Plan, class C> struct Resident {
  using Precision = typename Plan::Precision;
  using Model = ResidentModel<Plan, C>;
  using Rows = ChunkRows<C>;
  using Input = ChunkInput<Plan, typename C::Input, Rows>;
  using Head = ChunkLoss<Plan, C, typename C::Last>;
  using Cluster = ResidentCluster<C>;

  static DK_INLINE void publish() {
    if constexpr (C::by_groups)
      show_to_tensor_cores();
    __syncthreads();
  }

  // One chunk's way up from `L` and down again. That layer's gradient is then still being added up.
  // `at_top` makes the last layer's deltas, and `at_bottom` comes before the first's.
  template <class L, class... Rest, class F, class G>
  static DK_INLINE void pass(List<L, Rest...>, Model &model, Cluster &cluster,
                             const Frame<Plan> &frame, int start, F at_top, G at_bottom) {
    ResidentForward<Plan, C, L>{frame, cluster, start}.run();
    if constexpr (L::is_last || L::folds) {
      __syncthreads();
      at_top();
      publish();
    } else {
      publish();
      pass(List<Rest...>{}, model, cluster, frame, start, at_top, at_bottom);
      if constexpr (sizeof...(Rest) > 1)
        publish();
    }
    if constexpr (L::is_first)
      at_bottom();
    ResidentBackward<Plan, C, L> backward(model);
    if constexpr (L::is_last)
      backward.from_loss();
    else
      backward.template from<decltype(first_of(List<Rest...>{}))>();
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

    const float smoothing = frame.step().label_smoothing;
    // Only the last batch can be short.
    const int full = frame.step().rows, last = frame.later(frame.count - 1).step().rows;
    const auto after = [&](const Rows &rows) -> Rows {
      const bool ends = rows.start + chunk_rows >= (rows.slot + 1 < frame.count ? full : last);
      return {rows.slot + ends, ends ? 0 : rows.start + chunk_rows, !rows.side};
    };
    Rows rows = {};
    rows.request(frame), after(rows).request(frame);
    await_copies<0>();
    __syncwarp();
    Input first(data, rows, rank);
    first.request();
    first.place(frame);
    Head head(data, rows.index());
    // Models that all updated at one moment would queue for the L2 cache, so they start apart.
    if (Plan::lane_bytes && frame.count >= 32)
      for (int turn = 0; turn < blockIdx.y % 8; turn++)
        pause(C::step_ns / 8);
    float loss = 0;
#pragma unroll 1
    while (rows.slot < frame.count) {
      const Frame<Plan> now = frame.later(rows.slot);
      Input next(data, after(rows), rank);
      const bool ends = next.rows.slot > rows.slot;
      publish();
      next.prefetch();
      const auto at_top = [&] { loss += head.apply(smoothing); };
      // `publish` waits for loads, so all are made where the next is furthest off.
      const auto at_bottom = [&] {
        head = Head(data, next.rows.index());
        next.request();
        if (ends)
          Model::request_rates(now);
        after(next.rows).request(frame);
      };
      pass(layers, model, cluster, now, rows.start, at_top, at_bottom);
      model.settle();
      __syncthreads();
      cluster.invite();
      next.place(frame);
      await_copies<0>();
      rows = next.rows;
      if (ends)
        model.step(layers, now, loss), loss = 0;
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
