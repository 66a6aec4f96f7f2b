"""`DBNClassifier` and `DBNRegressor`: MLPs that start from the weights of a deep belief network."""

from typing import Any, ClassVar

import numpy as np

from densekit._engines import ranks
from densekit._models import limits
from densekit._models.base import fixed
from densekit._models.dbn.stack import epochs_for, lowest_rate, train_layers
from densekit._models.mlp.classifier import MLPClassifier
from densekit._models.mlp.examples import Examples
from densekit._models.mlp.regressor import MLPRegressor
from densekit._models.mlp.weights import Weights
from densekit._models.rbm import arguments
from densekit._models.rbm.estimator import RBM
from densekit._models.scaling import Summary
from densekit._typing import Seed

_CONSTRAINTS: dict[str, list[Any]] = {
    "pretrain_iter": [limits.WHOLE, None],
    **{
        f"pretrain_{name}": arguments.CONSTRAINTS[name]
        for name in ("learning_rate", "batch_size", "method", "k")
    },
}
_PARAMETERS = """

    Each hidden layer is first trained as an RBM on the one below, with no targets. The lowest has
    Bernoulli visible units if the scaled features lie between 0 and 1, and otherwise Gaussian ones.
    The whole is then fine-tuned as an MLP of logistic units, whose methods and attributes it has.

    Parameters
    ----------
    hidden_layer_sizes : array-like of int, default=(256, 256)
    pretrain_iter : int or None, default=None
        Epochs for each RBM. By default 10, or up to 300 to give a small set 5000 steps.
    pretrain_learning_rate : float, default=0.1
        It falls linearly to zero. Gaussian visible units take a tenth of it.
    pretrain_batch_size, pretrain_method, pretrain_k : default=100, "cd", 1
        As for `RBM`.
    **others
        As for the MLP, and for fine-tuning.
    """


class _Pretrained:
    """The MLP's arguments that a DBN does not offer are fixed here."""

    activation, solver, shuffle, n_models = map(fixed, ("logistic", "adam", True, 1))
    power_t, momentum, nesterovs_momentum, max_fun = map(fixed, (0.5, 0.9, True, 0))
    beta_1, beta_2, epsilon = map(fixed, (0.9, 0.999, 1e-8))

    def _with_spread(self, X: Any, predicted: Any) -> tuple[Any, Any]:
        raise ValueError("return_std=True needs an ensemble, and a DBN is one network.")

    def _pretrain(
        self: Any, weights: Weights, examples: Examples, random: np.random.RandomState
    ) -> None:
        ranks.current().refuse("A DBN")
        data, rate = examples.training, self.pretrain_learning_rate
        if self.pretrain_iter == 0 or len(weights.widths) == 2:
            return
        X, row_weights = examples.unlabelled()
        low, high = Summary.of(X, None).range(data)
        bernoulli = low >= 0 and high <= 1 + 1e-6 and self.scaling != "standard"
        visible = "bernoulli" if bernoulli else "gaussian"
        lowest = RBM(
            visible=visible,
            scaling=self.scaling if bernoulli else None,
            method=self.pretrain_method,
            k=self.pretrain_k,
            n_iter=epochs_for(self.pretrain_iter, X.shape[0], self.pretrain_batch_size),
            batch_size=self.pretrain_batch_size,
            learning_rate=lowest_rate(rate, visible),
            schedule="linear",
            **{name: getattr(self, name) for name in ("verbose", "device", "precision")},
            max_data_memory=self.max_data_memory,
        )
        layers = train_layers(lowest, weights.widths[1:-1], X, row_weights, random, rate)
        for depth, rbm in enumerate(layers):
            coefs, intercepts = rbm.components_.T.astype(np.float64), rbm.intercept_hidden_
            if depth == 0:  # from the RBM's scaling of the features to the network's
                mean, scale = _scaling(rbm)
                our_mean, our_scale = _scaling(self)
                intercepts = intercepts + ((our_mean - mean) / scale) @ coefs
                coefs *= (our_scale / scale)[:, None]
            weights.coefs[depth][:], weights.intercepts[depth][:] = coefs, intercepts


def _scaling(model: Any) -> tuple[Any, Any]:
    if model.feature_scale_ is None:
        return np.zeros(model.n_features_in_), np.ones(model.n_features_in_)
    return model.feature_mean_, model.feature_scale_


class DBNClassifier(_Pretrained, MLPClassifier):
    __doc__ = "A deep belief network, fine-tuned for classification." + _PARAMETERS
    __module__ = "densekit"  # pickles name it, and must outlive this file's path

    def __init__(
        self,
        hidden_layer_sizes: Any = (256, 256),
        *,
        pretrain_iter: int | None = None,
        pretrain_learning_rate: float = 0.1,
        pretrain_batch_size: int = 100,
        pretrain_method: str = "cd",
        pretrain_k: int = 1,
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        max_iter: int = 200,
        tol: float = 1e-4,
        n_iter_no_change: float = 10,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        monitor: str = "score",
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        weight_decay: float = 0.0,
        max_norm: float | None = None,
        scaling: str | None = None,
        class_weight: dict[Any, float] | str | None = None,
        label_smoothing: float = 0.0,
        warm_start: bool = False,
        verbose: bool | int = False,
        random_state: Seed = None,
        device: str = "auto",
        precision: str = "auto",
        max_data_memory: float | None = None,
    ) -> None:
        self._keep_arguments(locals())

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = (
        MLPClassifier._parameter_constraints | _CONSTRAINTS
    )


class DBNRegressor(_Pretrained, MLPRegressor):
    __doc__ = "A deep belief network, fine-tuned for regression." + _PARAMETERS
    __module__ = "densekit"  # pickles name it, and must outlive this file's path

    def __init__(
        self,
        hidden_layer_sizes: Any = (256, 256),
        *,
        pretrain_iter: int | None = None,
        pretrain_learning_rate: float = 0.1,
        pretrain_batch_size: int = 100,
        pretrain_method: str = "cd",
        pretrain_k: int = 1,
        loss: str = "squared_error",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        max_iter: int = 200,
        tol: float = 1e-4,
        n_iter_no_change: float = 10,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        monitor: str = "score",
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        weight_decay: float = 0.0,
        max_norm: float | None = None,
        scaling: str | None = None,
        warm_start: bool = False,
        verbose: bool | int = False,
        random_state: Seed = None,
        device: str = "auto",
        precision: str = "auto",
        max_data_memory: float | None = None,
    ) -> None:
        self._keep_arguments(locals())

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = (
        MLPRegressor._parameter_constraints | _CONSTRAINTS
    )
