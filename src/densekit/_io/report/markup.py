"""HTML in which every piece of text is escaped, unless it was made here."""

from collections.abc import Iterable, Sequence
from html import escape

_LONGEST_NAME = 120


class Markup(str):
    """Text that is already HTML."""


def joined(parts: Iterable[object]) -> Markup:
    return Markup("".join(p if isinstance(p, Markup) else escape(str(p)) for p in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element. `class_` gives `class`, and `aria_label` gives `aria-label`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{joined(children)}</{name}>")


def shortened(name: str) -> str:
    """Both ends are kept, since long names often differ only at one."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, names: int = 1) -> Markup:
    """The first `names` columns hold text that may wrap, and the others figures."""

    def line(kind: str, cells: Sequence[object]) -> Markup:
        styles = ["name"] * names + ["figure"] * (len(cells) - names)
        return tag("tr", *(tag(kind, c, class_=s) for c, s in zip(cells, styles, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return scrolling(tag("table", tag("thead", line("th", header)), body))


def scrolling(content: Markup) -> Markup:
    return tag("div", content, class_="scrolling")


def aside(text: str) -> Markup:
    return tag("p", text, class_="aside")
