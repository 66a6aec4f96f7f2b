"""The options of `RBM` and `BernoulliRBM`, and the failures that users of other tools have met."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV

import densekit as dk
from densekit._models.base import Interrupted
from densekit._training.loop import Observer

DIGITS = load_digits().data
BITS = (DIGITS > 8).astype(np.float32)
X = np.random.default_rng(0).random((40, 2))
both = pytest.mark.parametrize("kind", [dk.RBM, dk.BernoulliRBM])
pytestmark = pytest.mark.filterwarnings("error")


@both
def test_values_beyond_0_and_1_are_named(kind, device):
    with pytest.warns(UserWarning) as caught:  # noqa: PT030 - a second warning may come with it
        kind(4, n_iter=1, device=device).fit(DIGITS[:50])
    assert "from 0 to 1, but X runs from 0 to 16" in str(caught[0].message)


@both
@pytest.mark.parametrize("seed", range(3))
def test_very_sparse_rows_give_varying_features_or_a_warning(kind, seed, device):
    rows = sparse.csr_array(np.random.default_rng(seed).random((100, 3000)) < 0.003)
    with warnings.catch_warnings(record=True, action="always") as caught:
        features = kind(8, random_state=seed, device=device).fit_transform(rows)
    saturated = any("saturated" in str(warning.message) for warning in caught)
    assert saturated == (kind is dk.BernoulliRBM)
    assert saturated or features.std(axis=0).min() > 1e-3


def test_partial_fit_is_one_pass_in_minibatches(device):
    rbm = dk.RBM(8, momentum=0.5, rng="taus-clcg4", random_state=0, device=device)
    rbm.set_params(precision="float32" if device == "reference" else "auto")
    assert rbm.partial_fit(BITS) is rbm
    assert (rbm._steps, rbm.components_.dtype, rbm.transform(BITS).dtype) == (18, "f4", "f4")
    twice = rbm.partial_fit(BITS).components_
    np.testing.assert_array_equal(twice, rbm.set_params(n_iter=2).fit(BITS).components_)


def test_bernoulli_rbm_s_partial_fit_is_one_update(device):
    rbm = dk.BernoulliRBM(8, batch_size=5000, random_state=0, device=device)
    assert rbm.partial_fit(BITS) is rbm
    assert (rbm._steps, rbm.components_.dtype, rbm.h_samples_.shape) == (1, "f4", (5000, 8))
    np.testing.assert_allclose(rbm.intercept_visible_, 0.1 * (BITS.mean(axis=0) - 0.5), atol=3e-3)


@both
def test_a_row_scores_the_same_alone_in_a_batch_and_sparse(kind, device):
    rbm = kind(20, n_iter=1, random_state=0, device=device).fit(BITS)
    scores = rbm.score_samples(BITS[:100])
    np.testing.assert_allclose(rbm.score_samples(BITS[[7]].astype(bool)), scores[7], rtol=1e-12)
    np.testing.assert_allclose(rbm.score_samples(sparse.coo_array(BITS[:100])), scores, rtol=1e-12)


def test_a_few_units_estimate_the_whole_pseudo_likelihood():
    rbm = dk.RBM(12, learning_rate=0.1, random_state=0).fit(BITS)
    whole = rbm.pseudo_likelihood(BITS).mean()
    assert rbm.score(BITS) == pytest.approx(whole, rel=0.03)
    assert rbm.pseudo_likelihood(BITS, 1).mean() == pytest.approx(whole, rel=0.15)


def test_gaussian_units_answer_in_the_data_s_own_units(device, capsys):
    arguments = {"visible": "gaussian", "n_iter": 3, "random_state": 0, "device": device}
    plain, moved = dk.RBM(4, **arguments).fit(X), dk.RBM(4, verbose=True, **arguments)
    moved.fit(50 + 10 * X)
    np.testing.assert_allclose(moved.reconstruct(50 + 10 * X), 50 + 10 * plain.reconstruct(X), 1e-3)
    error = moved.reconstruction_error(50 + 10 * X)
    assert error == pytest.approx(100 * plain.reconstruction_error(X), rel=1e-2)
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(error, rel=1e-2)
    assert moved.sample(500, 5).mean() == pytest.approx(50 + 10 * X.mean(), abs=0.5)
    assert moved.impute([[np.nan, 51.25]]).tolist() == [[pytest.approx(55, abs=1), 51.25]]
    change = moved.log_likelihood(50 + 10 * X) - plain.log_likelihood(X)
    np.testing.assert_allclose(change, -2 * np.log(10), atol=1e-2)


@both
def test_a_grid_search_needs_no_scoring(kind):
    model = kind(16, n_iter=3, random_state=0)
    search = GridSearchCV(model, {"learning_rate": [1e-9, 0.1]}, cv=2).fit(BITS)
    assert search.best_params_ == {"learning_rate": 0.1}


@pytest.mark.parametrize(
    ("arguments", "data"),
    [
        ({"method": "cd", "k": 2, "momentum": 0.5, "centered": False}, BITS),
        ({"method": "pt", "n_chains": 20, "n_temperatures": 4}, BITS),
        ({"scaling": "max", "binarize": True, "hidden": "rectified"}, DIGITS.astype(np.uint8)),
        ({"visible": "spin", "hidden": "gaussian", "learning_rate": 0.02}, 2 * BITS - 1),
        ({"visible": "gaussian", "hidden": "spin", "learning_rate": 0.02, "sigma": 0.7}, DIGITS),
        ({"visible": "softmax", "schedule": "cosine"}, DIGITS // 6),
        ({"visible": "poisson", "learning_rate": 0.05}, DIGITS),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_kind_learns_and_survives_a_file(arguments, data, device, tmp_path):
    rbm = dk.RBM(10, learning_rate=0.1, random_state=0, device=device).set_params(**arguments)
    states = 16 * BITS if "binarize" in arguments else data
    untrained = rbm.set_params(n_iter=0).fit(data).score(states[:200])
    assert rbm.set_params(n_iter=25).fit(data).score(states[:200]) > untrained + 2
    dk.save(rbm, tmp_path / "model")
    copies = dk.load(tmp_path / "model"), pickle.loads(pickle.dumps(rbm))
    rbm.partial_fit(data[:333])
    for copy in copies:
        np.testing.assert_array_equal(copy.partial_fit(data[:333]).components_, rbm.components_)
        np.testing.assert_array_equal(copy.sample(3, 4), rbm.sample(3, 4))


def test_streams_are_saved_and_outlast_a_short_batch(device, tmp_path):
    rbm = dk.RBM(4, method="cd", rng="taus-clcg4", n_iter=1, device=device).fit(BITS[:150])
    before = rbm._streams["hidden_streams"]
    dk.save(rbm.partial_fit(BITS[:30]), tmp_path / "model")
    after = dk.load(tmp_path / "model")._streams["hidden_streams"]
    assert (after != before).any(axis=1).tolist() == [True] * 30 + [False] * 70


def test_penalties_and_the_sparsity_target_have_their_effects():
    def fit(**arguments):
        return dk.RBM(20, n_iter=20, learning_rate=0.1, random_state=0, **arguments).fit(BITS)

    plain = np.abs(fit().components_).mean()
    assert np.abs(fit(l2=0.05).components_).mean() < plain / 2
    assert np.median(np.abs(fit(l1=0.02).components_)) < plain / 10
    assert fit(sparsity_target=0.1).transform(BITS).mean() == pytest.approx(0.1, abs=0.03)


def test_rows_of_no_weight_are_not_learnt(device):
    rows, weights = np.vstack([BITS[:200], np.ones((200, 64))]), np.repeat([2, 0], 200)
    rbm = dk.RBM(5, learning_rate=0.2, random_state=0, device=device)
    assert rbm.fit(rows, sample_weight=weights).sample(200, 20)[:, 0].mean() < 0.02


def test_assigned_weights_and_column_names_take_effect(device):
    frame = pd.DataFrame(X, columns=["a", "b"])
    rbm = dk.RBM(3, n_iter=1, device=device).set_output(transform="pandas").fit(frame)
    rbm.components_, rbm.intercept_hidden_[:] = np.arange(6).reshape(3, 2), 1
    features = rbm.transform(frame)
    assert list(features) == ["rbm0", "rbm1", "rbm2"]
    np.testing.assert_allclose(features, expit(X @ rbm.components_.T + 1), atol=1e-3)
    rbm.components_ = np.ones((4, 2))
    with pytest.raises(ValueError, match="intercept_hidden_ must have 4 values"):
        rbm.transform(frame)


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        ({"visible": "poisson", "hidden": "gaussian"}, X, "no finite partition function: summing"),
        ({"visible": "poisson", "hidden": "rectified"}, X, "no finite partition function"),
        ({"visible": "gaussian", "hidden": "gaussian"}, X, "no finite.*singular value over 1"),
        ({"visible": "gaussian", "hidden": "rectified"}, X, "no finite partition function"),
        ({"visible": "softmax"}, [[0, 1], [2, 0.5]], "has 0.5 at row 1, column 1"),
        ({"visible": "softmax", "n_states": 2}, [[0, 2]], "from 0 to 1, but X has 2"),
        ({"visible": "poisson"}, -X, "not negative"),
        ({"visible": "gaussian", "binarize": True}, X, "binarize applies only to bernoulli"),
        ({"method": "cd", "n_chains": 5}, X, "For n_chains, use"),
        ({"sparsity_target": 1.5}, X, "between 0 and 1"),
        ({"sigmoid": "texture", "device": "cpu"}, X, "runs only on a GPU"),
        ({"hidden": "gaussian", "learning_rate": 1e300}, X, "diverged.*Lower learning_rate"),
        ({"hidden": "gaussian", "learning_rate": 1}, BITS.astype(float), "diverged"),
    ],
)
def test_a_refused_fit_names_its_cause_and_changes_nothing(arguments, data, message):
    rbm = dk.RBM(3, n_iter=9).fit(X)
    before = rbm.components_
    with pytest.raises(ValueError, match=message):
        rbm.set_params(**arguments).fit(data)
    assert rbm.components_ is before


def test_methods_refuse_what_they_cannot_do(no_gpu):
    rbm = dk.RBM(40, n_iter=0).fit(BITS)
    for call, message in [
        (lambda: rbm.log_partition("exact"), r"2\^40 states"),
        (lambda: rbm.log_likelihood(BITS, "guess"), "method must be one of"),
        (lambda: rbm.sample(0), "n_samples must be a whole number"),
        (lambda: rbm.inverse_transform(BITS), "64 columns, but the model has 40"),
        (
            lambda: rbm.set_params(scaling="max").partial_fit(BITS),
            "scaling or n_states has changed",
        ),
        (
            lambda: rbm.set_params(scaling=None, n_components=3).partial_fit(BITS),
            "has 40 hidden units",
        ),
        (lambda: rbm.set_params(visible="spin").transform(BITS), "Fit it again"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(dk.DeviceError, match="texture.*needs an NVIDIA GPU"):
        dk.RBM(sigmoid="texture").fit(X)


@pytest.mark.parametrize("mean", [10, 300])
def test_counts_of_any_size_train_at_the_default_rate(mean):
    rng = np.random.default_rng(0)
    counts = rng.poisson(mean * np.exp(0.3 * rng.normal(size=(500, 1)) * rng.normal(size=20)))
    rbm = dk.RBM(16, visible="poisson", random_state=0)
    before, after = (
        rbm.set_params(n_iter=n).fit(counts).reconstruction_error(counts) for n in (0, 50)
    )
    assert after < 0.7 * before


def test_the_ends_of_the_data_s_range():
    states = np.array([[0], [255]], np.uint8)
    assert dk.RBM(2, visible="softmax", n_iter=1).fit(states).n_states_ == 256
    faint = dk.RBM(2, visible="gaussian", n_iter=1).fit(DIGITS * 1e-3)
    assert np.abs(faint.sample(50, 2)[:, 0]).max() < 1e-3
    with pytest.warns(UserWarning, match="X runs from 0 to 16"):
        dk.RBM(2, n_iter=1).fit(BITS).log_likelihood(DIGITS)


@pytest.mark.gpu
def test_large_counts_are_not_rounded_on_a_gpu():
    rbm = dk.RBM(2, visible="poisson", n_iter=0, device="cuda").fit(np.full((9, 3), 5000))
    assert (rbm.sample(200, 2) % 2).mean() == pytest.approx(0.5, abs=0.1)


def test_too_few_temperatures_bring_a_warning():
    rbm = dk.RBM(30, n_iter=0, random_state=0).fit(BITS)
    rbm.components_ *= 200
    with pytest.warns(UserWarning, match="chains carry weight"):
        rbm.log_partition(n_temperatures=3)


def test_ctrl_c_keeps_the_work():
    class Impatient(Observer):
        def epoch_ended(self, number, loss, score):
            if number == 2:
                raise KeyboardInterrupt

    with pytest.warns(Interrupted):
        cut = dk.RBM(4, random_state=0)._train(BITS, observer=Impatient())
    whole = dk.RBM(4, n_iter=2, random_state=0).fit(BITS)
    np.testing.assert_array_equal(cut.components_, whole.components_)


def test_bernoulli_rbm_matches_scikit_learn_s(capsys):
    kinds = dk.BernoulliRBM, neural_network.BernoulliRBM
    ours, theirs = (kind(30, n_iter=0, random_state=5).fit(BITS) for kind in kinds)
    assert ours.get_params().items() >= theirs.get_params().items()
    assert vars(ours).keys() >= {name for name in vars(theirs) if not name.startswith("_")} - {
        "random_state_"
    }
    np.testing.assert_array_equal(ours.components_, theirs.components_)
    ours, theirs = (model.set_params(n_iter=8, verbose=1).fit(BITS) for model in (ours, theirs))
    lines = capsys.readouterr().out.splitlines()
    assert [line[:48] for line in lines[:8]] == [line[:48] for line in lines[8:]]
    assert ours.score(BITS) == pytest.approx(theirs.score_samples(BITS).mean(), rel=0.2)
    for name in ("components_", "intercept_hidden_", "intercept_visible_"):
        setattr(theirs, name, getattr(ours, name))
    np.testing.assert_allclose(ours.transform(BITS), theirs.transform(BITS), atol=1e-5)
    first, second = ours.gibbs(BITS), ours.gibbs(BITS)
    assert (first.dtype, ours.gibbs(BITS[0]).shape) == (bool, (64,))
    assert (first != second).any()
    assert (first != BITS).mean() == pytest.approx((theirs.gibbs(BITS) != BITS).mean(), abs=0.01)


@pytest.mark.gpu
def test_the_texture_s_sigmoid_is_within_its_stated_error():
    rbm = dk.RBM(1, sigmoid="texture", precision="float64")
    rbm.components_, rbm.intercept_hidden_, rbm.intercept_visible_ = [[1.0]], [0], [0]
    z = np.linspace(-25, 25, 2_000_001)[:, None]
    assert 1e-7 < np.abs(rbm.transform(z) - expit(z)).max() < 1e-5


@pytest.mark.gpu
def test_a_model_with_a_texture_trains_alike_and_opens_with_no_gpu(tmp_path, request):
    errors = {}
    for sigmoid in ("exp", "texture"):
        rbm = dk.RBM(30, learning_rate=0.1, sigmoid=sigmoid, random_state=0, device="cuda")
        errors[sigmoid] = rbm.fit(BITS).reconstruction_error(BITS)
    assert errors["texture"] == pytest.approx(errors["exp"], rel=0.03)
    dk.save(rbm, tmp_path / "model")
    request.getfixturevalue("no_gpu")
    assert dk.load(tmp_path / "model").reconstruction_error(BITS) == pytest.approx(
        errors["texture"], rel=1e-2
    )


@pytest.mark.gpu
@pytest.mark.parametrize("visible", ["bernoulli", "gaussian", "softmax"])
def test_gpu_arrays_go_in_and_come_out(visible):
    torch = pytest.importorskip("torch")
    weights, given = np.linspace(0, 1, len(BITS)), torch.as_tensor(BITS, device="cuda")
    ours, theirs = (
        dk.RBM(
            9, visible=visible, n_iter=1, random_state=0, device="cuda", precision="float64"
        ).fit(rows, sample_weight=weights)
        for rows in (given, BITS)
    )
    np.testing.assert_allclose(ours.components_, theirs.components_, atol=1e-6)
    for method in ("transform", "reconstruct", "free_energy", "score_samples", "impute"):
        result = getattr(ours, method)(given)
        assert result.is_cuda
        np.testing.assert_allclose(result.cpu(), getattr(ours, method)(BITS), atol=1e-5)
    assert ours.inverse_transform(ours.transform(given)).is_cuda
    dbn = dk.DBN((9, 5), visible=visible, n_iter=1).fit(given)
    assert dbn.reconstruct(given).is_cuda
