import json

import numpy as np
import pandas as pd
import pytest

import densekit as dk


def test_what_was_skipped_is_a_warning_at_the_caller_and_is_kept(write):
    path = write("Title\na;b\n1,5;2\n;\n3;4\n")
    for reader in (dk.load_dataset, dk.read_table):
        with pytest.warns(UserWarning, match="1 line above.*1 empty row, at line 4") as caught:
            frame = reader(str(path))
        assert [warning.filename for warning in caught] == [__file__]
    assert len(frame.attrs["notes"]) == 2
    assert frame.attrs["description"] == "CSV, separated by semicolons, decimal commas"


def test_a_table_of_numbers_is_a_data_set(write):
    data = dk.load_dataset(write("a,Kind,b\n1,x,2.5\n3,y,4\n"), target="kind")
    np.testing.assert_array_equal(data.X_train, [[1, 2.5], [3, 4]], strict=True)
    np.testing.assert_array_equal(data.y_train, ["x", "y"], strict=True)
    assert (data.feature_names, data.row_shape, data.X_test) == (("a", "b"), (2,), None)
    plain = dk.load_dataset(write("1,2\n3,4\n"))
    assert (plain.X_train.shape, plain.y_train, plain.feature_names) == ((2, 2), None, None)
    assert dk.load_dataset(write("1 1:2\n0 2:3\n")).y_train.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,y\n1,1\nbig,0\n", "'a' of .* has 'big', but features must be numbers.*read_table"),
        ("a,y\n1,x\n2,\n", "'y' of .* missing in row 1"),
        ("y\n1\n", "no column besides the target"),
        ("a,yy\n1,2\n", "nearest names are 'yy'"),
        ("1 5000:1\n", "too wide for a data frame"),
    ],
)
def test_other_tables_are_not_data_sets(write, content, message):
    with pytest.raises(ValueError, match=message):
        dk.load_dataset(write(content), target="y")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "rows", "kinds", "missing"),
    [
        ("adult.data", 32561, "iOiOiOOOOOiiiOO", 4262),
        ("covtype-subset.csv.gz", 15120, "i" * 56, 0),
        ("heart_scale", 270, "f" * 13 + "i", 0),
        ("housing.csv", 20640, "ffiifiifiO", 207),
        ("penguins-raw.csv", 344, "OiOOOOOOMffffOffO", 336),
        ("titanic.csv", 891, "iiiOOfiiOfOO", 866),
        ("vote.arff", 435, "O" * 17, 392),
        ("winequality-red.csv", 1599, "f" * 11 + "i", 0),
    ],
)
def test_real_tables(data_folder, name, rows, kinds, missing):
    frame = dk.read_table(data_folder / "tables" / name)
    assert (len(frame), frame.isna().sum().sum()) == (rows, missing)
    assert "".join(dtype.kind for dtype in frame.dtypes) == kinds


def test_adult_s_test_file_starts_with_a_line_that_is_no_data(data_folder):
    with pytest.warns(UserWarning, match="1 line above the table, from '.1x3 Cross validator'"):
        frame = dk.read_table(data_folder / "tables" / "adult.test")
    assert frame.shape == (16281, 15)
    assert frame.iloc[0, [0, 1, 14]].tolist() == [25, "Private", "<=50K."]


def test_csv_spectrum(data_folder):
    paths = sorted((data_folder / "csv-spectrum").glob("*.csv"))
    assert paths
    for path in paths:
        frame = dk.read_table(path).astype(object)
        text = frame.map(lambda v: v if isinstance(v, str) else "" if pd.isna(v) else f"{v:g}")
        assert text.to_dict("records") == json.loads(path.with_suffix(".json").read_bytes()), path
