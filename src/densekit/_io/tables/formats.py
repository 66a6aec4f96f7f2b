"""Tells a file's format from its content."""

import re
import zipfile
from pathlib import Path
from typing import IO

from densekit._io.fasta import holds_sequences
from densekit._io.tables import unpacking
from densekit._io.tables.source import COMMENTS, Options, flag
from densekit._io.tables.text import wide_encoding

_START_BYTES = 1 << 18
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x19]")
_ARFF = re.compile(r"@(relation|attribute)\s", re.IGNORECASE)
_JSON = re.compile(r'\s*(\[\s*)?\{\s*["}]')
_LIBSVM = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?(,\d+)*(\s+(qid|-?\d+):[^\s:,;|]*)+\s*(#.*)?")
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an Excel 97-2003 workbook, or one with a password",
    b"ARROW1": "an Arrow or Feather file",
    b"SQLite format 3": "an SQLite database",
    b"%PDF-": "a PDF file",
    b"<!DOCTYPE": "a web page",
    b"<!doctype": "a web page",
    b"<html": "a web page",
    b"<?xml": "an XML file",
    b"version https://git-lfs": "a Git LFS pointer to a file that was not fetched",
}


def is_table(path: Path) -> bool:
    """Whether a file is for the table readers, and not one of arrays, sequences or a model."""
    if not path.is_file():
        return path.exists() and not path.is_dir()  # a pipe, which a look would use up
    try:
        start = unpacking.beginning(path, 4096)
    except ValueError:  # the readers will say what is wrong with it
        return True
    if start.startswith(b"PK\3\4"):
        return b".npy" not in start[:300]
    if start.startswith((b"PAR1", *_FOREIGN)):
        return True
    is_text = len(start) > 1 and not _is_binary(start) and not b"\x93NUMPY".startswith(start[:6])
    return is_text and start not in b"PK\3" and not holds_sequences(path)


def find(file: IO[bytes], path: Path, options: Options) -> str:
    start = file.read(_START_BYTES)
    if not start:
        raise ValueError(f"{path} is empty.")
    if options.format:
        return options.format
    if start.startswith(b"PAR1") and _CONTROL.search(start):
        return "parquet"
    if start.startswith(b"PK\3\4") and _is_workbook(file):
        return "xlsx"
    if foreign := next((what for magic, what in _FOREIGN.items() if start.startswith(magic)), None):
        raise ValueError(f"{path} is {foreign}. Save its table as CSV, xlsx or Parquet.")
    if _is_binary(start[:4096]) and not options.encoding:
        raise ValueError(
            f"{path} is not a table in CSV, Parquet, xlsx, JSON Lines, LIBSVM or ARFF format. "
            f"Save it as one of those or, if it is text, give {flag('encoding')}."
        )
    if options.separator:
        return "csv"
    encoding = options.encoding or wide_encoding(start) or "utf-8"
    return _text_format(start.decode(encoding, "replace").lstrip("\N{ZERO WIDTH NO-BREAK SPACE}"))


def _is_binary(start: bytes) -> bool:
    controls = b"\0" in start[:8] or 100 * len(_CONTROL.findall(start)) > len(start)
    return controls and not wide_encoding(start)


def _is_workbook(file: IO[bytes]) -> bool:
    try:
        return any(name.startswith("xl/") for name in zipfile.ZipFile(file).namelist())
    except zipfile.BadZipFile:
        return False


def _text_format(start: str) -> str:
    lines = [
        line
        for line in map(str.strip, start.splitlines())
        if line and not line.startswith(("%", *COMMENTS))
    ]
    if lines and _ARFF.match(lines[0]):
        return "arff"
    if _JSON.match("".join(lines[:3])):
        return "jsonl"
    # A row of zeros is a label alone.
    paired = [
        line[:1000].rpartition(" ")[0] if len(line) > 1000 else line
        for line in lines
        if len(line.split(None, 1)) > 1
    ][:20]
    if 2 * sum(bool(_LIBSVM.fullmatch(line)) for line in paired) > len(paired):
        return "libsvm" if re.match(r"[-+.\d]", lines[0]) else "csv"
    return "csv"
