// A SIMD register as a number, so that the formulas in math/ run on all its lanes at once.
// Its width is that of the instruction set which the compiler was told to use.
#pragma once
#include "math/scalar.h"

#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>
#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace dk::simd {

#if defined(__AVX512F__)
constexpr int bytes = 64;
#elif defined(__AVX2__)
constexpr int bytes = 32;
#else
constexpr int bytes = 16;
#endif

template <class T> struct Register {
  typedef T type __attribute__((vector_size(bytes)));
};

template <class T> struct Pack {
  using Int = std::conditional_t<sizeof(T) == 4, int, i64>;
  using Vector = typename Register<T>::type;
  using Mask = typename Register<Int>::type;
  static constexpr int lanes = bytes / sizeof(T);
  static constexpr bool single = sizeof(T) == 4;

  Vector v;

  Pack() = default;
  DK_INLINE Pack(Vector v) : v(v) {}
  DK_INLINE explicit Pack(T value) : v(value - Vector{}) {}

  static DK_INLINE Pack load(const T *p) {
    Vector v;
    memcpy(&v, p, bytes);
    return v;
  }
  DK_INLINE void store(T *p) const { memcpy(p, &v, bytes); }

  static DK_INLINE Mask first(int count) {
    Mask index;
    for (int i = 0; i < lanes; i++)
      index[i] = i;
    return index < Int(count);
  }

  // These touch only the first `count` lanes' memory. The other lanes load as zero.
  static DK_INLINE Pack load(const T *p, int count) {
    if (count >= lanes)
      return load(p);
#if defined(__AVX512F__)
    return Vector(_mm512_maskz_loadu_epi32((1 << count * sizeof(T) / 4) - 1, p));
#elif defined(__AVX2__)
    return Vector(_mm256_maskload_epi32(reinterpret_cast<const int *>(p), __m256i(first(count))));
#else
    Vector v{};
    for (int i = 0; i < count; i++)
      v[i] = p[i];
    return v;
#endif
  }
  DK_INLINE void store(T *p, int count) const {
    if (count >= lanes)
      return store(p);
#if defined(__AVX512F__)
    _mm512_mask_storeu_epi32(p, (1 << count * sizeof(T) / 4) - 1, __m512i(v));
#else
    for (int i = 0; i < count; i++)
      p[i] = v[i];
#endif
  }

  // Bit i is set if lane i is not zero.
  DK_INLINE u32 non_zero_bits() const {
#if defined(__AVX512F__)
    return single ? _mm512_cmpneq_ps_mask(__m512(v), __m512{})
                  : _mm512_cmpneq_pd_mask(__m512d(v), __m512d{});
#elif defined(__AVX2__)
    return single ? _mm256_movemask_ps(__m256(v != 0)) : _mm256_movemask_pd(__m256d(v != 0));
#else
    u32 bits = 0;
    for (int i = 0; i < lanes; i++)
      bits |= u32(v[i] != 0) << i;
    return bits;
#endif
  }

  template <class F> DK_INLINE Pack each(F f) const {
    Vector out;
    for (int i = 0; i < lanes; i++)
      out[i] = f(v[i]);
    return out;
  }

  // Lanes from the lower (half = 0) or upper half of a and of b, by turns.
  template <int half> static DK_INLINE Pack interleave(Pack a, Pack b) {
    return interleave<half>(a, b, std::make_integer_sequence<int, lanes>());
  }
  template <int half, int... i>
  static DK_INLINE Pack interleave(Pack a, Pack b, std::integer_sequence<int, i...>) {
#ifdef __clang__
    return __builtin_shufflevector(a.v, b.v, (i / 2 + half * lanes / 2 + i % 2 * lanes)...);
#else
    return __builtin_shuffle(a.v, b.v, Mask{(i / 2 + half * lanes / 2 + i % 2 * lanes)...});
#endif
  }

  template <class Combine> DK_INLINE T reduce(Combine combine) const {
    Pack p = *this;
    for (int left = lanes; left > 1; left /= 2)
      p = combine(interleave<0>(p, p), interleave<1>(p, p));
    return p.v[0];
  }
  DK_INLINE T sum() const {
    return reduce([](Pack a, Pack b) { return a + b; });
  }

  friend DK_INLINE Pack operator+(Pack a, Pack b) { return a.v + b.v; }
  friend DK_INLINE Pack operator-(Pack a, Pack b) { return a.v - b.v; }
  friend DK_INLINE Pack operator*(Pack a, Pack b) { return a.v * b.v; }
  friend DK_INLINE Pack operator/(Pack a, Pack b) { return a.v / b.v; }
  friend DK_INLINE Pack operator-(Pack a) { return -a.v; }
  friend DK_INLINE Mask operator<(Pack a, Pack b) { return Mask(a.v < b.v); }
  friend DK_INLINE Mask operator==(Pack a, Pack b) { return Mask(a.v == b.v); }
  friend DK_INLINE Pack choose(Mask mask, Pack yes, Pack no) { return mask ? yes.v : no.v; }

  friend DK_INLINE Pack sqrt(Pack x) {
#ifdef __AVX512F__
    // Adam's root and division would queue for the one divider. An estimate and a Newton step are
    // within 2 units in the last place. Zero and infinity are their own roots.
    if constexpr (single) {
      const Pack inverse = _mm512_maskz_rsqrt14_ps(-1, x.v), root = x * inverse;
      const Pack refined = root + root * (Pack(0.5) - Pack(0.5) * inverse * root);
      return _mm512_mask_mov_ps(refined.v, _mm512_fpclass_ps_mask(x.v, 0x2E), x.v);
    }
#endif
    // The compiler turns this loop into one instruction, given -fno-math-errno.
    return x.each([](T value) { return ::sqrt(value); });
  }
  friend DK_INLINE Pack sin(Pack x) {
    return x.each([](T value) { return ::sin(value); });
  }
  friend DK_INLINE Pack cos(Pack x) {
    return x.each([](T value) { return ::cos(value); });
  }
  template <class F> friend DK_INLINE Pack lane_by_lane(F f, Pack a, Pack b) {
    for (int i = 0; i < lanes; i++)
      a.v[i] = f(a.v[i], b.v[i]);
    return a;
  }

  // exp(x) is 2^n (1 + rest), where rest = expm1(x - n ln 2) is a short Taylor series.
  struct Reduced {
    Mask n;
    Vector rest;
  };
  static constexpr int fraction_bits = single ? 23 : 52;

  static DK_INLINE Reduced reduce_exponent(Pack x, T limit) {
    // Adding this rounds to a whole number, which is then in the low bits.
    const Pack shifter(T(3 * (i64(1) << (fraction_bits - 1))));
    x = choose(x < Pack(-limit), Pack(-limit), choose(Pack(limit) < x, Pack(limit), x));
    const Pack shifted = x * Pack(1.4426950408889634) + shifter, n = shifted - shifter;
    // ln 2 in two parts, the first so short that its product with n is exact.
    const Pack r = x - n * Pack(0.693359375) + n * Pack(2.1219444005469058e-4);
    constexpr int terms = single ? 7 : 13;
    double coefficient = single ? 1 / 5040.0 : 1 / 6227020800.0;
    Pack series{T(coefficient)};
#pragma GCC unroll 12
    for (int term = terms; term > 1; term--)
      series = series * r + Pack(T(coefficient *= term));
    return {Mask(shifted.v) - Mask(shifter.v), (series * r).v};
  }
  static DK_INLINE Pack power_of_two(Mask n) {
    return Vector((n + (single ? 127 : 1023)) << fraction_bits);
  }

  friend DK_INLINE Pack exp(Pack x) {
    const auto [n, rest] = reduce_exponent(x, single ? 105 : 750);
    // In two factors, so that the result overflows and underflows as it should.
    return (Pack(rest) + Pack(1)) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
  }
  // x is 2^n m, with m within a factor of sqrt(2) of 1, and log m = 2 atanh((m - 1) / (m + 1)).
  friend DK_INLINE Pack log(Pack x) {
    const Mask n = (Mask(x.v) - Mask(Pack(0.7071067811865476).v)) >> fraction_bits;
    const Pack m = Vector(Mask(x.v) - (n << fraction_bits)), s = (m - Pack(1)) / (m + Pack(1));
    Pack series(0);
#pragma GCC unroll 12
    for (int term = single ? 9 : 21; term > 0; term -= 2)
      series = series * (s * s) + Pack(T(2.0 / term));
    const Pack result = Pack(__builtin_convertvector(n, Vector)) * Pack(M_LN2) + series * s;
    const Pack unusual = choose(Mask(x.v == 0), Pack(-INFINITY), choose(x < Pack(0), Pack(NAN), x));
    return choose((Pack(0) < x) & (x < Pack(INFINITY)), result, unusual);
  }
  // The second term is what rounding took from 1 + x.
  friend DK_INLINE Pack log1p(Pack x) {
    const Pack sum = Pack(1) + x;
    const Mask usual = (Pack(0) < sum) & (sum < Pack(INFINITY));
    return log(sum) + choose(usual, (x - (sum - Pack(1))) / sum, Pack(0));
  }
  friend DK_INLINE Pack tanh(Pack x) {
    const auto [n, rest] = reduce_exponent(x + x, 40);
    const Pack scale = power_of_two(n), expm1 = scale * Pack(rest) + (scale - Pack(1));
    return expm1 / (expm1 + Pack(2));
  }
  friend DK_INLINE Pack erf(Pack x) {
    if constexpr (single) { // Abramowitz and Stegun, 7.1.26: the error is under 1.5e-7
      const Mask negative = x < Pack(0);
      const Pack t = Pack(1) / (Pack(1) + Pack(0.3275911) * choose(negative, -x, x));
      Pack series(1.061405429);
      for (const T coefficient : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
        series = series * t + Pack(coefficient);
      const Pack magnitude = Pack(1) - series * t * exp(-x * x);
      return choose(negative, -magnitude, magnitude);
    } else {
      return x.each([](T value) { return ::erf(value); });
    }
  }
};

template <class T> DK_INLINE void transpose(Pack<T> (&rows)[Pack<T>::lanes]) {
  constexpr int lanes = Pack<T>::lanes;
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
    Pack<T> mixed[lanes];
#pragma GCC unroll 8
    for (int i = 0; i < lanes / 2; i++) {
      mixed[2 * i] = Pack<T>::template interleave<0>(rows[i], rows[i + lanes / 2]);
      mixed[2 * i + 1] = Pack<T>::template interleave<1>(rows[i], rows[i + lanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < lanes; i++)
      rows[i] = mixed[i];
  }
}

// Asks for a cache line, into L2. GCC drops a call that only prefetches, but not one with an asm.
DK_INLINE void prefetch(const void *address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

// While it lives, this thread treats denormal numbers as zero. Adam's moments decay into them, and
// some CPUs then run a hundred times slower.
class FlushDenormals {
#if defined(__SSE2__)
  const unsigned before = _mm_getcsr();

public:
  FlushDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before); }
#elif defined(__aarch64__)
  u64 before;

public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(before));
    asm volatile("msr fpcr, %0" ::"r"(before | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" ::"r"(before)); }
#endif
};

} // namespace dk::simd

template <class T> constexpr bool dk::is_single<dk::simd::Pack<T>> = sizeof(T) == 4;
