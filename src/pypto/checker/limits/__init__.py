"""What Ascend PyPTO refuses because of its hardware, though it runs here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from pypto.checker.calls import Call, observing
from pypto.checker.findings import Finding, distinct
from pypto.checker.limits import cube, operands, vector
from pypto.checker.limits.targets import Target, target_named


@contextlib.contextmanager
def checking_limits(target: str | None) -> Iterator[list[Finding]]:
    """Gives a list that, after the block, holds what `target` refuses of the kernel that was recorded in it."""
    refusals: list[Finding] = []
    if target is None:
        yield refusals
        return
    chip = target_named(target)
    with observing() as calls:
        yield refusals
    refusals += _refusals(calls, chip)


def _refusals(calls: Iterable[Call], target: Target) -> list[Finding]:
    return distinct(
        Finding(kind, call.location, f"on {target.name}, `{call.name}` {complaint}", advice)
        for call in calls
        if call.tensors
        for family in (operands, cube if call.name in cube.OPERATIONS else vector)
        for complaint, advice, kind in family.breaches(call, target)
    )
