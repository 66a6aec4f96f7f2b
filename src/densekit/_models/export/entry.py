"""`to_onnx`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from densekit import __version__
from densekit._io import onnx_file
from densekit._models.dbn.stack import DBN
from densekit._models.export.estimators import add_machines, add_mlp
from densekit._models.export.sequential import add_sequential
from densekit._models.mlp.base import BaseMLP
from densekit._models.rbm.base import BaseRBM
from densekit._models.sequential.model import Sequential

EXPORTABLE = (Sequential, BaseMLP, BaseRBM, DBN)


def to_onnx(
    model: Any, path: str | os.PathLike[str], *, mask: bool = False, dtype: Any = "float32"
) -> None:
    """Write a fitted model as an ONNX file. This needs the `onnx` extra.

    A file already at `path` is replaced only once the new one is whole, and never if it is a
    model that `save` wrote.

    Parameters
    ----------
    model : Sequential, or an MLP, RBM or DBN estimator
        A `Sequential` maps `input` to `output`. A classifier maps `X` to `label` and
        `probabilities`, and any other estimator to `variable`, its `predict` or `transform`.
    path : str or path
    mask : bool, default=False
        Give a `Sequential` a second input, `mask`: booleans of shape (batch, steps).
    dtype : {"float32", "float64"}, default="float32"
        The type of the graph's real inputs, weights and outputs.
    """
    if not isinstance(model, EXPORTABLE):
        raise TypeError(refusal(model))
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}.')
    if not isinstance(mask, bool | np.bool_):
        raise TypeError("mask must be True or False. The mask itself is an input of the graph.")
    graph = onnx_file.Graph(type(model).__name__, np.dtype(dtype))
    if isinstance(model, Sequential):
        add_sequential(graph, model, mask=bool(mask))
    elif mask:
        raise ValueError(f"Only a Sequential takes a mask, and the model is {graph.name}.")
    else:
        model._check_fitted()
        model._validate_params()
        if isinstance(model, BaseMLP):
            add_mlp(graph, model)
        else:
            add_machines(graph, model._layers() if isinstance(model, DBN) else [model._fitted()])
        names = getattr(model, "feature_names_in_", getattr(model, "_notes", {}).get("columns"))
        if names is not None:
            graph.metadata["feature_names"] = list(names)
    onnx_file.write(Path(path), graph, __version__)


def refusal(model: Any) -> str:
    return (
        f"{type(model).__name__} cannot be exported to ONNX. Only densekit's own Sequential, "
        "MLPClassifier, MLPRegressor, RBM, BernoulliRBM, DBN, DBNClassifier and DBNRegressor can."
    )
