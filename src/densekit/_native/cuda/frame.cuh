// What every kernel is given, and how a kernel is made of jobs.
//
// A kernel runs one or more independent jobs, each on its own range of blocks. A job is a template
// on two generated structs: `Plan`, which all kernels of a plan share, and its own configuration.
// _engines/cuda/jobs.py describes their fields. Every job calls `await_previous_kernel` in every
// thread, before it writes to global memory.
#pragma once
#include "cuda/memory.cuh"
#include "math/source.h"

namespace dk {

// What the kernels of one step need to know, worked out before the first of them starts.
template <class Real> struct alignas(16) Step {
  Rates<Real> rates;
  Real max_norm, label_smoothing;
  i64 index, start; // the step's place in the task, and its first row's place in the order
  // For a Boltzmann machine.
  int rows;
  Real total_weight;
  Penalties<Real> penalties;
  Draws draws; // of site 0
  u64 texture;

  // The schedule's two numbers, in a step that anneals.
  DK_INLINE Real before() const { return rates.size; }
  DK_INLINE Real after() const { return rates.decay; }
};

template <bool condition, class Yes, class No> struct Choice {
  using type = Yes;
};
template <class Yes, class No> struct Choice<false, Yes, No> {
  using type = No;
};

template <class Plan> struct Frame {
  using Precision = typename Plan::Precision;
  using Real = typename Precision::Real;
  using Operand = typename Precision::Operand;
  template <class View> using Element = typename Choice<View::exact, Real, Operand>::type;

  char *arena;       // the plan's buffers
  Real *parameters;  // one model's, padded
  Real *slots;       // the optimizer's, or the gradient if the plan updates nothing
  Operand *operands; // the parameters as products read them: a 16-bit copy, or the same memory
  int slot, count;   // this step's place among those of one graph, and their number
  int turn;          // how often this kernel has already run in this step

  template <class T> DK_INLINE T *at(i64 offset) const {
    return reinterpret_cast<T *>(arena + offset);
  }
  template <class View> DK_INLINE Element<View> *view(int row = 0, int column = 0) const {
    char *base = View::in_arena ? arena : reinterpret_cast<char *>(operands);
    base += View::offset + (slot & 1) * i64(View::flip);
    return reinterpret_cast<Element<View> *>(base) + row * i64(View::ld) + column;
  }
  // The parameters, and then each of the optimizer's slots.
  DK_INLINE Real *state(int part) const {
    return part ? slots + (part - 1) * i64(Plan::size) : parameters;
  }
  DK_INLINE Frame later(int steps) const {
    return {arena, parameters, slots, operands, slot + steps, count, turn};
  }

  DK_INLINE const Task &task() const { return *at<Task>(Plan::task); }
  DK_INLINE i64 &cursor() const { return *at<i64>(Plan::cursor); }
  DK_INLINE Step<Real> &step() const { return at<Step<Real>>(Plan::steps)[slot]; }
  DK_INLINE Dropout<Real> &dropout(int site) const {
    return at<Dropout<Real>>(Plan::dropouts)[slot * Plan::sites + site];
  }
  // For each row of the batch, what `Task::index` gives, or -1 if the batch ends before it.
  DK_INLINE int *indices() const { return at<int>(Plan::indices) + slot * i64(Plan::rows); }
  // For a row that stands for a `group` of the batch's, the row of its targets, or else negative.
  template <int group> DK_INLINE int target(int row) const {
    return row * i64(group) < Plan::rows ? target_row(indices()[row * group], group) : -1;
  }
  template <int group> DK_INLINE bool present(int row) const { return target<group>(row) >= 0; }
  DK_INLINE Real *row_losses() const { return at<Real>(Plan::row_losses) + slot * i64(Plan::rows); }
  // For each block or warp that updates weights, their penalty.
  DK_INLINE Real *penalties() const {
    return at<Real>(Plan::penalties) + slot * i64(Plan::penalty_parts);
  }

  static_assert(sizeof(Step<Real>) <= Plan::step_bytes, "the arena's steps are too small");
  static_assert(sizeof(Dropout<Real>) <= Plan::dropout_bytes, "the arena's dropouts are too small");
  static_assert(sizeof(Task) == Plan::task_bytes, "the host packs a different Task");
};

template <class... Items> struct List {};

template <class Plan, class Config, class... Rest>
DK_INLINE void run_jobs(List<Config, Rest...>, const Frame<Plan> &frame, int block) {
  if (sizeof...(Rest) == 0 || block < Config::blocks)
    Config::template Code<Plan, Config>::run(frame, block);
  else if constexpr (sizeof...(Rest) > 0)
    run_jobs(List<Rest...>{}, frame, block - Config::blocks);
}

// In a batch of models, each row of the grid has a lane: a model's state, and an arena.
template <class Jobs, class Plan> DK_INLINE void run_kernel(const Frame<Plan> &first) {
  if constexpr (Plan::lane_bytes > 0) {
    const i64 lane = blockIdx.y;
    Frame<Plan> own = first;
    own.arena += lane * Plan::lane_bytes;
    own.parameters += lane * Plan::size, own.operands += lane * Plan::size;
    own.slots += lane * Plan::size * Plan::slots;
    own.count = int((&own.cursor())[1]);
    if (own.slot < own.count)
      run_jobs(Jobs{}, own, blockIdx.x);
    else
      await_previous_kernel();
  } else {
    run_jobs(Jobs{}, first, blockIdx.x);
  }
}

} // namespace dk

#define DK_KERNEL(name, Plan, Jobs, blocks_per_sm, attributes)                                     \
  extern "C" __global__ void attributes __launch_bounds__(dk::threads, blocks_per_sm)              \
      name(dk::Frame<Plan> frame) {                                                                \
    dk::run_kernel<Jobs>(frame);                                                                   \
  }
