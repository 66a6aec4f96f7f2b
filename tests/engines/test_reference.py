"""The reference shares the lowering with the other engines, so it is checked on its own."""

from itertools import product

import numpy as np
import pytest

from densekit._math.activations import ACTIVATIONS
from densekit._math.losses import LOSSES
from densekit._math.optimizers import Moments
from densekit._plan.inputs import Settings
from tests.engines.problems import Problem, tabular


@pytest.mark.parametrize(("activation", "loss"), list(product(ACTIVATIONS, LOSSES)))
@pytest.mark.parametrize("dropout", [(), (0.2, 0.4, 0.3)])
def test_gradients_match_finite_differences(activation, loss, dropout):
    settings = Settings(label_smoothing=0.1, dropout=dropout)
    problem = Problem((3, 5, 4, 3), 4, 7, activation, loss, settings=settings, weighted=True)
    assert_gradient_is_the_slope(problem)


def test_a_table_s_gradient_matches_finite_differences():
    assert_gradient_is_the_slope(tabular(5, (32, 32, 32)))


def assert_gradient_is_the_slope(problem):
    problem.parameters = start = problem.parameters.astype(np.float64)
    _, gradient = problem.gradient(problem.reference())

    def loss_at(change):
        problem.parameters = start + change
        return problem.gradient(problem.reference())[0]

    slopes = [(loss_at(step) - loss_at(-step)) / 2e-6 for step in 1e-6 * np.eye(start.size)]
    np.testing.assert_allclose(gradient, slopes, atol=1e-7, rtol=1e-6)


def test_a_step_by_hand_with_l2_and_decoupled_decay():
    settings = Settings(alpha=0.5, weight_decay=0.2, moments=Moments(0))
    problem = Problem((3, 2), 5, 5, loss="squared", settings=settings)
    (layer,) = problem.network.layers
    start = problem.parameters[0].astype(np.float64)
    weights, biases, X = layer.weights(start), layer.biases(start), problem.data.X
    residual = X @ weights + biases - problem.data.y
    state, losses = problem.train(problem.reference(), rate=0.1)
    want = weights * (1 - 0.1 * 0.2) - 0.1 * (X.T @ residual + 0.5 * weights) / 5
    np.testing.assert_allclose(layer.weights(state.parameters[0]), want)
    np.testing.assert_allclose(
        layer.biases(state.parameters[0]), biases - 0.1 * residual.mean(axis=0)
    )
    np.testing.assert_allclose(losses[0, 0], [np.sum(residual**2) / 10, np.sum(weights**2) / 20])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("leaky_relu", [-0.01, 2]),
        ("gelu", [-0.15865525393145707, 1.9544997361036416]),
        ("silu", [-0.2689414213699951, 1.7615941559557646]),
    ],
)
def test_activations_that_scikit_learn_lacks(name, values):
    np.testing.assert_allclose(ACTIVATIONS[name].value(np.array([-1.0, 2.0])), values)
