"""Hidden arguments: the torch tensors that a kernel computes with, and that its call does not name.

A trace reaches a weight by a read, such as `self.weight`, and `Reads` makes a guard that the read gives that very
object. If the kernel then computes with the tensor, the read becomes the way in which each call fetches the argument,
and the guard asks only for its dtype and shape. A tensor that no read gives, such as one made while tracing, is held.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from typing import Any, NamedTuple

import torch

from pypto.language.hidden import Maker
from pypto.tracing.guards.assumptions import Guard, Guards
from pypto.tracing.introspection import UNBOUND

TYPE = "dtype and shape"  # the `how` of a guard on a tensor's type
FETCHED = "fetched"  # that of the guard on a hidden argument, which a launcher replaces with tests of its own

Read = Callable[[], Any]


class Held:
    """The read of a tensor that the variant keeps. One that the trace made follows the calls to their device."""

    def __init__(self, tensor: torch.Tensor, is_constant: bool) -> None:
        self.tensor, self.is_constant = tensor, is_constant

    def __call__(self) -> torch.Tensor:
        return self.tensor


class HiddenArgument(NamedTuple):
    """Each call gets it from the first of `reads`, which all give one object, or else from `make`."""

    name: str  # as the program would write it
    dtype: torch.dtype
    shape: tuple[int, ...]
    reads: Sequence[Read] = ()
    make: Maker | None = None
    is_seed: bool = False  # of random numbers, so that any contents will do

    @property
    def is_constant(self) -> bool:
        return bool(self.reads) and isinstance(self.reads[0], Held) and self.reads[0].is_constant

    def fetch(self, device: torch.device, is_launched: bool) -> torch.Tensor:
        """Returns the tensor. One that is made is left as zeros unless it `is_launched`, so that nothing is drawn."""
        if self.make:
            return self.make(device) if is_launched else torch.zeros(self.shape, dtype=self.dtype, device=device)
        if isinstance(held := self.reads[0], Held) and held.is_constant and held.tensor.device != device:
            held.tensor = held.tensor.to(device)
        tensor: torch.Tensor = held()
        return tensor


def key_of(arguments: Sequence[HiddenArgument]) -> Hashable:
    """Returns a text that is equal for the variants of a kernel that take the same hidden arguments."""
    return repr([each[:3] for each in arguments]) if arguments else ()


def place_of(read: Read) -> tuple[Any, Any, bool]:
    """Returns an object, a key and whether that is an attribute, which for now give what a read does."""
    if isinstance(read, functools.partial):
        if read.func in (getattr, dict.get, operator.getitem):
            return read.args[0], read.args[1], read.func is getattr
        if read.func is functools.reduce:  # through a module's tables
            _, (table, name), attributes = read.args
            return attributes[table], name, False
    return [read()], 0, False


def has_type(read: Read, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    return isinstance(tensor := read(), torch.Tensor) and tensor.dtype is dtype and tensor.shape == shape


def are_distinct(*tensors: object) -> bool:
    """Whether no two are one object. Code such as `Module.parameters` would skip a weight that has come to be tied."""
    return len(set(map(id, tensors))) == len(tensors)


def refetching(
    guards: Guards, tensors: Iterable[torch.Tensor], pinned: Set[int]
) -> tuple[Guards, dict[int, list[Read]]]:
    """Returns guards that let these tensors be replaced, and by each one's id the reads that give it.

    Those whose ids are `pinned` keep their guards, since the kernel went by which object they are.
    """
    reads: dict[int, list[Read]] = {id(each): [] for each in tensors}
    kept, on_tensors = [], collections.defaultdict[int, list[Guard]](list)
    for guard in guards:
        if id(guard.value) in reads:
            reads[id(guard.value)].append(guard.read)
        if id(guard.owner) in reads and guard.how != TYPE:
            on_tensors[id(guard.owner)].append(guard)
    # A tensor of which more than the type was read, such as its `grad`, is guarded for being that object.
    replaceable = {x for x in reads if x not in pinned and all(map(_is_attribute, on_tensors[x]))}
    for guard in guards:
        if id(guard.owner) in replaceable and reads[id(guard.owner)]:
            if guard.how != TYPE:
                kept.append(Guard(functools.partial(_attribute, reads[id(guard.owner)][0], guard.how), guard.value))
        elif id(guard.value) not in replaceable:
            kept.append(guard)
    return Guards(kept), reads


def _is_attribute(guard: Guard) -> bool:
    is_getattr = isinstance(guard.read, functools.partial) and guard.read.func is getattr
    return is_getattr and not isinstance(guard.value, torch.Tensor)


def _attribute(read: Read, name: Any) -> object:
    return getattr(read(), name, UNBOUND)


def guard_on(arguments: Sequence[HiddenArgument]) -> Guard:
    """Returns the guard that these arguments can be fetched."""
    fetched = [each for each in arguments if each.reads]
    firsts = [each.reads[0] for each in fetched]

    def can_be_fetched() -> bool:
        are_tied = all(read() is each.reads[0]() for each in fetched for read in each.reads[1:])
        have_types = all(has_type(each.reads[0], each.dtype, each.shape) for each in fetched)
        return are_tied and have_types and are_distinct(*map(operator.call, firsts))

    return Guard(can_be_fetched, True, how=FETCHED)
