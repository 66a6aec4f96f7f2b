"""Every engine against the float64 reference, on the stages and losses of `Sequential`."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from densekit import nn
from densekit._engines import select
from tests.engines.problems import error, tabular
from tests.engines.test_conformance import assert_gradients_match
from tests.models.sequential.cases import CASES, Case

DROPPED = Case(
    (3, 9),
    lambda: [
        *(nn.Dropout(0.2), nn.Activation("tanh"), nn.Dropout(0.1), nn.Dropout(0.3)),
        *(nn.LayerNormalization(), nn.Dropout(0.2), nn.Flatten(), nn.Dense(4), nn.Dropout(0.1)),
    ],
    nn.Huber(0.5),
    nn.SGD(0.1),
)
#: Its last dropout follows a stage that is not a product.
NORMALISED = replace(
    DROPPED, layers=lambda: [nn.Dense(5), nn.BatchNormalization(), nn.Dropout(0.3), nn.Dense(4)]
)
EXTRA = {"dropped": DROPPED, "normalised": NORMALISED}
WIDE = replace(
    CASES["tagged"],
    shape=(35,),
    layers=lambda: [nn.Embedding(5, 131), nn.BatchNormalization(), nn.Dense(2)],
    count=31,
)


@pytest.fixture
def on(candidate, monkeypatch):
    """Makes models with device="cpu" run on the candidate."""
    usual = select.open_engine

    def open_engine(network, device, precision):
        if device != "cpu":
            return usual(network, device, precision)
        with monkeypatch.context() as patch:
            patch.setattr(select, "open_engine", usual)
            return candidate.open(SimpleNamespace(network=network))

    monkeypatch.setattr(select, "open_engine", open_engine)
    return {"device": "cpu", "precision": "float64" if candidate.precision == "float64" else "auto"}


def trained(case, batch, **choice):
    model = case.model(**choice)
    before = np.concatenate([w.ravel() for w in model.weights])
    loss = model.fit(**case.arrays, batch_size=batch, verbose=0).history["loss"]
    change = np.concatenate([w.ravel() for w in model.weights]) - before
    return loss, change, model.predict(case.arrays["x"], mask=case.arrays["mask"])


@pytest.mark.parametrize("name", [*CASES, *EXTRA])
def test_training_and_prediction(candidate, on, name):
    case = (CASES | EXTRA)[name]
    for got, want in zip(trained(case, 6, **on), trained(case, 6, device="reference"), strict=True):
        assert error(np.array(got), np.array(want)) < 4 * candidate.tolerance


def test_a_tall_batch_of_wide_embeddings(candidate, on):
    if candidate.kind == "emulated" and candidate.precision != "float32":
        pytest.skip("once is enough on the emulator, where it is slow")
    got, want = trained(WIDE, 31, **on), trained(WIDE, 31, device="reference")
    assert error(got[1], want[1]) < 4 * candidate.tolerance


def test_a_table_of_columns(candidate):
    problem = tabular(37 if candidate.kind == "emulated" else 300)
    with candidate.open(problem) as engine:
        state, losses = problem.train(engine)
        predicted = problem.predict(engine)
    want, want_losses = problem.train(problem.reference())
    assert_gradients_match(problem, state.slots[0, 0], want.slots[0, 0], 3 * candidate.tolerance)
    np.testing.assert_allclose(losses, want_losses, rtol=candidate.tolerance)
    assert error(predicted, problem.predict(problem.reference())) < candidate.tolerance
