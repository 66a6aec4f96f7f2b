// What becomes of a product's sums, four neighbouring columns at a time.
//
// `prefetch` loads what else `apply` needs, so that the loads overlap the product. It may come
// before `await_previous_kernel` if the configuration says `early`. The whole block calls `finish`.
#pragma once
#include "cuda/frame.cuh"
#include "cuda/updates.cuh"
#include "math/activations.h"

namespace dk {

// The forward pass: bias, activation, dropout.
template <class Plan, class C> struct Activate {
  using Real = typename Frame<Plan>::Real;
  using Fetched = Quad<Real>; // the biases
  struct Result {
    Quad<Real> out, slope;
  };

  const Frame<Plan> &frame;
  Dropout<Real> dropout;

  DK_INLINE Activate(const Frame<Plan> &frame) : frame(frame) {
    if constexpr (C::site >= 0)
      dropout = frame.dropout(C::site);
  }

  DK_INLINE Fetched prefetch(int, int column) const {
    if constexpr (C::biases < 0)
      return {};
    else
      return fetch(frame.parameters + C::biases + column);
  }

  DK_INLINE Result apply(int row, int column, Quad<Real> sum, const Fetched &biases) const {
    using Activation = typename C::Activation;
    Words draws;
    if constexpr (C::site >= 0)
      draws = dropout.draws(row, column / 4);
    // A formula need not be finite on the values that padding and masked rows hold.
    const bool absent = Activation::is_formula && !frame.template present<C::group>(row);
    Result r;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Real z = sum[i] + biases[i], out = Activation::value(z);
      // Padding stays zero, so that the padded weights above it get no gradient.
      Real factor = C::width == C::Out::ld || column + i < C::width;
      if constexpr (C::site >= 0)
        factor *= dropout.factor(draws.at[i]);
      r.out[i] = out * factor;
      r.slope[i] = Activation::slope(Activation::slope_from_output ? out : z) * factor;
      if (Activation::is_formula && (absent || column + i >= C::width))
        r.out[i] = r.slope[i] = 0;
    }
    if constexpr (!C::Out::exact)
      r.out = as_operand<typename Plan::Precision>(r.out);
    if constexpr (C::stores_out)
      store(frame.template view<typename C::Out>(row, column), r.out);
    if constexpr (C::has_slope)
      store(frame.template view<typename C::Slope>(row, column), r.slope);
    return r;
  }

  DK_INLINE void finish(int) const {}
};

// The backward pass: times the slope of the activation below.
template <class Plan, class C> struct Gate {
  using Real = typename Frame<Plan>::Real;
  using Fetched = Quad<Real>; // the activation's output, or the stored slope

  const Frame<Plan> &frame;

  DK_INLINE Gate(const Frame<Plan> &frame) : frame(frame) {}

  DK_INLINE Fetched prefetch(int row, int column) const {
    return fetch(frame.template view<typename C::Gates>(row, column));
  }

  DK_INLINE Quad<Real> apply(int row, int column, Quad<Real> sum, const Fetched &gates) const {
#pragma unroll
    for (int i = 0; i < 4; i++)
      sum[i] *= C::Activation::slope(gates[i]);
    sum = as_operand<typename Plan::Precision>(sum);
    if constexpr (C::stores_out)
      store(frame.template view<typename C::Out>(row, column), sum);
    return sum;
  }

  DK_INLINE void finish(int) const {}
};

// Writes parameters, and their 16-bit copy if there is one.
template <class Plan, class Real>
DK_INLINE void store_parameters(const Frame<Plan> &frame, i64 at, const Quad<Real> &values) {
  store(frame.parameters + at, values);
  if constexpr (sizeof(*frame.operands) != sizeof(Real))
    store(frame.operands + at, values);
}

// The optimizer's step. The gradient itself never reaches global memory.
template <class Plan, class C> struct Update {
  using Real = typename Frame<Plan>::Real;
  using Optimizer = typename C::Optimizer;
  struct Fetched {
    Quad<Real> parameters, slots[Optimizer::slots];
  };

  const Frame<Plan> &frame;
  const Rates<Real> rates;
  static constexpr bool penalised = C::l1 != 0 || C::l2 != 0;
  const Penalty<Real> own{Real(C::l1), Real(C::l2)};
  Real squares = 0, penalty = 0;

  DK_INLINE Update(const Frame<Plan> &frame) : frame(frame), rates(frame.step().rates) {}

  static DK_INLINE i64 place(int row, int column) { return C::offset + row * i64(C::ld) + column; }

  DK_INLINE Fetched prefetch(int row, int column) const {
    Fetched f;
    f.parameters = fetch(frame.parameters + place(row, column));
#pragma unroll
    for (int s = 0; s < Optimizer::slots; s++)
      f.slots[s] = fetch(frame.slots + s * i64(Plan::size) + place(row, column));
    return f;
  }

  DK_INLINE void apply(int row, int column, Quad<Real> sum, Fetched f) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      squares += f.parameters[i] * f.parameters[i];
      if constexpr (penalised)
        penalty += own.value(f.parameters[i]);
      f.parameters[i] = updated_in_quad<Optimizer, C::is_weight, penalised>(f.parameters[i], sum[i],
                                                                            f.slots, i, rates, own);
    }
    store_parameters(frame, place(row, column), f.parameters);
#pragma unroll
    for (int s = 0; s < Optimizer::slots; s++)
      store(frame.slots + s * i64(Plan::size) + place(row, column), f.slots[s]);
  }

  DK_INLINE void finish(int block) const {
    if constexpr (C::is_weight || penalised) {
      constexpr int parts = C::by_warps ? warps : 1;
      const Real part = C::is_weight * alpha_penalty(squares, rates) + penalty;
      const Real total = C::by_warps ? warp_sum(part) : block_sum(part);
      if (threadIdx.x % (threads / parts) == 0)
        frame.penalties()[C::first_part + block * parts + warp()] = total;
    }
  }
};

// Adds to the gradient, for plans that update nothing.
template <class Plan, class C> struct Accumulate {
  using Real = typename Frame<Plan>::Real;
  using Fetched = Quad<Real>;

  Real *gradient;

  DK_INLINE Accumulate(const Frame<Plan> &frame) : gradient(frame.slots + C::offset) {}

  DK_INLINE Fetched prefetch(int row, int column) const {
    return fetch(gradient + row * i64(C::ld) + column);
  }

  DK_INLINE void apply(int row, int column, Quad<Real> sum, const Fetched &before) const {
    sum += before;
    store(gradient + row * i64(C::ld) + column, sum);
  }

  DK_INLINE void finish(int) const {}
};

// `prefetch` in two parts, of which the first may come before `await_previous_kernel`. An epilogue
// that can do anything so early overloads them.
template <class E> DK_INLINE void begin_fetch(const E &, typename E::Fetched &, int, int) {}
template <class E>
DK_INLINE void end_fetch(const E &epilogue, typename E::Fetched &f, int row, int column) {
  f = epilogue.prefetch(row, column);
}

// The code of a configuration's nested `Epilogue`.
template <class Plan, class C>
using EpilogueOf = typename C::Epilogue::template Code<Plan, typename C::Epilogue>;

} // namespace dk
