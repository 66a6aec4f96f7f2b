"""Keeps the progress of fits in a file, from which the same program can go on.

A resumed program makes each of its fits again. Preparation repeats exactly, so only what the
training loops have reached is stored: each on a `Page`, numbered in the order of asking.
"""

import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import numpy as np

from densekit._engines import ranks
from densekit._engines.streaming import Recall, as_now
from densekit._io import model_file
from densekit._io.files import check_writable, remove_leftovers
from densekit._training.fingerprints import digest, settings_of
from densekit._training.signals import Signals

KIND = "Checkpoint"
#: The page under which new ones are made. With an empty key, no fit has begun.
_current: ContextVar["Page | None"] = ContextVar("page", default=None)
if hasattr(os, "register_at_fork"):  # a child's fits must not write its parent's file
    os.register_at_fork(after_in_child=lambda: _current.set(None))


class Checkpoint:
    """Within `with Checkpoint(path):`, every densekit fit and search saves its progress.

    Run the same program with `resume=True`, and it ends with the same bits as an unbroken run.
    Ctrl-C and SIGTERM save the work, and then raise `KeyboardInterrupt` or `SystemExit`.

    Parameters
    ----------
    path : str or path
        The file. It is replaced only by a whole new one, and is kept when the block ends.
    resume : bool, default=False
        Whether to go on from the file, if there is one. Otherwise its existence is an error.
    seconds : float or None, default=60
        The time between saves. They can fall inside an epoch.
    epochs : int or None, default=None
        Saves after every so many epochs as well.
    """

    __module__ = "densekit"

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        resume: bool = False,
        seconds: float | None = 60,
        epochs: int | None = None,
    ) -> None:
        if seconds is not None and not (isinstance(seconds, Real) and float(seconds) >= 0):
            raise ValueError(f"seconds must be a number from 0, or None, not {seconds!r}.")
        if epochs is not None and not (isinstance(epochs, Integral) and int(epochs) > 0):
            raise ValueError(f"epochs must be a whole number from 1, or None, not {epochs!r}.")
        self._path, self._resume = Path(path).expanduser(), resume
        self._seconds, self._epochs = math.inf if seconds is None else seconds, epochs
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        if is_open():
            raise ValueError("One Checkpoint cannot be used inside another.")
        self._ranks = ranks.current()
        self._pages = self._ranks.first({} if self._ranks.rank else self._read())
        self._written, self._is_saved, self._signals = time.monotonic(), True, Signals()
        with ExitStack() as stack:
            stack.enter_context(self._signals.listening())
            stack.enter_context(Page(self, "").opened())
            stack.callback(self._write)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    def _read(self) -> dict[str, Any]:
        check_writable(self._path)
        remove_leftovers(self._path)
        if not self._path.exists():
            return {}
        if not self._resume:
            raise ValueError(
                f"{self._path} exists. Go on from it with --resume (resume=True in Python), or "
                "delete it to start again."
            )
        document = model_file.read(self._path)
        if document.get("kind") != KIND or not isinstance(document.get("pages"), dict):
            raise ValueError(f"{self._path} holds a {document.get('kind')}, not a checkpoint.")
        return document["pages"]

    def _write(self) -> None:
        with self._lock:
            if self._is_saved or self._ranks.rank:
                return
            try:
                document = {"kind": KIND, "pages": self._pages}
                model_file.write(self._path, document)
                self._is_saved = True
            except OSError as error:
                left = "The last one is whole" if self._path.exists() else "There is none yet"
                warnings.warn(
                    f"The checkpoint {self._path} could not be written: {error.strerror}. {left}, "
                    "and the work since is not saved.",
                    stacklevel=1,
                )
            self._written = time.monotonic()


class Page:
    """A place in the checkpoint, for one loop or for a fit and the pages under it."""

    def __init__(self, checkpoint: Checkpoint, key: str) -> None:
        self._checkpoint, self.key, self.signals = checkpoint, key, checkpoint._signals
        self._children, self._epoch, self._time = 0, 0, time.monotonic()
        self._conditions: dict[str, str] = {}

    @property
    def saved(self) -> Any:
        return self._checkpoint._pages.get(self.key, {}).get("progress")

    def child(self, name: object = None) -> "Page":
        self._children += name is None
        return Page(self._checkpoint, f"{self.key}/{self._children if name is None else name}")

    def opened(self) -> AbstractContextManager[None]:
        return _opened(self)

    def require(self, conditions: dict[str, str]) -> None:
        """What is saved here holds only under these conditions. Others are an error."""
        self._conditions = conditions = self._checkpoint._ranks.first(conditions)
        before = self._checkpoint._pages.get(self.key, {}).get("conditions", conditions)
        # An argument that a later release adds cannot have been set before.
        changes = [
            f"{name} was {_brief(old)}, and is now {_brief(conditions.get(name, 'none'))}"
            for name, old in before.items()
            if conditions.get(name, "none") != old
        ]
        if changes:
            changes = (
                changes[:1] if changes[0].startswith(("class ", "the number of ranks")) else changes
            )
            raise ValueError(
                f"{self._checkpoint._path} cannot be resumed with other data or settings: "
                f"{'; '.join(changes[:5])}. Restore that, or delete the file to start again."
            )

    def first_seen(self, name: str, value: int) -> int:
        """What the first run measured under that name, so that a resumed one chooses alike."""
        with self._checkpoint._lock:
            if (page := Page(self._checkpoint, name)).saved is None:
                page.keep(value)
            return int(page.saved)

    def begin(self, epoch: int) -> None:
        self._epoch, self._time = epoch, time.monotonic()

    def is_due(self, epoch: int) -> bool:
        every = self._checkpoint._epochs
        by_epoch = every is not None and epoch // every > self._epoch // every
        by_time = time.monotonic() >= self._time + self._checkpoint._seconds
        return self._checkpoint._ranks.any(by_epoch or by_time)

    def is_stopping(self) -> bool:
        """Whether a signal has come, to any rank."""
        heard = max(self._checkpoint._ranks.gathered(self.signals.received or 0))
        if heard:
            self.signals.received = heard
        return bool(heard)

    def flush_if_stopping(self) -> None:
        """A rank that stops ends the job, so none may before the file is written."""
        if self._checkpoint._ranks.are_joined and self.is_stopping():
            self._checkpoint._write()
            self._checkpoint._ranks.wait()

    def keep(self, progress: Any, *, alone: bool = False) -> None:
        """Nothing may change `progress` later. If `alone`, it replaces the pages under it too."""
        checkpoint = self._checkpoint
        with checkpoint._lock:
            for key in [
                key for key in checkpoint._pages if alone and key.startswith(f"{self.key}/")
            ]:
                del checkpoint._pages[key]
            checkpoint._pages[self.key] = {"conditions": self._conditions, "progress": progress}
            checkpoint._is_saved = False

    def flush(self) -> None:
        """Writes the file, unless time alone governs that and another thread has just done so."""
        checkpoint = self._checkpoint
        if checkpoint._epochs or time.monotonic() >= checkpoint._written + checkpoint._seconds / 2:
            checkpoint._write()


def _brief(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:197]}..."


def is_open() -> bool:
    return _current.get() is not None


def current_page() -> Page | None:
    """That of the fit in hand, if it is being checkpointed."""
    page = _current.get()
    return page if page and page.key else None


def next_page() -> Page | None:
    page = current_page()
    return page and page.child()


def recall_from(page: Page | None) -> Recall:
    return page.first_seen if page else as_now


def suspended() -> AbstractContextManager[None]:
    """For fits that a resumed program may not make again, in the same order."""
    return _opened(None)


@contextmanager
def _opened(page: Page | None) -> Iterator[None]:
    token = _current.set(page)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def fitting(settings: Callable[[], Any], data: Mapping[str, Any]) -> Iterator[None]:
    """Around a fit that a user calls. `settings` gives an estimator, or arguments by name."""
    root = _current.get()
    if root is None or root.key:
        yield
        return
    page = root.child()
    job = ranks.current()
    given = {"the number of ranks": str(job.size)}
    given |= {
        f"the data {name}": "; ".join(job.gathered(digest(part))) for name, part in data.items()
    }
    page.require(settings_of(settings()) | given)
    # Whatever has no seed draws from NumPy's global generator.
    if page.saved is None:
        page.keep(job.first(np.random.get_state()))  # noqa: NPY002
    np.random.set_state(page.saved)  # noqa: NPY002
    with page.opened():
        yield
