"""The passes, in order: `optimise`, which is the same for every target, and then `schedule`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from pypto.ir.aliasing import AliasPattern
from pypto.ir.nodes import Program
from pypto.ir.verifier import verify
from pypto.passes.copies import defer_copies
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.in_place import update_in_place
from pypto.passes.independence import prove_independence
from pypto.passes.liveness import privatise, remove_dead_stores
from pypto.passes.lower import lower
from pypto.passes.schedule import Schedule
from pypto.passes.simplify import simplify
from pypto.passes.target import Target
from pypto.passes.verifier import verify_schedule

Observer = Callable[[str, Program | Schedule], None]  # is shown each pass's name, and what it gave

VERIFY_EACH_PASS = False  # the tests and the fuzzer turn it on

OPTIMISATIONS: list[Callable[[Program], Program]] = [
    remove_dead_code,  # tracing leaves much behind, and the rest is cheaper without it
    defer_copies,  # before simplifying, which takes a copy for a write that nothing may move across
    simplify,
    remove_dead_code,  # the variables whose every read was forwarded
    remove_dead_stores,
    update_in_place,
    remove_dead_code,
    privatise,  # last, when no dead store makes a variable look carried
]


def optimise(program: Program, pattern: AliasPattern, observer: Observer | None = None) -> Program:
    program = dataclasses.replace(program, pattern=pattern)
    for run in OPTIMISATIONS:
        _after(run.__name__, program := run(program), observer)
    return program


def schedule(program: Program, target: Target, observer: Observer | None = None) -> Schedule:
    """`program` has been optimised. It is left as it is, so it can be scheduled for another target too."""
    for rewrite in target.before_lowering:
        _after(rewrite.__name__, program := rewrite(program, target), observer)
    result = lower(program, prove_independence(program.body, program.aliases), target)
    _after(lower.__name__, result, observer)
    for run in target.after_lowering:
        run(result, target)
        _after(run.__name__, result, observer)
    return result


def _after(name: str, result: Program | Schedule, observer: Observer | None) -> None:
    if VERIFY_EACH_PASS:
        verify(result) if isinstance(result, Program) else verify_schedule(result)
    if observer:
        observer(name, result)
