"""Decides each column's kind, decimal mark and order of dates from the whole of a file."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from densekit._io import limits
from densekit._io.tables import values
from densekit._io.tables.cells import Cells
from densekit._io.tables.evidence import Evidence, convert, usual_order, winner
from densekit._io.tables.names import folded
from densekit._io.tables.source import Options, Source, counted, shown

_MOSTLY = 0.9
_DOUBTS = {
    "number": "whether its mark is for decimals or thousands. Give the decimal mark with "
    "--decimal . or --decimal , (decimal='.' or ',' in Python)",
    "date": "whether the day or the month is first. Give --day-first or --month-first "
    "(day_first=True or False in Python)",
}


@dataclass(frozen=True)
class Choice:
    """`way` is 0 for a decimal point or the day first, 1 for the other, and None if in doubt."""

    kind: str
    way: int | None = 0


class Survey:
    """Is shown each piece of a file by `add`, and then knows how to `convert` them all alike."""

    def __init__(
        self, path: Path, source: Source, options: Options, kinds: Mapping[str, str]
    ) -> None:
        self._path, self._source, self._options = path, source, options
        self._exact = kinds
        self._folded = {folded(name): kind for name, kind in kinds.items()}
        self._evidence: dict[str, Evidence] = defaultdict(Evidence)
        self._stored: dict[str, None] = {}  # columns whose type the file gives
        self._names: dict[str, None] = {}
        self.rows = 0

    def add(self, piece: pd.DataFrame) -> dict[str, Cells]:
        self.rows += len(piece)
        self._names |= dict.fromkeys(piece)
        limits.check_columns(len(self._names), self._path)
        examined = self.examine(piece)
        self._stored |= dict.fromkeys(name for name in piece if name not in examined)
        for name, cells in examined.items():
            self._evidence[name].add(cells)
        return examined

    def examine(self, piece: pd.DataFrame) -> dict[str, Cells]:
        """The columns of raw cells, and those stored as another kind than the one given."""
        return {
            name: Cells(column)
            for name, column in piece.items()
            if values.holds_text(column)
            or self._given(name) not in (None, "date" if column.dtype.kind == "M" else "number")
        }

    def choices(self) -> dict[str, Choice]:
        """For each column of raw cells, by the pieces so far."""
        kinds = {name: self._kind(name) for name in self._evidence}
        pooled = {kind: self._pooled(kinds, kind) for kind in _DOUBTS}
        return {
            name: Choice(kind, 0 if kind == "text" else self._way(name, kind, pooled[kind]))
            for name, kind in kinds.items()
        }

    def settle(self) -> dict[str, Choice]:
        """The final choices. It is an error if the file leaves one in doubt."""
        if not self.rows or not self._names:
            advice = " If its one line is data, give --no-header (header=False in Python)."
            lone = self._source.has_header and self._source.description.startswith(("CSV", "xlsx"))
            raise ValueError(f"{self._path} has no rows of data.{advice * lone}")
        choices = self.choices()
        for name, choice in choices.items():
            if choice.way is None:
                value = self._evidence[name].votes[choice.kind].ambiguous
                raise ValueError(
                    f"The column {name!r} of {self._path} has {value!r}, and the file does not "
                    f"settle {_DOUBTS[choice.kind]}."
                )
        return choices

    def convert(
        self, piece: pd.DataFrame, cells: Mapping[str, Cells], choices: Mapping[str, Choice]
    ) -> pd.DataFrame:
        columns: dict[str, Any] = {}
        for name in self._names:
            if name in self._stored:
                columns[name] = piece[name].reset_index(drop=True)
            else:
                found = cells.get(name) or Cells(np.full(len(piece), None))
                columns[name] = convert(found, choices[name].kind, choices[name].way or 0)
        return pd.DataFrame(columns, copy=False)

    def finish(self, frame: pd.DataFrame, choices: Mapping[str, Choice]) -> pd.DataFrame:
        """Drops the empty columns that have no name, and makes whole numbers integers."""
        columns = {name: frame[name] for name in self._names if not self._is_padding(name)}
        for name, choice in choices.items():
            if choice.kind == "number" and self._evidence[name].whole[choice.way or 0] == self.rows:
                columns[name] = columns[name].astype(np.int64)
        return pd.DataFrame(columns, copy=False)

    def notes(self, choices: Mapping[str, Choice]) -> list[str]:
        notes = []
        if padding := sum(map(self._is_padding, self._names)):
            notes.append(f"Left out {counted(padding, 'empty column')} with no name.")
        for name, choice in choices.items():
            if choice.kind == "text":
                notes += self._why_text(name)
                continue
            votes = self._evidence[name].votes[choice.kind]
            if strays := self._evidence[name].strays(choice.kind):
                notes.append(
                    f"The column {name!r} holds {choice.kind}s, so {counted(strays, 'other cell')} "
                    f"in it, such as {shown(votes.stray or '')}, became missing."
                )
            if votes.ambiguous and votes.only[1 - (choice.way or 0)]:
                notes.append(
                    f"The column {name!r} writes {choice.kind}s in two ways. Those like "
                    f"{votes.ambiguous!r} were read with {_way_name(choice)}."
                )
            elif choice == Choice("number") and self._is_guess(name):
                notes.append(
                    f"In the column {name!r}, the comma of {votes.ambiguous!r} was taken to mark "
                    "thousands. If it marks decimals, give --decimal , (decimal=',' in Python)."
                )
        return notes

    def habits(self, choices: Mapping[str, Choice]) -> dict[str, int]:
        kinds = {name: choice.kind for name, choice in choices.items()}
        ways = {kind: winner(self._pooled(kinds, kind)) for kind in _DOUBTS}
        return {kind: way for kind, way in ways.items() if way is not None}

    def description(self, choices: Mapping[str, Choice]) -> str:
        ways = {Choice(*habit) for habit in self.habits(choices).items()}
        ways |= {
            choice
            for name, choice in choices.items()
            if choice.kind != "text" and self._evidence[name].votes[choice.kind].ambiguous
        }
        told = [Choice("number", 1), Choice("date", 0), Choice("date", 1)]
        return ", ".join([self._source.description, *(_way_name(c) for c in told if c in ways)])

    def _why_text(self, name: str) -> list[str]:
        """A note, if the column is so nearly numbers or dates that the user may expect those."""
        evidence = self._evidence[name]
        if evidence.codes or self._given(name) or name in self._source.kinds:
            return []
        return [
            f"The column {name!r} is mostly {kind}s, but was read as text because of "
            f"{counted(evidence.strays(kind), 'other cell')}, such as {shown(votes.stray or '')}."
            for kind, votes in evidence.votes.items()
            if votes.readable >= _MOSTLY * evidence.filled
        ]

    def _given(self, name: str) -> str | None:
        return self._exact.get(name) or self._folded.get(folded(name))

    def _kind(self, name: str) -> str:
        return self._given(name) or self._source.kinds.get(name) or self._evidence[name].kind()

    def _is_padding(self, name: str) -> bool:
        unnamed = name in self._source.unnamed and not self._given(name)
        return unnamed and not self._evidence[name].filled

    def _is_guess(self, name: str) -> bool:
        votes = self._evidence[name].votes["number"]
        return "," in (votes.ambiguous or "") and not any(votes.only) and not self._options.decimal

    def _pooled(self, kinds: Mapping[str, str], kind: str) -> list[int]:
        votes = [self._evidence[name].votes[kind] for name in kinds if kinds[name] == kind]
        return [sum(vote.only[way] for vote in votes) for way in (0, 1)]

    def _way(self, name: str, kind: str, pooled: list[int]) -> int | None:
        """The user's word; else the column's own cells; else the other columns'; else custom."""
        votes = self._evidence[name].votes[kind]
        if not votes.ambiguous:
            return 0
        if kind == "number" and self._options.decimal:
            return ".,".index(self._options.decimal)
        if kind == "date" and self._options.day_first is not None:
            return int(not self._options.day_first)
        if any(votes.only):
            return winner(votes.only)
        if kind == "date" and usual_order(votes.ambiguous) == 0:
            return 0
        if any(pooled):
            return winner(pooled)
        return 0 if kind == "number" and self._source.decimal else self._options.habits.get(kind)


def _way_name(choice: Choice) -> str:
    names = {"number": ("decimal points", "decimal commas"), "date": ("day first", "month first")}
    return names[choice.kind][choice.way or 0]
