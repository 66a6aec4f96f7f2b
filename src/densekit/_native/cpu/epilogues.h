// What becomes of a block of a product's sums, and of a row of scores.
#pragma once
#include "cpu/product.h"
#include "math/activations.h"
#include "math/losses.h"
#include "math/source.h"

namespace dk {

// with_activation(i, f) calls f with the i-th struct of the list; so do the others.
#define DK_CASE(Name)                                                                              \
  if (index-- == 0)                                                                                \
    return f(Name{});
template <class F> DK_INLINE void with_activation(int index, F f) { DK_ACTIVATIONS(DK_CASE) }
template <class F> DK_INLINE void with_loss(int index, F f) { DK_LOSSES(DK_CASE) }
template <class F> DK_INLINE void with_optimizer(int index, F f) { DK_OPTIMIZERS(DK_CASE) }
template <class F> DK_INLINE void with_unit(int index, F f) { DK_UNITS(DK_CASE) }
#undef DK_CASE

// Calls f(row, column, columns left) for each pack of a block.
template <class T, class F> DK_INLINE void each_pack(Block block, F f) {
  for (int row = block.row; row < block.row + block.rows; row++)
    for (int j = 0; j < block.columns; j += Pack<T>::lanes)
      f(row, block.column + j, block.columns - j);
}

// Calls f(column, columns left) for each pack of a row.
template <class T, class F> DK_INLINE void each_pack_of_row(int width, F f) {
  for (int j = 0; j < width; j += Pack<T>::lanes)
    f(j, width - j);
}

// Sums f(column, columns left) over a row.
template <class T, class F> DK_INLINE double row_sum(int width, F f) {
  using P = Pack<T>;
  P sum(0);
  each_pack_of_row<T>(
      width, [&](int j, int left) { sum = sum + choose(P::first(left), f(j, left), P(0)); });
  return sum.sum();
}

// Drops the units of a block, in `out` and, if it has data, in `slope`.
template <class T>
void drop_units(Block block, Dropout<T> dropout, Matrix<T> out, Matrix<T> slope) {
  constexpr int quads = 16;
  const int stop = block.column + block.columns;
  for (int row = block.row; row < block.row + block.rows; row++)
    for (int first = block.column / 4 * 4; first < stop; first += 4 * quads) {
      u32 draws[4 * quads];
      for (int quad = 0; quad < quads; quad++) { // a fixed count, so that it is vectorised
        const Words words = dropout.draws(row, first / 4 + quad);
        for (int i = 0; i < 4; i++)
          draws[4 * quad + i] = words.at[i];
      }
      for (T *values : {out.at(row), slope.data ? slope.at(row) : nullptr})
        for (int j = std::max(first, block.column); values && j < std::min(stop, first + 4 * quads);
             j++)
          values[j] *= dropout.factor(draws[j - first]);
    }
}

template <class T>
void activate(Block block, int activation, const T *biases, Matrix<T> out, Matrix<T> slope) {
  using P = Pack<T>;
  with_activation(activation, [&](auto a) {
    each_pack<T>(block, [&](int row, int column, int left) {
      const P z = P::load(out.at(row, column)) + P::load(biases + column, left), value = a.value(z);
      value.store(out.at(row, column));
      if (slope.data)
        a.slope(a.slope_from_output ? value : z).store(slope.at(row, column));
    });
  });
}

// Multiplies by the slope, which `gates` holds itself if `activation` is negative.
template <class T> void gate(Block block, int activation, Matrix<T> gates, Matrix<T> out) {
  using P = Pack<T>;
  const auto apply = [&](auto a) {
    each_pack<T>(block, [&](int row, int column, int) {
      const P slope = a.slope(P::load(gates.at(row, column)));
      (P::load(out.at(row, column)) * slope).store(out.at(row, column));
    });
  };
  activation < 0 ? apply(StoredSlope{}) : with_activation(activation, apply);
}

template <class T> DK_INLINE Rates<Pack<T>> in_packs(const Rates<T> &r) {
  using P = Pack<T>;
  return {P(r.size),   P(r.decay),  P(r.alpha),  P(r.per_weight), P(r.beta_1),
          P(r.rest_1), P(r.beta_2), P(r.rest_2), P(r.epsilon)};
}

// Uses blocks of a gradient: takes the optimizer's step or, if `optimizer` is negative, adds them
// to the first slot.
template <class T> struct UseGradient {
  using P = Pack<T>;

  int optimizer;
  Matrix<T> parameters;
  T *slots;
  i64 slot_stride;
  Rates<T> rates;
  Penalty<T> own;
  double penalty = 0;

  Prefetcher prefetcher(Block block, int turns) const {
    constexpr int item = sizeof(T);
    Prefetcher p{{}, 0, block.rows, block.columns * item, turns, parameters.ld * item};
    const auto add = [&](const T *array) {
      p.corners[p.arrays++] =
          reinterpret_cast<const char *>(array + block.row * parameters.ld + block.column);
    };
    if (block.columns == parameters.ld) // the hardware follows whole rows by itself
      return p;
    add(slots);
    with_optimizer(optimizer, [&](auto o) {
      add(parameters.data);
      if (o.slots > 1)
        add(slots + slot_stride);
    });
    return p;
  }

  // `sums` starts at the block's corner.
  void apply(Block block, Matrix<T> sums) {
    T *const weights = parameters.data, *const memory = slots;
    const i64 ld = parameters.ld, stride = slot_stride;
    if (block.columns == ld && sums.ld == ld) // whole rows with no gaps are one long row
      block = {block.row, 0, 1, block.rows * block.columns};
    const auto each = [&](auto f) {
      each_pack<T>(block, [&](int row, int column, int left) {
        f(row * ld + column, left, P::load(sums.at(row - block.row, column - block.column)));
      });
    };
    if (optimizer < 0)
      return each([&](i64 at, int left, P sum) {
        (P::load(memory + at, left) + sum).store(memory + at, left);
      });
    const Rates<P> r = in_packs(rates);
    const Penalty<P> by_layer{P(own.l1), P(own.l2)};
    P squared(0), penalties(0);
    with_optimizer(optimizer, [&](auto o) {
      using Optimizer = decltype(o);
      each([&](i64 at, int left, P sum) {
        P slot[Optimizer::slots];
        for (int s = 0; s < Optimizer::slots; s++)
          slot[s] = P::load(memory + s * stride + at, left);
        const P before = P::load(weights + at, left);
        squared = squared + before * before;
        if (own.l1 || own.l2) {
          penalties = penalties + by_layer.value(before);
          updated<Optimizer, true, true>(before, sum, slot, r, by_layer).store(weights + at, left);
        } else {
          updated<Optimizer, true, false>(before, sum, slot, r, by_layer).store(weights + at, left);
        }
        for (int s = 0; s < Optimizer::slots; s++)
          slot[s].store(memory + s * stride + at, left);
      });
    });
    penalty += alpha_penalty(squared.sum(), rates) + penalties.sum();
  }
};

// Subtracts from each row of scores its log-sum-exp. Each pass takes several rows, whose short
// chains of dependent instructions then overlap.
template <class T> void normalise(Block block, Matrix<T> scores) {
  using P = Pack<T>;
  const int width = block.columns;
  each_piece(block.rows, 16, [&](int first, int rows) {
    const Matrix<T> piece = scores.from(block.row + first, 0);
    T tops[16], sums[16];
    for (int i = 0; i < rows; i++) {
      P top(*piece.at(i));
      for (int j = 0; j < width; j += P::lanes)
        top = larger(top, choose(P::first(width - j), P::load(piece.at(i, j)), top));
      tops[i] = top.reduce([](P a, P b) { return larger(a, b); });
    }
    for (int i = 0; i < rows; i++) {
      P sum(0);
      for (int j = 0; j < width; j += P::lanes)
        sum = sum + choose(P::first(width - j), exp(P::load(piece.at(i, j)) - P(tops[i])), P(0));
      sums[i] = sum.sum();
    }
    for (int i = 0; i < rows; i++) {
      const P log_sum(log(sums[i]));
      for (int j = 0; j < width; j += P::lanes)
        (P::load(piece.at(i, j)) - P(tops[i]) - log_sum).store(piece.at(i, j));
    }
  });
}

// Writes a row's weighted delta, and returns its loss. `y` is the data set's targets.
template <class Loss, class T>
T row_loss(const T *scores, int width, const void *y, i64 index, T smoothing, T weight, T *delta) {
  using P = Pack<T>;
  const T *targets = static_cast<const T *>(y) + index * width;
  // A narrow row is cheaper one value at a time than in a mostly empty pack.
  const int packed = Loss::takes_labels ? width : width - width % P::lanes;
  P losses(0);
  for (int j = 0; j < packed; j += P::lanes) {
    P wanted;
    if constexpr (Loss::takes_labels) {
      const int label = static_cast<const int *>(y)[index] - j;
      wanted = choose(P::first(label + 1) & ~P::first(label), P(1), P(0));
    } else {
      wanted = P::load(targets + j);
    }
    const P score = P::load(scores + j), target = Loss::target(wanted, P(smoothing), width);
    losses = losses + choose(P::first(width - j), Loss::value(score, target), P(0));
    ((Loss::mean(score) - target) * P(weight)).store(delta + j);
  }
  T loss = losses.sum();
  for (int j = packed; j < width; j++) {
    const T target = Loss::target(targets[j], smoothing, width);
    loss += Loss::value(scores[j], target);
    delta[j] = (Loss::mean(scores[j]) - target) * weight;
  }
  return loss;
}

} // namespace dk
