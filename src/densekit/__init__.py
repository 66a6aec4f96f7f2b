"""Fast training of fully connected networks, on fused CUDA kernels or a native CPU engine."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from densekit._engines.base import DeviceError
    from densekit._io.datasets import DataSplit, load_dataset
    from densekit._models.mlp.classifier import MLPClassifier
    from densekit._models.mlp.regressor import MLPRegressor
    from densekit._models.persistence import load, save

__all__ = [
    "DataSplit",
    "DeviceError",
    "MLPClassifier",
    "MLPRegressor",
    "load",
    "load_dataset",
    "save",
]
__version__ = "0.1.0"

# scikit-learn takes a second to import, which `densekit --help` should not wait for.
_HOMES = {
    "DataSplit": "_io.datasets",
    "DeviceError": "_engines.base",
    "MLPClassifier": "_models.mlp.classifier",
    "MLPRegressor": "_models.mlp.regressor",
    "load": "_models.persistence",
    "load_dataset": "_io.datasets",
    "save": "_models.persistence",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'densekit' has no attribute {name!r}")
    globals()[name] = value = getattr(_import_module(f"densekit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
