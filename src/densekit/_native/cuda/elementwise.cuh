// Jobs that multiply nothing: epilogues of cuBLAS's products, and sums down columns.
#pragma once
#include "cuda/epilogues.cuh"

namespace dk {

// Applies an epilogue to the m x n sums that cuBLAS left in `Sums`.
template <class Plan, class C> struct Finish {
  using Epilogue = EpilogueOf<Plan, C>;
  static constexpr u32 per_row = C::n / 4;

  template <class F> static DK_INLINE void each_quad(int block, F f) {
#pragma unroll
    for (int i = 0; i < C::quads; i++)
      if (const u64 quad = (u64(block) * C::quads + i) * threads + threadIdx.x;
          quad < u64(C::m) * per_row)
        f(i, int(quad / per_row), int(quad % per_row) * 4);
  }

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    await_previous_kernel();
    Epilogue epilogue(frame);
    typename Epilogue::Fetched fetched[C::quads];
    Quad<typename Frame<Plan>::Real> sums[C::quads];
    each_quad(block, [&](int i, int row, int column) {
      sums[i] = fetch(frame.template view<typename C::Sums>(row, column));
      fetched[i] = epilogue.prefetch(row, column);
    });
    each_quad(block, [&](int i, int row, int column) {
      epilogue.apply(row, column, sums[i], fetched[i]);
    });
    epilogue.finish(block);
  }
};

// A block's view of `columns` columns of an m x n matrix, down which its threads take turns.
template <int m, int n, int columns> struct Strip {
  static constexpr int across = columns / 4, down = threads / across;
  int column, first_row;

  DK_INLINE Strip(int block)
      : column(block * columns + threadIdx.x % across * 4), first_row(threadIdx.x / across) {}

  DK_INLINE bool inside() const { return n % columns == 0 || column < n; }

  // Calls use(row, load(row)) for this thread's rows below `rows`, with several loads in flight.
  template <int most = 8, class Load, class Use>
  DK_INLINE void each_row(Load load, Use use, int rows = m) const {
    constexpr int depth = ceil_div(m, down) < most ? ceil_div(m, down) : most;
#pragma unroll 1
    for (int top = first_row; top < rows && inside(); top += depth * down) {
      decltype(load(0)) loaded[depth];
#pragma unroll
      for (int i = 0; i < depth; i++)
        if (top + i * down < rows)
          loaded[i] = load(top + i * down);
#pragma unroll
      for (int i = 0; i < depth; i++)
        if (top + i * down < rows)
          use(top + i * down, loaded[i]);
    }
  }

  // Adds up `sum` over the threads that share its columns.
  template <class Real> DK_INLINE Quad<Real> total(Quad<Real> sum) const {
#pragma unroll
    for (int distance = across; distance < 32; distance *= 2)
#pragma unroll
      for (int i = 0; i < 4; i++)
        sum[i] += __shfl_xor_sync(~0u, sum[i], distance);
    Real *parts = reinterpret_cast<Real *>(shared_memory()) + threadIdx.x % across * 4;
    if (lane() < across)
      store(parts + warp() * columns, sum);
    __syncthreads();
    sum = load(parts);
#pragma unroll
    for (int w = 1; w < warps; w++)
      sum += load(parts + w * columns);
    return sum;
  }
};

// Sums each slab of a tall `Delta` down its columns, so that all SMs share the biases' gradient.
// If `gated`, Delta holds cuBLAS's sums, and the same pass applies the epilogue.
template <class Plan, class C> struct SlabSums {
  using Real = typename Frame<Plan>::Real;

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    constexpr int strips = ceil_div(C::Delta::ld, C::columns);
    const Strip<C::slab, C::Delta::ld, C::columns> strip(block % strips);
    const int slab = block / strips, top = slab * C::slab, column = strip.column;
    const int rows = smaller(C::slab, C::m - top);
    const auto delta = [&](int row) {
      return fetch(frame.template view<typename C::Delta>(top + row, column));
    };
    await_previous_kernel();
    Quad<Real> sum = {};
    if constexpr (C::gated) {
      struct Both {
        Quad<Real> sums, gates;
      };
      const EpilogueOf<Plan, C> gate(frame);
      strip.template each_row<4>(
          [&](int row) { return Both{delta(row), gate.prefetch(top + row, column)}; },
          [&](int row, const Both &b) { sum += gate.apply(top + row, column, b.sums, b.gates); },
          rows);
    } else {
      strip.each_row(delta, [&](int, const Quad<Real> &q) { sum += q; }, rows);
    }
    sum = strip.total(sum);
    if (strip.first_row == 0 && strip.inside())
      store(frame.template view<typename C::Out>(slab, column), sum);
  }
};

// The biases' gradient, the column sums of `Delta`, handed to an epilogue.
template <class Plan, class C> struct ColumnSums {
  using Real = typename Frame<Plan>::Real;
  using Epilogue = EpilogueOf<Plan, C>;

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const Strip<C::m, C::Delta::ld, C::columns> strip(block);
    const bool leads = strip.first_row == 0 && strip.inside();
    Epilogue epilogue(frame);
    typename Epilogue::Fetched fetched;
    if (C::Epilogue::early && leads)
      fetched = epilogue.prefetch(0, strip.column);
    await_previous_kernel();
    if (!C::Epilogue::early && leads)
      fetched = epilogue.prefetch(0, strip.column);
    Quad<Real> sum = {};
    strip.each_row(
        [&](int row) { return fetch(frame.template view<typename C::Delta>(row, strip.column)); },
        [&](int, const Quad<Real> &delta) { sum += delta; });
    sum = strip.total(sum);
    if (leads)
      epilogue.apply(0, strip.column, sum, fetched);
    epilogue.finish(block);
  }
};

// Shrinks the columns of a weight matrix whose norm is over the limit.
template <class Plan, class C> struct MaxNorm {
  using Real = typename Frame<Plan>::Real;

  static DK_INLINE void run(const Frame<Plan> &frame, int block) {
    const Strip<C::m, C::n, C::columns> strip(block);
    const Real limit = frame.step().max_norm;
    const auto place = [&](int row) { return C::offset + row * i64(C::n) + strip.column; };
    const auto weights = [&](int row) { return fetch(frame.parameters + place(row)); };
    await_previous_kernel();
    Quad<Real> factors = {};
    strip.each_row(weights, [&](int, const Quad<Real> &w) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        factors[i] += w[i] * w[i];
    });
    factors = strip.total(factors);
    bool shrinks = false;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      factors[i] = max_norm_factor(factors[i], limit);
      shrinks |= factors[i] < 1;
    }
    if (shrinks)
      strip.each_row(weights, [&](int row, Quad<Real> w) {
#pragma unroll
        for (int i = 0; i < 4; i++)
          w[i] *= factors[i];
        store_parameters(frame, place(row), w);
      });
  }
};

} // namespace dk
