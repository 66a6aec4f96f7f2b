"""Fast training of dense networks and Boltzmann machines, on a GPU or a CPU."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from densekit import nn, ops
    from densekit._engines.base import DeviceError
    from densekit._io.datasets import DataSplit, load_dataset
    from densekit._io.tables.reading import read_table
    from densekit._models.dbn.stack import DBN
    from densekit._models.dbn.tuned import DBNClassifier, DBNRegressor
    from densekit._models.export.entry import to_onnx
    from densekit._models.mlp.classifier import MLPClassifier
    from densekit._models.mlp.regressor import MLPRegressor
    from densekit._models.persistence import load, save
    from densekit._models.rbm.bernoulli import BernoulliRBM
    from densekit._models.rbm.estimator import RBM
    from densekit._models.rbm.partition import LogPartition
    from densekit._models.recommender.estimator import RBMRecommender
    from densekit._models.search.searches import GridSearchCV, RandomizedSearchCV
    from densekit._models.search.validation import cross_val_score, cross_validate
    from densekit._models.tabular.estimators import TabularClassifier, TabularRegressor
    from densekit._training.checkpoints import Checkpoint
    from densekit._training.parallel import DataParallel

__all__ = [
    "DBN",
    "RBM",
    "BernoulliRBM",
    "Checkpoint",
    "DBNClassifier",
    "DBNRegressor",
    "DataParallel",
    "DataSplit",
    "DeviceError",
    "GridSearchCV",
    "LogPartition",
    "MLPClassifier",
    "MLPRegressor",
    "RBMRecommender",
    "RandomizedSearchCV",
    "TabularClassifier",
    "TabularRegressor",
    "cross_val_score",
    "cross_validate",
    "load",
    "load_dataset",
    "nn",
    "ops",
    "read_table",
    "save",
    "to_onnx",
]
__version__ = "0.1.0"

# scikit-learn takes a second to import, which `densekit --help` should not wait for.
_HOMES = {
    "BernoulliRBM": "_models.rbm.bernoulli",
    "DBN": "_models.dbn.stack",
    "DBNClassifier": "_models.dbn.tuned",
    "DBNRegressor": "_models.dbn.tuned",
    "LogPartition": "_models.rbm.partition",
    "RBM": "_models.rbm.estimator",
    "RBMRecommender": "_models.recommender.estimator",
    "DataSplit": "_io.datasets",
    "DeviceError": "_engines.base",
    "MLPClassifier": "_models.mlp.classifier",
    "MLPRegressor": "_models.mlp.regressor",
    "GridSearchCV": "_models.search.searches",
    "RandomizedSearchCV": "_models.search.searches",
    "TabularClassifier": "_models.tabular.estimators",
    "TabularRegressor": "_models.tabular.estimators",
    "Checkpoint": "_training.checkpoints",
    "DataParallel": "_training.parallel",
    "cross_val_score": "_models.search.validation",
    "cross_validate": "_models.search.validation",
    "load": "_models.persistence",
    "load_dataset": "_io.datasets",
    "read_table": "_io.tables.reading",
    "save": "_models.persistence",
    "to_onnx": "_models.export.entry",
}


def __getattr__(name: str) -> object:
    if name in ("nn", "ops"):
        return _import_module(f"densekit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'densekit' has no attribute {name!r}")
    globals()[name] = value = getattr(_import_module(f"densekit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
