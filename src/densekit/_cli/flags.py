"""Arguments and flags that several commands share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer


def option(help_text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=help_text, **details)


Data = Annotated[
    str,
    typer.Argument(
        help="An IDX, NPY or NPZ file, a folder of IDX files, or digits, mnist or fashion-mnist."
    ),
]
Model = Annotated[Path, typer.Argument(help="A model file.")]
Target = Annotated[
    str | None, option("The target's name or, failing that, its column from 0.", metavar="COL")
]
Labels = Annotated[Path | None, option("A separate file that holds the targets.", metavar="FILE")]
Json = Annotated[bool, option("Print the result as one JSON object.", "--json")]
DEVICES = "auto, cpu, cuda, cuda:N or reference."
ModelDevice = Annotated[str | None, option(f"{DEVICES} By default, the model's own.")]
Device = Annotated[str, option(DEVICES)]
Precision = Annotated[str, option("auto, float64, float32, tf32 or bf16.")]
Seed = Annotated[int, option("The random seed.", min=0, max=2**32 - 1)]
SavedModel = Annotated[Path | None, option("Where to save the model.", "--output", "-o")]

#: The flags whose names are not those of the arguments that they set.
_RENAMED = {
    "learning_rate_init": "lr",
    "learning_rate": "lr",
    "hidden": "hidden-units",
    "n_states": "states",
    "n_temperatures": "temperatures",
}


@contextmanager
def by_their_own_names() -> Iterator[None]:
    """Reports a model's bad argument as a bad flag."""
    try:
        yield
    except ValueError as error:
        pattern = r"The '(\w+)' parameter of \w+"
        text = re.sub(
            pattern, lambda m: f"--{_RENAMED.get(m[1], m[1].replace('_', '-'))}", str(error)
        )
        raise ValueError(text) from None
