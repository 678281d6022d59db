"""Dynamic extents as torch's symbolic numbers. `torch.SymInt` and its kin hand every operation to a *node*.

Torch's own nodes hold SymPy expressions. These hold the IR's, so what torch computes from sizes needs no translation.
What it tests becomes a condition of the variant, and what it needs as an int makes those sizes static.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NoReturn

import torch
from torch.fx.experimental import sym_node  # noqa: F401  it gives `torch.SymInt` its operators

from pypto.error import not_static
from pypto.ir import expr as ex
from pypto.ir.expr import Expr, as_expr
from pypto.ir.extents import DynamicExtent, Size, size_of
from pypto.language.recording import current
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import for_users

_FINEST = 1 << 10  # denominator of a float whose product with any size is exact


class SizeNode:
    """What the three kinds of node share. The names of all their methods are torch's."""

    value: Any

    def __init__(self, value: Any) -> None:
        self.value, self.shape_env = value, self

    def is_int(self) -> bool:
        return isinstance(self, IntNode)

    def is_float(self) -> bool:
        return isinstance(self, FloatNode)

    def is_bool(self) -> bool:
        return isinstance(self, BoolNode)

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return False

    def is_symbolic(self) -> bool:
        return True

    def has_hint(self) -> bool:
        return True

    def wrap_int(self, number: int) -> IntNode:
        return IntNode(number)

    def wrap_float(self, number: float) -> FloatNode:
        return FloatNode.of(number)

    def wrap_bool(self, truth: bool) -> BoolNode:
        return BoolNode(as_expr(int(truth)))

    def clone(self) -> SizeNode:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        not_static(f"torch needs the size `{self.value}` while compiling, for `{name}`")

    def __str__(self) -> str:
        return str(current().sizes.hint(self.value) if isinstance(self.value, DynamicExtent) else self.value)

    str = _graph_repr = __repr__ = __str__


def _on_sizes(compute: Callable[[Size, Size], Size]) -> Callable[..., IntNode]:
    return lambda a, b: IntNode(compute(a.value, b.value))


def _on_exprs(compute: Callable[[Expr, Expr], Expr]) -> Callable[..., IntNode]:
    return _on_sizes(lambda a, b: size_of(compute(as_expr(a), as_expr(b))))


def _comparing(test: Callable[[Expr], Expr]) -> Callable[..., BoolNode]:
    return lambda a, b: BoolNode(test(as_expr(a.value) - b.value))


class IntNode(SizeNode):
    value: Size

    add, sub, mul, mod = map(_on_sizes, (operator.add, operator.sub, operator.mul, operator.mod))
    floordiv = int_floordiv = _on_sizes(operator.floordiv)
    sym_min, sym_max = _on_exprs(ex.minimum), _on_exprs(ex.maximum)
    eq, ne, ge = map(_comparing, (ex.is_zero, ex.truth, ex.is_nonneg))
    gt, le, lt = (_comparing(lambda x, a=a, b=b: ex.is_nonneg(x * a - b)) for a, b in ((1, 1), (-1, 0), (-1, 1)))  # type: ignore[misc]

    def neg(self) -> IntNode:
        return IntNode(-self.value)

    def pow_by_natural(self, exponent: IntNode) -> IntNode:
        return IntNode(math.prod([self.value] * exponent.int_()))

    def sym_sum(self, terms: Sequence[IntNode]) -> IntNode:
        return IntNode(sum(each.value for each in terms))

    def sym_float(self) -> FloatNode:
        if isinstance(self.value, int):
            return FloatNode.of(float(self.value))
        return FloatNode(SymbolicFloat.of(for_users(self.value)), (self.value, 1))

    def int_truediv(self, other: IntNode) -> FloatNode:
        return self.sym_float().float_truediv(other.sym_float())

    truediv = int_truediv

    def int_(self, *_: object) -> int:
        return operator.index(self.value)

    guard_int = int_

    def maybe_as_int(self) -> int | None:
        return self.value if isinstance(self.value, int) else None

    @property
    def hint(self) -> int:
        return current().sizes.hint(self.value)

    def is_contiguous(self, sizes: Sequence[IntNode], strides: Sequence[IntNode]) -> BoolNode:
        return self.wrap_bool([each.value for each in strides] == dense_strides([each.value for each in sizes]))

    def _is_channels_last(self, *_: object) -> BoolNode:
        return self.wrap_bool(False)

    is_non_overlapping_and_dense = is_contiguous
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = _is_channels_last
    is_channels_last_strides_2d = is_channels_last_strides_3d = _is_channels_last


class BoolNode(SizeNode):
    value: Expr  # 0 or 1

    def sym_and(self, other: BoolNode) -> BoolNode:
        return BoolNode(ex.minimum(self.value, other.value))

    def sym_or(self, other: BoolNode) -> BoolNode:
        return BoolNode(ex.maximum(self.value, other.value))

    and_, or_ = sym_and, sym_or

    def sym_not(self) -> BoolNode:
        return BoolNode(1 - self.value)

    def sym_ite(self, then: SizeNode, otherwise: SizeNode) -> SizeNode:
        return then if self.bool_() else otherwise

    def bool_(self, *_: object) -> bool:
        return bool(self.value.const if self.value.is_const else current().decide(self.value))

    guard_bool = expect_true = guard_size_oblivious = bool_

    def guard_or_false(self, *_: object) -> bool:
        """Answers a test that only chooses a short cut, so that the general way serves every size."""
        return self.value == ex.ONE

    def guard_or_true(self, *_: object) -> bool:
        return self.value != ex.ZERO

    statically_known_true = guard_or_false

    # Torch's Python asks the same of the node's `shape_env`, which is the node.

    def evaluate_sym_node(self, _: object, size_oblivious: bool = False, fallback_value: bool | None = None) -> bool:
        return self.bool_() if fallback_value is None or self.value.is_const else fallback_value

    def _maybe_evaluate_static(self, _: object) -> bool | None:
        return self.bool_() if self.value.is_const else None

    expr = hint = _hint = None


class FloatNode(SizeNode):
    """A float, computed at run time. `ratio` is its numerator and denominator, as long as it is exactly that."""

    def __init__(self, value: SymbolicFloat | float, ratio: tuple[Size, int] | None = None) -> None:
        super().__init__(value)
        self.ratio = ratio if ratio and ratio[1] <= _FINEST and not _FINEST % ratio[1] else None

    @staticmethod
    def of(number: float) -> FloatNode:
        return FloatNode(number, Fraction(number).as_integer_ratio() if abs(number) < 1 << 20 else None)

    def add(self, other: FloatNode) -> FloatNode:
        a, b = self.ratio, other.ratio
        return FloatNode(self.value + other.value, a and b and (a[0] * b[1] + b[0] * a[1], a[1] * b[1]))

    def neg(self) -> FloatNode:
        return FloatNode(-self.value, self.ratio and (-self.ratio[0], self.ratio[1]))

    def sub(self, other: FloatNode) -> FloatNode:
        return self.add(other.neg())

    def mul(self, other: FloatNode) -> FloatNode:
        a, b = self.ratio, other.ratio
        return FloatNode(self.value * other.value, a and b and (a[0] * b[0], a[1] * b[1]))

    def float_truediv(self, other: FloatNode) -> FloatNode:
        return FloatNode(self.value / other.value)

    def float_pow(self, other: FloatNode) -> FloatNode:
        return FloatNode(self.value**other.value)

    truediv, pow = float_truediv, float_pow

    def sym_float(self) -> FloatNode:
        return self

    def floor(self) -> IntNode:
        if not self.ratio:
            not_static("a size is computed by way of a float, which must be known while compiling")
        return IntNode(self.ratio[0] // self.ratio[1])

    def ceil(self) -> IntNode:
        return self.neg().floor().neg()

    def trunc(self) -> IntNode:
        return self.floor() if self.floor().ge(IntNode(0)).bool_() else self.ceil()

    sym_int = trunc


def dense_strides(shape: Sequence[Size]) -> list[Size]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def as_torchs(size: Size) -> int | torch.SymInt:
    return size if isinstance(size, int) else torch.SymInt(IntNode(size))  # type: ignore[no-untyped-call]


def as_ours(number: Any) -> Any:
    """Returns a symbolic number of torch's as a run-time scalar, and any other value as it is."""
    if isinstance(number, torch.SymBool):
        return bool(number)
    return for_users(number.node.value) if isinstance(number, torch.SymInt | torch.SymFloat) else number


def traced_value(number: Any) -> Any:
    """Returns what a symbolic int is in the traced call, and any other value as it is."""
    return number.node.hint if isinstance(number, torch.SymInt) else number
