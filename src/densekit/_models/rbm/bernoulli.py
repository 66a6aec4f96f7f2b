"""`BernoulliRBM`."""

import time
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import check_random_state

from densekit._engines import ranks
from densekit._models import inputs, limits
from densekit._models.base import fixed
from densekit._models.rbm import chains
from densekit._models.rbm.base import BaseRBM
from densekit._models.rbm.coding import Coding, dense
from densekit._models.rbm.fitted import Fitted
from densekit._models.rbm.learning import Arguments
from densekit._models.rbm.pseudo import pseudo_likelihood
from densekit._models.scaling import Summary
from densekit._plan.boltzmann import Units
from densekit._plan.inputs import Dataset
from densekit._training.loop import Observer
from densekit._training.orders import draw_key
from densekit._typing import Array, Seed


class _Printer(Observer):
    """In the format that scripts written for scikit-learn parse."""

    def __init__(self, name: str) -> None:
        self._name, self._last = name, time.time()

    def epoch_ended(self, number: int, loss: float, score: float | None) -> None:
        seconds, self._last = time.time() - self._last, time.time()
        print(
            f"[{self._name}] Iteration {number}, pseudo-likelihood = {loss:.2f}, "
            f"time = {seconds:.2f}s"
        )


class BernoulliRBM(BaseRBM):
    """A restricted Boltzmann machine of binary units, trained by persistent contrastive divergence.

    It takes the place of scikit-learn's class of this name. `RBM` has more units and methods, and
    better defaults.

    Parameters
    ----------
    n_components : int, default=256
        The number of hidden units.
    learning_rate : float, default=0.1
    batch_size : int, default=10
        Rows in a step, and the number of persistent chains. Rows are not shuffled.
    n_iter : int, default=10
        The number of epochs.
    verbose : int, default=0
        Whether to print the pseudo-likelihood of some training rows after each epoch.
    random_state : int, RandomState or None, default=None
        Seeds the initial weights, which are scikit-learn's, and the chains.
    device : {"auto", "cpu", "cuda", "cuda:N", "reference"}, default="auto"
    precision : {"auto", "float64", "float32", "tf32", "bf16"}, default="auto"
    max_data_memory : int or None, default=None
        The most bytes of training data to hold at once. Larger data streams, in shuffled blocks.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
    intercept_hidden_, intercept_visible_ : ndarray of shape (n_components,) and (n_features,)
    h_samples_ : ndarray of shape (batch_size, n_components)
        The hidden states of the chains.
    n_iter_, n_features_in_ : int
    random_state_ : RandomState
        What `gibbs` draws from.
    engine_ : str
        The engine that trained it.

    Examples
    --------
    >>> from densekit import BernoulliRBM
    >>> X = [[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 1]]
    >>> BernoulliRBM(n_components=2).fit_transform(X).shape
    (4, 2)
    """

    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **limits.COMMON,
        "n_components": [limits.COUNT],
        "learning_rate": [limits.POSITIVE],
        "batch_size": [limits.COUNT],
        "n_iter": [limits.WHOLE],
    }
    _stored: ClassVar[dict[str, str]] = {**BaseRBM._stored, "random_state": "random_state_"}
    visible = hidden = fixed("bernoulli")
    rng, sigmoid, warm_start = fixed("philox"), fixed("exp"), fixed(False)

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float = 0.1,
        batch_size: int = 10,
        n_iter: int = 10,
        verbose: bool | int = 0,
        random_state: Seed = None,
        device: str = "auto",
        precision: str = "auto",
        max_data_memory: float | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on rows of values from 0 to 1. If that fails, the model stays as it was."""
        return self._train(X)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Make one update, with all of X as its batch."""
        return self._train(X, incremental=True, one_step=True)

    def gibbs(self, v: Any) -> Any:
        """The visible states after one Gibbs sweep from `v`, as booleans."""
        single = np.ndim(v) == 1
        fitted, X = self._given(np.reshape(v, (1, -1)) if single else v)
        if not hasattr(self, "random_state_"):
            self.random_state_ = check_random_state(self.random_state)
        start = fitted.coding.encode(dense(X))
        states = chains.sample(fitted, len(start), 1, start, self.random_state_)[0] > 0
        return inputs.beside_given(states[0] if single else states, X)

    def score_samples(self, X: Any) -> Any:
        """Each row's pseudo-likelihood, estimated from one feature that the row's values choose."""
        fitted, X = self._given(X)
        return inputs.beside_given(pseudo_likelihood(fitted, X, 1), X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`. Higher is better."""
        return float(pseudo_likelihood(*self._given(X), 1).mean())

    def _arguments(self) -> Arguments:
        return Arguments.of(self, n_chains=self.batch_size, shuffle=False)

    def _coding(self, columns: int) -> Coding:
        return Coding(Units("bernoulli", columns))

    def _start(self, X: Any, weights: Array | None) -> tuple[Dataset, Summary]:
        random = check_random_state(self.random_state)
        dtype = np.float32 if X.dtype == np.float32 else np.float64
        self.components_ = random.normal(0, 0.01, (self.n_components, X.shape[1])).astype(dtype)
        self.intercept_hidden_ = np.zeros(self.n_components, dtype)
        self.intercept_visible_ = np.zeros(X.shape[1], dtype)
        self.h_samples_ = np.zeros((self.batch_size, self.n_components), dtype)
        self._seed, self.random_state_ = ranks.current().first(draw_key(random)), random
        return Dataset(X), Summary.of(X, None)

    def _gauge(self, fitted: Fitted, X: Array) -> float:
        return float(pseudo_likelihood(fitted, X, 8).mean())

    def _printer(self) -> Observer:
        return _Printer(type(self).__name__)
