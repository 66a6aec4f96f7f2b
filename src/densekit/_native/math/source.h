// What the host hands a native engine: the data, the row order and a model's settings.
// _engines/records.py packs these structs; every field is eight bytes wide.
#pragma once
#include "math/gibbs.h"
#include "math/random.h"

namespace dk {

// In the order of SOURCE_TYPES in _plan/inputs.py.
enum class Source : i64 { float64, float32, uint8, int32, int64 };

struct Data {
  const void *values;
  Source source;
  i64 row_stride, column_stride; // of dense values, in elements
  const i64 *row_starts;         // with `columns`, a CSR matrix; null for dense values
  const int *columns;
  const double *shift, *scale; // both null, or one for each column
  const void *y;               // int labels, or one number of the engine's type for each output
  const double *weights;       // null if all are 1
  const u8 *mask;              // for each row, whether it counts; null if all do

  // Calls `f` with `values` as a pointer of its real type.
  template <class F> DK_INLINE void visit(F f) const {
    switch (source) {
    case Source::float64:
      return f(static_cast<const double *>(values));
    case Source::float32:
      return f(static_cast<const float *>(values));
    case Source::uint8:
      return f(static_cast<const u8 *>(values));
    case Source::int32:
      return f(static_cast<const int *>(values));
    case Source::int64:
      return f(static_cast<const i64 *>(values));
    }
  }

  // Scaling is done in double, so that a large offset costs no accuracy.
  template <class T, class S> DK_INLINE T scaled(S value, int column) const {
    return T((double(value) - shift[column]) * scale[column]);
  }
};

struct Order {
  i64 count;
  const int *rows; // null for 0, 1, 2, ...
  i64 keyed;
  u64 key;   // if not keyed, the place of its first row in a batch that ranks share
  i64 steps; // the rows in a run, which stay together

  DK_INLINE int row(i64 position) const {
    const u32 length = steps, run = u32(position) / length;
    const int place = keyed ? permute(run, u32(count) / length, key) : int(run);
    return (rows ? rows[place] : place) * length + u32(position) % length;
  }
};

struct Settings {
  u64 seed;
  double alpha, max_norm, label_smoothing, beta_1, beta_2, epsilon;
  double l1, sparsity_target, sparsity_cost;
  double loss_scale; // if not 0, the loss is this times its mean over the targets
};

// The row of the targets for a `group` of rows whose first has this index. Negative if there is
// none.
DK_INLINE int target_row(int index, int group) {
  return group == 1 || index == -1 ? index : (index < 0 ? -2 - index : index) / group;
}

// A stretch of consecutive batches of one model.
struct Task {
  Data data;
  Order order;
  Settings settings;
  i64 first;              // the first batch's place in the order, in batches
  i64 batch;              // rows in a full batch
  i64 group;              // rows for each row of targets
  i64 steps_done;         // by this model, before the first batch
  const double *dropout;  // a rate for each site
  const double *schedule; // for each step: its size and its decay; null if nothing is updated
  double *losses;         // for each step: the mean loss and the penalty, or else the loss's sum
  void *output;           // for each row: the plan's output
  u64 texture;            // on a GPU, the sigmoid's table, if the plan looks it up

  DK_INLINE i64 start(i64 step) const { return (first + step) * batch; }
  DK_INLINE int rows(i64 step) const { return int(smaller(batch, order.count - start(step))); }

  // The data's row at a position, or -2 minus that row if it is masked.
  DK_INLINE int index(i64 position) const {
    const int row = order.row(position);
    return data.mask && !data.mask[row] ? -2 - row : row;
  }
  // What the batch's i-th row adds to the total that its loss is divided by.
  DK_INLINE double share(int i, int index) const {
    if (settings.loss_scale)
      return (group > 1 ? i % int(group) == 0 : index >= 0) / settings.loss_scale;
    return data.weights ? data.weights[index] : 1;
  }

  // For a buffer that has a row for `each` of the batch's.
  template <class D> DK_INLINE D placed(D draws, i64 each = 1) const {
    draws.place(order.keyed ? 0 : u32(order.key / each));
    return draws;
  }

  template <class T> DK_INLINE Rates<T> rates(i64 step, double total_weight) const {
    const Settings &s = settings;
    double size = 0, decay = 1, per_weight = 1;
    if (schedule) {
      size = schedule[2 * step];
      decay = schedule[2 * step + 1];
      per_weight = total_weight > 0 ? 1 / total_weight : 0;
    }
    return {T(size),         T(decay),    T(s.alpha),      T(per_weight), T(s.beta_1),
            T(1 - s.beta_1), T(s.beta_2), T(1 - s.beta_2), T(s.epsilon)};
  }

  template <class T> DK_INLINE Penalties<T> penalties() const {
    return {T(settings.l1), T(settings.sparsity_target), T(settings.sparsity_cost)};
  }

  DK_INLINE void report(i64 step, double loss, double penalty, double per_weight) const {
    losses[2 * step] = loss * per_weight;
    losses[2 * step + 1] = penalty;
  }
};

} // namespace dk
