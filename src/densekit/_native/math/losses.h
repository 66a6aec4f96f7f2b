// Losses: the twins of _math/losses.py, for one output of one row.
//
// If a loss `normalises`, the engine subtracts the row's log-sum-exp from each score first. If it
// `takes_labels`, the engine passes y = 1 for the row's class and 0 for the others.
#pragma once
#include "math/scalar.h"

namespace dk {

struct SoftmaxLoss {
  static constexpr bool takes_labels = true, normalises = true, is_formula = false;
  template <class T> static DK_INLINE T target(T y, T smoothing, int outputs) {
    return y * (T(1) - smoothing) + smoothing * T(1.0 / outputs);
  }
  template <class T> static DK_INLINE T mean(T score) { return exp(score); }
  template <class T> static DK_INLINE T value(T score, T target) { return -target * score; }
};

struct LogisticLoss {
  static constexpr bool takes_labels = false, normalises = false, is_formula = false;
  template <class T> static DK_INLINE T target(T y, T smoothing, int) {
    return y * (T(1) - smoothing) + smoothing * T(0.5);
  }
  template <class T> static DK_INLINE T mean(T score) { return sigmoid(score); }
  template <class T> static DK_INLINE T value(T score, T target) {
    return larger(score, T(0)) - target * score + log1p(exp(smaller(score, -score)));
  }
};

struct SquaredLoss {
  static constexpr bool takes_labels = false, normalises = false, is_formula = false;
  template <class T> static DK_INLINE T target(T y, T, int) { return y; }
  template <class T> static DK_INLINE T mean(T score) { return score; }
  template <class T> static DK_INLINE T value(T score, T target) {
    return T(0.5) * (score - target) * (score - target);
  }
};

struct PoissonLoss {
  static constexpr bool takes_labels = false, normalises = false, is_formula = false;
  template <class T> static DK_INLINE T target(T y, T, int) { return y; }
  template <class T> static DK_INLINE T mean(T score) { return exp(score); }
  template <class T> static DK_INLINE T value(T score, T target) {
    T log_target = log(choose(T(0) < target, target, T(1)));
    return target * (log_target - score - T(1)) + exp(score);
  }
};

} // namespace dk

// The CPU engine finds losses by name in this list.
#define DK_LOSSES(X) X(SoftmaxLoss) X(LogisticLoss) X(SquaredLoss) X(PoissonLoss)
