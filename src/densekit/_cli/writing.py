"""What the commands write as text, and where they may."""

import csv
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from densekit._io.arrays import holds_arrays
from densekit._io.fasta import holds_sequences
from densekit._io.files import check_writable, replacing
from densekit._typing import Array

_ROWS_AT_ONCE = 8192
_NOT_CSV = "arff bz2 feather gz json jsonl ndjson npy npz parquet pq tsv xls xlsx xz zip zst"


@contextmanager
def text_output(path: Path | None) -> Iterator[IO[str]]:
    """A file that appears only once it is whole, or else standard output."""
    if path is None:
        yield sys.stdout
        return
    with replacing(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        yield file


def _as_text(value: object) -> str:
    """A spreadsheet would run text that starts like a formula, unless a quote comes first."""
    text = str(value)
    formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not re.fullmatch(r"[+-][0-9.]*", text)
    return f"'{text}" if formula else text


def write_csv(file: IO[str], header: list[str] | None, columns: list[Array]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    if header is not None:
        writer.writerow(map(_as_text, header))
    for first in range(0, len(columns[0]), _ROWS_AT_ONCE):
        cells: list[Any] = []
        for values in columns:
            for column in values.reshape(len(values), -1)[first : first + _ROWS_AT_ONCE].T:
                cells.append(
                    column.astype(str) if column.dtype.kind in "biuf" else map(_as_text, column)
                )
        writer.writerows(zip(*cells, strict=True))


def say(text: str) -> None:
    print(text, file=sys.stderr)


def check_output(output: Path, *inputs: str | Path | None) -> None:
    check_writable(output)
    files = [Path(source) for source in inputs if source and Path(source).is_file()]
    if output.is_file() and (
        holds_arrays(output) or holds_sequences(output) or any(map(output.samefile, files))
    ):
        raise ValueError(f"The output would overwrite the input file {output}.")


def check_csv_output(output: Path, *inputs: str | Path | None) -> None:
    check_output(output, *inputs)
    if output.suffix.lower()[1:] in _NOT_CSV.split():
        raise ValueError(f"The output is plain CSV, so its name cannot end in {output.suffix}.")
