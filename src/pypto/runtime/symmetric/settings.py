"""The environment variables of symmetric memory."""

from __future__ import annotations

import os
import sys

TIMEOUT_VARIABLE, SHARING_VARIABLE = "PYPTO_SHMEM_TIMEOUT", "PYPTO_SHARED_MEMORY"
DEFAULT_TIMEOUT, FOREVER = 300, 10**8  # seconds


def timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(DEFAULT_TIMEOUT)
    if not (text.replace(".", "", 1).isdecimal() and float(text) >= 0.001):
        raise ValueError(f"{TIMEOUT_VARIABLE} is {text!r}, and must be a number of seconds, at least 0.001")
    return min(float(text), FOREVER)


def too_late(awaited: str) -> TimeoutError:
    return TimeoutError(f"gave up after {timeout():g} s ({TIMEOUT_VARIABLE}) of waiting for {awaited}")


def shares_memory() -> bool:
    """Whether PEs on one host share memory. Only Linux lets a process open another's unnamed file."""
    text = os.environ.get(SHARING_VARIABLE) or "1"
    if text not in ("0", "1"):
        raise ValueError(f"{SHARING_VARIABLE} is {text!r}, and must be 0 or 1")
    return text == "1" and sys.platform == "linux"
