"""Exceptions in a kernel: a `raise` that depends on run-time values becomes a check, and no handler hides a refusal."""

from __future__ import annotations

import contextlib
import dis
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any, TypeVar

import torch

from pypto.error import CHECK_ERRORS, InternalError, NotStaticError, PyptoError, cause_of, errors_made
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr
from pypto.language import checks, locations, recording
from pypto.language.scalars.floats import is_run_time
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.tensor.contents import TensorObject
from pypto.tracing.control_flow.forecast import Decisions
from pypto.tracing.control_flow.texts import message_of
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.introspection import is_users_code

F = TypeVar("F", bound=Callable[..., Any])

_LANGUAGE = "pypto.language."
_CALLED_BY_NAME = (f"{_LANGUAGE}ops.operands", f"{_LANGUAGE}options.")  # where `pypto.add` or a setter is entered
_UNHANDLED = ". A handler in a kernel cannot catch what is found at run time: test for it with `if`"
# A TypeError of the interpreter's own, as for `n @ 2`, names the classes at fault in its text and nowhere else.
_OUR_TYPES = re.compile(r"Symbolic(Scalar|Float)|'(Condition|Conflict)'|\b(not|and|for [^ ]+) '?Tensor")
_DUCK_TYPING = re.compile("iterable|has no len|not subscriptable|not callable")  # which a Python number fails too

_raising_for_the_program: set[CodeType] = set()


def raises_for_the_program(function: F) -> F:
    """Marks a function, such as `pypto.check`, whose exceptions count as raised by its caller."""
    _raising_for_the_program.add(function.__code__)
    return function


def _origin(error: BaseException) -> TracebackType | None:
    """Returns the innermost entry of an exception's traceback."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_programs_own(error: BaseException) -> bool:
    """Whether an exception comes from a `raise`, an `assert` or a `sys.exit` of the program's."""
    if not isinstance(error, Exception):
        return isinstance(error, SystemExit)
    if (origin := _origin(error)) is None or isinstance(error, InternalError):
        return False
    code = origin.tb_frame.f_code
    if locations.is_ours(code.co_filename):
        return code in _raising_for_the_program and not isinstance(error, PyptoError)
    is_torchs = _module_of(origin.tb_frame).partition(".")[0] == "torch"
    return not is_torchs and code.co_code[origin.tb_lasti] == dis.opmap["RAISE_VARARGS"]


def record_raise(trace: Trace, error: BaseException, unless: Expr) -> None:
    """Records a check that raises as `error` was raised, from the same lines, where `unless` is 0."""
    loc = trace.here().caller
    for frame, line in traceback.walk_tb(error.__traceback__):
        if (step := locations.locate([(frame, line)])).line:
            loc = step._replace(caller=loc)
    kind = type(error)
    raised = kind if issubclass(kind, Exception) else RuntimeError
    is_plain = kind.__str__ in (BaseException.__str__, KeyError.__str__)
    name = [] if kind in CHECK_ERRORS.values() else [f"{kind.__name__}: "]
    with trace.locator.at(loc or trace.here()):
        recording.note_extension("run_time_check")
        checks.require(unless, raised, *name, *message_of(*(error.args if is_plain else [error])))


def is_refusal(error: BaseException) -> bool:
    """Whether an exception is of our making, so that the same code would not have raised it as plain Python."""
    if not isinstance(error, Exception) or (origin := _origin(error)) is None:
        return False
    if is_programs_own(error) or _is_argument_error(error):
        return False
    if isinstance(error, AttributeError):
        like = [torch.Tensor] if isinstance(error.obj, TensorObject) else [int, float] * is_run_time(error.obj)
        return any(hasattr(each, error.name or "") for each in like)
    if isinstance(error, PyptoError | InternalError) or any(error is each for each in errors_made.get() or ()):
        return True
    if _module_of(origin.tb_frame).startswith(_LANGUAGE):
        return origin.tb_frame.f_code is not SymbolicScalar.concrete.__code__  # which a program may call to ask
    return isinstance(error, TypeError) and bool(_OUR_TYPES.search(str(error))) and not _DUCK_TYPING.search(str(error))


def _is_argument_error(error: Exception) -> bool:
    """Whether one of PyPTO's own operations or options found a mistake in arguments that are known while compiling."""
    modules = (_module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__))
    entered = next((module for module in modules if module.startswith(_LANGUAGE)), "")
    mistakes = (TypeError, ValueError, KeyError) if isinstance(error, PyptoError) else TypeError
    is_mistake = isinstance(cause := cause_of(error), mistakes) and not isinstance(cause, NotStaticError)
    return is_mistake and entered.startswith(_CALLED_BY_NAME)


@contextlib.contextmanager
def keeping_refusals() -> Iterator[None]:
    """Raises a refusal that the program's own handler caught, in code that is not rewritten and so cannot report it.

    A caught error's traceback begins at the frame that caught it.
    """
    errors: list[Exception] = []
    token = errors_made.set(errors)
    try:
        yield
        for error in errors:
            catcher = error.__traceback__ and error.__traceback__.tb_frame
            if catcher and is_users_code(catcher.f_code, catcher.f_globals) and is_refusal(error):
                raise error
    finally:
        errors_made.reset(token)
        errors.clear()


class Attempt:
    """A `try`, whose handlers catch the classes that `handled` gives."""

    def __init__(self, handled: Callable[[], Any]) -> None:
        self._trace = trace = active()
        if trace:
            self._nodes, self._start = trace.region.nodes, len(trace.region.nodes)
            with contextlib.suppress(NameError, AttributeError):  # Python looks only once there is an exception
                trace.exceptions.handlers[self] = handled()
                trace.state(Decisions).may_catch |= bool(trace.exceptions.handlers[self])

    def end(self) -> None:
        """Ends the body of the `try`. A check in it that a handler would have caught now says why none does."""
        if self._trace and (handled := self._trace.exceptions.handlers.pop(self, None)):
            for node in ir.walk(self._nodes[self._start :]):
                if isinstance(node, ir.Check) and _UNHANDLED not in node.message:
                    node.message += (_UNHANDLED,) * issubclass(CHECK_ERRORS[node.error], handled)

    def handling(self) -> None:
        """Begins each `except` and `finally`. A refusal that comes this way stands, whatever is done with it."""
        self.end()
        error, trace = sys.exception(), self._trace
        is_caught_here = error and error.__traceback__ and error.__traceback__.tb_frame is sys._getframe(1)
        if trace and is_caught_here and isinstance(error, Exception) and is_refusal(error):
            if trace.exceptions.refusal not in (None, error):
                raise trace.exceptions.refusal  # or a loop that tries again would never end
            trace.exceptions.refusal = error


class Managed:
    """Wraps the context manager of a `with`, to see whether it swallows a refusal."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._attempt = Attempt(lambda: manager._exceptions if isinstance(manager, contextlib.suppress) else ())  # type: ignore[attr-defined]

    def __enter__(self) -> Any:
        if not hasattr(type(self._manager), "__exit__"):
            raise TypeError(f"{type(self._manager).__name__!r} object does not support the context manager protocol")
        return type(self._manager).__enter__(self._manager)

    def __exit__(self, kind: object, error: BaseException | None, entry: TracebackType | None) -> bool:
        self._attempt.end()
        is_ours = isinstance(error, Exception) and is_refusal(error)
        swallows = bool(type(self._manager).__exit__(self._manager, kind, error, entry))
        if swallows and is_ours and (trace := active()) and isinstance(error, Exception):
            trace.exceptions.keep(error)
            return False
        return swallows
