"""A fitted MLP's weights, and the passes of data through them or through an ensemble's."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from densekit._math.losses import LOSSES
from densekit._models import inputs
from densekit._models.base import Model
from densekit._models.devices import choose_engine
from densekit._models.mlp import ensemble
from densekit._models.mlp.weights import Weights, mlp_network
from densekit._models.scaling import learnt_scaling
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import Dataset, DeviceArray, Order
from densekit._plan.network import Network
from densekit._typing import Array

_LOSS_OF_OUTPUT = {loss.out_activation: name for name, loss in LOSSES.items()}
Finish = Callable[[Array], Array]


class Predicting(Model):
    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_") or self._is_ensemble

    @property
    def _is_ensemble(self) -> bool:
        return "estimators_" in vars(self)

    @property
    def _members(self) -> list[Any]:
        return self.estimators_ if self._is_ensemble else [self]

    @property
    def _last_layer(self) -> int:
        return len(self._members[0].coefs_) - 1

    def _weights(self) -> Weights:
        shown: Weights | None = vars(self).get("_shown")
        if shown is not None and shown.is_shown_by(self.coefs_, self.intercepts_):
            return shown
        return Weights.collect(self.coefs_, self.intercepts_)

    def _show(self, weights: Weights) -> None:
        self._shown = weights
        self.coefs_: list[Array] = list(weights.coefs)
        self.intercepts_: list[Array] = list(weights.intercepts)

    def _network(self, widths: tuple[int, ...]) -> Network:
        return mlp_network(widths, self.activation, _LOSS_OF_OUTPUT[self.out_activation_])

    def _dataset(
        self, X: Any, width: int, y: Array | None = None, weights: Array | None = None
    ) -> Dataset:
        """Rows with the model's scaling. Engines trust the shapes that are checked here."""
        if X.shape[1] != width:
            raise ValueError(f"X has {X.shape[1]} features, but coefs_[0] has {width} rows.")
        if (learnt := learnt_scaling(self, width)) is None:
            return Dataset(X, y, weights)
        return Dataset(X, y, weights, learnt[0], 1 / learnt[1])

    def _run(
        self, X: Any, layer: int | None = None, finish: Finish | None = None, *, flat: bool = False
    ) -> Any:
        """A layer's output or else the prediction, passed through `finish`, on the device of X.

        If `flat`, a single column becomes a vector.
        """
        if self._is_ensemble and layer not in (None, self._last_layer):
            return inputs.placed_like(np.hstack(list(ensemble.outputs(self, X, layer))), X)
        if self._is_ensemble:
            result = self._from_scores(ensemble.mean_scores(self, X), layer, flat)
        elif (known := self._answer(X)) is not None and layer in (None, self._last_layer):
            result = self._from_scores(known, layer, flat)
        else:
            checked = inputs.check_features(self, X, reset=False, defer=finish is None)
            result = self._computed(checked, layer, self, flat=flat, in_place=finish is None)
            if not isinstance(checked, DeviceArray) or not isinstance(result, np.ndarray):
                return finish(result) if finish else result
        result = finish(result) if finish else result
        return inputs.placed_like(result, X) if result.dtype.kind in "biuf" else result

    def _answer(self, X: Any) -> Array | None:
        """The raw scores of X, if they were made in the batch that trained the model."""
        answers = vars(self).get("_answers", ())
        return next((scores.astype(dtype) for asked, scores, dtype in answers if asked is X), None)

    def _drop_answers(self) -> None:
        for member in self._members:
            Model._drop_answers(member)

    def _from_scores(self, scores: Array, layer: int | None, flat: bool) -> Array:
        if layer is None:
            with np.errstate(all="ignore"):
                scores = LOSSES[_LOSS_OF_OUTPUT[self.out_activation_]].mean(scores)
        return scores[:, 0] if flat and scores.shape[1] == 1 else scores

    def _computed(
        self, X: Any, layer: int | None, runner: Any, *, flat: bool = False, in_place: bool = False
    ) -> Any:
        """For checked features, on the engine of `runner`.

        If `in_place`, a GPU may keep it, and that GPU's rows need not be known to be finite.
        """
        weights = self._weights()
        network, data = self._network(weights.widths), self._dataset(X, weights.widths[0])
        dtype = np.promote_types(weights.flat.dtype, X.dtype)
        flops = 2.0 * len(data) * network.size * len(runner._members)
        choice = choose_engine(runner, X, runner.precision, dtype, flops, predicting=True)
        lent = runner._keeper.predicting(network, weights.flat, *choice, keeps=runner is self)
        with lent as (engine, amend):
            batch = engine.prediction_batch(len(data) * isinstance(X, DeviceArray))
            plan = prediction_plan(network, batch, layer)
            width, order = plan.output.width, Order(len(data))
            shape = (len(data),) if flat and width == 1 else (len(data), width)
            unchecked, export = isinstance(X, DeviceArray) and in_place, None
            if unchecked and engine.dtype == dtype:
                pointer, export = X.allocate_like(shape, dtype)
                unchecked = not engine.forward_into(pointer, plan, data, order, amend=amend)
            else:
                amend()
                result = engine.forward(plan, data, order)
        if unchecked:
            inputs.require_finite(X)
        if export:
            return export()
        result = result.astype(dtype, copy=False).reshape(shape)
        if layer is None and network.loss == "softmax" and engine.dtype != dtype:
            result /= result.sum(axis=1, keepdims=True)  # to 1 within the wider type's rounding
        return result

    def _with_spread(self, X: Any, predicted: Finish) -> tuple[Any, Any]:
        """The mean and the deviation of what each member's raw scores predict."""
        if not self._is_ensemble:
            raise ValueError("return_std=True needs an ensemble. Fit with n_models of 2 or more.")
        mean, std = ensemble.spread(map(predicted, ensemble.outputs(self, X, self._last_layer)))
        return inputs.placed_like(mean, X), inputs.placed_like(std, X)

    def hidden_outputs(self, X: Any, layer: int = -1) -> Any:
        """The outputs of one hidden layer, as features for another model.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix or GPU array of shape (n_samples, n_features)
        layer : int, default=-1
            Which hidden layer, from 0. Negative numbers count from the last.

        Returns
        -------
        array of shape (n_samples, that layer's width)
            An ensemble gives its members' outputs side by side.
        """
        self._check_fitted()
        count = self._last_layer
        if not isinstance(layer, Integral) or not -count <= int(layer) < count:
            raise ValueError(
                f"layer={layer!r} does not exist: the model has {count} hidden layers."
            )
        return self._run(X, int(layer) % count)

    def _score(self, metric: Callable[..., float], X: Any, y: Any, sample_weight: Any) -> float:
        y, weights = inputs.to_host(y, "y"), inputs.to_host(sample_weight, "sample_weight")
        predicted = inputs.to_host(self.predict(X), "The prediction")
        return float(metric(y, predicted, sample_weight=weights))
