"""The items and attributes that a run-time statement changes, in objects that are older than it.

One that holds tensors or numbers becomes a place of the statement in the next trace, and is then carried as a name
is. Any other change has happened once, while compiling, whatever path the kernel takes. That leaves it stale.
"""

from __future__ import annotations

import types
from collections.abc import Collection, Iterable
from typing import Any

import torch

from pypto.language.regions import Region
from pypto.language.scalars.floats import SymbolicFloat, is_real, is_run_time
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.tensor.contents import TensorObject
from pypto.tracing.control_flow.checkpoints import Address, Checkpoint, Mutation
from pypto.tracing.control_flow.facts import Site
from pypto.tracing.control_flow.liveness import Header
from pypto.tracing.control_flow.merge import differing_fields
from pypto.tracing.control_flow.places import Mention, Name, Place, Places, is_absent, leaves
from pypto.tracing.control_flow.stale import REMEDY, WHOLE, Conflict, Mark, Scope, happens_once, refuse_at
from pypto.tracing.control_flow.trace import Trace
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.introspection import UNBOUND, has_fields, is_plain


class _AllObjects:
    """The state that the `Objects` of one trace share."""

    def __init__(self) -> None:
        self.inputs: set[Address] = set()  # the places whose first value matters, so that it must be put back
        self.claimed: set[tuple[Region, Address]] = set()  # by one of the statements that share a loop


def put_back(trace: Trace, start: Checkpoint) -> None:
    """Removes from the program's objects the run-time values that a finished trace left in them."""
    inputs = trace.state(_AllObjects).inputs
    for mutation in list(start.mutations(inputs)):
        is_counter = isinstance(mutation.owner, types.CellType) and is_real(mutation.old) and is_run_time(mutation.new)
        if mutation.address in inputs or is_counter:
            start.undo(mutation)
        elif type(mutation.new) is Conflict:
            start.undo(mutation._replace(old=mutation.new.last))


class Objects:
    """The places of one statement: its `names`, and the items and attributes that `uses` leads to."""

    def __init__(self, trace: Trace, site: Site, uses: Mention, names: Places, body: Region | None) -> None:
        self._trace, self._site, self._uses, self._shared = trace, site, uses, trace.state(_AllObjects)
        # The function's own names are places already, unless nothing reads them afterwards.
        own = [*Places.named_in(uses).values(), *names.values()]
        self._own_cells = {id(place.cell) for place in own if isinstance(place, Name)}
        self._taken, self._own_addresses = list(names), set[Address]()
        self.places, self.addresses = Places(), dict[Address, str]()
        self._owners: dict[str, tuple[object, object]] = {}  # of those places, with their keys
        self.scope: Scope  # of the latest body or arm
        self.take_checkpoint()
        self._known = routes = trace.facts.objects(site)
        for text in sorted(routes, key=len):
            if not self._is_inside_a_place(text) and (found := self.checkpoint.place(routes[text])):
                self._add(text, *found, body)
        self.all_places = trace.optionals.with_flags(Places(names | self.places))

    def _add(self, text: str, place: Place, address: Address, body: Region | None) -> None:
        self._taken.append(text)
        self._own_addresses.add(address)
        if body and (body, address) in self._shared.claimed:  # a generator's loop is its caller's loop too
            return
        self._shared.claimed.update([(body, address)] if body else [])
        self.places[text], self.addresses[address] = place, text
        self._owners[text] = place.owner, address[1]
        if any(map(self._is_left_over, leaves(place.get()))):
            place.set(None)
        if not is_absent(place.get()):
            self._shared.inputs.add(address)

    def take_checkpoint(self) -> None:
        """Takes the checkpoint against which the statement's changes are found."""
        # An object is best known by a name that the statement leaves alone.
        roots = sorted(Places.named_in(self._uses).read().items(), key=lambda root: root[0] in self._taken)
        bound = {name: value for name, value in roots if value is not UNBOUND}
        self.checkpoint = self._trace.facts.checkpoint(bound | {"": self._uses})

    def _is_left_over(self, leaf: object) -> bool:
        """Whether a leaf is a run-time value that another kernel has left behind."""
        if isinstance(leaf, TensorObject):
            return leaf.contents.storage is not None and leaf.contents.present() is None
        if isinstance(leaf, SymbolicFloat):
            return leaf.is_left_over
        return isinstance(leaf, SymbolicScalar) and not self._trace.scalars.has_declared(leaf.expr)

    def _is_inside_a_place(self, text: str) -> bool:
        """Whether a path leads through a place. A phi makes that a new container, so its items are no places."""
        return any(text == place or text.startswith((f"{place}[", f"{place}.")) for place in self._taken)

    def open(self, is_loop: bool) -> None:
        """Begins a body or an arm."""
        self._trace.stale.open(self.checkpoint, is_loop)
        self.scope = self._trace.stale.scopes[-1]

    def close(self, region: Region) -> None:
        """Ends a body or an arm. Each change becomes a place of the next trace, or is marked as stale."""
        trace = self._trace
        for mutation in (*self.checkpoint.mutations(trace.stale.assigned), *self.scope.unseen_changes()):
            if mutation.address in self._own_addresses or id(mutation.owner) in self._own_cells or _is_idle(mutation):
                continue
            owner, key = mutation.owner, mutation.address[1]
            message = happens_once(f"`{mutation.text}` is changed", region)
            is_container = isinstance(mutation.new, list | set | dict) and not self.checkpoint.holds(mutation.new)
            if mutation.old is UNBOUND and is_container and (id(owner), key) not in trace.stale.assigned:
                # A `defaultdict` or `setdefault` made it, so it is its contents that accumulate.
                is_asked = not self.scope.looked_up.isdisjoint([(id(owner), key), (id(owner), WHOLE)])
                if loc := self.scope.read_of(mutation.new, WHOLE) or (is_asked and self.scope.read_of(owner, key)):
                    refuse_at(message, loc)
                trace.stale.mark(key, Mark(message, owner, may_be_missing=True))
                trace.stale.mark(WHOLE, Mark(message, mutation.new))
            elif mutation.route and self._can_be_place(mutation):
                trace.facts.add_object(self._site, mutation.text, mutation.route)
            elif has_fields(mutation.old) and type(mutation.old) is type(mutation.new):
                trace.stale.note_aliases(mutation.text, mutation.new, mutation.old, region.loc)
                for name, mark in self.replaced_fields(mutation.text, mutation.old, mutation.new, region):
                    trace.stale.mark(name, mark)
            elif loc := self.scope.read_of(owner, key):
                refuse_at(message, loc)
            elif not (region.always_runs and self.scope.has_assigned(owner, key)):
                self._mark(mutation.text, key, Mark(message, owner), region)
        trace.stale.close(region.always_runs)

    def replaced_fields(self, text: str, old: object, new: object, region: Region) -> list[tuple[str, Mark]]:
        """Returns a mark for each field in which `new` differs. A loop may not have read that field of `old`."""
        marks = []
        for name, a, b in differing_fields(old, new):
            message = happens_once(f"`{text}.{name}` is changed", region)
            if has_fields(a) and type(a) is type(b):
                marks += self.replaced_fields(f"{text}.{name}", a, b, region)
            elif loc := self.scope.read_of(old, name):
                refuse_at(message, loc)
            else:
                marks.append((name, Mark(message, new)))
        return marks

    def _mark(self, text: str, key: object, mark: Mark, region: Region) -> None:
        trace, name = self._trace, text.replace(".", " ").split()[-1].rstrip("'")
        trace.stale.mark(key, mark)
        if _is_variable(mark.owner, text):  # no hook sees its loads
            trace.final_checks.append(lambda: refuse_at(mark.message, region.loc) if trace.tracer.loads(name) else None)

    def is_read(self, place: str) -> bool:
        """Whether the loop, which has closed, read this item or attribute before assigning it."""
        owner, key = self._owners[place]
        is_updated = (id(owner), key) in self.scope.updated
        return is_updated or _is_variable(owner, place) or self.scope.read_of(owner, key) is not None

    def note_inputs(self, places: Collection[str]) -> None:
        """Notes the places whose first values the loop has read."""
        self._shared.inputs.update(address for address, place in self.addresses.items() if place in places)

    def bind_merged(
        self, place: str, value: Any, flag: object, arrivals: Iterable[Any], sources: Iterable[Header], region: Region
    ) -> None:
        """Binds a place to the merge of `arrivals`, which stands for None where `flag` is 1."""
        trace = self._trace
        value = trace.optionals.optional(place, value, flag, region.loc)
        trace.liveness.note_merge(place, value, sources)
        for arrival in arrivals:
            trace.stale.note_aliases(place, value, arrival, region.loc)
        if place in self.places and type(value) is Conflict:  # the program's own objects are marked instead
            owner, key = self._owners[place]
            self._mark(place, key, Mark(value.message, owner), region)
            value = value.last
        self.all_places[place].set(value)

    def note_may_be_missing(self, place: str, region: Region, default: object = None) -> None:
        if place in self.places:
            owner, key = self._owners[place]
            message = (
                f"whether `{place}` exists depends on the path taken at {region.loc}, and the kernel asks. Give it a "
                f"first value before that statement. {REMEDY}"
            )
            self._trace.stale.mark(key, Mark(message, owner, may_be_missing=True, default=default))

    def _can_be_place(self, mutation: Mutation) -> bool:
        can_vary = _can_vary(leaves(mutation.new)) and (is_absent(mutation.old) or _can_vary(leaves(mutation.old)))
        is_cleared = mutation.new is None and _can_vary(leaves(mutation.old))
        return (
            (can_vary or is_cleared) and mutation.text not in self._known and not self._is_inside_a_place(mutation.text)
        )


def _is_variable(owner: object, text: str) -> bool:
    """Whether a place is a global or a closure variable."""
    return isinstance(owner, types.CellType | types.ModuleType) or (text.startswith("global") and " " in text)


def _is_idle(mutation: Mutation) -> bool:
    old, new = mutation.old, mutation.new
    return mutation.route is not None and type(old) is type(new) and is_plain(old) and is_plain(new) and old == new


def _can_vary(values: Iterable[Any]) -> bool:
    return any(isinstance(value, TensorObject | torch.Tensor) or is_real(value) or value is UNKNOWN for value in values)
