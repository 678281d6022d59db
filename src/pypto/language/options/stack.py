"""The stack of scopes. Reads search it from the innermost scope outwards; writes go to the innermost."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pypto.language.enums import RunMode
from pypto.language.options.keys import OPTIONS, checked, flattened


@dataclass(eq=False, slots=True)  # compared by identity: two empty scopes are still two
class _Scope:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)


_defaults: dict[str, Any] = {}  # those that the program has changed
_top_level = _Scope("top level")
ever_set: set[str] = set()  # on any thread. A warm call need not look any other key up


class _Scopes(threading.local):
    """Every thread builds on the main thread's top level, but only the main thread writes there."""

    def __init__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self.stack = [_top_level] if is_main else [_top_level, _Scope("thread")]


_thread = _Scopes()


def _accepted(settings: Mapping[str, object]) -> dict[str, Any]:
    ever_set.update(accepted := checked(settings))
    return accepted


@contextmanager
def scope(name: str = "", **groups: object) -> Iterator[None]:
    """Opens a scope holding `groups`, such as `host_options={...}`. Leaving it drops any still open inside it."""
    opened = _Scope(name, _accepted(flattened(groups)))
    stack = _thread.stack  # held, because the garbage collector may leave the scope from another thread
    stack.append(opened)
    try:
        yield
    finally:
        # An abandoned loop body is closed late. By then an enclosing scope may have taken it off the stack.
        if opened in stack:
            del stack[stack.index(opened) :]


def store(settings: Mapping[str, object]) -> None:
    """Writes all of `settings` to the innermost scope, or none if one is invalid."""
    _thread.stack[-1].settings.update(_accepted(settings))


def lookup(key: str) -> Any:
    """Returns the value in force for a dotted key, with an enum as its int. It is no copy, so must not be changed."""
    if key == "runtime.run_mode" and os.environ.get("CAMODEL_LOG_PATH"):
        return int(RunMode.SIM)
    for enclosing in reversed(_thread.stack):
        if key in enclosing.settings:
            return enclosing.settings[key]
    if key == "runtime.run_mode" and key not in _defaults:
        return int(RunMode.NPU if os.environ.get("ASCEND_HOME_PATH") else RunMode.SIM)
    return _defaults[key] if key in _defaults else OPTIONS[key].default


def is_set(key: str) -> bool:
    """Returns whether an open scope sets `key`, so that its value is not merely the default."""
    if key not in OPTIONS:
        raise KeyError(key)
    return any(key in enclosing.settings for enclosing in _thread.stack)


def reset_options() -> None:
    """Forgets the settings of the innermost scope."""
    _thread.stack[-1].settings.clear()


def set_defaults(settings: Mapping[str, object]) -> None:
    """Changes defaults, by dotted key, for the whole process. `reset_options` does not undo it."""
    _defaults.update(_accepted(settings))


def get_options_tree() -> str:
    """Returns the open scopes, outermost first, each with what it sets."""
    lines = []
    for depth, enclosing in enumerate(_thread.stack):
        indent = "  " * depth
        lines.append(f"{indent}{enclosing.name or 'scope'}:")
        lines += [f"{indent}  {key} = {value!r}" for key, value in enclosing.settings.items()]
    return "\n".join(lines)


def set_semantic_label(label: str) -> None:
    """Names the operations that follow."""
    store({"semantic_label": label})


def current_label() -> str:
    """Returns the label in force, or an empty string."""
    label: str = lookup("semantic_label")
    return label
