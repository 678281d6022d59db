"""What earlier traces of a kernel have found out about its run-time loops and branches.

A loop's header is recorded before its body, and only the body shows what the loop carries. So the first trace assumes
that nothing is carried. A trace that adds a fact is thrown away, and the next one starts from all the facts so far.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pypto.ir.location import Location
from pypto.tracing.control_flow.checkpoints import Checkpoint, PlacePath
from pypto.tracing.control_flow.unknown import UNKNOWN

_LARGE_CHECKPOINT = 200  # objects

# A loop body or an arm, alike in every trace: its source line, and how many came from that line before it.
Site = tuple[Location, int]


@dataclass
class Carried:
    """How a loop carries one place. The sets number the leaves of the place's value."""

    leaves: set[int] = field(default_factory=set)  # those that change
    floats: set[int] = field(default_factory=set)  # those that hold floats, even if they start as integers
    quotients: set[int] = field(default_factory=set)  # those that are set with `/`
    undefined: Any = None  # the first value of a place that is unbound or None before the loop


class Facts:
    """The facts so far. A new one sets `has_grown`. `start` has the objects that the kernel can reach."""

    def __init__(self, start: Checkpoint) -> None:
        self.has_grown = False
        self.aliasing: set[Site] = set()  # the loops whose places may come to hold any older tensor
        self.varying: set[Location] = set()  # where constant tensors are made that a loop reads and then writes
        self._carried: dict[tuple[Site, str], Carried] = {}
        self._objects: dict[Site, dict[str, PlacePath]] = {}
        # Each statement copies what it can reach. Of a large model or table, that is only the parts that have changed.
        is_large = start.size > _LARGE_CHECKPOINT
        self._untouched = start.untouched() if is_large else set()
        self._names = frozenset(start.names if is_large else ())  # the attributes that the code in the rest mentions
        self._left_out: set[int] = set()

    def carried(self, site: Site, place: str) -> Carried:
        return self._carried.get((site, place)) or Carried()

    def add_carried(self, site: Site, place: str, new: Carried) -> None:
        old = self._carried.setdefault((site, place), Carried())
        for known, found in (old.leaves, new.leaves), (old.floats, new.floats), (old.quotients, new.quotients):
            self.has_grown |= not found <= known
            known |= found
        if new.undefined is not old.undefined and (old.undefined is None or new.undefined is UNKNOWN):
            old.undefined, self.has_grown = new.undefined, True

    def objects(self, site: Site) -> dict[str, PlacePath]:
        """Returns the items and attributes that are places of a statement."""
        return dict(self._objects.get(site, {}))

    def add_object(self, site: Site, place: str, route: PlacePath) -> None:
        known = self._objects.setdefault(site, {})
        self.has_grown |= place not in known
        known[place] = route

    def add_aliasing(self, site: Site) -> None:
        self.has_grown |= site not in self.aliasing
        self.aliasing.add(site)

    def add_varying(self, site: Location) -> None:
        self.has_grown |= site not in self.varying
        self.varying.add(site)

    def checkpoint(self, roots: Mapping[str, object]) -> Checkpoint:
        """Returns a checkpoint for one statement, without the parts of large objects that no trace has changed."""
        checkpoint = Checkpoint(roots, self._names, self._untouched)
        self._left_out |= checkpoint.left_out
        return checkpoint

    def add_changes_since(self, start: Checkpoint) -> None:
        """Learns, as a trace ends, whether it changed a part that some statement left out of its checkpoint."""
        if self._untouched:
            self._untouched &= start.untouched()
            self.has_grown |= not self._left_out <= self._untouched
            self._left_out = set()
