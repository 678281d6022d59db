"""Checks of option values. Each takes a key and a value, and returns what to store or raises naming the key."""

from __future__ import annotations

import copy
import enum
import numbers
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from pypto.error import FeError, value_error
from pypto.language.options.records import ConvTile, CubeTile

Check = Callable[[str, Any], Any]

MAX = 2**31 - 1

# How merge maps name a compiled function. A semantic label may not look like this.
FUNCTION_KEY = re.compile(r"func\d+_\d+")


def _reject(key: str, wanted: str, value: object, error: type[Exception] = RuntimeError) -> NoReturn:
    message = f"option '{key}' takes {wanted}, not {value!r}"
    raise FeError(ValueError(message)) if error is FeError else error(message)


def _within(value: Any, low: int, high: int = MAX) -> bool:
    try:
        return low <= operator.index(value) <= high
    except (TypeError, ValueError):  # a symbolic scalar with no concrete value raises the second
        return False


def _is_list(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def integer(low: int, high: int = MAX, error: type[Exception] = RuntimeError) -> Check:
    def check(key: str, value: Any) -> int:
        if not _within(value, low, high):
            _reject(key, f"an int from {low} to {high}", value, error)
        return operator.index(value)

    return check


def instance(kind: type, error: type[Exception] = RuntimeError) -> Check:
    def check(key: str, value: object) -> object:
        return value if isinstance(value, kind) else _reject(key, f"a {kind.__name__}", value, error)

    return check


def one_of(*choices: str, error: type[Exception] = RuntimeError) -> Check:
    def check(key: str, value: object) -> object:
        return value if value in choices else _reject(key, f"one of {choices}", value, error)

    return check


def member(kind: type[enum.Enum]) -> Check:
    """Returns the check for a member of `kind` or its number, which is stored as the number."""

    def check(key: str, value: Any) -> int:
        number = value.value if isinstance(value, kind) else value
        if not _within(number, 0, len(kind) - 1):
            _reject(key, f"a {kind.__name__} or an int from 0 to {len(kind) - 1}", value)
        return operator.index(number)

    return check


def names(key: str, value: Any) -> list[str]:
    return list(value) if _is_list(value, str) else _reject(key, "a list of names", value)


def pass_filter(key: str, value: object) -> str | list[str]:
    return "all" if value == "all" else names(key, value) or ["no_verify"]


def tolerance(key: str, value: Any) -> list[float]:
    if not (_is_list(value, numbers.Real) and len(value) == 2):
        _reject(key, "[rtol, atol]", value)
    return [float(bound) for bound in value]


def fusion_scope(key: str, value: Any) -> tuple[int, bool, bool]:
    match value if isinstance(value, list | tuple) else (value, False, False):
        case (number, bool(first), bool(second)) if _within(number, -1):
            return operator.index(number), first, second
    _reject(key, f"an id from -1 to {MAX} or (id, bool, bool)", value, FeError)


def ooo_scope(key: str, value: Any) -> int:
    if not _within(value, -1, 100_000) or operator.index(value) == 0:
        _reject(key, "-1 or an int from 1 to 100000", value, ValueError)
    return operator.index(value)


def merge_map(least_key: int, least_count: int, *, sided: bool = False) -> Check:
    """Returns the check for a dict of how many subgraphs to merge. If `sided`, a count may name a matmul operand."""

    def subgraph(key: str, name: Any) -> int | str:
        if isinstance(name, str):
            return name
        return operator.index(name) if _within(name, least_key) else _reject(key, f"int keys from {least_key}", name)

    def count(key: str, value: Any) -> int | tuple[int, str]:
        match value:
            case (number, "auto" | "left" | "right" as side) if sided and _within(number, 1, 999_999):
                return operator.index(number), side
            case _ if _within(value, least_count):
                return operator.index(value)
        pairs = " or (1 to 999999, 'auto' | 'left' | 'right')" if sided else ""
        _reject(key, f"counts from {least_count}{pairs}", value)

    def check(key: str, value: object) -> object:
        if not isinstance(value, Mapping):
            _reject(key, "a dict", value)
        merged = {subgraph(key, name): count(key, number) for name, number in value.items()}
        by_number = any(isinstance(name, int) for name in merged)
        if by_number and any(name == "DEFAULT" or FUNCTION_KEY.fullmatch(str(name)) for name in merged):
            value_error(f"option '{key}' cannot mix int keys with 'DEFAULT' or 'func<N>_<M>' keys: {value!r}")
        return merged

    return check


def tile(kind: type[CubeTile | ConvTile], *lengths: int) -> Check:
    """Returns the check for a `kind`, or a tuple of its arguments. A copy is stored, since records are mutable."""

    def check(key: str, value: object) -> object:
        if isinstance(value, list | tuple) and len(value) in lengths:
            value = kind(*value)
        if not isinstance(value, kind):
            _reject(key, f"a {kind.__name__} or a tuple of its arguments", value, FeError)
        return copy.deepcopy(value)

    return check


def label(key: str, value: object) -> str:
    if not isinstance(value, str) or FUNCTION_KEY.fullmatch(value):
        _reject(key, "a str that is not of the reserved form func<N>_<M>", value, FeError)
    return value
