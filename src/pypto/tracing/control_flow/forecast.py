"""Refuses an unrolled loop that is bound to make the kernel too large, some 25 times sooner than the limit would."""

from __future__ import annotations

import math

from pypto.language import recording

_EVIDENCE = 15_000  # nodes that a loop must have recorded...
_FEW_ITERATIONS = 4  # ...in more iterations than this
_JITTER = 4  # nodes, such as those of a scalar that is put in a register now and then


class Decisions:
    """Counts the choices by which a kernel's Python may end a loop early, or do less in a later iteration."""

    count = 0  # of `if` and its like, that were settled while tracing
    may_catch = False  # it has come to a handler, so an exception may end a loop


class Forecast:
    """Extrapolates a loop's size to `trips` iterations, if they record alike and Python decides nothing in them."""

    def __init__(self, trips: float = math.inf) -> None:
        self._recorder = recorder = recording.current()
        self._decisions = recorder.state(Decisions)
        self._trips, self._begun, self._decided = trips, 0, self._decisions.count
        self._first = self._latest = recorder.size
        self._least, self._most = math.inf, 0

    def begin_iteration(self) -> None:
        recorder = self._recorder
        grown, self._latest = recorder.size - self._latest, recorder.size
        if self._begun > 1:  # the first also does what the others find done
            self._least, self._most = min(self._least, grown), max(self._most, grown)
        if self._begun > _FEW_ITERATIONS and self._latest - self._first > _EVIDENCE:
            is_steady = self._least > 0 and self._most <= self._least + _JITTER
            if is_steady and self._decisions.count == self._decided and not self._decisions.may_catch:
                recorder.require_room((self._trips - self._begun) * self._least)
        self._begun += 1
