"""Tells a person at a terminal that the program is compiling, not hanging."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from pypto.language import options

PATIENCE_SECONDS = 3.0


@contextlib.contextmanager
def if_slow(activity: str, is_wanted: bool = True) -> Iterator[None]:
    if not (is_wanted and _is_terminal()):
        yield
        return
    began, has_spoken = time.perf_counter(), threading.Event()

    def speak() -> None:
        has_spoken.set()
        print(f"pypto: {activity} ...", file=sys.stderr, flush=True)

    timer = threading.Timer(PATIENCE_SECONDS, speak)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
    if has_spoken.is_set():
        print(f"pypto: {activity} took {time.perf_counter() - began:.1f} s", file=sys.stderr)


def is_enabled() -> bool:
    return bool(options.lookup("host.compile_monitor_enable"))


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # replaced by something that is no file, or closed
        return False
