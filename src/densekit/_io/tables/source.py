"""What the readers take and give."""

import codecs
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd
    from scipy.sparse import csr_array

FORMATS = ("csv", "tsv", "parquet", "xlsx", "jsonl", "libsvm", "arff")
SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
COMMENTS = ("#", "//", "```")
PIECE_CELLS = 500_000


@dataclass(frozen=True)
class Options:
    """What the user says of a file. Whatever is None is found from its content."""

    separator: str | None = None
    encoding: str | None = None
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None
    sheet: str | int | None = None
    format: str | None = None
    #: The `habits` of an earlier file, which settle whatever this one leaves in doubt.
    habits: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        spelled = {
            "separator": SEPARATORS | {r"\t": "\t", "whitespace": " "},
            "decimal": {"point": ".", "dot": ".", "comma": ","},
            "format": {name: name for name in FORMATS} | {"json": "jsonl", "svmlight": "libsvm"},
        }
        for name, words in spelled.items():
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, words.get(value.lower(), value))
        mark = self.separator
        if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n'):
            self._refuse("separator", f"one character, or one of {', '.join(SEPARATORS)}")
        if self.decimal not in (None, ".", ","):
            self._refuse("decimal", "'.' or ','")
        if self.format not in (None, *FORMATS):
            self._refuse("format", f"one of {', '.join(FORMATS)}")
        for name in ("header", "day_first"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise ValueError(f"{name} must be True, False or None, got {value!r}.")
        try:
            if self.encoding is not None:
                "".encode(codecs.lookup(self.encoding).name)
        except (LookupError, TypeError):
            self._refuse("encoding", "an encoding such as utf-8, cp1252 or utf-16")

    def _refuse(self, name: str, allowed: str) -> None:
        raise ValueError(f"{flag(name)} must be {allowed}, got {getattr(self, name)!r}.") from None


@dataclass
class Table:
    """A file's rows, or some of them.

    `notes` say what was found and skipped. `target` is the file's own target column. A LIBSVM file
    too wide for a frame has only its labels there, and index `j` in column `j` of `matrix`.
    `habits` has the `Choice.way` in which it writes a "number" and a "date", if it shows one.
    """

    frame: "pd.DataFrame"
    notes: list[str] = field(default_factory=list)
    description: str = ""
    has_header: bool = True
    target: str | None = None
    matrix: "csr_array | None" = None
    habits: dict[str, int] = field(default_factory=dict)
    #: Whether the frame lies in a file, so that a copy of most of its rows may not fit in memory.
    is_spooled: bool = False


@dataclass
class Source:
    """A file whose layout is known. Each call of `pieces` reads its raw cells from the start.

    It adds to the list that it is given the notes on what it skips. `decimal` is the mark that
    the format suggests, and `kinds` are those that the file declares. A column in `unnamed` is left
    out if it is empty. `shape` is the rows and columns, if the file states them.
    """

    pieces: Callable[[list[str]], Iterator["pd.DataFrame"]]
    description: str
    notes: list[str] = field(default_factory=list)
    has_header: bool = True
    decimal: str | None = "."
    kinds: Mapping[str, str] = field(default_factory=dict)
    unnamed: frozenset[str] = frozenset()
    shape: tuple[int, int] = (0, 0)


def piece_rows(columns: int) -> int:
    """Wide tables get more cells a piece, because each column of a piece has a fixed cost."""
    return max(PIECE_CELLS // max(columns, 10), min(1000, 20 * PIECE_CELLS // max(columns, 1)), 1)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: list[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def shown(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def flag(name: str) -> str:
    return f"--{name} ({name}= in Python)"


def optional(module: str, path: Path) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ImportError(
            f"Reading {path} needs {module.partition('.')[0]}. "
            "Install it with: pip install 'densekit[tables]'"
        ) from None
