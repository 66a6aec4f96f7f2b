"""What every model has: arguments, an engine that it keeps, and a state that can be stored."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from densekit._engines import ranks
from densekit._models.devices import EngineKeeper, portable_choice, precision_on
from densekit._training import checkpoints
from densekit._training.together import Fit, run_alone

_TRANSIENT = ("_shown", "_engines", "_answers")


class Interrupted(UserWarning):
    """Ctrl-C ended a fit, and the model holds the weights that it had reached."""


def fixed(value: object) -> Any:
    """Stands for an argument that shared code reads, in a model that does not offer it."""
    return property(lambda _: value, doc="Fixed for this model.")


class Model(BaseEstimator, ABC):
    device: str
    precision: str
    max_data_memory: float | None = None

    #: The fitted state that a model file holds: each attribute, by its name there.
    _stored: ClassVar[dict[str, str]]
    #: Those of the names that are lists of other models.
    _parts: ClassVar[tuple[str, ...]] = ()

    def _keep_arguments(self, given: dict[str, Any]) -> None:
        for name, value in given.items():
            if name != "self":
                setattr(self, name, value)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @abstractmethod
    def __sklearn_is_fitted__(self) -> bool: ...

    @abstractmethod
    def _check_consistent(self) -> None:
        """Raises `ValueError` unless the fitted attributes describe one model."""

    @abstractmethod
    def _describe(self) -> list[str]:
        """Lines for `densekit info`."""

    @property
    def _speaks(self) -> bool:
        return bool(self.verbose) and ranks.current().rank == 0

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)

    def _forget(self, *kept: str) -> None:
        """Drops what an earlier fit left."""
        for name in {*self._stored.values(), "_notes"}.difference(kept):
            self.__dict__.pop(name, None)

    def _drop_answers(self) -> None:
        """Forgets the predictions that a fit in company made for the rows it was asked about."""
        self.__dict__.pop("_answers", None)

    @contextmanager
    def _one_fit(self, *, incremental: bool = False, **data: Any) -> Iterator[None]:
        """A failure leaves the model unchanged. A checkpoint keeps all but `partial_fit`."""
        before = dict(vars(self))
        try:
            with nullcontext() if incremental else checkpoints.fitting(lambda: self, data):
                yield
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _fit_alone(
        self, task: Fit[tuple[float, list[Warning]]], *, incremental: bool = False, **data: Any
    ) -> Self:
        """Runs a task that returns its seconds and its warnings."""
        self._validate_params()
        with self._one_fit(incremental=incremental, **data):
            _, found = run_alone(task, self._keeper.using)
        for warning in found:  # last, so that one raised as an error leaves a fitted model
            warnings.warn(warning, stacklevel=4)
        return self

    @staticmethod
    def _fit_in_company(task: Fit[tuple[float, list[Warning]]]) -> Fit[float]:
        seconds, found = yield from task
        for warning in found:
            warnings.warn(warning, stacklevel=3)
        return seconds

    @property
    def _keeper(self) -> EngineKeeper:
        state = self.__dict__
        return state.get("_engines") or state.setdefault("_engines", EngineKeeper())

    def close(self) -> None:
        """Free the model's GPU memory now, rather than when the model is dropped.

        `fit` frees its own when it ends, but other methods keep theirs for the next call. The model
        can still be used.
        """
        if "_engines" in self.__dict__:
            self._keeper.close()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            self._revive()

    def _revive(self) -> None:
        """Readies a fitted model that has just been unpickled or loaded."""
        self._engines = EngineKeeper()
        self.device, self.precision = portable_choice(self.device, self.precision)

    def _move(self, device: str) -> None:
        self.device, self.precision = device, precision_on(device, self.precision)
