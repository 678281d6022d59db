"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable

from pypto.ir.aliasing import Aliases, AliasPattern
from pypto.ir.nodes import Program
from pypto.passes.coarsen import coarsen_loops
from pypto.passes.copies import defer_copies
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.fuse import fuse
from pypto.passes.independence import find_parallel_loops
from pypto.passes.liveness import remove_dead_stores
from pypto.passes.lower import lower
from pypto.passes.schedule import Schedule
from pypto.passes.simplify import simplify

Pass = Callable[[Program, Aliases], Program]

OPTIMISATIONS: list[Pass] = [
    remove_dead_code,  # tracing leaves much behind, and the rest is cheaper without it
    defer_copies,  # before simplifying, which takes a copy for a write that nothing may move across
    simplify,
    remove_dead_code,  # the variables whose every read was forwarded
    remove_dead_stores,
    remove_dead_code,
    coarsen_loops,  # last, when a body holds nothing but the work of its own rows
]


def schedule(program: Program, pattern: AliasPattern, after: Callable[[Pass, Program], None] | None = None) -> Schedule:
    """`after` is shown the program that each optimisation gives."""
    aliases = Aliases(program.parameters, pattern)
    for optimise in OPTIMISATIONS:
        program = optimise(program, aliases)
        if after:
            after(optimise, program)
    result = lower(program, aliases)
    fuse(result)
    find_parallel_loops(result)
    return result
