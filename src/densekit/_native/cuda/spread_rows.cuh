// What a warp of a spread network does with its four rows, from their sums to their deltas.
//
// Only the scores cross between clusters. Each posts its part on a board in global memory and polls
// for the others', so all the clusters must be running at once.
#pragma once
#include "cuda/epilogues.cuh"
#include "cuda/gather.cuh"
#include "cuda/heads.cuh"
#include "cuda/spread_top.cuh"

namespace dk {

// The batch's row at a place of the products. This order keeps both products' reads of the batch
// free of bank conflicts.
DK_INLINE int row_at(int place) {
  return (place & ~7) + 2 * (place % 4 ^ place / 8 % 2) + place / 4 % 2;
}

template <class Plan, class C> struct SpreadRows {
  using Net = SpreadCluster<C>;
  using Top = SpreadTop<Plan, C>;
  using Head = HeadOf<Plan, C>;
  static constexpr int quads = ceil_div(C::units, 32);

  const Frame<Plan> &graph;
  const Net &net;
  Head coming;

  static DK_INLINE bool has_rows() { return 4 * warp() < C::own; }
  DK_INLINE int batch_row(int own_row) const { return row_at(net.rank * C::own + own_row); }
  // A lane's row for the loss; and its row and first unit in the hidden layer.
  static DK_INLINE int head_row() { return 4 * warp() + lane() / 8; }
  static DK_INLINE int own_row() { return 4 * warp() + lane() / 4 % 2 * 2 + lane() % 2; }
  static DK_INLINE int own_unit(int quad) {
    return 32 * quad + lane() / 8 * 8 + lane() / 2 % 2 * 4;
  }

  // Starts to read a step's targets.
  DK_INLINE void expect(int slot) {
    if (has_rows() && slot < graph.count)
      coming = Head(graph.later(slot), batch_row(head_row()));
  }

  DK_INLINE void activate(const EpilogueOf<Plan, C> &epilogue, Quad<float> (&slopes)[quads]) const {
#pragma unroll
    for (int quad = 0; quad < quads; quad++) {
      const int at = 4 * smaller(32 * quad + lane(), C::units - 1), unit = own_unit(quad);
      Quad<float> square = load(Net::inbox(0, warp()) + at);
#pragma unroll
      for (int from = 1; from < Net::ranks; from++)
        square += load(Net::inbox(from, warp()) + at);
      const Quad<float> sum = swap_pairs(square.at);
      if (unit < C::units) {
        auto made = epilogue.apply(batch_row(own_row()), net.first_unit + unit, sum,
                                   load(Top::hidden_biases() + unit));
        if (net.first_unit + unit >= C::fan_out)
          made = {};
        store(Net::line(own_row()) + Net::outputs_at + unit, made.out);
        slopes[quad] = made.slope;
      }
    }
  }

  // This cluster's part of the scores: of outputs lane / 4 and 8 further, for two of the rows.
  static DK_INLINE Quad<float> partial_scores() {
    const SharedOperand<Tf32, true, Top::stride, false> weights{Top::weights(0)};
    const float *outputs = Net::line(4 * warp() + lane() % 4) + Net::outputs_at;
    Quad<float> c = {};
#pragma unroll
    for (int k = 0; k < C::units; k += 8) {
      u32 a[4], b[2];
      weights.fragment(a, 0, k);
      load_matrices(b, outputs + k + lane() / 8 % 2 * 4);
      mma_tf32(c.at, a, b);
    }
    return c;
  }

  // The board starts as zeros, and has two sides that steps use in turn. A number's last bit
  // tells it from the one that it replaces, so nothing needs a fence.
  static DK_INLINE u32 stamp(int slot) { return ~slot >> 1 & 1; }
  DK_INLINE u32 *on_board(int slot, int cluster) const {
    const int four = (slot % 2 * Net::ranks + net.rank) * (C::own / 4) + warp();
    return graph.template at<u32>(C::board) + 64 * (four * C::clusters + cluster) +
           4 * (lane() / 4 * 2 + lane() % 2);
  }

  DK_INLINE void post(int slot, const Quad<float> &scores) const {
    u32 r[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      r[i] = __float_as_uint(scores[i]) & ~1u | stamp(slot);
    if (lane() % 4 < 2)
      store_for_all(on_board(slot, net.index), r);
  }

  // Each of two lanes adds up every other cluster's part.
  DK_INLINE Quad<float> collect(int slot) const {
    constexpr int parts = ceil_div(C::clusters, 2);
    const int half = lane() / 2 % 2;
    u32 r[parts][4];
    for (;; let_others_run()) {
      u32 stale = 0;
#pragma unroll
      for (int part = 0; part < parts; part++)
        load_from_any(r[part], on_board(slot, smaller(2 * part + half, C::clusters - 1)));
#pragma unroll
      for (int at = 0; at < 4 * parts; at++)
        stale |= r[at / 4][at % 4] ^ stamp(slot);
      if (!__ballot_sync(~0u, stale & 1))
        break;
    }
    Quad<float> sum = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
      for (int part = 0; part < parts; part++)
        sum[i] += 2 * part + half < C::clusters ? __uint_as_float(r[part][i] & ~1u) : 0;
      sum[i] += __shfl_xor_sync(~0u, sum[i], 2);
    }
    return sum;
  }

  static DK_INLINE void write_scores(const Quad<float> &sum) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (const int output = lane() / 4 + i / 2 * 8; lane() % 4 < 2 && output < Top::classes)
        Net::line(4 * warp() + lane() % 2 * 2 + i % 2)[Net::scores_at + output] =
            sum[i] + Top::output_biases()[output];
  }

  static DK_INLINE void backward(const Quad<float> (&slopes)[quads]) {
    float *line = Net::line(own_row());
    Quad<float> errors[ceil_div(Top::classes, 4)];
#pragma unroll
    for (int output = 0; output < Top::classes; output += 4)
      errors[output / 4] = load(line + Net::errors_at + output);
#pragma unroll
    for (int quad = 0; quad < quads; quad++)
      if (const int unit = own_unit(quad); unit < C::units) {
        Quad<float> sum = {};
#pragma unroll
        for (int output = 0; output < Top::classes; output++)
          sum.add(errors[output / 4][output % 4], load(Top::weights(output) + unit));
#pragma unroll
        for (int i = 0; i < 4; i++)
          sum[i] *= slopes[quad][i];
        store(line + Net::deltas_at + unit, as_operand<Tf32>(sum));
      }
  }

  DK_INLINE void send_deltas() const {
    constexpr int across = C::units > 16 ? 32 : C::units;
#pragma unroll
    for (int first = 0; first < C::units; first += across)
      if (const int unit = first + lane() % across; unit < C::units) {
        Quad<float> q;
#pragma unroll
        for (int i = 0; i < 4; i++)
          q[i] = Net::line(4 * warp() + i)[Net::deltas_at + unit];
        float *place = on_chip(C::deltas) +
                       panel_offset<Net::ranks * C::own>(unit, net.rank * C::own + 4 * warp());
#pragma unroll
        for (int turn = 0; turn < Net::ranks; turn += 32 / across)
          send_quad(place, q, Net::tally(Net::deltas),
                    (net.rank + turn + lane() / across) % Net::ranks);
      }
  }

  // `meanwhile` is called while the scores are on their way.
  template <class F> DK_INLINE void pass(int slot, F meanwhile) {
    if (!has_rows())
      return meanwhile();
    const Frame<Plan> frame = graph.later(slot);
    const EpilogueOf<Plan, C> epilogue(frame);
    Quad<float> slopes[quads];
    await_bytes(Net::tally(Net::sums), slot);
    activate(epilogue, slopes);
    __syncwarp();
    post(slot, partial_scores());
    const Head head = coming;
    expect(slot + 1);
    meanwhile();
    write_scores(collect(slot));
    __syncwarp();
    float *line = Net::line(head_row());
    const float part = head.take(frame, line + Net::scores_at, line + Net::errors_at);
    __syncwarp();
    backward(slopes);
    __syncwarp();
    send_deltas();
    const float loss = warp_sum<Head::Row::lanes>(part);
    if (net.index == 0 && lane() % 8 == 0 && head.row < Plan::rows)
      frame.row_losses()[head.row] = loss;
  }
};

} // namespace dk
