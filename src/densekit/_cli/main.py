"""The commands and their flags, and the entry point, where errors become messages."""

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
    DataMemory,
    Device,
    Dialect,
    Json,
    Labels,
    Model,
    ModelDevice,
    Precision,
    SavedModel,
    Seed,
    Target,
    option,
    parse_bytes,
    reads_tables,
    trains,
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


Test = Annotated[str | None, option("Data to score on.", metavar="DATA")]
Holdout = Annotated[
    float, option("The share of rows kept for scoring, if there is no test data.", min=0, max=0.9)
]
Ignored = Annotated[
    list[str] | None, option("A table's column to leave out. It can be repeated.", metavar="COL")
]
Kinds = Annotated[
    list[str] | None,
    option(
        "Says that a column is a number, a category or a date. It can be repeated.",
        metavar="COL=KIND",
    ),
]
ChosenTask = Annotated[Task, option("By default, inferred from the targets.")]
Hidden = Annotated[
    str | None, option("The widths of the hidden layers, like 512,512.", metavar="WIDTHS")
]
Models = Annotated[
    int | None, option("The networks to average. By default, several for a table.", min=1)
]
Epochs = Annotated[int | None, option("By default, chosen from the number of rows.", min=1)]
Report = Annotated[
    Path | None, option("Where to write a page of curves and errors.", metavar="FILE.html")
]


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, option("Print the version.", "--version")] = False) -> None:
    if version:
        print(f"densekit {__version__}")
        raise typer.Exit


@app.command()
@trains
@reads_tables
def train(
    data: Data,
    *,
    target: Target = None,
    labels: Labels = None,
    ignore: Ignored = None,
    kind: Kinds = None,
    test: Test = None,
    holdout: Holdout = 0.1,
    task: ChosenTask = Task.auto,
    hidden: Hidden = None,
    models: Models = None,
    activation: Annotated[
        str | None, option("relu, leaky_relu, gelu, silu, tanh, logistic or identity.")
    ] = None,
    epochs: Epochs = None,
    batch_size: Annotated[int | None, option("Rows in a step.", min=1)] = None,
    lr: Annotated[float | None, option("Adam's first learning rate. It falls to zero.")] = None,
    dropout: Annotated[float | None, option("The share of hidden units dropped.")] = None,
    weight_decay: Annotated[float | None, option("Decoupled weight decay.")] = None,
    scaling: Annotated[
        Scaling, option("For arrays. By default max for pixels, and standard for other features.")
    ] = Scaling.auto,
    max_data_memory: DataMemory = None,
    device: Device = "auto",
    precision: Precision = "auto",
    seed: Seed = 0,
    output: SavedModel = None,
    report: Report = None,
    as_json: Json = False,
    dialect: Dialect,
) -> None:
    """Train a model, and score it on rows that it has not seen."""
    from densekit._cli import problem, training

    _check_targets(target, labels)
    arguments = {
        "hidden_layer_sizes": training.parse_widths(hidden),
        "n_models": models,
        "activation": activation,
        "max_iter": epochs,
        "batch_size": batch_size,
        "learning_rate_init": lr,
        "dropout": dropout,
        "weight_decay": weight_decay,
        "scaling": None if scaling is Scaling.auto else scaling.value,
        "max_data_memory": parse_bytes(max_data_memory),
        "device": device,
        "precision": precision,
        "random_state": seed,
    }
    kinds = training.parse_kinds(kind or [], ignore or [])
    sources = problem.Sources(data, target, labels, test, holdout, kinds, dialect)
    outputs = problem.Outputs(output, report, as_json)
    training.train(training.pose(sources, task.value, arguments, outputs), outputs)


@app.command()
@trains
@reads_tables
def search(
    data: Data,
    *,
    target: Target = None,
    trials: Annotated[
        int, option("The settings to try. The defaults are one.", min=1, max=10_000)
    ] = 16,
    cv: Annotated[int, option("The folds that score each trial.", min=2, metavar="K")] = 3,
    scheduler: Annotated[
        str | None, option("A Dask scheduler, whose workers run the trials.", metavar="ADDRESS")
    ] = None,
    labels: Labels = None,
    ignore: Ignored = None,
    kind: Kinds = None,
    test: Test = None,
    holdout: Holdout = 0.1,
    task: ChosenTask = Task.auto,
    hidden: Hidden = None,
    models: Models = None,
    epochs: Epochs = None,
    device: Device = "auto",
    precision: Precision = "auto",
    seed: Seed = 0,
    output: SavedModel = None,
    report: Report = None,
    as_json: Json = False,
    dialect: Dialect,
) -> None:
    """Tune a model's settings, train the best, and score it on rows that the search never saw."""
    from densekit._cli import problem, searching, training

    _check_targets(target, labels)
    arguments = {
        "hidden_layer_sizes": training.parse_widths(hidden),
        "n_models": models,
        "max_iter": epochs,
        "device": device,
        "precision": precision,
        "random_state": seed,
    }
    kinds = training.parse_kinds(kind or [], ignore or [])
    sources = problem.Sources(data, target, labels, test, holdout, kinds, dialect)
    outputs = problem.Outputs(output, report, as_json)
    with searching.on_cluster(scheduler):
        posed = training.pose(sources, task.value, arguments, outputs).without_weights()
        searching.search(posed, trials, cv, outputs, tune_widths=hidden is None)


@app.command()
@reads_tables
def predict(
    model: Model,
    data: Data,
    *,
    output: Annotated[
        Path | None, option("Where to write. By default, standard output.", "--output", "-o")
    ] = None,
    proba: Annotated[bool, option("Add each class's probability.", "--proba")] = False,
    device: ModelDevice = None,
    dialect: Dialect,
) -> None:
    """Write a CSV of predictions, a row for each row of DATA, or of its test part if it has one."""
    from densekit._cli import applying

    applying.predict(model, data, dialect, output, proba=proba, device=device)


@app.command()
@reads_tables
def evaluate(
    model: Model,
    data: Data,
    *,
    target: Target = None,
    labels: Labels = None,
    device: ModelDevice = None,
    as_json: Json = False,
    dialect: Dialect,
) -> None:
    """Score a model on DATA, or on its test part if it has one."""
    from densekit._cli import applying

    _check_targets(target, labels)
    applying.evaluate(model, data, dialect, target, labels, device=device, as_json=as_json)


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
        from densekit._cli.errors import EXPECTED, message

        if not isinstance(error, EXPECTED):
            raise
        print(f"Error: {message(error)}", file=sys.stderr)
        sys.exit(2)
