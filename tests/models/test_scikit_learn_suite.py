"""scikit-learn's own checks and installed tests, run on our estimators."""

import importlib.util
import inspect
import re

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from densekit import MLPClassifier, MLPRegressor

# What a test must not reach for: members of scikit-learn's classes that are not their contract.
PRIVATE = re.compile(r"\._(optimizer|loss_grad_lbfgs)\b")


def _installed_tests():
    spec = importlib.util.find_spec("sklearn.neural_network.tests.test_mlp")
    module = importlib.util.module_from_spec(spec)
    import sklearn.neural_network as theirs

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(theirs, "MLPClassifier", MLPClassifier)
        patch.setattr(theirs, "MLPRegressor", MLPRegressor)
        spec.loader.exec_module(module)
    assert module.MLPClassifier is MLPClassifier
    tests = {name: test for name, test in vars(module).items() if name.startswith("test_")}
    return {
        name: test for name, test in tests.items() if not PRIVATE.search(inspect.getsource(test))
    }


INSTALLED = _installed_tests()
globals().update(INSTALLED)
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def global_random_seed():
    return 42


def test_nearly_all_installed_tests_apply():
    assert len(INSTALLED) >= 35


@parametrize_with_checks([MLPClassifier(), MLPRegressor()])
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.gpu
@parametrize_with_checks(
    [
        kind(max_iter=100, device="cuda", precision="float64")
        for kind in (MLPClassifier, MLPRegressor)
    ]
)
def test_estimator_contract_on_the_gpu(estimator, check):
    check(estimator)
