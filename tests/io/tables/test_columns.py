import numpy as np
import pandas as pd
import pytest

from densekit._io.tables.reading import find_column


def column(*cells):
    return "x,other\n" + "".join(f'"{cell}",{place}\n' for place, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *((cell, np.nan) for cell in ("n/a", " ?", "", "NULL", "#DIV/0!", "-", "None")),
        *((cell, 1234.5) for cell in ("1,234.5", "1 234.5", "1'234.5", "$1,234.50", "1.2345E3")),
        *((cell, -2.5) for cell in ("(2.5)", "2.5-", "\N{MINUS SIGN}2.5", "-250%")),
        ("\N{FULLWIDTH DIGIT SEVEN}", 7),
    ],
)
def test_one_odd_cell_leaves_a_column_numeric(read, cell, value):
    table = read(column(0.5, cell, 2))
    np.testing.assert_array_equal(table.frame["x"], [0.5, value, 2], strict=True)
    assert not table.notes


def test_a_stray_word_is_counted_and_many_make_text(read):
    one = read(column(*range(20), "about 5"))
    assert one.frame["x"].isna().tolist() == [False] * 20 + [True]
    assert "1 other cell in it, such as 'about 5', became missing" in one.notes[0]
    several = read(column(*range(40), "<5", "<5"))
    assert several.frame["x"].dtype == "str"
    assert "read as text because of 2 other cells, such as '<5'" in several.notes[0]


def test_codes_and_labels_keep_their_spelling(read):
    for cells in (["08123", "10001"], ["12345678901234567891", "1"], ["None", "some"]):
        assert read(column(*cells)).frame["x"].tolist() == cells
    assert read(column("e\u0301", "\u00e9")).frame["x"].nunique() == 1


def test_the_decimal_mark_comes_from_the_user_the_column_or_the_file(read):
    assert read("a;b\n1,234;x\n", decimal=",").frame["a"][0] == 1.234
    assert read("a;b\n1,234;x\n", decimal=".").frame["a"][0] == 1234
    assert read("a;b\n1,234;x\n0,5;y\n").frame["a"][0] == 1.234
    assert read("a;b\n1.234;0,5\n").frame["a"][0] == 1234
    guessed = read(column("1,234"))
    assert guessed.frame["x"][0] == 1234
    assert "--decimal" in guessed.notes[0]


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-31", "2024/1/31", "31/01/2024", "1/31/24", "31.01.2024", "31-Jan-24"),
        *("January 31st, 2024", "1/31/2024 12:00 AM", "2024-01-31T01:00:00+01:00"),
    ],
)
def test_dates(read, cell):
    assert read(column(cell)).frame["x"][0] == pd.Timestamp("2024-01-31")


@pytest.mark.parametrize(("day_first", "month"), [(True, 2), (False, 1)])
def test_the_user_settles_the_order_of_a_date(read, day_first, month):
    assert read(column("01/02/2024"), day_first=day_first).frame["x"][0].month == month


def test_a_late_row_decides_for_every_piece(read, small_pieces):
    content = "a;b;c;d\n" + "1.500;01/02/2024;7;1\n" * 60 + "2,5;01/13/2024;007;\n"
    frame = read(content).frame
    assert frame.iloc[0].tolist() == [1500, pd.Timestamp("2024-01-02"), "7", 1]
    assert frame["d"].dtype == np.float64


def test_kinds_force_types_by_loose_names(read):
    kinds = {"zip code": "text", "SIZE": "number", "day": "date", "absent": "text"}
    table = read("Zip Code,size,Day\n10001,007,\n10002,big,\n", kinds)
    assert table.frame["Zip Code"].tolist() == ["10001", "10002"]
    np.testing.assert_array_equal(table.frame["size"], [7, np.nan])
    assert table.frame["Day"].dtype.kind == "M"
    assert "such as 'big', became missing" in table.notes[0]


def test_a_column_is_found_by_name_then_by_index():
    names = ["Age", "Churn", "0", "churn_date"]
    found = [find_column(names, wanted) for wanted in ("churn", "0", "1", "-1")]
    assert found == ["Churn", "0", "Churn", "churn_date"]
    with pytest.raises(ValueError, match="no column 'chrun'. The nearest names are 'Churn'"):
        find_column(names, "chrun")
    with pytest.raises(ValueError, match="Its columns are 'Age'.*from 0 to 3"):
        find_column(names, "4")
