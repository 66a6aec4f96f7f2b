// Interprets the primitives of backpropagation, batch after batch, on parameters in their saved
// layout.
#pragma once
#include "cpu/formulas.h"
#include "cpu/mixing.h"
#include "cpu/rows.h"
#include "cpu/tables.h"
#include "cpu/workshop.h"

namespace dk {

// A primitive, as _engines/cpu/lowering.py packs it. A gradient and its update are one,
// except in a plan that only updates.
struct Instruction {
  // `point` stands for a gather of rows that need no change: products read them where they are.
  enum Code : i64 {
    gather,
    point,
    forward,
    row_loss,
    output,
    backward,
    gradient,
    max_norm,
    mix,
    unmix,
    update
  };
  // Who multiplies: our tiles, BLAS, or the sparse rows of the data, which are then not gathered.
  // An embedding's gradient takes the route `table`.
  enum Route : i64 { tiles, blas, sparse, table };

  Code code;
  Route route;
  i64 formula;                 // an activation, a loss or an optimizer, by its place in its list
  i64 offset, fan_in, fan_out; // the layer
  i64 in, out, extra;          // buffers; `extra` is the slope or the gate
  i64 site;                    // of dropout. This, `formula` and the buffers are -1 if absent
  i64 own;   // a user's formula, by its place in the machine's list; -1 if `formula` applies
  i64 group; // the batch's rows for each of this instruction's
  // For a gradient.
  i64 has_biases, decays_biases;
  Penalty<double> weight_penalty, bias_penalty;
  // For mix and unmix, whose `fan_in` is the width of the buffer `x`.
  Mixer mixer;
  i64 x, scaled, steps, batch_statistics, tracks;
  double epsilon, momentum;
};

template <class T> class Machine : Workshop<T> {
public:
  Machine(std::vector<Instruction> program, std::vector<Formula<T>> formulas,
          const std::vector<int> &widths, const std::vector<int> &groups, std::vector<int> starts,
          int rows, int threads, Gemm<T> gemm)
      : Workshop<T>(threads, gemm), program(std::move(program)), formulas(std::move(formulas)),
        widths(widths), starts(std::move(starts)), indices(rows), row_losses(rows),
        part_penalties(threads) {
    for (size_t i = 0; i < widths.size(); i++) {
      buffers.push_back(allocate(rows / groups[i], widths[i]));
      row_starts.push_back(this->starts_of(buffers.back(), rows / groups[i]));
    }
    for (const Instruction &op : this->program)
      if (op.code == Instruction::gradient && op.route != Instruction::tiles)
        for (int part = 0; part < (op.route == Instruction::blas ? 1 : threads); part++)
          pieces[&op - this->program.data()].push_back(allocate(piece_rows(op), op.fan_out));
  }

  // `slots` holds the gradient, if the plan updates nothing. Slots are `size` apart.
  void run(const Task &task, int steps, T *parameters, T *slots, i64 size) {
    [[maybe_unused]] const simd::FlushDenormals flush;
    this->task = task, this->parameters = parameters, this->slots = slots, this->size = size;
    for (step = 0; step < steps; step++) {
      rates = task.rates<T>(step, find_rows(task, step, indices.data()));
      loss = penalty = 0;
      for (const Instruction &op : program) {
        rows = task.rows(step) / op.group;
        execute(op);
      }
      if (task.losses)
        task.report(step, loss, penalty, rates.per_weight);
    }
  }

private:
  using P = Pack<T>;
  using Workshop<T>::allocate, Workshop<T>::call_blas, Workshop<T>::share;

  const std::vector<Instruction> program;
  const std::vector<Formula<T>> formulas;
  const std::vector<int> widths;
  const std::vector<int> starts; // of the columns of the plan's table, if it has one
  const std::vector<T> zeros =
      std::vector<T>(widths.empty() ? 0 : *std::max_element(widths.begin(), widths.end()));
  std::vector<int> indices;
  std::vector<double> row_losses, part_penalties;
  std::vector<Matrix<T>> buffers;
  std::vector<std::vector<const T *>> row_starts;
  std::vector<T> one{1};
  std::vector<const T *> ones{indices.size(), one.data()};
  // For each instruction, where its parts put a gradient that is not made tile by tile.
  std::vector<std::vector<Matrix<T>>> pieces{program.size()};

  Task task;
  T *parameters, *slots;
  i64 size;
  int step, rows; // of the instruction in hand
  Rates<T> rates;
  double loss, penalty;

  static int piece_rows(const Instruction &op) {
    const i64 values = op.route == Instruction::blas ? 1 << 21 : 1 << 15;
    return std::clamp<i64>(values / op.fan_out, 1, op.fan_in);
  }

  Matrix<T> buffer(i64 index) const { return index < 0 ? Matrix<T>{} : buffers[index]; }
  Rows<T> operand(i64 index) const { return {row_starts[index].data()}; }
  Matrix<T> weights(const Instruction &op) const { return {parameters + op.offset, op.fan_out}; }
  Table<T> table(i64 x) const { return {starts, widths[x] + 1 - int(starts.size())}; }
  static i64 biases(const Instruction &op) { return op.offset + op.fan_in * op.fan_out; }
  Dropout<T> dropout(const Instruction &op) const {
    const i64 moment = task.steps_done + step;
    return task.placed(Dropout<T>::make(task.dropout[op.site], task.settings.seed, moment, op.site),
                       op.group);
  }

  void execute(const Instruction &op) {
    switch (op.code) {
    case Instruction::point:
      for (int i = 0; i < rows; i++)
        row_starts[op.out][i] =
            static_cast<const T *>(task.data.values) + indices[i] * task.data.row_stride;
      return;
    case Instruction::gather:
      return this->share_rows(rows, widths[op.out], 16, [&](Block block) {
        gather_rows(block, task.data, indices.data(), buffer(op.out));
        if (op.site >= 0)
          drop_units(block, dropout(op), buffer(op.out), {});
      });
    case Instruction::forward:
      return through_weights(op, op.fan_out, op.fan_in, [&](Block block) {
        finish_forward(op, block, parameters + biases(op));
      });
    case Instruction::mix:
    case Instruction::unmix:
      return mix(op);
    case Instruction::backward:
      return through_weights(op, op.fan_in, op.fan_out, [&](Block block) {
        gate(block, op.formula, buffer(op.extra), buffer(op.out));
      });
    case Instruction::row_loss:
      return take_loss(op);
    case Instruction::output:
      return write_output(op);
    case Instruction::gradient:
      return use_gradient(op);
    case Instruction::max_norm:
      return limit_norms(op);
    case Instruction::update:
      return update(op);
    }
  }

  bool is_masked(const Instruction &op, int row) const { return op.group == 1 && indices[row] < 0; }

  void finish_forward(const Instruction &op, Block block, const T *biases) const {
    const Matrix<T> out = buffer(op.out), slope = buffer(op.extra);
    if (op.own < 0)
      activate(block, op.formula, biases, out, slope);
    for (int i = block.row; op.own >= 0 && i < block.row + block.rows; i++) {
      T *values = out.at(i, block.column),
        *slopes = slope.data ? slope.at(i, block.column) : nullptr;
      if (!is_masked(op, i))
        formulas[op.own].activate(block.columns, biases + block.column, values, slopes);
      else // where the formula may not be finite
        for (T *row : {values, slopes ? slopes : values})
          std::fill_n(row, block.columns, 0);
    }
    if (op.site >= 0)
      drop_units(block, dropout(op), out, slope);
  }

  void mix(const Instruction &op) {
    const bool forward = op.code == Instruction::mix;
    const int x_rows = forward ? rows * op.steps : rows, width = forward ? op.fan_out : op.fan_in;
    const Mixing<T> mixing{op.mixer,
                           buffer(op.x),
                           x_rows,
                           int(op.fan_in),
                           int(op.steps),
                           x_rows == task.rows(step) ? indices.data() : nullptr,
                           parameters + op.offset,
                           T(op.epsilon),
                           T(op.momentum),
                           bool(op.batch_statistics),
                           bool(op.tracks)};
    const auto work = [&](Block block) {
      if (op.mixer == Mixer::table) {
        for (int i = block.row; i < block.row + block.rows; i++)
          table(op.x).forward(buffer(op.x).at(i), parameters + op.offset, buffer(op.out).at(i));
        finish_forward(op, block, zeros.data());
      } else if (forward) {
        mixing.forward(block, buffer(op.out));
        finish_forward(op, block, op.has_biases ? parameters + op.offset + width : zeros.data());
      } else {
        mixing.backward(block, buffer(op.in), buffer(op.out), buffer(op.scaled));
        if (op.out >= 0)
          gate(block, op.formula, buffer(op.extra), buffer(op.out));
      }
    };
    if (op.mixer != Mixer::batch_norm)
      return this->share_rows(rows, width, 40, work);
    share(1, width, 40.0 * rows,
          [&](Block block, int) { work({0, block.column, rows, block.columns}); });
  }

  // out = in @ weights, or in @ weights.T in the backward pass, with n columns and k terms.
  template <class Finish>
  void through_weights(const Instruction &op, int n, int k, const Finish &finish) {
    const bool transposed = op.code == Instruction::backward;
    const Matrix<T> w = weights(op), out = buffer(op.out);
    if (op.route == Instruction::blas)
      call_blas(rows, n, k, buffer(op.in), false, w, transposed, out);
    if (op.route != Instruction::tiles)
      return share(rows, n, 32, [&](Block block, int) {
        if (op.route == Instruction::sparse)
          multiply_sparse(block, task.data, indices.data(), w, out);
        finish(block);
      });
    this->multiply(rows, n, k, operand(op.in), w, transposed, out, finish);
  }

  // Sets each row's loss to its weight times f(row, the row of its targets, that weight).
  template <class F> void each_loss(const Instruction &op, Block block, const F &f) {
    for (int i = block.row; i < block.row + block.rows; i++) {
      const int target = target_row(indices[i * op.group], op.group);
      const double weight = target < 0 ? 0 : task.data.weights ? task.data.weights[target] : 1;
      row_losses[i] = weight == 0 ? 0 : weight * f(i, target, weight);
      if (weight == 0)
        std::fill_n(buffer(op.out).at(i), block.columns, 0);
    }
  }

  void take_loss(const Instruction &op) {
    const Matrix<T> scores = buffer(op.in), delta = buffer(op.out);
    const int width = widths[op.in];
    this->share_rows(rows, width, 200, [&](Block block) {
      if (op.own >= 0) {
        if (formulas[op.own].normalises)
          normalise(block, scores);
        each_loss(op, block, [&](int i, i64 target, T weight) {
          const T *y = static_cast<const T *>(task.data.y) + target * width;
          return formulas[op.own].loss(scores.at(i), width, y, weight, delta.at(i));
        });
      }
      with_loss(op.formula, [&](auto kind) {
        const i64 target_bytes = kind.takes_labels ? sizeof(int) : width * sizeof(T);
        for (int i = block.row; i < block.row + block.rows; i++) // or each misses the cache in turn
          simd::prefetch(static_cast<const char *>(task.data.y) +
                         std::max(0, target_row(indices[i * op.group], op.group)) * target_bytes);
        if (kind.normalises)
          normalise(block, scores);
        each_loss(op, block, [&](int i, i64 target, T weight) {
          return row_loss<decltype(kind), T>(scores.at(i), width, task.data.y, target,
                                             task.settings.label_smoothing, weight, delta.at(i));
        });
      });
    });
    for (int i = 0; i < rows; i++)
      loss += row_losses[i];
  }

  void write_output(const Instruction &op) {
    const int width = widths[op.in];
    const Matrix<T> out{static_cast<T *>(task.output) + task.start(step) / op.group * width, width};
    this->share_rows(rows, width, 50, [&](Block block) {
      with_loss(op.formula, [&](auto kind) {
        if (kind.normalises)
          normalise(block, buffer(op.in));
        each_pack<T>(block, [&](int row, int column, int left) {
          const P mean = kind.mean(P::load(buffer(op.in).at(row, column)));
          (is_masked(op, row) ? P(0) : mean).store(out.at(row, column), left);
        });
      });
    });
  }

  UseGradient<T> user(const Instruction &op, i64 offset, Penalty<double> own) const {
    return {int(op.formula),       {parameters + offset, op.fan_out}, slots + offset, size, rates,
            {T(own.l1), T(own.l2)}};
  }

  // `in` is the layer's input, and `out` its delta.
  void use_gradient(const Instruction &op) {
    const Matrix<T> x = buffer(op.in), delta = buffer(op.out);
    const std::vector<Matrix<T>> &own_pieces = pieces[&op - program.data()];
    const auto share_weights = [&](int first, int count, double each, const auto &f) {
      std::fill(part_penalties.begin(), part_penalties.end(), 0);
      share(count, op.fan_out, each, [&](Block block, int part) {
        auto use = user(op, op.offset, op.weight_penalty);
        block.row += first;
        f(block, part, use);
        part_penalties[part] =
            use.penalty + (block.row == 0 && op.has_biases ? use_biases(op, block) : 0);
      });
      for (const double part : part_penalties)
        penalty += part;
    };
    if (op.fan_in == 0) {
      penalty += use_biases(op, {0, 0, 1, int(op.fan_out)});
    } else if (op.route == Instruction::blas) {
      each_piece(op.fan_in, piece_rows(op), [&](int first, int count) {
        call_blas(count, op.fan_out, rows, x.from(0, first), true, delta, false, own_pieces[0]);
        share_weights(first, count, 32, [&](Block block, int, auto &use) {
          use.apply(block, own_pieces[0].from(block.row - first, block.column));
        });
      });
    } else if (op.route != Instruction::tiles) {
      const int per_row = op.fan_out / entry_width;
      share_weights(0, op.fan_in, 32, [&](Block block, int part, auto &use) {
        each_piece(block.rows, piece_rows(op), [&](int first, int count) {
          const Block piece{block.row + first, block.column, count, block.columns};
          if (op.mixer == Mixer::table) {
            const Matrix<T> sums{own_pieces[part].data, op.fan_out};
            table(op.in).gradient(x, rows, delta, piece.row * per_row, count * per_row, sums.data);
            return use.apply(piece, sums.from(0, piece.column));
          }
          if (op.route == Instruction::table)
            table_gradient(piece, x, rows, delta, own_pieces[part]);
          else
            sparse_gradient(piece, task.data, indices.data(), rows, delta, own_pieces[part]);
          use.apply(piece, own_pieces[part]);
        });
      });
    } else {
      const typename Workshop<T>::Outer product{rows,
                                                operand(op.in),
                                                operand(op.out),
                                                delta,
                                                density(operand(op.in), rows, op.fan_in),
                                                density(operand(op.out), rows, op.fan_out)};
      share_weights(0, op.fan_in, rows + 32, [&](Block block, int part, auto &use) {
        this->multiply_outer(product, block, part, use);
      });
    }
  }

  // The gradient is given, in the parameters' layout, in the place of the task's output.
  void update(const Instruction &op) {
    T *const sums = static_cast<T *>(task.output);
    auto weights = user(op, op.offset, op.weight_penalty), own = bias_user(op);
    if (op.fan_in)
      weights.apply({0, 0, int(op.fan_in), int(op.fan_out)}, {sums + op.offset, op.fan_out});
    if (op.has_biases)
      own.apply({0, 0, 1, int(op.fan_out)}, {sums + biases(op), op.fan_out});
    penalty += weights.penalty + own.penalty;
  }

  UseGradient<T> bias_user(const Instruction &op) const {
    auto use = user(op, biases(op), op.bias_penalty);
    if (!op.decays_biases)
      use.rates.alpha = 0, use.rates.decay = 1;
    return use;
  }

  // The biases of the block's columns: a product with a column of ones. Returns their penalty.
  double use_biases(const Instruction &op, Block block) const {
    auto use = bias_user(op);
    multiply_for_gradient<T>({0, block.column, 1, block.columns}, rows, {ones.data()},
                             buffer(op.out), use);
    return use.penalty;
  }

  void limit_norms(const Instruction &op) {
    const Matrix<T> w = weights(op);
    share(1, op.fan_out, 16.0 * op.fan_in, [&](Block block, int) {
      each_pack<T>(block, [&](int, int column, int left) {
        P sum(0);
        for (int k = 0; k < op.fan_in; k++)
          sum = sum + P::load(w.at(k, column), left) * P::load(w.at(k, column), left);
        const P factor = max_norm_factor(sum, P(task.settings.max_norm));
        for (int k = 0; k < op.fan_in; k++)
          (P::load(w.at(k, column), left) * factor).store(w.at(k, column), left);
      });
    });
  }
};

} // namespace dk
