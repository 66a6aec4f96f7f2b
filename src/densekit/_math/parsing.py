"""Reads a formula's text. Python's parser gives the tree, and none of the text is ever run."""

import ast
import math
import warnings
from functools import reduce

from densekit._math.activations import ACTIVATIONS
from densekit._math.formulas import Builder

_MOST_LETTERS = 2000
_CONSTANTS = {"pi": math.pi, "e": math.e}
_BINARY = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
}
#: Functions of one argument that are one operation.
_DIRECT = {
    **{name: name for name in ("exp", "log", "log1p", "sqrt", "sin", "cos", "erf", "softplus")},
    **{name: f"{name}_value" for name in ACTIVATIONS},
    "sigmoid": "logistic_value",
}
#: The other functions: their parameters, and their text.
_DEFINED = {
    "sign": ("a", "(a > 0) - (a < 0)"),
    "abs": ("a", "a * sign(a)"),
    "square": ("a", "a * a"),
    "pow": ("ab", "a ** b"),
    "where": ("abc", "b if a else c"),
    **dict.fromkeys(("max", "maximum"), ("ab", "b if a < b else a")),
    **dict.fromkeys(("min", "minimum"), ("ab", "b if b < a else a")),
    "clip": ("abc", "min(max(a, b), c)"),
}
FUNCTIONS = sorted({*_DIRECT, *_DEFINED})


def parse(text: str, builder: Builder, variables: dict[str, int]) -> int:
    """The node for `text`. A `ValueError`'s message can follow a colon."""
    if len(text) > _MOST_LETTERS:
        raise ValueError(f"it is over {_MOST_LETTERS} characters long")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(" ".join(text.split()), mode="eval")
        return _node(tree.body, builder, variables)
    except SyntaxError as error:
        raise ValueError(f"{error.msg}, at character {error.offset}") from None
    except (RecursionError, MemoryError, OverflowError):
        raise ValueError("it is nested too deeply, or holds too large a number") from None


def _node(tree: ast.expr, f: Builder, variables: dict[str, int]) -> int:
    def inner(part: ast.expr) -> int:
        return _node(part, f, variables)

    match tree:
        case ast.Constant(int() | float() as value):
            return f.constant(value)
        case ast.Name(name) if name in variables:
            return variables[name]
        case ast.Name(name) if name in _CONSTANTS:
            return f.constant(_CONSTANTS[name])
        case ast.Name(name):
            raise ValueError(f"{name!r} is unknown; it may use {' and '.join(variables)}")
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return f("subtract" if isinstance(sign, ast.USub) else "add", f.zero, inner(operand))
        case ast.BinOp(left, operator, right) if type(operator) in _BINARY:
            return f(_BINARY[type(operator)], inner(left), inner(right))
        case ast.IfExp(test, yes, no):
            return f("select", inner(test), inner(yes), inner(no))
        case ast.Compare(left, operators, others):
            sides = [inner(side) for side in (left, *others)]
            tests = map(lambda o, a, b: _compare(f, o, a, b), operators, sides, sides[1:])
            return reduce(lambda a, b: f("multiply", a, b), tests)
        case ast.Call(ast.Name(name), arguments, []):
            return _call(name, [inner(argument) for argument in arguments], f)
    hint = "; write ** for a power" if "^" in ast.unparse(tree) else ""
    raise ValueError(f"{ast.unparse(tree)!r} is not arithmetic{hint}")


def _compare(f: Builder, operator: ast.cmpop, a: int, b: int) -> int:
    below, above = f("less", a, b), f("less", b, a)
    strict = {ast.Lt: below, ast.Gt: above, ast.NotEq: f("add", below, above)}
    opposites = {ast.GtE: ast.Lt, ast.LtE: ast.Gt, ast.Eq: ast.NotEq}
    if type(operator) in opposites:
        return f("subtract", f.one, strict[opposites[type(operator)]])
    if type(operator) not in strict:
        raise ValueError("it compares by something other than <, <=, >, >=, == or !=")
    return strict[type(operator)]


def _call(name: str, arguments: list[int], f: Builder) -> int:
    if name not in FUNCTIONS:
        raise ValueError(f"there is no function {name!r}; there are {', '.join(FUNCTIONS)}")
    parameters, text = _DEFINED.get(name, ("a", ""))
    if len(arguments) != len(parameters):
        raise ValueError(f"{name} takes {len(parameters)} arguments, not {len(arguments)}")
    if name in _DIRECT:
        return f(_DIRECT[name], *arguments)
    return parse(text, f, dict(zip(parameters, arguments, strict=True)))
