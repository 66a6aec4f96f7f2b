"""Activations as users give them: a name, or a formula in x."""

from functools import lru_cache
from typing import Any

from densekit._math.activations import ACTIVATIONS, ALIASES
from densekit._math.formulas import Builder, Formula
from densekit._math.parsing import parse

_FORMULAS = {
    "elu": "x if x > 0 else exp(x) - 1",
    "selu": "1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * (exp(x) - 1))",
    "softplus": "softplus(x)",
    "softsign": "x / (1 + abs(x))",
    "mish": "x * tanh(softplus(x))",
    "exponential": "exp(x)",
    "relu6": "min(relu(x), 6)",
    "hard_sigmoid": "clip(x / 6 + 0.5, 0, 1)",
}


def checked(given: Any) -> str:
    """The text of an activation that can be used."""
    if given is None:
        return "linear"
    if not isinstance(given, str):
        raise TypeError(
            f'An activation is a name or a formula, such as "x * sigmoid(x)", not {given!r}.'
        )
    lowered(given)
    return given


def node(text: str, builder: Builder) -> int:
    """An activation of the builder's first variable."""
    name = ALIASES.get(text, text)
    formula = f"{name}(x)" if name in ACTIVATIONS else _FORMULAS.get(name, name)
    return parse(formula, builder, {"x": builder.first})


@lru_cache(maxsize=256)
def lowered(text: str) -> str | Formula:
    """What a `Stage` takes, or "softmax"."""
    name = ALIASES.get(text, text)
    if name in (*ACTIVATIONS, "softmax"):
        return name
    if name.isidentifier() and name not in (*_FORMULAS, "x"):
        names = ", ".join(sorted({*ACTIVATIONS, *ALIASES, *_FORMULAS, "softmax"}))
        raise ValueError(
            f"There is no activation {text!r}. Give a formula in x, or one of: {names}."
        )
    try:
        builder = Builder()
        return builder.finish(node(text, builder))
    except ValueError as error:
        raise ValueError(f"The activation {text[:200]!r} cannot be used: {error}.") from None
