"""Reads and writes aligned sequences in FASTA format, plain or gzipped."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import TextIOWrapper
from pathlib import Path
from typing import IO

import numpy as np

from densekit._io.arrays import DAMAGE, open_unpacked
from densekit._typing import Array

DNA, RNA, PROTEIN = "-ACGT", "-ACGU", "-ACDEFGHIKLMNPQRSTVWY"
_INSERTED = re.compile(r"[a-z.]")
_FOREIGN = re.compile(r"[^A-Za-z.*?~-]")
_LINE_WIDTH = 80


@dataclass(frozen=True, eq=False)
class Alignment:
    """`states` numbers each site's letter by its place in `alphabet`, where the gap is first."""

    names: list[str]
    states: Array
    alphabet: str


@dataclass
class _Record:
    number: int
    line: int
    name: str
    letters: str

    def __str__(self) -> str:
        return f"record {self.number} ({self.name[:60]!r}, line {self.line})"


def _text(file: IO[bytes]) -> TextIOWrapper:
    wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
    file.seek(0)
    return TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", "replace")


def holds_sequences(path: Path) -> bool:
    """Whether a file starts as a FASTA file does."""
    with suppress(OSError, *DAMAGE), open_unpacked(path) as file, _text(file) as text:
        return re.match(r"(\s*[;#][^\n]*\n)*\s*>", text.read(1 << 16)) is not None
    return False


def _records(text: TextIOWrapper, path: Path) -> Iterator[_Record]:
    record, parts = _Record(0, 0, "", ""), list[str]()
    for number, raw in enumerate(text, 1):
        line = raw.strip().lstrip("\ufeff")  # files that were joined keep their marks
        if line.startswith(">"):
            if record.number:
                yield _Record(record.number, record.line, record.name, "".join(parts))
            record, parts = _Record(record.number + 1, number, line[1:].strip(), ""), []
        elif line and line[0] not in ";#":
            if not record.number:
                raise ValueError(f"{path} is not FASTA: line {number} comes before any > header.")
            parts.append("".join(line.split()))
            if foreign := _FOREIGN.search(parts[-1]):
                raise ValueError(f"{path}: {record} has {foreign[0]!r}, which is not a residue.")
    if record.number:
        yield _Record(record.number, record.line, record.name, "".join(parts))


def _most_common(lengths: Array) -> int:
    """Of lengths that are equally common, the one that comes first."""
    values, firsts, counts = np.unique(lengths, return_index=True, return_counts=True)
    return int(values[np.lexsort((firsts, -counts))[0]])


def _aligned(records: list[_Record], path: Path) -> list[str]:
    """Sequences of one length. Insertions are left out, as in A3M, if only that makes them so."""
    rows = [record.letters.removesuffix("*") for record in records]
    lengths = np.array([len(row) for row in rows])
    odd = lengths != _most_common(lengths)
    # Lower case can also mean a masked residue. In A3M, the first record has none.
    if odd.any() and (".a3m" in path.suffixes or not _INSERTED.search(rows[0])):
        matched = [_INSERTED.sub("", row) for row in rows]
        others = np.array([len(row) for row in matched])
        if _most_common(others) and (others != _most_common(others)).sum() < odd.sum():
            rows, lengths, odd = matched, others, others != _most_common(others)
            warnings.warn(f"{path} has insertions, in lower case. They are left out.", stacklevel=2)
    if (bad := odd | (lengths == 0)).any():
        raise ValueError(
            f"{path} is not an alignment: {records[bad.argmax()]} has {lengths[bad.argmax()]} sites"
            + (f", but most have {_most_common(lengths)}." if _most_common(lengths) else ".")
        )
    return rows


def _alphabet_of(letters: Array) -> str:
    """Nucleotides, if nine letters in ten are and none is only an amino acid."""
    counts = dict(
        zip(map(chr, range(128)), np.bincount(letters.ravel(), minlength=128), strict=True)
    )
    residues = sum(count for letter, count in counts.items() if letter.isalpha())
    if any(counts[c] for c in "EFILPQ") or sum(counts[c] for c in "ACGTUN") < 0.9 * residues:
        return PROTEIN
    return RNA if counts["U"] > counts["T"] else DNA


def read_alignment(path: Path, alphabet: str | None = None) -> Alignment:
    """A letter outside the alphabet, such as X or N, counts as a gap, with a warning."""
    try:
        with open_unpacked(path) as file, _text(file) as text:
            records = list(_records(text, path))
    except DAMAGE as error:
        raise ValueError(f"{path} is truncated or damaged ({error}).") from None
    if not records:
        raise ValueError(f"{path} holds no sequence.")
    joined = "".join(_aligned(records, path)).upper().encode()
    letters = np.frombuffer(joined, np.uint8).reshape(len(records), -1)
    alphabet = alphabet or _alphabet_of(letters)
    table = np.full(128, 255, np.uint8)
    table[list(b".~")] = 0
    if alphabet in (DNA, RNA):
        table[list(b"TU")] = 4
    table[list(alphabet.encode())] = range(len(alphabet))
    states = table[letters]
    if (unknown := states == 255).any():
        found = ", ".join(map(chr, np.unique(letters[unknown])))
        if unknown.mean() > 0.5:
            raise ValueError(f"Most letters of {path} are not among {alphabet}: it has {found}.")
        warnings.warn(f"{unknown.sum():,} letters of {path} count as gaps: {found}.", stacklevel=2)
    return Alignment([record.name for record in records], np.where(unknown, 0, states), alphabet)


def write_alignment(file: IO[str], alignment: Alignment) -> None:
    letters = np.frombuffer(alignment.alphabet.encode(), np.uint8)[alignment.states]
    for name, row in zip(alignment.names, letters, strict=True):
        text = row.tobytes().decode()
        lines = (text[first : first + _LINE_WIDTH] for first in range(0, len(text), _LINE_WIDTH))
        file.write("\n".join([f">{name}", *lines, ""]))
