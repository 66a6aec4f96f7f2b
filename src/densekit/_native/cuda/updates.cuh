// The optimizer's step, where the slots of four parameters are held together.
#pragma once
#include "cuda/memory.cuh"
#include "math/optimizers.h"

namespace dk {

// `updated`, for the i-th of the four.
template <class Optimizer, bool is_weight, bool penalised, class T>
DK_INLINE T updated_in_quad(T parameter, T sum, Quad<T> (&slots)[Optimizer::slots], int i,
                            const Rates<T> &rates, const Penalty<T> &own = {}) {
  T slot[Optimizer::slots];
#pragma unroll
  for (int s = 0; s < Optimizer::slots; s++)
    slot[s] = slots[s][i];
  parameter = updated<Optimizer, is_weight, penalised>(parameter, sum, slot, rates, own);
#pragma unroll
  for (int s = 0; s < Optimizer::slots; s++)
    slots[s][i] = slot[s];
  return parameter;
}

} // namespace dk
