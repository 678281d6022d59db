"""`PYPTO_CHECK`, which checks an unmodified program. It is `1`, or a target whose limits are checked as well."""

from __future__ import annotations

import os
import sys
from collections.abc import Hashable, Iterable

from pypto import forks
from pypto.checker.findings import Finding
from pypto.checker.limits.chips import CHIPS
from pypto.error import value_error

VARIABLE = "PYPTO_CHECK"

_reported: set[Hashable] = set()
_lock = forks.Lock()


def is_on() -> bool:
    setting = os.environ.get(VARIABLE) or "0"
    if setting not in ("0", "1", *CHIPS):
        value_error(f"{VARIABLE} is {setting!r}, and must be 0, 1, {' or '.join(CHIPS)}")
    return setting != "0"


def report(findings: Iterable[Finding]) -> None:
    """Prints the findings that are new to this process. A warning could be filtered out, or stop the program."""
    for finding in findings:
        with _lock:
            if finding.identity not in _reported:
                _reported.add(finding.identity)
                print(finding, file=sys.stderr)


def target() -> str | None:
    return setting if (setting := os.environ.get(VARIABLE)) in CHIPS else None
