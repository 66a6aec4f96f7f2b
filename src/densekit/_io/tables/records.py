"""Reads JSON Lines, with an object on each line, and JSON files that hold one list of objects."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from densekit._io import limits
from densekit._io.tables.names import distinct
from densekit._io.tables.source import COMMENTS, Source, counted, piece_rows
from densekit._io.tables.text import Text

_PLAIN = frozenset({str, int, float, type(None)})


def source(text: Text) -> Source:
    listed = next(filter(None, map(str.strip, text.lines())), "").startswith("[")

    def pieces(notes: list[str]) -> Iterator[pd.DataFrame]:
        keys: dict[str, None] = {}
        block: list[dict[str, Any]] = []
        for record in _listed(text) if listed else _lines(text, notes):
            block.append(record)
            if not record.keys() <= keys.keys():
                keys |= dict.fromkeys(record)
                limits.check_columns(len(keys), text.path)
            if len(block) >= piece_rows(len(keys)):
                yield _frame(block, list(keys))
                block = []
        if block:
            yield _frame(block, list(keys))

    return Source(pieces, text.describe("JSON" if listed else "JSON Lines"), text.notes)


def _frame(block: list[dict[str, Any]], keys: list[str]) -> pd.DataFrame:
    frame = pd.DataFrame([list(map(row.get, keys)) for row in block], columns=keys, dtype=object)
    return frame.set_axis(distinct([key.strip() for key in keys]), axis=1)


def _lines(text: Text, notes: list[str]) -> Iterator[dict[str, Any]]:
    comments = 0
    for number, line in enumerate(text.lines(), 1):
        if line.startswith(COMMENTS):
            comments += 1
        elif line.strip():
            yield _record(_parsed(line.rstrip(), number, text), "Line", number, text)
    if comments:
        notes.append(f"Skipped {counted(comments, 'comment')}.")


def _listed(text: Text) -> Iterator[dict[str, Any]]:
    lines, size = [], 0
    for line in text.lines():
        lines.append(line)
        if (size := size + len(line)) > limits.MOST_JSON_CHARACTERS:
            raise ValueError(
                f"{text.path} is one JSON list, and longer than the limit for that of "
                f"{limits.MOST_JSON_CHARACTERS:,} characters. Save it as JSON Lines."
            )
    for number, value in enumerate(_parsed("".join(lines), 1, text), 1):
        yield _record(value, "Item", number, text)


def _parsed(content: str, line: int, text: Text) -> Any:
    try:
        return json.loads(content, strict=False)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise ValueError(
            f"Line {line:,} of {text.path} is not valid JSON ({getattr(error, 'msg', error)}). "
            "Give an object on each line, or one list of objects."
        ) from None


def _record(value: Any, unit: str, number: int, text: Text) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(
            f'{unit} {number:,} of {text.path} is not an object such as {{"name": 1}}.'
        )
    return value if _PLAIN.issuperset(map(type, value.values())) else dict(_flat(value, ""))


def _flat(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """An inner object's fields become `outer.inner`. Lists and truth values become text."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if type(value) in _PLAIN else str(value)
