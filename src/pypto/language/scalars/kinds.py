"""The two kinds of number that a kernel has besides Python's own. Operations know them through these classes."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, Self

from pypto.ir.dtype import BOOL, DataType
from pypto.ir.expr import Expr
from pypto.ir.nodes import Tile

CANNOT_TEST = (
    "so Python cannot test it. Branch on it with `if` or `while` in a jit kernel whose source is available, or with "
    "`if pypto.cond(...)`"
)
CANNOT_HASH = "known only at run time, so it cannot be kept in a set or be a dictionary's key. Index a tensor with it"


class RunTimeNumber:
    """An int or a float that the compiled kernel computes: a `SymbolicScalar` or a `SymbolicFloat`."""

    __array_ufunc__ = None  # so that NumPy's scalars defer to the reflected operators

    # Of an element, and of arithmetic on one: the dtype of the tensor that it would be in torch.
    dtype_in_torch: DataType | None = None

    def like_result_of(self, *operands: object, is_test: bool = False) -> Self:
        """Gives a new number the dtype that torch would, if an operand is an element, and returns it."""
        own = [dtype for each in operands if isinstance(each, RunTimeNumber) and (dtype := each.dtype_in_torch)]
        if own:
            self.dtype_in_torch = BOOL if is_test else self._dtype_from(own)
        return self

    def _dtype_from(self, dtypes: list[DataType]) -> DataType:
        raise NotImplementedError

    def tile(self) -> Tile:
        """Returns the value as a tile of one element."""
        raise NotImplementedError

    def __pos__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class NumberProxy(abc.ABC):
    """A Python number that changes from call to call, while a kernel is traced.

    It passes for an int or a float in `isinstance`. The first three methods leave it an argument of the compiled
    kernel. Any other use, such as `int(proxy)`, makes it a constant.
    """

    __slots__ = ()

    @abc.abstractmethod
    def as_operand(self) -> float | RunTimeNumber:
        """Returns the run-time number that stands for it, or the constant if there can be none."""

    @abc.abstractmethod
    def as_offset(self) -> Expr:
        """Returns an int's expression, for a bound, an offset or an index."""

    @abc.abstractmethod
    def passes(self, test: Callable[[Any], Any]) -> bool:
        """Returns `test` of the number. The variant then serves only the calls that give the same answer."""

    @abc.abstractmethod
    def as_constant(self) -> float:
        """Returns the number itself. The variant then serves only this value."""
