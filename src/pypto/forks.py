"""Keeps a forked child from waiting for threads that it does not have.

Work in Python is published only when it is finished, so the child can take its locks as free and do it again. A
half-done import, or native code that is half way through a call, cannot be done again: the fork lets those finish.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from contextlib import AbstractContextManager


class Lock:
    """Re-entrant, and free in a forked child unless the thread that forked holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def free_if_orphaned(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


class _Forking(threading.local):
    def __init__(self) -> None:
        self.held = contextlib.ExitStack()


importing = threading.RLock()  # to be held around an import inside a function

_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
_awaited: list[AbstractContextManager[object]] = [importing]  # first, since an import may need the others, or add one
_thread = _Forking()


def wait_for(lock: AbstractContextManager[object]) -> None:
    """No fork happens while another thread holds `lock`."""
    _awaited.append(lock)


def _before() -> None:
    for lock in _awaited:
        _thread.held.enter_context(lock)


def _after() -> None:
    _thread.held.close()


def _after_in_child() -> None:
    _after()
    for lock in _locks:
        lock.free_if_orphaned()
    if sys.version_info < (3, 12):
        _free_cached_properties()


def _free_cached_properties() -> None:
    """In Python 3.11 each has a lock, which all the instances of its class share."""
    modules = [module for name, module in sys.modules.items() if name.startswith("pypto.")]
    classes = {each for module in modules for each in vars(module).values() if issubclass(type(each), type)}
    for attribute in (each for owner in classes for each in vars(owner).values()):
        if type(attribute) is functools.cached_property:
            vars(attribute)["lock"] = threading.RLock()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)
