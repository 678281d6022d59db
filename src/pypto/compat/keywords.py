"""The keywords that earlier releases' functions took. Each function keeps today's signature, and accepts them too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from pypto.compat import retired_operations, retired_options
from pypto.language.options.keys import checked, flattened
from pypto.language.options.stack import store
from pypto.language.recording import note_extension

AnyFunction = Callable[..., Any]

# Today's name for each old keyword, or None if it is ignored.
_FIRST_OPERAND = {"input": "input_tensor"}
_CUBE_HINTS = dict.fromkeys(["set_l1_tile", "enable_multi_data_load"])
_JIT_HINTS = dict.fromkeys(["use_cache", "infer_controlflow_shape"])
RENAMED: dict[str, dict[str, Any]] = {
    "add": _FIRST_OPERAND,
    "sub": _FIRST_OPERAND,
    "mul": _FIRST_OPERAND,
    "pow": {"input": "base"},
    "sin": {"input": "self"},
    "cos": {"input": "self"},
    "pad": {"input": "x", "pad": "padding"},
    "fillpad": {"input": "x"},
    "clip": {"min_": "min", "max_": "max"},
    "set_cube_tile_shapes": _CUBE_HINTS,
    "CubeTile.__init__": _CUBE_HINTS,
    "jit": _JIT_HINTS,
}


def _with_split_k_last(function: AnyFunction, position: int) -> AnyFunction:
    """Accepts the old order of arguments, in which a hint stood at `position`, before `enable_split_k`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        has_hint = len(args) + ("enable_split_k" in kwargs) == position + 2
        return function(*args[:position], *args[position + has_hint :], **kwargs)

    return call


def _with_unlisted_keys(setter: AnyFunction, group: str) -> AnyFunction:
    def call(**kwargs: Any) -> None:
        unlisted = {f"{group}_options": retired_options.split(group, kwargs)}
        checked(flattened(unlisted))  # a refused call changes nothing
        setter(**kwargs)
        store(flattened(unlisted))

    return call


# What each function is replaced with, given the function.
EXTENDED: dict[str, Callable[[AnyFunction], AnyFunction]] = {
    "add": retired_operations.with_alpha,
    "sub": retired_operations.with_alpha,
    "Tensor.add": retired_operations.with_alpha,
    "Tensor.sub": retired_operations.with_alpha,
    "ceil": lambda _: retired_operations.ceil,
    "set_cube_tile_shapes": functools.partial(_with_split_k_last, position=3),
    "CubeTile.__init__": functools.partial(_with_split_k_last, position=4),
    "set_host_options": functools.partial(_with_unlisted_keys, group="host"),
    "set_codegen_options": functools.partial(_with_unlisted_keys, group="codegen"),
    "set_pass_options": functools.partial(_with_unlisted_keys, group="pass"),
    "experimental.set_operation_options": functools.partial(_with_unlisted_keys, group="operation"),
}


def _accepting(function: AnyFunction, extended: AnyFunction, renamed: dict[str, str | None]) -> AnyFunction:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for old in kwargs.keys() & renamed.keys():
            value, new = kwargs.pop(old), renamed[old]
            note_extension("retired_form", f"`{old}=` for `{new}=`" if new else f"the hint `{old}=`")
            if new in kwargs:
                raise TypeError(f"{function.__name__}() got both '{old}' and '{new}', which are one parameter")
            kwargs |= {new: value} if new else {}
        return extended(*args, **kwargs)

    return call


def install(package: Any) -> None:
    for path in RENAMED | EXTENDED:
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, package)
        function = getattr(owner, name)
        extended = EXTENDED[path](function) if path in EXTENDED else function
        call = _accepting(function, extended, RENAMED.get(path, {}))
        call.__module__, call.__qualname__ = package.__name__, path  # where pickle will find it
        setattr(owner, name, call)
    package.frontend.jit = package.jit
