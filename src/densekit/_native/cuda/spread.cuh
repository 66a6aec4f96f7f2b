// Many steps of one network with one wide hidden layer, whose weights stay spread over the GPU.
//
// Each cluster has some of the hidden units, and each of its blocks has their weights from a slice
// of the inputs, with the optimizer's slots in registers. A block sends its sums to the blocks that
// own their rows, and gets every row's deltas back: spread_rows.cuh does what lies between.
//
// No exchange needs a barrier. A block sends only after it has received something that the other
// sent when it had done with the memory.
#pragma once
#include "cuda/spread_rows.cuh"

namespace dk {

// Gathers every step's batch ahead of `SpreadLayer`, so that one copy brings a block its slice.
template <class Plan, class C> struct Stock {
  static DK_INLINE void run(const Frame<Plan> &graph, int block) {
    using Reading = typename C::Reading;
    const int slot = block / C::blocks;
    float *batch = graph.template at<float>(C::batches) + slot * i64(C::batch_floats);
    Gather<Plan, Reading>::fill(graph.later(slot), block % C::blocks, [&](int row, int column) {
      return batch + (column / C::k * Plan::rows + row) * (C::k + 4) + column % C::k;
    });
    for (int at = block * threads + threadIdx.x; at < C::board_quads; at += gridDim.x * threads)
      graph.template at<Quad<float>>(C::board)[at] = {};
  }
};

template <class Plan, class C> struct SpreadLayer {
  using Optimizer = typename C::Optimizer;
  using Net = SpreadCluster<C>;
  static constexpr int slots = Optimizer::slots, squares = C::units / 8, stride = C::k + 4;
  static constexpr int tiles = ceil_div(Net::ranks * C::own, 16 * warps);
  using Inputs = u32[Plan::rows / 8][4];

  const Frame<Plan> &graph;
  const Net net;
  Quad<float> kept[squares][slots];

  // The first of this thread's two inputs. Past the last, it works on those, and stores nothing.
  static DK_INLINE bool inside() { return 16 * warp() + lane() / 4 * 2 < C::k; }
  static DK_INLINE int own_input() { return smaller(16 * warp() + lane() / 4 * 2, C::k - 2); }
  static DK_INLINE Squares<C::k> weights() {
    return {on_chip(C::weights), lane() % 4 * 2, own_input()};
  }

  template <bool inward> DK_INLINE void move() {
    const int input = net.rank * C::k + own_input();
#pragma unroll
    for (int j = 0; j < squares; j++) {
      const int unit = net.first_unit + 8 * j + lane() % 4 * 2;
      const bool stored = inside() && input < C::fan_in && unit < C::fan_out;
#pragma unroll
      for (int part = 0; part <= slots; part++) {
        float *home = graph.state(part) + C::stored_weights + input * C::fan_out + unit;
        Quad<float> q;
        if (!inward)
          q = part ? kept[j][part - 1] : transposed(weights().get(8 * j, 0));
        move_square<Tf32, inward>(q, home, C::fan_out, stored, part == 0);
        if (inward && part)
          kept[j][part - 1] = q;
        else if (inward && inside())
          weights().put(8 * j, 0, transposed(q));
      }
    }
  }

  DK_INLINE void request_batch(int slot) const {
    constexpr int floats = Plan::rows * stride;
    if (threadIdx.x == threads - 32 && slot < graph.count) {
      const float *batch = graph.template at<float>(C::batches) + slot * i64(Net::ranks * floats);
      expect_bytes(Net::tally(Net::batch), 4 * floats);
      copy_in_bulk(on_chip(C::batch), batch + net.rank * floats, 4 * floats,
                   Net::tally(Net::batch));
    }
  }

  DK_INLINE void forward() const {
    Quad<float> c[tiles][squares] = {};
    u32 r[tiles][C::k / 8][4];
    const u32 described = describe(on_chip(C::weights));
    pin(reinterpret_cast<float (&)[4 * tiles * squares]>(c));
#pragma unroll
    for (int tile = 0; tile < tiles; tile++) {
      // A thread's square has two neighbouring places, which one block owns.
      const int top = smaller(16 * (tile * warps + warp()), Plan::rows - 16);
      const int row = top + row_at(lane() % 8 * 2 + lane() / 8 % 2);
#pragma unroll
      for (int i = 0; i < C::k / 8; i++)
        load_matrices(r[tile][i], on_chip(C::batch) + row * stride + 8 * i + lane() / 16 * 4);
      begin_group_mmas();
#pragma unroll
      for (int i = 0; i < C::k / 8; i++)
        issue<squares, C::k>(c[tile], r[tile][i], described + 16 * i);
      commit_group_mmas();
    }
    await_group_mmas<0>();
    pin(reinterpret_cast<float (&)[4 * tiles * squares]>(c));
#pragma unroll
    for (int tile = 0; tile < tiles; tile++)
      if (const int place = 16 * (tile * warps + warp()) + lane() / 4 * 2;
          place < Net::ranks * C::own) {
        float *inbox = Net::inbox(net.rank, place % C::own / 4) + lane() % 8 * 4;
#pragma unroll
        for (int j = 0; j < squares; j++)
          send_quad(inbox + 32 * j, c[tile][j], Net::tally(Net::sums), place / C::own);
      }
  }

  // Takes the gradient's left operand into registers, which frees the batch's memory for the next.
  static DK_INLINE void keep(Inputs &r) {
    struct alignas(8) Pair {
      u32 left, right;
    };
#pragma unroll
    for (int i = 0; i < Plan::rows / 4; i++) {
      const int row = i / 4 * 16 + row_at(i % 4 * 4 + lane() % 4);
      const Pair pair = *reinterpret_cast<Pair *>(on_chip(C::batch) + row * stride + own_input());
      r[i / 2][i % 2 * 2] = pair.left, r[i / 2][i % 2 * 2 + 1] = pair.right;
    }
  }

  // Returns the sum of the squares of this thread's weights, before the step.
  DK_INLINE float descend(const Inputs &r, const Rates<float> &rates) {
    Quad<float> sums[squares] = {};
    const u32 described = describe(on_chip(C::deltas));
    show_to_tensor_cores();
    pin(reinterpret_cast<float (&)[4 * squares]>(sums));
    begin_group_mmas();
#pragma unroll
    for (int i = 0; i < Plan::rows / 8; i++)
      issue<squares, Net::ranks * C::own>(sums, r[i], described + 16 * i);
    commit_group_mmas();
    await_group_mmas<0>();
    pin(reinterpret_cast<float (&)[4 * squares]>(sums));
    if (!inside())
      return 0;
    float total = 0;
    Quad<float> w[squares];
#pragma unroll
    for (int j = 0; j < squares; j++)
      w[j] = transposed(weights().get(8 * j, 0));
#pragma unroll
    for (int j = 0; j < squares; j++) {
      total += update_square<Tf32, Optimizer>(w[j], sums[j], kept[j], rates);
      weights().put(8 * j, 0, transposed(w[j]));
    }
    return total;
  }

  DK_INLINE void run() {
    const SpreadTop<Plan, C> top{graph, net};
    SpreadRows<Plan, C> rows{graph, net};
    request_batch(0);
    move<true>();
    top.template move<true>();
    rows.expect(0);
    await_cluster();
    float penalty = 0;
    const auto report = [&](int slot) {
      const float total = warp_sum(penalty);
      if (lane() == 0)
        graph.later(slot).penalties()[blockIdx.x * warps + warp()] = total;
    };
#pragma unroll 1
    for (int slot = 0; slot < graph.count; slot++) {
      const Frame<Plan> frame = graph.later(slot);
      show_to_tensor_cores();
      __syncthreads();
      Net::expect_step();
      await_bytes(Net::tally(Net::batch), slot);
      forward();
      Inputs inputs;
      keep(inputs);
      __syncthreads();
      request_batch(slot + 1);
      rows.pass(slot, [&] {
        if (slot)
          report(slot - 1);
      });
      const Rates<float> rates = frame.step().rates;
      __syncthreads();
      top.send_gradient();
      await_bytes(Net::tally(Net::deltas), slot);
      const float own = descend(inputs, rates);
      await_bytes(Net::tally(Net::gradients), slot);
      penalty = alpha_penalty(own + top.descend(rates), rates);
    }
    report(graph.count - 1);
    arrive_at_cluster();
    move<false>();
    top.template move<false>();
    await_cluster();
  }

  static DK_INLINE void run(const Frame<Plan> &graph, int block) {
    await_previous_kernel();
    SpreadLayer{graph, Net(block)}.run();
  }
};

} // namespace dk
