"""Indices: the variables for a tile's axes and lookups, and the row-major arithmetic on them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import TypeVar

from pypto.ir.expr import ZERO, Expr, Like, Var, product
from pypto.ir.extents import DynamicExtent, Shape, Size, is_dynamic, reshape_runs

T = TypeVar("T")

Index = tuple[Expr, ...]


class Placeholder(Var):
    """An axis or a lookup: a variable that its node binds for each element."""


class Lookup(Placeholder):
    """An index that is read from a tile, as in a gather or a scatter."""


_axes: weakref.WeakValueDictionary[tuple[int, Size], Var] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=4096)
def axis(number: int, extent: Size) -> Var:
    """Returns the variable of axis `number`. Equal arguments give one object while anything mentions it."""
    if isinstance(extent, DynamicExtent):  # proofs need it to be younger than the sizes that bound it
        return _axes.setdefault((number, extent), Placeholder(f"@{number}", 0, extent.expr - 1))
    return _axes.setdefault((number, extent), Placeholder(f"@{number}", 0, extent - 1, age=-1000 + number))


@functools.lru_cache(maxsize=4096)
def axes(shape: Shape) -> Index:
    """The position of an element in a tile of `shape`."""
    return tuple(axis(number, extent).expr if extent not in (0, 1) else ZERO for number, extent in enumerate(shape))


def bind_axes(shape: Shape, position: Sequence[Expr]) -> dict[Var, Expr]:
    return {axis(number, extent): at for number, (extent, at) in enumerate(zip(shape, position, strict=True))}


@functools.cache
def lookup(number: int) -> Var:
    return Lookup(f"@lookup{number}", age=-2000 + number)


def swapped(values: tuple[T, ...]) -> tuple[T, ...]:
    """A shape, an index or valid extents, with the last two axes exchanged."""
    return (*values[:-2], values[-1], values[-2])


def flatten(index: Sequence[Expr], shape: Sequence[Like]) -> Expr:
    """The row-major rank of `index` in `shape`."""
    return functools.reduce(lambda flat, step: flat * step[1] + step[0], zip(index, shape, strict=True), ZERO)


def dot(index: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return sum((at * stride for at, stride in zip(index, strides, strict=True)), ZERO)


def unflatten(flat: Expr, shape: Sequence[Like]) -> Index:
    steps = [flat // product(shape[number + 1 :]) for number in range(len(shape))]
    return (steps[0], *(step % extent for step, extent in zip(steps[1:], shape[1:], strict=True)))


@functools.lru_cache(maxsize=4096)
def reshaped(old: Shape, new: Shape) -> Index:
    """Where each element of a tile of shape `new` lies in one of shape `old`."""
    if not is_dynamic((*old, *new)):
        return unflatten(flatten(axes(new), new), old)
    index = [ZERO] * len(old)
    for olds, news in reshape_runs(old, new):  # no simplification would find these in a division by a variable
        flat = flatten([axes(new)[each] for each in news], [new[each] for each in news])
        for each in reversed(olds[1:]):
            flat, index[each] = flat // old[each], flat % old[each]
        index[olds[0]] = flat
    return tuple(index)
