"""`save` and `load`, and the registry of the classes that a file may name."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from densekit import __version__
from densekit._engines import select
from densekit._io import model_file
from densekit._models.mlp.base import BaseMLP
from densekit._models.mlp.classifier import MLPClassifier
from densekit._models.mlp.regressor import MLPRegressor

_KINDS: dict[str, type[BaseMLP]] = {"MLPClassifier": MLPClassifier, "MLPRegressor": MLPRegressor}


def save(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted model, with its optimizer's state, to one safetensors file.

    A file already at `path` is replaced only once the new one is whole.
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
    kind = _KINDS.get(str(document.get("kind")))
    if kind is None:
        raise ValueError(
            f"{path} holds a {document.get('kind')!r}, which this densekit does not know. "
            "Upgrade densekit."
        )
    try:
        unknown = set(document["arguments"]).difference(kind().get_params())
        unknown |= set(document["state"]).difference(kind._stored)
        if unknown:
            raise ValueError(
                f"densekit {document['written_by']} wrote it, and densekit {__version__} does not "
                f"know {', '.join(sorted(unknown))}. Upgrade densekit."
            )
        model = kind(**document["arguments"])
        model.__dict__.update(
            {kind._stored[name]: value for name, value in document["state"].items()}
        )
        model._notes = dict(document["notes"])
        model._validate_params()
        model._revive()
        model._check_consistent()
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} cannot be read as a whole {kind.__name__}: {error}") from error
    if device is not None:
        move(model, device)
    return model


def move(model: BaseMLP, device: str) -> None:
    """Sets a model's device. A precision that only a GPU has does not follow it to the CPU."""
    select.resolve(device, "auto", np.dtype(np.float32), 0)  # an error if it cannot be used
    model.device = device
    if device in ("cpu", "reference") and model.precision in select.GPU_PRECISIONS:
        model.precision = "auto"


def save_with_notes(model: Any, path: Path, notes: dict[str, Any]) -> None:
    """`notes` say how the command line read the training data. They come back as `_notes`."""
    name = type(model).__name__
    if _KINDS.get(name) is not type(model):
        raise TypeError(f"densekit saves its own {' and '.join(_KINDS)}, not {type(model)}.")
    model._check_fitted()
    model._validate_params()
    model._check_consistent()
    state = {
        key: vars(model)[field] for key, field in model._stored.items() if field in vars(model)
    }
    document = {"kind": name, "arguments": model.get_params(), "state": state, "notes": notes}
    model_file.write(path, document | {"written_by": __version__})
