// The two ends of a graph, a block for each of its steps. They keep all that changes between
// launches in device memory, so one graph serves any stretch of any epoch.
#pragma once
#include "cuda/frame.cuh"

namespace dk {

// Finds the rows from `first` up to `stop` of a step's batch, and returns their total weight.
template <class Plan>
DK_INLINE double number_rows(const Frame<Plan> &frame, i64 index, int first, int stop) {
  const Task &task = frame.task();
  const i64 start = task.start(index);
  const int rows = task.rows(index);
  double weight = 0;
  for (int i = first + threadIdx.x; i < stop; i += threads) {
    const int row = i < rows ? task.index(start + i) : -1;
    frame.indices()[i] = row;
    if (i < rows)
      weight += task.share(i, row);
  }
  return block_sum(weight);
}

template <class T> DK_INLINE double block_total(const T *parts, int count) {
  double sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += threads)
    sum += parts[i];
  __syncthreads();
  return block_sum(sum);
}

// A tall batch is numbered before `Begin`, in `C::blocks` parts for each step.
template <class Plan, class C> struct NumberRows {
  static DK_INLINE void run(const Frame<Plan> &graph, int block) {
    constexpr int each = ceil_div(Plan::rows, C::blocks);
    const int slot = block / C::blocks, first = block % C::blocks * each;
    await_previous_kernel();
    if (Plan::lane_bytes && slot >= graph.count)
      return;
    const double weight = number_rows(graph.later(slot), graph.cursor() + slot, first,
                                      smaller(first + each, Plan::rows));
    if (threadIdx.x == 0)
      graph.template at<double>(C::weights)[block] = weight;
  }
};

// Finds each step's rows, rates and random keys.
template <class Plan, class C> struct Begin {
  using Real = typename Frame<Plan>::Real;

  static DK_INLINE void run(const Frame<Plan> &graph, int block) {
    await_previous_kernel();
    if (Plan::lane_bytes && block >= graph.count)
      return;
    const Frame<Plan> frame = graph.later(block);
    const Task &task = frame.task();
    const i64 index = frame.cursor() + block, start = task.start(index);
    const int rows = task.rows(index);
    const double weight =
        C::parts ? block_total(frame.template at<double>(C::weights) + block * C::parts, C::parts)
                 : number_rows(frame, index, 0, Plan::rows);
    const Settings &settings = task.settings;
    if (threadIdx.x == 0)
      frame.step() = {task.rates<Real>(index, weight),
                      Real(settings.max_norm),
                      Real(settings.label_smoothing),
                      index,
                      start,
                      rows,
                      Real(weight),
                      task.penalties<Real>(),
                      task.placed(Draws::make(settings.seed, task.steps_done + index, 0)),
                      task.texture};
    for (int site = threadIdx.x; site < Plan::sites; site += threads)
      frame.dropout(site) = task.placed(
          Dropout<Real>::make(task.dropout[site], settings.seed, task.steps_done + index, site),
          site < Plan::pooled_site ? 1 : task.group);
  }
};

// Adds up each step's loss, and moves the cursor past the graph's steps.
template <class Plan, class C> struct End {
  static DK_INLINE void run(const Frame<Plan> &graph, int block) {
    await_previous_kernel();
    if (Plan::lane_bytes && block >= graph.count)
      return;
    const Frame<Plan> frame = graph.later(block);
    const double loss = block_total(frame.row_losses(), Plan::loss_rows);
    const double penalty = block_total(frame.penalties(), Plan::penalty_parts);
    if (threadIdx.x == 0 && frame.task().losses)
      frame.task().report(frame.step().index, loss, penalty, frame.step().rates.per_weight);
    if (threadIdx.x == 0 && block == 0)
      frame.cursor() += frame.count;
  }
};

} // namespace dk
