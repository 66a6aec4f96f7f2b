// The stage "table", which embeds each of a row's last columns: its forward pass and its gradient.
#pragma once
#include "cpu/product.h"
#include "math/tables.h"

namespace dk {

template <class T> struct Table {
  typedef T Entry
      __attribute__((vector_size(entry_width * sizeof(T)), aligned(sizeof(T)), may_alias));

  const std::vector<int> &starts; // each column's first entry, and then their number
  int passed;                     // the columns before those

  template <class F> DK_INLINE void each_column(const T *x, F f) const {
    for (size_t j = 0; j + 1 < starts.size(); j++) {
      const auto [below, share] = Between<T>::of(x[passed + j], starts[j + 1] - starts[j]);
      f(j, starts[j] + below, share);
    }
  }

  void forward(const T *x, const T *parameters, T *out) const {
    const Entry *entries = reinterpret_cast<const Entry *>(parameters);
    Entry *vectors = reinterpret_cast<Entry *>(std::copy_n(x, passed, out));
    each_column(x, [&](int j, int at, T share) {
      vectors[j] = entries[at] * (1 - share) + entries[at + 1] * share;
    });
  }

  // The gradient of `count` entries from `first`, in the order of the rows.
  void gradient(Matrix<T> x, int rows, Matrix<T> delta, int first, int count, T *out) const {
    Entry *sums = reinterpret_cast<Entry *>(out);
    std::fill_n(out, count * entry_width, 0);
    for (int i = 0; i < rows; i++) {
      const Entry *vectors = reinterpret_cast<const Entry *>(delta.at(i, passed));
      each_column(x.at(i), [&](int j, int at, T share) {
        if (u32(at - first) < u32(count))
          sums[at - first] += vectors[j] * (1 - share);
        if (u32(at + 1 - first) < u32(count))
          sums[at + 1 - first] += vectors[j] * share;
      });
    }
  }
};

} // namespace dk
