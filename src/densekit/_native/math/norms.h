// Batch and layer normalisation: the twins of _engines/reference/mixing.py.
#pragma once
#include "math/scalar.h"

namespace dk {

template <class T> struct Spread {
  T mean, inverse; // of the deviation

  static DK_INLINE Spread of(T mean, T variance, T epsilon) {
    return {mean, T(1) / sqrt(variance + epsilon)};
  }
  DK_INLINE T normalised(T x) const { return (x - mean) * inverse; }
  // The derivative by x, from that by the normalised value, and the means of the latter alone and
  // times the normalised value.
  DK_INLINE T back(T x, T delta, T mean_delta, T mean_product) const {
    return (delta - mean_delta - normalised(x) * mean_product) * inverse;
  }
};

// Moves a column's running statistics toward those of `count` rows, with the variance unbiased.
template <class T>
DK_INLINE void track(T &running_mean, T &running_variance, T mean, T variance, T count,
                     T momentum) {
  const T share = choose(T(0) < count, T(1) - momentum, T(0));
  const T unbiased = variance * count / larger(count - T(1), T(1));
  running_mean = running_mean + share * (mean - running_mean);
  running_variance = running_variance + share * (unbiased - running_variance);
}

} // namespace dk
