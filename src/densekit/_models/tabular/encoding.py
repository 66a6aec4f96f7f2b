"""Turns a table's columns into what the network reads: plain inputs, and positions in its table.

What is learnt from the training rows is a list of parts. Each is a dict of numbers, arrays and
text, which a model file holds as it is. docs/files.md gives the keys.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import pandas as pd

from densekit._io.tables import values
from densekit._io.tables.cells import factorized, spell
from densekit._models.tabular.columns import is_spelt
from densekit._plan.network import ENTRY_GRAIN, ENTRY_WIDTH
from densekit._typing import Array

Part = dict[str, Any]

#: A number is embedded once for each of these counts of knots, which lie at its quantiles. Tables
#: of many numbers get fewer embeddings, so that there are at most `_MOST_EMBEDDINGS`.
_KNOTS, _MOST_EMBEDDINGS = (8, 31, 127), 192
_ROWS_PER_KNOT = 40
#: Among more categories than `_FEW`, those with fewer rows than `_RARE` share one entry.
_FEW, _RARE, _MOST_CATEGORIES = 30, 4, 50_000
_UNKNOWN, _MISSING, _FIRST = range(3)
_LARGEST = 1e300
_DATE_FIELDS: dict[str, Callable[[Any], Any]] = {
    "time": lambda dates: (dates.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D"),
    "day_of_year": lambda dates: dates.day_of_year,
    "day_of_month": lambda dates: dates.day,
    "weekday": lambda dates: dates.day_of_week,
    "hour": lambda dates: dates.hour + dates.minute / 60,
}


def _fields(column: pd.Series, part: Part) -> tuple[dict[str, Array], int]:
    """The numbers that a column gives, by name, and how many of its cells could not be read."""
    if part["kind"] == "number":
        numbers, unread = values.as_numbers(column, part["way"])
        return {"value": np.clip(numbers, -_LARGEST, _LARGEST)}, unread
    times, unread = values.as_dates(column, part["way"], part["zone"])
    dates = pd.DatetimeIndex(times)
    return {name: np.asarray(get(dates), float) for name, get in _DATE_FIELDS.items()}, unread


def _keys(column: pd.Series, kept: Container[str]) -> tuple[Array, list[str]]:
    """Each row's place among the distinct values, or -1; and those as text.

    A spelling of a missing value, such as NA, is a value if it is among those `kept`.
    """
    codes, distinct = factorized(column)
    spelt = pd.Series(list(map(spell, distinct)), dtype=object)
    text = values.as_text(spelt).astype(object).mask(spelt.map(kept.__contains__), spelt)
    places, keys = pd.factorize(text)
    return np.append(places, -1)[codes], list(keys)


def learn(frame: pd.DataFrame, kinds: dict[str, str]) -> list[Part]:
    numbers = sum({"number": 1, "date": len(_DATE_FIELDS)}.get(kind, 0) for kind in kinds.values())
    knots = [count for count in _KNOTS if count * _ROWS_PER_KNOT <= len(frame)]
    knots = knots[: _MOST_EMBEDDINGS // max(1, numbers)]
    parts = []
    for name, kind in kinds.items():
        if kind == "category":
            parts.append({"column": name, "kind": kind} | _learn_categories(frame[name]))
        elif kind in ("number", "date"):
            parts += _learn_fields(frame[name], kind, knots)
    return parts


def _learn_fields(column: pd.Series, kind: str, knots: list[int]) -> list[Part]:
    form = {"column": column.name, "kind": kind, "spelt": is_spelt(column)}
    form |= {"way": values.way_of(column, kind), "zone": values.zone_of(column)}
    fields, unread = _fields(column, form)
    if unread and all(np.isnan(x).all() for x in fields.values()):
        raise ValueError(f"No cell of the column {column.name!r} can be read as a {kind}.")
    learnt = {field: _learn_number(x, knots) for field, x in fields.items()}
    return [form | {"field": field} | part for field, part in learnt.items() if part]


def _learn_number(x: Array, counts: list[int]) -> Part | None:
    present = np.sort(x[~np.isnan(x)])
    if not len(present) or (present[0] == present[-1] and len(present) == len(x)):
        return None
    low, centre, high = np.quantile(present, [0.25, 0.5, 0.75])
    distinct, knots = np.unique(present), list[Array]()
    for count in counts if len(distinct) > 2 else ():
        # Half the weight is on distinct values, so that one common value does not take most knots.
        ranks = np.searchsorted(present, distinct, "right") / len(present)
        ranks = (ranks - ranks[0]) / (1 - ranks[0]) + np.linspace(0, 1, len(distinct))
        chosen = np.searchsorted(ranks, np.linspace(0, ranks[-1], count))
        knots.append(distinct if len(distinct) <= count else distinct[np.unique(chosen)])
        if len(distinct) <= count:
            break
    return {
        "centre": float(centre),
        "scale": float(high - low or (present[-1] - present[0]) / 2 or 1),
        "marks_missing": len(present) < len(x),
        "knots": knots,
    }


def _learn_categories(column: pd.Series) -> Part:
    declared = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else ()
    codes, keys = _keys(column, set(map(spell, declared)) - {""})
    counts = np.bincount(codes + 1, minlength=len(keys) + 1)[1:]
    order = sorted(range(len(keys)), key=lambda i: (-counts[i], keys[i]))
    own = len(keys) if len(keys) <= _FEW else min(int((counts >= _RARE).sum()), _MOST_CATEGORIES)
    return {
        "values": np.array([keys[i] for i in order], object),
        "own": own,
        "copies": 1 + (own > 4) + (own > 30) + (own > 300),
    }


def _entries(part: Part) -> list[int]:
    """The entries that each of its embeddings uses. A number's last is for a missing value."""
    if part["kind"] == "category":
        return [_FIRST + part["own"]] * part["copies"]
    return [len(knots) + 1 for knots in part["knots"]]


def shape_of(parts: list[Part]) -> tuple[int, tuple[int, ...]]:
    """The plain inputs and each embedding's entries, padded as the stage "table" needs."""
    plain = sum(1 + part["marks_missing"] for part in parts if part["kind"] != "category")
    sizes = (count + -count % ENTRY_GRAIN for part in parts for count in _entries(part))
    return plain + -plain % ENTRY_WIDTH, tuple(sizes)


def category_entries(parts: list[Part]) -> Iterator[slice]:
    """The entries of the categories that have their own."""
    start = 0
    for part in parts:
        for count in _entries(part):
            if part["kind"] == "category":
                yield slice(start + _FIRST, start + count)
            start += count + -count % ENTRY_GRAIN


def encode(frame: pd.DataFrame, parts: list[Part]) -> tuple[Array, Counter[str]]:
    """The network's input, and the number of unfamiliar cells in each column that has any."""
    passed, sizes = shape_of(parts)
    X, unfamiliar = np.zeros((passed + len(sizes), len(frame)), np.float32), Counter[str]()
    plain, positions = iter(X[:passed]), iter(X[passed:])
    fields, last = dict[str, Array](), None
    for part in parts:
        name = part["column"]
        if part["kind"] == "category":
            entries, unfamiliar[name] = _category_positions(frame[name], part)
            for _ in range(part["copies"]):
                next(positions)[:] = entries
            continue
        if name != last:
            (fields, unfamiliar[name]), last = _fields(frame[name], part), name
        x = fields[part["field"]]
        missing = np.isnan(x)
        with np.errstate(over="ignore"):
            z = np.clip((x - part["centre"]) / part["scale"], -1e6, 1e6)
        next(plain)[:] = np.where(missing, 0, z / np.sqrt(1 + np.square(z / 3)))
        if part["marks_missing"]:
            next(plain)[:] = missing
        for knots in part["knots"]:
            at = np.interp(np.where(missing, part["centre"], x), knots, np.arange(len(knots)))
            next(positions)[:] = np.where(missing & part["marks_missing"], len(knots), at)
    return np.ascontiguousarray(X.T), +unfamiliar


def _category_positions(column: pd.Series, part: Part) -> tuple[Array, int]:
    known = pd.Index(part["values"], dtype=object)
    codes, keys = _keys(column, known)
    places = known.get_indexer(pd.Index(keys, dtype=object))
    if (places < 0).any():
        # A reader may have made numbers of codes such as "007", or booleans of "true".
        loose = pd.Index(map(_loosely, known))
        lone = np.flatnonzero(~loose.duplicated(keep=False))
        again = np.append(lone, -1)[loose[lone].get_indexer(pd.Index(map(_loosely, keys)))]
        places = np.where(places < 0, again, places)
    entries = np.where((places < 0) | (places >= part["own"]), _UNKNOWN, _FIRST + places)
    unseen = np.append(places < 0, False)[codes]
    return np.append(entries, _MISSING)[codes], int(unseen.sum())


def _loosely(key: str) -> str:
    return key.casefold().removesuffix(".0").lstrip("0")
