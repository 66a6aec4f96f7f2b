import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

import densekit as dk
from densekit._models.mlp import fitting
from densekit._training.loop import Observer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X, y = load_iris(return_X_y=True)
TARGETS = {
    "classes": (dk.MLPClassifier, y),
    "binary": (dk.MLPClassifier, np.where(y == 1, "yes", "no")),
    "multilabel": (dk.MLPClassifier, (X[:, :2] > X[:, :2].mean(axis=0)).astype(int)),
    "values": (dk.MLPRegressor, 100 * X[:, 0]),
    "counts": (lambda **given: dk.MLPRegressor("poisson", **given), np.c_[y, y * y]),
}


def fitted(kind="classes", **given):
    make, targets = TARGETS[kind]
    arguments = {"hidden_layer_sizes": (9,), "max_iter": 20, "n_models": 3, "random_state": 0}
    arguments |= {"scaling": "standard", "learning_rate_init": 0.02}
    return make(**arguments | given).fit(X, targets)


def test_in_float64_each_member_is_the_model_fitted_alone(device):
    options = {"early_stopping": True, "n_iter_no_change": 2, "dropout": 0.1, "batch_size": 32}
    model = fitted(device=device, precision="float64", **options)
    assert len({member.random_state for member in model.estimators_}) == 3
    for member in model.estimators_:
        alone = clone(member).fit(X, y)
        assert (member.loss_curve_, member.n_iter_) == (alone.loss_curve_, alone.n_iter_)
        np.testing.assert_array_equal(member.coefs_[0], alone.coefs_[0])
    assert model.n_iter_ == len(model.loss_curve_) == max(m.n_iter_ for m in model.estimators_)
    assert model.loss_curve_[-1] == pytest.approx(model.loss_)


@pytest.mark.parametrize("kind", TARGETS)
def test_it_predicts_the_members_mean_and_spread(kind, tmp_path):
    model = fitted(kind)
    method = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    each = [getattr(member, method)(X) for member in model.estimators_]
    mean, std = getattr(model, method)(X, return_std=True)
    for got in (mean, getattr(model, method)(X)):
        np.testing.assert_allclose(got, np.mean(each, axis=0), rtol=1e-12)
    np.testing.assert_allclose(std, np.std(each, axis=0), rtol=1e-6)
    if method == "predict_proba":
        labels = mean > 0.5 if kind == "multilabel" else model.classes_[mean.argmax(axis=1)]
        np.testing.assert_array_equal(model.predict(X), labels)
        assert np.isfinite(model.predict_log_proba(np.full((1, 4), 1e4))).all()
    assert model.hidden_outputs(X).shape == (150, 27)

    dk.save(model, tmp_path / "model")
    for other in (dk.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(other.predict(X), model.predict(X))
    runtime = pytest.importorskip("onnxruntime")
    dk.to_onnx(model, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    exported = session.run(None, {"X": X.astype(np.float32)})
    np.testing.assert_allclose(exported[-1].reshape(mean.shape), mean, rtol=1e-4, atol=1e-5)
    assert method == "predict" or (exported[0] == model.predict(X)).all()


def test_partial_fit_goes_on_with_every_member():
    model = dk.MLPClassifier((5,), n_models=2, random_state=0).partial_fit(X, y, classes=[0, 1, 2])
    alone = pickle.loads(pickle.dumps(model.estimators_[1]))
    for each in (model, alone):
        each.set_params(learning_rate_init=0.1).partial_fit(X[:60], y[:60])
    np.testing.assert_array_equal(model.estimators_[1].coefs_[0], alone.coefs_[0])
    for size in (1, 3):
        with pytest.raises(ValueError, match="fitted with n_models=2"):
            model.set_params(n_models=size).partial_fit(X, y)
    model.set_params(n_models=1, max_iter=1).fit(X, y)
    assert not hasattr(model, "estimators_")
    with pytest.raises(ValueError, match="needs an ensemble"):
        model.predict_proba(X, return_std=True)


def test_a_diverged_member_is_left_out(monkeypatch):
    healthy, initial, made = fitted(), fitting.initial_parameters, []

    def second_is_broken(*given):
        made.append(initial(*given))
        return made[-1] * (np.nan if len(made) != 1 and len(made) != 3 else 1)

    monkeypatch.setattr(fitting, "initial_parameters", second_is_broken)
    with pytest.warns(ConvergenceWarning, match="2 of the 3 members are kept.*diverged"):
        model = fitted()
    assert [m.loss_ for m in model.estimators_] == [m.loss_ for m in healthy.estimators_[::2]]
    with pytest.raises(ValueError, match="Training diverged"):
        fitted()


def test_ctrl_c_keeps_the_members_that_have_begun(device):
    class Impatient(Observer):
        def epoch_ended(self, number, *_):
            if number == 2:
                raise KeyboardInterrupt

    model = dk.MLPClassifier((5,), n_models=40, random_state=0, device=device)
    with pytest.warns(UserWarning, match="interrupted|not begun"):
        model._train((X, y, None), observer=Impatient())
    assert model.n_iter_ == 2
    assert all(member._optimizer_state["steps"] for member in model.estimators_)
    assert model.predict(X).shape == (150,)


@parametrize_with_checks(
    [dk.MLPClassifier((20,), n_models=2, learning_rate_init=0.01, max_iter=60)]
)
def test_scikit_learn_s_contract(estimator, check):
    check(estimator)
