"""Turns a file's bytes into lines."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from densekit._io import limits
from densekit._io.tables.source import flag

_BLOCK_BYTES = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LATIN = ["cp1252", "cp1250", "cp1254"]
_OLD_LATIN = ["cp850", "mac_roman"]  # these have letters where cp1252 has signs
_OTHER_SCRIPTS = [f"cp{page}" for page in (1251, 1253, 1255, 1256, 874, 932, 949, 950)]
_OTHER_SCRIPTS += ["gb18030", "euc_jp", "koi8_r"]
_WESTERN_ALLOWANCE = 0.1  # of charset-normalizer's measure of disorder, from 0 to 1


class Text:
    """A text file and its encoding. `notes` say if that is a guess."""

    def __init__(self, file: IO[bytes], path: Path, encoding: str | None) -> None:
        self._file, self.path = file, path
        self.notes: list[str] = []
        file.seek(0)
        self.encoding = encoding or wide_encoding(file.read(4096)) or self._narrow_encoding()

    def lines(self) -> Iterator[str]:
        """From the start, each with its ending. Only the newest of these iterators may be used."""
        self._file.seek(0)
        reader = io.TextIOWrapper(_Borrowed(self._file), self.encoding, newline="")
        most = limits.MOST_LINE_CHARACTERS
        try:
            for number, line in enumerate(iter(partial(reader.readline, most + 1), ""), 1):
                if len(line) > most:
                    raise ValueError(
                        f"Line {number:,} of {self.path} is longer than the limit of {most:,} "
                        "characters."
                    )
                if "\0" in line:
                    raise ValueError(
                        f"Line {number:,} of {self.path} has a zero byte. The file is damaged, or "
                        f"else needs {flag('encoding')}."
                    )
                yield line.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")
        except UnicodeError:
            raise self._undecodable(self.encoding) from None

    def describe(self, *parts: str) -> str:
        return ", ".join([*parts, self.encoding] if self.encoding != "utf-8" else parts)

    def _narrow_encoding(self) -> str:
        if self._first_bad_line("utf-8") is None:
            return "utf-8"
        from charset_normalizer import from_bytes

        sample = self._beyond_ascii()
        decoded = sample.decode(errors="replace")
        bad = decoded.count("\N{REPLACEMENT CHARACTER}")
        if sum(not character.isascii() for character in decoded) > 3 * bad:  # damaged UTF-8
            raise self._undecodable("utf-8")
        old = bool(re.search(rb"[A-Za-z][\x80-\x90\x9a-\x9f][a-z]", sample))
        runs = bool(re.search(rb"[\x80-\xff]{3}", sample))
        pages = _LATIN + _OLD_LATIN * old + _OTHER_SCRIPTS * runs
        guesses = from_bytes(sample, cp_isolation=pages, preemptive_behaviour=False)
        best = guesses.best()
        # A few accents fit many code pages equally well, and the Western one is the commonest.
        western = best is None or any(
            "cp1252" in guess.could_be_from_charset
            and guess.chaos <= best.chaos + _WESTERN_ALLOWANCE
            and not runs
            for guess in guesses
        )
        encoding = "cp1252" if western else best.encoding
        self.notes.append(
            f"The file is not UTF-8, and was read as {encoding}. If its letters look wrong, give "
            f"{flag('encoding')}."
        )
        return encoding

    def _beyond_ascii(self) -> bytes:
        self._file.seek(0)
        sample = bytearray()
        while len(sample) < _BLOCK_BYTES // 16 and (line := self._file.readline(_BLOCK_BYTES)):
            if not line.isascii():
                sample += line
        return bytes(sample)

    def _first_bad_line(self, encoding: str) -> int | None:
        self._file.seek(0)
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        try:
            while block := self._file.read(_BLOCK_BYTES):
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        except UnicodeError:
            return line
        return None

    def _undecodable(self, encoding: str) -> ValueError:
        return ValueError(
            f"Line {self._first_bad_line(encoding) or 1:,} of {self.path} is not {encoding} text. "
            f"Correct it, or give {flag('encoding')}."
        )


class _Borrowed(io.BufferedIOBase):
    """Lets a reader use a file without closing it."""

    name = ""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        return self._file.read(size)


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, by a byte-order mark or by the zero byte beside each ASCII character."""
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    for name, low, high in (
        ("utf-16-le", start[::2], start[1::2]),
        ("utf-16-be", start[1::2], start[::2]),
    ):
        if 2 * high.count(0) > len(high) > 1 and 20 * low.count(0) < len(low) and b"\n" in low:
            return name
    return None
