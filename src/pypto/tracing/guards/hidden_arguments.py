"""Hidden arguments: the torch tensors that a kernel computes with, and that its call does not name.

A trace reaches a weight by a read, such as `self.weight`, and `Reads` makes a guard that the read gives that very
object. If the kernel then computes with the tensor, the read becomes the way in which each call fetches the argument,
and the guard asks only for its dtype and shape. A tensor that no read gives, such as one made while tracing, is held.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any, NamedTuple

import torch

from pypto.language.hidden import Maker
from pypto.runtime.torch_internals import MODULE_TABLES
from pypto.tracing.control_flow.places import items, structure
from pypto.tracing.guards.guard import Guard, Guards

TYPE = "dtype and shape"  # the `how` of a guard on a tensor's type
FETCHED = "fetched"  # that of the guard on a hidden argument, which a launcher replaces with tests of its own
_MAX_DEPTH = 4  # of containers that may be replaced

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


def refetching(guards: Guards, ids: Set[int], pinned: Set[int]) -> tuple[Guards, dict[int, list[Read]]]:
    """Returns guards that let the tensors with these ids be replaced, and for each tensor the reads that give it.

    So may the lists, tuples and dictionaries that they are in. A read of such an object, as of `p.grad` or `pair[0]`,
    is made of the one that stands in its place. `pinned` has those for which it matters which object they are.
    """
    listed, givers, owned = list(guards), defaultdict[int, list[Guard]](list), defaultdict[int, list[Guard]](list)
    for guard in listed:  # which grows
        givers[id(guard.value)].append(guard)
        owned[id(guard.owner)].append(guard)
        if isinstance(guard.value, tuple) and len(givers[id(guard.value)]) == 1 and _holds_any(guard.value, ids):
            listed += _guards_on_items(guard.value)

    @functools.cache
    def is_free(key: int) -> bool:
        if key in pinned or not givers[key] or not all(each.how == TYPE or _takes_owner(each) for each in owned[key]):
            return False
        first, *others = givers[key]
        return key in ids or (not others and first.how not in MODULE_TABLES and _holds_any(first.value, ids))

    def read_of(guard: Any) -> Read:
        if not is_free(id(guard.owner)):
            return guard.read  # type: ignore[no-any-return]
        return functools.partial(through, read_of(givers[id(guard.owner)][0]), guard.read.func, *guard.read.args[1:])

    kept = []
    for guard in (each for each in listed if each.how != TYPE or not is_free(id(each.owner))):
        if not is_free(id(guard.value)):
            kept.append(Guard(read_of(guard), guard.value) if is_free(id(guard.owner)) else guard)
        elif id(guard.value) not in ids:
            kept.append(Guard(functools.partial(through, read_of(guard), type), type(guard.value)))
    return Guards(kept), {key: [*map(read_of, givers[key])] for key in ids}


def through(read: Read, function: Callable[..., Any], *args: Any) -> Any:
    return function(read(), *args)


def _takes_owner(guard: Guard) -> bool:
    read = guard.read
    return isinstance(read, functools.partial) and not read.keywords and bool(read.args) and read.args[0] is guard.owner


def _holds_any(value: Any, ids: Set[int], depth: int = 0) -> bool:
    parts = items(value) if structure(value) and depth < _MAX_DEPTH else ()
    return any(id(part) in ids or _holds_any(part, ids, depth + 1) for part in parts)


def _guards_on_items(parts: tuple[Any, ...]) -> list[Guard]:
    """Returns guards on all of a tuple, which needed none while it could not be replaced."""
    each = (Guard(functools.partial(operator.getitem, parts, n), x, parts, (n,)) for n, x in enumerate(parts))
    return [Guard(functools.partial(len, parts), len(parts), parts, "len"), *each]


def guard_on(arguments: Sequence[HiddenArgument]) -> Guard:
    """Returns the guard that these arguments can be fetched."""
    fetched = [each for each in arguments if each.reads]
    firsts = [each.reads[0] for each in fetched]

    def can_be_fetched() -> bool:
        are_tied = all(read() is each.reads[0]() for each in fetched for read in each.reads[1:])
        have_types = all(has_type(each.reads[0], each.dtype, each.shape) for each in fetched)
        return are_tied and have_types and are_distinct(*map(operator.call, firsts))

    return Guard(can_be_fetched, True, how=FETCHED)
