// A Boltzmann machine's gradient and update, and the exchanges of parallel tempering.
//
// The whole gradient is one product, of two stacks that have the data's rows above the chains':
// visible states, and hidden means times each row's signed weight. Past its padded width, a row has
// marks. A visible row's are 1, and 1 again if it is the data's; a hidden row's is its weight. So
// the product's extra column is the visible biases' gradient, and its two extra rows are the hidden
// biases' and the sum of the data's means.
#pragma once
#include "cuda/epilogues.cuh"

namespace dk {

// Centres a stack in place, with a warp for each row. The first mark loses the row's component
// along the centres, which turns the other side's gradient into that of its uncentred biases.
template <class Plan, class C> struct Centre {
  using Real = typename Frame<Plan>::Real;
  using Precision = typename Plan::Precision;
  static constexpr int columns = padded(C::Side::width), depth = 4;

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    auto *row = frame.template view<typename C::Stack>(block * warps + warp());
    await_previous_kernel();
    Quad<Real> marks = fetch(row + columns);
    Real along = 0;
    for (int first = 4 * lane(); first < columns; first += 128 * depth) {
      Quad<Real> values[depth], centres[depth];
#pragma unroll
      for (int q = 0; q < depth; q++)
        if (const int column = first + 128 * q; column < columns) {
          values[q] = fetch(row + column);
          centres[q] = fetch(frame.parameters + C::Side::centres + column);
        }
#pragma unroll
      for (int q = 0; q < depth; q++)
        if (const int column = first + 128 * q; column < columns) {
#pragma unroll
          for (int i = 0; i < 4; i++)
            along += (values[q][i] -= marks[0] * centres[q][i]) * centres[q][i];
          store(row + column, as_operand<Precision>(values[q]));
        }
    }
    marks[0] -= warp_sum(along);
    if (lane() == 0)
      store(row + columns, as_operand<Precision>(marks));
  }
};

// The epilogue of that product or, unless it is `whole`, of its part from row `top` and column
// `left`.
template <class Plan, class C> struct Ascend {
  using Real = typename Frame<Plan>::Real;
  static constexpr int m = padded(C::Visible::width), n = padded(C::Hidden::width);
  struct Fetched {
    Quad<Real> parameters, velocities;
  };

  const Frame<Plan> &frame;
  const Rates<Real> rates;
  const Penalties<Real> penalties;

  DK_INLINE Ascend(const Frame<Plan> &frame)
      : frame(frame), rates(frame.step().rates), penalties(frame.step().penalties) {}

  // A part knows when it is compiled whether it has weights, which saves most of this code.
  static DK_INLINE bool is_below(int row) { return C::whole ? row >= m : C::top > 0; }
  static DK_INLINE bool is_beside(int column) { return C::whole ? column >= n : C::left > 0; }

  // The quad of parameters that a quad of sums is for, or -1. The hidden biases follow the weights.
  static DK_INLINE i64 place(int row, int column) {
    if (is_beside(column))
      return C::left + column == n && !is_below(row) ? C::Visible::biases + row / 4 * 4 : -1;
    if (is_below(row) && C::top + row > m)
      return C::top + row == m + 1 ? C::Hidden::centres + column : -1;
    return u32(C::top + row) * i64(n) + u32(column);
  }

  DK_INLINE Fetched prefetch(int row, int column) const {
    Fetched f = {};
    if (const i64 at = place(row, column); at >= 0) {
      f.parameters = fetch(frame.parameters + at);
      if constexpr (C::momentum)
        f.velocities = fetch(frame.slots + at);
    }
    return f;
  }

  DK_INLINE void apply(int row, int column, Quad<Real> sum, Fetched f) const {
    const i64 at = place(row, column);
    if (at < 0)
      return;
    if (is_beside(column)) {
      const int i = row % 4;
      Real velocity = pick(f.velocities.at, i);
      frame.parameters[at + i] =
          ascended<false>(pick(f.parameters.at, i), sum[0], &velocity, rates, Real(0));
      if constexpr (C::momentum)
        frame.slots[at + i] = velocity;
      return;
    }
    const auto each = [&](auto next) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        f.parameters[i] = next(i, f.parameters[i], &f.velocities[i]);
    };
    if (!is_below(row))
      each([&](int i, Real weight, Real *velocity) {
        return ascended<true>(weight, sum[i], velocity, rates, penalties.l1);
      });
    else if (C::top + row == m)
      each([&](int i, Real bias, Real *velocity) {
        return ascended<false>(bias, sum[i], velocity, rates, Real(0));
      });
    else
      each([&](int i, Real centre, Real *) {
        const Real next = next_centre(centre, sum[i], C::centred, rates.per_weight, penalties);
        return column + i < C::Hidden::width ? next : centre;
      });
    store_parameters(frame, at, f.parameters);
    if constexpr (C::momentum)
      store(frame.slots + at, f.velocities);
  }

  DK_INLINE void finish(int) const {}
};

// A block takes one chain's states at all temperatures.
template <class Plan, class C> struct Exchange {
  static DK_INLINE void run(const Frame<Plan> &frame, int chain) {
    const double *betas = frame.template at<double>(C::Betas::offset);
    double *tally = frame.template at<double>(C::Tally::offset);
    Draws draws = frame.step().draws;
    draws.site += C::site;
    await_previous_kernel();
    for (int level = draws.step % 2 + 2 * warp(); level + 1 < C::temperatures; level += 2 * warps) {
      const int cold = level * C::chains + chain, hot = cold + C::chains;
      if (!exchanges(fetch_one(betas + cold), fetch_one(betas + hot), fetch_one(tally + cold),
                     fetch_one(tally + hot), uniform<double>(draws.draws(cold, 0).at[0])))
        continue;
      for (int column = 4 * lane(); column < C::State::ld; column += 128) {
        auto *a = frame.template view<typename C::State>(cold, column);
        auto *b = frame.template view<typename C::State>(hot, column);
        const auto first = fetch(a), second = fetch(b);
        store(a, second);
        store(b, first);
      }
    }
    __syncthreads();
    for (int level = threadIdx.x; level < C::temperatures; level += threads)
      tally[level * C::chains + chain] = 0;
  }
};

} // namespace dk
