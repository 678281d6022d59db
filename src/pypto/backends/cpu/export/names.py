"""Turns Python's names into ones that are legal and free in C and C++."""

from __future__ import annotations

import ctypes
import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

LIBRARY_NAMES = Path(__file__).with_name("library_names.toml")

# Keywords, and what the compilers define by themselves. Python's own keywords cannot be names.
_KEYWORDS = """alignas alignof and_eq asm auto bitand bitor bool case catch char co_await co_return co_yield compl
    concept const const_cast consteval constexpr constinit decltype default delete do double dynamic_cast enum explicit
    export extern false float friend goto inline int long mutable namespace new noexcept not_eq nullptr operator or_eq
    private protected public register reinterpret_cast requires restrict short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true typedef typeid typename typeof typeof_unqual union
    unsigned using virtual void volatile xor xor_eq
    imaginary linux main noreturn pow10 pow10f pow10l std unix unreachable"""
_SYSTEMS = re.compile(r"_.*|.*__.*|.*_t|(?i:pypto)_.*|[A-Z][A-Z0-9]*(_[A-Z0-9]+)*")  # and what looks like a macro


def is_reserved(name: str) -> bool:
    return name in _KEYWORDS.split() or bool(_SYSTEMS.fullmatch(name))


@functools.cache
def _in_library(kind: Literal["macros", "declared", "headers"]) -> frozenset[str]:
    return frozenset(tomllib.loads(LIBRARY_NAMES.read_text())[kind].split())


def _can_name_a_parameter(name: str) -> bool:
    return not is_reserved(name) and name not in _in_library("macros")


def _spelt(name: str) -> str:
    """Returns `name` in ASCII, with a letter first and no double underscore."""
    text = re.sub(r"[^\x00-\x7f]", lambda found: f"u{ord(found[0]):04x}", name)
    text = re.sub(r"[\W_]+", "_", text).strip("_")
    return text if text[:1].isalpha() and not text.lower().startswith("pypto_") else f"x{text}"


def can_name_a_function(name: str) -> bool:
    """Whether `name` is free. One from the C library, such as `exp`, would replace it in the whole program."""
    is_taken = name in _in_library("declared") or any(
        hasattr(ctypes.CDLL(library), name) for library in (None, "libm.so.6")
    )
    return name.isascii() and name.isidentifier() and _can_name_a_parameter(name) and not is_taken


def function_name(name: str) -> str:
    return name if can_name_a_function(name) else f"{_spelt(name)}_kernel"


def file_stem(name: str) -> str:
    """Returns a stem that no system header has: `features.h` would hide the system's on the include path."""
    stem = re.sub(r"\W", "", name)
    return f"{stem}_kernel" if stem in _in_library("headers") or stem.endswith("intrin") else stem


def parameter_names(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in map(_spelt, names):
        choices = (name, f"{name}_", *(f"{name}_p{number}" for number in range(2, len(found) + 3)))
        found[next(each for each in choices if each not in found and _can_name_a_parameter(each))] = None
    return list(found)
