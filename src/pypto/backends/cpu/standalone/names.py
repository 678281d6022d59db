"""Python's names as C and C++ can take them."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable

# Keywords, and the lower-case macros and types of the standard headers. Python's own keywords cannot be names.
_RESERVED = """alignas alignof and_eq asm auto bitand bitor bool case catch char co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit decltype default delete do double dynamic_cast enum explicit
    export extern false float friend goto inline int long mutable namespace new noexcept not_eq nullptr operator or_eq
    private protected public register reinterpret_cast requires restrict short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true typedef typeid typename typeof typeof_unqual union
    unsigned using virtual void volatile xor xor_eq
    complex errno imaginary linux main math_errhandling noreturn std stderr stdin stdout unix offsetof unreachable
    fpclassify isfinite isgreater isgreaterequal isless islessequal islessgreater isnormal isunordered signbit atexit
    va_arg va_copy va_end va_list va_start"""
_SYSTEMS = re.compile(r"_.*|.*__.*|.*_t|(?i:pypto)_.*|[A-Z][A-Z0-9]*(_[A-Z0-9]+)*")  # and what looks like a macro


def _is_reserved(name: str) -> bool:
    return name in _RESERVED.split() or bool(_SYSTEMS.fullmatch(name))


def _spelt(name: str) -> str:
    """In ASCII, with a letter first and no double underscore."""
    text = re.sub(r"[^\x00-\x7f]", lambda found: f"u{ord(found[0]):04x}", name)
    text = re.sub(r"[\W_]+", "_", text).strip("_")
    return text if text[:1].isalpha() and not text.lower().startswith("pypto_") else f"x{text}"


def can_name_a_function(name: str) -> bool:
    """One that the C library has, such as `select` or `exp`, would take that one's place in the whole program."""
    is_taken = any(hasattr(ctypes.CDLL(library), name) for library in (None, "libm.so.6"))
    return name.isascii() and name.isidentifier() and not _is_reserved(name) and not is_taken


def function_name(name: str) -> str:
    return name if can_name_a_function(name) else f"{_spelt(name)}_kernel"


def parameter_names(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in map(_spelt, names):
        choices = (name, f"{name}_", *(f"{name}_p{number}" for number in range(2, len(found) + 3)))
        found[next(each for each in choices if each not in found and not _is_reserved(each))] = None
    return list(found)
