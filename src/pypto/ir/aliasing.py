"""Which of a launch's arguments share memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

B = TypeVar("B")  # a buffer


class Sharing(NamedTuple):
    """How one argument lies against the others, each named by its number."""

    group: int  # the first argument that it is joined to by overlaps, where those matter
    origin: int  # the first argument of that group that starts at the same address


AliasPattern = tuple[Sharing, ...]


def disjoint(count: int) -> AliasPattern:
    return tuple(Sharing(number, number) for number in range(count))


def classify(starts: Sequence[int], sizes: Sequence[int], written: Sequence[bool]) -> AliasPattern:
    """The pattern of arguments with these addresses and sizes in bytes. Two that are only read never conflict."""
    leaders = list(range(len(starts)))

    def group(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = number = leaders[leaders[number]]
        return number

    reaching: list[int] = []  # those that start no later than the one in hand, and end after it starts
    for b in sorted(range(len(starts)), key=starts.__getitem__):
        reaching = [a for a in reaching if starts[b] < starts[a] + sizes[a]]
        for a in reaching:
            if (written[a] or written[b]) and starts[a] < starts[b] + sizes[b]:
                keep, drop = sorted((group(a), group(b)))
                leaders[drop] = keep
        reaching.append(b)
    origins: dict[tuple[int, int], int] = {}
    return tuple(Sharing(group(n), origins.setdefault((group(n), start), n)) for n, start in enumerate(starts))


class Aliases(Generic[B]):
    """A pattern, applied to a program's buffers. A local shares memory with nothing."""

    def __init__(self, parameters: Sequence[B], pattern: AliasPattern) -> None:
        self._groups = {buffer: parameters[each.group] for buffer, each in zip(parameters, pattern, strict=True)}
        self._origins = {buffer: parameters[each.origin] for buffer, each in zip(parameters, pattern, strict=True)}

    def group(self, buffer: B) -> B:
        """One buffer that stands for all that may overlap this one."""
        return self._groups.get(buffer, buffer)

    def origin(self, buffer: B) -> B:
        """One buffer that stands for all that start where this one does."""
        return self._origins.get(buffer, buffer)
