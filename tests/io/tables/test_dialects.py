"""Writes random tables in random dialects, and reads them back with no options."""

import bz2
import csv
import gzip
import io
import lzma
import random

import numpy as np
import pandas as pd
import pytest

WORDS = ["red", "dark blue", "a, b", "x;y", 'say "hi"', "two\nlines", "it's", "p|q", "Zoë", "#1"]
NAMES = ["age", "Net income", "size (m)", "a/b", "é", "when", "rate, %", "y", "x_1", "Kind"]
DATES = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%Y-%m-%d %H:%M:%S"]


def random_table(rng):
    """The first row has no gaps, and settles the decimal mark and the order of dates."""
    count = rng.choice([3, 8, 40, 250])
    draws = {
        "real": lambda: round(rng.gauss(0, 10 ** rng.randint(0, 5)), rng.randint(1, 4)),
        "whole": lambda: rng.randint(-50, 10 ** rng.randint(1, 7)),
        "date": lambda: pd.Timestamp("2020-01-01") + pd.Timedelta(days=rng.randrange(2000)),
        "text": lambda: rng.choice(WORDS),
    }
    first = {"real": 0.25, "whole": 7, "date": pd.Timestamp("2021-03-25"), "text": "red"}
    kinds = ["real", *rng.choices(list(draws), k=rng.randint(1, 7))]
    rng.shuffle(kinds)
    rows = [[first[kind] for kind in kinds]]
    while len(rows) < count:
        row = [draws[kind]() if rng.random() > 0.1 else None for kind in kinds]
        rows += [row] * any(cell is not None for cell in row)
    return rng.sample(NAMES, len(kinds)), rows


def saved(rng, names, rows):
    """The file, and whether it has a header."""
    separator, header = rng.choice(",;\t|"), rng.random() > 0.25
    marks = str.maketrans(*rng.choice([(",.", ",."), (",.", ".,"), (",.", " ,"), (",.", "'.")]))
    grouping, date = rng.choice(["", ","]), rng.choice(DATES)
    missing, space = rng.choice(["", "NA", "?", "n/a", "NULL"]), rng.choice(["", "", " "])

    def spelled(cell):
        if isinstance(cell, int | float):
            return format(cell, grouping).translate(marks)
        return cell.strftime(date) if isinstance(cell, pd.Timestamp) else cell or missing

    lines = [names] * header + [list(map(spelled, row)) for row in rows]
    lines = [[space + cell + space for cell in line] for line in lines]
    padding = [""] * rng.choice([0, 0, 1, 3])
    lines, blank = [line + padding for line in lines], rng.choice([[], [""] * len(names) + padding])
    for _ in range(rng.choice([0, 0, 2])):
        lines.insert(rng.randint(0, len(lines)), blank)
    if header and rng.random() < 0.3:
        lines = [["Report for May", *blank[1:]], *[blank] * rng.randint(0, 1), *lines]
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows(lines)
    content = text.getvalue().replace("\r\n", rng.choice(["\n", "\r\n", "\r"]))
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"])
    pack = rng.choice([bytes, bytes, bytes, gzip.compress, bz2.compress, lzma.compress])
    return pack(content.encode(encoding)), header


@pytest.mark.parametrize("seed", range(200))
def test_a_table_in_any_dialect_reads_back(read, seed):
    rng = random.Random(seed)
    names, rows = random_table(rng)
    content, header = saved(rng, names, rows)
    expected = pd.DataFrame(rows, columns=names if header else map(str, range(len(names))))
    frame = read(content).frame
    pd.testing.assert_frame_equal(frame, expected.fillna(np.nan), check_exact=True)
