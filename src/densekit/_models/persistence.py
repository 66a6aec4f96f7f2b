"""`save` and `load`, and the registry of the classes that a file may name."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from densekit import __version__
from densekit._engines import ranks, select
from densekit._io import model_file
from densekit._models.base import Model
from densekit._models.dbn.stack import DBN
from densekit._models.dbn.tuned import DBNClassifier, DBNRegressor
from densekit._models.mlp.classifier import MLPClassifier
from densekit._models.mlp.regressor import MLPRegressor
from densekit._models.rbm.bernoulli import BernoulliRBM
from densekit._models.rbm.estimator import RBM
from densekit._models.recommender.estimator import RBMRecommender
from densekit._models.sequential import storing
from densekit._models.sequential.model import Sequential
from densekit._models.tabular.estimators import TabularClassifier, TabularRegressor
from densekit._training import checkpoints

_KINDS: dict[str, type[Model]] = {
    kind.__name__: kind
    for kind in (
        *(MLPClassifier, MLPRegressor, RBM, BernoulliRBM),
        *(DBN, DBNClassifier, DBNRegressor, RBMRecommender),
        *(TabularClassifier, TabularRegressor),
    )
}


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model, with its optimizer's state, to one safetensors file.

    A file already at `path` is replaced only once the new one is whole. Under `DataParallel`,
    only rank 0 writes.
    """
    save_with_notes(model, Path(path), getattr(model, "_notes", {}))


def load(path: str | os.PathLike[str], *, device: str | None = None) -> Any:
    """Read a model that `save` wrote. No code in the file is ever run.

    Parameters
    ----------
    path : str or path
    device : str, optional
        Where the model should run. By default it keeps its device, and moves to "cpu" if that is
        a GPU that this machine lacks.
    """
    path = Path(path)
    document = model_file.read(path)
    if document.get("kind") == checkpoints.KIND:
        raise ValueError(
            f"{path} is a checkpoint, not a model. Run its fit again with --resume "
            "(resume=True in Python), and save the result."
        )
    if str(document.get("kind")) not in (*_KINDS, "Sequential"):
        raise ValueError(
            f"{path} holds a {document.get('kind')!r}, which this densekit does not know. "
            "Upgrade densekit."
        )
    try:
        model = _rebuilt(document, str(document.get("written_by")))
        model._notes = dict(document["notes"])
    except (ValueError, TypeError, KeyError, AttributeError, IndexError) as error:
        raise ValueError(f"{path} cannot be read as a whole {document['kind']}: {error}") from error
    if device is not None:
        select.resolve(device, "auto", np.dtype(np.float32), 0)  # an error if it cannot be used
        model._move(device)
    return model


def _rebuilt(document: dict[str, Any], written_by: str) -> Any:
    if document["kind"] == "Sequential":
        return storing.rebuilt(document["arguments"], document["state"])
    kind = _KINDS[document["kind"]]
    unknown = set(document["arguments"]).difference(kind().get_params())
    unknown |= set(document["state"]).difference(kind._stored)
    if unknown:
        raise ValueError(
            f"densekit {written_by} wrote it, and densekit {__version__} does not "
            f"know {', '.join(sorted(unknown))}. Upgrade densekit."
        )
    model = kind(**document["arguments"])
    for name, value in document["state"].items():
        parts = name in kind._parts
        setattr(
            model, kind._stored[name], [_rebuilt(d, written_by) for d in value] if parts else value
        )
    model._validate_params()
    model._revive()
    model._check_consistent()
    return model


def save_with_notes(model: Any, path: Path, notes: dict[str, Any]) -> None:
    """`notes` say how the command line read the training data. They come back as `_notes`."""
    if ranks.current().rank == 0:
        model_file.write(path, _document(model) | {"notes": notes, "written_by": __version__})


def _document(model: Any) -> dict[str, Any]:
    name = type(model).__name__
    if type(model) is Sequential:
        return {"kind": name, "arguments": model.get_config(), "state": storing.state_of(model)}
    if _KINDS.get(name) is not type(model):
        raise TypeError(
            f"densekit saves its own Sequential, {', '.join(_KINDS)}, not {type(model)}."
        )
    model._check_fitted()
    model._validate_params()
    model._check_consistent()
    state = {
        key: vars(model)[field] for key, field in model._stored.items() if field in vars(model)
    }
    state |= {key: [_document(part) for part in state[key]] for key in model._parts if key in state}
    return {"kind": name, "arguments": model.get_params(), "state": state}
