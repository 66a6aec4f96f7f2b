// The stages that are not products: the primitives `Mix` and `Unmix`, short of their epilogues.
#pragma once
#include "cpu/epilogues.h"
#include "math/norms.h"

namespace dk {

// In the order of MIXERS in _plan/network.py.
enum class Mixer : i64 { copy, softmax, layer_norm, batch_norm, embedding, pool, flatten, table };

template <class T> struct Mixing {
  using P = Pack<T>;

  Mixer kind;
  Matrix<T> x;
  int rows, width, steps; // of x. For a pool or a flattening, `steps` of its rows make one
  const int *indices;     // a row of x is absent where this is negative; null if none is
  T *parameters;          // an embedding's table, or rows of scales, shifts, means and variances
  T epsilon, momentum;
  bool batch_statistics, tracks;

  // Batch normalisation takes whole columns, and all the others whole rows.
  void forward(Block block, Matrix<T> out) const {
    if (kind == Mixer::batch_norm)
      return each_strip(block, tracks, [&](int j, int left, Spread<P> spread, T) {
        const P scale = P::load(parameters + j, left);
        for (int i = 0; i < rows; i++)
          (spread.normalised(P::load(x.at(i, j))) * scale).store(out.at(i, j));
      });
    for (int i = block.row; i < block.row + block.rows; i++)
      forward_row(i, out.at(i), block.columns);
  }

  // `out` and `scaled`, which is delta times the normalised values, may have no data.
  void backward(Block block, Matrix<T> delta, Matrix<T> out, Matrix<T> scaled) const {
    if (kind != Mixer::batch_norm) {
      for (int i = block.row; i < block.row + block.rows; i++)
        backward_row(i, delta, out.data ? out.at(i) : nullptr,
                     scaled.data ? scaled.at(i) : nullptr);
      return;
    }
    each_strip(block, false, [&](int j, int left, Spread<P> spread, T count) {
      P sum(0), products(0);
      for (int i = 0; i < rows; i++) {
        const P own = P::load(delta.at(i, j));
        const P product = own * spread.normalised(P::load(x.at(i, j)));
        sum = sum + own, products = products + product;
        if (scaled.data)
          product.store(scaled.at(i, j));
      }
      const P share(batch_statistics / std::max<T>(count, 1)),
          scale = P::load(parameters + j, left);
      for (int i = 0; out.data && i < rows; i++) {
        const P back = spread.back(P::load(x.at(i, j)), P::load(delta.at(i, j)), sum * share,
                                   products * share);
        (present(i) ? back * scale : P(0)).store(out.at(i, j));
      }
    });
  }

private:
  bool present(int row) const { return !indices || indices[row] >= 0; }

  T count_present(int first, int count) const {
    return indices ? std::count_if(indices + first, indices + first + count,
                                   [](int index) { return index >= 0; })
                   : count;
  }

  // Calls f(column, columns left, their spread, the rows present) for each pack's width of columns.
  template <class F> DK_INLINE void each_strip(Block block, bool tracking, F f) const {
    const T count = count_present(0, rows);
    const P share(1 / std::max<T>(count, 1));
    each_pack<T>({0, block.column, 1, block.columns}, [&](int, int j, int left) {
      T *means = parameters + 2 * width + j, *variances = means + width;
      P running_mean = P::load(means, left), running_variance = P::load(variances, left);
      if (!batch_statistics)
        return f(j, left, Spread<P>::of(running_mean, running_variance, P(epsilon)), count);
      const auto average = [&](auto term) {
        P sum(0);
        for (int i = 0; i < rows; i++)
          sum = present(i) ? sum + term(P::load(x.at(i, j))) : sum;
        return sum * share;
      };
      const P mean = average([](P value) { return value; });
      const P variance = average([&](P value) { return (value - mean) * (value - mean); });
      if (tracking) {
        track(running_mean, running_variance, mean, variance, P(count), P(momentum));
        running_mean.store(means, left), running_variance.store(variances, left);
      }
      f(j, left, Spread<P>::of(mean, variance, P(epsilon)), count);
    });
  }

  template <class F> DK_INLINE P row_mean(F f) const { return P(T(row_sum<T>(width, f) / width)); }
  template <class F> DK_INLINE void fill(T *to, F f) const {
    each_pack_of_row<T>(width, [&](int j, int left) { f(j, left).store(to + j); });
  }

  Spread<P> row_spread(const T *in) const {
    const P mean = row_mean([&](int j, int) { return P::load(in + j); });
    const auto square = [&](int j, int) {
      return (P::load(in + j) - mean) * (P::load(in + j) - mean);
    };
    return Spread<P>::of(mean, row_mean(square), P(epsilon));
  }

  void softmax(int row, T *to) const {
    std::copy_n(x.at(row), width, to);
    normalise<T>({0, 0, 1, width}, {to, 0});
    fill(to, [&](int j, int) { return exp(P::load(to + j)); });
  }

  void forward_row(int i, T *to, int columns) const {
    switch (kind) {
    case Mixer::softmax:
      return softmax(i, to);
    case Mixer::layer_norm: {
      const Spread<P> spread = row_spread(x.at(i));
      return fill(to, [&](int j, int left) {
        return spread.normalised(P::load(x.at(i, j))) * P::load(parameters + j, left);
      });
    }
    case Mixer::embedding:
      return void(std::copy_n(parameters + i64(*x.at(i)) * columns, columns, to));
    case Mixer::pool: {
      const P share(1 / std::max<T>(count_present(i * steps, steps), 1));
      return fill(to, [&](int j, int) {
        P sum(0);
        for (int row = i * steps; row < (i + 1) * steps; row++)
          sum = present(row) ? sum + P::load(x.at(row, j)) : sum;
        return sum * share;
      });
    }
    case Mixer::flatten:
      for (int row = i * steps; row < (i + 1) * steps; row++, to += width)
        present(row) ? std::copy_n(x.at(row), width, to) : std::fill_n(to, width, 0);
      return;
    default:
      std::copy_n(x.at(i), width, to);
    }
  }

  void backward_row(int i, Matrix<T> delta, T *to, T *scaled) const {
    const T *above = delta.at(i / steps, kind == Mixer::flatten ? i % steps * width : 0);
    if (kind == Mixer::layer_norm) {
      const Spread<P> spread = row_spread(x.at(i));
      const auto own = [&](int j, int left) {
        return P::load(above + j) * P::load(parameters + j, left);
      };
      const auto normalised = [&](int j) { return spread.normalised(P::load(x.at(i, j))); };
      if (scaled)
        fill(scaled, [&](int j, int) { return P::load(above + j) * normalised(j); });
      const P mean = row_mean(own);
      const P product = row_mean([&](int j, int left) { return own(j, left) * normalised(j); });
      if (to)
        fill(to, [&](int j, int left) {
          return spread.back(P::load(x.at(i, j)), own(j, left), mean, product);
        });
    } else if (kind == Mixer::softmax) {
      softmax(i, to);
      const P total(
          T(row_sum<T>(width, [&](int j, int) { return P::load(to + j) * P::load(above + j); })));
      fill(to, [&](int j, int) { return P::load(to + j) * (P::load(above + j) - total); });
    } else {
      const T count = kind == Mixer::pool ? count_present(i / steps * steps, steps) : 1;
      const P share(present(i) ? 1 / count : 0);
      fill(to, [&](int j, int left) { return P::load(above + j, left) * share; });
    }
  }
};

} // namespace dk
