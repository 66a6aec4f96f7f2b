"""What a report holds. All of its text is plain text."""

from collections.abc import Sequence
from dataclasses import dataclass

from densekit._typing import Array


@dataclass(frozen=True)
class Figure:
    """A headline number."""

    name: str
    value: str
    remark: str = ""


@dataclass(frozen=True)
class Curves:
    title: str
    name: str
    #: For each member of the ensemble, a value for each epoch.
    members: Sequence[Sequence[float]]
    #: Each member's epoch whose weights were kept, from 1.
    kept: Sequence[int] = ()


@dataclass(frozen=True, eq=False)
class Outcomes:
    """A label or a number for each scored row."""

    actual: Array
    predicted: Array
    are_classes: bool


@dataclass(frozen=True, eq=False)
class Importance:
    names: Sequence[str]
    #: How much worse the score is with each column shuffled, and the deviation between shuffles.
    means: Array
    deviations: Array
    method: str


@dataclass(frozen=True)
class Listing:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: So many of the first columns hold text, and the others figures.
    names: int = 1


@dataclass(frozen=True)
class Report:
    title: str
    figures: Sequence[Figure] = ()
    #: Sentences on what was read and decided.
    facts: Sequence[str] = ()
    curves: Sequence[Curves] = ()
    outcomes: Outcomes | None = None
    importance: Importance | None = None
    listings: Sequence[Listing] = ()
    footer: str = ""
