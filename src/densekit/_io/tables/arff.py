"""Reads Weka's ARFF files, dense or sparse, through the liac-arff that scikit-learn keeps."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pandas as pd
from sklearn.externals import _arff as liac

from densekit._io import limits
from densekit._io.tables.source import Source, piece_rows, shown
from densekit._io.tables.text import Text

_ATTRIBUTE = re.compile(r"""@attribute\s+('.*?'|".*?"|[^\s{]+)\s*(.*)""", re.IGNORECASE)
_COMMENT = re.compile(r"\s*%[^}]*$")
_KINDS = {"numeric": "number", "real": "number", "integer": "number", "date": "date"}
_CAUSES = {
    liac.BadDataFormat: "does not have one value for each attribute",
    liac.BadNominalValue: "has a value that its attribute does not list",
    liac.BadNumericalValue: "has text where its attribute is a number",
    liac.BadAttributeName: "repeats an attribute's name",
    liac.BadAttributeType: "has a type other than numeric, string, date or a list of values",
}


def source(text: Text) -> Source:
    start = _Reader(text)
    kinds = dict(zip(start.names, start.kinds, strict=True))

    def pieces(notes: list[str]) -> Iterator[pd.DataFrame]:
        reader = _Reader(text)
        while block := reader.rows(piece_rows(len(kinds))):
            yield pd.DataFrame(block, columns=reader.names, dtype=object)

    return Source(pieces, text.describe("ARFF"), text.notes, kinds=kinds)


class _Reader:
    def __init__(self, text: Text) -> None:
        self._text, self._number, self._line = text, 0, ""
        self.kinds: list[str] = []
        with self._naming_the_line():
            content = liac.load(self._lines(), return_type=liac.DENSE_GEN)
        self.names = [name for name, _ in content["attributes"]]
        self._rows = content["data"]

    def rows(self, count: int) -> list[list[Any]]:
        with self._naming_the_line():
            return list(islice(self._rows, count))

    def _lines(self) -> Iterator[str]:
        for number, line in enumerate(self._text.lines(), 1):
            line = line.strip()
            self._number, self._line = number, line
            yield self._declaration(line) if line.startswith("@") else line

    def _declaration(self, line: str) -> str:
        """In the spelling that liac-arff needs. It knows no dates, and cuts an integer's 2.5."""
        if line.lower().startswith("@relation"):
            return "@relation table"
        if not line.lower().startswith("@attribute"):
            return line
        if not (found := _ATTRIBUTE.fullmatch(line)):
            raise liac.BadLayout
        name, declared = found.groups()
        word = re.split(r"\W", declared.lower())[0]
        self.kinds.append(_KINDS.get(word, "text"))
        limits.check_columns(len(self.kinds), self._text.path)
        plain = {"number": "numeric", "date": "string"}.get(self.kinds[-1])
        return f"@attribute {name} {plain or _COMMENT.sub('', declared)}"

    @contextmanager
    def _naming_the_line(self) -> Iterator[None]:
        try:
            yield
        except (liac.ArffException, IndexError) as error:
            cause = _CAUSES.get(type(error), "is not ARFF, or the file ends there too soon")
            raise ValueError(
                f"Line {self._number:,} of {self._text.path} {cause}: {shown(self._line)}."
            ) from None
