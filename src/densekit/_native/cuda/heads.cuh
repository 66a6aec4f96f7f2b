// What `C::lanes` lanes of a warp do with one row of scores: take its loss, or hand it to the
// caller.
//
// A head's constructor reads only the task's data, so it may come before `await_previous_kernel`.
#pragma once
#include "cuda/frame.cuh"
#include "math/losses.h"

namespace dk {

// A row of `width` scores. If the loss normalises, each is read less their log-sum-exp.
template <class C, class Real> struct Scores {
  using Loss = typename C::Loss;
  static constexpr int width = C::width, stride = 4 * C::lanes;
  // Those that have any scores.
  static constexpr int lanes = width < stride ? ceil_div(width, 4) : C::lanes;
  static DK_INLINE int first_column() { return lane() % C::lanes * 4; }

  const Real *row;
  Real largest = 0, log_sum = 0;

  DK_INLINE Scores(const Real *row) : row(row) {
    if constexpr (Loss::normalises) {
      Real top = row[0], sum = 0;
      each([&](bool real, Real score) { top = larger(top, choose(real, score, top)); });
      largest = across_lanes<lanes>(top, [](Real a, Real b) { return larger(a, b); });
      each([&](bool real, Real score) { sum += choose(real, exp(score), Real(0)); });
      log_sum = log(warp_sum<lanes>(sum));
    }
  }

  DK_INLINE Quad<Real> quad(int column) const {
    Quad<Real> q = load(row + smaller(column, padded(width) - 4));
#pragma unroll
    for (int i = 0; i < 4; i++)
      q[i] = q[i] - largest - log_sum;
    return q;
  }

  // Calls f(whether it is a real one, a score). Branches would make each wait for the one before.
  template <class F> DK_INLINE void each(F f) const {
#pragma unroll 4
    for (int first = 0; first < width; first += stride) {
      const Quad<Real> q = quad(first + first_column());
#pragma unroll
      for (int i = 0; i < 4 && i < width; i++)
        f(width % stride == 0 || first + first_column() + i < width, q[i]);
    }
  }
};

template <class Plan, class C> struct RowLoss {
  using Real = typename Frame<Plan>::Real;
  using Operand = typename Frame<Plan>::Operand;
  using Loss = typename C::Loss;
  using Row = Scores<C, Real>;

  int row, label = -1;
  const Real *targets = nullptr;
  Quad<Real> first_targets;
  Real weight = 0, smoothing;

  RowLoss() = default;

  DK_INLINE RowLoss(const Frame<Plan> &frame, int row) : row(row) {
    smoothing = frame.step().label_smoothing;
    if (const int index = frame.template target<C::group>(row); index >= 0) {
      const Data &data = frame.task().data;
      weight = data.weights ? Real(data.weights[index]) : 1;
      if constexpr (Loss::takes_labels)
        label = static_cast<const int *>(data.y)[index];
      else
        targets = static_cast<const Real *>(data.y) + index * i64(C::width);
    }
    first_targets = read_targets(Row::first_column());
  }

  DK_INLINE Quad<Real> read_targets(int column) const {
    Quad<Real> y;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if constexpr (Loss::takes_labels)
        y[i] = column + i == label;
      else
        y[i] = targets && column + i < C::width ? targets[column + i] : 0;
    }
    return y;
  }

  // Writes the row's delta, also to `copy` if that is given. Returns this lane's part of its loss.
  DK_INLINE Real take(const Frame<Plan> &frame, const Real *raw, Operand *copy) const {
    const Row scores(raw);
    Real loss = 0, slopes = 0;
    if constexpr (Loss::is_formula && Loss::normalises) {
      for (int column = Row::first_column(); column < C::width; column += Row::stride) {
        const Quad<Real> q = scores.quad(column), y = read_targets(column);
#pragma unroll
        for (int i = 0; i < 4; i++)
          slopes += column + i < C::width ? Loss::slope(q[i], y[i]) : 0;
      }
      slopes = warp_sum<Row::lanes>(slopes);
    }
#pragma unroll 2
    for (int first = 0; first < C::Delta::ld; first += Row::stride)
      if (const int column = first + Row::first_column(); column < C::Delta::ld) {
        const Quad<Real> q = scores.quad(column);
        const Quad<Real> y = first || Loss::takes_labels ? read_targets(column) : first_targets;
        Quad<Real> delta = {};
#pragma unroll
        for (int i = 0; i < 4 && i < C::width; i++) {
          const bool counts = column + i < C::width && weight != 0;
          const Real target = Loss::target(y[i], smoothing, C::width);
          Real slope;
          if constexpr (Loss::is_formula)
            slope = Loss::slope(q[i], target) - (Loss::normalises ? exp(q[i]) * slopes : 0);
          else
            slope = Loss::mean(q[i]) - target;
          loss += choose(counts, Loss::value(q[i], target), Real(0));
          delta[i] = choose(counts, slope * weight, Real(0));
        }
        delta = as_operand<typename Plan::Precision>(delta);
        if constexpr (C::stores_delta)
          store(frame.template view<typename C::Delta>(row, column), delta);
        if (copy)
          store(copy + column, delta);
      }
    return loss * weight;
  }

  DK_INLINE void apply(const Frame<Plan> &frame, const Real *raw, Operand *copy) const {
    const Real loss = warp_sum<Row::lanes>(take(frame, raw, copy));
    if (Row::first_column() == 0)
      frame.row_losses()[row] = loss;
  }
};

template <class Plan, class C> struct Output {
  using Real = typename Frame<Plan>::Real;

  Real *out = nullptr;
  bool masked;

  Output() = default;

  DK_INLINE Output(const Frame<Plan> &frame, int row) {
    const int index = frame.template target<C::group>(row);
    masked = index < -1;
    if (index != -1)
      out = static_cast<Real *>(frame.task().output) +
            (frame.step().start / C::group + row) * C::width;
  }

  DK_INLINE void apply(const Frame<Plan> &, const Real *raw, void *) const {
    const Scores<C, Real> scores(raw);
    for (int column = scores.first_column(); out && column < C::width; column += scores.stride) {
      const Quad<Real> q = scores.quad(column);
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (column + i < C::width)
          out[column + i] = masked ? 0 : C::Loss::mean(q[i]);
    }
  }
};

// The code of a configuration's nested `Head`.
template <class Plan, class C>
using HeadOf = typename C::Head::template Code<Plan, typename C::Head>;

// A head as a job of its own, for scores in global memory.
template <class Plan, class C> struct Rows {
  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const int row = block * (threads / C::Head::lanes) + threadIdx.x / C::Head::lanes;
    const HeadOf<Plan, C> head(frame, row);
    await_previous_kernel();
    head.apply(frame, frame.template view<typename C::Scores>(row), nullptr);
  }
};

} // namespace dk
