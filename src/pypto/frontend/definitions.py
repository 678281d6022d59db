"""What a decorator notes of a function while the frames around its `def` are still there."""

from __future__ import annotations

import inspect
import sys
import types
import typing
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from pypto.error import FeError, type_error
from pypto.frontend.source import local_names
from pypto.ir.location import NOWHERE, Location
from pypto.language.recorder import is_ours
from pypto.language.tensor import Tensor


def users_frame() -> types.FrameType | None:
    frame: types.FrameType | None = sys._getframe()
    while frame and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def users_line() -> Location:
    """The line that made the current call, which may have come through torch and the code that torch generates."""
    frame = users_frame()
    while frame and (is_ours(frame.f_code.co_filename) or _is_torchs(frame)):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else NOWHERE


def _is_torchs(frame: types.FrameType) -> bool:
    """What torch generates has no module."""
    return str(frame.f_globals.get("__name__", "torch")).partition(".")[0] == "torch"


def _enclosing_frames(code: types.CodeType) -> Iterator[types.FrameType]:
    """Those of the functions that `code` is written inside, innermost first, as far as they are still running."""
    frame = users_frame()
    while frame:
        if any(const is code for const in frame.f_code.co_consts):
            code = frame.f_code
            if code.co_flags & inspect.CO_OPTIMIZED:
                yield frame
        frame = frame.f_back


def is_inheritable(value: object) -> bool:
    """A tensor around the `def` only happens to share its name with one in the kernel."""
    return not isinstance(value, torch.Tensor | Tensor)


class Definition:
    def __init__(self, function: types.FunctionType) -> None:
        body, caller = inspect.unwrap(function), users_frame()
        around = {k: v for frame in [*_enclosing_frames(body.__code__)][::-1] for k, v in frame.f_locals.items()}
        own = local_names(body.__code__)
        # The enclosing functions' values of the names that the body assigns. Python keeps no cell for them.
        self.shadowed = {name: around[name] for name in own & around.keys() if is_inheritable(around[name])}
        self._annotations: dict[str, object] = {}
        namespace = around | (caller.f_locals if caller else {})
        signature = inspect.signature(function)
        written = {name: each.annotation for name, each in signature.parameters.items()}
        for name, annotation in (written | {"return": signature.return_annotation}).items():
            try:
                self._annotations[name] = _evaluated(annotation, body.__globals__, namespace)
            except FeError as error:  # only a call that goes by the annotations is refused
                self._annotations[name] = error.with_traceback(None)
        _definitions[body] = self

    def _annotation(self, name: str) -> object:
        if isinstance(annotation := self._annotations.get(name), FeError):
            raise FeError(str(annotation))
        return annotation

    def tensor(self, parameter: str) -> Tensor | None:
        """The parameter's annotation, if it is that of a tensor."""
        return _as_tensor(self._annotation(parameter))

    def results(self) -> list[Tensor]:
        """The entries of the return annotation, if they are all tensors."""
        annotation = self._annotation("return")
        if typing.get_origin(annotation) in (tuple, list):
            annotation = typing.get_args(annotation)
        entries = [_as_tensor(each) for each in (annotation if isinstance(annotation, tuple | list) else [annotation])]
        tensors = [entry for entry in entries if entry is not None]
        return tensors if len(tensors) == len(entries) else []


_definitions: weakref.WeakKeyDictionary[types.FunctionType, Definition] = weakref.WeakKeyDictionary()


def definition_of(function: types.FunctionType) -> Definition | None:
    return _definitions.get(function)


def _as_tensor(annotation: object) -> Tensor | None:
    if isinstance(annotation, type) and issubclass(annotation, Tensor):
        return Tensor()
    return annotation if isinstance(annotation, Tensor) else None


def _evaluated(annotation: object, globals_: dict[str, Any], namespace: dict[str, Any]) -> object:
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, globals_, namespace)
    except Exception as error:
        # A constant's type may exist for type checkers only.
        return type_error(f"in annotation `{annotation}`: {error}") if "tensor" in annotation.lower() else None
