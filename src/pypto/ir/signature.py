"""How a call's tensors become the values that compiled code takes. Every backend and every caller goes by this."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TypeVar

from pypto.ir.expr import Var
from pypto.ir.nodes import Buffer, Program
from pypto.ir.traverse import read_in, written_in

T = TypeVar("T")  # an int, or the text that computes one in a warm call


class Signature:
    """The arguments of a program's executables: a pointer for each parameter, then an int64 for each variable."""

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

    def extents(self, shapes: Sequence[Sequence[T]]) -> list[T]:
        """Returns the value of each size, for tensors of these shapes."""
        return [shapes[size.parameter][size.axis] for size in self.sizes]

    def sizes_for(self, shapes: Sequence[Sequence[T]]) -> dict[Var, T]:
        return dict(zip(self.size_variables, self.extents(shapes), strict=True))

    def arguments(
        self, pointers: Iterable[T], shapes: Sequence[Sequence[T]], numbers: Iterable[T], strides: Iterable[T]
    ) -> list[T]:
        """Puts an executable's arguments in order. `strides` are those of the tensors that are not contiguous."""
        return [*pointers, *self.extents(shapes), *numbers, *strides]

    def numbers_in(self, arguments: Sequence[T]) -> Sequence[T]:
        """Returns the `numbers` that went into `arguments`."""
        return arguments[len(self.pointers) + len(self.sizes) : len(self.slots)]
