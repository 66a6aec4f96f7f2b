"""Arguments and flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer


def option(help_text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=help_text, **details)


Data = Annotated[
    str,
    typer.Argument(
        help="A table (CSV, TSV, Parquet, xlsx, JSON Lines, LIBSVM or ARFF); an IDX, NPY or NPZ "
        "file; a folder of IDX files; or digits, mnist or fashion-mnist."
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
DataMemory = Annotated[
    str | None,
    option("The most data to hold at once, such as 2GB. The rest streams.", metavar="SIZE"),
]
SavedModel = Annotated[Path | None, option("Where to save the model.", "--output", "-o")]

#: How a table is written, as far as the flags say: arguments of `read_table`.
Dialect = dict[str, Any]

_DIALECT_FLAGS = {
    "separator": Annotated[str | None, option("A table's separator.", metavar="CHAR")],
    "encoding": Annotated[str | None, option("A table's text encoding.", metavar="NAME")],
    "header": Annotated[bool | None, option("Whether a table's first row names its columns.")],
    "decimal": Annotated[str | None, option("A table's decimal mark: . or ,", metavar="CHAR")],
    "day_first": Annotated[
        bool | None, option("How to read a date like 03/04/2020.", "--day-first/--month-first")
    ],
    "sheet": Annotated[str | None, option("A workbook's sheet.", metavar="NAME")],
    "format": Annotated[
        str | None,
        option("A table's format. By default these are all detected.", metavar="NAME"),
    ],
}


_CHECKPOINT_FLAGS = {
    "checkpoint": Annotated[Path | None, option("Where to keep the work so far.", metavar="FILE")],
    "resume": Annotated[
        bool | None, option("Go on from the checkpoint, if it exists.", "--resume")
    ],
    "checkpoint_seconds": Annotated[
        float | None, option("The time between checkpoints. By default 60.", min=0, metavar="S")
    ],
    "checkpoint_epochs": Annotated[
        int | None, option("The epochs between checkpoints.", min=1, metavar="N")
    ],
}
Command = Callable[..., None]


def _with_flags(
    command: Command, flags: dict[str, Any], call: Callable[[dict[str, Any], dict[str, Any]], None]
) -> Command:
    """A command with more flags. `call` takes those of them that were given, and all the others."""

    @functools.wraps(command)
    def wider(**given: Any) -> None:
        call({name: flag for name in flags if (flag := given.pop(name)) is not None}, given)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "dialect"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in flags.items()
    ]
    vars(wider)["__signature__"] = inspect.Signature([*own, *added])
    wider.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
    return wider


def reads_tables(command: Command) -> Command:
    """Gives a command the flags that say how a table is written, in place of its `dialect`."""
    return _with_flags(command, _DIALECT_FLAGS, lambda flags, rest: command(**rest, dialect=flags))


def trains(command: Command) -> Command:
    """Gives a command the flags for checkpoints, and runs it under them and any MPI launcher."""

    def call(flags: dict[str, Any], rest: dict[str, Any]) -> None:
        from densekit._cli.launching import as_launched
        from densekit._cli.resuming import keeping

        with as_launched(), keeping(flags, list(rest.values())):
            command(**rest)

    return _with_flags(command, _CHECKPOINT_FLAGS, call)


def parse_bytes(text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(?i)(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip())
    if match is None:
        raise ValueError(f"--max-data-memory takes a size such as 500MB or 2GiB, not {text!r}.")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def dialect_text(dialect: Dialect) -> str:
    """As it would be typed."""
    off = {"header": "--no-header", "day_first": "--month-first"}
    return " ".join(
        off[name] if value is False else flag_for(name) + f" {value}" * (value is not True)
        for name, value in dialect.items()
    )


def refuse_dialect(dialect: Dialect, reason: str) -> None:
    if dialect:
        raise ValueError(f"{dialect_text(dialect)} is for a tabular model's table, but {reason}.")


#: The flags whose names are not those of the arguments that they set.
_RENAMED = {
    "learning_rate_init": "lr",
    "learning_rate": "lr",
    "hidden": "hidden-units",
    "hidden_layer_sizes": "hidden",
    "max_iter": "epochs",
    "n_models": "models",
    "column_kinds": "kind",
    "n_states": "states",
    "n_temperatures": "temperatures",
}


def flag_for(argument: str) -> str:
    return f"--{_RENAMED.get(argument, argument.replace('_', '-'))}"


@contextmanager
def by_their_own_names() -> Iterator[None]:
    """Reports a model's bad argument as a bad flag."""
    try:
        yield
    except ValueError as error:
        text = re.sub(r"The '(\w+)' parameter of \w+", lambda m: flag_for(m[1]), str(error))
        text = re.sub(
            r"\b(learning_rate_init|column_kinds|max_data_memory)\b", lambda m: flag_for(m[1]), text
        )
        raise ValueError(text) from None
