"""What Ascend PyPTO refuses because of its hardware, though it runs here."""

from __future__ import annotations

from pypto.checker.calls import CallLog, OperationCall
from pypto.checker.findings import Finding, distinct
from pypto.checker.limits import cube, operands, vector
from pypto.checker.limits.chips import chip_named
from pypto.language.recorder import Recorder


class Limits:
    """Those of the chip that `target` names, if any."""

    def __init__(self, target: str | None) -> None:
        self._chip = None if target is None else chip_named(target)
        self._calls: list[OperationCall] = []

    def watch(self, recording: Recorder) -> None:
        """In place of any earlier one, such as the last trace of the same kernel."""
        if self._chip:
            self._calls = CallLog(recording).calls

    def refusals(self) -> list[Finding]:
        return distinct(
            Finding(kind, call.location, f"on {self._chip.name}, `{call.name}` {complaint}", advice)
            for call in self._calls
            if self._chip and call.tensors
            for family in (operands, cube if call.name in cube.OPERATIONS else vector)
            for complaint, advice, kind in family.breaches(call, self._chip)
        )
