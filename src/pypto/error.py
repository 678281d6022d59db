"""The exceptions of the language. Those that programs catch as a built-in class say so."""

from __future__ import annotations

import ast
import dis
import functools
import sys
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from typing import NoReturn, TypeVar

E = TypeVar("E", bound=Exception)

errors_made: ContextVar[list[Exception] | None] = ContextVar("errors_made", default=None)  # while a kernel is traced

_CODES: dict[type[BaseException], int] = {
    TypeError: 0xF00001,
    ValueError: 0xF00002,
    RuntimeError: 0xF00003,
    NameError: 0xF00004,
    NotImplementedError: 0xF00005,
    KeyError: 0xF00006,
    IndexError: 0xF00008,
}


def noted(error: E) -> E:
    """Returns the error, and lists it for the running trace, which will ask whether the program swallowed it."""
    if (errors := errors_made.get()) is not None:
        errors.append(error)
    return error


def missing_name(message: str, module: str) -> Exception:
    """Returns the error for a module's `__getattr__`. An import would replace an AttributeError's text with its own."""
    caller = sys._getframe(2)
    is_import = caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
    return ImportError(message, name=module) if is_import else AttributeError(message)


def _code_of(cause: str | BaseException) -> int:
    if isinstance(cause, PyptoError):
        return cause.err_code
    return next((_CODES[kind] for kind in type(cause).__mro__ if kind in _CODES), _CODES[RuntimeError])


class NotStaticError(ValueError):
    """A value is needed while compiling, and is known only at run time. It depends on the IR's `variables`."""

    def __init__(self, message: str, variables: Iterable[Hashable] = ()) -> None:
        super().__init__(message)
        self.variables = frozenset(variables)


class NotStaticTypeError(TypeError, NotStaticError):
    """The same, from a function that takes no run-time value at all."""


class PyptoError(Exception):
    """The root of all PyPTO errors. `msg` is a text, or an exception whose class and text are kept."""

    cause: BaseException | None = None

    def __init__(self, err_code: int, msg: str | BaseException) -> None:
        text, self.cause = str(msg), msg if isinstance(msg, BaseException) else RuntimeError(msg)
        if "ErrCode" not in text:
            is_ours = isinstance(self.cause, NotStaticError)
            kind = builtin_name(type(self.cause)) if is_ours else type(self.cause).__name__
            text = f"ErrCode: {err_code:X}, {kind}: {text}"
        super().__init__(text)
        self.err_code = err_code
        self.node: ast.AST | None = None
        noted(self)

    def __reduce__(self) -> tuple[object, ...]:
        # The constructors differ, so errors cross process boundaries without calling one.
        return Exception.__new__, (type(self), *self.args), self.__dict__ | {"cause": None}


def cause_of(error: BaseException) -> BaseException:
    """Returns the exception that one of PyPTO's errors was made from, or else `error` itself."""
    return cause_of(error.cause) if isinstance(error, PyptoError) and error.cause else error


class ParserError(PyptoError):
    """Syntax that a kernel may not use."""

    def __init__(self, node: ast.AST | None, msg: str | BaseException) -> None:
        super().__init__(_code_of(msg), msg)
        self.node = node


class RenderedParserError(ParserError):
    """A `ParserError` whose text already shows the source."""


class PyptoGeneralError(PyptoError):
    """A failure that no more specific class covers."""

    def __init__(self, msg: str | BaseException) -> None:
        super().__init__(_code_of(msg), msg)


class FeError(PyptoGeneralError):
    """A mistake in a kernel or in its arguments."""


class SizeError(FeError, ValueError):
    """Dynamic sizes that must agree and do not, or a named one with no size. It is a `ValueError` too."""


class PyptoRtError(PyptoGeneralError):
    """A mistake in running a compiled program."""


class GradientError(PyptoRtError, RuntimeError):
    """A gradient cannot be given. Like autograd's own errors, a `RuntimeError`."""


class CheckError(PyptoRtError):
    """A check failed while a kernel ran. Each is also of the built-in class that Python or PyTorch would raise."""

    __str__ = Exception.__str__  # a KeyError would quote its text

    def __reduce__(self) -> tuple[object, ...]:
        return check_error, (type(self).__bases__[1].__name__,), {**self.__dict__, "args": self.args}


CHECK_ERRORS: dict[str, type[Exception]] = {
    each.__name__: each
    for each in (
        *(ArithmeticError, AssertionError, FloatingPointError, IndexError, KeyError, LookupError, MemoryError),
        *(NotImplementedError, OverflowError, RuntimeError, TypeError, ValueError, ZeroDivisionError),
        *(AttributeError, NameError, UnboundLocalError),
    )
}


def builtin_name(kind: type[BaseException]) -> str:
    """The name of the nearest base of `kind` that a check can raise."""
    return next((each.__name__ for each in kind.__mro__ if each in CHECK_ERRORS.values()), "RuntimeError")


@functools.cache
def _check_class(name: str) -> type[CheckError]:
    return type(CheckError.__name__, (CheckError, CHECK_ERRORS[name]), {"__module__": __name__})


def check_error(name: str, text: str = "") -> CheckError:
    """A `CheckError` that is also the built-in exception of that name."""
    error = _check_class(name)(CHECK_ERRORS[name]())
    error.args = (f"{error}{text}",)
    return error


class PassError(PyptoGeneralError):
    """A mistake in the configuration of a pass."""


class VerifyError(PyptoGeneralError):
    """A mistake in a verification call."""


class InternalError(Exception):
    """A fault in the compiler itself, or a failed `pypto.internal_check`."""


class PyptoWarning(UserWarning):
    """A program runs, and may not do what its text says. Every warning of ours has this category."""


def type_error(message: str) -> NoReturn:
    raise FeError(TypeError(message))


def value_error(message: str) -> NoReturn:
    raise FeError(ValueError(message))


def runtime_error(message: str) -> NoReturn:
    raise FeError(RuntimeError(message))


def not_static(message: str, variables: Iterable[Hashable] = ()) -> NoReturn:
    raise FeError(NotStaticError(message, variables))


def not_static_type(message: str) -> NoReturn:
    raise FeError(NotStaticTypeError(message))
