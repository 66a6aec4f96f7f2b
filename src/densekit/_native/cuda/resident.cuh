// Many steps of one model in one block, or one cluster, whose shared memory keeps the weights.
//
// A batch passes through in chunks of 64 rows, with a barrier after each layer. A cluster's blocks
// divide the first layer's inputs among them. They add up that layer's sums, and from there on all
// make the same bits, with no further exchange.
#pragma once
#include "cuda/resident_backward.cuh"
#include "cuda/resident_rows.cuh"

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

  // One chunk's way through the model.
  struct Pass {
    Model &model;
    Cluster &cluster;
    const Frame<Plan> frame;
    const int start;
    const Head &head;
    const float smoothing;
    float &loss;
    Input &next;

    DK_INLINE void take_loss() {
      __syncthreads();
      loss += head.apply(smoothing);
      publish();
    }

    // Up from `L` and down again. Its gradient is then still being added up.
    template <class L, class... Rest> DK_INLINE void through(List<L, Rest...>, float *input) {
      ResidentForward<Plan, C, L>{frame, cluster, input, start}.run();
      if constexpr (L::is_first)
        next.prefetch();
      if constexpr (L::is_last || L::folds) {
        take_loss();
      } else {
        publish();
        through(List<Rest...>{}, on_chip(L::output));
        if constexpr (sizeof...(Rest) > 1)
          publish();
      }
      if constexpr (L::is_first)
        next.request();
      ResidentBackward<Plan, C, L> backward(model, input);
      if constexpr (L::is_last)
        backward.from_loss();
      else
        backward.template from<decltype(first_of(List<Rest...>{}))>();
    }
  };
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
    Input first(data, frame, 0, rank);
    first.request();
    first.place(on_chip(C::panel));
    int index = first.index, panel = C::panel;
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
      Input next(data, frame.later(next_slot), next_start, rank);
      Pass{model, cluster, frame.later(slot), start, head, smoothing, loss, next}.through(
          layers, on_chip(panel));
      if constexpr (C::panel == C::other_panel) {
        model.settle();
        __syncthreads();
      }
      cluster.invite();
      index = next.index, panel ^= C::panel ^ C::other_panel;
      next.place(on_chip(panel));
      model.settle();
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
