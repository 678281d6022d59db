"""How a call's tensors become the values that compiled code takes. Every backend and every caller goes by this."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from pypto.ir.expr import Var
from pypto.ir.nodes import Buffer, Program
from pypto.ir.traverse import read_in, written_in


class Signature:
    """A pointer for each parameter, in order, and then an int64 for each size and for each of the program's scalars."""

    def __init__(self, program: Program) -> None:
        self._body, self.pointers, self.sizes = program.body, program.parameters, program.dynamic_axes
        self.size_variables = [size.var for size in self.sizes]
        self.variables = [*self.size_variables, *program.scalars]
        self.slots: list[Buffer | Var] = [*self.pointers, *self.variables]

    @functools.cached_property
    def written(self) -> list[bool]:
        targets = written_in(self._body)
        return [buffer in targets for buffer in self.pointers]

    @functools.cached_property
    def read(self) -> list[bool]:
        sources = read_in(self._body)
        return [buffer in sources for buffer in self.pointers]

    def extents(self, shapes: Sequence[Sequence[int]]) -> list[int]:
        """The value of each size, for tensors of these shapes."""
        return [shapes[size.parameter][size.axis] for size in self.sizes]
