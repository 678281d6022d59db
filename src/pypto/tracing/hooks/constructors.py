"""A call of one of the program's classes inside a kernel, whose `__init__` is followed as any helper is."""

from __future__ import annotations

import dataclasses
import inspect
import types
from collections.abc import Sequence
from typing import Any

from pypto.tracing.control_flow.trace import active
from pypto.tracing.guards.reads import Reads
from pypto.tracing.hooks import accesses
from pypto.tracing.hooks.uses import call_from_kernel, reads_of
from pypto.tracing.introspection import class_member, is_record, is_users


def is_followed(kind: type) -> bool:
    """Whether calling a class does no more than make a bare object and run an `__init__` of the program's."""
    is_bare = not isinstance(class_member(kind, "__new__"), staticmethod) and type(kind).__call__ is type.__call__
    initialiser = class_member(kind, "__init__")
    return is_bare and is_users(kind) and isinstance(initialiser, types.FunctionType) and is_users(initialiser)


def construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    _reads().member(kind, "__init__")
    call_from_kernel(kind.__init__, made := kind.__new__(kind), *args, **kwargs)
    return made


def is_generated(function: types.FunctionType, arguments: Sequence[Any]) -> bool:
    """Whether a function is the `__init__` of a dataclass, which has no source, and takes just its fields."""
    code = function.__code__
    if (code.co_name, code.co_filename) != ("__init__", "<string>") or not (arguments and is_record(arguments[0])):
        return False
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return dataclasses.is_dataclass(made := arguments[0]) and {x.name for x in dataclasses.fields(made)} == {*names}


def set_fields(initialiser: types.FunctionType, made: Any, /, *args: Any, **kwargs: Any) -> None:
    """Models the `__init__` of a dataclass."""
    given = inspect.signature(initialiser).bind(made, *args, **kwargs).arguments
    assign = object.__setattr__ if class_member(type(made), "__dataclass_params__").frozen else setattr
    for field in dataclasses.fields(made):
        if field.name not in given and field.default_factory is not dataclasses.MISSING:
            given[field.name] = call_from_kernel(field.default_factory)
        _reads().track(field.default)
        assign(made, field.name, given.get(field.name, field.default))
    if "__post_init__" in initialiser.__code__.co_names:
        call_from_kernel(accesses.attribute(made, "__post_init__"))


def _reads() -> Reads:
    trace = active()
    assert trace
    return reads_of(trace)
