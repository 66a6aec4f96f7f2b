// The tail of the normal distribution and its inverse, from exp, log and sqrt alone.
#pragma once
#include "math/scalar.h"

namespace dk {

// Mills's ratio for x >= 0: the tail beyond x, over the density at x. (x + 4) times it is a
// Chebyshev series in (x - 4) / (x + 4).
template <class T> DK_INLINE T mills(T x) {
  constexpr double series[] = {2.4325604285150404,
                               -1.8842545745794834,
                               0.5569566490963817,
                               -0.12161597214420457,
                               0.017360708143727772,
                               -8.03621200729966e-4,
                               -2.52034934805435e-4,
                               4.7383719270581e-5,
                               2.532589136599e-6,
                               -1.540406983991e-6,
                               -8.47496063e-9,
                               5.1853386011e-8,
                               -2.82812933e-10,
                               -1.948656638e-9,
                               -2.4919455e-11,
                               7.9572487e-11,
                               4.618414e-12,
                               -3.290856e-12,
                               -4.36538e-13,
                               1.23007e-13,
                               3.2414e-14,
                               -3.053e-15,
                               -2.018e-15};
  const T inverse = T(1) / (x + T(4)), y = T(1) - T(8) * inverse;
  T near(0), far(0);
  DK_UNROLL_WHOLE
  for (int i = is_single<T> ? 11 : 22; i > 0; i--) {
    const T next = (y + y) * near - far + T(series[i]);
    far = near, near = next;
  }
  return (y * near - far + T(series[0])) * inverse;
}

// The log of the tail beyond x >= 0, given Mills's ratio there.
template <class T> DK_INLINE T log_tail(T x, T ratio) {
  return log(ratio) - T(0.5) * x * x - T(log_root_tau);
}

// The x >= 0 whose tail has this log. Newton's method refines Abramowitz and Stegun's 26.2.22.
template <class T> DK_INLINE T tail_quantile(T wanted) {
  const T s = sqrt(T(-2) * wanted);
  T x = s - (T(2.30753) + T(0.27061) * s) / (T(1) + s * (T(0.99229) + T(0.04481) * s));
  for (int turn = 0; turn < (is_single<T> ? 2 : 3); turn++) {
    x = larger(x, T(0));
    const T ratio = mills(x);
    x = x + (log_tail(x, ratio) - wanted) * ratio;
  }
  return x;
}

template <class T> DK_INLINE T normal_quantile(T p) {
  const T x = tail_quantile(log(smaller(p, T(1) - p)));
  return choose(p < T(0.5), -x, x);
}

} // namespace dk
