// A user's formula as an activation or a loss. Its nodes are unrolled, so it is plain arithmetic.
#pragma once
#include "cuda/frame.cuh"
#include "math/formulas.h"

namespace dk {

template <class C> struct Formula {
  static constexpr bool slope_from_output = false, takes_labels = false, is_formula = true;
  static constexpr bool normalises = C::normalises;

  template <class Node, class T> static DK_INLINE T of(const T *values, T first, T second) {
    if constexpr (Node::a < 0)
      return Node::Operation::of(first, second, T(Node::constant));
    else
      return Node::Operation::of(values[Node::a], values[Node::b], values[Node::c]);
  }

  template <int wanted, class T, class... Nodes>
  static DK_INLINE T evaluate(List<Nodes...>, T first, T second) {
    T values[sizeof...(Nodes)];
    int next = 0;
    ((values[next] = of<Nodes>(values, first, second), next++), ...);
    return values[wanted];
  }

  template <class T> static DK_INLINE T target(T y, T, int) { return y; }
  template <class T> static DK_INLINE T value(T first, T second = 0) {
    return evaluate<C::result>(typename C::Nodes{}, first, second);
  }
  template <class T> static DK_INLINE T slope(T first, T second = 0) {
    return evaluate<C::derivative>(typename C::Nodes{}, first, second);
  }
};

} // namespace dk
