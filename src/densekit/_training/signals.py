"""Turns Ctrl-C and SIGTERM into a request that training answers between two stretches of steps."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_USUAL: dict[int, Any] = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _taken() -> list[int]:
    return [n for n in _USUAL if isinstance(getattr(signal.getsignal(n), "__self__", 0), Signals)]


def are_heard() -> bool:
    """Whether a `KeyboardInterrupt` may stand for a signal that must end more than one fit."""
    return bool(_taken())


def _give_back() -> None:
    for number in _taken():
        signal.signal(number, _USUAL[number])


if hasattr(os, "register_at_fork"):  # a child has no work of ours to save
    os.register_at_fork(after_in_child=_give_back)


class Signals:
    """Either signal is a `KeyboardInterrupt`. The first waits for `deferred` work to end."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._defers = False

    @contextmanager
    def listening(self, numbers: Iterable[int] = _USUAL) -> Iterator[None]:
        """After SIGTERM it ends in `SystemExit`. A program's own handlers are left in place."""
        ours = [n for n in numbers if _on_main_thread() and signal.getsignal(n) == _USUAL[n]]
        for number in ours:
            signal.signal(number, self._hear)
        try:
            yield
            if self.received == signal.SIGTERM:  # and other code took it for a Ctrl-C to answer
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            if self.received == signal.SIGTERM:
                raise SystemExit(128 + signal.SIGTERM) from None
            raise
        finally:
            for number in ours:
                signal.signal(number, _USUAL[number])

    def _hear(self, number: int, _: Any) -> None:
        # A launcher may send SIGTERM twice, but a person who repeats Ctrl-C means it.
        first, self.received = self.received is None, self.received or number
        if (first and not self._defers) or (not first and number == signal.SIGINT):
            raise KeyboardInterrupt

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """For work that watches `received`. Other threads are stopped by the main one."""
        if not _on_main_thread() or self._defers:
            yield
            return
        self._defers = True
        try:
            yield
        finally:
            self._defers = False
        if self.received:
            raise KeyboardInterrupt
