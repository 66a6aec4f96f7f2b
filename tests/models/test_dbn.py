import numpy as np
import pytest
from scipy.special import expit
from sklearn.datasets import load_diabetes, load_digits

import densekit as dk
from densekit._models.dbn import tuned

X, y = load_digits(return_X_y=True)
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_each_layer_learns_from_the_one_below_and_samples_look_like_the_data(device, tmp_path):
    bits = X > 8
    dbn = dk.DBN((40, 20), n_iter=30, learning_rate=0.3, random_state=0, device=device).fit(bits)
    lower, upper = dbn.rbms_
    np.testing.assert_allclose(dbn.transform(bits), upper.transform(lower.transform(bits)))
    assert np.square(dbn.reconstruct(bits) - bits).mean() < 0.7 * bits.var(axis=0).mean()
    samples, pairs = dbn.sample(1500, 50), np.triu_indices(64, 1)
    assert set(np.unique(samples)) == {0, 1}
    assert np.corrcoef(np.cov(samples.T)[pairs], np.cov(bits.T)[pairs])[0, 1] > 0.7
    dk.save(dbn, tmp_path / "model")
    loaded = dk.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.sample(4, 3, mean=True), dbn.sample(4, 3, mean=True))


@pytest.mark.parametrize(
    ("visible", "data"), [("bernoulli", X > 8), ("poisson", X), ("gaussian", X)]
)
def test_the_defaults_learn_a_small_set(visible, data):
    dbn = dk.DBN((64, 32), visible=visible, random_state=0).fit(data.astype(np.float32))
    assert -dbn.score(data) < 0.85 * data.var(axis=0).mean()


@pytest.mark.parametrize(
    ("scaling", "data", "visible"),
    [
        ("max", X, "bernoulli"),
        (None, X / 16, "bernoulli"),
        (None, X + 5, "gaussian"),
        ("max", X - 8, "gaussian"),
        ("standard", X, "gaussian"),
    ],
)
def test_fine_tuning_starts_from_the_rbms(monkeypatch, scaling, data, visible):
    layers, train = [], tuned.train_layers
    monkeypatch.setattr(tuned, "train_layers", lambda *a: layers.extend(train(*a)) or layers)
    model = dk.DBNClassifier(
        (12, 7), scaling=scaling, pretrain_iter=3, max_iter=1, learning_rate_init=1e-14
    )
    model.fit(data, y)
    assert layers[0].visible == visible
    wanted = expit(
        layers[0].transform(data) @ layers[1].components_.T + layers[1].intercept_hidden_
    )
    np.testing.assert_allclose(model.hidden_outputs(data), wanted, atol=1e-9)


def test_pretraining_helps_a_deep_logistic_network(device, tmp_path):
    model = dk.DBNClassifier((64,) * 3, scaling="max", max_iter=40, random_state=0, device=device)
    model.set_params(learning_rate_init=3e-3, pretrain_batch_size=30, pretrain_learning_rate=0.4)
    plain = model.set_params(pretrain_iter=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2])
    pretrained = model.set_params(pretrain_iter=20).fit(X[::2], y[::2]).score(X[1::2], y[1::2])
    assert pretrained > max(0.8, plain + 0.04)
    dk.save(model, tmp_path / "model")
    assert (dk.load(tmp_path / "model").predict(X) == model.predict(X)).all()


def test_regression(tmp_path):
    features, target = load_diabetes(return_X_y=True)
    model = dk.DBNRegressor((32,), scaling="standard", learning_rate_init=0.01, random_state=0)
    dk.save(model.fit(features, target), tmp_path / "model")
    assert dk.load(tmp_path / "model").score(features, target) > 0.45
