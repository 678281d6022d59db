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
    groups = list(range(len(starts)))
    for b, start in enumerate(starts):
        for a in range(b):
            if (written[a] or written[b]) and starts[a] < start + sizes[b] and start < starts[a] + sizes[a]:
                keep, drop = sorted((groups[a], groups[b]))
                groups = [keep if group == drop else group for group in groups]
    places = list(zip(groups, starts, strict=True))
    return tuple(Sharing(group, places.index((group, start))) for group, start in places)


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
