"""Exceptions in a kernel: a `raise` that depends on run-time values becomes a check, and no handler hides a refusal."""

from __future__ import annotations

import contextlib
import dis
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import torch

from pypto.error import CHECK_ERRORS, InternalError, PyptoError, errors_made, runtime_error
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr
from pypto.language import checks, locations, recording
from pypto.language.scalars.floats import is_run_time
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.contents import TensorObject
from pypto.tracing.control_flow.forecast import Decisions
from pypto.tracing.control_flow.places import map_leaves
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.introspection import is_users_code

_LANGUAGE = str(Path(recording.__file__).parent), str(Path(__file__).parent)
_ON_BEHALF = ("check", "raise_error")  # functions of the language that raise the program's own exceptions
_PASSING_ON = (*_ON_BEHALF, "concrete", "conditional", "negate", "__iter__")  # what these raise, Python would too
_OUR_TYPES = re.compile(r"Symbolic(Scalar|Float)|'(Condition|Conflict)'|\b(not|and|for [^ ]+) '?Tensor")
_MARK = 7_310_582_946
_DUCK_TYPING = re.compile("iterable|has no len|not subscriptable|not callable")


class Text(str):
    """A formatted text with run-time numbers among its `parts`. A check's message shows the integers' values."""

    parts: tuple[object, ...]

    @classmethod
    def of(cls, parts: Iterable[object], is_uncertain: bool = False) -> str:
        parts = list(parts)
        flat = tuple(x for part in parts for x in (part.parts if isinstance(part, Text) else [part]))
        if not (is_uncertain or any(isinstance(part, Text) or is_run_time(part) for part in parts)):
            return "".join(map(str, flat))
        text = cls("".join(map(str, flat)))
        text.parts = flat
        return text

    @classmethod
    def made_by(cls, formatter: Callable[..., str], /, *args: Any, **kwargs: Any) -> str:
        """Formats with an unlikely integer for each run-time number, and puts the numbers where those come out."""
        numbers = [each for each in (*args, *kwargs.values()) if is_run_time(each)]
        marks = {id(each): _MARK * 100 + position for position, each in enumerate(numbers)}
        text = formatter(*(marks.get(id(x), x) for x in args), **{k: marks.get(id(x), x) for k, x in kwargs.items()})
        pieces = re.split(rf"{_MARK}(\d\d)(?:\.0+)?", text)
        return cls.of(numbers[int(each)] if position % 2 else each for position, each in enumerate(pieces))

    @classmethod
    def derived_by(cls, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of `str` that is given such a text. A count or a truth value is refused."""
        if isinstance(result := method(*args, **kwargs), int):
            cls(method.__self__).refuse()
        return map_leaves(lambda each: cls.of([each], is_uncertain=True) if type(each) is str else each, result)

    def __add__(self, other: object) -> str:
        return Text.of([self, other]) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: object) -> str:
        return Text.of([other, self]) if isinstance(other, str) else NotImplemented

    def refuse(self) -> NoReturn:
        runtime_error(f"the text {str(self)!r} shows what may vary at run time, so it cannot be compared or looked up")

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def message_of(*values: object) -> list[str | Expr]:
    """Returns a check's message: the values, with commas between them."""
    parts = getattr(Text.of([x for value in values for x in (", ", value)][1:]), "parts", [", ".join(map(str, values))])
    return [to_expr(each) if isinstance(each, SymbolicScalar) else str(each) for each in parts]


def _origin(error: BaseException) -> TracebackType | None:
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry


def is_programs_own(error: BaseException) -> bool:
    """Whether a `raise`, an `assert` or a `sys.exit` of the program made it."""
    if not isinstance(error, Exception):
        return isinstance(error, SystemExit)
    if (origin := _origin(error)) is None or isinstance(error, InternalError):
        return False
    code = origin.tb_frame.f_code
    if locations.is_ours(code.co_filename):
        return code.co_name in _ON_BEHALF and not isinstance(error, PyptoError)
    is_library = code.co_filename.startswith(str(Path(torch.__file__).parent))
    return not is_library and code.co_code[origin.tb_lasti] == dis.opmap["RAISE_VARARGS"]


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
        recording.note_extension("`assert` or `raise` that depends on a run-time value", "Check it on the host")
        checks.require(unless, raised, *name, *message_of(*(error.args if is_plain else [error])))


def is_refusal(error: BaseException) -> bool:
    """Whether it is of our making, so that the same code would not have raised it as plain Python."""
    if not isinstance(error, Exception) or (origin := _origin(error)) is None or is_programs_own(error):
        return False
    if _is_argument_error(error):
        return False
    if isinstance(error, AttributeError):
        like = [torch.Tensor] if isinstance(error.obj, TensorObject) else [int, float] * is_run_time(error.obj)
        return any(hasattr(each, error.name or "") for each in like)
    code = origin.tb_frame.f_code
    is_ours = code.co_filename.startswith(_LANGUAGE) and code.co_name not in _PASSING_ON
    is_misfit = isinstance(error, TypeError) and _OUR_TYPES.search(str(error)) and not _DUCK_TYPING.search(str(error))
    is_noted = any(error is each for each in errors_made.get() or ())
    return bool(is_ours or is_misfit or is_noted or isinstance(error, PyptoError | InternalError))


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


def _is_argument_error(error: Exception) -> bool:
    """Whether one of PyPTO's own operations or options found a mistake in arguments that are known while compiling."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [each.removeprefix("pypto.language.") for each in modules if each.startswith("pypto.language.")]
    is_called_by_name = bool(ours) and ours[0].startswith(("ops.operands", "options."))
    is_mistake = isinstance(error, TypeError) or re.search("(Type|Value|Key)Error", str(error)) is not None
    return is_called_by_name and is_mistake and not re.search(r"run.time|DYNAMIC|dynamic", str(error))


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
        """Ends its body. Has the checks that the handlers would have caught say why they do not."""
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


_UNHANDLED = ". A handler in a kernel cannot catch what is found at run time: test for it with `if`"


class Managed:
    """Stands for the context manager of a `with`, to see whether it swallows a refusal."""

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
