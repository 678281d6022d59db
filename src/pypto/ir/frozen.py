"""A program some of whose arguments are constants."""

from __future__ import annotations

from dataclasses import dataclass

from pypto.ir.nodes import Program


@dataclass(eq=False)
class FrozenProgram(Program):
    """The parameters numbered in `frozen` hold the same elements at every launch.

    The last parameter is memory that starts as zeros, where the code may keep what it makes of them.
    """

    frozen: tuple[int, ...] = ()
