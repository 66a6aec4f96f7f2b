// A spread network's cluster, and its small parameters: the output layer's and the hidden biases.
#pragma once
#include "cuda/frame.cuh"
#include "cuda/panels.cuh"

namespace dk {

template <class C> struct SpreadCluster {
  static constexpr int ranks = C::ranks;
  enum Tally { batch, sums, deltas, gradients };
  // A block has a line for each row that it owns. These are the columns at which a line has its
  // outputs, their deltas, the scores, their deltas, and a 1.
  static constexpr int outputs_at = 0, deltas_at = C::units, scores_at = 2 * C::units,
                       errors_at = scores_at + 16, one_at = errors_at + 16, stride = one_at + 4;

  const int rank, index, first_unit;

  DK_INLINE explicit SpreadCluster(int block)
      : rank(block % ranks), index(block / ranks), first_unit(index * C::units) {
    if (threadIdx.x == threads - 32)
      for (int which = batch; which <= gradients; which++)
        open_tally(tally(which));
    arrive_at_cluster();
  }

  static DK_INLINE u64 *tally(int which) {
    return reinterpret_cast<u64 *>(on_chip(C::tallies)) + which;
  }
  static DK_INLINE void expect_step() {
    if (threadIdx.x == threads - 32) {
      expect_bytes(tally(sums), 4 * ranks * C::own * C::units);
      expect_bytes(tally(deltas), 4 * ranks * C::own * C::units);
      expect_bytes(tally(gradients), 16 * ranks * C::top_quads);
    }
  }

  static DK_INLINE float *line(int own_row) { return on_chip(C::lines) + own_row * stride; }
  // One block's part of the sums of a warp's four rows, in squares.
  static DK_INLINE float *inbox(int from, int warp) {
    return on_chip(C::inbox) + (from * C::own + 4 * warp) * C::units;
  }
};

// Every block of a cluster keeps a copy of these, and makes the same update, a quad to a thread.
template <class Plan, class C> struct SpreadTop {
  using Optimizer = typename C::Optimizer;
  using Net = SpreadCluster<C>;
  static constexpr int slots = Optimizer::slots, per_line = C::units / 4, stride = C::units + 4;
  static constexpr int classes = C::Head::width;

  // A line of weights for each of 16 outputs, then the hidden biases, then the outputs'.
  static DK_INLINE float *weights(int output) { return on_chip(C::top) + output * stride; }
  static DK_INLINE float *hidden_biases() { return weights(16); }
  static DK_INLINE float *output_biases() { return weights(17); }

  struct Item {
    int index, output, column;

    DK_INLINE bool is_weight() const { return output < classes; }
    DK_INLINE bool is_hidden() const { return output <= classes; }
    DK_INLINE float *part(int which) const {
      if (which)
        return on_chip(C::top_slots) + 4 * ((which - 1) * C::top_quads + index);
      return weights(is_weight() ? output : is_hidden() ? 16 : 17) + column;
    }
    DK_INLINE float *gradient(int from) const {
      return on_chip(C::top_inbox) + 4 * (from * C::top_quads + index);
    }
  };

  const Frame<Plan> &graph;
  const Net &net;

  // The last warps have the least else to do.
  template <class F> static DK_INLINE void each(F f) {
#pragma unroll
    for (int first = 0; first < C::top_quads; first += threads)
      if (const int index = first + (threadIdx.x ^ threads - 32); index < C::top_quads) {
        const int output = smaller(index / per_line, classes + 1);
        f(Item{index, output, 4 * (index - output * per_line)});
      }
  }

  template <bool inward> DK_INLINE void move() const {
    if (inward) {
      for (int at = classes * stride + threadIdx.x; at < 16 * stride; at += threads)
        weights(0)[at] = 0;
      if (threadIdx.x < C::own)
        Net::line(threadIdx.x)[Net::one_at] = 1;
    }
    each([&](const Item &item) {
      const int unit = net.first_unit + item.column, step = item.is_weight() ? 16 : 1;
      const i64 at = item.is_weight()   ? C::stored_top + unit * 16 + item.output
                     : item.is_hidden() ? C::stored_biases + unit
                                        : C::stored_top_biases + item.column;
      const bool stored = !item.is_hidden() || unit < C::fan_out;
      const bool owned = net.rank == 0 && (item.is_hidden() || net.index == 0);
#pragma unroll
      for (int part = 0; part <= slots; part++) {
        Quad<float> q = inward ? Quad<float>{} : load(item.part(part));
#pragma unroll
        for (int i = 0; i < 4; i++)
          if (inward && stored)
            q[i] = graph.state(part)[at + i * step];
          else if (stored && owned)
            graph.state(part)[at + i * step] = q[i];
        if (inward)
          store(item.part(part), q);
      }
    });
  }

  // Sends every block the gradient for this one's rows.
  DK_INLINE void send_gradient() const {
    each([&](const Item &item) {
      const int left = item.is_weight() ? Net::errors_at + item.output : Net::one_at;
      const int right = item.column + (item.is_weight()   ? Net::outputs_at
                                       : item.is_hidden() ? Net::deltas_at
                                                          : Net::errors_at);
      Quad<float> sum = {};
#pragma unroll
      for (int row = 0; row < C::own; row++)
        sum.add(Net::line(row)[left], load(Net::line(row) + right));
#pragma unroll
      for (int turn = 0; turn < Net::ranks; turn++)
        send_quad(item.gradient(net.rank), sum, Net::tally(Net::gradients),
                  (net.rank + turn) % Net::ranks);
    });
  }

  // Returns this thread's part of the sum of the weights' squares, before the step.
  DK_INLINE float descend(const Rates<float> &rates) const {
    float total = 0;
    each([&](const Item &item) {
      Quad<float> sum = load(item.gradient(0)), w = load(item.part(0)), kept[slots];
#pragma unroll
      for (int from = 1; from < Net::ranks; from++)
        sum += load(item.gradient(from));
#pragma unroll
      for (int s = 0; s < slots; s++)
        kept[s] = load(item.part(1 + s));
      Rates<float> own = rates;
      if (!item.is_weight() && !C::decays_biases)
        own.alpha = 0, own.decay = 1;
      const float squares = update_square<Float32, Optimizer>(w, sum, kept, own);
      total += item.is_weight() && net.rank == 0 ? squares : 0;
      store(item.part(0), w);
#pragma unroll
      for (int s = 0; s < slots; s++)
        store(item.part(1 + s), kept[s]);
    });
    return total;
  }
};

} // namespace dk
