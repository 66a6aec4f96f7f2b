"""`MLPRegressor`."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array

from densekit._models.mlp import arguments
from densekit._models.mlp.base import BaseMLP, is_stochastic
from densekit._typing import Array, Seed


class MLPRegressor(RegressorMixin, BaseMLP):
    """A multi-layer perceptron for regression, with one output or several.

    It takes the place of scikit-learn's class of this name.

    Parameters
    ----------
    loss : {"squared_error", "poisson"}, default="squared_error"
        Half the squared error, or half the Poisson deviance of an exponential output.
    <PARAMETERS>

    Attributes
    ----------
    <ATTRIBUTES>

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> from densekit import MLPRegressor
    >>> X, y = make_regression(n_samples=2000, n_features=5, random_state=0)
    >>> model = MLPRegressor(scaling="standard", random_state=0).fit(X, y)
    >>> round(model.score(X, y), 2)
    1.0
    """

    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **arguments.CONSTRAINTS,
        "loss": [StrOptions({"squared_error", "poisson"})],
    }

    def __init__(
        self,
        loss: str = "squared_error",
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Seed = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        weight_decay: float = 0.0,
        max_norm: float | None = None,
        monitor: str = "score",
        scaling: str | None = None,
        n_models: int = 1,
        device: str = "auto",
        precision: str = "auto",
        max_data_memory: float | None = None,
    ) -> None:
        self._keep_arguments(locals())

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch, going on from the optimizer's state."""
        return self._train((X, y, sample_weight), incremental=True)

    def predict(self, X: Any, *, return_std: bool = False) -> Any:
        """The predictions, shape (n_samples,) or, with several outputs, (n_samples, n_outputs).

        With `return_std`, an ensemble also gives the standard deviation among its members.
        """
        self._check_fitted()
        if return_std:
            return self._with_spread(X, lambda scores: self._from_scores(scores, None, True))
        return self._run(X, flat=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R², of `predict`."""
        return self._score(r2_score, X, y, sample_weight)

    def _learn_targets(self, y: Any, *, first: bool, incremental: bool) -> None:
        output = "exp" if self.loss == "poisson" else "identity"
        if first:
            self.out_activation_, self.n_outputs_ = output, y.shape[1] if y.ndim == 2 else 1
        elif output != self.out_activation_:
            raise ValueError(
                "loss has changed since the model was fitted. Fit it with warm_start=False."
            )

    def _encode(self, y: Any, name: str) -> Array:
        y = check_array(y.reshape(len(y), -1), dtype=(np.float64, np.float32), input_name=name)
        if y.shape[1] != self.n_outputs_:
            raise ValueError(
                f"`{name}` has {y.shape[1]} outputs, but the model has {self.n_outputs_}."
            )
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(
                f'loss="poisson" needs targets that are not negative, but `{name}` has {y.min()}.'
            )
        return y
