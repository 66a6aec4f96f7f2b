"""Data that is held a window at a time trains as if it were all there, in the windows' order."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import densekit as dk
from densekit import nn
from densekit._engines import streaming
from densekit._engines.cuda import staging
from densekit._engines.cuda.engine import CudaEngine
from densekit._plan.inputs import Dataset, Order, Settings, Stretch
from densekit._plan.windows import Windows
from tests.engines.problems import Problem, error

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def whole_order(windows):
    parts = (windows[i] for i in range(len(windows)))
    each = windows.order.steps
    return np.concatenate([w.samples[w.order.take(0, 10**9)[::each] // each] for w in parts])


@pytest.mark.parametrize(("count", "size"), [(1, 5), (1000, 7), (1000, 300), (9999, 1280)])
def test_a_pass_has_each_row_once_and_mixes_sorted_data(count, size):
    data = Dataset(np.empty((count, 1)))
    first, second = (whole_order(Windows(data, Order(count, key=key), size)) for key in (1, 2))
    assert sorted(first) == sorted(second) == list(range(count))
    if size > 100:
        assert np.mean(first == second) < 0.01
        assert abs(first[:100].mean() / count - 0.5) < 0.15


FORMS = {
    "dense": lambda X: X,
    "strided": lambda X: np.hstack([X, X])[:, : X.shape[1]],
    "uint8": lambda X: (X > 0).astype(np.uint8),
    "sparse": lambda X: sparse.csr_array(X * (X > 0.5)),
}


def assert_streams_alike(engine, form, order):
    settings = Settings(dropout=(0, 0.2), alpha=0.1)
    problem = Problem((9, 6, 3), 8, 75, settings=settings, weighted=True)
    shift, scale = np.linspace(0, 1, 9), np.linspace(1, 2, 9)
    problem.data = replace(problem.data, X=FORMS[form](problem.data.X), shift=shift, scale=scale)
    problem.order = order
    with engine(problem) as inner:
        streamed = streaming.streamed(inner, [problem.data], 0.5 * streaming._size([problem.data]))
        state, losses = problem.train(streamed, cuts=(1, 5))
    assert len(streamed._windows) > 2
    problem.order = Order(order.count, whole_order(streamed._windows).astype(np.int32))
    want, want_losses = problem.train(problem.reference())
    assert error(state.parameters, want.parameters) < 1e-5
    np.testing.assert_allclose(losses, want_losses, rtol=1e-4)
    return problem.order.rows


SOME = np.random.default_rng(0).permutation(75)[:61].astype(np.int32)


@pytest.mark.parametrize(
    "order", [Order(75, key=5), Order(75), Order(61, SOME, 5), Order(61, SOME)]
)
@pytest.mark.parametrize("form", FORMS)
def test_on_the_cpu(form, order):
    from densekit._engines import select

    rows = assert_streams_alike(
        lambda p: select.open_engine(p.network, "cpu", "float32"), form, order
    )
    want = order.take(0, 75)
    assert sorted(rows) == sorted(want) if order.key else (rows == want).all()


@pytest.mark.parametrize("form", FORMS)
def test_on_a_gpu(any_gpu, form, monkeypatch):
    monkeypatch.setattr(staging, "_PINNED_BYTES", 100)
    monkeypatch.setattr(staging, "_LEAST_PIECE_BYTES", 1)
    before = any_gpu.allocated_bytes
    assert_streams_alike(
        lambda p: CudaEngine(p.network, "float32", any_gpu), form, Order(61, SOME, 5)
    )
    assert any_gpu.allocated_bytes == before


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_queued_passes_equal_those_that_are_waited_for(any_gpu, form):
    large = any_gpu.sms > 4  # so that a window is still training when the next pass begins
    widths, batch, rows = ((64, 1024, 1024, 3), 64, 20_000) if large else ((9, 6, 3), 8, 40)
    problem, runs = Problem(widths, batch, rows), []
    problem.data = data = replace(problem.data, X=FORMS[form](problem.data.X))
    rates = np.full(-(-rows // batch), 0.01)
    passes = [Stretch(problem.settings, Order(rows, key=key), 0, rates) for key in range(3)]
    for queues in (True, False):
        with CudaEngine(problem.network, "float32", any_gpu) as inner:
            streamed = streaming.streamed(inner, [data], 0.85 * streaming._size([data]))
            streamed.queues = queues
            with problem._start(streamed, "momentum"):
                losses = streamed.start(problem.plan("momentum"), data, passes)()
            runs.append(inner.read_parameters().tobytes() + losses.tobytes())
    assert runs[0] == runs[1]


def test_a_gpu_streams_by_itself_what_it_cannot_hold(any_gpu, monkeypatch):
    problem = Problem((4, 3), 8, 8)
    huge = replace(problem.data, X=np.broadcast_to(np.float32(1), (2**31 - 1, 400)))
    with CudaEngine(problem.network, "tf32", any_gpu) as engine:
        assert streaming.streamed(engine, [problem.data], None) is engine
        assert streaming.streamed(engine, [huge], None)._budget <= any_gpu.free_bytes() / 4


@pytest.mark.parametrize(("batch", "rows"), [(1000, 64_000), (100_000, 100_000)])
def test_a_gpu_s_own_windows_are_small_unless_a_batch_is_not(batch, rows):
    problem, X = Problem((784, 3), batch, 1), np.broadcast_to(np.float32(1), (10**7, 784))
    engine, data = problem.reference(), Dataset(X)
    engine.on_gpu, engine.free_bytes = True, lambda: 20 << 30
    streamed = streaming.streamed(engine, [data], None)
    with streamed.holding(data):
        assert streamed._cut(problem.plan("adam"), data, Order(len(X))).size == rows


def test_the_cpu_streams_by_itself_a_file_too_large_to_cache(tmp_path, monkeypatch):
    np.save(tmp_path / "X.npy", X := np.zeros((100, 10)))
    mapped = Dataset(np.load(tmp_path / "X.npy", mmap_mode="r")[:, 1:])
    assert streaming.host_budget([mapped], None) is None
    monkeypatch.setattr(streaming, "host_bytes", lambda: 10_000)
    assert streaming.host_budget([mapped], None)
    assert streaming.host_budget([Dataset(X)], None) is None


RANDOM = np.random.default_rng(0)
X = RANDOM.random((600, 4, 5))
Y = X[:, 0, :3].argmax(axis=1)
ROWS = X.reshape(600, -1)


def masked_sequences(**on):
    layers = [nn.Dense(6, "tanh"), nn.GlobalAveragePooling1D(), nn.Dense(3, "softmax")]
    model = nn.Sequential(layers, random_state=0, **on)
    model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"])
    model.fit(X, Y, 16, 2, 0, sample_weight=Y + 1, shuffle=False, mask=X[..., 4] > 0.2)
    return model.weights[0]


@pytest.mark.parametrize(
    "fit",
    [
        masked_sequences,
        lambda **on: (
            dk.RBM(5, batch_size=16, shuffle=False, random_state=0, **on).fit(ROWS).components_
        ),
        lambda **on: (
            dk.MLPClassifier((5,), batch_size=16, shuffle=False, early_stopping=True, **on)
            .set_params(max_iter=3, n_models=2, random_state=0)
            .fit(ROWS, Y)
            .predict_proba(ROWS)
        ),
    ],
)
def test_a_cap_changes_no_unshuffled_model(fit, device, monkeypatch):
    loads, cut = [], Windows.__getitem__
    monkeypatch.setattr(Windows, "__getitem__", lambda *a: loads.append(a[1]) or cut(*a))
    on = {"device": device, "precision": "float64"}
    np.testing.assert_allclose(fit(**on, max_data_memory=30_000), fit(**on), rtol=1e-9)
    assert max(loads) > 4


def test_sorted_rows_stream_to_as_good_a_model(device):
    order = np.argsort(Y)
    model = dk.MLPClassifier((16,), batch_size=16, max_iter=60, learning_rate_init=0.01)
    model.set_params(max_data_memory=30_000, device=device, random_state=0)
    assert model.fit(ROWS[order], Y[order]).score(ROWS, Y) > 0.95


def test_a_cap_under_two_batches_is_named():
    with pytest.raises(ValueError, match="Two batches of the data take 65,600 bytes.*limit is 9"):
        dk.MLPClassifier(max_data_memory=9).fit(ROWS, Y)


@pytest.mark.gpu
def test_device_memory_stays_under_the_cap(gpu):
    rows = np.ones((200_000, 500), np.float32)
    gpu.peak_bytes, before = 0, gpu.allocated_bytes
    model = dk.MLPRegressor(
        hidden_layer_sizes=(8,), max_iter=2, device="cuda", max_data_memory=40e6
    )
    model.fit(rows, rows[:, 0])
    assert gpu.peak_bytes - before < 50e6
