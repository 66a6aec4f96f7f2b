"""Frees densekit's locks in a forked child, which lacks the threads that held them."""

import os
import sys
import weakref
from functools import cached_property
from typing import Any, TypeVar

Lock = TypeVar("Lock")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def freed_in_child(lock: Lock) -> Lock:
    """The same lock. What it guards must make sense to a child at any moment."""
    _locks.add(lock)
    return lock


def _property_locks() -> list[Any]:
    """Before Python 3.12, all the instances of a class share a lock for each cached property."""
    if sys.version_info >= (3, 12):
        return []
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("densekit.")]
    names = [value for module in modules for value in getattr(module, "__dict__", {}).values()]
    members = [member for kind in names if isinstance(kind, type) for member in vars(kind).values()]
    return [vars(member)["lock"] for member in members if isinstance(member, cached_property)]


def _free_locks() -> None:
    for lock in [*_locks, *_property_locks()]:
        if lock.acquire(blocking=False):  # it is free, or is this thread's to release
            lock.release()
        else:
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)
