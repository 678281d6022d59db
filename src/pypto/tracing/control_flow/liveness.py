"""Which values the kernel reads again, after a run-time loop or branch may have replaced them.

A place is *live* at a loop's header if the value that it has there is read, in the body or after the loop. The loop
carries each place that is live and that the body changes.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from pypto.language.scalars.floats import is_real
from pypto.language.tensor.contents import TensorObject
from pypto.tracing.control_flow.checkpoints import Address
from pypto.tracing.control_flow.facts import Carried, Facts, Site
from pypto.tracing.control_flow.optionals import flag_of, flagged_by
from pypto.tracing.control_flow.places import is_absent, leaves, structure
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.introspection import UNBOUND

# The arms that a trace leaves out. Each has the places that it read too early, under the sites of their loops.
SkippedArms = Mapping[Site, frozenset[tuple[Site, str]]]


class Header:
    """The top of a loop's body, where the places hold `values`. It adds a fact for each that the loop must carry."""

    def __init__(self, facts: Facts, site: Site, values: dict[str, Any], addresses: dict[Address, str]) -> None:
        self._facts, self.site, self.values, self.addresses = facts, site, values, addresses
        self.read: set[str] = set()  # the places whose value here was itself read
        self.defaults: dict[str, Any] = {}  # the number that `get` gave for a missing item, which is its first value
        self._live: set[str] = set()  # those that were read, and those whose value was read after a merge
        self._changes: dict[str, tuple[Carried, list[Header]]] = {}
        for place in addresses.values():  # an object can be read in ways that we do not see
            self.note_live(place)

    def note_change(self, place: str, change: Carried, sources: list[Header]) -> None:
        """Notes what the body did to a place. Its new value may be the one that it had at the `sources`."""
        self._changes[place] = change, sources
        if place in self._live:
            self._carry(place)

    def note_live(self, place: str) -> None:
        """Notes a read of a place's value here. It may come before the change is seen, or after the loop."""
        for each in {place, flag_of(flagged_by(place))} - self._live:
            self._live.add(each)
            self._carry(each)

    def _carry(self, place: str) -> None:
        if place in self._changes:
            change, sources = self._changes.pop(place)
            self._facts.add_carried(self.site, place, change)
            for header in sources:
                header.note_live(place)


class OuterNames:
    """The names that start with the values that they have around the `def`, since they may be read before being set.

    That can be an accident. Here a global `total = 0` has nothing to do with the kernel's `total`:

        if pypto.is_loop_begin(i):
            total = x[i]
        else:
            total = total + x[i]

    It shows when a loop or branch gives the name another kind of value. The name then *clashes*.
    """

    def __init__(self) -> None:
        self.clashes: set[str] = set()
        self._doubtful: dict[str, object] = {}

    def add(self, values: Mapping[str, object]) -> None:
        self._doubtful |= values

    def holds(self, name: str, value: object) -> bool:
        return not is_absent(value) and self._doubtful.get(name) is value

    def confirm(self, name: str, value: object) -> None:
        """Notes a read that no branch can skip. If it reads the outer value, that is no accident."""
        if self.holds(name, value):
            del self._doubtful[name]

    def note_meeting(self, name: str, *values: object) -> None:
        """Notes the two values that a name has where two paths meet."""
        have_kinds = not any(is_absent(each) or each is UNKNOWN for each in values)
        if any(self.holds(name, each) for each in values) and have_kinds:
            first, second = ([structure(x), *(is_real(leaf) or type(leaf) for leaf in leaves(x))] for x in values)
            if first != second:
                self.clashes.add(name)


class LivePlaces:
    """The open loops and arms of one trace. It is told of each read, and finds the headers that the value came from."""

    def __init__(self, skipped: SkippedArms) -> None:
        self.arms: list[Site] = []
        self.outer_names = OuterNames()
        self.loading: str | None = None  # the name that Python is about to load, until it has
        self._skipped = skipped
        self._headers: list[Header] = []
        self._arm_missing_an_item: Site | None = None
        self._merged: dict[tuple[str, int], tuple[object, list[Header]]] = {}

    def open_loop(self, header: Header) -> None:
        self._headers.append(header)
        for site, place in (each for places in self._skipped.values() for each in places):
            if site == header.site:
                header.note_live(place)  # a skipped arm would have read it

    def close_loop(self, header: Header) -> None:
        self._headers.remove(header)

    def open_arm(self, site: Site) -> bool:
        """Returns whether the arm is to run."""
        self.arms.append(site)
        return site not in self._skipped

    def close_arm(self) -> None:
        self.arms.pop()

    def note_read(self, place: str, value: object) -> None:
        self.loading = None
        if not self.arms:
            self.outer_names.confirm(place, value)
        for header in self._headers:
            if header.values.get(place, UNBOUND) is value:
                header.read.add(place)
        for header in self.sources(place, value):
            header.note_live(place)

    def note_absent(self, owner: object, key: object, default: float | None = None) -> None:
        """Notes a read of an item or attribute that is None or missing. The program may have taken a `default`."""
        self._arm_missing_an_item = self.arms[-1] if self.arms and self._headers else None
        for header in self._headers:
            is_missing = (place := header.addresses.get((id(owner), key), "")) and is_absent(header.values[place])
            if is_missing and (default is None or header.defaults.setdefault(place, default) != default):
                header.read.add(place)

    def sources(self, place: str, value: object) -> list[Header]:
        """Returns the headers at which the place held `value`, or something that was merged into it."""
        direct = [header for header in self._headers if place in header.values and header.values[place] is value]
        return direct + self._merged_from(place, value)

    def _merged_from(self, place: str, value: object) -> list[Header]:
        kept, headers = self._merged.get((place, id(value)), (None, []))
        return headers if (kept() if isinstance(kept, weakref.ref) else kept) is value else []

    def note_merge(self, place: str, value: object, sources: Iterable[Header]) -> None:
        """Notes that a read of `value` is also a read of what the place held at the `sources`."""
        if value is not UNBOUND and (headers := list(dict.fromkeys([*self._merged_from(place, value), *sources]))):
            self._merged[place, id(value)] = weakref.ref(value) if isinstance(value, TensorObject) else value, headers

    def arm_that_read_too_early(self) -> SkippedArms:
        """Returns the arm in which the trace has stopped, if the loop around it read a place before setting it.

        In `if i > 0: use(previous)`, followed by `previous = x[i]`, the arm cannot run until a trace without it has
        shown what `previous` holds.
        """
        if not self.arms or (arm := self.arms[-1]) in self._skipped:
            return {}
        places = frozenset(
            (header.site, place)
            for header in self._headers
            for place, value in header.values.items()
            if (place == self.loading or place in header.read)
            and (is_absent(value) or self.outer_names.holds(place, value))
        )
        return {arm: places} if places or arm == self._arm_missing_an_item else {}
