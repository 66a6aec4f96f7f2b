"""What fits that run together share: one copy of the data, and what has been worked out from it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from densekit._models import inputs
from densekit._plan.inputs import Dataset, Order
from densekit._training.loop import Loop
from densekit._typing import Array

Made = TypeVar("Made")


class Whole:
    """The features of which each fold is some rows."""

    def __init__(self, X: Any) -> None:
        self._given = X

    @cached_property
    def X(self) -> Any:
        """As engines read them. None if they cannot, though some folds may still be readable."""
        try:
            return inputs.check_host_matrix(inputs.to_host(self._given, "X"))
        except (ValueError, TypeError):
            return None


@dataclass(eq=False)
class Company:
    """Fits on the same training rows, which may be those `rows` of a `whole`."""

    #: The number of fits in the whole job, by which a GPU is judged worth starting.
    size: int = 1
    whole: Whole | None = None
    rows: Any = None
    #: Features that the models will be asked about, each with its rows of the whole.
    asked: Sequence[tuple[Any, Any]] = ()
    _made: dict[Hashable, tuple[Any, Any]] = field(default_factory=dict)

    def times(self, count: int) -> "Company":
        """The same company, with each fit an ensemble of that many."""
        return self.once(count, [], lambda: replace(self, size=self.size * count))

    def once(self, key: Hashable, given: Sequence[Any], make: Callable[[], Made]) -> Made:
        """What `make` gave for that key and those very objects."""
        key = key, *map(id, given)
        if key not in self._made:
            self._made[key] = make(), given  # kept, so that no other object gets their identities
        return self._made[key][0]

    def _has_whole_of(self, X: Any) -> bool:
        whole = self.whole.X if self.whole else None
        return (
            whole is not None
            and (type(whole), whole.dtype) == (type(X), X.dtype)
            and X.shape == (len(self._places[0]), whole.shape[1])
            and all(map(len, self._places))
        )

    @cached_property
    def _places(self) -> list[Array]:
        """The training rows and those asked about, from indices that may be negative, or masks."""
        assert self.whole is not None
        everyone = np.arange(self.whole.X.shape[0], dtype=np.int32)
        return [everyone[np.asarray(rows)] for rows in (self.rows, *(r for _, r in self.asked))]

    def on_whole(self, data: Dataset) -> tuple[Dataset, Array | None]:
        """The data over all the rows of the whole, and where its own lie. Or else itself."""
        if not self._has_whole_of(data.X):
            return data, None
        assert self.whole is not None
        X, rows = self.whole.X, self._places[0]

        def spread(values: Array | None) -> Array | None:
            def make() -> Array:
                assert values is not None
                wide = np.zeros((X.shape[0], *values.shape[1:]), values.dtype)
                wide[rows] = values
                return wide

            return values if values is None else self.once("spread", [values], make)

        return self.once(
            "whole",
            [data],
            lambda: (replace(data, X=X, y=spread(data.y), weights=spread(data.weights)), rows),
        )

    def questions(self) -> list[Order]:
        """The rows of `asked`. Only for data that is `on_whole`."""
        return [Order(len(rows), rows) for rows in self._places[1:]]


def held_by(loop: Loop, *others: Any) -> dict[int, int]:
    """The size of each array that a waiting loop keeps in memory, by identity."""
    sets = [loop.data, *([loop.validation.rows.data] if loop.validation else [])]
    arrays: list[Any] = [*(a for data in sets for a in (data.X, data.y, data.weights)), *others]
    arrays += [loop.state.parameters, loop.state.slots]
    return {
        id(a): 2 * a.data.nbytes if sparse.issparse(a) else getattr(a, "nbytes", 0) for a in arrays
    }
