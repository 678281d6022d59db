"""What Ascend PyPTO refuses because of its hardware or its language, though it runs here."""

from __future__ import annotations

from collections.abc import Iterable

from pypto.checker.calls import CallLog, OperationCall
from pypto.checker.findings import Finding, Kind, distinct
from pypto.checker.limits import cube, operands, vector
from pypto.checker.limits.chips import chip_named
from pypto.ir.location import Location
from pypto.language.recording import Recorder


class Limits:
    """Collects what the chip that `target` names would refuse. With no target it finds nothing."""

    def __init__(self, target: str | None) -> None:
        self._chip = None if target is None else chip_named(target)
        self._calls: list[OperationCall] = []
        self._extensions: Iterable[tuple[str, str, Location]] = ()

    def watch(self, recorder: Recorder) -> None:
        """Logs the calls that `recorder` sees, in place of those of any earlier trace."""
        if self._chip:
            log = CallLog(recorder)
            self._calls, self._extensions = log.calls, log.extensions

    def refusals(self) -> list[Finding]:
        extensions = (
            Finding(Kind.LIMIT, location, f"Ascend PyPTO refuses {what}", remedy)
            for what, remedy, location in self._extensions
        )
        breaches = (
            Finding(kind, call.location, f"on {self._chip.name}, `{call.name}` {complaint}", advice)
            for call in self._calls
            if self._chip and call.tensors
            for family in (operands, cube if call.name in cube.OPERATIONS else vector)
            for complaint, advice, kind in family.breaches(call, self._chip)
        )
        return distinct([*extensions, *breaches])
