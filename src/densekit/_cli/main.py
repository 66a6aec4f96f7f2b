"""The commands and their flags, and the one place where errors become messages."""

import os
import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from densekit import __version__
from densekit._cli.flags import (
    Data,
    Device,
    Json,
    Labels,
    Model,
    ModelDevice,
    Precision,
    SavedModel,
    Seed,
    Target,
    option,
)
from densekit._cli.rbm import commands as rbm

app = typer.Typer(
    help="Train dense networks and Boltzmann machines fast, on a GPU or a CPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(rbm.app, name="rbm")


class Task(StrEnum):
    auto = "auto"
    classification = "classification"
    regression = "regression"


class Scaling(StrEnum):
    auto = "auto"
    standard = "standard"
    max = "max"
    none = "none"


class Real(StrEnum):
    float32 = "float32"
    float64 = "float64"


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, option("Print the version.", "--version")] = False) -> None:
    if version:
        print(f"densekit {__version__}")
        raise typer.Exit


@app.command()
def train(
    data: Data,
    target: Target = None,
    labels: Labels = None,
    test: Annotated[str | None, option("Data to score on.", metavar="DATA")] = None,
    holdout: Annotated[
        float,
        option("The share of rows kept for scoring, if there is no test data.", min=0, max=0.9),
    ] = 0.1,
    task: Annotated[Task, option("By default, inferred from the targets.")] = Task.auto,
    hidden: Annotated[str, option("The widths of the hidden layers.")] = "256,256",
    activation: Annotated[
        str, option("relu, leaky_relu, gelu, silu, tanh, logistic or identity.")
    ] = "relu",
    epochs: Annotated[
        int | None, option("By default 20, or up to 200 for a small set.", min=1)
    ] = None,
    batch_size: Annotated[int, option("Rows in a step.", min=1)] = 128,
    lr: Annotated[float, option("Adam's first learning rate. It falls to zero.")] = 3e-3,
    dropout: Annotated[float, option("The share of hidden units dropped.")] = 0.0,
    weight_decay: Annotated[float, option("Decoupled weight decay.")] = 0.0,
    scaling: Annotated[
        Scaling, option("By default max for pixels, and standard for other features.")
    ] = Scaling.auto,
    device: Device = "auto",
    precision: Precision = "auto",
    seed: Seed = 0,
    output: SavedModel = None,
    as_json: Json = False,
) -> None:
    """Train a network, and score it on rows that it has not seen."""
    from densekit._cli import training

    _check_targets(target, labels)
    arguments = {
        "hidden_layer_sizes": training.parse_widths(hidden),
        "activation": activation,
        "max_iter": epochs,
        "batch_size": batch_size,
        "learning_rate_init": lr,
        "dropout": dropout,
        "weight_decay": weight_decay,
        "scaling": scaling.value,
        "device": device,
        "precision": precision,
        "random_state": seed,
    }
    sources = training.Sources(data, target, labels, test, holdout)
    training.train(sources, task.value, arguments, output, as_json=as_json)


@app.command()
def predict(
    model: Model,
    data: Data,
    output: Annotated[
        Path | None, option("Where to write. By default, standard output.", "--output", "-o")
    ] = None,
    proba: Annotated[bool, option("Add each class's probability.", "--proba")] = False,
    device: ModelDevice = None,
) -> None:
    """Write a CSV of predictions, a row for each row of DATA, or of its test part if it has one."""
    from densekit._cli import applying

    applying.predict(model, data, output, proba=proba, device=device)


@app.command()
def evaluate(
    model: Model,
    data: Data,
    target: Target = None,
    labels: Labels = None,
    device: ModelDevice = None,
    as_json: Json = False,
) -> None:
    """Score a model on DATA, or on its test part if it has one."""
    from densekit._cli import applying

    _check_targets(target, labels)
    applying.evaluate(model, data, target, labels, device=device, as_json=as_json)


@app.command()
def export(
    model: Model,
    output: Annotated[Path, option("The ONNX file to write.", "--output", "-o")],
    mask: Annotated[bool, option("Give a Sequential an input that masks steps.", "--mask")] = False,
    dtype: Annotated[Real, option("The type of inputs, weights and outputs.")] = Real.float32,
) -> None:
    """Write a model as an ONNX file. This needs the onnx extra."""
    from densekit._cli import exporting

    exporting.export(model, output, mask=mask, dtype=dtype.value)


@app.command()
def info(model: Annotated[Path | None, typer.Argument(help="A model file.")] = None) -> None:
    """Show the engines and devices of this machine, or what a model file holds."""
    from densekit._cli import describing

    print("\n".join(describing.machine() if model is None else describing.model(model)))


def _check_targets(target: str | None, labels: Path | None) -> None:
    if target is not None and labels is not None:
        raise ValueError("Give --target or --labels, not both.")


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    try:
        app(prog_name="densekit")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        from densekit._engines.base import DeviceError

        if not isinstance(error, ValueError | OSError | MemoryError | DeviceError):
            raise
        print(f"Error: {_message(error)}", file=sys.stderr)
        sys.exit(2)


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return " ".join(str(error).split()) or type(error).__name__
