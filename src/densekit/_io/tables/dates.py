"""Reads dates from text, both with the day first and with the month first.

A date is a float of microseconds from 1970 in UTC, so that it is handled as a number is.
"""

import re

import numpy as np
import pandas as pd

from densekit._io.tables.numerals import matches
from densekit._typing import Array

_MONTHS = [
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
]
_MONTH_NUMBERS = {name[:n]: i for i, name in enumerate(_MONTHS, 1) for n in (3, 4, 9)}
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_NAME = r"(?P<name>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_FORMS = [
    re.compile(f"^(?:{form})$", re.IGNORECASE | re.ASCII)
    for form in (
        r"(?P<year>\d{4})[-/.] ?(?P<month>\d\d?)[-/.] ?(?P<day>\d\d?)\.?",
        r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
        rf"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/]{_YEAR}",
        # 1.2.10 is a version.
        rf"(?=\d\d\.\d\d\.|.*\d{{4}})(?P<first>\d\d?)\. ?(?P<second>\d\d?)\. ?{_YEAR}",
        rf"{_DAY}[-/ ]?{_NAME},?[-/ ]?{_YEAR}",
        rf"{_NAME}[-/ ]{_DAY},?[-/ ]{_YEAR}",
        rf"(?P<year>\d{{4}})[-/ ]{_NAME}[-/ ]{_DAY}",
        rf"{_NAME}[- ](?P<year>(?:19|20)\d\d)",
    )
]
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?(?:Z|[+-]\d\d:\d\d)?)?")
_PARTS = re.compile(
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
    r"(?P<date>(?:[a-z]{3,9}\.?[-/ ])?\d[-/., a-z\d]{1,22}?\d\.?)"
    r"(?:(?:T|,?\s+(?:at )?)(?P<time>\d\d?:\d\d.{0,24}))?$",
    re.IGNORECASE,
)
_TIME = re.compile(
    r"^(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,](?P<part>\d+))?)?"
    r"\s?(?:(?P<half>[ap])\.?m\.?)?\s?(?:Z|UTC|GMT)?"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?$",
    re.IGNORECASE,
)


def read(text: Array) -> Array:
    """(2, values): each read with the day first and with the month first, or else NaN."""
    readings = np.full((2, len(text)), np.nan)
    if (iso := matches(_ISO, text)).any():
        times = pd.to_datetime(text[iso], format="ISO8601", utc=True, errors="coerce")
        readings[:, iso] = _microseconds(times.tz_localize(None).to_numpy())
    others = np.flatnonzero(~iso)
    if (others := others[matches(_PARTS, text[others])]).size:
        parts = pd.Series(text[others], dtype=object).str.extract(_PARTS)
        day_codes, days = pd.factorize(parts["date"].to_numpy(object))
        time_codes, clocks = pd.factorize(parts["time"].fillna("0:00").to_numpy(object))
        readings[:, others] = _days(days)[:, day_codes] + _times(clocks)[time_codes]
    return readings


def as_datetimes(microseconds: Array) -> Array:
    return microseconds.astype("timedelta64[us]") + np.datetime64(0, "us")


def _microseconds(times: Array) -> Array:
    return np.where(np.isnat(times), np.nan, times.astype("datetime64[us]").astype(np.int64))


def _days(text: Array) -> Array:
    readings = np.full((2, len(text)), np.nan)
    for form in _FORMS:
        if not (found := matches(form, text)).any():
            continue
        parts = pd.Series(text[found], dtype=object).str.extract(form)
        if "name" in parts:
            parts["month"] = parts.pop("name").str.lower().map(_MONTH_NUMBERS)
        fields = {name: parts[name].to_numpy(np.float64) for name in parts}
        year = fields["year"]
        year = year + np.select([year < 69, year < 100], [2000, 1900])  # as POSIX has it
        if "first" in fields:
            readings[0, found] = _assemble(year, fields["second"], fields["first"])
            readings[1, found] = _assemble(year, fields["first"], fields["second"])
        else:
            day = fields.get("day", np.ones_like(year))
            readings[:, found] = _assemble(year, fields["month"], day)
    return readings


def _assemble(year: Array, month: Array, day: Array) -> Array:
    months = np.nan_to_num(12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(valid & (year >= 1000), _microseconds(days), np.nan)


def _times(text: Array) -> Array:
    parts = pd.Series(text, dtype=object).str.extract(_TIME).astype(object)

    def field(name: str) -> Array:
        return np.nan_to_num(parts[name].to_numpy(np.float64))

    hour = parts["hour"].to_numpy(np.float64)
    hour = np.where(parts["half"].isna(), hour, hour % 12 + 12 * parts["half"].isin(["p", "P"]))
    offset = np.where(parts["sign"] == "-", -1, 1) * (60 * field("hours") + field("minutes"))
    fraction = ("0." + parts["part"].fillna("")).to_numpy(object).astype(np.float64)
    minutes = 60 * hour + field("minute") - offset
    return np.round(1e6 * (60 * minutes + field("second") + fraction))
