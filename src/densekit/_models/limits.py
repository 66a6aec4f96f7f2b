"""Limits that the arguments of several models share."""

from numbers import Integral, Real
from typing import Any

from sklearn.utils._param_validation import Interval, StrOptions

from densekit._engines.select import PRECISIONS

COUNT = Interval(Integral, 1, None, closed="left")
WHOLE = Interval(Integral, 0, None, closed="left")
POSITIVE = Interval(Real, 0, None, closed="neither")
NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
FRACTION = Interval(Real, 0, 1, closed="left")

COMMON: dict[str, list[Any]] = {
    "random_state": ["random_state"],
    "verbose": ["verbose"],
    "device": [str],
    "precision": [StrOptions(set(PRECISIONS))],
    "max_data_memory": [POSITIVE, None],
}


def check_count(value: Any, name: str, least: int = 1) -> int:
    """For the arguments of methods, which scikit-learn's constraints do not cover."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def hidden_widths(sizes: Any) -> tuple[int, ...]:
    sizes = list(sizes) if hasattr(sizes, "__iter__") else [sizes]
    if not all(isinstance(size, Integral) for size in sizes):
        raise ValueError(f"hidden_layer_sizes must be whole numbers, got {sizes}.")
    if any(size <= 0 for size in sizes):
        raise ValueError(f"hidden_layer_sizes must be > 0, got {sizes}.")
    return tuple(map(int, sizes))


def check_number(value: Any, name: str, *, below: float = float("inf"), zero: bool = True) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) < below
        or not (zero or value)
    ):
        limit = f" and under {below:g}" if below < float("inf") else ""
        raise ValueError(
            f"{name} must be a number {'from' if zero else 'over'} 0{limit}, got {value!r}."
        )
    return float(value)


def check_precision(precision: Any) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}.")
