"""`densekit rbm train`."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from densekit._cli.data import looks_like_pixels
from densekit._cli.flags import by_their_own_names
from densekit._cli.launching import own_rows, own_source
from densekit._cli.progress import ProgressBar, showing
from densekit._cli.rbm.rows import Rows, image_shape
from densekit._cli.writing import check_output, say
from densekit._engines import ranks, select
from densekit._io import pictures
from densekit._math.units import UNITS
from densekit._models.persistence import save_with_notes
from densekit._models.rbm.estimator import RBM
from densekit._typing import Array

#: Unless told otherwise, a small set gets more epochs, toward this many steps.
_STEPS = 10_000


def train(
    source: str,
    arguments: dict[str, Any],
    output: Path | None,
    filters: Path | None,
    shape: str | None,
    *,
    as_json: bool,
) -> None:
    select.resolve(arguments["device"], arguments["precision"], np.dtype(np.float32), 0)
    for path in filter(None, (output, filters)):
        check_output(path)
    if output and filters and output.resolve() == filters.resolve():
        raise ValueError("The model and the picture of its filters need a file each.")
    job, rows = ranks.current(), Rows.read(own_source(source))
    rows = replace(rows, X=rows.X[own_rows(len(rows.X), source)])
    model, X, count = _model(rows, arguments), rows.X, job.summed(len(rows.X))
    with by_their_own_names():
        model._validate_params()
    if filters and model.visible == "softmax":
        raise ValueError("--filters draws images, and softmax units have none.")
    row_shape = image_shape(shape, rows.shape, X.shape[1]) if filters or shape else rows.shape
    letters = (
        f" over {rows.alphabet}"
        if rows.alphabet
        else ", divided by their largest" * bool(model.scaling)
    )
    say(f"{count:,} rows of {X.shape[1]:,} {model.visible} units{letters}")

    start = time.perf_counter()
    with by_their_own_names(), showing(ProgressBar(loss_name="reconstruction error")) as bar:
        model._train(X, observer=bar)
    seconds = time.perf_counter() - start
    if output is not None:
        notes = {"alphabet": rows.alphabet, "shape": row_shape, "columns": rows.columns}
        save_with_notes(model, output, notes)
    say(f"Saved {output}" if output else "The model was not saved: add -o FILE to keep it.")
    if filters and row_shape and job.rank == 0:
        _draw_filters(filters, model.components_, row_shape)
    scored = X[:: -(-len(X) // 10_000)] if rows.test is None else rows.test
    error = model.reconstruction_error(scored)
    if as_json:
        result = {"engine": model.engine_, "seconds": seconds, "rows": count}
        print(json.dumps(result | {"epochs": model.n_iter_, "reconstruction_error": error}))
    else:
        print(
            f"Trained for {model.n_iter_} epochs in {seconds:.2f} s on {model.engine_}; "
            f"{'training' if rows.test is None else 'test'} reconstruction error {error:.4g}"
        )


def _units_for(X: Array) -> str:
    job = ranks.current()
    low, high = min(job.gathered(X.min())), max(job.gathered(X.max()))
    if (low >= 0 and high <= 1) or looks_like_pixels(X):
        return "bernoulli"
    return "spin" if (low, high) == (-1, 1) and not job.any((np.abs(X) != 1).any()) else "gaussian"


def _model(rows: Rows, arguments: dict[str, Any]) -> RBM:
    X, visible, job = rows.X, arguments["visible"], ranks.current()
    settled: dict[str, Any] = {"schedule": "linear"}
    if rows.alphabet is not None:
        if visible not in ("auto", "softmax") or arguments["n_states"]:
            raise ValueError(
                "Sequences take softmax units with a state for each letter and the gap."
            )
        visible, settled["n_states"] = "softmax", len(rows.alphabet)
    visible = _units_for(X) if visible == "auto" else visible
    if visible == "bernoulli":
        settled |= {"scaling": "max" if job.any(X.max() > 1) else None, "binarize": True}
    if arguments["learning_rate"] is None:
        kinds = visible, arguments["hidden"]
        bounded = all(kind not in UNITS or UNITS[kind].states for kind in kinds)
        settled["learning_rate"] = 0.05 if bounded else 0.005
    steps = -(-job.summed(len(X)) // arguments["batch_size"])
    settled["n_iter"] = arguments["n_iter"] or int(np.clip(_STEPS // steps, 20, 500))
    settled["visible"] = visible
    return RBM(**arguments | settled)


def _draw_filters(path: Path, components: Array, shape: tuple[int, ...]) -> None:
    """Zero is mid grey, and each unit's largest weight is black or white."""
    shown = components[: pictures.MOST_IMAGES]
    scaled = shown / np.maximum(np.abs(shown).max(axis=1, keepdims=True), 1e-30)
    pictures.write_sheet(path, (0.5 + scaled / 2).reshape(-1, *shape))
    say(f"Drew {len(shown):,} filters in {path}")
