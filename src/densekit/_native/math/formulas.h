// The operations of users' formulas: the twins of OPERATIONS in _math/formulas.py.
#pragma once
#include "math/activations.h"
#include "math/units.h"

namespace dk {

#define DK_OPERATION(Name, expression)                                                             \
  struct Name##Op {                                                                                \
    template <class T>                                                                             \
    static DK_INLINE T of([[maybe_unused]] T a, [[maybe_unused]] T b, [[maybe_unused]] T c) {      \
      return expression;                                                                           \
    }                                                                                              \
  };
#define DK_ACTIVATION_OPERATIONS(Name)                                                             \
  DK_OPERATION(Name##Value, Name::value(a)) DK_OPERATION(Name##Slope, Name::slope(a))

// An engine hands these three the first variable, the second and the node's constant.
DK_OPERATION(First, a)
DK_OPERATION(Second, b)
DK_OPERATION(Constant, c)

DK_OPERATION(Add, a + b)
DK_OPERATION(Subtract, a - b)
DK_OPERATION(Multiply, (a * b))
DK_OPERATION(Divide, a / b)
DK_OPERATION(Power, choose(b == T(0), T(1), exp(log(a) * b)))
DK_OPERATION(Less, choose(a < b, T(1), T(0)))
DK_OPERATION(Select, choose(a == T(0), c, b))
DK_OPERATION(Exp, exp(a))
DK_OPERATION(Log, log(a))
DK_OPERATION(Log1p, log1p(a))
DK_OPERATION(Sqrt, sqrt(a))
DK_OPERATION(Sin, sin(a))
DK_OPERATION(Cos, cos(a))
DK_OPERATION(Erf, erf(a))
DK_OPERATION(Softplus, BernoulliUnit::log_partition(a))
DK_ACTIVATIONS(DK_ACTIVATION_OPERATIONS)

} // namespace dk

// The CPU engine finds operations by name in this list, and then in that of the activations.
// clang-format off
#define DK_OPERATIONS(X) \
  X(FirstOp) X(SecondOp) X(ConstantOp) X(AddOp) X(SubtractOp) X(MultiplyOp) X(DivideOp) X(PowerOp) \
  X(LessOp) X(SelectOp) X(ExpOp) X(LogOp) X(Log1pOp) X(SqrtOp) X(SinOp) X(CosOp) X(ErfOp) \
  X(SoftplusOp)
// clang-format on
