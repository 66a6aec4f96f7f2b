"""`RBM`."""

import warnings
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import validate_data

from densekit._engines import ranks, select
from densekit._models import inputs
from densekit._models.limits import check_count
from densekit._models.rbm import arguments, cautions, chains, partition
from densekit._models.rbm.base import BaseRBM
from densekit._models.rbm.coding import MOST_STATES, Coding, checked_states, dense
from densekit._models.rbm.fitted import Fitted
from densekit._models.rbm.partition import LogPartition
from densekit._models.rbm.pseudo import pseudo_likelihood
from densekit._models.rbm.start import initial_parameters
from densekit._models.scaling import Summary, learnt_scaling
from densekit._plan.boltzmann import Boltzmann, Units
from densekit._plan.inputs import Dataset
from densekit._training.loop import Observer
from densekit._training.orders import draw_key
from densekit._typing import Array, Seed

#: `score_samples` takes this many visible units for all of them.
_SCORED_UNITS = 16


class Printer(Observer):
    def epoch_ended(self, number: int, loss: float, score: float | None) -> None:
        print(f"Epoch {number}, reconstruction error = {loss:.6g}")


class RBM(BaseRBM):
    """A restricted Boltzmann machine.

    With W = `components_`, a state (v, h) has a probability proportional to
    exp(a·v + c·h + h·Wv), times exp(-s²/2) for each Gaussian or rectified unit s and 1/s! for each
    Poisson unit. v is a row after scaling or, for softmax units, one-hot.

    Parameters
    ----------
    n_components : int, default=256
        The number of hidden units.
    visible : {"bernoulli", "spin", "gaussian", "softmax", "poisson"}, default="bernoulli"
        What X holds: 0 to 1; -1 to 1; any numbers, which are standardised; each site's state,
        numbered from 0 (a Potts model); or counts.
    hidden : {"bernoulli", "spin", "gaussian", "rectified"}, default="bernoulli"
        "rectified" is a Gaussian cut off below zero. The last two need a bounded visible side.
    method : {"pcd", "cd", "pt"}, default="pcd"
        Where the chains come from: they persist from step to step; they start at the batch; or they
        persist at several temperatures and exchange states (parallel tempering).
    k : int, default=1
        Gibbs sweeps in a step.
    centered : bool, default=True
        Whether to use the centred gradient, which takes each unit about its mean.
    n_iter : int, default=10
        The number of epochs. An RBM needs some thousands of steps, so small sets need many.
    batch_size : int, default=100
    learning_rate : float, default=0.01
        With Poisson units it is divided by the largest mean count of a feature.
    schedule : {"constant", "linear", "cosine"}, default="constant"
        How the rate falls to zero over a `fit`. In `partial_fit` it is constant.
    momentum : float, default=0.0
    l1, l2 : float, default=0.0
        Penalties of l1 |w| + l2 w² / 2 for each weight, on the mean log-likelihood.
    sparsity_target : float or None, default=None
        A mean that each hidden unit is drawn toward, with the strength `sparsity_cost`.
    sparsity_cost : float, default=1.0
    n_chains : int or None, default=None
        The number of persistent chains, at each temperature. By default, the batch size.
    n_temperatures : int, default=10
        For "pt": inverse temperatures, evenly spaced from 1 to 0.
    n_states : int or None, default=None
        The states of a softmax unit. By default, one more than the largest in the first X.
    sigma : float, default=1.0
        A Gaussian visible unit's deviation given the hidden ones, as a share of its feature's.
    scaling : {"max"} or None, default=None
        "max" divides Bernoulli or spin features by the largest magnitude, as pixels need.
    binarize : bool, default=False
        Whether each step draws Bernoulli features as 0 or 1, with their values as the chances.
    shuffle : bool, default=True
    warm_start : bool, default=False
        Whether `fit` goes on from the current weights and chains.
    rng : {"philox", "taus-clcg4"}, default="philox"
        The generator of training's and sampling's chains. The second keeps a stream of 32 bytes
        for each chain and unit.
    sigmoid : {"exp", "texture"}, default="exp"
        "texture" looks the sigmoid up, to within 1e-5, and needs a GPU. Likelihoods never use it.
    verbose : bool, default=False
        Whether to print the reconstruction error of some training rows after each epoch.
    random_state : int, RandomState or None, default=None
        Seeds training, and every method that draws and is not given a seed of its own.
    device : {"auto", "cpu", "cuda", "cuda:N", "reference"}, default="auto"
    precision : {"auto", "float64", "float32", "tf32", "bf16"}, default="auto"
        Free energies, pseudo-likelihoods and the exact partition function are always float64.
    max_data_memory : int or None, default=None
        The most bytes of training data to hold at once. Larger data streams, in shuffled blocks.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features), or n_features * n_states_ columns
    intercept_visible_, intercept_hidden_ : ndarray
        The biases a and c. Assigning any of these three takes effect.
    h_samples_ : ndarray or None
        The hidden states of the persistent chains.
    feature_mean_, feature_scale_ : ndarray of shape (n_features,), or None
        The units see (X - feature_mean_) / feature_scale_.
    n_states_ : int
        The states of a softmax unit, or 1.
    n_iter_ : int
        The epochs trained so far.
    n_features_in_ : int
    engine_ : str
        The engine that trained it.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from densekit import RBM
    >>> X = load_digits().data > 8
    >>> rbm = RBM(16, learning_rate=0.2, n_iter=50, random_state=0).fit(X)
    >>> bool(rbm.log_likelihood(X).mean() > -21)
    True
    """

    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = arguments.CONSTRAINTS
    _stored: ClassVar[dict[str, str]] = {
        **BaseRBM._stored,
        **{name: f"{name}_" for name in ("feature_mean", "feature_scale", "n_states")},
        "kinds": "_kinds",
    }

    def __init__(
        self,
        n_components: int = 256,
        *,
        visible: str = "bernoulli",
        hidden: str = "bernoulli",
        method: str = "pcd",
        k: int = 1,
        centered: bool = True,
        n_iter: int = 10,
        batch_size: int = 100,
        learning_rate: float = 0.01,
        schedule: str = "constant",
        momentum: float = 0.0,
        l1: float = 0.0,
        l2: float = 0.0,
        sparsity_target: float | None = None,
        sparsity_cost: float = 1.0,
        n_chains: int | None = None,
        n_temperatures: int = 10,
        n_states: int | None = None,
        sigma: float = 1.0,
        scaling: str | None = None,
        binarize: bool = False,
        shuffle: bool = True,
        warm_start: bool = False,
        rng: str = "philox",
        sigmoid: str = "exp",
        verbose: bool | int = False,
        random_state: Seed = None,
        device: str = "auto",
        precision: str = "auto",
        max_data_memory: float | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = self.visible in ("poisson", "softmax")
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train for `n_iter` epochs. If that fails, the model stays as it was.

        X may be an array, a data frame, a sparse matrix or a GPU array. `y` is not used.
        """
        return self._train(X, sample_weight)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train for one pass over X in minibatches, going on from the chains and the momentum."""
        return self._train(X, sample_weight, incremental=True)

    def inverse_transform(self, X: Any) -> Any:
        """The visible units' means given hidden values, or a softmax unit's likeliest state."""
        fitted = self._fitted()
        hidden = inputs.check_matrix(self, X, len(self.components_))
        return fitted.means(Dataset(hidden), fitted.machine.visible)

    def reconstruct(self, X: Any) -> Any:
        """`inverse_transform` of `transform`: rows as the model sees them, in the data's units."""
        fitted, X = self._given(X)
        sides = fitted.machine.hidden, fitted.machine.visible
        return inputs.beside_given(fitted.means(fitted.coding.dataset(X), *sides), X)

    def reconstruction_error(self, X: Any) -> float:
        """The mean squared error of `reconstruct`, or for softmax units the share that is wrong."""
        fitted, X = self._given(X)
        return fitted.reconstruction_error(X)

    def sample(
        self,
        n_samples: int = 1,
        steps: int = 1000,
        *,
        start: Any = None,
        mean: bool = False,
        random_state: Seed = None,
    ) -> Array:
        """The visible states of independent Gibbs chains, shape (n_samples, n_features).

        Parameters
        ----------
        n_samples : int, default=1
        steps : int, default=1000
            Sweeps of each chain.
        start : array-like of shape (n_rows, n_features), optional
            Rows that the chains start from, in turn. By default, each feature starts at random with
            its frequencies in the training data.
        mean : bool, default=False
            Whether to give the last sweep's means, as `inverse_transform` does, not its draws.
        random_state : int, RandomState or None, default=None
        """
        fitted, count = self._fitted(), check_count(n_samples, "n_samples")
        if start is not None:
            rows = fitted.coding.encode(dense(self._given(start)[1])[:count])
            start = np.resize(rows, (count, rows.shape[1]))
        steps, random = check_count(steps, "steps"), self._random(random_state)
        visible, hidden = chains.sample(fitted, count, steps, start, random)
        if mean:
            return fitted.means(Dataset(hidden), fitted.machine.visible)
        return fitted.coding.decode(visible)

    def impute(
        self, X: Any, steps: int = 200, *, draw: bool = False, random_state: Seed = None
    ) -> Any:
        """A copy of X with each NaN filled in, by a Gibbs chain that holds the other values fixed.

        A NaN becomes its mean over the later half of the `steps`, or a softmax unit's likeliest
        state. With `draw`, it becomes the chain's last state.
        """
        fitted, steps = self._fitted(), check_count(steps, "steps")
        checks = {"dtype": (np.float64, np.float32), "ensure_all_finite": "allow-nan", "copy": True}
        result = dense(
            validate_data(self, inputs.to_host(X, "X"), reset=False, accept_sparse="csr", **checks)
        )
        missing, random = np.isnan(result), self._random(random_state)
        if (rows := missing.any(axis=1)).any():
            columns = chains.impute(
                fitted, fitted.coding.encode(result[rows]), steps, random, draw=draw
            )
            result[missing] = fitted.coding.decode(columns)[missing[rows]]
        return inputs.placed_like(result, X)

    def free_energy(self, X: Any) -> Any:
        """Each row's free energy F. Its probability, or density, is exp(-F) / Z."""
        fitted, X = self._states(X)
        return inputs.beside_given(_free_energy(fitted, X), X)

    def log_partition(
        self,
        method: str = "auto",
        *,
        X: Any = None,
        n_chains: int = 256,
        n_temperatures: int = 10_000,
        random_state: Seed = None,
    ) -> LogPartition:
        """The log of Z, with `.value` and `.stderr`.

        Parameters
        ----------
        method : {"auto", "exact", "ais", "reverse-ais"}, default="auto"
            "exact" enumerates one side, of at most 2^32 states. Annealed importance sampling errs
            low, and its reverse errs high. "auto" is exact up to 2^20 states, and then "ais".
        X : array-like of shape (n_samples, n_features), optional
            Rows for "reverse-ais" to start from, best held-out ones. By default it starts from the
            model's own samples, and so cannot notice data that the chains never reach.
        n_chains, n_temperatures : int, default=256 and 10,000
            More temperatures lower the bias, and more of either lower the standard error.
        random_state : int, RandomState or None, default=None
        """
        fitted = self._fitted()
        method = partition.settle(fitted, method)
        if method == "exact":
            return partition.exact(fitted)
        sizes = (
            check_count(n_chains, "n_chains", 2),
            check_count(n_temperatures, "n_temperatures", 2),
        )
        random = self._random(random_state)
        if method == "ais":
            return partition.ais(fitted, *sizes, random)
        return partition.reverse_ais(
            fitted, *sizes, random, None if X is None else self._given(X)[1]
        )

    def log_likelihood(self, X: Any, log_partition: LogPartition | float | str = "auto") -> Any:
        """Each row's log probability, or log density in the data's units.

        `log_partition` is a result of the method of that name, or else the method to find it by.
        Finding it takes long, so pass a result when scoring several sets.
        """
        fitted, checked = self._states(X)
        energies = _free_energy(fitted, checked)
        if not isinstance(log_partition, LogPartition | Real):
            log_partition = self.log_partition(str(log_partition), X=X)
        return inputs.beside_given(-energies - float(log_partition), checked)

    def pseudo_likelihood(self, X: Any, n_units: int | None = None) -> Any:
        """For each row, the sum of each feature's log probability given all the others.

        It needs no Z. With `n_units`, it is estimated from that many features, which the row's own
        values choose.
        """
        fitted, X = self._states(X)
        most = None if n_units is None else check_count(n_units, "n_units")
        return inputs.beside_given(pseudo_likelihood(fitted, X, most), X)

    def score_samples(self, X: Any) -> Any:
        """`pseudo_likelihood` from up to 16 features."""
        return self.pseudo_likelihood(X, _SCORED_UNITS)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean of `score_samples`. Higher is better."""
        scores = pseudo_likelihood(*self._given(X), _SCORED_UNITS)
        return float(np.average(scores, weights=inputs.check_weights(sample_weight, len(scores))))

    def _states(self, X: Any) -> tuple[Fitted, Any]:
        """Like `_given`, for rows whose probability is wanted, which must be states."""
        fitted, X = self._given(X)
        if not fitted.coding.has_states:
            ends = Summary.of_shard(X).range(fitted.coding.dataset(X))
            for warning in cautions.about_data(self.visible, *ends):
                warnings.warn(warning, stacklevel=3)
        return fitted, X

    def _resume(self, X: Any, weights: Array | None) -> tuple[Dataset, Summary]:
        coding = self._fitted().coding
        scaled = coding.scale is not None and self.visible != "gaussian"
        if bool(self.scaling) != scaled or self.n_states not in (None, coding.units.levels):
            raise ValueError(
                "scaling or n_states has changed since the model was fitted. Fit it again, with "
                "warm_start=False."
            )
        return super()._resume(X, weights)

    def _random(self, random_state: Seed) -> np.random.RandomState:
        return check_random_state(self.random_state if random_state is None else random_state)

    def _validate_params(self) -> None:
        super()._validate_params()
        cautions.check_combinations(self)

    def _coding(self, columns: int) -> Coding:
        self._validate_kinds()
        levels = getattr(self, "n_states_", self.n_states or 1) if self.visible == "softmax" else 1
        if not 1 <= levels <= MOST_STATES or columns % levels:
            raise ValueError(f"components_ has {columns} columns, for units of {levels} states.")
        units = Units(self.visible, columns // levels, levels)
        learnt = learnt_scaling(self, columns) or ()
        return Coding(units, *(np.asarray(values, np.float64) for values in learnt))

    def _validate_kinds(self) -> None:
        kinds = [self.visible, self.hidden]
        if not hasattr(self, "_kinds"):  # its attributes were assigned, with no fit
            self._validate_params()
        elif kinds != self._kinds:
            raise ValueError(
                f"The model was fitted with units of the kinds {self._kinds}, not {kinds}. Fit it "
                "again, with warm_start=False."
            )

    def _start(self, X: Any, weights: Array | None) -> tuple[Dataset, Summary]:
        single = X.dtype == np.float32 or (X.dtype == np.uint8 and self.scaling)
        units, job = Units(self.visible, X.shape[1]), ranks.current()
        if self.visible == "softmax":
            X = checked_states(dense(X), self.n_states)
            most = max(job.gathered(int(X.max())))
            units = Units("softmax", X.shape[1], int(self.n_states or most + 1))
        data = Coding(units).dataset(X, weights)
        summary = Summary.of(data.X, weights, spread=self.visible == "gaussian")
        coding, means = Coding(units), summary.means
        if self.visible == "gaussian":
            varies = summary.lows < summary.highs  # a constant feature takes the smallest deviation
            least = summary.deviations[varies].min() if varies.any() else 1
            deviations = np.where(varies, summary.deviations, least)
            coding, means = Coding(units, means, self.sigma * deviations), 0 * means
        elif self.scaling:
            largest = max(summary.highs.max(), -summary.lows.min()) or 1.0
            coding, means = Coding(units, 0 * means, np.full(len(means), largest)), means / largest
        random = check_random_state(self.random_state)
        machine = Boltzmann(units, Units(self.hidden, int(self.n_components)))
        flat = initial_parameters(
            machine, means, max(1e-3, 0.5 / (job.summed(len(data)) + 1)), random
        )
        self._show(Fitted(machine, flat.astype(np.float32 if single else np.float64), coding))
        self.feature_mean_, self.feature_scale_ = coding.mean, coding.scale
        self.n_states_, self._kinds = units.levels, [self.visible, self.hidden]
        self._seed = job.first(draw_key(random))
        return data if coding.scale is None else coding.dataset(X, weights), summary

    def _gauge(self, fitted: Fitted, X: Array) -> float:
        return fitted.reconstruction_error(X)

    def _printer(self) -> Observer:
        return Printer()

    def _revive(self) -> None:
        super()._revive()
        if self.sigmoid == "texture" and (self.device == "cpu" or select.why_no_gpu()):
            self.sigmoid = "exp"

    def _move(self, device: str) -> None:
        super()._move(device)
        if device in ("cpu", "reference"):
            self.sigmoid = "exp"


def _free_energy(fitted: Fitted, X: Any) -> Array:
    marginals = fitted.marginals(fitted.coding.dataset(X), fitted.machine.hidden)
    return fitted.coding.log_volume - marginals[:, 0]
