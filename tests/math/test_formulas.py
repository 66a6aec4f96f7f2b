import numpy as np
import pytest
from scipy import special

from densekit._math.formulas import Builder
from densekit._math.parsing import FUNCTIONS, parse

X = np.array([-1.7, -0.3, 0.2, 0.9, 2.5])
CALLS = {name: f"{name}(x * x + 0.1)" for name in FUNCTIONS} | {
    **{name: f"{name}(x * x, 1 - x / 9)" for name in ("max", "maximum", "min", "minimum", "pow")},
    "where": "where(x > 0, sqrt(x), x ** 3)",
    "flat inside": "sqrt(relu(x)) + max(x, 0) ** 0.5",
    "clip": "clip(x, -1, 1) / x ** -2",
}


def formula(text):
    builder = Builder()
    return builder.finish(parse(text, builder, {"x": builder.first}))


@pytest.mark.parametrize("text", CALLS.values())
def test_derivatives_match_finite_differences(text):
    f = formula(text)
    wanted = (f.value(X + 1e-6) - f.value(X - 1e-6)) / 2e-6
    np.testing.assert_allclose(f.slope(X), wanted, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("-x ** 2 + +2 ** x - 1 / 4 * pi", -(X**2) + 2**X - np.pi / 4),
        ("x if -1 < x <= 0.9 else e", np.where((X > -1) & (X <= 0.9), X, np.e)),
        ("(x == 0.2) - 2 * (x != 0.9) + (x >= 2.5)", (X == 0.2) - 2 * (X != 0.9) + (X >= 2.5)),
        ("sigmoid(abs(x))\n * erf(x)", special.expit(np.abs(X)) * special.erf(X)),
    ],
)
def test_values(text, wanted):
    np.testing.assert_allclose(formula(text).value(X), wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x +", "at character"),
        ("y", "'y' is unknown; it may use x"),
        ("x ^ 2", r"write \*\* for a power"),
        ("np.exp(x)", "is not arithmetic"),
        ("open('f')", "is not arithmetic"),
        ("cosh(x)", "no function 'cosh'"),
        ("max(x)", "takes 2 arguments"),
        ("x / 0 + 1 / 0", "constant inf"),
        ("9 ** 9 ** 9", "constant"),
        ("x in x", "compares by"),
        ("sin(" * 150 + "x" + ")" * 150, "over 256 operations"),
        ("-" * 1999 + "x", "nested too deeply"),
    ],
    ids=range(12),
)
def test_what_is_not_a_formula_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        formula(text)
