"""The commands and their flags, and the one place where errors become messages."""

import os
import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from densekit import __version__

app = typer.Typer(
    help="Train fully connected networks fast, on a GPU or a CPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Task(StrEnum):
    auto = "auto"
    classification = "classification"
    regression = "regression"


class Scaling(StrEnum):
    auto = "auto"
    standard = "standard"
    max = "max"
    none = "none"


def _option(help_text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=help_text, **details)


Data = Annotated[
    str,
    typer.Argument(
        help="An IDX, NPY or NPZ file, a folder of IDX files, or digits, mnist or fashion-mnist."
    ),
]
Model = Annotated[Path, typer.Argument(help="A model file.")]
Target = Annotated[
    str | None, _option("The target's name or, failing that, its column from 0.", metavar="COL")
]
Labels = Annotated[Path | None, _option("A separate file that holds the targets.", metavar="FILE")]
Json = Annotated[bool, _option("Print the result as one JSON object.", "--json")]
_DEVICES = "auto, cpu, cuda, cuda:N or reference."
ModelDevice = Annotated[str | None, _option(f"{_DEVICES} By default, the model's own.")]


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, _option("Print the version.", "--version")] = False) -> None:
    if version:
        print(f"densekit {__version__}")
        raise typer.Exit


@app.command()
def train(
    data: Data,
    target: Target = None,
    labels: Labels = None,
    test: Annotated[str | None, _option("Data to score on.", metavar="DATA")] = None,
    holdout: Annotated[
        float,
        _option("The share of rows kept for scoring, if there is no test data.", min=0, max=0.9),
    ] = 0.1,
    task: Annotated[Task, _option("By default, inferred from the targets.")] = Task.auto,
    hidden: Annotated[str, _option("The widths of the hidden layers.")] = "256,256",
    activation: Annotated[
        str, _option("relu, leaky_relu, gelu, silu, tanh, logistic or identity.")
    ] = "relu",
    epochs: Annotated[
        int | None, _option("By default 20, or up to 200 for a small set.", min=1)
    ] = None,
    batch_size: Annotated[int, _option("Rows in a step.", min=1)] = 128,
    lr: Annotated[float, _option("Adam's first learning rate. It falls to zero.")] = 3e-3,
    dropout: Annotated[float, _option("The share of hidden units dropped.")] = 0.0,
    weight_decay: Annotated[float, _option("Decoupled weight decay.")] = 0.0,
    scaling: Annotated[
        Scaling, _option("By default max for pixels, and standard for other features.")
    ] = Scaling.auto,
    device: Annotated[str, _option(_DEVICES)] = "auto",
    precision: Annotated[str, _option("auto, float64, float32, tf32 or bf16.")] = "auto",
    seed: Annotated[int, _option("The random seed.", min=0, max=2**32 - 1)] = 0,
    output: Annotated[Path | None, _option("Where to save the model.", "--output", "-o")] = None,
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
        Path | None, _option("Where to write. By default, standard output.", "--output", "-o")
    ] = None,
    proba: Annotated[bool, _option("Add each class's probability.", "--proba")] = False,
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
