// The stages that are not products, forward and backward. Each hands quads to a product's epilogue.
//
// `X` is the stage's input, of `width` columns, and `steps` of its rows make one row above it.
#pragma once
#include "cuda/elementwise.cuh"
#include "math/norms.h"

namespace dk {

// What the three jobs share.
template <class Plan, class C> struct Mixing {
  using Real = typename Frame<Plan>::Real;
  using Q = Quad<Real>;
  static constexpr int columns = padded(C::width);

  const Frame<Plan> &frame;

  DK_INLINE bool present(int row) const { return frame.template present<C::group>(row); }
  DK_INLINE Q x(int row, int column) const {
    return fetch(frame.template view<typename C::X>(row, column));
  }
  DK_INLINE Q delta(int row, int column) const {
    return fetch(frame.template view<typename C::Delta>(row, column));
  }
  DK_INLINE Q scales(int column) const { return fetch(frame.parameters + C::parameters + column); }

  DK_INLINE void emit(int row, int column, const Q &values) const {
    if constexpr (C::has_epilogue) {
      const EpilogueOf<Plan, C> epilogue(frame);
      epilogue.apply(row, column, values, epilogue.prefetch(row, column));
    }
  }
  DK_INLINE void keep_scaled(int row, int column, const Q &values) const {
    if constexpr (C::has_scaled)
      store(frame.template view<typename C::Scaled>(row, column), values);
  }

  // The quad of f(i), with zeros in the padding.
  template <class F> static DK_INLINE Q quad(int column, F f) {
    Q q;
#pragma unroll
    for (int i = 0; i < 4; i++)
      q[i] = column + i < C::width ? f(i) : 0;
    return q;
  }

  DK_INLINE Real share_of_each_step(int sample) const {
    int count = 0;
    for (int step = 0; step < C::steps; step++)
      count += present(sample * C::steps + step);
    return Real(1) / larger(count, 1);
  }
};

struct CopyMixer {
  template <class C, class M> static DK_INLINE auto at(const M &m, int row, int column) {
    if constexpr (C::has_delta)
      return m.delta(row, column);
    else
      return m.x(row, column);
  }
};

struct EmbeddingMixer {
  template <class C, class M> static DK_INLINE auto at(const M &m, int row, int column) {
    return fetch(m.frame.parameters + C::parameters + i64(m.x(row, 0)[0]) * C::n + column);
  }
};

struct PoolMixer {
  template <class C, class M> static DK_INLINE auto at(const M &m, int row, int column) {
    typename M::Q sum = {};
    if constexpr (C::has_delta) {
      if (m.present(row))
        sum = m.delta(row / C::steps, column);
    } else {
#pragma unroll 8
      for (int step = 0; step < C::steps; step++)
        if (m.present(row * C::steps + step))
          sum += m.x(row * C::steps + step, column);
    }
    const auto share = m.share_of_each_step(C::has_delta ? row / C::steps : row);
    return M::quad(column, [&](int i) { return sum[i] * share; });
  }
};

struct FlattenMixer {
  template <class C, class M> static DK_INLINE auto at(const M &m, int row, int column) {
    typename M::Q q = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if constexpr (C::has_delta) {
        const int place = row % C::steps * C::width + column + i;
        if (column + i < C::width && m.present(row))
          q[i] = pick(m.delta(row / C::steps, place / 4 * 4).at, place % 4);
      } else {
        const int step = (column + i) / C::width, place = (column + i) % C::width;
        if (step < C::steps && m.present(row * C::steps + step))
          q[i] = pick(m.x(row * C::steps + step, place / 4 * 4).at, place % 4);
      }
    return q;
  }
};

// A thread for each quad of the m x n result.
template <class Plan, class C> struct MixQuads {
  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const Mixing<Plan, C> m{frame};
    const u64 quad = u64(block) * threads + threadIdx.x;
    const int row = quad / (C::n / 4), column = quad % (C::n / 4) * 4;
    await_previous_kernel();
    if (row < C::m)
      m.emit(row, column, C::Mixer::template at<C>(m, row, column));
  }
};

// A warp's walk along one row.
template <class M> struct RowWalk {
  using Real = typename M::Real;
  using Q = typename M::Q;
  const M &m;
  int row;

  template <class F> DK_INLINE void each(F f) const {
#pragma unroll 4
    for (int column = 4 * lane(); column < M::columns; column += 128)
      f(column, m.x(row, column));
  }
  // The sum of the quads f(column, x) along the row.
  template <class F> DK_INLINE Real sum(F f) const {
    Q total = {};
    each([&](int column, const Q &x) { total += f(column, x); });
    return warp_sum(total[0] + total[1] + total[2] + total[3]);
  }
};

struct SoftmaxMixer {
  template <class C, class M> static DK_INLINE void run(const M &m, const RowWalk<M> &walk) {
    using Real = typename M::Real;
    using Q = typename M::Q;
    Real top = m.x(walk.row, 0)[0], share = 1;
    walk.each(
        [&](int j, const Q &x) { M::quad(j, [&](int i) { return top = larger(top, x[i]); }); });
    top = across_lanes(top, [](Real a, Real b) { return larger(a, b); });
    const auto chances = [&](int j, const Q &x) {
      return M::quad(j, [&](int i) { return exp(x[i] - top) * share; });
    };
    share = 1 / walk.sum(chances);
    if constexpr (C::has_delta) {
      Real total = 0;
      const auto back = [&](int j, const Q &x) {
        const Q p = chances(j, x), delta = m.delta(walk.row, j);
        return M::quad(j, [&](int i) { return p[i] * (delta[i] - total); });
      };
      total = walk.sum(back);
      walk.each([&](int j, const Q &x) { m.emit(walk.row, j, back(j, x)); });
    } else {
      walk.each([&](int j, const Q &x) { m.emit(walk.row, j, chances(j, x)); });
    }
  }
};

struct LayerNormMixer {
  template <class C, class M> static DK_INLINE void run(const M &m, const RowWalk<M> &walk) {
    using Real = typename M::Real;
    using Q = typename M::Q;
    const auto mean_of = [&](auto f) { return walk.sum(f) / C::width; };
    const Real mean =
        mean_of([&](int j, const Q &x) { return M::quad(j, [&](int i) { return x[i]; }); });
    const Real variance = mean_of([&](int j, const Q &x) {
      return M::quad(j, [&](int i) { return (x[i] - mean) * (x[i] - mean); });
    });
    const auto spread = Spread<Real>::of(mean, variance, Real(C::epsilon));
    const auto times_normalised = [&](int j, const Q &x, const Q &factors) {
      return M::quad(j, [&](int i) { return factors[i] * spread.normalised(x[i]); });
    };
    if constexpr (C::has_delta) {
      const auto own = [&](int j, const Q &) {
        const Q delta = m.delta(walk.row, j), scales = m.scales(j);
        return M::quad(j, [&](int i) { return delta[i] * scales[i]; });
      };
      const Real mean_delta = mean_of(own);
      const Real product =
          mean_of([&](int j, const Q &x) { return times_normalised(j, x, own(j, x)); });
      walk.each([&](int j, const Q &x) {
        const Q delta = own(j, x);
        m.keep_scaled(walk.row, j, times_normalised(j, x, m.delta(walk.row, j)));
        m.emit(walk.row, j,
               M::quad(j, [&](int i) { return spread.back(x[i], delta[i], mean_delta, product); }));
      });
    } else {
      walk.each(
          [&](int j, const Q &x) { m.emit(walk.row, j, times_normalised(j, x, m.scales(j))); });
    }
  }
};

// A warp for each row.
template <class Plan, class C> struct MixRows {
  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const Mixing<Plan, C> m{frame};
    await_previous_kernel();
    C::Mixer::template run<C>(m, RowWalk<Mixing<Plan, C>>{m, block * warps + warp()});
  }
};

struct BatchNormMixer {};

// Batch normalisation, with a block for each 16 columns.
template <class Plan, class C> struct MixColumns {
  using M = Mixing<Plan, C>;
  using Real = typename M::Real;
  using Q = typename M::Q;
  struct Row {
    Q x, delta;
    bool present;
  };

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const M m{frame};
    const Strip<C::m, M::columns, 16> strip(block);
    const int j = strip.column;
    const auto each = [&](auto use) {
      strip.template each_row<4>(
          [&](int row) {
            Row r{m.x(row, j), {}, m.present(row)};
            if constexpr (C::has_delta)
              r.delta = m.delta(row, j);
            return r;
          },
          use);
    };
    // The sums of f(row, i) over the rows that are present.
    const auto sum = [&](auto f) {
      Q total = {};
      each([&](int, const Row &r) {
        total += M::quad(j, [&](int i) { return r.present ? f(r, i) : 0; });
      });
      __syncthreads();
      return strip.total(total);
    };
    Real *means = frame.parameters + C::means + j, *variances = frame.parameters + C::variances + j;
    await_previous_kernel();
    Q mean = fetch(means), variance = fetch(variances), share = {};
    const Q scales = m.scales(j);
    if constexpr (C::batch_statistics) {
      Q running_mean = mean, running_variance = variance;
      const Q count = sum([](const Row &, int) { return Real(1); });
      share = M::quad(j, [&](int i) { return 1 / larger(count[i], Real(1)); });
      mean = sum([&](const Row &r, int i) { return r.x[i] * share[i]; });
      variance = sum(
          [&](const Row &r, int i) { return (r.x[i] - mean[i]) * (r.x[i] - mean[i]) * share[i]; });
      if (C::tracks && strip.first_row == 0) {
#pragma unroll
        for (int i = 0; i < 4; i++)
          track(running_mean[i], running_variance[i], mean[i], variance[i], count[i],
                Real(C::momentum));
        store(means, running_mean);
        store(variances, running_variance);
      }
    }
    Spread<Real> spreads[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
      spreads[i] = Spread<Real>::of(mean[i], variance[i], Real(C::epsilon));
    if constexpr (C::has_delta) {
      const auto product = [&](const Row &r, int i) {
        return r.delta[i] * spreads[i].normalised(r.x[i]);
      };
      const Q deltas = sum([](const Row &r, int i) { return r.delta[i]; }), products = sum(product);
      each([&](int row, const Row &r) {
        m.keep_scaled(row, j, M::quad(j, [&](int i) { return product(r, i); }));
        m.emit(row, j, M::quad(j, [&](int i) {
                 const Real back = spreads[i].back(r.x[i], r.delta[i], deltas[i] * share[i],
                                                   products[i] * share[i]);
                 return r.present ? back * scales[i] : 0;
               }));
      });
    } else {
      each([&](int row, const Row &r) {
        m.emit(row, j,
               M::quad(j, [&](int i) { return spreads[i].normalised(r.x[i]) * scales[i]; }));
      });
    }
  }
};

// An embedding's gradient. A warp takes one row of the table, and adds up the deltas of the batch's
// rows that name it, in their order.
template <class Plan, class C> struct TableSums {
  using Real = typename Frame<Plan>::Real;
  static constexpr int tile = 1024;

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    constexpr int segments = ceil_div(C::Delta::ld, 128);
    const int entry = block / segments * warps + warp();
    const int column = block % segments * 128 + 4 * lane();
    const bool inside = column < C::Delta::ld;
    int *names = reinterpret_cast<int *>(shared_memory());
    EpilogueOf<Plan, C> epilogue(frame);
    await_previous_kernel();
    Quad<Real> sum = {};
    for (int top = 0; top < C::m; top += tile) {
      __syncthreads();
      for (int i = threadIdx.x; i < tile; i += threads)
        names[i] = frame.template present<1>(top + i)
                       ? fetch(frame.template view<typename C::X>(top + i))[0]
                       : -1;
      __syncthreads();
      for (int first = 0; first < smaller(tile, C::m - top); first += 32)
        for (u32 found = __ballot_sync(~0u, names[first + lane()] == entry); found;
             found &= found - 1)
          if (inside)
            sum += fetch(
                frame.template view<typename C::Delta>(top + first + __ffs(found) - 1, column));
    }
    if (inside)
      epilogue.apply(entry, column, sum, epilogue.prefetch(entry, column));
    epilogue.finish(block);
  }
};

} // namespace dk
