"""What one trace of a kernel finds out for the next.

A loop's body is recorded before it is known which names the body rebinds and the next iteration reads. So a trace
assumes none, notes each one that it meets, and is repeated until it has met no new one.
"""

from __future__ import annotations

import re
import threading
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pypto.frontend.values import UNBOUND
from pypto.ir.expr import HIGHEST, LOWEST
from pypto.ir.location import Location
from pypto.ir.nodes import Register
from pypto.language.recorder import Region
from pypto.language.tensor import Tensor

if TYPE_CHECKING:
    from pypto.frontend.bodies import Body

# A loop body or an arm, alike in every trace: its source line, and how many came from that line before it.
Site = tuple[Location, int]


@dataclass
class Lessons:
    varying: dict[tuple[Site, str], frozenset[int]] = field(default_factory=dict)  # the leaves to carry
    seeds: dict[tuple[Site, str], Any] = field(default_factory=dict)  # a start for a name that has no value
    aliasing: set[Site] = field(default_factory=set)  # loops whose names may come to stand for any older tensor
    # An arm may read a name that only a later statement binds. Leaving the arm out shows what that statement binds.
    skipped: set[Site] = field(default_factory=set)
    wanted: set[tuple[Site, str]] = field(default_factory=set)

    def progress(self) -> tuple[int, ...]:
        return sum(map(len, self.varying.values())), len(self.seeds), len(self.aliasing)


class Attempt:
    """One trace."""

    def __init__(self, lessons: Lessons) -> None:
        self.lessons = lessons
        self.bodies: list[Body] = []  # the open ones
        self.arms: list[Site] = []  # likewise
        self.seeded: set[int] = set()  # the ids of tensors that only stand in for a name with no value
        self.iterations = Register("iterations", LOWEST, HIGHEST)  # of all loops that carry names, so far
        self._sites: Counter[Location] = Counter()
        self._merged: dict[tuple[str, int], tuple[object, list[Body]]] = {}

    def site(self, region: Region) -> Site:
        self._sites[region.loc] += 1
        return region.loc, self._sites[region.loc]

    def sources(self, name: str, value: object) -> list[Body]:
        """The loop bodies for which `value` may be, on some path, what the name held at their top."""
        direct = [body for body in self.bodies if name in body.at_top and body.at_top[name] is value]
        return direct + self.merged_from(name, value)

    def merged_from(self, name: str, value: object) -> list[Body]:
        kept, bodies = self._merged.get((name, id(value)), (None, []))
        return bodies if (kept() if isinstance(kept, weakref.ref) else kept) is value else []

    def note_merge(self, name: str, value: object, sources: Iterable[Body]) -> None:
        if value is not UNBOUND and (bodies := list(dict.fromkeys([*self.merged_from(name, value), *sources]))):
            # A tensor that stayed alive would be kept up to date for nothing.
            self._merged[name, id(value)] = weakref.ref(value) if isinstance(value, Tensor) else value, bodies

    def skip_failed_arm(self, error: Exception) -> bool:
        """Plans a trace without the open arm, if `error` may come of reading a name that a loop has yet to bind."""
        quoted = re.search(r"'(\w+)'", str(error)) if isinstance(error, NameError) else None
        wanted = {(body.site, name) for body in self.bodies for name in body.lacking(quoted and quoted[1])}
        if not (wanted and self.arms) or self.arms[-1] in self.lessons.skipped:
            return False
        self.lessons.wanted |= wanted
        self.lessons.skipped.add(self.arms[-1])
        return True


class _Thread(threading.local):
    def __init__(self) -> None:
        self.attempt = Attempt(Lessons())


thread = _Thread()
