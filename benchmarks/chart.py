"""Draws the README's chart from the tables of docs/performance.md. It needs matplotlib."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_SECTIONS = ("A step on the GPU", "Boltzmann machines on the GPU", "Many models at once")


def ratios(page: str) -> dict[str, float]:
    """The last cell of each named workload's row, in the first table of those sections."""
    found = {}
    for title in _SECTIONS:
        table = page.split(f"## {title}\n")[1].split("\n\n|")[1].split("\n\n")[0]
        for cells in (row.strip("| ").split("|") for row in table.splitlines()):
            if cells[0].startswith("`"):
                found[cells[0].split("`")[1]] = float(cells[-1].strip(" *"))
    return found


def main() -> None:
    from matplotlib.figure import Figure

    found = ratios((DOCS / "performance.md").read_text())
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(found), list(found.values())), padding=3)
    axes.axvline(1, color="black", linestyle="--", linewidth=1)
    axes.set(xlabel="Training speed on an H100, where the fastest peer is 1", xmargin=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
