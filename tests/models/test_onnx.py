"""ONNX Runtime gives what the models do."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

import densekit as dk
from densekit import nn
from densekit._math import activations, formulas
from densekit._models.export import functions
from tests.models.sequential.cases import CASES

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
both_types = pytest.mark.parametrize("dtype", ["float32", "float64"])
X = np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32)
THIRDS = np.digitize(X[:, 0], [-0.5, 0.5])
QUICK = {"max_iter": 20, "learning_rate_init": 0.02, "random_state": 0, "device": "cpu"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def exported(path):
    def exported(model, **options):
        dk.to_onnx(model, path, **options)
        onnx.checker.check_model(path, full_check=True)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, settings)

        def run(*arrays):
            ports = session.get_inputs()
            given = [a for a in arrays if a is not None]
            real = options.get("dtype", "float32")
            given = [a.astype(real) if a.dtype.kind == "f" else a for a in given]
            outputs = session.run(None, {p.name: a for p, a in zip(ports, given, strict=True)})
            return outputs if len(outputs) > 1 else outputs[0]

        run.session = session
        return run

    return exported


def agree(theirs, ours, rtol=0):
    assert theirs.shape == ours.shape
    np.testing.assert_allclose(theirs, ours, rtol=rtol, atol=1e-5, equal_nan=False)


def sequential(shape, *layers):
    model = nn.Sequential([nn.Input(shape), *layers], random_state=0, device="cpu")
    rng = np.random.default_rng(1)
    model.set_weights([w + 0.3 * rng.random(w.shape) for w in model.get_weights()])
    return model


@both_types
@pytest.mark.parametrize("name", CASES)
def test_every_layer(name, dtype, exported):
    case = CASES[name]
    model, x, mask = case.model(device="cpu"), case.arrays["x"], case.arrays["mask"]
    agree(exported(model, dtype=dtype)(x), model.predict(x))
    if case.masked:
        x = x.copy()
        x[~mask] = np.nan if x.dtype.kind == "f" else -99
        agree(exported(model, mask=True, dtype=dtype)(x, mask), model.predict(x, mask=mask))


@both_types
@pytest.mark.parametrize(
    "activation",
    [
        *activations.ACTIVATIONS,
        *("softmax", "elu", "selu", "softplus", "softsign", "mish", "relu6", "hard_sigmoid"),
        *("2", "x", "abs(x) ** 0.7", "2 ** min(x, 1)", "log1p(x * x) - sqrt(abs(x))"),
        *("log(sigmoid(x))", "gelu(x) * (x != 0)", "1e4 * log1p(x / 1e4)", "cos(x) + erf(x)"),
    ],
)
def test_activations(activation, dtype, exported):
    x = np.float32([[-40, -9, -2, -0.5, -1e-6, 0, 1e-6, 0.5, 2, 9, 40]])
    model = sequential((11,), nn.Activation(activation), nn.Dropout(0.5))
    agree(exported(model, dtype=dtype)(x), model.predict(x), rtol=1e-6)


def test_every_operation_has_a_translation():
    wanted = {name for name in formulas.OPERATIONS if not name.endswith("_slope")}
    assert set(functions.OPERATIONS) == wanted


@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("pooled", [False, True])
def test_zero_marks_padding_in_sequences_of_any_length(pooled, mask, exported):
    pool = [nn.GlobalAveragePooling1D()] * pooled
    model = sequential((None,), nn.Embedding(4, 3, mask_zero=True), *pool, nn.Dense(2, "softmax"))
    run, rng = exported(model, mask=mask), np.random.default_rng(0)
    assert run.session.get_inputs()[0].shape == ["batch", "steps"]
    for shape in ((2, 9), (7, 2)):
        x, given = rng.integers(4, size=shape), rng.random(shape) < 0.7 if mask else None
        x[0] = 0
        agree(run(x, given), model.predict(x, mask=given))
        assert run(x, given)[0].sum() == pytest.approx(float(pooled))


@pytest.mark.parametrize("mask", [None, np.arange(30).reshape(10, 3) % 4 > 0])
def test_a_first_flatten(mask, exported):
    model, x = sequential((3, 2, 5), nn.Flatten(), nn.Dense(2)), X.reshape(10, 3, 2, 5)
    agree(exported(model, mask=mask is not None)(x, mask), model.predict(x, mask=mask))


@pytest.mark.parametrize("entry", [-1, 4])
def test_an_entry_outside_the_table_is_an_error(entry, exported):
    run = exported(sequential((1,), nn.Embedding(4, 3)))
    with pytest.raises(Exception, match="out of data bounds"):
        run(np.array([[entry]]))


LABELS = {
    "binary": (THIRDS > 0) * 8 - 3,
    "booleans": THIRDS > 0,
    "one class": THIRDS * 0 + 7,
    "bytes wide": THIRDS.astype(np.uint8) + 5,
    "reals": THIRDS * 2.0,
    "text": np.array(["żubr", "elk", "yak"])[THIRDS],
    "objects": np.array(["no", "yes"], object)[THIRDS % 2],
    "multilabel": (X[:, :3] > 0).astype(int),
}


@both_types
@pytest.mark.parametrize("name", LABELS)
def test_classifiers(name, dtype, exported):
    model = dk.MLPClassifier((9, 7), scaling="standard", **QUICK).fit(X, LABELS[name])
    run = exported(model, dtype=dtype)
    labels, probabilities = run(X)
    assert [port.name for port in run.session.get_outputs()] == ["label", "probabilities"]
    assert labels.tolist() == model.predict(X).tolist()
    agree(probabilities, model.predict_proba(X))


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("outputs", [1, 3])
def test_regressors(loss, outputs, exported):
    y = np.abs(X[:, :outputs]).squeeze()
    model = dk.MLPRegressor(loss, (9,), "gelu", scaling="standard", **QUICK).fit(X, y)
    agree(exported(model)(X), model.predict(X).reshape(-1, outputs))


def test_tuned_belief_networks(exported):
    x, options = (X > 0) * np.float32(255), {"scaling": "max", "max_iter": 5, "random_state": 0}
    classifier = dk.DBNClassifier((6, 4), **options).fit(x, THIRDS)
    agree(exported(classifier)(x)[1], classifier.predict_proba(x))
    regressor = dk.DBNRegressor(hidden_layer_sizes=(6, 4), **options).fit(x, X[:, :2])
    agree(exported(regressor)(x), regressor.predict(x))


def test_large_offsets_lose_nothing(exported):
    far = X.astype(np.float64) + 1e6
    model = dk.MLPClassifier((9,), scaling="standard", **QUICK).fit(far, THIRDS)
    agree(exported(model, dtype="float64")(far)[1], model.predict_proba(far))
    with pytest.warns(UserWarning, match="Export with the dtype float64"):
        run = exported(model)
    agree(run(far)[1], model.predict_proba(far.astype(np.float32)))


def test_names_are_in_the_metadata(exported):
    model = dk.MLPClassifier((3,), **QUICK).fit(pd.DataFrame(X, columns=[*"abcde"]), LABELS["text"])
    stored = exported(model).session.get_modelmeta().custom_metadata_map
    assert json.loads(stored["feature_names"]) == [*"abcde"]
    assert json.loads(stored["classes"]) == ["elk", "yak", "żubr"]


BITS = (X > 0).astype(np.float32)
MACHINES = {
    "scikit-learn's": (dk.BernoulliRBM(4), BITS),
    "spins": (dk.RBM(4, visible="spin", hidden="spin"), 2 * BITS - 1),
    "gaussian": (dk.RBM(4, visible="gaussian"), X + 5000),
    "linear": (dk.RBM(4, hidden="gaussian", binarize=True), BITS / 2),
    "softmax": (dk.RBM(4, visible="softmax"), np.digitize(X, [-1, 0, 1])),
    "stack": (dk.DBN((6, 3), scaling="max", n_iter=20), BITS * 16),
}


@both_types
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MACHINES)
def test_boltzmann_machines(name, dtype, exported):
    model, x = MACHINES[name]
    model.set_params(random_state=0, device="cpu").fit(x)
    agree(exported(model, dtype=dtype)(x), model.transform(x))


@both_types
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_rectified_units_far_into_their_tail(dtype, exported):
    model = dk.RBM(1, hidden="rectified", n_iter=1, device="reference").fit(BITS[:, :1])
    model.components_, model.intercept_hidden_ = np.ones((1, 1)), np.zeros(1)
    z = np.r_[-1e4, -200, np.linspace(-20, 20, 641)][:, None]
    agree(exported(model, dtype=dtype)(z), model.transform(z))


def test_what_cannot_be_exported(path):
    plain, fitted = sequential((5,), nn.Dense(2)), dk.MLPRegressor(**QUICK).fit(X, X)
    texture = dk.RBM(4, n_iter=0).fit(BITS).set_params(sigmoid="texture")
    broken = dk.MLPRegressor(**QUICK).fit(X, X)
    broken.coefs_[0][0, 0] = np.nan
    for model, options, error, message in [
        (dk.RBMRecommender(), {}, TypeError, "RBMRecommender cannot be exported"),
        (dk.MLPClassifier(), {}, NotFittedError, "not fitted"),
        (nn.Sequential([nn.Dense(2)]), {}, ValueError, "no weights yet"),
        (plain, {"mask": True}, ValueError, "no steps to mask"),
        (plain, {"mask": BITS}, TypeError, "True or False"),
        (plain, {"dtype": "float16"}, ValueError, "dtype must be"),
        (fitted, {"mask": True}, ValueError, "Only a Sequential"),
        (texture, {}, ValueError, "texture"),
        (broken, {}, ValueError, "not finite"),
    ]:
        with pytest.raises(error, match=message):
            dk.to_onnx(model, path, **options)
    assert not path.exists()


def test_a_model_file_is_not_overwritten(path):
    model = sequential((5,), nn.Dense(2))
    dk.save(model, path)
    with pytest.raises(ValueError, match="would overwrite the model file"):
        dk.to_onnx(model, path)
    agree(dk.load(path).predict(X), model.predict(X))


def test_the_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"densekit\[onnx\]"):
        dk.to_onnx(sequential((5,), nn.Dense(2)), path)
