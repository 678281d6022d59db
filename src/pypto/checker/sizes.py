"""The warnings that wait for a call, because only its dynamic sizes show whether they are due."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

import torch

from pypto.checker.padding import Shorter, padding_between
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var, as_exprs
from pypto.ir.location import Location
from pypto.ir.signature import Signature
from pypto.language.copying import reordering
from pypto.language.recorder import WholeWrite

_MAX_KINDS = 1024  # of calls that are remembered as examined


class SizeWatch:
    """Is shown the calls of one variant: each that is not warm, and the warm ones for which `condition` holds."""

    def __init__(
        self,
        program: ir.Program,
        suspects: Sequence[Shorter],
        writes: Sequence[WholeWrite],
        blamed: set[Location],
        warn: Callable[[str, Location, str | None], None],
    ) -> None:
        self._program, self._suspects, self._blamed, self._warn = program, suspects, blamed, warn
        self._variables = Signature(program).size_variables
        known = frozenset(self._variables)
        self._writes = [x for x in writes if all(extent.vars <= known for extent in (*x.target, *x.source))]
        self._examined: set[Hashable] = set()
        self._latest: Sequence[int] | None = None

    def condition(self, extents: Sequence[str]) -> str:
        """Python that is false for a call with nothing to examine. Empty if none has."""
        names = dict(zip(self._variables, extents, strict=True))
        tests = [f"{names[each.short]} < {names[each.long]}" for each in self._suspects]
        for write in self._writes:
            if not all(isinstance(atom, Var) for x in (*write.target, *write.source) for atom, _ in x.terms):
                return "True"
            ours, theirs = ([f"({x.show(names.__getitem__)})" for x in each] for each in (write.target, write.source))
            differs = " or ".join(f"{a} != {b}" for a, b in itertools.zip_longest(ours, theirs, fillvalue=0))
            tests.append(f"({differs}) and {'*'.join(ours)} == {'*'.join(theirs)}")
        return " or ".join(dict.fromkeys(tests))

    def examine(self, extents: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
        if extents == self._latest:
            return
        sizes = dict(zip(self._variables, extents, strict=True))
        for write in self._writes:
            self._examine_write(write, sizes)
        if found := [each for each in self._suspects if sizes[each.short] < sizes[each.long]]:
            self._examine_padding(found, sizes, tensors)
        self._latest = extents

    def _examine_write(self, write: WholeWrite, sizes: dict[Var, int]) -> None:
        values = dict(zip(sizes, as_exprs(sizes.values()), strict=True))
        target, source = (tuple(x.substitute(values) for x in shape) for shape in (write.target, write.source))
        message = reordering(write._replace(target=target, source=source))
        if message and _may_run(self._program.body, write.loc, values):
            self._warn(message, write.loc, f"reordered at {write.loc}")
            self._writes = [each for each in self._writes if each.loc != write.loc]

    def _examine_padding(self, found: list[Shorter], sizes: dict[Var, int], tensors: Sequence[torch.Tensor]) -> None:
        """Once for each kind of call, so that a length which grows with every call does not pay each time."""
        ends = ((each, sizes[each.short]) for each in found)
        kind = tuple((x, end % x.tile == 0, end < x.tile, *(end < size for size in sizes.values())) for x, end in ends)
        if kind in self._examined:
            return
        for message, cause in padding_between(self._program, found, sizes, tensors):
            if cause not in self._blamed:
                self._warn(message, cause, None)
                self._blamed.add(cause)
        if len(self._examined) >= _MAX_KINDS:
            self._examined.clear()
        self._examined.add(kind)


def _may_run(block: ir.Block, loc: Location, sizes: dict[Var, Expr]) -> bool:
    """Whether the line is reached, as far as the sizes decide the branches around it."""
    for node in block:
        inner = ir.blocks_of(node)
        if isinstance(node, ir.If) and (condition := node.condition.substitute(sizes)).is_const:
            inner = (node.then if condition.const else node.otherwise,)
        if (node.loc.file, node.loc.line) == (loc.file, loc.line) or any(_may_run(x, loc, sizes) for x in inner):
            return True
    return False
