"""The hooks through which rewritten code uses a value: as an operand, as a test, in a comparison or in a text.

Handing a value on, to a name or a container, needs no hook. A use needs it to be present, which is to say neither None
nor a `Conflict` on the path taken. If the use looks into an object, it reads the whole of that.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

from pypto.error import runtime_error
from pypto.language import hidden
from pypto.language.recording import note_extension
from pypto.language.scalars.floats import is_real, is_run_time
from pypto.language.scalars.integers import is_symbolic
from pypto.language.tensor.contents import TensorObject
from pypto.language.tensor.sizes import Sizes
from pypto.tracing.control_flow.forecast import Decisions
from pypto.tracing.control_flow.loops import is_loop
from pypto.tracing.control_flow.places import leaves
from pypto.tracing.control_flow.stale import WHOLE, known
from pypto.tracing.control_flow.statements import identical, negate
from pypto.tracing.control_flow.texts import Text, is_unknown
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.guards.reads import Reads
from pypto.tracing.hooks import lookups, torch_tensors
from pypto.tracing.introspection import ARRAYS, UNBOUND, class_member, is_atom, is_users
from pypto.tracing.rewrite import callees

_CONVERSIONS: dict[int, Callable[[object], str]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}


class FollowingTracer(Protocol):
    """The tracer of a jit kernel, as the hooks see it."""

    reads: Reads

    def entering(self, function: types.FunctionType) -> callees.Entry | None:
        """Is told of each of the user's functions as it is called."""

    def callee(self, target: Any, arguments: Sequence[Any]) -> Any:
        """Returns what to call in place of `target`."""


def tracer_of(trace: Trace) -> FollowingTracer:
    return cast(FollowingTracer, trace.tracer)


def reads_of(trace: Trace) -> Reads:
    return tracer_of(trace).reads


def call_from_kernel(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of the program's functions as the kernel would."""
    trace = active()
    assert trace
    return tracer_of(trace).callee(function, [*args, *kwargs.values()])(*args, **kwargs)


def present(value: Any) -> Any:
    """Uses a value without looking into it."""
    if trace := active():
        trace.optionals.require_present(known(value))
    return value


def used(value: Any) -> Any:
    """Uses an operand, or something that is iterated over."""
    return _looked_into(present(value))


def operand(value: Any) -> Any:
    """Uses an operand of arithmetic. Torch would refuse a run-time number before its mode saw the call."""
    is_recorded = (trace := active()) and torch_tensors.of(trace).is_recorded(value, "__add__")
    return hidden.as_operand(present(value)) if is_recorded else used(value)


def is_own_sequence(value: object) -> bool:
    """Whether iterating over a value only calls a `__getitem__` of the program's, as for a subclass of `Sequence`."""
    getter, iterator = (class_member(type(value), name) for name in ("__getitem__", "__iter__"))
    return iterator is Sequence.__iter__ and isinstance(getter, types.FunctionType) and is_users(getter)


def iterated(value: Any) -> Any:
    """Uses what a `for` iterates over."""
    return _items_of(present(value)) if active() and is_own_sequence(value) else spread(value)


def _items_of(sequence: Any) -> Iterator[Any]:
    for index in itertools.count():
        try:
            item = call_from_kernel(sequence.__getitem__, index)
        except IndexError:
            return
        yield item


def spread(value: Any) -> Any:
    """Uses what follows `*` or `**`. Its parts are handed on, to uses of their own."""
    if type(value) not in (list, tuple, dict) or not (trace := active()):
        return used(value)
    reads_of(trace).parts(present(value))
    trace.stale.read_all(value)
    return value


def tested(value: Any) -> Any:
    """Uses the test of an `if` or its like, which may be None."""
    has_truth = any(class_member(type(value), name) is not UNBOUND for name in ("__bool__", "__len__"))
    return _looked_into(value) if has_truth else value


def _looked_into(value: Any) -> Any:
    if is_atom(type(value)) or not (trace := active()):
        return value
    reads_of(trace).use(value)
    trace.stale.read_all(value)
    return UNKNOWN if reads_of(trace).nondeterminism.draws_from(value) else value


def yielded(value: Any) -> Any:
    """Uses what a generator gives, since its consumer may be opaque."""
    if not is_atom(type(value)) and (trace := active()):
        reads_of(trace).use(value, is_part=True)
    return value


def named(value: Any, names: str | tuple[Any, ...]) -> Any:
    """Returns the value of an assignment. Messages will call each new tensor in it by its target's name."""
    if type(names) is str and issubclass(type(value), TensorObject):
        value.contents.note_name(names)
    elif type(names) is tuple and type(value) in (tuple, list) and len(value) == len(names):
        for part, name in zip(value, names, strict=True):
            named(part, name)
    return value


def updated(value: Any) -> None:
    """Uses the target of `name += ...` or its like, which changes an array in place."""
    if isinstance(present(value), ARRAYS) and (trace := active()):
        trace.stale.update(value, WHOLE)


def decided(value: Any) -> Any:
    """Counts a value by which Python chooses how much to run, other than in an `if`. See `Forecast`."""
    if (trace := active()) and not is_loop(value):
        trace.state(Decisions).count += 1
    return value


def compared(value: Any) -> Any:
    """Uses an operand of `==` or its like, or a key."""
    goes_by_identity = not is_atom(type(value)) and class_member(type(value), "__eq__") is vars(object)["__eq__"]
    if goes_by_identity and (trace := active()) and trace.stale.has_aliases(value):
        runtime_error("which object this is depends on the path taken, so it cannot be compared or looked up")
    return value.refuse() if type(value) is Text else value


def equal(a: Any, b: Any, is_negated: bool) -> Any:
    """Returns `a == b`, or `a != b`."""
    trace = active()
    if (type(a) is Sizes and type(b) is tuple) or (type(a) is tuple and type(b) is Sizes):
        note_extension("shape_as_tuple")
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
    """Uses the subject of a `match` that goes by a number's class or identity, such as `float()` or `True`."""
    if any(is_symbolic(each) or is_run_time(each) for each in leaves(subject)):
        runtime_error("`match` cannot test the class or the identity of a run-time number. Compare it in an `if`")
    return subject


def interpolated(template: str, values: Any) -> Any:
    """Returns `template % values`."""
    given = values if type(values) is tuple else (values,)
    if any(each is UNKNOWN for each in given):
        return UNKNOWN
    return Text.made_by(lambda *args: template % args, *given) if any(map(is_run_time, given)) else template % values


def formatted(parts: Sequence[Any]) -> Any:
    """Returns an f-string. Each part is a text, or a field's value, conversion and format."""

    def shown(value: Any, conversion: int, spec: str) -> object:
        return value if is_unknown(value) else format(_CONVERSIONS.get(conversion, known)(value), spec)

    values = [part[0] for part in parts if not isinstance(part, str)]
    if any(value is UNKNOWN for value in values):
        return UNKNOWN
    text = Text.of(part if isinstance(part, str) else shown(*part) for part in parts)
    if trace := active():
        for value in values:
            reads_of(trace).use(value)
        # A log may show what is stale, or may be None, so long as the kernel does not go by the text.
        if any(x in trace.optionals or (trace.stale.is_watching and isinstance(x, list | dict | set)) for x in values):
            return Text.of([text], is_uncertain=True)
        for value in values:
            trace.stale.read_all(value)
    return text
