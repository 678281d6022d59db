"""The conditions on its dynamic sizes that a call must meet, to use a variant that computes on whole axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from pypto.ir.expr import Expr, Var
from pypto.language.dynamic_sizes import Axis, DynamicSizes
from pypto.runtime.results import Shapes, evaluate

T = TypeVar("T")  # an int, or the text that computes one in a warm call


class SizeConditions(NamedTuple):
    conditions: Sequence[Expr]
    variables: Mapping[Axis, Var]
    why_static: str  # the refusal that made some of the sizes constants, if one did

    @classmethod
    def of(cls, sizes: DynamicSizes) -> SizeConditions:
        return cls(sizes.all_conditions(), dict(sizes.variables), sizes.why_static)

    def sizes_for(self, shapes: Sequence[Sequence[T]]) -> dict[Var, T]:
        return {var: shapes[number][axis] for (number, axis), var in self.variables.items()}

    def hold(self, shapes: Shapes) -> bool:
        """Whether arguments of these shapes meet them. With torch's symbolic sizes, torch then guards its graph."""
        sizes = self.sizes_for(shapes) if self.conditions else {}
        return all(evaluate(condition, sizes) for condition in self.conditions)
