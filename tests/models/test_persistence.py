import errno
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.exceptions import NotFittedError

import densekit as dk
from densekit._io import model_file
from tests.models.test_failure_cases import X, Y

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def saved(tmp_path):
    dk.save(dk.MLPClassifier((3,), max_iter=2).fit(X, Y), tmp_path / "model")
    return tmp_path / "model"


def public_state(model):
    return {name: value for name, value in vars(model).items() if not name.startswith("_")}


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (dk.MLPClassifier(class_weight={0: 2.0}, n_iter_no_change=np.inf), Y.astype(np.uint8)),
        (
            dk.MLPClassifier(np.array([3, 4]), early_stopping=True),
            np.array(["=1", "é\n", "$float"])[Y],
        ),
        (
            dk.MLPClassifier([2], class_weight={"$tensor": 2}),
            pd.Series(np.array(["$tensor", "b", "c"])[Y]),
        ),
        (dk.MLPClassifier(solver="lbfgs"), Y > 0),
        (dk.MLPClassifier(()), np.column_stack([Y > 0, Y > 1])),
        (dk.MLPRegressor(scaling="standard", alpha=np.float32(0.5)), 100 * X),
        (dk.MLPRegressor("poisson", 5, solver="sgd"), Y),
    ],
)
def test_a_round_trip_keeps_everything(tmp_path, model, y):
    frame = pd.DataFrame(X.astype(np.float32), columns=["a", "b"])
    dk.save(model.set_params(max_iter=3).fit(frame, y), tmp_path / "model")
    loaded = dk.load(str(tmp_path / "model"))
    np.testing.assert_equal(public_state(loaded), public_state(model))
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame), strict=True)


@pytest.mark.parametrize("name", ["classifier-1", "regressor-1", "ensemble-1"])
def test_files_of_released_formats_open_and_train_on(name):
    want = json.loads((RELEASED / "expected.json").read_text())[name]
    model = dk.load(RELEASED / f"{name}.safetensors")
    predict = model.predict_proba if hasattr(model, "classes_") else model.predict
    np.testing.assert_allclose(predict(want["X"]), want["before"], rtol=1e-9)
    model.partial_fit(want["X"], want["y"])
    np.testing.assert_allclose(predict(want["X"]), want["after"], rtol=1e-9)


@pytest.mark.parametrize(
    "name", ["rbm-1", "bernoulli-rbm-1", "dbn-1", "dbn-classifier-1", "recommender-1"]
)
def test_boltzmann_files_of_released_formats_open_and_train_on(name):
    want = json.loads((RELEASED / "expected.json").read_text())[name]
    model = dk.load(RELEASED / f"{name}.safetensors")
    assert b"densekit._" not in pickle.dumps(model)
    np.testing.assert_allclose(getattr(model, want["method"])(want["X"]), want["before"], rtol=1e-6)
    if "after" in want:
        np.testing.assert_allclose(model.partial_fit(want["X"]).components_, want["after"], 1e-9)


def test_a_released_sequential_opens_and_trains_on():
    want = json.loads((RELEASED / "expected.json").read_text())["sequential-1"]
    model = dk.load(RELEASED / "sequential-1.safetensors")
    np.testing.assert_allclose(model.predict(want["X"]), want["before"], rtol=1e-9)
    model.fit(np.array(want["X"]), want["y"], batch_size=2, verbose=0)
    np.testing.assert_allclose(model.predict(want["X"]), want["after"], rtol=1e-9)


@pytest.mark.parametrize("name", ["tabular-classifier-1", "tabular-regressor-1"])
def test_released_tabular_models_open(name):
    want = json.loads((RELEASED / "expected.json").read_text())[name]
    model = dk.load(RELEASED / f"{name}.safetensors")
    got = getattr(model, want["method"])(pd.DataFrame(want["X"]))
    np.testing.assert_allclose(got, want["before"], rtol=1e-6)


def test_a_pickle_names_only_public_classes(saved):
    assert b"densekit._" not in pickle.dumps(dk.load(saved))


def test_any_safetensors_reader_sees_the_weights(saved):
    tensors = safetensors.numpy.load_file(saved)
    np.testing.assert_array_equal(tensors["state.coefs.1"], dk.load(saved).coefs_[1])


def test_every_truncation_and_flipped_byte_is_caught(saved):
    content = saved.read_bytes()
    version = content.index(b'densekit_format":"1') + 18
    for at in (version, *range(0, len(content), 13)):
        flipped = content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]
        for damaged in (content[:at], flipped):
            saved.write_bytes(damaged)
            with pytest.raises(ValueError, match="truncated|damaged|not a densekit model"):
                dk.load(saved)


def test_foreign_and_future_files_are_named(saved, monkeypatch):
    document = model_file.read(saved)
    for change, message in [
        ({"kind": "os.system"}, "holds a 'os.system', which this densekit does not know"),
        ({"state": document["state"] | {"__class__": 1}}, "does not know __class__. Upgrade"),
        ({"state": document["state"] | {"classes": np.arange(9)}}, "do not match its targets"),
        ({"arguments": {"activation": "x; y"}}, "'activation' parameter"),
    ]:
        model_file.write(saved, document | change)
        with pytest.raises(ValueError, match=message):
            dk.load(saved)
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "FORMAT_VERSION", 99)
        model_file.write(saved, document)
    with pytest.raises(ValueError, match="format version 99.*Upgrade"):
        dk.load(saved)
    safetensors.numpy.save_file({"w": X}, saved)
    with pytest.raises(ValueError, match="not a densekit model"):
        dk.load(saved)


def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch):
    content, model = saved.read_bytes(), dk.load(saved)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left on device: .*model'"):
        dk.save(model.partial_fit(X, Y), saved)
    with pytest.raises(NotFittedError):
        dk.save(dk.MLPClassifier(), saved)
    with pytest.raises(TypeError, match="random_state must be a number or"):
        dk.save(model.set_params(random_state=np.random.RandomState(np.random.PCG64(1))), saved)
    with pytest.raises(TypeError, match="densekit saves its own"):
        dk.save(object(), saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (content, [saved])


def test_saving_follows_a_link_and_keeps_permissions(saved):
    link = saved.with_name("link")
    link.symlink_to(saved)
    saved.chmod(0o600)
    dk.save(dk.MLPRegressor(max_iter=1).fit(X, Y), link)
    assert (link.is_symlink(), saved.stat().st_mode & 0o777) == (True, 0o600)
    assert isinstance(dk.load(saved, device="reference"), dk.MLPRegressor)
