"""Models of library functions: what a kernel calls in place of one whose effect must be known exactly.

A model does what its function does, for run-time values too, and reports just what it reads. So `table.get("a")`
guards one item, where an opaque call would guard the whole table. To add one, define it under `@_model`.
"""

from __future__ import annotations

import collections
import contextvars
import copy
import dataclasses
import dis
import functools
import inspect
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from pypto.error import runtime_error
from pypto.language import grad_modes
from pypto.language.aten.functions import dispatched
from pypto.language.recording import note_extension
from pypto.language.scalars import integers
from pypto.language.scalars.floats import SymbolicFloat, is_run_time
from pypto.language.scalars.integers import is_symbolic
from pypto.language.scalars.kinds import RunTimeNumber
from pypto.language.tensor.tensor import Tensor
from pypto.language.torch_spellings.arguments import tensors_in
from pypto.language.torch_spellings.autocast import Autocasting
from pypto.runtime import torch_internals
from pypto.tracing.control_flow import statements
from pypto.tracing.control_flow.checkpoints import Checkpoint
from pypto.tracing.control_flow.places import leaves
from pypto.tracing.control_flow.raising import raises_for_the_program
from pypto.tracing.control_flow.reach import KEEPERS, names_in
from pypto.tracing.control_flow.stale import WHOLE, known
from pypto.tracing.control_flow.texts import Text
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.definitions import users_frame
from pypto.tracing.guards.nondeterminism import HOLDERS
from pypto.tracing.hooks import accesses, custom_gradients, lookups, modules
from pypto.tracing.hooks.accesses import note_read
from pypto.tracing.hooks.uses import call_from_kernel, compared, is_own_sequence, iterated, present, reads_of, used
from pypto.tracing.introspection import UNBOUND, attributes_of, class_member, is_plain, is_record

# The methods of containers, arrays and files that write their owner without reading it.
RESETTERS = {"clear", "fill", "fill_", "zero_"}
WRITERS = {*RESETTERS, *KEEPERS, "extend", "insert", "update", "discard", "sort", "put", "resize", "write", "set"}

_A_TENSOR = torch.empty(0, device="cpu")

_Model = Callable[..., Any]  # takes the function that it stands for, and then the call's arguments
_Condition = Callable[[Any, Sequence[Any]], object]  # of that function and those arguments

_of_functions: dict[int, list[tuple[_Condition, _Model]]] = collections.defaultdict(list)
_of_methods: list[tuple[Any, _Condition, _Model]] = []


def _model(*functions: object, methods_of: Any = (), when: _Condition = lambda *_: True) -> Callable[[_Model], _Model]:
    """Registers a model of some functions, and of the methods of some classes, for the calls that pass `when`."""

    def register(model: _Model) -> _Model:
        for function in functions:
            _of_functions[id(function)].append((when, model))
        _of_methods.extend([(methods_of, when, model)] if methods_of else [])
        return model

    return register


def replacement(target: Any, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns the model for a call, if there is one."""
    candidates = _of_functions.get(id(target), [])
    if not candidates and isinstance(target, types.BuiltinMethodType | types.MethodType):
        candidates = [(when, model) for kind, when, model in _of_methods if isinstance(target.__self__, kind)]
    return next((functools.partial(model, target) for when, model in candidates if when(target, arguments)), None)


def _trace() -> Trace:
    trace = active()
    assert trace
    return trace


def require_present(target: Any, arguments: Sequence[Any]) -> None:
    """Code that is not rewritten cannot tell that an argument is None or a `Conflict`. It may only store one."""
    owner = getattr(target, "__self__", None)
    is_container = isinstance(owner, list | dict | collections.deque)
    if isinstance(owner, list | tuple | collections.deque) and target.__name__ in ("count", "index", "remove"):
        is_container, arguments = False, [*owner, *arguments]
    is_record_class = isinstance(target, type) and (dataclasses.is_dataclass(target) or hasattr(target, "_make"))
    if not (is_container or is_record_class or any(target is each for each in HOLDERS)):
        for argument in arguments:
            for each in (argument, *leaves(argument)) if _trace().optionals else [argument]:
                present(each)


# Functions that spell an access


@_model(getattr)
def _getattr(_: object, owner: object, name: Any, /, *default: object) -> Any:
    if not isinstance(compared(name), str):
        return getattr(owner, name)  # which raises
    try:
        return accesses.attribute(owner, name, is_lookup=bool(default))
    except AttributeError:
        if not default:
            raise
        return default[0]


@_model(object.__getattribute__)
def _own_attribute(_: object, owner: object, name: str, /) -> Any:
    return accesses.own_attribute(owner, name)


@_model(hasattr)
def _hasattr(_: object, owner: object, name: str, /) -> bool:
    return _getattr(getattr, owner, name, UNBOUND) is not UNBOUND


@_model(setattr)
def _setattr(_: object, owner: object, name: str, value: object, /) -> None:
    setattr(accesses.assigning(owner, name, is_read_first=False), name, value)


@_model(methods_of=dict, when=lambda method, _: method.__name__ == "update" and type(method.__self__) is dict)
def _update(method: Any, /, *args: Any, **kwargs: Any) -> None:
    for key, value in dict(*map(used, args), **kwargs).items():
        accesses.subscripted(method.__self__, is_update=False)[key] = value


@_model(dataclasses.replace, copy.copy, when=lambda _, arguments: arguments and is_record(arguments[0]))
def _copy(function: Callable[..., Any], record: Any, /, **changes: Any) -> Any:
    """Copying a record hands its fields on, and does not look at them."""
    trace = _trace()
    reads_of(trace).use(record, deeply=True)
    reads_of(trace).survey([type(record)])
    kept = attributes_of(record).keys() - changes.keys()
    if isinstance(checker := class_member(type(record), "__post_init__"), types.FunctionType):
        for name in kept & names_in(checker.__code__).attributes:
            trace.stale.read(record, name)
    trace.stale.note_fields_copied(made := function(record, **changes), record, kept)
    return made


# Getters, whose guard repeats the call


def _guarded(owner: object, getter: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a getter of `owner`. Without one it reads a setting, which is always older than the trace."""
    value, reads = getter(*args, **kwargs), reads_of(_trace())
    if owner is None or reads.is_tracked(owner):
        how = getter.__name__, *(x if is_plain(x) else id(x) for x in (*args, *kwargs.items()))
        reads.note(owner, how, functools.partial(getter, *args, **kwargs), value)
    return known(value)


@_model(torch.get_default_dtype, torch.get_num_threads)
@_model(torch.is_grad_enabled, when=lambda *_: not grad_modes.is_followed.get())
def _setting(getter: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _guarded(None, getter, *map(present, args), **kwargs)


@_model(inspect.signature, when=lambda _, arguments: arguments and inspect.isroutine(arguments[0]))
def _signature(function: Any, routine: Any, /, **kwargs: Any) -> Any:
    """A signature comes from a function's code and defaults, and not from all that the function can reach."""
    if isinstance(inner := inspect.unwrap(getattr(routine, "__func__", routine)), types.FunctionType):
        reads_of(_trace()).watch(inner)
    return function(routine, **kwargs)


@_model(torch.is_autocast_enabled, torch.get_autocast_dtype)
def _autocast_setting(getter: Any, /, *args: Any) -> Any:
    _trace().state(Autocasting).matters = True
    return getter(*args)


@_model(os.getenv)
def _getenv(getenv: Any, /, key: str, default: object = None) -> Any:
    note_read(_trace(), os.environ, compared(key), is_lookup=True)
    return _guarded(None, getenv, key, default)


def _gets_one_item(method: Any, arguments: Sequence[Any]) -> bool:
    return method.__name__ == "get" and all(is_plain(key) or lookups.is_run_time_key(key) for key in arguments[:1])


@_model(methods_of=Mapping, when=_gets_one_item)
def _get(method: Any, /, key: object, *default: object, **kwargs: Any) -> Any:
    table, key = method.__self__, accesses.as_key(method.__self__, key)
    if lookups.is_run_time_key(key):
        return lookups.item(used(table), key, default[0] if default else kwargs.get("default"))
    note_read(_trace(), table, key, True, *default[:1])
    return _guarded(table, method, key, *default, **kwargs)


@_model(len, when=lambda _, arguments: any(map(reads_of(_trace()).is_tracked, arguments)))
def _len(_: object, container: object, /) -> Any:
    _trace().stale.read(container, WHOLE, is_lookup=True)
    if isinstance(container, torch.Tensor):
        reads_of(_trace()).type_of(container)
        return len(container)
    return _guarded(container, len, container)


def _reads_array(method: Any, arguments: Sequence[Any]) -> bool:
    return not method.__name__.endswith("_") and method.__name__ not in WRITERS and is_plain(tuple(arguments))


@_model(methods_of=np.ndarray, when=_reads_array)
@_model(methods_of=contextvars.ContextVar, when=lambda method, _: method.__name__ == "get")
def _reading_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    _trace().stale.read(method.__self__, WHOLE, is_lookup=True)
    return _guarded(method.__self__, method, *args, **kwargs)


# Tests and searches, whose answer may be a run-time one


@_model(min, max)
def _extreme(builtin: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    values = [present(each) for each in used(args[0] if len(args) == 1 else args)]
    if not kwargs and any(isinstance(value, RunTimeNumber) for value in values):
        return functools.reduce(integers.min if builtin is min else integers.max, values)
    return builtin(values, **{name: used(value) for name, value in kwargs.items()})


@_model(zip, enumerate, list, tuple, when=lambda _, arguments: any(map(is_own_sequence, arguments)))
def _over_own_sequences(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_from_kernel(function, *(iterated(x) if is_own_sequence(x) else x for x in args), **kwargs)


@_model(isinstance)
def _isinstance(_: object, value: Any, kinds: Any, /) -> bool:
    in_python = 0.0 if isinstance(value, SymbolicFloat) else _A_TENSOR if isinstance(value, Tensor) else value
    is_instance = isinstance(known(value), kinds) or isinstance(in_python, kinds)
    if value in _trace().optionals and is_instance != isinstance(None, kinds):
        present(value)  # the other arm is written for another class, and may not compile
    return is_instance


@_model(torch.is_tensor)
def _is_tensor(_: object, /, obj: object) -> Any:
    return _isinstance(isinstance, obj, torch.Tensor)


def _may_search_at_run_time(_: object, arguments: Sequence[Any]) -> bool:
    match arguments:
        case [types.GeneratorType() as items]:
            return items.gi_code.co_name == "<genexpr>"
        case [list() | tuple() as items]:
            return lookups.is_run_time_key(items)
    return False


@_model(any, all, when=_may_search_at_run_time)
def _search(builtin: object, items: Any, /) -> Any:
    """`any` and `all` cannot stop at a run-time answer, so the items after one may have no effects."""
    trace, wanted = _trace(), builtin is any
    hits: list[Any] = []
    for each in used(items):
        if is_symbolic(test := statements.as_condition(each if each in trace.optionals else used(each))):
            if not hits:
                has_effects = _watch(trace, items)
            hits.append(test != 0 if wanted else test == 0)
        elif bool(test) == wanted:
            hits.append(1)
            break
    if not (hits and is_symbolic(hits[0])):
        return bool(hits) == wanted
    if has_effects():
        runtime_error("`any` and `all` cannot stop at run time, and a later item changes something. Write a `for`")
    note_extension("any_or_all")
    return functools.reduce(integers.max, hits) == int(wanted)


def _watch(trace: Trace, items: Any) -> Callable[[], bool]:
    """Returns a test of whether the rest of a generator expression has changed anything that the kernel can see."""
    if not isinstance(items, types.GeneratorType):
        return lambda: False
    code, frame, caller, written = items.gi_code, items.gi_frame, users_frame(), trace.clock.last_write
    assert frame and caller
    names = names_in(code)
    checkpoint = Checkpoint({x: frame.f_globals.get(x) for x in names.globals} | frame.f_locals, names.attributes)
    binds = any(x.opname == "STORE_DEREF" and x.argval in code.co_freevars for x in dis.get_instructions(code))
    is_shared = any(each is items or each is frame.f_locals[".0"] for each in caller.f_locals.values())
    return lambda: binds or is_shared or trace.clock.last_write != written or any(checkpoint.mutations())


_TORCH_CHECKS: dict[Any, type[Exception]] = {
    torch._assert: AssertionError,
    torch._check: RuntimeError,
    torch._check_value: ValueError,
    torch._check_index: IndexError,
}


@_model(torch._check_with, torch._check_tensor_all_with)
def _check_with(_: object, /, error_type: type[Exception], cond: Any, message: Any) -> None:
    _require(error_type, cond.all() if isinstance(cond, Tensor | torch.Tensor) else cond, message)


@_model(torch._check_tensor_all)
def _check_all(_: object, /, cond: Any, message: Any = None) -> None:
    _require(RuntimeError, cond.all(), message)


@_model(*_TORCH_CHECKS)
def check(function: Any, /, cond: object, message: Any = None) -> None:
    """Models torch's assertions, whose message may be a function."""
    _require(_TORCH_CHECKS[function], cond, message)


@raises_for_the_program
def _require(error: type[Exception], cond: object, message: Any) -> None:
    if not statements.require(cond, error, message or ""):
        raise error(message() if callable(message) else message or "")


# Texts that show run-time numbers


@_model(str, repr, format, when=lambda _, arguments: any(map(is_run_time, arguments)))
@_model(methods_of=str, when=lambda method, arguments: method.__name__ == "format" and any(map(is_run_time, arguments)))
def _format(formatter: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
    require_present(formatter, [*args, *kwargs.values()])
    return Text.made_by(formatter, *args, **kwargs)


def _is_given_text(function: Any, arguments: Sequence[Any]) -> bool:
    return any(type(each) is Text for each in leaves([getattr(function, "__self__", None), *arguments]))


_model(methods_of=str, when=_is_given_text)(Text.derived_by)


@_model(len, int, float, when=lambda _, arguments: arguments and type(arguments[0]) is Text)
def _measure_text(_: object, text: Text, /, *args: object, **kwargs: object) -> None:
    text.refuse()


# Torch's own


@_model(*filter(callable, vars(torch.masked).values()), when=lambda _, given: tensors_in(given))
def _masked(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Sends a function of `torch.masked` to the dispatcher. Unlike torch's others, it asks no tensor to handle it."""
    return dispatched(function, *args, **kwargs)


@_model(torch.compiler.is_compiling)
def _is_compiling(_: object, /) -> bool:
    """Libraries ask this before a shortcut that goes by a tensor's elements, such as dropping a mask of ones."""
    return True


@_model(torch.overrides.has_torch_function, torch.backends.mha.get_fastpath_enabled)
def _no_shortcut(*_: object) -> bool:
    """Has torch's layers run their Python, where they would hand the call over, or take a fused operator."""
    return False


@_model(torch_internals.detect_causal_mask)
def _is_said_to_be_causal(_: object, /, mask: object, is_causal: object = None, size: object = None) -> bool:
    """Torch's transformer would look at the mask's elements, only to choose another way to the same result."""
    return is_causal is True


_model(torch.nn.Module.__call__)(modules.call)
_model(checkpoint)(custom_gradients.checkpoint)
_model(methods_of=type(torch.autograd.Function), when=custom_gradients.is_followed_apply)(custom_gradients.apply)
