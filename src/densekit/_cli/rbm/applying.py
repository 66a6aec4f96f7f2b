"""`densekit rbm sample` and `densekit rbm score`."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from densekit._cli.applying import by_position
from densekit._cli.rbm.rows import Rows, image_shape, is_fasta
from densekit._cli.writing import check_csv_output, say, text_output, write_csv
from densekit._io import pictures
from densekit._io.datasets import matching
from densekit._io.fasta import Alignment, write_alignment
from densekit._io.files import check_writable, replacing
from densekit._models.dbn.stack import DBN
from densekit._models.persistence import load
from densekit._models.rbm.bernoulli import BernoulliRBM
from densekit._models.rbm.cautions import about_data
from densekit._models.rbm.estimator import RBM
from densekit._models.rbm.partition import METHODS
from densekit._models.scaling import Summary
from densekit._typing import Array


def _load(path: Path, device: str | None, *others: type) -> Any:
    model = by_position(load(path, device=device))
    if isinstance(model, BernoulliRBM):  # the same distribution, with the methods that it lacks
        rbm = RBM(len(model.components_), device=model.device, precision=model.precision)
        rbm.__dict__.update({name: v for name, v in vars(model).items() if name.endswith("_")})
        rbm.__dict__["_notes"] = vars(model)["_notes"]
        return rbm
    if not isinstance(model, (RBM, *others)):
        raise ValueError(f"{path} holds a {type(model).__name__}, not an RBM.")
    return model


def _format(output: Path | None, alphabet: str | None) -> str:
    if output is None or (output.exists() and not output.is_file()):
        return "fasta" if alphabet else "csv"
    kind = output.suffix.lower()[1:]
    if is_fasta(output) and kind != "gz":
        if not alphabet:
            raise ValueError("Only a model that was trained on a FASTA file can write one.")
        return "fasta"
    if kind not in ("png", "npy", "csv"):
        raise ValueError(f"{output} must end in .png, .npy, .csv or .fasta.")
    return kind


def sample(
    path: Path,
    output: Path | None,
    count: int,
    steps: int,
    shape: str | None,
    *,
    mean: bool | None,
    device: str | None,
    seed: int,
) -> None:
    model = _load(path, device, DBN)
    notes, alphabet = model._notes, model._notes.get("alphabet")
    lowest = model.rbms_[0] if isinstance(model, DBN) else model
    width = lowest._fitted().coding.units.count
    if output is not None:
        check_writable(output)
        if output.exists() and output.samefile(path):
            raise ValueError(f"The output would overwrite the model {output}.")
    kind = _format(output, alphabet)
    if kind == "png":
        row_shape = image_shape(shape, notes.get("shape"), width)
        if count > pictures.MOST_IMAGES:
            raise ValueError(f"A picture holds at most {pictures.MOST_IMAGES:,} samples.")
    samples = model.sample(
        count, steps, mean=kind == "png" if mean is None else mean, random_state=seed
    )
    if output and kind == "png":
        pictures.write_sheet(output, _brightness(samples, lowest).reshape(-1, *row_shape))
    elif output and kind == "npy":
        with replacing(output) as temporary, temporary.open("wb") as binary:
            np.save(binary, samples.reshape(count, *notes.get("shape") or (width,)))
    else:
        with text_output(output) as file:
            if kind == "fasta":
                names = [f"sample_{i + 1}" for i in range(count)]
                write_alignment(file, Alignment(names, samples, alphabet))
            else:
                write_csv(file, notes.get("columns") or [f"x{i}" for i in range(width)], [samples])
    if output is not None:
        say(f"Wrote {count:,} samples to {output}")


def _brightness(samples: Array, rbm: RBM) -> Array:
    """From 0 to 1: over the units' whole range if they have one, or else over the samples'."""
    coding = rbm._fitted().coding
    if (states := coding.units.formulas.states) and not coding.has_states:
        return (coding.encode(samples) - states[0]) / (states[1] - states[0])
    return (samples - samples.min()) / (np.ptp(samples) or 1)


def _scored_rows(model: RBM, source: str, seed: int) -> tuple[Array, list[str] | None]:
    notes, coding = vars(model)["_notes"], model._fitted().coding
    rows = Rows.read(source, notes.get("alphabet"))
    if rows.alphabet and not notes.get("alphabet") and coding.units.levels != len(rows.alphabet):
        raise ValueError(f"{source} holds sequences, but the model was not trained on such.")
    X = rows.X if rows.test is None else rows.test
    X = matching(X, rows.columns, coding.units.count, notes.get("columns"), source)
    if not coding.has_states:
        for problem in about_data(coding.units.kind, *Summary.of_shard(X).range(coding.dataset(X))):
            raise ValueError(f"{source} does not suit the model. {problem}")
    if coding.units.kind == "bernoulli":
        chances = coding.encode(X)
        if not np.isclose(chances, chances.round()).all():
            say("Values between off and on are drawn as one or the other, by their chances.")
            X = coding.decode(1.0 * (np.random.default_rng(seed).random(X.shape) < chances))
    return X, rows.names


def score(
    path: Path,
    source: str,
    method: str,
    options: dict[str, Any],
    output: Path | None,
    *,
    units: int | None,
    device: str | None,
    as_json: bool,
) -> None:
    if method not in (*METHODS, "pseudo"):
        raise ValueError(f"--method must be one of {', '.join(METHODS)} or pseudo, not {method!r}.")
    model = _load(path, device)
    if output is not None:
        check_csv_output(output, path)
    X, names = _scored_rows(model, source, options["random_state"])
    start = time.perf_counter()
    if method == "pseudo":
        name, scores, extra, detail = "pseudo_likelihood", model.pseudo_likelihood(X, units), {}, ""
        engine = model._keeper.last_used
    else:
        model.free_energy(X[:1])  # a fault in the data should not wait for the chains
        log_z = model.log_partition(method, X=X, **options)
        engine, method = model._keeper.last_used, log_z.method
        name, scores = "log_likelihood", model.log_likelihood(X, log_z)
        extra = {"log_partition": log_z.value, "stderr": log_z.stderr}
        detail = f" (log Z = {log_z.value:.4f} ± {log_z.stderr:.4f}, {method})"
    seconds = time.perf_counter() - start
    if output is not None:
        with text_output(output) as file:
            columns = [scores] if names is None else [np.array(names, object), scores]
            write_csv(file, ["name", name][-len(columns) :], columns)
    if as_json:
        result = {"engine": engine, "seconds": seconds, "rows": len(X), "method": method}
        print(json.dumps(result | {name: float(scores.mean())} | extra))
    else:
        print(f"{name.replace('_', '-')} {scores.mean():.4f} a row, on {len(X):,} rows{detail}")
