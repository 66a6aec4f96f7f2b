"""Plots whose marks stretch with the page, while their labels, which are HTML, keep their size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from densekit._io.report.markup import Markup, tag
from densekit._typing import Array

_SIDE = 1000
_MOST_TICKS = 5
_MOST_POINTS = 2000
_BINS = 30


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def over(cls, title: str, values: Array, *, whole: bool = False) -> "Axis":
        """It spans the finite values, and has ticks at round numbers."""
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
        if high - low <= 1e-9 * abs(high):
            margin = 1.0 if whole else abs(high) / 10 or 1.0
            low, high = low - margin, high + margin
        least = max((high - low) / _MOST_TICKS, float(whole))
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        low, high = low - (high - low) / 40, high + (high - low) / 40
        marks = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return cls(title, low, high, {mark: _tick_text(mark, step) for mark in marks})

    def share(self, values: Array | float) -> Array:
        return (np.asarray(values, np.float64) - self.low) / (self.high - self.low)


def _tick_text(value: float, step: float) -> str:
    for size, letter in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= step < 1e12 and value:
            return f"{value / size:,.0f}{letter}"
    return f"{value:.10g}"


def _points(x: Axis, y: Axis, across: Array, up: Array) -> list[str]:
    shown = np.isfinite(across) & np.isfinite(up)
    places = zip(_SIDE * x.share(across[shown]), _SIDE * (1 - y.share(up[shown])), strict=True)
    return [f"{left:.0f} {top:.0f}" for left, top in places]


def _dots(points: list[str], style: str) -> Markup:
    return tag("g", *(tag("path", d=f"M{point}h.01", class_=style) for point in points))


def _line(points: list[str], style: str) -> Markup:
    """A line of one point shows as a dot."""
    if len(points) < 2:
        return _dots(points, f"dot {style}")
    return tag("path", d="M" + "L".join(points), class_=style)


def _figure(title: str, x: Axis, y: Axis, marks: Sequence[Markup]) -> Markup:
    rules = [f"M0 {_SIDE * (1 - y.share(tick)):.0f}H{_SIDE}" for tick in y.ticks]
    rules += [f"M{_SIDE * x.share(tick):.0f} 0V{_SIDE}" for tick in x.ticks]
    drawing = tag(
        "svg",
        tag("path", d="".join(rules), class_="grid"),
        *marks,
        viewBox=f"0 0 {_SIDE} {_SIDE}",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{title}: {y.title} against {x.title}",
    )

    def labels(axis: Axis, side: str) -> list[Markup]:
        return [
            tag("span", text, style=f"{side}:{axis.share(tick):.1%}")
            for tick, text in axis.ticks.items()
        ]

    widest = max(map(len, y.ticks.values()), default=1)
    return tag(
        "figure",
        tag("figcaption", title),
        tag("div", y.title, class_="y-title"),
        tag("div", *labels(y, "bottom"), class_="y-ticks", style=f"width:{widest}ch"),
        drawing,
        tag("div", *labels(x, "left"), class_="x-ticks"),
        tag("div", x.title, class_="x-title"),
        class_="plot",
    )


def curves(
    title: str, name: str, members: Sequence[Sequence[float]], kept: Sequence[int]
) -> Markup:
    """A line for each member, with a dot at its epoch in `kept`, counted from 1."""
    lines = [np.asarray(values, np.float64) for values in members]
    x = Axis.over("epoch", np.array([1, max(map(len, lines))]), whole=True)
    y = Axis.over(name, np.concatenate(lines))
    marks = []
    for values in lines:
        shown = np.unique(np.linspace(0, len(values) - 1, min(len(values), _SIDE), dtype=int))
        style = "curve member" if len(lines) > 1 else "curve"
        marks.append(_line(_points(x, y, shown + 1, values[shown]), style))
    for values, epoch in zip(lines, kept, strict=False):
        if 1 <= epoch <= len(values):
            marks.append(_dots(_points(x, y, np.array([epoch]), values[[epoch - 1]]), "dot kept"))
    return _figure(title, x, y, marks)


def residuals(actual: Array, predicted: Array) -> list[Markup]:
    """The residuals against the predictions, and their histogram."""
    errors = actual - predicted
    shown = np.random.default_rng(0).permutation(len(errors))[:_MOST_POINTS]
    x = Axis.over("predicted", predicted[shown])
    y = Axis.over("actual less predicted", np.append(errors[shown], 0))
    zero = _line(_points(x, y, np.array([x.low, x.high]), np.zeros(2)), "zero")
    dots = _dots(_points(x, y, predicted[shown], errors[shown]), "dot row")
    sample = f" ({len(shown):,} random rows)" * (len(shown) < len(errors))
    return [_figure(f"By prediction{sample}", x, y, [dots, zero]), _histogram(errors)]


def _histogram(errors: Array) -> Markup:
    x = Axis.over("actual less predicted", errors)
    counts, edges = np.histogram(errors, _BINS, (x.low, x.high))
    y = Axis.over("rows", np.append(counts, 0), whole=True)
    outline = _points(x, y, edges.repeat(2), np.r_[0, counts.repeat(2), 0])
    return _figure("By size", x, y, [_line(outline, "bars")])
