"""The passes that are the same for every target, in order. `schedule/pipeline.py` has those that follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from pypto.ir.aliasing import AliasPattern
from pypto.ir.nodes import Program
from pypto.ir.verifier import verify
from pypto.passes.copies import defer_copies
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.in_place import update_in_place
from pypto.passes.liveness import privatise, remove_dead_stores
from pypto.passes.simplify import simplify

Observer = Callable[[str, Program], None]  # is shown each pass's name, and what it gave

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
        after_pass(run.__name__, program := run(program), observer)
    return program


def after_pass(name: str, program: Program, observer: Observer | None) -> None:
    if VERIFY_EACH_PASS:
        verify(program)
    if observer:
        observer(name, program)
