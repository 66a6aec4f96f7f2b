// The two ends of a graph, a block for each of its steps. They keep all that changes between
// launches in device memory, so one graph serves any stretch of any epoch.
#pragma once
#include "cuda/frame.cuh"

namespace dk {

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
    double weight = 0;
    for (int i = threadIdx.x; i < Plan::rows; i += threads) {
      const int row = i < rows ? task.index(start + i) : -1;
      frame.indices()[i] = row;
      if (i < rows)
        weight += task.share(i, row);
    }
    weight = block_sum(weight);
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
  template <class Real> static DK_INLINE double total(const Real *parts, int count) {
    double sum = 0;
#pragma unroll 8
    for (int i = threadIdx.x; i < count; i += threads)
      sum += parts[i];
    __syncthreads();
    return block_sum(sum);
  }

  static DK_INLINE void run(const Frame<Plan> &graph, int block) {
    await_previous_kernel();
    if (Plan::lane_bytes && block >= graph.count)
      return;
    const Frame<Plan> frame = graph.later(block);
    const double loss = total(frame.row_losses(), Plan::loss_rows);
    const double penalty = total(frame.penalties(), Plan::penalty_parts);
    if (threadIdx.x == 0 && frame.task().losses)
      frame.task().report(frame.step().index, loss, penalty, frame.step().rates.per_weight);
    if (threadIdx.x == 0 && block == 0)
      frame.cursor() += frame.count;
  }
};

} // namespace dk
