"""The results of a program: its last parameters, which each call allocates from the sizes of its arguments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import torch

from pypto.error import PyptoRtError, SizeError
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Op, Var
from pypto.ir.signature import Signature
from pypto.runtime import dtypes, torch_internals
from pypto.runtime.torch_tensors import tag_nz

Shapes = Sequence[Sequence[int]]
NamedAxes = Mapping[str, Sequence[tuple[int, int]]]  # for each name, the parameters and axes that have it

# What each `Op` computes, on ints and on torch's symbolic sizes.
SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "div": ex.truncated_quotient,
    "mod": lambda a, b: a - ex.truncated_quotient(a, b) * b if b else 0,
    "min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
    "max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "nonneg": lambda a: 1 if a >= 0 else 0,
    "zero": lambda a: 1 if a == 0 else 0,
    "select": lambda condition, a, b: a if condition else b,
}


def evaluate(extent: Expr, sizes: Mapping[Var, int]) -> int:
    """Returns the extent's value. Refuses one that compiled code, with its 64 bits, would compute otherwise."""

    def of_atom(atom: ex.Atom) -> Any:
        if isinstance(atom, Var):
            return sizes[atom]
        operands = [evaluate(each, sizes) for each in cast(Op, atom).args]
        if any(type(x) is int and ex.wrap(x) != x for x in operands):
            raise PyptoRtError(MemoryError(f"a result with an axis of {extent} elements does not fit in memory"))
        return SIZE_FUNCTIONS[cast(Op, atom).kind](*operands)

    return sum((of_atom(atom) * weight for atom, weight in extent.terms), extent.const)


class ResultTypes:
    """The shapes and dtypes of a program's last `count` parameters, as torch tensors.

    The axes of one name in `named_axes` must agree, because a result may take its size from any of them. `nz` has the
    numbers of the results to label as NZ. `are_inferred` says that a shape came from a value, not from an annotation.
    `without_axes` has the numbers of those that are `[1]` in the program, and have no axes in torch.
    """

    # Makes what the user's call returns from the results, if that is more than `as_returned` does.
    outputs: Callable[[Sequence[torch.Tensor]], Any] | None = None

    def __init__(
        self,
        program: ir.Program,
        count: int = 0,
        named_axes: NamedAxes | None = None,
        nz: Collection[int] = (),
        are_inferred: bool = False,
        without_axes: Collection[int] = (),
    ) -> None:
        self.count, self.named_axes, self._nz, self.are_inferred = count, named_axes or {}, nz, are_inferred
        self.buffers, self._signature = program.parameters[len(program.parameters) - count :], Signature(program)
        self.without_axes = sorted(without_axes)
        self.extents = [() if n in without_axes else _torch_shape(buffer) for n, buffer in enumerate(self.buffers)]
        self._dtypes = [dtypes.to_torch(buffer.dtype) for buffer in self.buffers]

    def require_one_size_a_name(self, arguments: Shapes) -> None:
        for name, axes in self.named_axes.items():
            if len(sizes := sorted({arguments[number][axis] for number, axis in axes})) > 1:
                raise SizeError(ValueError(f"the axes named `{name}` must have one size, and have {sizes}"))

    def shapes(self, arguments: Shapes) -> Shapes:
        """Returns the results' shapes for arguments of these shapes."""
        sizes = self._signature.sizes_for(arguments)
        return [tuple(evaluate(extent, sizes) for extent in shape) for shape in self.extents]

    def allocate(self, shapes: Shapes, device: torch.device, like: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Returns unwritten results. With `like`, they are mapped by each `vmap` that maps it."""
        make: Any = torch.empty if like is None else like.new_empty
        try:
            tensors = [make(shape, dtype=x, device=device) for shape, x in zip(shapes, self._dtypes, strict=True)]
        except (RuntimeError, TypeError) as error:
            for shape in shapes:
                if type(size := math.prod(shape)) is int and size > ir.MAX_EXTENT:
                    message = f"a result of shape {list(shape)} does not fit in memory"
                    raise PyptoRtError(MemoryError(message)) from error
            raise
        for number in self._nz:
            if not tensors[number].is_cpu:
                tag_nz(torch_internals.unwrapped(tensors[number]))
        return tensors

    def describe(self, tensors: Sequence[torch.Tensor], shapes: Shapes) -> bool:
        """Whether tensors that were allocated elsewhere can be the results."""
        wanted = [(shape, dtype, True) for shape, dtype in zip(shapes, self._dtypes, strict=True)]
        return [(x.shape, x.dtype, x.is_contiguous()) for x in tensors] == wanted


def _torch_shape(buffer: ir.Buffer) -> ir.Index:
    """Returns the shape of the torch tensor that holds a buffer, in which two 4-bit elements may count as one."""
    *leading, last = buffer.shape
    return *leading, (last + 1) // 2 if buffer.dtype in dtypes.PAIRED else last


def as_returned(results: Sequence[torch.Tensor]) -> Any:
    """Returns results as a kernel does: None, one tensor, or a tuple."""
    return tuple(results) if len(results) > 1 else results[0] if results else None


def as_tuple(returned: Any) -> tuple[torch.Tensor, ...]:
    """Undoes `as_returned`."""
    return (returned,) if isinstance(returned, torch.Tensor) else tuple(returned or ())
