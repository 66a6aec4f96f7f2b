"""Users' formulas: lists of operations, which are differentiated here and which every engine runs.

Each operation has a struct of the same name, with `Op` after it, in `_native/math/formulas.h`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from densekit._math.activations import ACTIVATIONS
from densekit._math.units import Bernoulli
from densekit._typing import Array

MOST_NODES = 256

#: "first" and "second" are the two variables. A comparison gives 1 or 0.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "power": lambda a, b: np.where(b == 0, 1, np.exp(b * np.log(a))),
    "less": lambda a, b: (a < b).astype(a.dtype),
    "select": lambda a, b, c: np.where(a != 0, b, c),
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "erf": special.erf,
    "softplus": Bernoulli().log_partition,
    **{f"{name}_value": activation.value for name, activation in ACTIVATIONS.items()},
    **{f"{name}_slope": activation.slope for name, activation in ACTIVATIONS.items()},
}


class Node(NamedTuple):
    """An operation on earlier nodes, or "first", "second" or "constant"."""

    operation: str
    arguments: tuple[int, ...] = ()
    constant: float = 0.0


@dataclass(frozen=True)
class Formula:
    """The nodes `result` and `derivative` give its value, and its slope in the first variable.

    As a loss, its variables are a score and a target, and it is summed over a row. If it
    `normalises`, the row's log-sum-exp is first subtracted from each score.
    """

    nodes: tuple[Node, ...]
    result: int
    derivative: int
    normalises: bool = False
    slope_from_output = False

    def evaluate(self, first: Array, second: Array | None = None) -> tuple[Array, Array]:
        values: list[Any] = []
        with np.errstate(all="ignore"):
            for operation, arguments, constant in self.nodes:
                if operation in OPERATIONS:
                    values.append(OPERATIONS[operation](*(values[i] for i in arguments)))
                elif operation == "constant":
                    values.append(np.full_like(first, constant))
                else:
                    values.append(first if operation == "first" else second)
        return values[self.result], values[self.derivative]

    def value(self, z: Array) -> Array:
        return self.evaluate(z)[0]

    def slope(self, at: Array) -> Array:
        return self.evaluate(at)[1]


class Builder:
    """Collects nodes, each only once. A node is known by its number."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}
        self.first, self.second = self._keep(Node("first")), self._keep(Node("second"))
        self.zero, self.one = self.constant(0), self.constant(1)

    def _keep(self, node: Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self._nodes)
            self._nodes.append(node)
        return self._numbers[node]

    def constant(self, value: float) -> int:
        if not abs(value) < 1e38:
            raise ValueError(f"it holds the constant {value}")
        return self._keep(Node("constant", (), float(value)))

    def known(self, number: int) -> float | None:
        """A node's value, if it is a constant."""
        node = self._nodes[number]
        return node.constant if node.operation == "constant" else None

    def __call__(self, operation: str, *arguments: int) -> int:
        """That operation's node, or a simpler one with the same value."""
        known = [self.known(argument) for argument in arguments]
        if operation == "power" and known[1] is not None and known[1].is_integer():
            return self._whole_power(arguments[0], int(known[1]))
        if None not in known:
            with np.errstate(all="ignore"):
                return self.constant(float(OPERATIONS[operation](*np.array(known, float))))
        match operation, known:
            case ("add" | "subtract", [_, 0]) | ("multiply" | "divide", [_, 1]):
                return arguments[0]
            case ("add", [0, _]) | ("multiply", [1, _]):
                return arguments[1]
            case ("multiply", [0, _] | [_, 0]) | ("divide", [0, _]) | ("select", [_, 0, 0]):
                return self.zero
            case "select", [float() as test, _, _]:
                return arguments[1 if test else 2]
            case "identity_value", _:
                return arguments[0]
        return self._keep(Node(operation, arguments))

    def _whole_power(self, base: int, exponent: int) -> int:
        """By multiplying, so that the base may be negative."""
        if exponent <= 0:
            return (
                self("divide", self.one, self._whole_power(base, -exponent))
                if exponent
                else self.one
            )
        half = self._whole_power(base, exponent // 2)
        return self("multiply", self("multiply", half, half), base if exponent % 2 else self.one)

    def _slope(self, number: int, slopes: list[int]) -> int:
        """A node's derivative, given those of the nodes before it."""
        f, one = self, self.one
        operation, arguments, _ = self._nodes[number]
        a, b, *_ = (*arguments, 0, 0)
        da, db, dc, *_ = (*(slopes[argument] for argument in arguments), *[self.zero] * 3)
        if da == db == dc == self.zero or operation == "less":
            return one if operation == "first" else self.zero
        if operation in ("add", "subtract"):
            return f(operation, da, db)
        if operation == "select":
            return f("select", a, db, dc)
        if operation.endswith("_value"):
            name = operation.removesuffix("_value")
            at = number if ACTIVATIONS[name].slope_from_output else a
            return f("multiply", f(f"{name}_slope", at), da)
        rules: dict[str, Callable[[], int]] = {
            "multiply": lambda: f("add", f("multiply", da, b), f("multiply", a, db)),
            "divide": lambda: f("divide", f("subtract", da, f("multiply", number, db)), b),
            "power": lambda: self._power_slope(number, da, db),
            "exp": lambda: f("multiply", number, da),
            "log": lambda: f("divide", da, a),
            "log1p": lambda: f("divide", da, f("add", one, a)),
            "sqrt": lambda: f("divide", da, f("add", number, number)),
            "sin": lambda: f("multiply", f("cos", a), da),
            "cos": lambda: f("subtract", self.zero, f("multiply", f("sin", a), da)),
            "erf": lambda: f(
                "multiply",
                f("exp", f("subtract", self.zero, f("multiply", a, a))),
                f("multiply", f.constant(2 / np.sqrt(np.pi)), da),
            ),
            "softplus": lambda: f("multiply", f("logistic_value", a), da),
        }
        if operation in ("sqrt", "log", "power") and db == self.zero:
            # Their slopes are infinite at 0, where an inner function may be flat.
            return f("select", da, rules[operation](), self.zero)
        return rules[operation]()

    def _power_slope(self, number: int, da: int, db: int) -> int:
        f, (a, b) = self, self._nodes[number].arguments
        by_base = f("multiply", f("multiply", b, f("power", a, f("subtract", b, f.one))), da)
        if db == f.zero:
            return by_base
        return f("add", by_base, f("multiply", f("multiply", number, f("log", a)), db))

    def finish(self, result: int, *, normalises: bool = False) -> Formula:
        """The formula for a node, with its derivative and nothing else."""
        slopes: list[int] = []
        for number in range(result + 1):
            slopes.append(self._slope(number, slopes))
        used = {result, slopes[result]}
        for number in range(max(used), -1, -1):
            used.update(self._nodes[number].arguments if number in used else ())
        if len(used) > MOST_NODES:
            raise ValueError(f"with its derivative it has over {MOST_NODES} operations")
        places = {number: place for place, number in enumerate(sorted(used))}
        nodes = (self._nodes[number] for number in places)
        renumbered = (n._replace(arguments=tuple(places[a] for a in n.arguments)) for n in nodes)
        return Formula(tuple(renumbered), places[result], places[slopes[result]], normalises)
