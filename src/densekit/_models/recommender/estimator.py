"""`RBMRecommender`."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.special import softmax
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import StrOptions

from densekit._engines import ranks
from densekit._models import limits
from densekit._models.base import Interrupted, Model
from densekit._models.rbm import arguments
from densekit._models.rbm.coding import Coding
from densekit._models.rbm.fitted import Fitted
from densekit._models.rbm.learning import Arguments, Learning, Progress
from densekit._models.recommender.ratings import Ratings, column_names, places, read_pairs
from densekit._plan.boltzmann import Boltzmann, Units
from densekit._plan.inputs import Dataset
from densekit._training.loop import Ending, Observer
from densekit._training.orders import draw_key
from densekit._training.together import run_alone
from densekit._typing import Array, Seed

#: A unit's first biases are its own counts, plus this many ratings like everyone's.
_PRIOR_RATINGS = 2.0
_BLOCK_VALUES = 1 << 22
_PASSED_ON = ("n_components", "k", "n_iter", "batch_size", "learning_rate", "schedule", "momentum")


class _Printer(Observer):
    def epoch_ended(self, number: int, loss: float, score: float | None) -> None:
        print(f"Epoch {number}, RMSE on some training ratings = {loss:.4f}")


class RBMRecommender(RegressorMixin, Model):
    """Predicts ratings with an RBM (Salakhutdinov, Mnih and Hinton 2007).

    Each item is a training case, and each user a softmax unit with a state for each rating. Ratings
    that are missing are left out of the case. The weights take users x distinct ratings x
    `n_components` numbers, and an epoch's time grows with that times the items.

    Parameters
    ----------
    n_components : int, default=100
    cases : {"items", "users"}, default="items"
        With "users", the two swap roles. That is smaller where users far outnumber items.
    k, n_iter, batch_size, learning_rate, schedule, momentum, l2
        As for `RBM` with method="cd".
    verbose, random_state, device, precision, max_data_memory
        As for `RBM`.

    Attributes
    ----------
    users_, items_, ratings_ : ndarray
        The distinct users, items and ratings of the training data, sorted.
    components_ : ndarray of shape (n_components, units * len(ratings_))
    intercept_visible_, intercept_hidden_ : ndarray
    features_ : ndarray of shape (cases, n_components)
        The hidden means of each case.
    n_iter_ : int
    engine_ : str
        The engine that trained it.

    Examples
    --------
    >>> from densekit import RBMRecommender
    >>> pairs = [("ann", "up"), ("ann", "jaws"), ("bo", "up"), ("bo", "heat")]
    >>> model = RBMRecommender(random_state=0).fit(pairs, [5, 2, 4, 3])
    >>> model.recommend("ann", n=1).tolist()
    ['heat']
    """

    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **arguments.constraints(*_PASSED_ON, "l2"),
        "cases": [StrOptions({"items", "users"})],
    }
    _stored: ClassVar[dict[str, str]] = {
        name.strip("_"): name
        for name in (
            *("users_", "items_", "ratings_", "components_", "features_", "engine_", "n_iter_"),
            *("intercept_visible_", "intercept_hidden_", "_by_items", "_case_means"),
            *("_rated_starts", "_rated_items", "_columns"),
        )
    }

    def __init__(
        self,
        n_components: int = 100,
        *,
        cases: str = "items",
        k: int = 1,
        n_iter: int = 30,
        batch_size: int = 100,
        learning_rate: float = 0.2,
        schedule: str = "constant",
        momentum: float = 0.0,
        l2: float = 0.002,
        verbose: bool | int = False,
        random_state: Seed = None,
        device: str = "auto",
        precision: str = "auto",
        max_data_memory: float | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train the model. If that fails, the model stays as it was.

        Parameters
        ----------
        X : array-like of shape (n_ratings, 2), or sparse matrix of shape (n_users, n_items)
            Pairs of a user and an item, as numbers or text. Or a matrix whose stored values are the
            ratings, in which case users and items are its row and column numbers.
        y : array-like of shape (n_ratings,)
            With pairs, their ratings: up to 32 distinct numbers. A pair's last one counts.
        """
        self._validate_params()
        ranks.current().refuse("RBMRecommender")
        with self._one_fit(X=X, y=y):
            ending = self._train(X, y)
        if ending is Ending.INTERRUPTED:
            warnings.warn(Interrupted("Training interrupted by user."), stacklevel=2)
        return self

    def _train(self, X: Any, y: Any) -> Ending:
        ratings, by_items = Ratings.read(X, y), self.cases == "items"
        cases, units = ratings.indices[::-1] if by_items else ratings.indices
        counts = len(ratings.users), len(ratings.items)
        case_count, unit_count = counts[::-1] if by_items else counts
        visible = Units("softmax", unit_count, len(ratings.values))
        columns = units * visible.levels + ratings.levels
        ones = np.ones(len(cases), np.uint8)
        data = Dataset(sparse.csr_array((ones, (cases, columns)), (case_count, visible.width)))
        random = check_random_state(self.random_state)
        watched = np.flatnonzero(cases % -(-case_count // 128) == 0)

        def gauge(current: Fitted) -> float:
            rows, inverse = np.unique(cases[watched], return_inverse=True)
            features = current.means(Dataset(data.X[rows]), current.machine.hidden)
            biases = current.vector(current.machine.visible.biases)
            tables = current.weights, biases, ratings.values
            errors = _expected(*tables, units[watched], features, inverse) - ratings.given[watched]
            return float(np.sqrt(np.mean(errors**2)))

        learning = Learning(
            arguments=Arguments.of(self, method="cd"),
            fitted=self._start(visible, columns, random),
            data=data,
            progress=Progress(draw_key(random)),
            epochs=int(self.n_iter),
            batch=int(min(self.batch_size, case_count)),
            within_one=True,
            leaves_out=True,
            observer=_Printer() if self.verbose else None,
            gauge=gauge,
        )
        fitted, _, outcome = run_alone(learning.run(), self._keeper.using)
        machine = fitted.machine
        self.features_: Array = fitted.means(data, machine.hidden)
        self.close()
        self.users_, self.items_, self.ratings_ = ratings.users, ratings.items, ratings.values
        self.components_: Array = fitted.weights.T
        self.intercept_visible_ = fitted.vector(machine.visible.biases)
        self.intercept_hidden_ = fitted.vector(machine.hidden.biases)
        self.engine_, self.n_iter_, self._by_items = outcome["engine"], outcome["epochs"], by_items
        # One more case, with no ratings, stands for any that training never saw.
        sums, seen = (np.bincount(cases, w, case_count + 1) for w in (ratings.given, None))
        self._case_means = (sums + 5 * ratings.given.mean()) / (seen + 5)
        self._rated_starts = np.searchsorted(ratings.indices[0], np.arange(counts[0] + 1))
        self._columns = column_names(X)
        self._rated_items = ratings.indices[1].astype(np.int32)
        return outcome["ending"]

    def _start(self, visible: Units, columns: Array, random: np.random.RandomState) -> Fitted:
        machine = Boltzmann(visible, Units("bernoulli", int(self.n_components)))
        flat = np.zeros(machine.size, np.float32)
        weights = machine.layers[0].weights(flat)
        weights[:] = random.normal(0, 0.01, weights.shape)
        counts = visible.split(np.bincount(columns, minlength=visible.width))
        counts = counts + _PRIOR_RATINGS * counts.sum(axis=0) / len(columns)
        shares = counts / counts.sum(axis=1, keepdims=True)
        machine.visible.biases.biases(flat)[:] = np.log(shares).ravel()
        return Fitted(
            machine, flat, Coding(visible), self.device, self.precision, keeper=self._keeper
        )

    def predict(self, X: Any) -> Array:
        """The expected rating for each pair of a user and an item.

        Where training never saw the user or the item, it rests on the other's ratings alone.
        """
        self._check_fitted()
        users, items = read_pairs(X, self._columns)
        return self._predict(places(users, self.users_, "user"), places(items, self.items_, "item"))

    def recommend(self, user: Any, n: int = 10) -> Array:
        """The `n` items that a user has not rated and is expected to rate highest, best first."""
        self._check_fitted()
        count = limits.check_count(n, "n")
        if np.ndim(user):
            raise ValueError(f"recommend takes one user, not {user!r}.")
        (place,) = places(read_pairs([(np.asarray(user).item(), 0)])[0], self.users_, "user")
        if place < 0:
            raise ValueError(f"The user {user!r} was not in the training data.")
        rated = self._rated_items[self._rated_starts[place] : self._rated_starts[place + 1]]
        items = np.setdiff1d(np.arange(len(self.items_)), rated, assume_unique=True)
        expected = self._predict(np.full(len(items), place), items)
        return self.items_[items[np.argsort(-expected, kind="stable")[:count]]]

    def _predict(self, users: Array, items: Array) -> Array:
        """By places in `users_` and `items_`, with -1 for an unknown one."""
        cases, units = (items, users) if self._by_items else (users, items)
        result, known = self._case_means[cases], units >= 0
        features = np.vstack([self.features_, 1 / (1 + np.exp(-self.intercept_hidden_))])
        tables = self.components_.T, self.intercept_visible_, self.ratings_
        result[known] = _expected(*tables, units[known], features, cases[known])
        return result

    def _check_consistent(self) -> None:
        users, items = len(self.users_), len(self.items_)
        cases, units = (items, users) if self._by_items else (users, items)
        hidden, width = len(self.intercept_hidden_), units * len(self.ratings_)
        arrays = self.components_, self.intercept_visible_, self.features_, self._case_means
        shapes = [(hidden, width), (width,), (cases, hidden), (cases + 1,)]
        if [a.shape for a in arrays] != shapes or len(self._rated_starts) != users + 1:
            raise ValueError("its weights do not match its users, items and ratings.")

    def _describe(self) -> list[str]:
        return [
            f"{len(self.users_):,} users, {len(self.items_):,} items, {len(self.ratings_)} "
            f"distinct ratings; {len(self.components_)} hidden units",
            f"trained on {self.engine_} for {self.n_iter_} epochs",
        ]


def _expected(
    weights: Array, biases: Array, values: Array, units: Array, features: Array, cases: Array
) -> Array:
    """The mean rating of each of `units`, given the features of its case."""
    weights = weights.reshape(-1, len(values), weights.shape[1])
    biases, result = biases.reshape(-1, len(values)), np.empty(len(units))
    size = max(1, _BLOCK_VALUES // weights[0].size)
    for first in range(0, len(units), size):
        some = slice(first, first + size)
        inputs = (
            biases[units[some]] + (weights[units[some]] @ features[cases[some], :, None])[..., 0]
        )
        result[some] = softmax(inputs.astype(np.float64), axis=1) @ values
    return result
