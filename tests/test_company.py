"""densekit among threads, joblib's processes and PyTorch."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection
from threadpoolctl import threadpool_info, threadpool_limits

import densekit as dk
from densekit import nn
from densekit._engines.cpu.threads import capped, thread_limit
from tests.models.search.cases import BITS, FINE, RATES, X, Y, classifier, quiet, rbm

pytestmark = quiet

TABLE = pd.DataFrame(X).assign(kind=np.array(["a", "b", "c"])[Y]).rename(columns=str)


def mlp(device, **options):
    return partial(classifier(device=device, dropout=0.1, **options).fit(X, Y).predict_proba, X)


def machine(device):
    return partial(rbm(device=device).fit(BITS).transform, BITS)


def tabular(device):
    model = dk.TabularClassifier(n_models=2, max_iter=2, random_state=0, device=device)
    return partial(model.fit(TABLE, Y).predict_proba, TABLE)


def sequential(device):
    layers = [nn.Dense(6, activation="tanh"), nn.Dense(3, activation="softmax")]
    model = nn.Sequential(layers, device=device, random_state=0)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(X, Y, epochs=2, verbose=0)
    return partial(model.predict, X)


def search(device):
    found = dk.GridSearchCV(classifier(device=device), RATES, scoring=FINE, cv=2, n_jobs=1)
    return partial(found.fit(X, Y).predict_proba, X)


#: Each fits a model, and returns a call that predicts with it.
FITS = [mlp, partial(mlp, n_models=2), machine, tabular, sequential, search]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on(request):
    return request.param


@pytest.fixture
def pool():
    """Threads that take over from each other as often as Python lets them."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def limits():
    return {library["filepath"]: library["num_threads"] for library in threadpool_info()}


def test_threads_fit_different_models_and_predict_from_one(on, pool):
    models, before = [fit(on) for fit in FITS], limits()
    wanted = [predict() for predict in models]
    fitted = pool.map(lambda fit: fit(on)(), FITS * 3)
    for got, want in zip(fitted, wanted * 3, strict=True):
        np.testing.assert_array_equal(got, want)
    for predict, want in zip(models, wanted, strict=True):
        np.testing.assert_array_equal(
            list(pool.map(lambda call: call(), [predict] * 8)), [want] * 8
        )
    assert limits() == before


def test_caps_on_threads_that_overlap_leave_the_limits_as_they_were():
    inside, leave = threading.Event(), threading.Event()

    def second():
        with capped(2):
            inside.set()
            assert leave.wait(60)
            return thread_limit()

    with threadpool_limits(8), ThreadPoolExecutor(1) as pool:
        before = limits()
        with capped(4):
            later = pool.submit(second)
            assert inside.wait(60)
        leave.set()
        assert (later.result(), limits()) == (2, before)


def test_joblib_s_processes_fit_and_predict_on_rows_that_they_cannot_write(on):
    model = classifier(device=on).fit(X, Y)
    inner = dk.GridSearchCV(classifier(device=on), RATES, scoring=FINE, cv=2)
    with joblib.parallel_config(n_jobs=2, max_nbytes=0):
        scores = model_selection.cross_val_score(inner, X, Y, cv=2)
        predicted = joblib.Parallel()(joblib.delayed(model.predict_proba)(X) for _ in range(2))
    np.testing.assert_array_equal(scores, model_selection.cross_val_score(inner, X, Y, cv=2))
    np.testing.assert_array_equal(predicted, [model.predict_proba(X)] * 2)


def test_pytorch_trains_beside_it_and_neither_changes_the_other(on, pool):
    torch = pytest.importorskip("torch")
    place = "cuda" if on == "cuda" and torch.cuda.is_available() else "cpu"

    def descend(_=None):
        rows = torch.as_tensor(X, device=place)
        weights = torch.ones(5, 5, dtype=rows.dtype, device=place, requires_grad=True)
        for _ in range(200):
            (slope,) = torch.autograd.grad((rows @ weights).tanh().square().mean(), weights)
            weights = weights - 0.1 * slope
        return weights.tolist()

    def settings():
        tiny = torch.tensor(1e-20) * 1e-20  # which is lost if denormals are left flushed
        return torch.get_num_threads(), tiny.item(), torch.get_rng_state().tolist(), limits()

    theirs, before, ours = descend(), settings(), search(on)()
    running = pool.map(descend, range(2))
    np.testing.assert_array_equal(search(on)(), ours)
    assert (list(running), settings()) == ([theirs] * 2, before)
    given = classifier(device=on).fit(torch.as_tensor(X), torch.as_tensor(Y))
    np.testing.assert_array_equal(given.coefs_[0], classifier(device=on).fit(X, Y).coefs_[0])
