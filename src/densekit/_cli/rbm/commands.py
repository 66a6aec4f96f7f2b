"""The commands under `densekit rbm`, and their flags."""

from pathlib import Path
from typing import Annotated

import typer

from densekit._cli.flags import (
    DataMemory,
    Device,
    Json,
    Model,
    ModelDevice,
    Precision,
    SavedModel,
    Seed,
    option,
    parse_bytes,
    trains,
)

app = typer.Typer(
    help="Train, sample and score restricted Boltzmann machines.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Data = Annotated[
    str,
    typer.Argument(
        help="An aligned FASTA, IDX, NPY or NPZ file, a table of numbers, a folder of IDX files, "
        "or digits, mnist or fashion-mnist."
    ),
]
Shape = Annotated[
    str | None, option("The images' shape, such as 28x28, if the data does not say.", metavar="HxW")
]


@app.command()
@trains
def train(
    data: Data,
    hidden: Annotated[int, option("The number of hidden units.", min=1)] = 256,
    visible: Annotated[
        str, option("bernoulli, spin, gaussian, softmax or poisson. By default, from the data.")
    ] = "auto",
    hidden_units: Annotated[str, option("bernoulli, spin, gaussian or rectified.")] = "bernoulli",
    method: Annotated[str, option("pcd, cd or pt.")] = "pcd",
    k: Annotated[int, option("Gibbs sweeps in a step.", "--k", "-k", min=1)] = 5,
    epochs: Annotated[
        int | None, option("By default 20, or up to 500 for a small set.", min=1)
    ] = None,
    batch_size: Annotated[int, option("Rows in a step.", min=1)] = 100,
    lr: Annotated[
        float | None,
        option(
            "The first rate, which falls to zero. By default 0.05, or less for unbounded units."
        ),
    ] = None,
    momentum: Annotated[float, option("From 0 up to 1.")] = 0.0,
    l1: Annotated[float, option("The L1 penalty on weights.")] = 0.0,
    l2: Annotated[float, option("The L2 penalty on weights.")] = 0.0,
    sparsity_target: Annotated[float | None, option("A mean for the hidden units.")] = None,
    chains: Annotated[int | None, option("Persistent chains. By default, a batch.", min=1)] = None,
    temperatures: Annotated[int, option("For --method pt.")] = 10,
    states: Annotated[int | None, option("A softmax unit's. By default, from the data.")] = None,
    centered: Annotated[bool, option("Whether to centre the gradient.")] = True,
    rng: Annotated[str, option("philox or taus-clcg4.")] = "philox",
    sigmoid: Annotated[str, option("exp or, on a GPU, texture.")] = "exp",
    max_data_memory: DataMemory = None,
    device: Device = "auto",
    precision: Precision = "auto",
    seed: Seed = 0,
    output: SavedModel = None,
    filters: Annotated[
        Path | None, option("Where to draw each hidden unit's weights.", metavar="FILE.png")
    ] = None,
    shape: Shape = None,
    as_json: Json = False,
) -> None:
    """Train an RBM on DATA, or on its training part if it has one."""
    from densekit._cli.rbm import training

    arguments = {
        "n_components": hidden,
        "visible": visible,
        "hidden": hidden_units,
        "method": method,
        "k": k,
        "n_iter": epochs,
        "batch_size": batch_size,
        "learning_rate": lr,
        "momentum": momentum,
        "l1": l1,
        "l2": l2,
        "sparsity_target": sparsity_target,
        "n_chains": chains,
        "n_temperatures": temperatures,
        "n_states": states,
        "centered": centered,
        "rng": rng,
        "sigmoid": sigmoid,
        "max_data_memory": parse_bytes(max_data_memory),
        "device": device,
        "precision": precision,
        "random_state": seed,
    }
    training.train(data, arguments, output, filters, shape, as_json=as_json)


@app.command()
def sample(
    model: Model,
    count: Annotated[int, option("The number of samples.", "--count", "-n", min=1)] = 64,
    steps: Annotated[int, option("Gibbs sweeps of each chain.", min=1)] = 1000,
    output: Annotated[
        Path | None,
        option(
            "A .png, .npy, .csv or .fasta file. By default, FASTA or CSV on standard output.",
            "--output",
            "-o",
        ),
    ] = None,
    mean: Annotated[
        bool | None, option("Give the last sweep's means. By default, only in a picture.")
    ] = None,
    shape: Shape = None,
    device: ModelDevice = None,
    seed: Seed = 0,
) -> None:
    """Draw samples from independent Gibbs chains."""
    from densekit._cli.rbm import applying

    applying.sample(model, output, count, steps, shape, mean=mean, device=device, seed=seed)


@app.command()
def score(
    model: Model,
    data: Data,
    method: Annotated[
        str, option("auto, exact, ais or reverse-ais; or pseudo, for the pseudo-likelihood.")
    ] = "auto",
    chains: Annotated[int, option("Chains of AIS.", min=2)] = 256,
    temperatures: Annotated[int, option("Temperatures of AIS.", min=2)] = 10_000,
    units: Annotated[
        int | None, option("Estimate the pseudo-likelihood from so many features.", min=1)
    ] = None,
    output: Annotated[
        Path | None, option("A CSV file for each row's score.", "--output", "-o")
    ] = None,
    device: ModelDevice = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Give the mean log-likelihood of DATA, or of its test part if it has one."""
    from densekit._cli.rbm import applying

    options = {"n_chains": chains, "n_temperatures": temperatures, "random_state": seed}
    applying.score(
        model, data, method, options, output, units=units, device=device, as_json=as_json
    )
