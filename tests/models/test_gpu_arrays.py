"""Other libraries' GPU arrays, in and out. Each library's tests skip if it is not installed."""

import numpy as np
import pytest

import densekit as dk

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
X = np.random.default_rng(0).random((300, 9), np.float32)
Y = (3 * X[:, 0]).astype(np.int32)


@pytest.fixture(params=["torch", "cupy", "jax.numpy"])
def library(request, monkeypatch):
    """Functions that move an array to the GPU, and back."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        return lambda a: module.as_tensor(a, device="cuda"), lambda a: a.cpu().numpy()
    return module.asarray, module.asnumpy if request.param == "cupy" else np.asarray


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_takes_and_returns_gpu_arrays(library, classes):
    up, down = library
    y, options = Y % classes, {"max_iter": 3, "random_state": 0, "scaling": "standard"}
    want = dk.MLPClassifier((20,), device="cuda", **options).fit(X, y, X_val=X, y_val=y)
    model = dk.MLPClassifier((20,), **options).fit(up(X), up(y), X_val=up(X), y_val=up(y))
    assert model.engine_.startswith("cuda-")
    assert model.validation_scores_ == want.validation_scores_
    for method in ("predict", "predict_proba", "predict_log_proba", "hidden_outputs"):
        result = getattr(model, method)(up(X))
        assert type(result) is type(up(X))
        np.testing.assert_array_equal(down(result), getattr(want, method)(X))
    assert model.score(up(X), up(y)) == want.score(X, y)


def test_features_never_pass_through_the_host(library, monkeypatch):
    from densekit._engines.cuda.driver import Stream

    up, down = library
    wide, moved = np.tile(X, (10, 40)), []
    upload, download = Stream.upload, Stream.download
    monkeypatch.setattr(Stream, "upload", lambda s, p, a: moved.append(a.nbytes) or upload(s, p, a))
    monkeypatch.setattr(
        Stream, "download", lambda s, a, p: moved.append(a.nbytes) or download(s, a, p)
    )
    model = dk.MLPRegressor(hidden_layer_sizes=4, max_iter=1).fit(up(wide), wide[:, 0])
    predicted = down(model.predict(up(wide)))
    assert sum(moved) < wide.nbytes / 4
    np.testing.assert_array_equal(predicted, model.set_params(device="cuda").predict(wide))


@pytest.mark.parametrize("view", ["columns", "every other row"])
def test_resident_models_train_on_a_view_as_on_its_copy(library, view):
    up, _ = library
    held = up(X.T.copy()).T if view == "columns" else up(X.repeat(2, axis=0))[::2]
    model = dk.MLPClassifier((20, 20), n_models=20, max_iter=2, random_state=0, device="cuda")
    want = model.fit(X, Y).predict_proba(X)
    assert model.fit(held, Y).engine_ == "cuda-resident"
    np.testing.assert_array_equal(model.predict_proba(X), want)


def test_a_tensor_with_no_plain_memory_and_results_with_no_room(monkeypatch):
    torch = pytest.importorskip("torch")
    model, held = dk.MLPClassifier((20,), max_iter=1).fit(X, Y), torch.as_tensor(X, device="cuda")
    with pytest.raises(TypeError, match="X is a GPU array with no plain memory"):
        model.predict_proba(held.to_sparse())

    def full(*_, **__):
        raise torch.cuda.OutOfMemoryError("none is free")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", full)
        with pytest.raises(MemoryError, match="no room for the results"):
            model.predict_proba(held)
    assert model.predict_proba(held).shape == (300, 3)


def test_a_prediction_waits_for_pytorch_s_stream():
    torch = pytest.importorskip("torch")
    model = dk.MLPClassifier((20,), max_iter=1, device="cuda").fit(X, Y)
    given, held = torch.as_tensor(X, device="cuda"), torch.zeros(X.shape, device="cuda")
    want = model.predict_proba(given)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        got = model.predict_proba(held.copy_(given))
    assert torch.equal(got, want)


def test_views_other_types_and_bad_values(library):
    up, down = library
    model = dk.MLPClassifier((20,), max_iter=2, device="cuda").fit(X, np.array(["a", "b", "c"])[Y])
    np.testing.assert_array_equal(
        down(model.predict_proba(up(X.T.copy()).T[::2])), model.predict_proba(X[::2])
    )
    pixels = (X * 9).astype(np.uint8)
    np.testing.assert_array_equal(model.predict(up(pixels)), model.predict(pixels))
    with pytest.raises(ValueError, match="NaN or infinity"):
        model.predict(up(np.where(X > 0.99, np.inf, X)))
    with pytest.raises(ValueError, match="X has 4 features"):
        model.predict(up(X[:, :4].copy()))
    with pytest.raises(TypeError, match="GPU array of .*float16"):
        model.predict(up(X.astype(np.float16)))
    np.testing.assert_array_equal(model.set_params(device="cpu").predict(up(X)), model.predict(X))


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_long_prediction_finds_one_bad_value_in_its_own_pass(library, gpu, monkeypatch, bad):
    from densekit._engines.cuda.dlpack import BorrowedArray

    (up, down), looks, is_finite = library, [], BorrowedArray.is_finite
    rows = np.tile(X, (140, 4))
    model = dk.MLPClassifier((2000,), max_iter=1, device="cuda").fit(rows[:300], Y)
    monkeypatch.setattr(BorrowedArray, "is_finite", lambda x: looks.append(x) or is_finite(x))
    got = down(model.predict_proba(up(rows)))
    np.testing.assert_allclose(got[-300:], model.predict_proba(rows[:300]), atol=1e-3)
    assert len(looks) == (gpu.arch != 90)
    rows[-1, -1] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        model.predict_proba(up(rows))
    assert model._keeper._engine is not None


def test_weights_are_sent_again_only_after_they_change(library, monkeypatch):
    from densekit._engines.cuda.engine import CudaEngine

    model, sent, write = dk.MLPRegressor(max_iter=1, device="cuda").fit(X, Y), [], CudaEngine.write
    monkeypatch.setattr(CudaEngine, "write", lambda e, state: sent.append(1) or write(e, state))
    first = model.predict(X)
    assert (model.predict(X).tobytes(), len(sent)) == (first.tobytes(), 1)
    model.intercepts_[-1][0] += 1
    np.testing.assert_allclose(model.predict(X), first + 1, atol=1e-5)
    model.intercepts_[-1][0] += 1
    up, down = library
    np.testing.assert_allclose(down(model.predict(up(X))), first + 2, atol=1e-5)
    before, kept = model.predict(X), [array.copy() for array in (*model.coefs_, *model.intercepts_)]
    model.partial_fit(X, Y)
    model.coefs_, model.intercepts_ = kept[:2], kept[2:]
    np.testing.assert_array_equal(model.predict(X), before)


def test_a_result_owns_its_memory(library, gpu):
    up, down = library
    model = dk.MLPRegressor(max_iter=1, device="cuda").fit(X, X[:, :2])
    before, want = gpu.allocated_bytes, model.predict(X)
    result = model.predict(up(X))
    del model
    np.testing.assert_array_equal(down(result), want)
    del result
    assert gpu.allocated_bytes <= before
