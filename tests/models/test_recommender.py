import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import densekit as dk

# Two groups of users with opposite tastes, so that no bias predicts anything.
_rng = np.random.default_rng(0)
USERS, ITEMS = np.nonzero(_rng.random((60, 80)) < 0.5)
RATINGS = np.where((USERS + ITEMS) % 2, 1.0, 4.5)
PAIRS, HELD = np.column_stack([USERS, ITEMS]), _rng.random(len(USERS)) < 0.1


def recommender(**arguments):
    return dk.RBMRecommender(8, batch_size=10, learning_rate=0.3, random_state=0, **arguments)


@pytest.mark.parametrize("cases", ["items", "users"])
def test_it_learns_tastes_and_recommends_what_is_unrated(cases, device, tmp_path):
    model = recommender(cases=cases, device=device).fit(PAIRS[~HELD], RATINGS[~HELD])
    assert model.score(PAIRS[HELD], RATINGS[HELD]) > 0.9
    dk.save(model, tmp_path / "model")
    best = dk.load(tmp_path / "model").recommend(3, n=8)
    assert (best % 2 == 1).all()
    assert not set(best) & set(ITEMS[(USERS == 3) & ~HELD])
    assert (np.diff(model.predict([(3, item) for item in best])) <= 0).all()


def test_text_a_frame_and_a_sparse_matrix_give_one_model(capsys):
    wanted = recommender(n_iter=2, verbose=True).fit(PAIRS, RATINGS).predict(PAIRS)
    assert "Epoch 2, RMSE" in capsys.readouterr().out
    frame = pd.DataFrame({"user": [f"u{user:02}" for user in USERS], "item": ITEMS})
    named = recommender(n_iter=2).fit(frame[::-1], pd.Series(RATINGS[::-1]))
    np.testing.assert_array_equal(named.predict(frame), wanted)
    np.testing.assert_array_equal(named.predict(frame[["item", "user"]]), wanted)
    matrix = recommender(n_iter=2).fit(sparse.csc_array((RATINGS, (USERS, ITEMS))).tobsr((2, 2)))
    np.testing.assert_array_equal(matrix.predict(PAIRS.astype(float)), wanted)


def test_identifiers_too_large_for_a_float_stay_apart():
    model = recommender(n_iter=0).fit([(2**63 + 5, 1), (2**63 + 6, 2), (3, 1)], [1, 2, 3])
    assert model.recommend(2**63 + 6).tolist() == [1]
    assert model.recommend(3).tolist() == [2]


def test_unknown_users_and_items_and_repeated_pairs():
    model = recommender().fit([[1, 1], [1, 2], [2, 2], [1, 1]], [1, 5, 3, 4])
    assert model.ratings_.tolist() == [3, 4, 5]
    unknown_item, unknown_user, neither = model.predict([[2, 9], [9, 1], [9, 9]])
    assert 3 < unknown_item < 4
    assert unknown_user == neither == pytest.approx(4)
    assert model.recommend(1).tolist() == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.fit(PAIRS), "with their ratings as y"),
        (lambda m: m.fit(PAIRS, RATINGS[1:]), "pairs, but y has the shape"),
        (lambda m: m.fit(np.ones((4, 3)), [1] * 4), r"not of shape \(4, 3\)"),
        (lambda m: m.fit(PAIRS, np.arange(len(PAIRS))), "distinct values.*Round them"),
        (lambda m: m.fit([["a", 1], [None, 2]], [1, 2]), "row 1 has None"),
        (lambda m: m.fit([[1, 1], [2, np.nan]], [1, 2]), "item in row 1 is missing"),
        (lambda m: m.predict([["3", 1]]), "'3' is not of the kind"),
        (lambda m: m.recommend([1, 2]), "takes one user"),
        (lambda m: m.recommend(None), "row 0 has None"),
        (lambda m: m.recommend(999), "999 was not in the training data"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(recommender(n_iter=0).fit(PAIRS, RATINGS))
