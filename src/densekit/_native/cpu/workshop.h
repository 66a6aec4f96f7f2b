// The threads, memory and products that the interpreters work with.
#pragma once
#include "cpu/narrow.h"
#include "cpu/team.h"
#include "cpu/zeros.h"

#include <new>
#include <vector>

namespace dk {

// Fortran's sgemm or dgemm.
template <class T>
using Gemm = void (*)(const char *, const char *, int *, int *, int *, T *, T *, int *, T *, int *,
                      T *, T *, int *);

template <class T> class Workshop {
protected:
  Workshop(int threads, Gemm<T> gemm) : gemm(gemm), team(threads), skippers(threads) {}

  // Rows of an odd number of cache lines, so that a column does not crowd into a few cache sets.
  Matrix<T> allocate(i64 rows, i64 width) {
    const i64 bytes = (ceil_div(width * sizeof(T), 64) | 1) * 64;
    memory.emplace_back(static_cast<T *>(::operator new(rows * bytes, std::align_val_t(64))));
    return {memory.back().get(), i64(bytes / sizeof(T))};
  }

  static std::vector<const T *> starts_of(Matrix<T> matrix, int rows) {
    std::vector<const T *> starts(rows);
    for (int i = 0; i < rows; i++)
      starts[i] = matrix.at(i);
    return starts;
  }

  // Calls f(block, part) on the parts of an m x n output that costs `each` for every element.
  // A thread is worth its hand-over for some 200,000 multiplications or more.
  template <class F> void share(int m, int n, double each, const F &f) {
    const Split<T> split(m, n, std::clamp<double>(each * m * n / 2e5, 1, team.width()));
    team.run(split.parts(), [&](int part) { f(split[part], part); });
  }

  template <class F> void share_rows(int rows, int width, double each, const F &f) {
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

  // out = in @ weights, or in @ weights.T, of m x n with k terms. Each piece goes to `finish`.
  template <class Finish>
  void multiply(int m, int n, int k, Rows<T> in, Matrix<T> weights, bool transposed, Matrix<T> out,
                const Finish &finish) {
    const double kept = density(in, m, k);
    const int narrow = transposed ? 0 : narrow_columns<T>(n, k);
    share(m, n, k, [&](Block block, int part) {
      const Block tail{block.row, n - narrow, block.rows,
                       block.column + block.columns == n ? narrow : 0};
      const int wide = block.columns - tail.columns;
      const bool skips = wide && cost_of_skipping<T>(kept, block.rows, wide) < 1;
      if (!skips && !transposed && block.columns == n && suits_row_by_row<T>(n, k))
        return multiply_row_by_row(block, narrow, k, in, weights, out, finish);
      block.columns = wide;
      if (skips)
        skippers[part].multiply_by_weights(block, k, in, weights, transposed, out, finish);
      else if (wide)
        multiply_by_weights(block, k, in, weights, transposed, out, finish);
      if (tail.columns) {
        multiply_narrow(tail, k, in, weights, out);
        finish(tail);
      }
    });
  }

  // The product x.T @ delta over `rows`, with the share of each operand that is not zero.
  struct Outer {
    int rows;
    Rows<T> x, delta_rows;
    Matrix<T> delta;
    double x_kept, delta_kept;
  };

  // Hands `use` one thread's block of that product, made in the cheapest way.
  template <class Use> void multiply_outer(const Outer &p, Block block, int part, Use &use) {
    const double over_x = cost_of_skipping<T>(p.x_kept, block.rows, block.columns);
    // Transposing the result costs as much as some 8 more rows in the batch.
    const double over_delta =
        cost_of_skipping<T>(p.delta_kept, block.columns, block.rows) + 8.0 / p.rows;
    // The dense tiles slow down once a panel of delta outgrows the L2 cache.
    if (std::min(over_x, over_delta) >= (p.rows > 2048 ? 1.6 : 1))
      multiply_for_gradient(block, p.rows, p.x, p.delta, use);
    else if (over_x <= over_delta)
      skippers[part].gradient_over_x(block, p.rows, p.x, p.delta_rows, use);
    else
      skippers[part].gradient_over_delta(block, p.rows, p.x, p.delta_rows, use);
  }

private:
  struct Free {
    void operator()(T *p) const { ::operator delete(p, std::align_val_t(64)); }
  };

  const Gemm<T> gemm;
  Team team;
  std::vector<ZeroSkipper<T>> skippers;
  std::vector<std::unique_ptr<T, Free>> memory;
};

} // namespace dk
