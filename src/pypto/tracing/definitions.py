"""Evaluates a kernel's annotations as it is decorated, while the frames around its `def` are still there."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import inspect
import itertools
import re
import sys
import types
import typing
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pypto.error import FeError, type_error
from pypto.ir.location import NOWHERE, Location
from pypto.language.enums import StatusType
from pypto.language.locations import is_ours
from pypto.language.tensor.tensor import Tensor
from pypto.tracing.introspection import closure_of
from pypto.tracing.rewrite.source import local_names

_STATIC = "_pypto_static"
_MAX_DEPTH = 8  # of an annotation


def users_frame() -> types.FrameType | None:
    frame: types.FrameType | None = sys._getframe()
    while frame and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def users_line() -> Location:
    """Returns the line that made the current call, which may have come through torch and code that it generates."""
    frame = users_frame()
    while frame and (is_ours(frame.f_code.co_filename) or _is_torchs(frame)):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else NOWHERE


def _is_torchs(frame: types.FrameType) -> bool:
    """Whether a frame runs torch's code, or code that torch generated, which has no module."""
    return str(frame.f_globals.get("__name__", "torch")).partition(".")[0] == "torch"


def _enclosing_frames(code: types.CodeType) -> Iterator[types.FrameType]:
    """Yields the running frames of the functions and classes that `code` is written inside, innermost first."""
    frame = users_frame()
    while frame:
        if any(const is code for const in frame.f_code.co_consts):
            code = frame.f_code
            yield frame
        frame = frame.f_back


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    """Copies a frame's variables. It empties the copy that Python before 3.13 keeps, which would outlive a `del`."""
    names, code = dict(left := frame.f_locals), frame.f_code
    if code.co_flags & inspect.CO_OPTIMIZED and type(left) is dict and sys.getrefcount(left) == 3:  # nobody else has it
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            left.pop(name, None)
    return names


def is_inheritable(value: object) -> bool:
    """Whether a name in a kernel may start with this value from around the `def`. No tensor may be inherited."""
    return not isinstance(value, torch.Tensor | Tensor)


class Definition:
    """The annotations of a decorated function, and the values around it of the names that it assigns."""

    def __init__(self, function: types.FunctionType, new_ir: bool = True) -> None:
        self.new_ir = new_ir  # which of Ascend's front ends it is written for
        body, caller = inspect.unwrap(function), users_frame()
        frames = [*_enclosing_frames(body.__code__)][::-1]
        functions = [frame for frame in frames if frame.f_code.co_flags & inspect.CO_OPTIMIZED]
        around = {k: v for frame in functions for k, v in _locals_of(frame).items()}
        own = local_names(body.__code__)
        # The enclosing functions' values of the names that the body assigns. Python keeps no cell for them.
        self.shadowed = {name: around[name] for name in own & around.keys() if is_inheritable(around[name])}
        self._annotations: dict[str, object] = {}
        self.lost_dtypes: set[str] = set()
        # The nearest scope decides. The caller's is used only if the function is written inside no other.
        has_returned = len(functions) < body.__code__.co_qualname.count("<locals>")
        callers = _locals_of(caller) if caller and not frames and not has_returned else {}
        namespace = callers | around | closure_of(body) | (_locals_of(frames[-1]) if frames else {})
        signature = inspect.signature(function)
        written = {name: each.annotation for name, each in signature.parameters.items()}
        for name, annotation in (written | {"return": signature.return_annotation}).items():
            try:
                if has_returned and isinstance(annotation, str):
                    lost = _LostNames({*namespace, *body.__globals__, *vars(builtins)})
                    annotation = lost.left_out_of(annotation)
                    self.lost_dtypes |= {name} if lost.has_dtype else set()
                self._annotations[name] = _evaluated(annotation, body.__globals__, namespace)
            except FeError as error:  # only a call that goes by the annotations is refused
                self._annotations[name] = error.with_traceback(None)
        _definitions[body] = self

    def _annotation(self, name: str) -> object:
        if isinstance(annotation := self._annotations.get(name), FeError):
            raise FeError(str(annotation))
        return annotation

    def tensor(self, parameter: str) -> Tensor | None:
        """Returns a parameter's annotation, if it is that of a tensor."""
        return _as_tensor(self._annotation(parameter))

    def holds_tensors(self, parameter: str) -> bool:
        """Whether a parameter's annotation is that of a container or a dataclass in which there may be tensors."""
        return _may_hold_tensors(self._annotations.get(parameter))

    def takes_tensors(self, parameter: str) -> bool:
        return _as_tensor(self._annotations.get(parameter)) is not None or self.holds_tensors(parameter)

    def is_module(self, parameter: str) -> bool:
        return isinstance(kind := self._annotations.get(parameter), type) and issubclass(kind, torch.nn.Module)

    def part(self, name: str, path: Sequence[Any]) -> Tensor:
        """Returns the annotation of a tensor inside a parameter, or inside "return". See `frontend/trees.py`."""
        annotation = self._annotation(name)
        for step in path:
            annotation = _part_of(_without_none(annotation), step)
        return found if (found := _as_tensor(annotation)) is not None else Tensor()

    @property
    def returns(self) -> bool:
        return not any(self._annotation("return") is each for each in (None, types.NoneType, inspect.Signature.empty))

    def results(self) -> list[Tensor]:
        """Returns the entries of the return annotation, if it has just so many tensors and nothing else."""
        annotation = self._annotation("return")
        if typing.get_origin(annotation) in (tuple, list) and len(typing.get_args(annotation)) > 1:
            annotation = typing.get_args(annotation)
        entries = annotation if isinstance(annotation, tuple | list) else [annotation]
        tensors = [found for x in entries if _without_none(x) is x and (found := _as_tensor(x)) is not None]
        return tensors if len(tensors) == len(entries) else []


_definitions: weakref.WeakKeyDictionary[types.FunctionType, Definition] = weakref.WeakKeyDictionary()


def definition_of(function: types.FunctionType) -> Definition | None:
    return _definitions.get(function)


def _without_none(annotation: object) -> Any:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = [each for each in typing.get_args(annotation) if each is not types.NoneType] if is_union else []
    return options[0] if len(options) == 1 else annotation


def _fields_of(annotation: object) -> dict[str, Any]:
    """Returns the annotations of a dataclass, a named tuple or a typed dictionary."""
    classes = annotation.__mro__ if isinstance(annotation, type) else ()
    return {name: x for each in reversed(classes) for name, x in inspect.get_annotations(each).items()}


def _may_hold_tensors(annotation: object, depth: int = 0) -> bool:
    annotation = _without_none(annotation)
    parts = typing.get_args(annotation) or [*_fields_of(annotation).values()]
    kind = typing.get_origin(annotation) or annotation
    if isinstance(kind, type) and issubclass(kind, Mapping | Sequence) and not issubclass(kind, str | bytes):
        if not typing.get_args(annotation) or any(each is Any for each in parts):
            return True
    elif not (dataclasses.is_dataclass(kind) or kind in (typing.Union, types.UnionType)):
        return False
    return depth < _MAX_DEPTH and any(_is_tensors(each) or _may_hold_tensors(each, depth + 1) for each in parts)


def _is_tensors(annotation: object) -> bool:
    is_postponed = isinstance(annotation, str | typing.ForwardRef)
    return _as_tensor(annotation) is not None or (is_postponed and "Tensor" in str(annotation))


def _part_of(annotation: Any, step: Any) -> object:
    key, fields = step if isinstance(step, str) else step[0], _fields_of(annotation)
    entries = annotation if isinstance(annotation, tuple | list) else typing.get_args(annotation) or [*fields.values()]
    if key in fields or not entries:
        return fields.get(key)
    if isinstance(origin := typing.get_origin(annotation), type) and issubclass(origin, Mapping):
        return entries[-1]
    return entries[0] if len(entries) == 1 or entries[1] is ... else dict[Any, object](enumerate(entries)).get(key)


def _as_tensor(annotation: object) -> Tensor | None:
    annotation = _without_none(annotation)
    if isinstance(annotation, type) and issubclass(annotation, Tensor | torch.Tensor):
        return Tensor()
    return annotation if isinstance(annotation, Tensor) else None


def _evaluated(annotation: object, globals_: dict[str, Any], namespace: dict[str, Any]) -> object:
    if not isinstance(annotation, str):
        return annotation
    try:
        value = eval(annotation, globals_, {_STATIC: StatusType.STATIC, **namespace})
        return eval(value, globals_, namespace) if isinstance(value, str) else value  # quoted, and postponed too
    except Exception as error:
        # A constant's type may exist for type checkers only.
        is_tensor = re.search(r"(?i:tensor)|DT_|\(\[", annotation)
        return type_error(f"in annotation `{annotation}`: {error}") if is_tensor else object


class _LostNames(ast.NodeTransformer):
    """Leaves to the argument the sizes and dtypes that an annotation took from a function that has returned."""

    def __init__(self, known: set[str]) -> None:
        self._known, self.has_dtype = known, False

    def left_out_of(self, annotation: str) -> str:
        try:
            return ast.unparse(self.visit(ast.parse(annotation, mode="eval")))
        except SyntaxError:
            return annotation

    def _is_lost(self, node: ast.AST) -> bool:
        return any(isinstance(each, ast.Name) and each.id not in self._known for each in ast.walk(node))

    def _shape(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.List | ast.Tuple) and not any(isinstance(x, ast.Starred) for x in node.elts):
            return ast.List([ast.Name(_STATIC) if self._is_lost(x) else x for x in node.elts])
        return ast.List([]) if self._is_lost(node) else node

    def _arguments(self, shape: ast.expr, *others: ast.expr) -> list[ast.expr]:
        kept = list(itertools.takewhile(lambda each: not self._is_lost(each), others))
        self.has_dtype |= bool(others and not kept)
        return [self._shape(shape), *kept]

    def visit_Call(self, node: ast.Call) -> ast.Call:
        node.args = self._arguments(*node.args) if node.args else []
        self.has_dtype |= any(each.arg == "dtype" and self._is_lost(each) for each in node.keywords)
        node.keywords = [each for each in node.keywords if not self._is_lost(each)]
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else []
        if not (parts and isinstance(parts[0], ast.List)):
            return self.generic_visit(node)
        return ast.Call(node.value, self._arguments(*parts), []) if self._is_lost(node.slice) else node
