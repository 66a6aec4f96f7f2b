"""Every engine, in every precision and by every route, against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from densekit._math.activations import ACTIVATIONS
from densekit._math.losses import LOSSES
from densekit._math.optimizers import OPTIMIZERS, Moments
from densekit._plan.inputs import SOURCE_TYPES, Order, Settings
from densekit._plan.network import Network
from tests.engines.problems import SMOOTH, Problem, error, ragged


def assert_gradients_match(problem, got, want, tolerance):
    for layer in problem.network.layers:
        span = slice(layer.offset, layer.bias_span.stop)
        assert error(got[span], want[span]) < tolerance, f"layer {layer.index}"


def assert_trains_alike(problem, candidate, rate=0.05):
    with candidate.open(problem) as engine:
        state, losses = problem.train(engine, rate)
    want, want_losses = problem.train(problem.reference(), rate)
    # A kink turns a rounding error into a different slope.
    kinked = problem.activation not in SMOOTH and candidate.precision in ("tf32", "bf16")
    tolerance = candidate.tolerance * (20 if kinked else 3)
    start = problem.parameters
    assert error(state.parameters - start, want.parameters - start) < tolerance
    assert error(state.slots, want.slots) < tolerance
    np.testing.assert_array_equal(state.steps, want.steps)
    np.testing.assert_allclose(losses, want_losses, rtol=candidate.tolerance)


@pytest.mark.parametrize("seed", range(5))
def test_one_step_s_gradient_on_ragged_shapes(candidate, seed):
    problem = ragged(seed, 70, 40) if candidate.kind == "emulated" else ragged(seed, 700, 400)
    with candidate.open(problem) as engine:
        got = problem.step_gradient(engine)
    want = problem.step_gradient(problem.reference())
    assert_gradients_match(problem, got, want, candidate.tolerance)


@pytest.mark.parametrize(
    ("widths", "batch"),
    [((1, 1, 1), 1), ((7, 130, 1, 7), 127), ((130, 7), 129), ((530, 20, 150), 9)],
)
def test_extreme_widths_and_batches(candidate, widths, batch):
    assert_trains_alike(Problem(widths, batch, batch + 1, loss="squared"), candidate)


def test_every_activation(candidate):
    problem = Problem((9, *[21] * len(ACTIVATIONS), 3), 20, 50, activation="relu")
    problem.network = Network(problem.widths, tuple(ACTIVATIONS), problem.loss)
    assert_trains_alike(problem, candidate, rate=0.5)


@pytest.mark.parametrize(
    ("loss", "optimizer"), list(zip(LOSSES, [*OPTIMIZERS, *OPTIMIZERS], strict=False))
)
def test_every_loss_and_optimizer_with_every_option(candidate, loss, optimizer):
    settings = Settings(
        alpha=0.3,
        weight_decay=0.2,
        max_norm=0.8,
        label_smoothing=0.1,
        # A large epsilon keeps Adam from blowing up the rounding error of a gradient near zero.
        moments=Moments(0.8, 0.95, 1e-2),
        dropout=(0.1, 0.3, 0.5),
    )
    problem = Problem((13, 37, 18, 5), 19, 60, "silu", loss, optimizer, settings, weighted=True)
    assert_trains_alike(problem, candidate)


def test_models_keep_their_own_state_and_settings(candidate):
    settings = Settings(dropout=(0, 0.2))
    assert_trains_alike(Problem((6, 11, 3), 8, 20, "relu", settings=settings, models=3), candidate)


def test_the_same_bits_twice_however_the_epoch_is_cut(candidate):
    batches = 7 if candidate.kind == "emulated" else 150
    problem = Problem((6, 11, 3), 8, 8 * batches - 3, "relu", settings=Settings(dropout=(0, 0.2)))
    runs = []
    for cuts in ((), (), (1, 4)):
        with candidate.open(problem) as engine:
            state, losses = problem.train(engine, cuts=cuts)
            runs.append(state.parameters.tobytes() + state.slots.tobytes() + losses.tobytes())
    assert runs[0] == runs[1] == runs[2]


def test_a_batch_of_no_weight_changes_nothing(candidate):
    problem = Problem((6, 11, 3), 8, 8, "relu", settings=Settings(alpha=1, dropout=(0, 0.2)))
    problem.data = replace(problem.data, weights=np.zeros(8))
    with candidate.open(problem) as engine:
        state, losses = problem.train(engine)
    np.testing.assert_array_equal(state.parameters, problem.parameters)
    assert not losses.any()


def test_the_gradient_of_a_whole_set(candidate):
    problem = Problem((20, 33, 4), 16, 50, weighted=True)
    with candidate.open(problem) as engine:
        loss, got = problem.gradient(engine)
    want_loss, want = problem.gradient(problem.reference())
    assert loss == pytest.approx(want_loss, rel=candidate.tolerance)
    assert_gradients_match(problem, got, want, candidate.tolerance)


@pytest.mark.parametrize(
    ("loss", "layer"), [("softmax", None), ("poisson", None), ("logistic", 0), ("softmax", 2)]
)
def test_predictions_and_hidden_outputs(candidate, loss, layer):
    problem = Problem((20, 33, 17, 140), 16, 37, "gelu", loss)
    some = Order(5, np.array([36, 0, 7, 7, 20], np.int32))
    with candidate.open(problem) as engine:
        got, part = problem.predict(engine, layer), problem.predict(engine, layer, some)
    assert error(got, problem.predict(problem.reference(), layer)) < candidate.tolerance
    assert error(part, got[some.rows]) < candidate.tolerance


def _forms(X):
    yield from (X.astype(dtype) for dtype in SOURCE_TYPES)
    yield np.asfortranarray(X)
    yield np.repeat(X, 2, axis=1)[:, ::2]
    yield X[::-1].copy()[::-1]
    yield from (sparse.csr_array(X.astype(dtype)) for dtype in ("float32", "float64", "int64"))


@pytest.mark.parametrize("width", [12, 135])
def test_every_form_of_data_gives_the_same_model(candidate, width):
    problem = Problem((width, 3), 8, 11)
    rng = np.random.default_rng(0)
    X = (rng.integers(256, size=(11, width)) * (rng.random((11, width)) < 0.4)).astype(np.float32)
    X[3] = 0
    shift, scale = rng.random(width) * 50, rng.random(width) / 100
    problem.order = Order(9, rng.permutation(11)[:9].astype(np.int32), key=5)
    problem.data = replace(problem.data, X=X, shift=shift, scale=scale)
    assert_trains_alike(problem, candidate)
    with candidate.open(problem) as engine:
        want = problem.train(engine)[0].parameters.copy()
        for form in _forms(X):
            problem.data = replace(problem.data, X=form)
            np.testing.assert_array_equal(problem.train(engine)[0].parameters, want)


@pytest.mark.parametrize("share", [0.01, 0.2])
def test_inputs_and_activations_that_are_mostly_zeros(candidate, share):
    widths = (90, 40, 3) if candidate.kind == "emulated" else (531, 290, 402, 3)
    batch = widths[1] // 2
    problem = Problem(
        widths, batch, 2 * batch + 9, settings=Settings(dropout=(0, 0.8, 0.6)[: len(widths) - 1])
    )
    X = problem.data.X * (np.random.default_rng(0).random(problem.data.X.shape) < share)
    for form in (X, sparse.csr_array(X)):
        problem.data = replace(problem.data, X=form)
        assert_trains_alike(problem, candidate)


def test_overflow_is_not_hidden(candidate):
    problem = Problem((6, 11, 3), 8, 8, "relu", settings=Settings(dropout=(0, 0.2)))
    problem.parameters[0, 0] = np.nan
    with candidate.open(problem) as engine:
        assert np.isnan(problem.train(engine)[1][0, 0].sum())
