"""Questions about the program's Python objects, answered without running any of its code."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

ARRAYS = (torch.Tensor, np.ndarray)

_LIBRARIES = {"pypto", "torch", "numpy", "pytest", "_pytest"}
# The parts of those that are the Python of a model, and are followed as the program's own is.
_MODEL_CODE = ("torch.nn.modules.", "torch.nn.utils.", "pypto.frontend.whole_modules")
_ATTENTION = re.compile(r"multi_head_attention_forward|_mha_.*|_in_projection.*|_.*_mask|_none_or_dtype")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_ATOMS = (int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType)
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class _Unbound:
    def __repr__(self) -> str:
        return "nothing"


UNBOUND: Any = _Unbound()  # stands for the value of a name, an attribute or an item that has none


def is_users(owner: types.FunctionType | types.ModuleType | type) -> bool:
    """Whether a function, a module or a class belongs to the program, and not to Python or to a known library."""
    if isinstance(owner, type):
        return _is_users_class(owner)
    if isinstance(owner, types.FunctionType):
        # Torch's attention layer keeps its Python among the functions.
        is_attention = owner.__globals__ is vars(torch.nn.functional) and _ATTENTION.fullmatch(owner.__name__)
        return bool(is_attention) or is_users_code(owner.__code__, owner.__globals__)
    is_built_in = getattr(owner.__spec__, "origin", None) in ("built-in", "frozen")
    return not is_built_in and _is_users_file(vars(owner).get("__file__") or "", owner.__name__)


def is_users_code(code: types.CodeType, namespace: Mapping[str, Any]) -> bool:
    return _is_users_file(code.co_filename, namespace.get("__name__", ""))


def _is_users_file(filename: str, module: str) -> bool:
    in_standard_library = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not in_standard_library and not _is_library(module)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES and not module.startswith(_MODEL_CODE)


def _is_users_class(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    is_made_in_python = bool(kind.__flags__ & _HEAP_TYPE)
    is_standard = package in sys.stdlib_module_names and hasattr(sys.modules.get(kind.__module__), kind.__name__)
    return is_made_in_python and not is_standard and not _is_library(str(kind.__module__))


# Whether a class's instances have no Python state to guard or to carry: they are immutable, or our own.
is_atom: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(
    lambda kind: (
        (issubclass(kind, (*_ATOMS, dataclasses.Field, types.CodeType)) and not issubclass(kind, enum.Enum))
        or (str(kind.__module__).startswith("pypto.") and not issubclass(kind, list))
    )
)


def is_plain(value: object) -> bool:
    """Whether a value is immutable throughout, so that an equal one is as good."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_plain, value))
    return isinstance(value, (*_ATOMS, enum.Enum))


def is_record(value: object) -> bool:
    """Whether a value is a `SimpleNamespace`, or an instance of one of the program's dataclasses."""
    kind = type(value)
    is_dataclass = dataclasses.is_dataclass(kind) and not kind.__module__.startswith("pypto.")
    return is_dataclass or kind is types.SimpleNamespace


def has_fields(value: object) -> bool:
    """Whether an object's attributes are all the state that it has, so that a copy of them can stand for it."""
    kind = type(value)
    is_plain_class = kind is not object and all(map(_is_users_class, kind.__mro__[:-1]))
    return is_record(value) or (
        is_plain_class and not hasattr(kind, "__del__") and not issubclass(kind, torch.nn.Module)
    )


def class_member(kind: type, name: str) -> Any:
    """Returns what a class or one of its bases holds under `name`, without calling a descriptor."""
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), UNBOUND)


def attributes_of(owner: object) -> Mapping[str, Any]:
    """Returns the attributes that an object holds itself, in its `__dict__` or its slots."""
    kind = type(owner)
    if issubclass(kind, threading.local):
        return threading.local.__getattribute__(owner, "__dict__")  # type: ignore[arg-type, no-any-return]
    held: Mapping[str, Any] = object.__getattribute__(owner, "__dict__") if kind.__dictoffset__ else {}
    has_slots = hasattr(kind, "__slots__")
    slots = [x for each in kind.__mro__ if vars(each).get("__slots__") for x in vars(each).items()] if has_slots else ()
    for name, slot in slots:
        if isinstance(slot, types.MemberDescriptorType):
            with contextlib.suppress(AttributeError):
                held = {**held, name: slot.__get__(owner)}
    return vars(owner) if isinstance(owner, type) else held


def members_of(owner: object) -> Mapping[str, Any]:
    """Returns an object's attributes, with those that a torch module keeps in dictionaries of its own."""
    held = attributes_of(owner)
    if isinstance(owner, torch.nn.Module) and "_modules" in held:  # or else it is still being made
        return {**held, **held["_parameters"], **held["_buffers"], **held["_modules"]}
    return held


def contents_of(container: Any) -> list[Any]:
    """Returns a container's items. A mapping's are its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Returns the closure variables of a function that have a value."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    return values
