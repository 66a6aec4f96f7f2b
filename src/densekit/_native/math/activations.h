// Activations: the twins of _math/activations.py. All of them pass NaN on, so divergence shows.
#pragma once
#include "math/scalar.h"

namespace dk {

struct Identity {
  static constexpr bool slope_from_output = true, is_formula = false;
  template <class T> static DK_INLINE T value(T z) { return z; }
  template <class T> static DK_INLINE T slope(T) { return T(1); }
};

struct Logistic {
  static constexpr bool slope_from_output = true, is_formula = false;
  template <class T> static DK_INLINE T value(T z) { return sigmoid(z); }
  template <class T> static DK_INLINE T slope(T out) { return out * (T(1) - out); }
};

struct Tanh {
  static constexpr bool slope_from_output = true, is_formula = false;
  template <class T> static DK_INLINE T value(T z) { return tanh(z); }
  template <class T> static DK_INLINE T slope(T out) { return T(1) - out * out; }
};

struct Relu {
  static constexpr bool slope_from_output = true, is_formula = false;
  template <class T> static DK_INLINE T value(T z) { return choose(z < T(0), T(0), z); }
  template <class T> static DK_INLINE T slope(T out) { return choose(T(0) < out, T(1), T(0)); }
};

struct LeakyRelu {
  static constexpr bool slope_from_output = true, is_formula = false;
  static constexpr double leak = 0.01;
  template <class T> static DK_INLINE T value(T z) { return choose(z < T(0), T(leak) * z, z); }
  template <class T> static DK_INLINE T slope(T out) { return choose(T(0) < out, T(1), T(leak)); }
};

struct Gelu {
  static constexpr bool slope_from_output = false, is_formula = false;
  template <class T> static DK_INLINE T normal_cdf(T z) {
    return T(0.5) + T(0.5) * erf(z * T(0.7071067811865476));
  }
  template <class T> static DK_INLINE T value(T z) { return z * normal_cdf(z); }
  template <class T> static DK_INLINE T slope(T z) {
    return normal_cdf(z) + z * exp(T(-0.5) * z * z) * T(0.3989422804014327);
  }
};

struct Silu {
  static constexpr bool slope_from_output = false, is_formula = false;
  template <class T> static DK_INLINE T value(T z) { return z * sigmoid(z); }
  template <class T> static DK_INLINE T slope(T z) {
    T gate = sigmoid(z);
    return gate * (T(1) + z * (T(1) - gate));
  }
};

// Stands in for the activation in a backward pass whose slopes the forward pass stored.
struct StoredSlope {
  template <class T> static DK_INLINE T slope(T stored) { return stored; }
};

} // namespace dk

// The CPU engine finds activations by name in this list.
#define DK_ACTIVATIONS(X) X(Identity) X(Logistic) X(Tanh) X(Relu) X(LeakyRelu) X(Gelu) X(Silu)
