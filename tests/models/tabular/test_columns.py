"""What the tabular estimators make of a table's columns."""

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
