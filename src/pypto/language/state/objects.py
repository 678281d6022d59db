"""The items and attributes that a run-time statement changes, in objects that are older than it.

One that holds tensors or numbers becomes a place of the statement in the next trace, and is then carried as a name
is. Any other change has happened once, while compiling, whatever path the kernel takes. That draws a warning.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pypto.language.floats import SymbolicFloat, is_real
from pypto.language.recorder import warn
from pypto.language.regions import Region
from pypto.language.scalar import SymbolicScalar, is_scalar
from pypto.language.state.checkpoints import Address, Checkpoint, Mutation, PlacePath
from pypto.language.state.contents import TensorObject
from pypto.language.state.places import UNBOUND, Mention, Name, Place, Places, is_absent, leaves
from pypto.language.state.reach import is_plain
from pypto.language.state.trace import Site, Trace


def happens_once(what: str, region: Region) -> str:
    statement = "branch" if region.kind == "arm" else "loop"
    return (
        f"{what} in the run-time {statement} at {region.loc}, but that happens just once, while compiling, whichever "
        "way the kernel goes. Only a tensor or a number can vary at run time: keep it in a name, or in an item or "
        "attribute that it is assigned to. To collect tiles, write them into a tensor"
    )


class Objects:
    """`uses` mentions all that the statement does, and `names` are the places that it has already."""

    def __init__(self, trace: Trace, site: Site, uses: Mention, names: Places, body: Region | None) -> None:
        self._trace, self._site, self._uses = trace, site, uses
        # The function's own names are places already, unless nothing reads them afterwards.
        own = [*Places.named_in(uses).values(), *names.values()]
        self._own_cells = {id(place.cell) for place in own if isinstance(place, Name)}
        self._taken, self._own_addresses = list(names), set[Address]()
        self.places, self.addresses = Places(), dict[Address, str]()
        self.look()
        if memos := trace.facts.memos.get(site):
            self._fill(memos)
        self._known = routes = dict(trace.facts.objects.get(site, {}))
        for text in sorted(routes, key=len):
            if not self._is_inside_a_place(text) and (found := self.checkpoint.place(routes[text])):
                self._add(text, *found, body)

    def _fill(self, memos: dict[PlacePath, Any]) -> None:
        for route, value in memos.items():
            if found := self.checkpoint.place(route):
                found[0].set(value)
        self.look()

    def _add(self, text: str, place: Place, address: Address, body: Region | None) -> None:
        self._taken.append(text)
        self._own_addresses.add(address)
        if body and (body, address) in self._trace.claimed:  # a generator's loop is its caller's loop too
            return
        self._trace.claimed.update([(body, address)] if body else [])
        self.places[text], self.addresses[address] = place, text
        if any(map(self._is_left_over, leaves(place.get()))):
            place.set(None)
        if not is_absent(place.get()):
            self._trace.object_places.add(address)

    def look(self) -> None:
        """Changes count from here on."""
        # An object is best known by a name that the statement leaves alone.
        roots = sorted(Places.named_in(self._uses).read().items(), key=lambda root: root[0] in self._taken)
        bound, facts = {name: value for name, value in roots if value is not UNBOUND}, self._trace.facts
        self.checkpoint = Checkpoint(bound | {"": self._uses}, facts.names, facts.untouched)

    def _is_left_over(self, leaf: object) -> bool:
        """Whether another kernel made it."""
        if isinstance(leaf, TensorObject):
            return leaf.contents.storage is not None and leaf.contents.present() is None
        if isinstance(leaf, SymbolicFloat):
            return leaf.is_left_over
        return isinstance(leaf, SymbolicScalar) and not self._trace.has_declared(leaf.expr)

    def _is_inside_a_place(self, text: str) -> bool:
        """A phi gives a place a new list or dictionary, so an item of that is no fixed place."""
        return any(text == place or text.startswith((f"{place}[", f"{place}.")) for place in self._taken)

    def check(self, region: Region) -> None:
        """At the end of a body or an arm."""
        trace = self._trace
        for value in () if region.always_runs else trace.facts.memos.get(self._site, {}).values():
            for absence in (None, UNBOUND):  # as it is after a loop of no iterations
                trace.note_may_be_absent("", value, absence, region.loc)
        for mutation in self.checkpoint.mutations(trace.assigned):
            if mutation.address in self._own_addresses or id(mutation.owner) in self._own_cells or _is_idle(mutation):
                continue
            self._note_memo(mutation, region)
            if trace.facts.carries_objects and mutation.route and self._can_be_place(mutation):
                trace.facts.objects.setdefault(self._site, {})[mutation.text] = mutation.route
            elif mutation.address not in trace.reported:
                trace.reported[mutation.address] = mutation.owner
                where = trace.assigned.get(mutation.address) or trace.assigned.get((id(mutation.owner), None))
                warn(happens_once(f"`{mutation.text}` is changed", region), where or region.loc)

    def note_copy(self, place: str, merged: object, sources: list[object], region: Region) -> None:
        """A merge makes a new list or dictionary, which stays apart from the older ones that it stands for."""
        lists = [x for x in sources if isinstance(x, list | dict) and x is not merged]
        older = [
            x
            for x in lists
            for path, y in self.checkpoint.objects.items()
            if x is y and not self._is_inside_a_place(path)
        ]
        if not older:
            return
        checkpoint = Checkpoint({str(number): each for number, each in enumerate([merged, *older])})
        message = (
            f"`{place}` is one of several lists or dictionaries, depending on the branch at {region.loc}. It is a "
            "copy, and one of them is changed later, which the others do not show. Make that change inside the branch"
        )
        self._trace.final_checks.append(lambda: warn(message, region.loc) if any(checkpoint.mutations()) else None)

    def _note_memo(self, mutation: Mutation, region: Region) -> None:
        trace = self._trace
        if region.kind == "arm" or any(isinstance(x, TensorObject | SymbolicScalar) for x in leaves(mutation.new)):
            trace.missed.discard(mutation.address)
        elif mutation.route and is_absent(mutation.old) and mutation.address in trace.missed:
            trace.memos.setdefault(self._site, {})[mutation.route] = mutation.new

    def _can_be_place(self, mutation: Mutation) -> bool:
        can_vary = _can_vary(leaves(mutation.new)) and (is_absent(mutation.old) or _can_vary(leaves(mutation.old)))
        if can_vary and not any(isinstance(x, TensorObject) or is_scalar(x) for x in leaves(mutation.new)):
            can_vary = self._trace.facts.may_carry_float(*leaves(mutation.new))
        return can_vary and mutation.text not in self._known and not self._is_inside_a_place(mutation.text)


def _is_idle(mutation: Mutation) -> bool:
    old, new = mutation.old, mutation.new
    return mutation.route is not None and type(old) is type(new) and is_plain(old) and is_plain(new) and old == new


def _can_vary(values: Iterable[Any]) -> bool:
    return any(isinstance(value, TensorObject) or is_real(value) for value in values)
