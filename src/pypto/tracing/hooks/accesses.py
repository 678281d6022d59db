"""The hooks through which rewritten code reads and assigns attributes and items.

Each access is reported three times over. `trace.stale` refuses a read of what a run-time statement has changed only
while compiling. `Reads` makes a guard of it, or a proxy. `trace.liveness` hears of a value that is None or missing,
which a later iteration of a loop may supply.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Set
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from pypto.ir import expr as ex
from pypto.ir.dtype import TORCH_DTYPES, DataType
from pypto.language import checks, hidden
from pypto.language.methods import elements
from pypto.language.scalars.integers import is_scalar
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.empties import shape_for_programs
from pypto.tracing.control_flow.places import Attribute, Item, is_absent, structure
from pypto.tracing.control_flow.stale import WHOLE, known
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.hooks import advice, lookups, torch_tensors
from pypto.tracing.hooks.uses import call_from_kernel, compared, decided, present, reads_of, updated, used
from pypto.tracing.introspection import ARRAYS, UNBOUND, class_member, is_atom, is_plain, is_users

_PYPTO = sys.modules["pypto"]
_METADATA = {"shape", "dtype", "ndim", "device"}  # of an array, which no write changes


def _read(
    trace: Trace, owner: object, key: object, how: Hashable, read: Callable[[], Any], guard: Callable[[Any], None]
) -> Any:
    """Calls `read`, and reports what it gives, or that it fails. `how` is None for a key that is no plain value."""
    value, proxy = UNBOUND, None
    try:
        value = known(read())
        proxy = reads_of(trace).proxy(owner, how, read, value)
    finally:
        if proxy is None:
            guard(value)
        if is_absent(value) and how is not None:
            trace.liveness.note_absent(owner, key)
    return value if proxy is None else proxy


def _may_survive(trace: Trace, old: object) -> bool:
    """Whether a value that is being overwritten needs a guard, since a run-time statement may skip the assignment."""
    return trace.stale.is_in_statement and old is not None and bool(is_plain(old) or structure(old))


# Attributes


def _name(name: Any) -> str:
    """A private name comes as `lambda o: o.__name`, in which Python has mangled it."""
    return name if isinstance(name, str) else str(name.__code__.co_names[0])


def attribute(owner: Any, name: Any, is_lookup: bool = False) -> Any:
    """Returns `owner.name`. With `is_lookup`, the caller allows for its being missing."""
    name = _name(name)
    if isinstance(owner, Tensor) and (trace := active()):
        if trace.observer:
            trace.observer.note_attribute(owner, name)
        if name == "shape":
            return shape_for_programs(present(owner))
    if isinstance(owner, DataType) and not hasattr(owner, name):
        owner = TORCH_DTYPES.get(owner, owner)  # for `is_floating_point` and its like
    if owner is _PYPTO or is_atom(type(owner)) or not (trace := active()):
        try:
            return owner if owner is UNKNOWN else getattr(present(owner), name)
        except AttributeError as error:
            advice.advise_on_attribute(error, owner, name)
            raise
    trace.optionals.require_present(owner)
    if isinstance(owner, super) and (inherited := _inherited(trace, owner, name)) is not UNBOUND:
        return inherited
    reads, member = reads_of(trace), class_member(type(owner), name)
    if isinstance(owner, torch.Tensor) and not _is_users_property(member):
        tensors = torch_tensors.of(trace)
        if (recorded := tensors.member(owner, name)) is not None:
            return recorded
        guard = partial(tensors.guard_attribute, owner, name)
        return _read(trace, owner, name, name, partial(getattr, owner, name), guard)
    has_fallback = class_member(type(owner), "__getattr__") is not UNBOUND
    getter = class_member(type(owner), "__getattribute__")
    is_intercepted = isinstance(getter, types.FunctionType) and is_users(getter)
    if is_intercepted or (_is_users_property(member) and getter is vars(object)["__getattribute__"]):
        reads.member(type(owner), "__getattribute__" if is_intercepted else name)
        try:
            return call_from_kernel(getter, owner, name) if is_intercepted else call_from_kernel(member.fget, owner)
        except AttributeError:
            if not has_fallback:
                raise
        return type(owner).__getattr__(owner, name)
    # In these cases the read runs opaque code, which may reach older objects.
    if isinstance(member, functools.cached_property):
        reads.survey([member], frozenset([name]))
        with torch_tensors.of(trace).left_to_torch() if reads.is_tracked(owner) else contextlib.nullcontext():
            getattr(owner, name)  # the cache outlives the trace
    elif isinstance(owner, super) or (member is UNBOUND and has_fallback and not reads.is_tracked(owner)):
        reads.survey([cast(Any, owner).__self__ if isinstance(owner, super) else owner], frozenset([name]))
    if isinstance(owner, ARRAYS) and name not in _METADATA and not callable(member):
        trace.stale.read_all(owner)
    elif trace.stale.is_watching and not isinstance(member, types.MethodDescriptorType):
        trace.stale.read_attribute(owner, name, is_lookup or trace.exceptions.handles(AttributeError))
    return _read(trace, owner, name, name, partial(getattr, owner, name), partial(reads.attribute, owner, name))


def _inherited(trace: Trace, owner: Any, name: str) -> Any:
    """Returns `super().name` if that is a method, which reads nothing until it is called."""
    bases = owner.__self_class__.__mro__
    base = next((each for each in bases[bases.index(owner.__thisclass__) + 1 :] if name in vars(each)), object)
    if not isinstance(
        vars(base).get(name), types.FunctionType | types.WrapperDescriptorType | types.MethodDescriptorType
    ):
        return UNBOUND
    reads_of(trace).member(base, name)
    is_objects = base is object and name == "__getattribute__"  # which has a model
    return types.MethodType(vars(base)[name], owner.__self__) if is_objects else getattr(owner, name)


def own_attribute(owner: object, name: str) -> Any:
    """Returns `object.__getattribute__(owner, name)`, on which a class's own `__getattribute__` builds."""
    trace, member = active(), class_member(type(owner), name)
    assert trace
    reads, read = reads_of(trace), partial(object.__getattribute__, owner, name)
    if _is_users_property(member):
        reads.member(type(owner), name)
        return call_from_kernel(member.fget, owner)
    if trace.stale.is_watching:
        trace.stale.read_attribute(owner, name, is_lookup=True)
    return _read(trace, owner, name, name, read, partial(reads.own_attribute, owner, name))


def _is_users_property(member: object) -> bool:
    return type(member) is property and isinstance(member.fget, types.FunctionType) and is_users(member.fget)


def assigning(owner: object, name: Any, is_read_first: bool) -> object:
    """Returns the owner in `owner.name = ...` or `del owner.name`, or with `is_read_first` in `owner.name += ...`."""
    if is_atom(type(owner)) or not (trace := active()):
        return owner
    name, reads = _name(name), reads_of(trace)
    if isinstance(owner, torch.Tensor) and name == "data":  # which its mode records
        return owner
    if is_read_first and isinstance(member := class_member(type(owner), name), property):
        reads.survey([member, owner])
    elif is_read_first:
        reads.attribute(owner, name, present(getattr(owner, name)))
    elif reads.is_tracked(owner):
        if _may_survive(trace, old := Attribute(owner, name).get()):
            reads.attribute(owner, name, old)
        reads.ignore(owner, name)
    trace.stale.note_change(owner, name)
    updated(owner)
    (trace.stale.update if is_read_first else trace.stale.assign)(owner, name)
    return owner


def imported(module: str, package: str | None, *names: str) -> None:
    """Reports the reads that `from module import names` has made."""
    for name in names:
        attribute(importlib.import_module(module, package), name)


# Items


def subscripted(owner: object, is_update: bool) -> Any:
    """Returns what stands for the owner in `owner[key]`. With `is_update`, the item is read only for a `+=`."""
    if not (trace := active()):
        return owner
    trace.optionals.require_present(owner)
    if torch_tensors.of(trace).is_recorded(owner, "__getitem__"):
        owner = hidden.as_operand(owner)
    owner = elements.as_tensor(owner) if elements.is_element(owner) else owner
    if not is_atom(type(owner)):
        return _Subscripted(trace, owner, is_update)
    is_checked = trace.optionals or trace.exceptions.handles(IndexError)
    return _SubscriptedTensor(trace, owner) if is_checked and isinstance(owner, Tensor) else owner


class _Subscripted(NamedTuple):
    trace: Trace
    owner: Any
    is_update: bool

    def __getitem__(self, key: Any) -> Any:
        trace, owner, reads = self.trace, self.owner, reads_of(self.trace)
        advice.require_concrete(owner, key)
        if key is UNKNOWN:
            return key
        if isinstance(owner, Mapping) and lookups.is_run_time_key(key):
            return lookups.item(used(owner), key)
        key = as_key(owner, key)
        if self.is_update:
            trace.stale.update(owner, _part(owner, key))
        else:
            note_read(trace, owner, key, is_lookup=trace.exceptions.handles(KeyError))
        if isinstance(owner, dict) and is_plain(key) and key not in owner:
            trace.liveness.note_absent(owner, key)  # though it may have a default
        how, read = (key,) if is_plain(key) else None, partial(operator.getitem, owner, key)
        value = _read(trace, owner, _from_front(owner, key), how, read, partial(reads.item, owner, key))
        value = present(value) if self.is_update else value
        return value if is_atom(type(value)) else decided(value)  # a function or a list: a choice of work

    def __setitem__(self, key: Any, value: object) -> None:
        stale, owner = self.trace.stale, self.owner
        advice.require_concrete(owner, key, value)
        self._note_change(key := as_key(owner, key))
        owner[key] = value
        if isinstance(owner, ARRAYS):
            stale.update(owner, WHOLE)
        is_all = type(key) is slice and key == slice(None)
        if not self.is_update and (is_all or _part(owner, key) is not WHOLE):
            stale.assign(owner, _part(owner, key))

    def __delitem__(self, key: Any) -> None:
        self._note_change(key)
        del self.owner[key]

    def _note_change(self, key: object) -> None:
        trace, owner, reads = self.trace, self.owner, reads_of(self.trace)
        if owner is os.environ:
            trace.stale.update(owner, key)
        trace.stale.note_change(owner, _from_front(owner, key) if is_plain(key) else None)
        if is_plain(key) and reads.is_tracked(owner):
            is_place = isinstance(owner, dict) or (isinstance(owner, list) and isinstance(key, int))
            if is_place and _may_survive(trace, old := Item(owner, _from_front(owner, key)).get()):
                reads.item(owner, key, old)
            reads.ignore(owner, (key,))


class _SubscriptedTensor(NamedTuple):
    """A tensor in a kernel in which a value may be None, or whose handler expects an index out of range to raise."""

    trace: Trace
    tensor: Tensor

    def __getitem__(self, key: Any) -> Any:
        return self.tensor[self._checked(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[self._checked(key)] = present(value)

    def _checked(self, key: Any) -> Any:
        if not self.trace.exceptions.handles(IndexError):
            return key
        for index, size in zip(key if type(key) is tuple else (key,), self.tensor.shape, strict=False):
            if is_scalar(index):
                at = to_expr(index + size if isinstance(index, int) and index < 0 else index)
                is_inside = ex.minimum(ex.is_nonneg(at), ex.at_most(at + 1, to_expr(size)))
                checks.require(is_inside, IndexError, "index ", to_expr(index), " is out of range")
            elif type(index) is not slice:
                break
        return key


def contains(key: Any, container: Any) -> Any:
    """Returns `key in container`."""
    if not (trace := active()):
        return key in container
    key, reads = as_key(container, key if key in trace.optionals else used(key)), reads_of(trace)
    if key is UNKNOWN or container is UNKNOWN:
        return UNKNOWN
    if not (isinstance(container, Mapping) and is_plain(key)):
        return lookups.contains(key, used(container))
    note_read(trace, container, key, is_lookup=True)
    is_there = key in container
    if reads.is_tracked(container):
        reads.note(container, ("in", key), partial(operator.contains, container, key), is_there)
    return is_there


def note_read(trace: Trace, owner: Any, key: object, is_lookup: bool = False, default: object = None) -> None:
    """Reports a read of an item, guards aside. One that `is_lookup` takes `default` if the key is missing."""
    if (part := _part(owner, key)) is WHOLE:
        trace.stale.read_all(owner)
    else:
        trace.stale.read(owner, part, is_lookup, default)
    if is_lookup and isinstance(owner, dict) and is_absent(dict.get(owner, key)):
        takes_number = key not in owner and isinstance(default, int | float)
        trace.liveness.note_absent(owner, key, cast(float, default) if takes_number else None)


def _part(owner: object, key: object) -> object:
    """Returns the key under which a checkpoint knows an item."""
    has_parts = isinstance(owner, dict | list | tuple) or owner is os.environ
    return _from_front(owner, key) if has_parts and is_plain(key) else WHOLE


def _from_front(owner: object, key: Any) -> object:
    return key + len(owner) if isinstance(owner, list) and isinstance(key, int) and key < 0 else key


def as_key(container: object, key: Any) -> Any:
    """Returns the key to look up. One of our dtypes equals torch's, but hashes otherwise, so it may need that."""
    compared(key)
    if isinstance(key, DataType) and isinstance(container, Mapping | Set) and key not in container:
        return torchs if (torchs := TORCH_DTYPES.get(key)) and torchs in container else key
    return key
