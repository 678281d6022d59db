"""The collectives that run in the background, for `torch.npu.synchronize` to wait for."""

from __future__ import annotations

from typing import Any

from pypto import forks

_lock = forks.Lock()
_works: list[Any] = []


def add(work: Any) -> None:
    with _lock:
        _works[:] = [each for each in (*_works, work) if not each.is_completed()]


def wait_for_all() -> None:
    with _lock:
        works = [each for each in _works if not each.is_completed()]
        _works.clear()
    for work in works:
        work.wait()
