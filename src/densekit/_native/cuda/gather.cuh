// Makes one batch dense, scaled, dropped out and padded, whatever form the data is in.
//
// Each `C::lanes` lanes take up to four quads of one row apiece. With `ahead` set, the job fills
// the next step's copy of the input beside the current step's work, so no step waits for it.
#pragma once
#include "cuda/frame.cuh"

namespace dk {

template <class S>
DK_INLINE Quad<S> read_sparse(const Data &data, const S *values, int row, int column) {
  const i64 end = data.row_starts[row + 1];
  i64 low = data.row_starts[row];
  for (i64 high = end; low < high;) {
    const i64 middle = (low + high) / 2;
    if (data.columns[middle] < column)
      low = middle + 1;
    else
      high = middle;
  }
  Quad<S> q;
#pragma unroll
  for (int i = 0; i < 4; i++)
    q[i] = low < end && data.columns[low] == column + i ? values[low++] : S(0);
  return q;
}

template <class Plan, class C> struct Gather {
  using Real = typename Frame<Plan>::Real;
  static constexpr int columns = C::columns;
  static constexpr int stride = 4 * C::lanes, span = stride * C::quads,
                       segments = ceil_div(columns, span);

  template <class S>
  static DK_INLINE Quad<S> read_dense(const Data &data, const S *values, int row, int column) {
    const S *p = values + row * data.row_stride + column * data.column_stride;
    if constexpr (C::plain)
      return load(values + row * data.row_stride + column);
    if (data.column_stride == 1 && column + 4 <= C::width && u64(p) % alignof(Quad<S>) == 0)
      return load(p);
    Quad<S> q;
#pragma unroll
    for (int i = 0; i < 4; i++)
      q[i] = column + i < C::width ? p[i * data.column_stride] : S(0);
    return q;
  }

  template <class F> static DK_INLINE void convert(Quad<Real> &out, int column, F value) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (column + i < C::width)
        out[i] = value(i);
  }

  template <class S>
  static DK_INLINE void read(Quad<Real> (&out)[C::quads], const Data &data, const S *values,
                             int row, int first) {
    // As many loads are in flight as fit in 16 registers.
    constexpr int group = sizeof(S) < 8 ? C::quads : 2;
#pragma unroll
    for (int q0 = 0; q0 < C::quads; q0 += group) {
      Quad<S> raw[group];
#pragma unroll
      for (int q = q0; q < q0 + group && q < C::quads; q++)
        if (const int column = first + stride * q; column < C::width)
          raw[q - q0] = !C::plain && data.row_starts ? read_sparse(data, values, row, column)
                                                     : read_dense(data, values, row, column);
#pragma unroll
      for (int q = q0; q < q0 + group && q < C::quads; q++)
        if (const int column = first + stride * q; !data.shift)
          convert(out[q], column, [&](int i) { return Real(raw[q - q0][i]); });
        else
          convert(out[q], column,
                  [&](int i) { return data.scaled<Real>(raw[q - q0][i], column + i); });
    }
  }

  // `place(row, column)` says where a quad goes.
  template <class F> static DK_INLINE void fill(const Frame<Plan> &frame, int block, F place) {
    const int unit = block * (threads / C::lanes) + threadIdx.x / C::lanes;
    const int row = unit / segments, first = unit % segments * span + lane() % C::lanes * 4;
    const bool active = frame.slot < frame.count && (C::lanes == 32 || row < Plan::rows);
    Quad<Real> values[C::quads] = {};
    if (const int index = active ? frame.indices()[row] : -1; index >= 0) {
      const Data &data = frame.task().data;
      if constexpr (C::plain)
        read(values, data, static_cast<const float *>(data.values), index, first);
      else
        data.visit([&](auto *source) { read(values, data, source, index, first); });
      if constexpr (C::site >= 0) {
        const Dropout<Real> dropout = frame.dropout(C::site);
#pragma unroll
        for (int q = 0; q < C::quads; q++) {
          const Words draws = dropout.draws(row, first / 4 + C::lanes * q);
#pragma unroll
          for (int i = 0; i < 4; i++)
            values[q][i] *= dropout.factor(draws.at[i]);
        }
      }
      if constexpr (C::coin >= 0) {
        Draws coins = frame.step().draws;
        coins.site += C::coin;
#pragma unroll
        for (int q = 0; q < C::quads; q++) {
          const Words draws = coins.draws(row, first / 4 + C::lanes * q);
#pragma unroll
          for (int i = 0; i < 4; i++)
            values[q][i] = uniform<Real>(draws.at[i]) < values[q][i];
        }
      }
    }
    await_previous_kernel();
#pragma unroll
    for (int q = 0; q < C::quads; q++)
      if (const int column = first + stride * q; active && column < columns)
        store(place(row, column),
              C::Out::exact ? values[q] : as_operand<typename Plan::Precision>(values[q]));
    if (C::marks && active && first == 0) // as learning.cuh describes
      store(place(row, columns), Quad<Real>{{1, 1}});
  }

  static DK_INLINE void run(const Frame<Plan> &now, int block) {
    const Frame<Plan> frame = now.later(C::ahead);
    fill(frame, block,
         [&](int row, int column) { return frame.template view<typename C::Out>(row, column); });
  }
};

} // namespace dk
