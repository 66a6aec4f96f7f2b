"""`DBN`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin, clone
from sklearn.utils import Tags, check_random_state

from densekit._engines import ranks
from densekit._math.units import UNITS
from densekit._models import inputs, limits
from densekit._models.base import Model
from densekit._models.rbm import arguments, chains
from densekit._models.rbm.coding import dense
from densekit._models.rbm.estimator import RBM
from densekit._models.rbm.fitted import Fitted
from densekit._plan.inputs import Dataset
from densekit._typing import Array, Seed

#: The arguments that describe the data, and so apply only to the lowest layer.
_LOWEST_ONLY = {"visible": "bernoulli", "scaling": None, "n_states": None, "binarize": False}
_PASSED_ON = (
    *("method", "k", "centered", "batch_size", "schedule", "momentum"),
    *("l2", *_LOWEST_ONLY),
)


def epochs_for(asked: int | None, rows: int, batch: int) -> int:
    return int(np.clip(5000 // -(-rows // batch), 10, 300)) if asked is None else asked


def lowest_rate(rate: float, visible: str) -> float:
    return rate if UNITS[visible].states else rate / 10


def train_layers(
    lowest: RBM,
    widths: Sequence[int],
    X: Any,
    weights: Array | None,
    random: np.random.RandomState,
    rate: float,
) -> Iterator[RBM]:
    """Trains each RBM on the features of the one below. Those above `lowest` learn at `rate`."""
    for depth, width in enumerate(widths):
        changes = _LOWEST_ONLY | {"learning_rate": rate} if depth else {}
        rbm = clone(lowest).set_params(
            n_components=width, random_state=int(random.randint(2**31)), **changes
        )
        yield rbm._train(X, weights, whole=True)
        if depth + 1 < len(widths):
            X = rbm.transform(X)
            rbm.close()


class DBN(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """A deep belief network: RBMs of Bernoulli hidden units, each trained on the one below.

    Parameters
    ----------
    hidden_layer_sizes : array-like of int, default=(256, 256)
    visible, scaling, n_states, binarize
        As for `RBM`. They describe the data, and so apply to the lowest layer.
    n_iter : int or None, default=None
        Epochs for each layer. By default 10, or up to 300 to give a small set 5000 steps.
    learning_rate : float or None, default=None
        By default 0.1, and a tenth of that for Gaussian or Poisson visible units.
    method, k, centered, batch_size, schedule, momentum, l2
        As for `RBM`, for every layer.
    verbose, random_state, device, precision, max_data_memory
        As for `RBM`.

    Attributes
    ----------
    rbms_ : list of RBM
        The layers, from the lowest.
    n_features_in_ : int
    engine_ : str
        The engine that trained the lowest.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from densekit import DBN
    >>> dbn = DBN((64, 32), scaling="max", random_state=0).fit(load_digits().data)
    >>> dbn.sample(5, steps=100).shape
    (5, 64)
    """

    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "hidden_layer_sizes": ["array-like", limits.COUNT],
        "n_iter": [limits.WHOLE, None],
        "learning_rate": [limits.POSITIVE, None],
        **arguments.constraints(*_PASSED_ON),
    }
    _stored: ClassVar[dict[str, str]] = {
        name: f"{name}_" for name in ("rbms", "engine", "n_features_in", "feature_names_in")
    }
    _parts = ("rbms",)

    def __init__(
        self,
        hidden_layer_sizes: Any = (256, 256),
        *,
        visible: str = "bernoulli",
        method: str = "pcd",
        k: int = 1,
        centered: bool = True,
        n_iter: int | None = None,
        batch_size: int = 100,
        learning_rate: float | None = None,
        schedule: str = "linear",
        momentum: float = 0.0,
        l2: float = 0.0,
        n_states: int | None = None,
        scaling: str | None = None,
        binarize: bool = False,
        verbose: bool | int = False,
        random_state: Seed = None,
        device: str = "auto",
        precision: str = "auto",
        max_data_memory: float | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "rbms_")

    @property
    def _n_features_out(self) -> int:
        return len(self.rbms_[-1].components_)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train the layers in turn. If that fails or is interrupted, the model stays as it was."""
        self._validate_params()
        ranks.current().refuse("A DBN")
        if not (widths := limits.hidden_widths(self.hidden_layer_sizes)):
            raise ValueError("hidden_layer_sizes must have at least one layer.")
        with self._one_fit(X=X, sample_weight=sample_weight):
            self._forget()
            X = inputs.check_features(self, X, reset=True)
            lowest = RBM(**{name: getattr(self, name) for name in (*_PASSED_ON, *limits.COMMON)})
            rate = self.learning_rate or 0.1
            lowest.n_iter = epochs_for(self.n_iter, X.shape[0], self.batch_size)
            lowest.learning_rate = self.learning_rate or lowest_rate(rate, self.visible)
            random = check_random_state(self.random_state)
            self.rbms_: list[RBM] = list(
                train_layers(lowest, widths, X, sample_weight, random, rate)
            )
            self.engine_ = self.rbms_[0].engine_
        return self

    def transform(self, X: Any) -> Any:
        """The top layer's means, with each layer given the means of the one below."""
        layers, checked = self._layers(), inputs.check_features(self, X, reset=False)
        values = layers[0].means(layers[0].coding.dataset(checked), layers[0].machine.hidden)
        for fitted in layers[1:]:
            below = inputs.check_matrix(self, values, fitted.machine.widths[0])
            values = fitted.means(Dataset(below), fitted.machine.hidden)
        return inputs.beside_given(values, checked)

    def inverse_transform(self, X: Any) -> Any:
        """The visible units' means, passed down from values of the top layer."""
        for fitted in reversed(self._layers()):
            hidden = inputs.check_matrix(self, X, fitted.machine.widths[1])
            X = fitted.means(Dataset(hidden), fitted.machine.visible)
        return X

    def reconstruct(self, X: Any) -> Any:
        """`inverse_transform` of `transform`, in the data's units."""
        return self.inverse_transform(self.transform(X))

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the error of `reconstruct`, measured as in `RBM.reconstruction_error`."""
        coding, given = self._layers()[0].coding, dense(inputs.check_features(self, X, reset=False))
        back = inputs.to_host(self.reconstruct(X), "The reconstruction")
        return -coding.total_error(back, given) / given.size

    def sample(
        self,
        n_samples: int = 1,
        steps: int = 1000,
        *,
        mean: bool = False,
        random_state: Seed = None,
    ) -> Array:
        """Runs Gibbs chains in the top RBM for `steps`, and then draws each layer below in turn.

        With `mean`, the lowest layer gives its means instead of draws.
        """
        layers = self._layers()
        lowest, top = layers[0], layers[-1]
        sizes = limits.check_count(n_samples, "n_samples"), limits.check_count(steps, "steps")
        random = check_random_state(self.random_state if random_state is None else random_state)
        _, states = chains.sample(top, *sizes, None, random)
        for fitted in reversed(layers):
            side = fitted.machine.visible
            if mean and fitted is lowest:
                return fitted.means(Dataset(states), side)
            drawn = chains.draw_on_host(
                side.units, fitted.marginals(Dataset(states), side, summed=False), random
            )
            states = drawn.astype(states.dtype)
        return lowest.coding.decode(states)

    def close(self) -> None:
        """Free the GPU memory of every layer. The model can still be used."""
        for rbm in getattr(self, "rbms_", ()):
            rbm.close()

    def _layers(self) -> list[Fitted]:
        """The layers, on this model's device."""
        self._check_fitted()
        here = {"device": self.device, "precision": self.precision}
        layers = [replace(rbm._fitted(), **here) for rbm in self.rbms_]  # type: ignore[arg-type]
        fits = (a.machine.widths[1] == b.machine.widths[0] for a, b in pairwise(layers))
        if not layers or not all(fits):
            raise ValueError("The RBMs in rbms_ do not fit on top of each other.")
        return layers

    def _check_consistent(self) -> None:
        self._layers()

    def _describe(self) -> list[str]:
        return [f"layer {i}: {'; '.join(rbm._describe())}" for i, rbm in enumerate(self.rbms_)]

    def _move(self, device: str) -> None:
        super()._move(device)
        for rbm in self.rbms_:
            rbm._move(device)
