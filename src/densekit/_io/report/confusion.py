"""Which classes are taken for which: a table of counts for a few, and a picture for many."""

import numpy as np
from scipy.sparse import coo_array

from densekit._io.report.markup import Markup, aside, scrolling, shortened, table, tag
from densekit._typing import Array

_MOST_IN_TABLE = 12
_MOST_IN_PICTURE = 200
_MOST_MISTAKES = 10
#: Longer names would make the table's columns wide, so those are numbered instead.
_LONGEST_HEADING = 8


def confusion(actual: Array, predicted: Array) -> list[Markup]:
    labels, codes = np.unique(np.concatenate([actual, predicted]), return_inverse=True)
    names = [shortened(str(label)) for label in labels.tolist()]
    pairs = codes[: len(actual)], codes[len(actual) :]
    counts = coo_array((np.ones(len(actual), np.int64), pairs), shape=(len(names),) * 2).tocsr()
    rows, calls = counts.sum(axis=1), counts.sum(axis=0)
    shown = np.sort(np.argsort(-rows, kind="stable")[:_MOST_IN_PICTURE])
    matrix, shown_names = counts[shown][:, shown].toarray(), [names[i] for i in shown]
    parts = [aside("A row for each actual class, and a column for each predicted one.")]
    if len(names) <= _MOST_IN_TABLE:
        parts.append(_counts(names, matrix))
    else:
        which = "All" if len(shown) == len(names) else f"The {len(shown)} commonest of the"
        parts += [
            _picture(shown_names, matrix, rows[shown]),
            aside(
                f"{which} {len(names):,} classes, in the order of the list below. Blue is right, "
                "and orange is wrong. A stronger colour is a larger share of the row."
            ),
            *_mistakes(names, counts.tocoo(), rows),
        ]
    right = counts.diagonal()
    scores = [
        (names[i], f"{rows[i]:,}", _share(right[i], rows[i]), _share(right[i], calls[i]))
        for i in shown
    ]
    listing = table(["Class", "Rows", "Recall", "Precision"], scores)
    return [*parts, tag("details", tag("summary", "Recall and precision by class"), listing)]


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "none"


def _counts(names: list[str], matrix: Array) -> Markup:
    numbered = max(map(len, names)) > _LONGEST_HEADING
    headings = [f"#{n}" for n in range(1, len(names) + 1)] if numbered else names
    lines = []
    for row, (name, heading, counts) in enumerate(zip(names, headings, matrix, strict=True)):
        cells = [
            tag(
                "td",
                f"{count:,}",
                class_="none" if not count else "right" if column == row else "wrong",
                style=f"--share:{np.sqrt(count / max(counts.sum(), 1)):.2f}",
            )
            for column, count in enumerate(counts)
        ]
        number = [tag("span", f"{heading} ", class_="number")] * numbered
        lines.append(tag("tr", tag("th", *number, name, scope="row"), *cells))
    top = tag("tr", tag("td"), *(tag("th", heading, scope="col") for heading in headings))
    style = "matrix numbered" if numbered else "matrix"
    return scrolling(tag("table", tag("thead", top), tag("tbody", *lines), class_=style))


def _picture(names: list[str], matrix: Array, rows: Array) -> Markup:
    cells = [
        tag(
            "path",
            tag("title", f"{names[row]} as {names[column]}: {matrix[row, column]:,}"),
            d=f"M{column} {row}h1v1h-1z",
            class_="right" if row == column else "wrong",
            opacity=f"{0.1 + 0.9 * np.sqrt(matrix[row, column] / rows[row]):.2f}",
        )
        for row, column in np.argwhere(matrix)
    ]
    box = f"0 0 {len(names)} {len(names)}"
    return tag("svg", *cells, viewBox=box, class_="heat", role="img", aria_label="Confusion matrix")


def _mistakes(names: list[str], counts: coo_array, rows: Array) -> list[Markup]:
    wrong = np.flatnonzero(counts.row != counts.col)
    worst = wrong[np.argsort(-counts.data[wrong], kind="stable")[:_MOST_MISTAKES]]
    lines = [
        (names[row], names[column], f"{count:,} of {rows[row]:,}")
        for row, column, count in zip(
            counts.row[worst], counts.col[worst], counts.data[worst], strict=True
        )
    ]
    listing = table(["Actual", "Predicted", "Rows"], lines, names=2)
    return [tag("h3", "Commonest mistakes"), listing] if lines else []
