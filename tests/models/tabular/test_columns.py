"""What the tabular estimators make of a table's columns."""

import datetime

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import densekit as dk
from tests.models.tabular.frames import QUICK, shop

X, Y = shop()


@pytest.fixture(scope="module")
def model():
    return dk.TabularRegressor(**QUICK).fit(X, Y)


def test_kinds_are_inferred_and_what_is_left_out_is_noted(model):
    assert list(model.column_kinds_.values()) == [
        *("identifier", "number", "number", "category", "date", "text", "identifier", "constant")
    ]
    assert model.notes_ == [
        "Left out as identifiers: customerID, code.",
        "Left out as free text: remark.",
        "Left out as they never vary: planet.",
    ]


@pytest.mark.parametrize(
    ("name", "column", "kind"),
    [
        ("store_id", np.arange(100) % 7, "category"),
        ("paid", np.arange(100) * 3 + 50, "number"),
        ("year", np.arange(1900, 2000), "number"),
        ("n", np.arange(1, 101), "identifier"),
        ("price", ["n/a", "1,234.5", *map(str, range(98))], "number"),
        ("seen", [None] * 50 + ["yes"] * 50, "category"),
        ("size", pd.Categorical(np.arange(100) % 3), "category"),
        ("wait", pd.to_timedelta(np.arange(100), "s"), "number"),
        ("level", ["<0.1"] * 5 + [f"{x:.2f}" for x in np.arange(95) / 7], "number"),
        ("zip", [f"{i % 30:05}" for i in range(100)], "category"),
        ("month", pd.period_range("2000-01", periods=100, freq="M"), "date"),
        ("clock", [datetime.time(i // 5, i % 60) for i in range(100)], "number"),
        ("start", [f"{i // 5}:{i % 60:02}" for i in range(100)], "number"),
        ("lag", pd.to_timedelta(np.arange(100) - 9, "h").astype(object), "number"),
        ("until", ["9999-12-31", "1500-01-01", "2020-01-01", "2020-05-06"] * 25, "date"),
        ("tags", [[i % 3] for i in range(100)], "category"),
        ("raw", [bytes([200 + i % 5]) for i in range(100)], "category"),
        ("flag", pd.array([True, False, None, True] * 25), "number"),
    ],
)
def test_a_first_column_s_kind(name, column, kind):
    frame = pd.DataFrame({name: column, "other": np.arange(100) % 2})
    assert dk.TabularRegressor(**QUICK).fit(frame, Y[:100]).column_kinds_[name] == kind


def test_kinds_can_be_given():
    model = dk.TabularRegressor(**QUICK, column_kinds={"AGE": "category", "town": "ignore"})
    assert [model.fit(X, Y).column_kinds_[name] for name in ("age", "town")] == [
        *("category", "ignore")
    ]
    with pytest.raises(ValueError, match="'twon'.*missing.*nearest names are 'town'"):
        model.set_params(column_kinds={"twon": "ignore"}).fit(X, Y)


def test_columns_are_matched_by_name_and_rows_do_not_affect_each_other(model):
    other = X.drop(columns=["remark", "code"]).rename(columns=str.upper).assign(new=1).iloc[:, ::-1]
    np.testing.assert_array_equal(model.predict(other), model.predict(X))
    np.testing.assert_allclose(model.predict(X[7:8]), model.predict(X)[7:8], 1e-5)
    with pytest.raises(ValueError, match="'income', which the model uses, is missing"):
        model.predict(X.drop(columns="income"))


def test_text_gives_what_typed_columns_give(model):
    text = X.astype(object).where(X.notna(), "NA").map(lambda cell: f" {cell} ")
    np.testing.assert_allclose(model.predict(text), model.predict(X), 1e-6)


@pytest.mark.parametrize(
    ("text", "first"),
    [
        (["1,250", "2,500", "0,75", "3,1"], 1.25),
        (["03/04/2020", "25/04/2020", "01/01/2021", "07/03/2020"], pd.Timestamp("2020-04-03")),
        (["03/04/2020", "04/25/2020", "01/01/2021", "07/03/2020"], pd.Timestamp("2020-03-04")),
    ],
)
def test_a_lone_row_is_read_as_the_training_rows_were(text, first):
    model = dk.TabularRegressor(**QUICK).fit(pd.DataFrame({"c": text * 100}), np.arange(400) % 4)
    got, want = (model.predict(pd.DataFrame({"c": [cell]})) for cell in (text[0], first))
    assert got == want


def test_calendar_fields_are_taken_in_the_training_s_zone():
    times = pd.Series(pd.date_range("2020-01-01", periods=400, freq="17h", tz="America/New_York"))
    model = dk.TabularRegressor(**QUICK).fit(times.to_frame("at"), times.dt.hour)
    want, local = model.predict(times.to_frame("at")), times.dt.tz_localize(None)
    for same in (times.dt.tz_convert("UTC"), times.astype(str), local, local.astype(str)):
        np.testing.assert_array_equal(model.predict(same.to_frame("at")), want)


def test_numbers_as_names_are_names():
    frame = pd.DataFrame({2: X.age, 1: X.income, 2020: X.town})
    model = dk.TabularRegressor(**QUICK, column_kinds={1: "ignore"}).fit(frame, Y)
    assert model.column_kinds_ == {"2": "number", "1": "ignore", "2020": "category"}
    np.testing.assert_array_equal(model.predict(frame[[2020, 1, 1, 2]]), model.predict(frame))


def test_an_array_s_first_column_may_count_up():
    model = dk.TabularRegressor(**QUICK).fit(np.c_[np.arange(400), X.income], Y)
    assert model.notes_ == []


def test_a_declared_category_may_be_called_na():
    frame = pd.DataFrame({"region": pd.Categorical(["NA", "EU", None, "AS"] * 100)})
    model = dk.TabularClassifier(**QUICK | {"max_iter": 60}).fit(frame, np.arange(400) % 4)
    assert model.predict(frame[:4].astype(object)).tolist() == [0, 1, 2, 3]


def test_a_kind_that_gives_nothing_is_not_reported_as_used():
    model = dk.TabularRegressor(**QUICK, column_kinds={"one": "number"}).fit(X.assign(one=1), Y)
    assert model.column_kinds_["one"] == "constant"
    with pytest.raises(ValueError, match="No cell of the column 'one' can be read as a number"):
        model.fit(X.assign(one="a"), Y)


def test_unfamiliar_cells_are_counted_in_one_warning(model):
    odd = X[:5].assign(town=["Rome", "Bern", "Oslo", None, "Rome"], age=["old", 1, 2, 3, 4])
    with pytest.warns(UserWarning, match="4 in all: 3 in 'town', 1 in 'age'") as caught:
        assert np.isfinite(model.predict(odd)).all()
    assert len(caught) == 1


def test_extreme_values_harm_no_other_row():
    wild = X.assign(income=[np.inf, -1e308, 1e308, *X.income[3:]])
    model = dk.TabularRegressor(**QUICK | {"max_iter": 40}).fit(wild, Y * 1e200)
    assert np.corrcoef(model.predict(wild) / 1e200, Y)[0, 1] > 0.9


def test_a_sparse_matrix_costs_only_the_columns_that_it_uses():
    narrow = sparse.random_array((200, 9), density=0.4, rng=0, format="csr")
    wide = sparse.csr_array((narrow.data * 1e9, narrow.indices * 2_000_000, narrow.indptr))
    models = [dk.TabularRegressor(**QUICK).fit(given, Y[:200]) for given in (narrow, wide)]
    unseen = sparse.csr_array(([5.0], ([0], [17])), wide.shape)
    np.testing.assert_allclose(models[1].predict(wide + unseen), models[0].predict(narrow), 1e-5)


@pytest.mark.parametrize(
    ("features", "targets", "message"),
    [
        (X[["code", "planet"]], Y, "No column is left.*identifiers: code"),
        (X, Y.where(Y.index != 3), "missing, or NaN, in 1 rows, the first of them row 3"),
        (X, Y[:9], r"400 rows, but y has the shape \(9,\)"),
        (X[["age", "age"]], Y, "two columns named 'age'"),
        (X, X.joined, "y holds dates or durations"),
        (X, pd.cut(Y, 3), "y holds Interval, but must be all text or all numbers"),
        (X, np.array([1, "a"] * 200, object), "y holds int and str"),
        (X[:0], Y[:0], "empty"),
        (np.zeros((2, 100_001)), Y[:2], "100,001 columns, but the most is 100,000"),
        (sparse.csr_array((400, 3)), Y, "all zeros"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(model, features, targets, message):
    before = model.predict(X)
    with pytest.raises(ValueError, match=message):
        model.fit(features, targets)
    np.testing.assert_array_equal(model.predict(X), before)
