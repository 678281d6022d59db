"""The suspect events of one run, and which of them proved to be faults.

Reading padding or making an infinity is no fault until the value reaches an output. So each such event gets a *code*,
and a *shadow* beside every tile and buffer holds the code of each element. Codes are ordered so that the maximum of
several is the one to blame: an undefined value before a non-finite one, and then the earliest.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable

from pypto.checker.findings import Finding, Iteration, Kind
from pypto.ir.location import Location

CLEAN = 0
# Marks on memory that holds no value. A read of one is the suspect, and gets a code of its own.
PADDING_MARK, UNWRITTEN_MARK = 1, 2
UNDEFINED = 1 << 30  # the codes of NaNs and infinities are below this

_ADVICE = {
    Kind.PADDING: "Put the partial operand first, or fill the gap, as in `pypto.fillpad(tile, value=0.0)`",
    Kind.UNWRITTEN: "Start from `pypto.zeros(shape)`, or view only the written part, with `valid_shape=[n]`",
    Kind.OUT_OF_RANGE: (
        "Start at 0 or later, as with `i.max(0)`, and view only what is left, with `valid_shape=[(n - i).min(64)]`"
    ),
    Kind.INDEX: "Negative indices do not wrap. Write `pypto.clip(index, 0, n - 1)`, or cut the unused ones off",
    Kind.OVERHANG: (
        "Ascend does not clip stores. A result is valid as far as its first operand, or the condition of a `where`. "
        "Put the partial tile first, or store what fits: `pypto.view(v, v.shape, [0, 0], valid_shape=[n - i, width])`"
    ),
    Kind.RAISES: "The call stops here, so nothing after it was checked",
    Kind.RACE: "Remove `parallel=True`, keep the regions apart, or write `pypto.atomic_add(v, offsets, out)`",
    Kind.NON_FINITE: "Keep the operands in range: subtract the maximum, add an epsilon, or compute in FP32",
}


class Ledger:
    def __init__(self, kinds: Collection[Kind]) -> None:
        self._kinds = kinds  # an event of another kind is clean, so that it takes the blame from none of these
        self.iterations: list[Iteration] = []  # where the run is now
        self._suspects: list[Finding] = []
        self._faults: dict[Hashable, tuple[int, Finding]] = {}

    def suspect(self, kind: Kind, location: Location, message: str) -> int:
        if kind not in self._kinds:
            return CLEAN
        self._suspects.append(Finding(kind, location, message, _ADVICE[kind], tuple(self.iterations)))
        return (UNDEFINED if kind is Kind.NON_FINITE else 2 * UNDEFINED) - len(self._suspects)

    def confirm(self, code: int, consequence: str = "") -> None:
        number = -code % UNDEFINED - 1
        finding = self._suspects[number]
        if finding.identity not in self._faults or number < self._faults[finding.identity][0]:
            message = f"{finding.message}, and that {consequence}" if consequence else finding.message
            self._faults[finding.identity] = number, dataclasses.replace(finding, message=message)

    def report(self, kind: Kind, location: Location, message: str) -> None:
        """Records a fault at once, whether or not its value reaches an output."""
        if code := self.suspect(kind, location, message):
            self.confirm(code)

    def findings(self) -> list[Finding]:
        """Returns the faults, in the order in which they arose."""
        return [finding for _, finding in sorted(self._faults.values())]
