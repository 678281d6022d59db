"""The symbolic sizes of a graph, as variables and extents of the IR."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pypto.error import not_static
from pypto.ir import expr as ex
from pypto.ir.expr import Expr, Var
from pypto.ir.extents import Size, size_of
from pypto.ir.location import NOWHERE
from pypto.ir.nodes import MAX_EXTENT
from pypto.language.dynamic_sizes import DynamicSizes
from pypto.torch_bridge.backend import internals

# By the name of SymPy's class, or of torch's.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, count: math.prod([base] * count) if 0 <= count <= 8 else not_static("a power of a size"),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": lambda a, b: -(-a // b),
    "Mod": lambda a, b: a - a // b * b,
    "PythonMod": lambda a, b: a - a // b * b,
    "Max": lambda *sizes: size_of(ex.maximum(*sizes)),
    "Min": lambda *sizes: size_of(ex.minimum(*sizes)),
}


class GraphSymbol(NamedTuple):
    """A symbolic int, and where a call has its value: in an input, or in that input's shape or strides."""

    example: torch.SymInt
    input: int
    read: Callable[[Any], int]


def symbols_of(examples: Sequence[Any]) -> list[GraphSymbol]:
    """Returns each symbol that the inputs of a graph give a value."""

    def candidates() -> Iterator[GraphSymbol]:
        yield from (GraphSymbol(x, number, int) for number, x in enumerate(examples))
        for number, x in enumerate(examples):
            for axis in range(x.dim()) if isinstance(x, torch.Tensor) and x.layout is torch.strided else ():
                yield GraphSymbol(x.size(axis), number, operator.methodcaller("size", axis))
                yield GraphSymbol(x.stride(axis), number, operator.methodcaller("stride", axis))

    found: dict[object, GraphSymbol] = {}
    for each in (each for each in candidates() if isinstance(each.example, torch.SymInt)):
        if (expression := internals.expression_of(each.example)).is_Symbol:
            found.setdefault(expression, each)
    return [each for each in found.values() if not internals.depends_on_data(each.example)]


class Symbols:
    """Translates a graph's symbolic ints, for one compile. `values` are the symbols' in the call that needs it."""

    def __init__(self, symbols: Sequence[GraphSymbol], values: Sequence[int]) -> None:
        self.sizes, self._values = DynamicSizes(), values
        self.sizes.starts_with_whole_axes = True
        self._numbers = {internals.expression_of(each.example): number for number, each in enumerate(symbols)}
        for number, each in enumerate(symbols):
            low, high = internals.range_of(each.example)
            is_size = low >= 0 and values[number] <= MAX_EXTENT
            self.sizes.variables[number, 0] = Var(f"size{number}", low, min(high, MAX_EXTENT) if is_size else high)
        self.variables = list(self.sizes.variables.values())
        self.begin()

    def begin(self) -> None:
        """Starts a recording of the graph, with the equalities that the last one found."""
        self.sizes.begin_trace()
        self._extents = [self.sizes.extent((number, 0), "", value) for number, value in enumerate(self._values)]
        self._translated = functools.cache(self._translate)

    def size(self, number: Any) -> Size:
        """Returns an int or a symbolic one as an extent. Refuses one that the IR cannot compute from the symbols."""
        return number if isinstance(number, int) else self._translated(internals.expression_of(number))

    def exprs(self, numbers: Sequence[Any]) -> tuple[Expr, ...]:
        return ex.as_exprs(map(self.size, numbers))

    def _translate(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in self._numbers:
            return size_of(self._extents[self._numbers[expression]])
        if not (function := _FUNCTIONS.get(type(expression).__name__)):
            not_static(f"the size `{expression}` does not follow from those of the inputs")
        return size_of(self.sizes.resolved(ex.as_expr(function(*map(self._translated, expression.args))), NOWHERE))
