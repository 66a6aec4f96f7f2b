// Interprets the primitives of a Boltzmann machine, on parameters in their saved layout.
#pragma once
#include "cpu/draws.h"
#include "cpu/rows.h"
#include "cpu/workshop.h"

#include <numeric>

namespace dk {

// A primitive, as _engines/cpu/gibbs.py packs it. `Contrast` and `Ascend` are one.
struct GibbsInstruction {
  enum Code : i64 { gather, propagate, draw, repeat, exchange, learn, marginal, output };

  Code code;
  i64 hidden; // which side
  i64 site;
  i64 count;  // of repeats, or of chains
  i64 length; // the number of instructions that are repeated, which follow
  i64 anneals, centred, momentum;
  // Buffers. These and `site` are -1 if absent.
  i64 in, out, given, mean, given_mean, streams, betas, tally, known, total, present;
};

// A buffer. With no `rows` it has those of the batch. The caller holds one that is `carried`.
struct Extent {
  i64 rows, width, carried;
};

// Steps up blocks of the weights' gradient.
template <class T> struct Ascent {
  using P = Pack<T>;

  Matrix<T> weights;
  T *velocities; // null without momentum
  Rates<T> rates;
  T l1;

  Prefetcher prefetcher(Block block, int turns) const {
    const i64 corner = block.row * weights.ld + block.column;
    const auto at = [&](const T *array) { return reinterpret_cast<const char *>(array + corner); };
    constexpr int item = sizeof(T);
    return {{at(weights.data), velocities ? at(velocities) : nullptr},
            velocities ? 2 : 1,
            block.rows,
            block.columns * item,
            turns,
            weights.ld * item};
  }

  template <bool is_weight = true> void apply(Block block, Matrix<T> sums) const {
    const Rates<P> r = in_packs(rates);
    each_pack<T>(block, [&](int row, int column, int left) {
      const i64 at = row * weights.ld + column;
      const P sum = P::load(sums.at(row - block.row, column - block.column));
      P velocity = velocities ? P::load(velocities + at, left) : P(0);
      ascended<is_weight>(P::load(weights.data + at, left), sum, &velocity, r, P(l1))
          .store(weights.data + at, left);
      if (velocities)
        velocity.store(velocities + at, left);
    });
  }
};

template <class T> class GibbsMachine : Workshop<T> {
public:
  // `gemm` is null unless BLAS is to take the products.
  GibbsMachine(std::vector<GibbsInstruction> program, std::vector<Side> sides,
               std::vector<Extent> extents, int batch, int threads, Gemm<T> gemm)
      : Workshop<T>(threads, gemm), program(std::move(program)), sides(std::move(sides)),
        extents(std::move(extents)), batch(batch), uses_blas(gemm), indices(batch),
        buffers(this->extents.size()), row_starts(this->extents.size()) {
    if (this->program.back().code == GibbsInstruction::learn)
      prepare_learning(this->program.back());
    for (size_t i = 0; i < buffers.size(); i++) {
      if (!buffers[i].data && !this->extents[i].carried)
        buffers[i] = this->allocate(capacity(i), this->extents[i].width);
      row_starts[i] = this->starts_of(buffers[i], capacity(i));
    }
  }

  // `carried` has the address of each carried buffer, in order.
  void run(const Task &task, int steps, T *parameters, T *velocities,
           const std::vector<uintptr_t> &carried) {
    [[maybe_unused]] const simd::FlushDenormals flush;
    this->task = task, this->parameters = parameters, this->velocities = velocities;
    for (size_t i = 0, next = 0; i < buffers.size(); i++)
      if (extents[i].carried) {
        buffers[i] = {reinterpret_cast<T *>(carried.at(next++)), extents[i].width};
        row_starts[i] = this->starts_of(buffers[i], capacity(i));
      }
    for (step = 0; step < steps; step++) {
      rows = task.rows(step);
      total_weight = find_rows(task, step, indices.data());
      execute(program.data(), program.size(), 0);
    }
  }

private:
  using P = Pack<T>;
  using Instruction = GibbsInstruction;

  const std::vector<Instruction> program;
  const std::vector<Side> sides; // visible, hidden
  const std::vector<Extent> extents;
  const int batch;
  const bool uses_blas;
  std::vector<int> indices;
  std::vector<Matrix<T>> buffers;
  std::vector<std::vector<const T *>> row_starts;

  // The gradient is one product of two stacks: a row for centring, the data's rows, the chains'.
  struct Stack {
    Matrix<T> matrix;
    std::vector<const T *> starts;
    std::vector<T> factors; // on each row, in the gradient of this side's biases
    Matrix<T> sums;
  } stacks[2];
  Matrix<T> gradient; // for BLAS

  Task task;
  T *parameters, *velocities;
  int step, rows;
  double total_weight;

  int capacity(i64 buffer) const { return extents[buffer].rows ? extents[buffer].rows : batch; }
  int rows_of(i64 buffer) const { return extents[buffer].rows ? extents[buffer].rows : rows; }
  Matrix<T> weights() const { return {parameters, sides[1].width()}; }
  Draws draws(int site) const {
    return task.placed(Draws::make(task.settings.seed, task.steps_done + step, site));
  }
  // A buffer's row, in the type that it really has.
  template <class S = T> S *row_of(i64 buffer, i64 row) const {
    return buffer < 0 ? nullptr
                      : reinterpret_cast<S *>(buffers[buffer].data) + row * buffers[buffer].ld;
  }
  template <class F> void each_row(int count, int width, double cost, const F &f) {
    this->share_rows(count, width, cost, [&](Block block) {
      for (int i = block.row; i < block.row + block.rows; i++)
        f(i);
    });
  }

  void prepare_learning(const Instruction &op) {
    const i64 parts[2][2] = {{op.given, op.in}, {op.given_mean, op.mean}};
    const int height = 1 + batch + capacity(op.in);
    for (int s = 0; s < 2; s++) {
      const Matrix<T> matrix = this->allocate(height, sides[s].width());
      std::fill_n(matrix.data, height * matrix.ld, 0);
      stacks[s] = {matrix, this->starts_of(matrix, height), std::vector<T>(height),
                   this->allocate(3, sides[s].width())};
      buffers[parts[s][0]] = matrix.from(1, 0);
      buffers[parts[s][1]] = matrix.from(1 + batch, 0);
    }
    if (uses_blas)
      gradient = this->allocate(sides[0].width(), sides[1].width());
  }

  void execute(const Instruction *first, int count, int turn) {
    for (const Instruction *op = first; op < first + count; op += 1 + op->length)
      switch (op->code) {
      case Instruction::gather:
        gather(*op);
        break;
      case Instruction::propagate:
        propagate(*op);
        break;
      case Instruction::draw:
        draw(*op, op->site + 2 * turn);
        break;
      case Instruction::repeat:
        for (int later = 0; later < op->count; later++)
          execute(op + 1, op->length, later);
        break;
      case Instruction::exchange:
        exchange(*op);
        break;
      case Instruction::learn:
        learn(*op);
        break;
      case Instruction::marginal:
        each_row(rows, extents[op->in].width, 100, [&](int i) {
          *row_of(op->out, i) = summed_out(row_of(op->in, i), sides[op->hidden]) +
                                own_terms(row_of(op->given, i), sides[!op->hidden], parameters);
        });
        break;
      case Instruction::output:
        const i64 width = extents[op->in].width;
        T *out = static_cast<T *>(task.output) + task.start(step) * width;
        each_row(rows, width, 8,
                 [&](int i) { std::copy_n(row_of(op->in, i), width, out + i * width); });
      }
  }

  void gather(const Instruction &op) {
    const int width = extents[op.out].width;
    this->share_rows(rows, width, op.site < 0 ? 16 : 80, [&](Block block) {
      gather_rows(block, task.data, indices.data(), buffers[op.out]);
      for (int i = block.row; op.site >= 0 && i < block.row + block.rows; i++)
        for (int first = 0; first < width; first += 64) {
          T uniforms[64], *values = row_of(op.out, i) + first;
          fill_uniforms(uniforms, draws(op.site), i, first);
          for (int j = 0; j < std::min(64, width - first); j++)
            values[j] = uniforms[j] < values[j];
        }
    });
  }

  void propagate(const Instruction &op) {
    const Side &side = sides[op.hidden];
    const int m = rows_of(op.in), n = side.width(), k = sides[!op.hidden].width();
    const Matrix<T> out = buffers[op.out];
    const auto add_biases = [&](Block block) {
      constexpr int identity = 0;
      activate<T>(block, identity, parameters + side.biases, out, {});
    };
    if (!uses_blas)
      return this->multiply(m, n, k, {row_starts[op.in].data()}, weights(), !op.hidden, out,
                            add_biases);
    this->call_blas(m, n, k, buffers[op.in], false, weights(), !op.hidden, out);
    this->share_rows(m, n, 8, add_biases);
  }

  void draw(const Instruction &op, int site) {
    const Side &side = sides[op.hidden];
    const T before = op.anneals ? task.schedule[2 * step] : 1;
    const T after = op.anneals ? task.schedule[2 * step + 1] : 1;
    each_row(rows_of(op.in), side.width(), 100, [&](int i) {
      const T beta = op.betas >= 0 ? *row_of<double>(op.betas, i) : op.hidden ? after : before;
      RowDraw<T>{side,
                 bool(op.hidden),
                 op.anneals || op.betas >= 0,
                 bool(op.anneals),
                 parameters + side.biases,
                 parameters + side.base,
                 beta,
                 before,
                 after,
                 draws(site),
                 i,
                 row_of(op.in, i),
                 row_of(op.out, i),
                 row_of(op.mean, i),
                 row_of(op.total, i),
                 row_of(op.known, i),
                 row_of(op.present, i),
                 reinterpret_cast<Stream *>(row_of<u32>(op.streams, i)),
                 row_of<double>(op.tally, i)}
          .run();
    });
  }

  void exchange(const Instruction &op) {
    const double *betas = row_of<double>(op.betas, 0);
    double *tally = row_of<double>(op.tally, 0);
    const int count = rows_of(op.out), width = extents[op.out].width;
    for (int cold = 0, hot = op.count; hot < count; cold++, hot++)
      if (cold / op.count % 2 == (task.steps_done + step) % 2 &&
          exchanges(betas[cold], betas[hot], tally[cold], tally[hot],
                    uniform<double>(draws(op.site).draws(cold, 0).at[0])))
        std::swap_ranges(row_of(op.out, cold), row_of(op.out, cold) + width, row_of(op.out, hot));
    std::fill_n(tally, count, 0);
  }

  // A row's weight in the stacks: negative for a chain, and zero past the end of a short batch.
  T signed_weight(const Instruction &op, int row) const {
    const bool is_chain = row >= batch;
    if (is_chain && op.count)
      return -total_weight / op.count;
    const int i = row - is_chain * batch;
    const T weight = i >= rows ? 0 : task.data.weights ? task.data.weights[indices[i]] : 1;
    return is_chain ? -weight : weight;
  }

  // Only the hidden stack is weighted and centred, so the visible one keeps its zeros. The first
  // rows make up for that: the visible centres, against minus the hidden stack's column sums.
  void weigh(const Instruction &op, int depth) {
    const T *mu = parameters + sides[0].centres, *lambda = parameters + sides[1].centres;
    const Penalties<P> penalties = task.penalties<P>();
    each_row(depth - 1, sides[0].width() + sides[1].width(), 8, [&](int i) {
      const T weight = signed_weight(op, i), *v = stacks[0].matrix.at(1 + i);
      T *h = stacks[1].matrix.at(1 + i);
      const T along_lambda = row_sum<T>(sides[1].width(), [&](int j, int left) {
        const P centre = P::load(lambda + j, left), taken = op.centred ? centre : P(0);
        const P value = P::load(h + j) + (i < batch ? penalties.pull(centre) : P(0)) - taken;
        (weight ? value * P(weight) : P(0)).store(h + j);
        return value * taken;
      });
      const T along_mu = row_sum<T>(op.centred * sides[0].width(), [&](int j, int left) {
        return (P::load(v + j) - P::load(mu + j, left)) * P::load(mu + j, left);
      });
      stacks[0].factors[1 + i] = weight ? weight * (1 - along_lambda) : 0;
      stacks[1].factors[1 + i] = 1 - along_mu;
    });
    std::copy_n(mu, op.centred * sides[0].width(), stacks[0].matrix.data);
    T *factors = stacks[0].factors.data();
    factors[0] = -std::accumulate(factors + 1, factors + depth, 0.0);
  }

  void learn_biases(const Instruction &op, int s, int depth, const Rates<T> &rates) {
    const Stack &stack = stacks[s];
    const Side &side = sides[s];
    this->share(1, side.width(), 8.0 * depth, [&](Block block, int) {
      const int at = block.column, width = block.columns;
      // The biases' gradient, and the plain sums over the data's rows and over the chains'.
      const Matrix<T> sums = stack.sums.from(0, at);
      for (int i = 0; i < 3; i++)
        std::fill_n(sums.at(i), ceil_div(width, P::lanes) * P::lanes, 0);
      for (int i = 0; i < depth; i++) {
        add_scaled(sums.at(0), stack.matrix.at(i, at), stack.factors[i], width);
        if (s == 1 && i > 0)
          add_scaled(sums.at(i <= batch ? 1 : 2), stack.matrix.at(i, at), T(1), width);
      }
      T *velocity = op.momentum ? velocities + side.biases : nullptr;
      Ascent<T>{{parameters + side.biases, 0}, velocity, rates, 0}.template apply<false>(block,
                                                                                         sums);
      for (int j = 0; s == 1 && j < width; j++) {
        T &centre = parameters[side.centres + at + j];
        centre =
            next_centre(centre, *sums.at(1, j), op.centred, rates.per_weight, task.penalties<T>());
        *stack.matrix.at(0, at + j) = -*sums.at(1, j) - *sums.at(2, j);
      }
    });
  }

  void learn(const Instruction &op) {
    const int depth = 1 + batch + (op.count ? op.count : rows);
    const int m = sides[0].width(), n = sides[1].width();
    const Rates<T> rates = task.rates<T>(step, total_weight);
    weigh(op, depth);
    for (int s = 0; s < 2; s++)
      learn_biases(op, s, depth, rates);
    const Ascent<T> use{weights(), op.momentum ? velocities : nullptr, rates, T(task.settings.l1)};
    const Rows<T> v{stacks[0].starts.data()};
    if (uses_blas)
      this->call_blas(m, n, depth, stacks[0].matrix, true, stacks[1].matrix, false, gradient);
    const typename Workshop<T>::Outer product{
        depth, v, {stacks[1].starts.data()}, stacks[1].matrix, density(v.from(1, 0), rows, m), 1};
    this->share(m, n, uses_blas ? 32 : depth + 32, [&](Block block, int part) {
      if (uses_blas)
        use.apply(block, gradient.from(block.row, block.column));
      else
        this->multiply_outer(product, block, part, use);
    });
  }
};

} // namespace dk
