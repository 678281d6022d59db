"""What rewritten code calls to read an attribute or an item, to change one, and to use a value."""

from __future__ import annotations

import functools
import importlib
import operator
import os
import sys
import types
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Protocol, cast

from pypto.error import runtime_error
from pypto.ir import expr as ex
from pypto.ir.dtype import TORCH_DTYPES, DataType
from pypto.language import checks
from pypto.language.scalars.floats import is_real, is_run_time
from pypto.language.scalars.integers import is_scalar, is_symbolic
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.tensor import Tensor
from pypto.tracing.control_flow.forecast import Decisions
from pypto.tracing.control_flow.loops import is_loop
from pypto.tracing.control_flow.places import Attribute, Item, is_absent, leaves, structure
from pypto.tracing.control_flow.raising import Text
from pypto.tracing.control_flow.stale import WHOLE, known
from pypto.tracing.control_flow.statements import identical, negate
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.guards.reads import Reads
from pypto.tracing.hooks import advice, lookups
from pypto.tracing.introspection import ARRAYS, UNBOUND, class_member, is_atom, is_plain, is_users
from pypto.tracing.rewrite import callees

_PYPTO = sys.modules["pypto"]
_METADATA = {"shape", "dtype", "ndim", "device"}  # of an array, which no write changes
_CONVERSIONS: dict[int, Callable[[object], str]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}


class FollowingTracer(Protocol):
    """The tracer of a jit kernel, as the hooks see it."""

    reads: Reads

    def entering(self, function: types.FunctionType) -> callees.Entry | None:
        """Told of each of the user's functions as it is called."""

    def callee(self, target: Any, arguments: Sequence[Any]) -> Any:
        """What to call in place of `target`."""


def tracer_of(trace: Trace) -> FollowingTracer:
    return cast(FollowingTracer, trace.tracer)


def attribute(owner: Any, name: Any, is_lookup: bool = False) -> Any:
    """`owner.name`. A private name comes as `lambda o: o.__name`, which Python has mangled."""
    name = name if isinstance(name, str) else name.__code__.co_names[0]
    if owner is _PYPTO or is_atom(type(owner)) or not (trace := active()):
        try:
            return owner if owner is UNKNOWN else getattr(owner if owner is _PYPTO else used(owner), name)
        except AttributeError as error:
            advice.advise_on_attribute(error, owner, name)
            raise
    reads = tracer_of(trace).reads
    trace.optionals.require_present(owner)
    member = class_member(type(owner), name)
    is_property = type(member) is property and isinstance(member.fget, types.FunctionType) and is_users(member.fget)
    if is_property and class_member(type(owner), "__getattribute__") is vars(object)["__getattribute__"]:
        reads.member(type(owner), name)
        try:
            return tracer_of(trace).callee(member.fget, [owner])(owner)
        except AttributeError:
            if class_member(type(owner), "__getattr__") is UNBOUND:
                raise
        return owner.__getattr__(name)
    if member is UNBOUND and not reads.is_tracked(owner) and class_member(type(owner), "__getattr__") is not UNBOUND:
        reads.survey([owner], frozenset([name]))  # it may stand for an older object
    if isinstance(member, functools.cached_property) or isinstance(owner, super):
        reads.survey([member if isinstance(member, functools.cached_property) else owner.__self__], frozenset([name]))
    value, proxy = UNBOUND, None
    try:
        if isinstance(owner, ARRAYS) and name not in _METADATA and not callable(member):
            trace.stale.read_all(owner)
        elif trace.stale.is_watching and not isinstance(member, types.MethodDescriptorType):
            trace.stale.read_attribute(owner, name, is_lookup or trace.exceptions.handles(AttributeError))
        value = known(getattr(owner, name))
        proxy = reads.at_run_time(owner, name, functools.partial(getattr, owner, name), value)
        return value if proxy is None else proxy
    finally:
        if proxy is None:
            reads.attribute(owner, name, value)
        if is_absent(value):
            trace.liveness.note_absent(owner, name)


class _Subscripted:
    """With `is_update`, the item is read only to be assigned again, as by `+=`."""

    def __init__(self, trace: Trace, owner: Any, is_update: bool) -> None:
        self._trace, self._owner, self._is_update = trace, owner, is_update
        self._reads = tracer_of(trace).reads

    def __getitem__(self, key: Any) -> Any:
        advice.require_concrete(self._owner, key)
        if key is UNKNOWN:
            return key
        if isinstance(self._owner, Mapping) and lookups.is_run_time_key(key):
            return lookups.item(used(self._owner), key)
        key, value, proxy = as_key(self._owner, key), UNBOUND, None
        if self._is_update:
            self._trace.stale.update(self._owner, _part(self._owner, key))
        else:
            note_read(self._trace, self._owner, key, is_lookup=self._trace.exceptions.handles(KeyError))
        if isinstance(self._owner, dict) and is_plain(key) and key not in self._owner:
            self._trace.liveness.note_absent(self._owner, key)  # though it may have a default
        try:
            value = (present if self._is_update else known)(self._owner[key])
            if type(self._owner) in (dict, list) and is_plain(key):
                read = functools.partial(self._owner.__getitem__, key)
                if (proxy := self._reads.at_run_time(self._owner, (key,), read, value)) is not None:
                    return proxy
            return value if is_atom(type(value)) else decided(value)  # a function or a list: a choice of work
        finally:
            if proxy is None and self._reads.is_tracked(self._owner):
                self._reads.item(self._owner, key, value)
            if is_absent(value) and is_plain(key):
                self._trace.liveness.note_absent(self._owner, _from_front(self._owner, key))

    def __setitem__(self, key: Any, value: object) -> None:
        advice.require_concrete(self._owner, key, value)
        self._note_change(key := as_key(self._owner, key))
        self._owner[key] = value
        if isinstance(self._owner, ARRAYS):
            self._trace.stale.update(self._owner, WHOLE)
        is_all = type(key) is slice and key == slice(None)
        if not self._is_update and (is_all or _part(self._owner, key) is not WHOLE):
            self._trace.stale.assign(self._owner, _part(self._owner, key))

    def __delitem__(self, key: Any) -> None:
        self._note_change(key)
        del self._owner[key]

    def _note_change(self, key: object) -> None:
        if self._owner is os.environ:
            self._trace.stale.update(self._owner, key)
        self._trace.stale.note_change(self._owner, _from_front(self._owner, key) if is_plain(key) else None)
        if is_plain(key) and self._reads.is_tracked(self._owner):
            is_place = isinstance(self._owner, dict) or (isinstance(self._owner, list) and isinstance(key, int))
            if is_place and _may_survive(self._trace, old := Item(self._owner, _from_front(self._owner, key)).get()):
                self._reads.item(self._owner, key, old)
            self._reads.ignore(self._owner, (key,))


class _SubscriptedTensor(NamedTuple):
    """For a kernel in which a value may be None, or whose handler expects an index out of range to raise."""

    trace: Trace
    tensor: Tensor

    def __getitem__(self, key: Any) -> Any:
        return self.tensor[self._checked(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[self._checked(key)] = present(value)

    def _checked(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        for index, size in (
            zip(parts, self.tensor.shape, strict=False) if self.trace.exceptions.handles(IndexError) else ()
        ):
            if not (is_scalar(index) or type(index) is slice):
                break
            if is_scalar(index):
                at = to_expr(index + size if isinstance(index, int) and index < 0 else index)
                is_inside = ex.minimum(ex.is_nonneg(at), ex.at_most(at + 1, to_expr(size)))
                checks.require(is_inside, IndexError, "index ", to_expr(index), " is out of range")
        return key


def contains(key: Any, container: Any) -> Any:
    """`key in container`."""
    if not (trace := active()):
        return key in container
    key, reads = as_key(container, key if key in trace.optionals else used(key)), tracer_of(trace).reads
    if key is UNKNOWN or container is UNKNOWN:
        return UNKNOWN
    if not (isinstance(container, Mapping) and is_plain(key)):
        return lookups.contains(key, used(container))
    note_read(trace, container, key, is_lookup=True)
    is_there = key in container
    if reads.is_tracked(container):
        reads.note(container, ("in", key), functools.partial(operator.contains, container, key), is_there)
    return is_there


def equal(a: Any, b: Any, is_negated: bool) -> Any:
    """`a == b`, or `a != b`."""
    trace = active()
    if trace and ((b is None and a in trace.optionals) or (a is None and b in trace.optionals)):
        same = identical(a, b)
    elif trace and all(map(is_real, (a, b))) and (a in trace.optionals or b in trace.optionals):
        same = lookups.equal(a, b) != 0
    elif trace and all(isinstance(x, list | tuple) for x in (a, b)) and lookups.is_run_time_key([a, b]):
        same = lookups.equal(used(a), used(b)) != 0
    else:
        a, b = compared(used(a)), compared(used(b))
        return a != b if is_negated else a == b
    return negate(same) if is_negated else same


def matched(subject: Any) -> Any:
    """The subject of a `match` that goes by a number's class or identity, such as `float()` or `True`."""
    if any(is_symbolic(each) or is_run_time(each) for each in leaves(subject)):
        runtime_error("`match` cannot test the class or the identity of a run-time number. Compare it in an `if`")
    return subject


def note_read(trace: Trace, owner: Any, key: object, is_lookup: bool = False, default: object = None) -> None:
    """Of an item. One that `is_lookup` does not mind if the key is missing, and then takes `default`."""
    if (part := _part(owner, key)) is WHOLE:
        trace.stale.read_all(owner)
    else:
        trace.stale.read(owner, part, is_lookup, default)
    if is_lookup and isinstance(owner, dict) and is_absent(dict.get(owner, key)):
        trace.liveness.note_absent(
            owner, key, default if key not in owner and isinstance(default, int | float) else None
        )


def _part(owner: object, key: object) -> object:
    """The key under which a checkpoint knows this item."""
    has_parts = isinstance(owner, dict | list | tuple) or owner is os.environ
    return _from_front(owner, key) if has_parts and is_plain(key) else WHOLE


def _from_front(owner: object, key: Any) -> object:
    return key + len(owner) if isinstance(owner, list) and isinstance(key, int) and key < 0 else key


def subscripted(owner: object, is_update: bool) -> Any:
    """`owner`, in `owner[key]`."""
    if not (trace := active()):
        return owner
    trace.optionals.require_present(owner)
    if is_atom(type(owner)):
        is_checked = trace.optionals or trace.exceptions.handles(IndexError)
        return _SubscriptedTensor(trace, owner) if is_checked and isinstance(owner, Tensor) else owner
    return _Subscripted(trace, owner, is_update)


def as_key(container: object, key: Any) -> Any:
    """Our dtypes equal torch's, but hash otherwise."""
    compared(key)
    if isinstance(key, DataType) and isinstance(container, Mapping | Set) and key not in container:
        return twin if (twin := TORCH_DTYPES.get(key)) and twin in container else key
    return key


def compared(value: Any) -> Any:
    """An operand of `==` and its like, or a key."""
    goes_by_identity = not is_atom(type(value)) and class_member(type(value), "__eq__") is vars(object)["__eq__"]
    if goes_by_identity and (trace := active()) and trace.stale.has_aliases(value):
        runtime_error("which object this is depends on the path taken, so it cannot be compared or looked up")
    return value.refuse() if type(value) is Text else value


def interpolated(template: str, values: Any) -> Any:
    """`template % values`."""
    given = values if type(values) is tuple else (values,)
    if any(each is UNKNOWN for each in given):
        return UNKNOWN
    return Text.made_by(lambda *args: template % args, *given) if any(map(is_run_time, given)) else template % values


def formatted(parts: Sequence[Any]) -> Any:
    """An f-string. Each part is a text, or a field's value, conversion and format."""

    def shown(value: Any, conversion: int, spec: str) -> object:
        return value if is_run_time(value) else format(_CONVERSIONS.get(conversion, known)(value), spec)

    values = [part[0] for part in parts if not isinstance(part, str)]
    if any(value is UNKNOWN for value in values):
        return UNKNOWN
    text = Text.of(part if isinstance(part, str) else shown(*part) for part in parts)
    if trace := active():
        for value in values:
            tracer_of(trace).reads.use(value)
        # A log may show what is stale, or may be None, so long as the kernel does not go by the text.
        if any(x in trace.optionals or (trace.stale.is_watching and isinstance(x, list | dict | set)) for x in values):
            return Text.of([text], is_uncertain=True)
        for value in values:
            trace.stale.read_all(value)
    return text


def assigning(owner: object, name: Any, is_read_first: bool) -> object:
    """`owner`, in `owner.name = ...` and its like."""
    name = name if isinstance(name, str) else name.__code__.co_names[0]
    if not is_atom(type(owner)) and (trace := active()):
        if is_read_first and isinstance(member := class_member(type(owner), name), property):
            tracer_of(trace).reads.survey([member, owner])
        elif is_read_first:
            tracer_of(trace).reads.attribute(owner, name, present(getattr(owner, name)))
        elif tracer_of(trace).reads.is_tracked(owner):
            if _may_survive(trace, old := Attribute(owner, name).get()):
                tracer_of(trace).reads.attribute(owner, name, old)
            tracer_of(trace).reads.ignore(owner, name)
        trace.stale.note_change(owner, name)
        updated(owner)
        (trace.stale.update if is_read_first else trace.stale.assign)(owner, name)
    return owner


def _may_survive(trace: Trace, old: object) -> bool:
    """Whether a value that is being overwritten needs a guard, since a run-time statement may skip the assignment."""
    return trace.stale.is_in_statement and old is not None and bool(is_plain(old) or structure(old))


def used(value: Any) -> Any:
    """An operand, a test, or something that is iterated over or formatted."""
    if not (trace := active()):
        return value
    trace.optionals.require_present(known(value))
    return value if is_atom(type(value)) else _looked_into(trace, value)


def present(value: Any) -> Any:
    """A value that may not be None, and is not looked into."""
    if trace := active():
        trace.optionals.require_present(known(value))
    return value


def updated(value: Any) -> None:
    """Ahead of `name += ...` and its like, which change an array in place."""
    if isinstance(present(value), ARRAYS) and (trace := active()):
        trace.stale.update(value, WHOLE)


def _looked_into(trace: Trace, value: Any) -> Any:
    reads = tracer_of(trace).reads
    reads.use(value)
    trace.stale.read_all(value)
    return UNKNOWN if reads.volatile.draws_from(value) else value


def decided(value: Any) -> Any:
    """What Python goes by, other than in an `if`, when it chooses how much to run. See `Forecast`."""
    if (trace := active()) and not is_loop(value):
        trace.state(Decisions).count += 1
    return value


def yielded(value: Any) -> Any:
    if not is_atom(type(value)) and (trace := active()):
        tracer_of(trace).reads.use(value, is_part=True)
    return value


def tested(value: Any) -> Any:
    has_truth = any(class_member(type(value), name) is not UNBOUND for name in ("__bool__", "__len__"))
    return _looked_into(trace, value) if has_truth and not is_atom(type(value)) and (trace := active()) else value


def imported(module: str, package: str | None, *names: str) -> None:
    """After `from module import names`."""
    for name in names:
        attribute(importlib.import_module(module, package), name)
