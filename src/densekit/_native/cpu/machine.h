// Interprets the primitives of backpropagation, batch after batch, on parameters in their saved
// layout.
#pragma once
#include "cpu/epilogues.h"
#include "cpu/rows.h"
#include "cpu/workshop.h"

namespace dk {

// A primitive, as _engines/cpu/lowering.py packs it. A gradient and its update are one.
struct Instruction {
  // `point` stands for a gather of rows that need no change: products read them where they are.
  enum Code : i64 { gather, point, forward, row_loss, output, backward, gradient, max_norm };
  // Who multiplies: our tiles, BLAS, or the sparse rows of the data, which are then not gathered.
  enum Route : i64 { tiles, blas, sparse };

  Code code;
  Route route;
  i64 formula;                 // an activation, a loss or an optimizer, by its place in its list
  i64 offset, fan_in, fan_out; // the layer
  i64 in, out, extra;          // buffers; `extra` is the slope or the gate
  i64 site;                    // of dropout. This, `formula` and the buffers are -1 if absent
};

template <class T> class Machine : Workshop<T> {
public:
  Machine(std::vector<Instruction> program, const std::vector<int> &widths, int rows, int threads,
          Gemm<T> gemm)
      : Workshop<T>(threads, gemm), program(std::move(program)), widths(widths), indices(rows),
        row_losses(rows), part_squares(threads) {
    for (const int width : widths) {
      buffers.push_back(allocate(rows, width));
      row_starts.push_back(this->starts_of(buffers.back(), rows));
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
      rows = task.rows(step);
      rates = task.rates<T>(step, find_rows(task, step, indices.data()));
      loss = squares = 0;
      for (const Instruction &op : program)
        execute(op);
      if (task.losses)
        task.report(step, loss, squares, rates.per_weight);
    }
  }

private:
  using P = Pack<T>;
  using Workshop<T>::allocate, Workshop<T>::call_blas, Workshop<T>::share;

  const std::vector<Instruction> program;
  const std::vector<int> widths;
  std::vector<int> indices;
  std::vector<double> row_losses, part_squares;
  std::vector<Matrix<T>> buffers;
  std::vector<std::vector<const T *>> row_starts;
  std::vector<T> one{1};
  std::vector<const T *> ones{indices.size(), one.data()};
  // For each instruction, where its parts put a gradient that is not made tile by tile.
  std::vector<std::vector<Matrix<T>>> pieces{program.size()};

  Task task;
  T *parameters, *slots;
  i64 size;
  int step, rows;
  Rates<T> rates;
  double loss, squares;

  static int piece_rows(const Instruction &op) {
    const i64 values = op.route == Instruction::blas ? 1 << 21 : 1 << 15;
    return std::clamp<i64>(values / op.fan_out, 1, op.fan_in);
  }

  Matrix<T> buffer(i64 index) const { return index < 0 ? Matrix<T>{} : buffers[index]; }
  Rows<T> operand(i64 index) const { return {row_starts[index].data()}; }
  Matrix<T> weights(const Instruction &op) const { return {parameters + op.offset, op.fan_out}; }
  static i64 biases(const Instruction &op) { return op.offset + op.fan_in * op.fan_out; }
  Dropout<T> dropout(int site) const {
    return Dropout<T>::make(task.dropout[site], task.settings.seed, task.steps_done + step, site);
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
          drop_units(block, dropout(op.site), buffer(op.out), {});
      });
    case Instruction::forward:
      return through_weights(op, op.fan_out, op.fan_in, [&](Block block) {
        activate(block, op.formula, parameters + biases(op), buffer(op.out), buffer(op.extra));
        if (op.site >= 0)
          drop_units(block, dropout(op.site), buffer(op.out), buffer(op.extra));
      });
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
    }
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

  void take_loss(const Instruction &op) {
    const Data &data = task.data;
    const int width = widths[op.in];
    this->share_rows(rows, width, 200, [&](Block block) {
      with_loss(op.formula, [&](auto kind) {
        if (kind.takes_labels)
          normalise(block, buffer(op.in));
        for (int i = block.row; i < block.row + block.rows; i++) {
          const double weight = data.weights ? data.weights[indices[i]] : 1;
          row_losses[i] = 0;
          if (weight == 0)
            std::fill_n(buffer(op.out).at(i), width, 0);
          else
            row_losses[i] =
                weight * row_loss<decltype(kind), T>(buffer(op.in).at(i), width, data.y, indices[i],
                                                     task.settings.label_smoothing, weight,
                                                     buffer(op.out).at(i));
        }
      });
    });
    for (int i = 0; i < rows; i++)
      loss += row_losses[i];
  }

  void write_output(const Instruction &op) {
    const int width = widths[op.in];
    const Matrix<T> out{static_cast<T *>(task.output) + task.start(step) * width, width};
    this->share_rows(rows, width, 50, [&](Block block) {
      with_loss(op.formula, [&](auto kind) {
        if (kind.takes_labels)
          normalise(block, buffer(op.in));
        each_pack<T>(block, [&](int row, int column, int left) {
          kind.mean(P::load(buffer(op.in).at(row, column))).store(out.at(row, column), left);
        });
      });
    });
  }

  template <bool is_weight>
  UseGradient<T, is_weight> user(const Instruction &op, i64 offset) const {
    return {int(op.formula), {parameters + offset, op.fan_out}, slots + offset, size, rates};
  }

  // `in` is the layer's input, and `out` its delta.
  void use_gradient(const Instruction &op) {
    const Matrix<T> x = buffer(op.in), delta = buffer(op.out);
    const std::vector<Matrix<T>> &own_pieces = pieces[&op - program.data()];
    const auto share_weights = [&](int first, int count, double each, const auto &f) {
      std::fill(part_squares.begin(), part_squares.end(), 0);
      share(count, op.fan_out, each, [&](Block block, int part) {
        auto use = user<true>(op, op.offset);
        block.row += first;
        f(block, part, use);
        part_squares[part] = use.squares;
        if (block.row == 0)
          use_biases(op, block);
      });
      for (const double part : part_squares)
        squares += part;
    };
    if (op.route == Instruction::blas) {
      each_piece(op.fan_in, piece_rows(op), [&](int first, int count) {
        call_blas(count, op.fan_out, rows, x.from(0, first), true, delta, false, own_pieces[0]);
        share_weights(first, count, 32, [&](Block block, int, auto &use) {
          use.apply(block, own_pieces[0].from(block.row - first, block.column));
        });
      });
    } else if (op.route == Instruction::sparse) {
      share_weights(0, op.fan_in, 32, [&](Block block, int part, auto &use) {
        each_piece(block.rows, piece_rows(op), [&](int first, int count) {
          const Block piece{block.row + first, block.column, count, block.columns};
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

  // The biases of the block's columns: a product with a column of ones.
  void use_biases(const Instruction &op, Block block) const {
    auto use = user<false>(op, biases(op));
    multiply_for_gradient<T>({0, block.column, 1, block.columns}, rows, {ones.data()},
                             buffer(op.out), use);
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
