"""`TabularClassifier` and `TabularRegressor`."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d

from densekit._engines import ranks
from densekit._io.limits import MOST_CLASSES
from densekit._models.mlp.ensemble import spread
from densekit._models.scaling import fit_scaling
from densekit._models.tabular.base import BaseTabular
from densekit._typing import Array

_DOC = """

    It works out what each column is, leaves out identifiers and free text, expands dates, embeds
    categories and numbers, and trains an ensemble. All of that is learnt from the training rows
    alone. To predict, columns are matched by name, in any order and letter case.

    Parameters
    ----------
    hidden_layer_sizes : array-like of int, default=(256, 256, 256)
    activation : str, default="relu"
        Any that `MLPClassifier` takes.
    n_models : int, default=8
        The members. Each holds out an eighth of the rows, and keeps its best epoch on them.
    max_iter, batch_size : int or None, default=None
        The epochs, and the rows in a step. By default they follow from the number of rows.
    learning_rate_init : float, default=0.003
        Adam's first rate. It falls to zero on a cosine.
    dropout : float, default=0.15
    weight_decay : float, default=0.05
    column_kinds : dict or None, default=None
        "number", "category", "date" or "ignore", for columns whose kind should not be inferred.
    verbose : bool, default=False
        Whether to print a line for each epoch.
    random_state : int, RandomState or None, default=None
    device : {"auto", "cpu", "cuda", "cuda:N", "reference"}, default="auto"
    precision : {"auto", "float64", "float32", "tf32", "bf16"}, default="auto"
        "auto" is float32 on the CPU, and TF32 on a GPU.
    max_data_memory : int or None, default=None
        The most bytes of training data to hold at once. Larger data streams, in shuffled blocks.

    Attributes
    ----------
    column_kinds_ : dict
        Each column's kind: one of those above, or "identifier", "text" or "constant".
    notes_ : list of str
        Which columns were left out, and why.
    loss_curves_, validation_scores_ : list of list of float
        For each member, each epoch's training loss and its score on the rows that it held out.
    best_epochs_ : list of int
        The epoch that each member kept, from 1.
    n_iter_, n_features_in_, feature_names_in_, engine_
        As for `MLPClassifier`. So is a classifier's `classes_`.
    """


class TabularClassifier(ClassifierMixin, BaseTabular):
    __doc__ = "A classifier for a table as it is, with defaults that need no tuning." + _DOC
    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _loss = "softmax"

    def _learn_targets(self, y: Array, weights: Array | None) -> Array:
        y = column_or_1d(y)
        check_classification_targets(y)
        own, labels = np.unique(y, return_inverse=True)
        self.classes_ = np.unique(ranks.current().joined(own))
        if len(self.classes_) < 2:
            raise ValueError(f"y has only one class, {self.classes_.tolist()[0]!r}.")
        if len(self.classes_) > MOST_CLASSES:
            raise ValueError(
                f"y has {len(self.classes_):,} classes, but the most is {MOST_CLASSES:,}."
            )
        return np.searchsorted(self.classes_, own).astype(np.int32)[labels]

    @property
    def _outputs(self) -> int:
        return len(self.classes_)

    def predict(self, X: Any) -> Array:
        """The most likely class of each row."""
        chances = spread(self._each_member(X))[0]
        return self.classes_[chances.argmax(axis=1)]

    def predict_proba(self, X: Any, *, return_std: bool = False) -> Any:
        """The members' mean probability of each class, and if asked their standard deviation."""
        mean, std = spread(self._each_member(X))
        mean /= mean.sum(axis=1, keepdims=True)  # to 1 within float64's rounding
        return (mean, std) if return_std else mean


class TabularRegressor(RegressorMixin, BaseTabular):
    __doc__ = "A regressor for a table as it is, with defaults that need no tuning." + _DOC
    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _loss = "squared"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _learn_targets(self, y: Array, weights: Array | None) -> Array:
        if y.dtype.kind in "mM":
            raise ValueError("y holds dates or durations. Convert it to numbers, such as days.")
        y = check_array(y.reshape(len(y), -1), dtype=np.float64, input_name="y")
        if weights is not None:  # so that a row with no weight sets neither the unit nor the range
            y = np.where(weights[:, None] > 0, y, y[weights.argmax()])
        ends = ranks.current().joined(np.stack([y.min(axis=0), y.max(axis=0)]))
        unit = np.maximum(np.abs(ends).max(axis=0), 1e-300)  # so that no square overflows
        mean, scale = fit_scaling(
            "standard", y / unit, np.ones(len(y)) if weights is None else weights
        )
        self._target = np.stack([mean * unit, scale * unit, ends.min(axis=0), ends.max(axis=0)])
        return ((y / unit - mean) / scale).astype(np.float32)

    @property
    def _outputs(self) -> int:
        return int(self._target.shape[1])

    def predict(self, X: Any, *, return_std: bool = False) -> Any:
        """The members' mean, within the training targets' range; and if asked their deviation."""
        mean, std = spread(self._each_member(X))
        centre, scale, low, high = self._target
        results = np.clip(mean * scale + centre, low, high), std * scale
        mean, std = (part[:, 0] if self._outputs == 1 else part for part in results)
        return (mean, std) if return_std else mean
