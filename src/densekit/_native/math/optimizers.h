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
    return over_root(-r.size * slot[0], sqrt(slot[1]) + r.epsilon);
  }
};

struct Rmsprop {
  static constexpr int slots = 1;
  template <class T> static DK_INLINE T change(T gradient, T *slot, const Rates<T> &r) {
    slot[0] = r.beta_2 * slot[0] + r.rest_2 * gradient * gradient;
    return over_root(-r.size * gradient, sqrt(slot[0]) + r.epsilon);
  }
};

// One layer's own penalty, l1 |w| + l2 w^2.
template <class T> struct Penalty {
  T l1, l2;
  DK_INLINE T of_sign(T w) const { return choose(w < T(0), -l1, choose(T(0) < w, l1, T(0))); }
  DK_INLINE T value(T w) const { return w * (of_sign(w) + l2 * w); }
  DK_INLINE T slope(T w) const { return of_sign(w) + l2 * (w + w); }
};

// A parameter's next value, from its gradient summed over the batch and the slope of its own
// penalty, if it is `penalised`. Only weights have `alpha` and decay.
template <class Optimizer, bool is_weight, bool penalised, class T>
DK_INLINE T updated(T parameter, T sum, T *slot, const Rates<T> &r, const Penalty<T> &own) {
  T gradient = (is_weight ? sum + r.alpha * parameter : sum) * r.per_weight;
  if (penalised)
    gradient = gradient + own.slope(parameter);
  return (is_weight ? parameter * r.decay : parameter) + Optimizer::change(gradient, slot, r);
}

// What `alpha` adds to the loss, for weights with this sum of squares.
template <class T> DK_INLINE T alpha_penalty(T squares, const Rates<T> &r) {
  return T(0.5) * r.alpha * r.per_weight * squares;
}

// The factor that brings a unit's weights within `limit`, given the sum of their squares.
template <class T> DK_INLINE T max_norm_factor(T squares, T limit) {
  return choose(limit * limit < squares, limit / sqrt(squares), T(1));
}

} // namespace dk

// The CPU engine finds optimizers by name in this list.
#define DK_OPTIMIZERS(X) X(Momentum) X(Nesterov) X(Adam) X(Rmsprop)
