"""`MLPClassifier`."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from densekit._engines import ranks
from densekit._math.losses import LogisticLoss, SoftmaxLoss
from densekit._models import inputs
from densekit._models.limits import FRACTION
from densekit._models.mlp import arguments
from densekit._models.mlp.base import BaseMLP, is_stochastic
from densekit._models.mlp.examples import class_indices
from densekit._typing import Array, Seed


class MLPClassifier(ClassifierMixin, BaseMLP):
    """A multi-layer perceptron for binary, multiclass and multilabel classification.

    It takes the place of scikit-learn's class of this name, and minimises the cross-entropy.

    Parameters
    ----------
    <PARAMETERS>
    class_weight : dict, "balanced" or None, default=None
        A weight for each class, by label. "balanced" gives all classes the same total weight.
    label_smoothing : float, default=0.0
        The share of each target that is spread evenly over the classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the columns of `predict_proba`.
    <ATTRIBUTES>

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from densekit import MLPClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = MLPClassifier(scaling="max", learning_rate="cosine", random_state=0).fit(X, y)
    >>> model.predict(X[:4])
    array([0, 1, 2, 3])
    """

    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **arguments.CONSTRAINTS,
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "label_smoothing": [FRACTION],
    }
    _stored: ClassVar[dict[str, str]] = {**BaseMLP._stored, "classes": "classes_"}
    loss = "log_loss"

    def __init__(
        self,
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
        class_weight: dict[Any, float] | str | None = None,
        label_smoothing: float = 0.0,
        n_models: int = 1,
        device: str = "auto",
        precision: str = "auto",
        max_data_memory: float | None = None,
    ) -> None:
        self._keep_arguments(locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one more epoch, going on from the optimizer's state.

        `classes` lists every label that any call will bring. The first call needs it.
        """
        with self._one_fit(incremental=True):
            known = getattr(self, "classes_", None)
            if classes is not None:
                self.classes_: Array = unique_labels(inputs.to_host(classes, "classes"))
                if known is not None and not np.array_equal(known, self.classes_):
                    raise ValueError(
                        f"`classes={classes!r}` is not the same as on last call to partial_fit, "
                        f"was: {known!r}"
                    )
            elif known is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            return self._train((X, y, sample_weight), incremental=True)

    def predict(self, X: Any) -> Any:
        """The most likely class of each row or, if multilabel, 0 or 1 for each label."""
        self._check_fitted()
        return self._run(X, self._last_layer, self._labels)

    def predict_proba(self, X: Any, *, return_std: bool = False) -> Any:
        """The probability of each class, shape (n_samples, n_classes).

        With `return_std`, an ensemble also gives the standard deviation among its members.
        """
        self._check_fitted()
        if return_std:
            return self._with_spread(X, self._chances)
        return self._run(X, self._last_layer, self._chances) if self._is_binary else self._run(X)

    def _chances(self, scores: Array) -> Array:
        return self._from_scores(_both_signs(scores) if self._is_binary else scores, None, False)

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`, which stays finite where that rounds to 0."""
        probabilities = self.predict_proba(X)
        result = np.array(inputs.to_host(probabilities, "The prediction"))
        lost = result < np.finfo(result.dtype).tiny
        np.log(result, out=result, where=~lost)
        if lost.any():
            scores = inputs.to_host(self._run(X, self._last_layer), "The prediction")
            loss: SoftmaxLoss | LogisticLoss
            loss = SoftmaxLoss() if self.out_activation_ == "softmax" else LogisticLoss()
            result[lost] = loss.log_mean(_both_signs(scores) if self._is_binary else scores)[lost]
        return inputs.placed_like(result, probabilities)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that `predict` gets wholly right."""
        from sklearn.metrics import accuracy_score  # slow to import

        return self._score(accuracy_score, X, y, sample_weight)

    def _labels(self, scores: Array) -> Array:
        if np.isnan(scores).any():
            raise ValueError(
                "The model overflowed on these rows. Are they scaled like its training data?"
            )
        if self.out_activation_ == "softmax":
            return self.classes_[scores.argmax(axis=1)]
        chosen = (scores > 0).astype(np.int64)
        return self.classes_.take(chosen[:, 0], mode="clip") if self._is_binary else chosen

    def _learn_targets(self, y: Any, *, first: bool, incremental: bool) -> None:
        kind = type_of_target(y, input_name="y", raise_unknown=True)
        if "multioutput" in kind:
            raise ValueError(
                f"Multioutput target data is not supported with label binarization: y is {kind}, "
                "but must be one column of labels or a matrix of 0 and 1."
            )
        found = np.unique(ranks.current().joined(unique_labels(y)))
        if first and (not incremental or y.ndim == 2):
            self.classes_ = found
        elif not incremental and set(found) != set(self.classes_):
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes_}, `y` has {found}"
            )
        if first:
            count = len(self.classes_)
            self.out_activation_ = "softmax" if y.ndim == 1 and count > 2 else "logistic"
            self.n_outputs_ = count if y.ndim == 2 or count > 2 else 1

    def _encode(self, y: Any, name: str) -> Array:
        multilabel = self.out_activation_ == "logistic" and self.n_outputs_ > 1
        if y.shape[1:] != ((self.n_outputs_,) if multilabel else ()):
            wanted = f"{self.n_outputs_} columns of 0 and 1" if multilabel else "one label a row"
            raise ValueError(f"`{name}` has the shape {y.shape}, but the model takes {wanted}.")
        if multilabel:
            return y != 0
        found, inverse = np.unique(y, return_inverse=True)
        places = {label: place for place, label in enumerate(self.classes_.tolist())}
        if not places.keys() >= set(found.tolist()):
            raise ValueError(
                f"`{name}` has classes not in `self.classes_`. `self.classes_` has "
                f"{self.classes_}. '{name}' has {found}."
            )
        labels = np.array([places[label] for label in found.tolist()], np.int32)[inverse]
        return labels if self.out_activation_ == "softmax" else labels[:, None]

    def _class_weights(self, y: Array, weights: Array | None, *, incremental: bool) -> Array | None:
        if self.class_weight is None:
            return None
        if y.ndim == 2 and y.shape[1] > 1:
            raise ValueError(
                "class_weight does not apply to multilabel targets. Use sample_weight."
            )
        if self.class_weight == "balanced":
            if incremental:
                raise ValueError(
                    'class_weight="balanced" cannot be estimated from one call of partial_fit. '
                    "Pass a dict, for example from sklearn.utils.compute_class_weight."
                )
            totals = ranks.current().summed(
                np.bincount(class_indices(y), weights, len(self.classes_))
            )
            share = totals.sum() / np.count_nonzero(totals)
            return np.divide(share, totals, out=np.zeros(len(totals)), where=totals > 0)
        result = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_)
        if not (np.isfinite(result) & (result >= 0)).all():
            raise ValueError(
                f"class_weight must be finite and not negative, got {self.class_weight}."
            )
        return result


def _both_signs(scores: Array) -> Array:
    """The logistic scores of both classes, from that of the second."""
    return np.concatenate([-scores, scores], axis=1)
