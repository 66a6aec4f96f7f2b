"""Reads numbers from text, both with a decimal point and with a decimal comma."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from densekit._typing import Array

_SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
    | {"\N{RIGHT SINGLE QUOTATION MARK}": "'"}
    | {chr(code + 0xFEE0): chr(code) for code in b"0123456789.,+-%"}  # full-width forms
)
_CURRENCY = r"(?:(?:US|R|A|C)?\$|[€£¥₹₩₽₺]|USD|EUR|GBP|CHF)"
_DRESSED = re.compile(
    rf"(?P<open>\()?(?P<sign>[+-])? ?(?:{_CURRENCY} ?)?(?P<inner>[-(])?"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?[.,]?(?:[eE][+-]?[0-9]+)?|(?i:inf|infinity))"
    rf" ?(?:(?P<percent>%)|{_CURRENCY})?(?P<close>[-)])?"
)


def _grammar(mark: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|[1-9]\d?(?:,\d\d)+[{group}]\d{{3}}"
    return re.compile(rf"(?:{grouped}|\d*)(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?|(?i:inf|infinity)")


_WAYS = [
    (_grammar(".", ","), str.maketrans("", "", ",' ")),
    (_grammar(",", "."), str.maketrans(",", ".", ".' ")),
]
_PLAIN = {mark: re.compile(rf"[+-]?[0-9]+(?:[{mark}][0-9]*)?(?:[eE][+-]?[0-9]+)?") for mark in ".,"}
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_CODE = re.compile(r"\n0[0-9]+\n")


def matches(pattern: re.Pattern[str], text: Array) -> Array:
    return np.fromiter(map(bool, map(pattern.fullmatch, text)), bool, len(text))


def read(text: Array) -> Array:
    """(2, values): each read with a decimal point and with a decimal comma, or else NaN."""
    joined = "".join(text)
    mark = "," if joined.count(",") > joined.count(".") else "."
    if not joined.encode(errors="replace").translate(None, f"0123456789eE+-{mark}".encode()):
        with suppress(ValueError):
            return _read_plain(text, mark)
    readings = np.empty((2, len(text)))
    plain = matches(_PLAIN[mark], text)
    readings[:, plain] = _read_plain(text[plain], mark)
    readings[:, ~plain] = _read_dressed(text[~plain])
    return readings


def has_codes(text: Array, values: Array) -> bool:
    """Whether some would change as numbers: leading zeros, or more digits than a float keeps."""
    long = text[np.abs(values) >= 2**53]
    return any(map(str.isdigit, long)) or bool(_CODE.search("\n".join(["", *text, ""])))


def _read_plain(text: Array, mark: str) -> Array:
    """For digits with at most one mark, which most columns are."""
    strings = text.astype(np.dtypes.StringDType())
    place = np.strings.find(strings, mark)
    values = (text if mark == "." else np.strings.replace(strings, ",", ".")).astype(np.float64)
    other = np.where(place < 0, values, np.nan)
    size = np.abs(values)
    three = (place > 0) & (np.strings.str_len(strings) - place == 4) & (size >= 1) & (size < 1000)
    three[three] = matches(_GROUPED, text[three])
    other[three] = np.round(1000 * values[three])
    return np.stack([values, other] if mark == "." else [other, values])


def _read_dressed(text: Array) -> Array:
    """For thousands separators, currencies, percentages and accountants' negatives."""
    readings = np.full((2, len(text)), np.nan)
    if not "".join(text).isascii():
        text = pd.Series(text, dtype=object).str.translate(_SIGNS).to_numpy(object)
    if not (found := np.flatnonzero(matches(_DRESSED, text))).size:
        return readings
    parts = pd.Series(text[found], dtype=object).str.extract(_DRESSED)
    opened = parts["open"].notna() | (parts["inner"] == "(")
    minus = opened | (parts[["sign", "inner", "close"]] == "-").any(axis=1)
    factor = np.where(opened == (parts["close"] == ")"), np.where(minus, -1.0, 1.0), np.nan)
    factor[parts["sign"].eq("+") & parts["digits"].str.contains(" ")] = np.nan  # a telephone
    divisor = np.where(parts["percent"].notna(), 100.0, 1.0)
    for way, (grammar, marks) in enumerate(_WAYS):
        valid = matches(grammar, parts["digits"].to_numpy(object))
        values = parts["digits"][valid].str.translate(marks).to_numpy(object).astype(np.float64)
        readings[way, found[valid]] = values * factor[valid] / divisor[valid]
    return readings
