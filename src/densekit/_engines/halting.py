"""Lets a long pass that changes nothing, such as a validation, be given up between its pieces."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from densekit._engines import ranks

_asked: ContextVar[Callable[[], bool] | None] = ContextVar("halting", default=None)


class _Abandoned(BaseException):
    pass


@contextmanager
def abandoned_if(is_halted: Callable[[], bool]) -> Iterator[None]:
    """The block may end early, unless other ranks would be left waiting."""
    token = _asked.set(None if ranks.current().are_joined else is_halted)
    try:
        with suppress(_Abandoned):
            yield
    finally:
        _asked.reset(token)


def between_pieces() -> None:
    if (is_halted := _asked.get()) and is_halted():
        raise _Abandoned
