// The units of a Boltzmann machine: the twins of _math/units.py.
//
// `mean` is handed the sigmoid to use, and `draw` what `mean` gave.
#pragma once
#include "math/normal.h"

namespace dk {

struct ComputedSigmoid {
  template <class T> DK_INLINE T operator()(T z) const { return sigmoid(z); }
};

struct FlatUnit {
  static constexpr bool has_levels = false;
  template <class T> static DK_INLINE T log_base(T) { return T(0); }
};

struct BernoulliUnit : FlatUnit {
  template <class T, class S> static DK_INLINE T mean(T z, S squash) { return squash(z); }
  template <class T> static DK_INLINE T draw(T, T mean, T uniform) {
    return choose(uniform < mean, T(1), T(0));
  }
  template <class T> static DK_INLINE T log_partition(T z) {
    return larger(z, T(0)) + log1p(exp(smaller(z, -z)));
  }
};

struct SpinUnit : FlatUnit {
  template <class T, class S> static DK_INLINE T mean(T z, S squash) {
    return T(2) * squash(z + z) - T(1);
  }
  template <class T> static DK_INLINE T draw(T, T mean, T uniform) {
    return choose(T(2) * uniform - T(1) < mean, T(1), T(-1));
  }
  template <class T> static DK_INLINE T log_partition(T z) {
    return BernoulliUnit::log_partition(z + z) - z;
  }
};

// Its functions take one unit's `levels` neighbouring values. Engines call `lower`, then replace
// each value by its exp, and pass those weights to the other two.
struct SoftmaxUnit : FlatUnit {
  static constexpr bool has_levels = true;
  // Subtracts the largest input, and returns it.
  template <class T> static DK_INLINE T lower(T *z, int levels) {
    T top = z[0];
    for (int i = 1; i < levels; i++)
      top = larger(top, z[i]);
    for (int i = 0; i < levels; i++)
      z[i] -= top;
    return top;
  }
  // Turns weights into means, and returns what they summed to.
  template <class T> static DK_INLINE T normalise(T *weights, int levels) {
    T total = 0;
    for (int i = 0; i < levels; i++)
      total += weights[i];
    const T inverse = 1 / total;
    for (int i = 0; i < levels; i++)
      weights[i] *= inverse;
    return total;
  }
  template <class T> static DK_INLINE int level(const T *means, int levels, T uniform) {
    int passed = 0;
    T sum = 0;
    for (int i = 0; i + 1 < levels; i++)
      passed += (sum += means[i]) <= uniform;
    return passed;
  }
};

struct GaussianUnit {
  static constexpr bool has_levels = false;
  template <class T, class S> static DK_INLINE T mean(T z, S) { return z; }
  template <class T> static DK_INLINE T draw(T z, T, T uniform) {
    return z + normal_quantile(uniform);
  }
  template <class T> static DK_INLINE T log_partition(T z) {
    return T(0.5) * z * z + T(log_root_tau);
  }
  template <class T> static DK_INLINE T log_base(T state) { return T(-0.5) * state * state; }
};

struct RectifiedUnit : GaussianUnit {
  template <class T, class S> static DK_INLINE T mean(T z, S) {
    // Far below zero the two terms cancel, so a series takes their place.
    const T y = T(1) / (z * z), far = (y * (T(2) - T(10) * y) - T(1)) / z;
    return choose(z < T(-100), far, z + exp(-log_partition(z)));
  }
  // The draw is z + x, where the tail beyond x is `uniform` times that beyond -z.
  template <class T> static DK_INLINE T draw(T z, T, T uniform) {
    const T size = larger(z, -z), log_small = log_tail(size, mills(size)), small = exp(log_small);
    const T below = T(1) - uniform + uniform * choose(z < T(0), T(1) - small, small);
    const T log_above = log(uniform) + choose(z < T(0), log_small, log(T(1) - small));
    const T x = tail_quantile(choose(below < T(0.5), log(below), log_above));
    return larger(z + choose(below < T(0.5), -x, x), T(0));
  }
  template <class T> static DK_INLINE T log_partition(T z) {
    const T size = larger(z, -z), ratio = mills(size);
    const T mass = T(1) - exp(log_tail(size, ratio));
    return choose(z < T(0), log(ratio), GaussianUnit::log_partition(z) + log(mass));
  }
};

struct PoissonUnit {
  static constexpr bool has_levels = false;
  static DK_INLINE double count(double z, double uniform) {
    const double rate = exp(z), mode = floor(rate);
    if (!(rate <= 65536)) {
      const double x = normal_quantile(uniform);
      return floor(rate + sqrt(rate) * x + (x * x + 2) / 6);
    }
    double above = exp(mode < 2 ? mode * z - rate : mode * z - rate - log_factorial(mode));
    double below = above, left = uniform - above;
    for (double distance = 1; left >= 0 && above > 1e-18; distance++) {
      above = above * rate / (mode + distance);
      below = below * (mode - distance + 1) / rate;
      if (left < above + below)
        return left < above ? mode + distance : mode - distance;
      left -= above + below;
    }
    return mode;
  }
  template <class T, class S> static DK_INLINE T mean(T z, S) { return exp(z); }
  template <class T> static DK_INLINE T draw(T z, T, T uniform) {
    return lane_by_lane([](double z, double u) { return count(z, u); }, z, uniform);
  }
  template <class T> static DK_INLINE T log_partition(T z) { return exp(z); }
  template <class T> static DK_INLINE T log_base(T state) {
    return lane_by_lane([](double count, double) { return -log_factorial(count); }, state, state);
  }
};

} // namespace dk

// The CPU engine finds units by name in this list.
#define DK_UNITS(X)                                                                                \
  X(BernoulliUnit) X(SpinUnit) X(SoftmaxUnit) X(GaussianUnit) X(RectifiedUnit) X(PoissonUnit)
