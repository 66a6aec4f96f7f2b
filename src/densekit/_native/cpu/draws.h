// What becomes of one row of a Boltzmann machine's inputs: a sample and means, or a marginal.
#pragma once
#include "cpu/epilogues.h"
#include "math/gibbs.h"
#include "math/streams.h"

namespace dk {

// One side, as _engines/cpu/gibbs.py packs it. The last three are offsets into the parameters.
struct Side {
  i64 unit, count, levels, biases, centres, base;
  int width() const { return count * levels; }
};

// Uniform numbers for the 64 columns of a row from `first`.
template <class T> DK_INLINE void fill_uniforms(T *out, Draws draws, int row, int first) {
  for (int quad = 0; quad < 16; quad++) { // a fixed count, so that it is vectorised
    const Words words = draws.draws(row, first / 4 + quad);
    for (int i = 0; i < 4; i++)
      out[4 * quad + i] = uniform<T>(words.at[i]);
  }
}

// Replaces a row of softmax units' inputs by their means. With `logs`, returns the sum of their
// log partitions.
template <class T> double softmax_means(T *z, const Side &side, bool logs) {
  double sum = 0;
  for (int unit = 0; unit < side.count; unit++)
    sum += SoftmaxUnit::lower(z + unit * side.levels, side.levels);
  each_pack_of_row<T>(side.width(),
                      [&](int j, int left) { exp(Pack<T>::load(z + j, left)).store(z + j); });
  for (int unit = 0; unit < side.count; unit++)
    if (const T total = SoftmaxUnit::normalise(z + unit * side.levels, side.levels); logs)
      sum += log(total);
  return sum;
}

// The sum of the log partitions of a row of inputs, which is used up.
template <class T> double summed_out(T *inputs, const Side &side) {
  double sum = 0;
  with_unit(side.unit, [&](auto unit) {
    if constexpr (unit.has_levels)
      sum = softmax_means(inputs, side, true);
    else
      sum = row_sum<T>(side.count, [&](int j, int left) {
        return unit.log_partition(Pack<T>::load(inputs + j, left));
      });
  });
  return sum;
}

// The part of the log probability of a row of states that owes nothing to the other side.
template <class T> double own_terms(const T *states, const Side &side, const T *parameters) {
  double sum = 0;
  with_unit(side.unit, [&](auto unit) {
    sum = row_sum<T>(side.width(), [&](int j, int left) {
      const Pack<T> state = Pack<T>::load(states + j, left);
      return state * Pack<T>::load(parameters + side.biases + j, left) + unit.log_base(state);
    });
  });
  return sum;
}

// One row of the primitive `Draw`. A pointer is null where the primitive has no such buffer.
template <class T> struct RowDraw {
  using P = Pack<T>;

  const Side &side;
  bool hidden, heats, anneals;
  const T *biases, *base;
  T beta, before, after;
  Draws draws;
  int row;
  T *inputs, *sample, *mean, *total;
  const T *known, *present;
  Stream *streams;
  double *tally;

  void run() const {
    with_unit(side.unit, [&](auto unit) {
      if constexpr (unit.has_levels)
        draw_levels();
      else
        draw_values(unit);
      if (known)
        for (int j = 0; j < side.width(); j++)
          sample[j] = known[j] == known[j] ? known[j] : sample[j];
      if (tally && !hidden)
        add_gain<FlatUnit, false>();
      if constexpr (!unit.has_levels)
        if (tally && hidden)
          add_gain<decltype(unit), true>();
    });
  }

private:
  DK_INLINE P input(int j, int left) const {
    const P x = P::load(inputs + j, left);
    return heats ? heated(x, P::load(base + j, left), P(beta)) : x;
  }

  DK_INLINE void keep_mean(P value, int j, int left) const {
    if (mean)
      value.store(mean + j, left);
    if (total)
      (P::load(total + j, left) + value).store(total + j, left);
  }

  // Calls f(first unit, units, their uniform numbers) for up to 64 units at a time.
  template <class F> DK_INLINE void each_span(F f) const {
    for (int first = 0; first < side.count; first += 64) {
      alignas(64) T uniforms[64];
      const int count = std::min<int>(64, side.count - first);
      if (streams)
        for (int i = 0; i < 64; i++)
          uniforms[i] = uniform<T>(
              i < count ? streams[first + i].next(draws.seed, hidden, row, first + i) : 0);
      else if (sample)
        fill_uniforms(uniforms, draws, row, first);
      f(first, count, uniforms);
    }
  }

  template <class Unit> void draw_values(Unit) const {
    each_span([&](int first, int count, const T *uniforms) {
      each_pack_of_row<T>(count, [&](int j, int left) {
        const P z = input(first + j, left), value = Unit::mean(z, ComputedSigmoid());
        keep_mean(value, first + j, left);
        if (sample)
          Unit::draw(z, value, P::load(uniforms + j)).store(sample + first + j, left);
      });
    });
  }

  void draw_levels() const {
    const int width = side.width(), levels = side.levels;
    if (heats)
      each_pack_of_row<T>(width, [&](int j, int left) { input(j, left).store(inputs + j); });
    softmax_means(inputs, side, false);
    each_pack_of_row<T>(width, [&](int j, int left) { keep_mean(P::load(inputs + j), j, left); });
    if (!sample)
      return;
    std::fill_n(sample, width, 0);
    each_span([&](int first, int count, const T *uniforms) {
      for (int i = 0, at = first * levels; i < count; i++, at += levels)
        if (!present || std::any_of(present + at, present + at + levels, [](T x) { return x; }))
          sample[at + SoftmaxUnit::level(inputs + at, levels, uniforms[i])] = 1;
    });
  }

  template <class Unit, bool of_hidden> void add_gain() const {
    *tally += row_sum<T>(side.width(), [&](int j, int left) {
      const auto at = [&](const T *values) { return P::load(values + j, left); };
      return gain<Unit, of_hidden>(anneals, at(inputs), at(sample), at(biases), at(base), P(before),
                                   P(after));
    });
  }
};

} // namespace dk
