"""Lays out a report."""

import math
from importlib.resources import files
from pathlib import Path

import numpy as np

from densekit._io.files import replacing
from densekit._io.report import plots
from densekit._io.report.confusion import confusion
from densekit._io.report.content import Figure, Importance, Listing, Report
from densekit._io.report.markup import Markup, aside, shortened, table, tag

_MOST_BARS = 25
_MOST_LISTED = 200
_HEAD = Markup(
    '<meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def write(path: Path, report: Report) -> None:
    style = Markup(files("densekit._io.report").joinpath("style.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", report.title), tag("style", style))
    page = tag("html", head, tag("body", tag("main", *_sections(report))), lang="en")
    with replacing(path) as temporary:
        temporary.write_text(f"<!doctype html>\n{page}\n", "utf-8", errors="replace")


def _sections(report: Report) -> list[Markup]:
    parts = [
        tag("h1", shortened(report.title)),
        tag("div", *map(_figure, report.figures), class_="figures"),
        _section("What was read and decided", tag("ul", *(tag("li", f) for f in report.facts))),
    ]
    if drawn := [curves for curves in report.curves if any(map(len, curves.members))]:
        legend = ["A line for each member of the ensemble."] * (len(drawn[0].members) > 1)
        legend += ["A dot marks the epoch that was kept."] * any(len(c.kept) for c in drawn)
        pictures = (plots.curves(c.title, c.name, c.members, c.kept) for c in drawn)
        row = tag("div", *pictures, class_="plots")
        parts.append(_section("Learning curves", aside(" ".join(legend)), row))
    if (rows := report.outcomes) and rows.are_classes:
        parts.append(_section("Confusion matrix", *confusion(rows.actual, rows.predicted)))
    elif rows:
        row = tag("div", *plots.residuals(rows.actual, rows.predicted), class_="plots")
        parts.append(_section("Residuals", row))
    if report.importance:
        parts.append(_section("Permutation importance", *_bars(report.importance)))
    return [*parts, *map(_listing, report.listings), tag("footer", report.footer)]


def _section(title: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), *content)


def _figure(figure: Figure) -> Markup:
    return tag("div", tag("p", figure.name), tag("strong", figure.value), aside(figure.remark))


def _bars(importance: Importance) -> list[Markup]:
    means, deviations = importance.means, importance.deviations
    order = np.argsort(-means, kind="stable")[:_MOST_BARS]
    longest = max(means.max(), np.finfo(np.float64).tiny)
    style = _format_for(float(max(np.abs(means).max(), deviations.max())))
    lines = [
        tag(
            "li",
            tag("span", shortened(importance.names[i]), class_="name"),
            tag("span", tag("i", style=f"width:{max(means[i], 0) / longest:.1%}"), class_="bar"),
            tag("span", f"{means[i]:{style}} ± {deviations[i]:{style}}", class_="figure"),
        )
        for i in order
    ]
    cut = f" The {len(order)} that matter most are shown." * (len(order) < len(means))
    return [aside(importance.method + cut), tag("ol", *lines, class_="importance")]


def _format_for(largest: float) -> str:
    """It gives the largest three digits, and the others as many decimals."""
    if not 1e-6 < largest < 1e12:
        return "z.2g"
    return f"z,.{max(0, 2 - math.floor(math.log10(largest)))}f"


def _listing(listing: Listing) -> Markup:
    rows = [list(map(shortened, row)) for row in listing.rows[:_MOST_LISTED]]
    rest = len(listing.rows) - len(rows)
    more = [aside(f"And {rest:,} more.")] * (rest > 0)
    return _section(listing.title, table(listing.header, rows, names=listing.names), *more)
