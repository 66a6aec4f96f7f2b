"""`GridSearchCV` and `RandomizedSearchCV`."""

from collections.abc import Iterable

from sklearn import model_selection

from densekit._models.search.base import BatchedSearch
from densekit._models.search.candidates import Setting


class GridSearchCV(BatchedSearch, model_selection.GridSearchCV):
    """Cross-validate every combination of some parameters, training the models together.

    It takes the place of scikit-learn's class of this name, and gives the same results. densekit's
    MLPs, RBMs and tabular models are batched, even in a pipeline. scikit-learn fits all others.

    Parameters
    ----------
    estimator : estimator
        The model or pipeline to tune. It is not changed.
    param_grid : dict or list of dicts
        The values to try for each parameter, by its name. A list holds several grids.
    scoring : str, callable, list, tuple or dict, default=None
        One scorer or several. None is the estimator's `score`.
    n_jobs : int, default=None
        The most CPU threads to use, counted as joblib does. None is all that threadpoolctl allows.
    refit : bool, str or callable, default=True
        Whether to fit the best candidate on all rows. With several scorers, the name of the one
        that decides. A function is given `cv_results_`, and returns the index of its choice.
    cv : int, splitter or iterable of (train, test), default=None
        The folds. None is five, stratified for a classifier.
    verbose : int, default=0
        1 prints the number of fits, 2 a line for each, and 3 their scores too.
    pre_dispatch : int or str, default="2*n_jobs"
        Applies only to the fits that scikit-learn runs.
    error_score : float or "raise", default=np.nan
        The score of a fit that fails, or "raise" to end the search with its error.
    return_train_score : bool, default=False
        Whether to score the training rows too.

    Attributes
    ----------
    cv_results_ : dict of arrays
        Each candidate's parameters, scores, rank and times. A fit's time is its share of its batch.
    best_estimator_, best_params_, best_score_, best_index_
        The chosen candidate. `best_estimator_` needs `refit`.
    scorer_, multimetric_, n_splits_, refit_time_, classes_, n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from densekit import GridSearchCV, MLPClassifier
    >>> model = MLPClassifier((16,), solver="lbfgs", scaling="standard", random_state=0)
    >>> GridSearchCV(model, {"alpha": [1.0, 100.0]}).fit(*load_iris(return_X_y=True)).best_params_
    {'alpha': 1.0}
    """

    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _original, _space = model_selection.GridSearchCV, "param_grid"

    def _settings(self) -> Iterable[Setting]:
        return model_selection.ParameterGrid(self.param_grid)


class RandomizedSearchCV(BatchedSearch, model_selection.RandomizedSearchCV):
    """Cross-validate random draws of some parameters, training the models together.

    It takes the place of scikit-learn's class of this name, and gives the same results. densekit's
    MLPs, RBMs and tabular models are batched, even in a pipeline. scikit-learn fits all others.

    Parameters
    ----------
    estimator : estimator
        The model or pipeline to tune. It is not changed.
    param_distributions : dict or list of dicts
        For each parameter, by its name, a list of values or a distribution with `rvs`. From a
        list of dicts, each candidate first draws one dict.
    n_iter : int, default=10
        The number of candidates.
    scoring : str, callable, list, tuple or dict, default=None
        One scorer or several. None is the estimator's `score`.
    n_jobs : int, default=None
        The most CPU threads to use, counted as joblib does. None is all that threadpoolctl allows.
    refit : bool, str or callable, default=True
        Whether to fit the best candidate on all rows. With several scorers, the name of the one
        that decides. A function is given `cv_results_`, and returns the index of its choice.
    cv : int, splitter or iterable of (train, test), default=None
        The folds. None is five, stratified for a classifier.
    verbose : int, default=0
        1 prints the number of fits, 2 a line for each, and 3 their scores too.
    pre_dispatch : int or str, default="2*n_jobs"
        Applies only to the fits that scikit-learn runs.
    random_state : int, RandomState or None, default=None
        Seeds the draws of the candidates, not their training.
    error_score : float or "raise", default=np.nan
        The score of a fit that fails, or "raise" to end the search with its error.
    return_train_score : bool, default=False
        Whether to score the training rows too.

    Attributes
    ----------
    cv_results_ : dict of arrays
        Each candidate's parameters, scores, rank and times. A fit's time is its share of its batch.
    best_estimator_, best_params_, best_score_, best_index_
        The chosen candidate. `best_estimator_` needs `refit`.
    scorer_, multimetric_, n_splits_, refit_time_, classes_, n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    __module__ = "densekit"  # pickles name it, and must outlive this file's path
    _original, _space = model_selection.RandomizedSearchCV, "param_distributions"

    def _settings(self) -> Iterable[Setting]:
        return model_selection.ParameterSampler(
            self.param_distributions, self.n_iter, random_state=self.random_state
        )
