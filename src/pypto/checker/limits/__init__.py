"""What Ascend PyPTO refuses or reads otherwise, because of its hardware or its language, though it runs here."""

from __future__ import annotations

from collections.abc import Iterator

from pypto.checker.calls import CallLog
from pypto.checker.findings import Finding, Kind, distinct
from pypto.checker.limits import cube, differences, operands, vector
from pypto.checker.limits.chips import Chip, chip_named
from pypto.checker.limits.syntax import Syntax
from pypto.language.recording import Recorder


class Limits:
    """Collects what the chip that `target` names would refuse. With no target it finds nothing."""

    def __init__(self, target: str | None) -> None:
        self._chip = None if target is None else chip_named(target)
        self._log: CallLog | None = None
        self.has_target, self.syntax = target is not None, Syntax()

    def watch(self, recorder: Recorder, new_ir: bool = True) -> None:
        """Logs the calls that `recorder` sees, in place of those of any earlier trace."""
        if self._chip:
            self._log, self.syntax = CallLog(recorder), Syntax(new_ir)

    def refusals(self) -> list[Finding]:
        return distinct(self._findings(self._log, self._chip)) if self._log and self._chip else []

    def _findings(self, log: CallLog, chip: Chip) -> Iterator[Finding]:
        for key, name, location in self.syntax.completed(log.extensions):
            row = differences.rows()[key]
            yield Finding(Kind.LIMIT, location, row.message(name), row.advice)
        for label, name, location in log.spellings:
            yield Finding(Kind.LIMIT, location, f"Ascend PyPTO refuses {label}", differences.advice_for_spelling(name))
        for call in (each for each in log.calls if each.tensors):
            for family in operands, cube if call.name in cube.OPERATIONS else vector:
                for complaint, advice, kind in family.breaches(call, chip):
                    yield Finding(kind, call.location, f"on {chip.name}, `{call.name}` {complaint}", advice)
