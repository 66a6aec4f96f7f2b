// The kernels around a batch of models, which has a lane for each: a block here, and a row of the
// grid in a plan's kernels.
#pragma once
#include "cuda/memory.cuh"
#include "math/losses.h"
#include "math/source.h"

namespace dk {

// What one lane is to do. It is idle if it has no steps.
struct Ticket {
  Task task;
  i64 steps;
};

struct Deal {
  const Ticket *tickets;
  char *tasks; // the first lane's, which its cursor and its number of steps follow
  i64 lane_bytes, first, most;
};

struct Tallies {
  const Ticket *tickets;
  double *out;
  i64 width, classifies;
};

// The twin of _math/tallies.py, on the scores in a task's output.
template <class Loss> DK_INLINE void tally(const Tallies &job) {
  const Ticket &ticket = job.tickets[blockIdx.x];
  if (!ticket.steps)
    return;
  const Task &task = ticket.task;
  const int width = job.width, size = job.classifies ? 2 : 1 + width;
  for (int part = 0; part < size; part++) {
    double total = 0;
    for (i64 position = threadIdx.x; position < task.order.count; position += threads) {
      const int row = task.order.row(position);
      const float *scores = static_cast<const float *>(task.output) + position * width;
      const int label = Loss::takes_labels ? static_cast<const int *>(task.data.y)[row] : 0;
      const auto y = [&](int i) {
        return Loss::takes_labels ? float(i == label)
                                  : static_cast<const float *>(task.data.y)[row * i64(width) + i];
      };
      float value = 0;
      if (part && !job.classifies) {
        value = Loss::mean(scores[part - 1]) - y(part - 1);
        value = value * value + 0 * scores[part - 1];
      } else {
        int best = 0;
        bool right = true;
        float sum = 0;
        for (int i = 0; i < width; i++) {
          best = scores[best] < scores[i] ? i : best;
          right &= (0 < scores[i]) == (0 < y(i));
          value += 0 * scores[i]; // NaN, unless all are finite
        }
        for (int i = 0; i < width && Loss::normalises && !part; i++)
          sum += exp(scores[i] - scores[best]);
        for (int i = 0; i < width && !part; i++)
          value += Loss::value(scores[i] - (Loss::normalises ? scores[best] + log(sum) : 0), y(i));
        value += part && (Loss::takes_labels ? best == label : right);
      }
      total += value * (task.data.weights ? task.data.weights[row] : 1);
    }
    __syncthreads();
    total = block_sum(total);
    if (threadIdx.x == 0)
      job.out[blockIdx.x * i64(size) + part] = total;
  }
}

} // namespace dk

// Hands each lane its task, and those of its steps that the next graph will run.
extern "C" __global__ void deal(dk::Deal job) {
  constexpr int words = sizeof(dk::Task) / 8;
  const dk::Ticket &ticket = job.tickets[blockIdx.x];
  dk::i64 *to = reinterpret_cast<dk::i64 *>(job.tasks + blockIdx.x * job.lane_bytes);
  if (threadIdx.x < words)
    to[threadIdx.x] = reinterpret_cast<const dk::i64 *>(&ticket)[threadIdx.x];
  if (threadIdx.x == 0)
    to[words] = job.first, to[words + 1] = dk::smaller(ticket.steps - job.first, job.most);
}

#define DK_TALLY(Loss)                                                                             \
  extern "C" __global__ void tally##Loss(dk::Tallies job) { dk::tally<dk::Loss>(job); }
DK_LOSSES(DK_TALLY)
