"""How a launch's arguments lie in memory: which of them share it, and which have strides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from pypto.ir.views import KnownStrides, View, interleave

B = TypeVar("B")  # a buffer


class Sharing(NamedTuple):
    """How one argument lies against the others, each named by its number."""

    group: int  # the first argument that it is joined to by overlaps, where those matter
    origin: int  # the first argument of that group that starts at the same address, and has the same strides
    strides: KnownStrides = ()


AliasPattern = tuple[Sharing, ...]


def disjoint(count: int) -> AliasPattern:
    return tuple(Sharing(number, number) for number in range(count))


def classify(
    starts: Sequence[int], sizes: Sequence[int], written: Sequence[bool], views: Sequence[View | None] = ()
) -> AliasPattern:
    """Returns the alias pattern of arguments with these addresses and spans in bytes.

    Two that are only read never conflict.

    `views` has None for each contiguous argument.
    """
    leaders, views = list(range(len(starts))), views or [None] * len(starts)

    def meet(a: int, b: int) -> bool:
        first, second = views[a], views[b]
        is_interleaved = first and second and interleave(starts[b] - starts[a], first, second)
        return starts[a] < starts[b] + sizes[b] and not is_interleaved

    def group(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = number = leaders[leaders[number]]
        return number

    reaching: list[int] = []  # those that start no later than the one in hand, and end after it starts
    for b in sorted(range(len(starts)), key=starts.__getitem__):
        reaching = [a for a in reaching if starts[b] < starts[a] + sizes[a]]
        for a in reaching:
            if (written[a] or written[b]) and meet(a, b):
                keep, drop = sorted((group(a), group(b)))
                leaders[drop] = keep
        reaching.append(b)
    origins: dict[tuple[int, int, View | None], int] = {}
    return tuple(Sharing(group(n), origins.setdefault((group(n), at, views[n]), n)) for n, at in enumerate(starts))


class Aliases(Generic[B]):
    """An alias pattern, applied to a program's buffers. A local shares memory with nothing."""

    def __init__(self, parameters: Sequence[B], pattern: AliasPattern) -> None:
        self._groups = {buffer: parameters[each.group] for buffer, each in zip(parameters, pattern, strict=True)}
        self._origins = {buffer: parameters[each.origin] for buffer, each in zip(parameters, pattern, strict=True)}

    def group(self, buffer: B) -> B:
        """Returns the representative of all the buffers that may overlap `buffer`."""
        return self._groups.get(buffer, buffer)

    def origin(self, buffer: B) -> B:
        """Returns the representative of the buffers that have the address and strides of `buffer`."""
        return self._origins.get(buffer, buffer)
