import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import densekit as dk
from densekit import nn

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def tagger(run):
    model = nn.Sequential([nn.Input((None, 3)), nn.Dense(2, "softmax")], random_state=0)
    model.save("tagger.dk")
    return model


def test_a_trained_model_exports(run):
    run("train digits --hidden 16 --epochs 2 -o digits.dk")
    assert run("export digits.dk -o digits.onnx").err == "Wrote digits.onnx\n"
    X = load_digits().data.astype(np.float32)
    _, chances = onnxruntime.InferenceSession("digits.onnx").run(None, {"X": X})
    np.testing.assert_allclose(chances, dk.load("digits.dk").predict_proba(X), atol=1e-5)


def test_flags_and_exporting_again(run, tagger):
    run("export tagger.dk -o tagger.onnx")
    run("export tagger.dk -o tagger.onnx --mask --dtype float64")
    x, mask = np.arange(6.0).reshape(1, 2, 3), np.array([[True, False]])
    (output,) = onnxruntime.InferenceSession("tagger.onnx").run(None, {"input": x, "mask": mask})
    np.testing.assert_allclose(output, tagger.predict(x, mask=mask), atol=1e-5)


def test_the_model_is_not_overwritten(run, tagger):
    before = Path("tagger.dk").read_bytes()
    assert "would overwrite" in run("export tagger.dk -o tagger.dk", 2).err
    assert Path("tagger.dk").read_bytes() == before


def test_a_recommender_is_refused(run):
    pairs = [(user, item) for user in range(4) for item in range(3)]
    dk.save(dk.RBMRecommender(n_iter=1).fit(pairs, [1, 2, 3, 2] * 3), "films.dk")
    assert "RBMRecommender cannot be exported" in run("export films.dk -o films.onnx", 2).err


def test_the_missing_extra_is_named(run, tagger, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "densekit[onnx]" in run("export tagger.dk -o tagger.onnx", 2).err
    assert not Path("tagger.onnx").exists()
