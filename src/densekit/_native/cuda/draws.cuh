// Draws a Boltzmann machine's units: as a product's epilogue or, where a whole row matters, as a
// job with a block for each row.
#pragma once
#include "cuda/frame.cuh"
#include "math/streams.h"

namespace dk {

// Interpolates in a table of the sigmoid, with `density` entries to 1 from -reach to reach.
template <int reach, int density> struct LookedUpSigmoid {
  u64 texture;
  template <class T> DK_INLINE T operator()(T z) const {
    // Entry i is centred on i + 0.5. The texture unit would take NaN for 0.
    return z == z ? T(look_up(texture, float(z) * density + (reach * density + 0.5f))) : z;
  }
};

template <class Plan, class C> struct Draw {
  using Real = typename Frame<Plan>::Real;
  using Side = typename C::Side;
  using Unit = typename Side::Unit;
  static constexpr int columns = padded(Side::width);
  // The random numbers owe nothing to the product, so they are made while its operands load.
  struct Fetched {
    Quad<Real> biases, uniforms, centres;
    Real weight;
    Penalties<Real> penalties;
  };

  const Frame<Plan> &frame;
  const Step<Real> &step;
  Draws draws;
  Real tally = 0;

  DK_INLINE Draw(const Frame<Plan> &frame) : frame(frame), step(frame.step()), draws(step.draws) {
    draws.site += C::site + 2 * frame.turn;
  }

  // The row's weight in the gradient: negative for a chain, and zero for padding.
  DK_INLINE Real signed_weight(int row) const {
    if constexpr (C::chains > 0)
      return row < C::chains ? -step.total_weight / C::chains : 0;
    const int index = frame.indices()[row];
    const double *weights = frame.task().data.weights;
    return index < 0 ? 0 : C::sign * (weights ? Real(weights[index]) : 1);
  }

  DK_INLINE void fetch_parameters(Fetched &f, int column) const {
    f.biases = fetch(frame.parameters + Side::biases + column);
    if constexpr (C::sign > 0)
      f.centres = fetch(frame.parameters + Side::centres + column);
  }
  DK_INLINE void fetch_rest(Fetched &f, int row, int column) const {
    if constexpr (C::sign > 0)
      f.penalties = step.penalties;
    if constexpr (C::sign != 0)
      f.weight = signed_weight(row);
    if constexpr (C::has_sample && !C::has_streams && !Unit::has_levels) {
      const Words words = draws.draws(row, column / 4);
#pragma unroll
      for (int i = 0; i < 4; i++)
        f.uniforms[i] = uniform<Real>(words.at[i]);
    }
  }

  DK_INLINE Fetched prefetch(int row, int column) const {
    Fetched f = {};
    fetch_parameters(f, column);
    fetch_rest(f, row, column);
    return f;
  }
  friend DK_INLINE void begin_fetch(const Draw &self, Fetched &f, int row, int column) {
    f = {};
    self.fetch_rest(f, row, column);
    if constexpr (C::has_sample)
      pin(f.uniforms.at);
  }
  friend DK_INLINE void end_fetch(const Draw &self, Fetched &f, int, int column) {
    self.fetch_parameters(f, column);
  }

  DK_INLINE Real from_stream(int row, int unit) const {
    if (unit >= Side::count || row >= (C::rows ? C::rows : step.rows))
      return Real(0.5);
    Quad<u32> *words = frame.template at<Quad<u32>>(C::Streams::offset);
    words += 2 * (i64(row) * Side::count + unit);
    Stream stream;
    load_fresh(stream.lfsr.at, words);
    load_fresh(stream.clcg.at, words + 1);
    const u32 bits = stream.next(draws.seed, Side::hidden, row, unit);
    const u32(&a)[4] = stream.lfsr.at, (&b)[4] = stream.clcg.at;
    words[0] = {{a[0], a[1], a[2], a[3]}}, words[1] = {{b[0], b[1], b[2], b[3]}};
    return uniform<Real>(bits);
  }

  // Adds the biases to `inputs`, if that is still to do, and returns them at the row's temperature.
  DK_INLINE Quad<Real> tempered(int row, int column, Quad<Real> &inputs, const Fetched &f) const {
    if constexpr (C::adds_biases)
      inputs += f.biases;
    Quad<Real> z = inputs;
    if constexpr (C::anneals || C::has_betas) {
      Real beta = Side::hidden ? step.after() : step.before();
      if constexpr (C::has_betas)
        beta = fetch_one(frame.template at<double>(C::Betas::offset) + row);
      const Quad<Real> base = fetch(frame.parameters + Side::base + column);
#pragma unroll
      for (int i = 0; i < 4; i++)
        z[i] = heated(inputs[i], base[i], beta);
    }
    return z;
  }

  // Returns the sample.
  DK_INLINE Quad<Real> apply(int row, int column, Quad<Real> inputs, Fetched f) {
    const Quad<Real> z = tempered(row, column, inputs, f);
    Quad<Real> mean, sample = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if constexpr (C::texture_reach > 0)
        mean[i] =
            Unit::mean(z[i], LookedUpSigmoid<C::texture_reach, C::texture_density>{step.texture});
      else
        mean[i] = Unit::mean(z[i], ComputedSigmoid());
      if constexpr (C::has_streams)
        f.uniforms[i] = from_stream(row, column + i);
      if constexpr (C::has_sample)
        sample[i] = Unit::draw(z[i], mean[i], f.uniforms[i]);
    }
    return keep(row, column, inputs, mean, sample, f);
  }

  DK_INLINE Quad<Real> keep(int row, int column, const Quad<Real> &inputs, Quad<Real> mean,
                            Quad<Real> sample, const Fetched &f) {
    if constexpr (C::has_total) {
      Quad<Real> total = fetch(frame.template view<typename C::Total>(row, column));
      total += mean;
      store(frame.template view<typename C::Total>(row, column), total);
    }
    if constexpr (C::has_known) {
      const Quad<Real> known = fetch(frame.template view<typename C::Known>(row, column));
#pragma unroll
      for (int i = 0; i < 4; i++)
        sample[i] = known[i] == known[i] ? known[i] : sample[i];
    }
    if constexpr (C::has_tally) {
      const Quad<Real> base = fetch(frame.parameters + Side::base + column);
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (column + i < Side::width)
          tally += gain<Unit, Side::hidden>(C::anneals, inputs[i], sample[i], f.biases[i], base[i],
                                            step.before(), step.after());
    }
    if constexpr (C::has_sample)
      sample = write<typename C::Sample, C::marks_sample, C::stores_sample>(row, column, sample, 1);
    if constexpr (C::has_mean) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if constexpr (C::sign > 0)
          mean[i] += f.penalties.pull(f.centres[i]);
        if constexpr (C::sign != 0)
          mean[i] = f.weight == 0 ? 0 : mean[i] * f.weight;
      }
      write<typename C::Mean, C::sign != 0>(row, column, mean, f.weight);
    }
    return sample;
  }

  // Padding stays zero. A row of a stack has its mark after it; learning.cuh says why.
  template <class View, bool marks, bool stores = true>
  DK_INLINE Quad<Real> write(int row, int column, Quad<Real> values, Real mark) const {
    using Precision = typename Plan::Precision;
#pragma unroll
    for (int i = 0; i < 4; i++)
      values[i] = Side::width == columns || column + i < Side::width ? values[i] : 0;
    if constexpr (stores)
      store(frame.template view<View>(row, column),
            View::exact ? values : as_operand<Precision>(values));
    if (stores && marks && column == 0)
      store(frame.template view<View>(row, columns), as_operand<Precision>(Quad<Real>{{mark}}));
    return values;
  }

  DK_INLINE void finish(int) const {}
};

// Calls f(column) for the block's share of the quads from `first` up to `stop`.
template <class F> DK_INLINE void each_quad_of_row(int first, int stop, F f) {
#pragma unroll 2
  for (int column = first + 4 * threadIdx.x; column < stop; column += 4 * threads)
    f(column);
}

// Takes a row of softmax units through shared memory, `span` at a time, with a thread for each.
template <class Side, int span, class Real> struct Levels {
  static constexpr int levels = Side::levels, size = span * levels;
  static_assert(size % 16 == 0 && span <= threads, "a span must be whole tiles of columns");

  Real *means = reinterpret_cast<Real *>(shared_memory());

  // fill(column, place) puts a quad of inputs at `means + place`. use(unit, place, its log
  // partition) follows once they are means, and then drain(column, place).
  template <class Fill, class Use, class Drain>
  DK_INLINE void run(Fill fill, Use use, Drain drain) const {
    for (int first = 0; first < Side::width; first += size) {
      const int stop = smaller(first + size, padded(Side::width));
      each_quad_of_row(first, stop, [&](int column) { fill(column, column - first); });
      __syncthreads();
      if (const int unit = first / levels + threadIdx.x; threadIdx.x < span && unit < Side::count) {
        Real *own = means + threadIdx.x * levels;
        const Real top = SoftmaxUnit::lower(own, levels);
        for (int i = 0; i < levels; i++)
          own[i] = exp(own[i]);
        use(unit, threadIdx.x * levels, top + log(SoftmaxUnit::normalise(own, levels)));
      }
      __syncthreads();
      each_quad_of_row(first, stop, [&](int column) { drain(column, column - first); });
    }
  }
};

template <class Plan, class C> struct DrawRows {
  using Real = typename Frame<Plan>::Real;
  using D = typename C::Epilogue;
  using Side = typename D::Side;

  static DK_INLINE void draw_levels(const Frame<Plan> &frame, Draw<Plan, D> &draw, int row) {
    const Levels<Side, C::span, Real> shared;
    Real *samples = shared.means + shared.size; // which first hold what is present
    const auto fill = [&](int column, int place) {
      Quad<Real> inputs = fetch(frame.template view<typename C::Inputs>(row, column));
      store(shared.means + place, draw.tempered(row, column, inputs, draw.prefetch(row, column)));
      if constexpr (D::has_present)
        store(samples + place, fetch(frame.template view<typename D::Present>(row, column)));
    };
    const auto use = [&](int unit, int place, Real) {
      Real chance;
      if constexpr (D::has_streams)
        chance = draw.from_stream(row, unit);
      else
        chance = uniform<Real>(pick(draw.draws.draws(row, unit / 4).at, unit % 4));
      bool present = !D::has_present;
      for (int i = 0; i < Side::levels; i++) {
        present = present || samples[place + i] != 0;
        samples[place + i] = 0;
      }
      samples[place + SoftmaxUnit::level(shared.means + place, Side::levels, chance)] = present;
    };
    shared.run(fill, use, [&](int column, int place) {
      draw.keep(row, column, {}, load(shared.means + place), load(samples + place),
                draw.prefetch(row, column));
    });
  }

  static DK_INLINE void run(const Frame<Plan> &frame, int row) {
    Draw<Plan, D> draw(frame);
    await_previous_kernel();
    if constexpr (Side::Unit::has_levels)
      draw_levels(frame, draw, row);
    else
      each_quad_of_row(0, padded(Side::width), [&](int column) {
        draw.apply(row, column, fetch(frame.template view<typename C::Inputs>(row, column)),
                   draw.prefetch(row, column));
      });
    if constexpr (D::has_tally) {
      const double sum = block_sum(double(draw.tally));
      if (double *tally = frame.template at<double>(D::Tally::offset) + row; threadIdx.x == 0)
        *tally = fetch_one(tally) + sum;
    }
  }
};

// The log of a row's unnormalised probability, with one side summed out.
template <class Plan, class C> struct Marginal {
  using Real = typename Frame<Plan>::Real;
  using Summed = typename C::Summed;
  using Own = typename C::Own;

  static DK_INLINE void run(const Frame<Plan> &frame, int row) {
    const auto inputs = [&](int column) {
      return fetch(frame.template view<typename C::Inputs>(row, column));
    };
    await_previous_kernel();
    double sum = 0;
    if constexpr (Summed::Unit::has_levels) {
      const Levels<Summed, C::span, Real> shared;
      shared.run([&](int column, int place) { store(shared.means + place, inputs(column)); },
                 [&](int, int, Real log_partition) { sum += log_partition; }, [](int, int) {});
    } else {
      each_quad_of_row(0, Summed::width, [&](int column) {
        const Quad<Real> z = inputs(column);
#pragma unroll
        for (int i = 0; i < 4; i++)
          sum += column + i < Summed::width ? Summed::Unit::log_partition(z[i]) : 0;
      });
    }
    each_quad_of_row(0, Own::width, [&](int column) {
      const Quad<Real> given = fetch(frame.template view<typename C::Given>(row, column));
      const Quad<Real> biases = fetch(frame.parameters + Own::biases + column);
#pragma unroll
      for (int i = 0; i < 4; i++)
        sum += column + i < Own::width ? given[i] * biases[i] + Own::Unit::log_base(given[i]) : 0;
    });
    sum = block_sum(sum);
    if (threadIdx.x == 0)
      store(frame.template view<typename C::Out>(row), Quad<Real>{{Real(sum)}});
  }
};

} // namespace dk
