// Tempering and learning in a Boltzmann machine. _plan/primitives.py says what each step means.
#pragma once
#include "math/optimizers.h"
#include "math/units.h"

namespace dk {

// What a step of learning needs besides `Rates`.
template <class T> struct Penalties {
  T l1, sparsity_target, sparsity_cost;

  // What the sparsity penalty adds to a hidden unit's mean on the data.
  DK_INLINE T pull(T centre) const { return sparsity_cost * (sparsity_target - centre); }
};

template <class T> DK_INLINE T heated(T input, T base, T beta) {
  return base + beta * (input - base);
}

// What a unit adds to its row's tally. A step that anneals goes from `before` to `after`.
template <class Unit, bool hidden, class T>
DK_INLINE T gain(bool anneals, T input, T sample, T bias, T base, T before, T after) {
  if constexpr (!hidden)
    return sample * (bias - base) * (anneals ? after - before : T(1));
  else if (anneals)
    return Unit::log_partition(heated(input, base, after)) -
           Unit::log_partition(heated(input, base, before));
  else
    return sample * (input - base);
}

DK_INLINE bool exchanges(double cold_beta, double hot_beta, double cold_tally, double hot_tally,
                         double uniform) {
  return uniform < exp((cold_beta - hot_beta) * (hot_tally - cold_tally));
}

// A parameter's next value, from the likelihood's gradient summed over the batch.
template <bool is_weight, class T>
DK_INLINE T ascended(T parameter, T sum, T *velocity, const Rates<T> &r, T l1) {
  T descent = -sum * r.per_weight;
  if (is_weight)
    descent = descent + Penalty<T>{l1, T(0.5) * r.alpha}.slope(parameter);
  return parameter + Momentum::change(descent, velocity, r);
}

// A hidden centre's next value. `sum` is over the data's rows, of what the gradient's product saw:
// the weighted means with their pull, less the centre if `centred`.
template <class T>
DK_INLINE T next_centre(T centre, T sum, bool centred, T per_weight, const Penalties<T> &p) {
  const T change = sum * per_weight - p.pull(centre) - (centred ? T(0) : centre);
  return choose(T(0) < per_weight, centre + T(0.1) * change, centre);
}

} // namespace dk
