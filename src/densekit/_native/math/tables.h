// Where a value falls among a column's entries: the twin of `neighbours` in the reference engine.
#pragma once
#include "math/scalar.h"

namespace dk {

constexpr int entry_width = 4, entry_grain = 32;

template <class T> struct Between {
  int below;
  T share; // of the entry above

  // Whatever the position, even NaN, both entries are among the column's `size`.
  static DK_INLINE Between of(T position, int size) {
    position = smaller(larger(T(0), position), T(size - 1));
    const int below = smaller(int(position), size - 2);
    return {below, position - below};
  }
};

} // namespace dk
