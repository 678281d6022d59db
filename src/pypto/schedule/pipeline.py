"""Schedules an optimised program for one target: its passes on the IR, lowering, and its passes on the schedule."""

from __future__ import annotations

from collections.abc import Callable

from pypto.ir.nodes import Program
from pypto.passes import pipeline
from pypto.passes.independence import prove_independence
from pypto.schedule.lower import lower
from pypto.schedule.nodes import Schedule
from pypto.schedule.target import Target
from pypto.schedule.verifier import verify_schedule

Observer = Callable[[str, Program | Schedule], None]  # is shown each pass's name, and what it gave


def schedule(program: Program, target: Target, observer: Observer | None = None) -> Schedule:
    """Returns the schedule of an optimised program. `program` is left as it is, so it can serve another target."""
    for rewrite in target.before_lowering:
        pipeline.after_pass(rewrite.__name__, program := rewrite(program, target), observer)
    result = lower(program, prove_independence(program.body, program.aliases), target)
    _after_pass(lower.__name__, result, observer)
    for run in target.after_lowering:
        run(result, target)
        _after_pass(run.__name__, result, observer)
    return result


def _after_pass(name: str, result: Schedule, observer: Observer | None) -> None:
    if pipeline.VERIFY_EACH_PASS:
        verify_schedule(result)
    if observer:
        observer(name, result)
