// Interprets a plan's primitives, batch after batch, on parameters in their saved layout.
#pragma once
#include "cpu/epilogues.h"
#include "cpu/rows.h"
#include "cpu/team.h"
#include "cpu/zeros.h"

#include <cstdlib>
#include <new>
#include <vector>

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

// Fortran's sgemm or dgemm.
template <class T>
using Gemm = void (*)(const char *, const char *, int *, int *, int *, T *, T *, int *, T *, int *,
                      T *, T *, int *);

template <class T> class Machine {
public:
  Machine(std::vector<Instruction> program, const std::vector<int> &widths, int rows, int threads,
          Gemm<T> gemm)
      : program(std::move(program)), widths(widths), gemm(gemm), team(threads), indices(rows),
        row_losses(rows), part_squares(threads), skippers(threads) {
    for (const int width : widths) {
      buffers.push_back(allocate(rows, width));
      row_starts.emplace_back(rows);
      for (int i = 0; i < rows; i++)
        row_starts.back()[i] = buffers.back().at(i);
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
      double weight = 0;
      for (int i = 0; i < rows; i++) {
        indices[i] = task.order.row(task.start(step) + i);
        weight += task.data.weights ? task.data.weights[indices[i]] : 1;
      }
      rates = task.rates<T>(step, weight);
      loss = squares = 0;
      for (const Instruction &op : program)
        execute(op);
      if (task.losses)
        task.report(step, loss, squares, rates.per_weight);
    }
  }

private:
  using P = Pack<T>;
  struct Free {
    void operator()(T *p) const { ::operator delete(p, std::align_val_t(64)); }
  };

  const std::vector<Instruction> program;
  const std::vector<int> widths;
  const Gemm<T> gemm;
  Team team;
  std::vector<int> indices;
  std::vector<double> row_losses, part_squares;
  std::vector<ZeroSkipper<T>> skippers;
  std::vector<std::unique_ptr<T, Free>> memory;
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

  // Rows of an odd number of cache lines, so that a column does not crowd into a few cache sets.
  Matrix<T> allocate(i64 rows, i64 width) {
    const i64 bytes = (ceil_div(width * sizeof(T), 64) | 1) * 64;
    memory.emplace_back(static_cast<T *>(::operator new(rows * bytes, std::align_val_t(64))));
    return {memory.back().get(), i64(bytes / sizeof(T))};
  }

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

  // A thread is worth its hand-over for some 200,000 multiplications or more.
  int parts_for(double multiplications) const {
    return std::clamp<double>(multiplications / 2e5, 1, team.width());
  }

  // Calls f(block, part) on the parts of an m x n output that costs `each` for every element.
  template <class F> void share(int m, int n, double each, const F &f) {
    const Split<T> split(m, n, parts_for(each * m * n));
    team.run(split.parts(), [&](int part) { f(split[part], part); });
  }

  template <class F> void share_rows(int width, double each, const F &f) {
    share(rows, 1, each * width,
          [&](Block block, int) { f(Block{block.row, 0, block.rows, width}); });
  }

  // out = a @ b by BLAS, for row-major matrices: it is asked for the transpose.
  void call_blas(int m, int n, int k, Matrix<T> a, bool a_transposed, Matrix<T> b,
                 bool b_transposed, Matrix<T> out) const {
    T one = 1, zero = 0;
    int lda = a.ld, ldb = b.ld, ldc = out.ld;
    gemm(b_transposed ? "T" : "N", a_transposed ? "T" : "N", &n, &m, &k, &one, b.data, &ldb, a.data,
         &lda, &zero, out.data, &ldc);
  }

  void execute(const Instruction &op) {
    switch (op.code) {
    case Instruction::point:
      for (int i = 0; i < rows; i++)
        row_starts[op.out][i] =
            static_cast<const T *>(task.data.values) + indices[i] * task.data.row_stride;
      return;
    case Instruction::gather:
      return share_rows(widths[op.out], 16, [&](Block block) {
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
    const Rows<T> in = operand(op.in);
    const double kept = density(in, rows, k);
    const int narrow = transposed ? 0 : narrow_columns<T>(n, k);
    share(rows, n, k, [&](Block block, int part) {
      const Block tail{block.row, n - narrow, block.rows,
                       block.column + block.columns == n ? narrow : 0};
      block.columns -= tail.columns;
      if (block.columns && cost_of_skipping<T>(kept, block.rows, block.columns) < 1)
        skippers[part].multiply_by_weights(block, k, in, w, transposed, out, finish);
      else if (block.columns)
        multiply_by_weights(block, k, in, w, transposed, out, finish);
      if (tail.columns) {
        multiply_narrow(tail, k, in, w, out);
        finish(tail);
      }
    });
  }

  void take_loss(const Instruction &op) {
    const Data &data = task.data;
    const int width = widths[op.in];
    share_rows(width, 200, [&](Block block) {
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
    share_rows(width, 50, [&](Block block) {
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
      const double x_kept = density(operand(op.in), rows, op.fan_in);
      const double delta_kept = density(operand(op.out), rows, op.fan_out);
      share_weights(0, op.fan_in, rows + 32, [&](Block block, int part, auto &use) {
        const double over_x = cost_of_skipping<T>(x_kept, block.rows, block.columns);
        // Transposing the result costs as much as some 8 more rows in the batch.
        const double over_delta =
            cost_of_skipping<T>(delta_kept, block.columns, block.rows) + 8.0 / rows;
        // The dense tiles slow down once a panel of delta outgrows the L2 cache.
        if (std::min(over_x, over_delta) >= (rows > 2048 ? 1.6 : 1))
          multiply_for_gradient(block, rows, operand(op.in), delta, use);
        else if (over_x <= over_delta)
          skippers[part].gradient_over_x(block, rows, operand(op.in), operand(op.out), use);
        else
          skippers[part].gradient_over_delta(block, rows, operand(op.in), operand(op.out), use);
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
