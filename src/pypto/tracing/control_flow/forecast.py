"""Sees early that an unrolled loop will make the kernel too large, so that the refusal need not wait until it has."""

from __future__ import annotations

import math

from pypto.tracing.control_flow.trace import active

_EVIDENCE = 15_000  # nodes that a loop must have recorded...
_FEW_ITERATIONS = 4  # ...in more iterations than this
_JITTER = 4  # nodes, such as those of a scalar that is put in a register now and then


class Forecast:
    """For a loop of `trips` iterations. It speaks only while they record alike, and Python decides nothing in them."""

    def __init__(self, trips: float = math.inf) -> None:
        self._recorder = recorder = active()
        self._trips, self._begun, self._tests = trips, 0, recorder.python_tests if recorder else 0
        self._first = self._latest = recorder.size if recorder else 0
        self._least, self._most = math.inf, 0

    def begin_iteration(self) -> None:
        if not (recorder := self._recorder):
            return
        grown, self._latest = recorder.size - self._latest, recorder.size
        if self._begun > 1:  # the first also does what the others find done
            self._least, self._most = min(self._least, grown), max(self._most, grown)
        if self._begun > _FEW_ITERATIONS and self._latest - self._first > _EVIDENCE:
            is_steady = self._least > 0 and self._most <= self._least + _JITTER
            if is_steady and recorder.python_tests == self._tests and not recorder.may_catch:
                recorder.require_room((self._trips - self._begun) * self._least)
        self._begun += 1
