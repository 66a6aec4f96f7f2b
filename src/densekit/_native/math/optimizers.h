// Optimizers: the twins of _math/optimizers.py, for one parameter.
#pragma once
#include "math/scalar.h"

namespace dk {

// The numbers of one step. The complements of the betas are taken in double, before rounding.
template <class T> struct Rates {
  T size;       // the optimizer's step size
  T decay;      // what decoupled weight decay leaves of a weight
  T alpha;      // the L2 penalty
  T per_weight; // 1 / the batch's total sample weight
  T beta_1, rest_1, beta_2, rest_2, epsilon;
};

struct Momentum {
  static constexpr int slots = 1;
  template <class T> static DK_INLINE T change(T gradient, T *slot, const Rates<T> &r) {
    return slot[0] = r.beta_1 * slot[0] - r.size * gradient;
  }
};

struct Nesterov {
  static constexpr int slots = 1;
  template <class T> static DK_INLINE T change(T gradient, T *slot, const Rates<T> &r) {
    return r.beta_1 * Momentum::change(gradient, slot, r) - r.size * gradient;
  }
};

struct Adam {
  static constexpr int slots = 2;
  template <class T> static DK_INLINE T change(T gradient, T *slot, const Rates<T> &r) {
    slot[0] = r.beta_1 * slot[0] + r.rest_1 * gradient;
    slot[1] = r.beta_2 * slot[1] + r.rest_2 * gradient * gradient;
    return -r.size * slot[0] / (sqrt(slot[1]) + r.epsilon);
  }
};

// A parameter's next value, from its gradient summed over the batch. Biases are not penalised.
template <class Optimizer, bool is_weight, class T>
DK_INLINE T updated(T parameter, T sum, T *slot, const Rates<T> &r) {
  if (is_weight) {
    sum = sum + r.alpha * parameter;
    parameter = parameter * r.decay;
  }
  return parameter + Optimizer::change(sum * r.per_weight, slot, r);
}

// The factor that brings a unit's weights within `limit`, given the sum of their squares.
template <class T> DK_INLINE T max_norm_factor(T squares, T limit) {
  return choose(limit * limit < squares, limit / sqrt(squares), T(1));
}

} // namespace dk

// The CPU engine finds optimizers by name in this list.
#define DK_OPTIMIZERS(X) X(Momentum) X(Nesterov) X(Adam)
