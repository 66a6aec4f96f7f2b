// Runs a user's formula: each operation in turn, on several packs at a time.
#pragma once
#include "cpu/epilogues.h"
#include "math/formulas.h"

#include <vector>

namespace dk {

// As _engines/cpu/lowering.py packs them. The arguments are earlier nodes, or -1 if there are none.
struct Node {
  i64 operation, a, b, c;
  double constant;
};

template <class F> DK_INLINE void with_operation(int index, F f) {
#define DK_CASE(Name)                                                                              \
  if (index-- == 0)                                                                                \
    return f(Name{});
#define DK_BOTH(Name) DK_CASE(Name##ValueOp) DK_CASE(Name##SlopeOp)
  DK_OPERATIONS(DK_CASE) DK_ACTIVATIONS(DK_BOTH)
#undef DK_BOTH
#undef DK_CASE
}

template <class T> struct Formula {
  using P = Pack<T>;
  static constexpr int most_nodes = 256, packs = 4, span = packs * P::lanes;
  using Strip = P[packs];

  std::vector<Node> nodes;
  int result, derivative;
  bool normalises;

  // Calls use(column, value, slope) for each pack of a row. first(column, left) and second give its
  // variables.
  template <class First, class Second, class Use>
  DK_INLINE void each_pack(int width, First first, Second second, Use use) const {
    Strip values[most_nodes], given[2];
    for (int top = 0; top < width; top += span) {
      const int count = std::min<int>(packs, ceil_div(width - top, P::lanes));
      for (int i = 0, j = top; i < count; i++, j += P::lanes)
        given[0][i] = first(j, width - j), given[1][i] = second(j, width - j);
      evaluate(values, given, count);
      for (int i = 0; i < count; i++)
        use(top + i * P::lanes, values[result][i], values[derivative][i]);
    }
  }

  __attribute__((noinline)) void evaluate(Strip *values, const Strip *given, int count) const {
    for (size_t n = 0; n < nodes.size(); n++) {
      const Node &node = nodes[n];
      const P *a = node.a < 0 ? given[0] : values[node.a],
              *b = node.a < 0 ? given[1] : values[node.b];
      const P constant{T(node.constant)};
      with_operation(node.operation, [&](auto operation) {
        for (int i = 0; i < count; i++)
          values[n][i] = operation.of(a[i], b[i], node.a < 0 ? constant : values[node.c][i]);
      });
    }
  }

  // One row of `activate`, from `column`. `slope` may be null.
  void activate(int width, const T *biases, T *out, T *slope) const {
    each_pack(
        width, [&](int j, int left) { return P::load(out + j) + P::load(biases + j, left); },
        [](int, int) { return P(0); },
        [&](int j, P value, P rise) {
          value.store(out + j);
          if (slope)
            rise.store(slope + j);
        });
  }

  // Like `row_loss`.
  T loss(const T *scores, int width, const T *targets, T weight, T *delta) const {
    P losses(0), slopes(0);
    each_pack(
        width, [&](int j, int) { return P::load(scores + j); },
        [&](int j, int left) { return P::load(targets + j, left); },
        [&](int j, P value, P slope) {
          losses = losses + choose(P::first(width - j), value, P(0));
          slopes = slopes + choose(P::first(width - j), slope, P(0));
          (slope * P(weight)).store(delta + j);
        });
    const P total(slopes.sum() * weight);
    for (int j = 0; normalises && j < width; j += P::lanes)
      (P::load(delta + j) - exp(P::load(scores + j)) * total).store(delta + j);
    return losses.sum();
  }
};

} // namespace dk
