"""The error for a name or a module that `pypto` lacks."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

import _openpto_finder
from pypto.error import missing_name
from pypto.ir.dtype import TORCH_DTYPES
from pypto.language.tensor.tensor import Tensor

# torch's names for what has another name here.
_FROM_TORCH = {
    "cat": "concat",
    "clamp": "clip",
    "empty": "tensor",
    "rand": "uniform",
    "randn": "normal",
    **dict.fromkeys(["mm", "bmm"], "matmul"),
    **{f"{name}_like": name for name in ("zeros", "ones", "full")},
    **{str(theirs).removeprefix("torch."): dtype.name for dtype, theirs in TORCH_DTYPES.items()},
}


def _lacking(path: str, known: Collection[str]) -> str:
    """Returns the message for a missing path. It suggests the one of `known` whose last name is most alike."""
    by_name = {each.rpartition(".")[2]: each for each in sorted(known, key=len, reverse=True)}
    parent, _, name = path.rpartition(".")
    if parent == "pypto" and name in _FROM_TORCH:
        return f"OpenPTO has no `{path}`. The nearest is `pypto.{_FROM_TORCH[name]}`"
    if parent == "pypto" and hasattr(Tensor, name):
        return f"OpenPTO has no `{path}`. A tensor has it, as `t.{name}`"
    nearest = difflib.get_close_matches(name, by_name, n=1, cutoff=0.5)
    if not nearest:
        return f"OpenPTO has no `{path}`"
    beside = f"{parent}.{nearest[0]}"
    return f"OpenPTO has no `{path}`. The nearest is `{beside if beside in known else by_name[nearest[0]]}`"


def explain_missing_names(module: ModuleType, served: Iterable[ModuleType], hidden: Mapping[str, object]) -> None:
    """Gives a module a `__getattr__` that suggests names, and serves `hidden`, which `import *` must not bring."""

    def look_up(name: str) -> Any:
        if name in hidden:
            return hidden[name]
        if name.startswith("__"):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        known = {f"{x.__name__}.{each}" for x in served for each in vars(x) if not each.startswith("_")}
        message = _lacking(f"{module.__name__}.{name}", known | {f"{module.__name__}.{each}" for each in hidden})
        raise missing_name(message, module.__name__)

    vars(module).update(__getattr__=look_up, __dir__=lambda: [*vars(module).keys() | hidden.keys()])


class MissingModules:
    """The last finder that Python asks for a module. It suggests another for a missing one of `pypto`."""

    def __init__(self, served: Iterable[ModuleType]) -> None:
        self._known = {module.__name__ for module in served}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("pypto.") and not _openpto_finder.is_probe():
            raise ModuleNotFoundError(_lacking(name, self._known - {name.rpartition(".")[0]}), name=name)
