"""One run of a jit kernel's Python, and the facts that it finds for the next.

A loop's header is recorded before its body, which alone shows what the loop carries. So the first trace assumes that
it carries nothing. Each trace adds the facts that it finds, and the kernel is traced until they reach a fixed point.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CellType, FrameType
from typing import Any, Protocol, TypeVar

from pypto.error import InternalError, PyptoError
from pypto.ir.expr import HIGHEST, LOWEST
from pypto.ir.location import Location
from pypto.ir.nodes import Program, Register
from pypto.language import locations, recording
from pypto.language.enums import TileOpFormat
from pypto.language.regions import Region
from pypto.language.scalars.floats import is_real, is_run_time
from pypto.language.tensor.contents import Contents, TensorObject
from pypto.language.tensor.identity import Identity
from pypto.language.tensor.storage import Storage
from pypto.tracing.control_flow.checkpoints import Address, Checkpoint, PlacePath
from pypto.tracing.control_flow.optionals import Optionals, flag_of, flagged_by
from pypto.tracing.control_flow.places import is_absent
from pypto.tracing.control_flow.stale import Conflict, StaleState
from pypto.tracing.introspection import UNBOUND

T = TypeVar("T")

_LARGE_CHECKPOINT = 200  # objects

# A loop body or an arm, alike in every trace: its source line, and how many came from that line before it.
Site = tuple[Location, int]


@dataclass
class Facts:
    carried: dict[tuple[Site, str], frozenset[int]] = field(default_factory=dict)  # which leaves of a place's value
    stand_ins: dict[tuple[Site, str], Any] = field(default_factory=dict)  # for a carried place with no first value
    aliasing: set[Site] = field(default_factory=set)  # loops whose places may come to hold any older tensor
    # An arm may read a place that only a later statement of its loop binds, and so fail in the first trace. The next
    # leaves the arm out, presumes that the place is read, and sees what that statement binds.
    skipped_arms: set[Site] = field(default_factory=set)
    presumed_live: set[tuple[Site, str]] = field(default_factory=set)
    objects: dict[Site, dict[str, PlacePath]] = field(default_factory=dict)  # the items and attributes that are places
    floats: dict[tuple[Site, str], frozenset[int]] = field(default_factory=dict)  # the carried leaves that are floats
    quotients: set[tuple[Site, str, int]] = field(default_factory=set)  # the leaves that a loop sets with `/`
    # Each statement copies what it can reach. Of a large model or table, that is only the parts that a trace changed.
    untouched: set[int] = field(default_factory=set)
    names: frozenset[str] = frozenset()  # of the attributes that the code in those parts mentions

    def count(self) -> tuple[int, ...]:
        return (
            sum(map(len, [*self.carried.values(), *self.floats.values(), *self.objects.values()])),
            len(self.stand_ins),
            len(self.quotients),
            len(self.aliasing),
            len(self.untouched),
        )


@dataclass
class Change:
    """How a loop's body changed a place."""

    sources: list[Header]  # those whose value for the place may be the new one
    leaves: set[int] = field(default_factory=set)
    floats: set[int] = field(default_factory=set)
    stand_in: Any = None


class Header:
    """The top of a loop's body. The loop carries each place that is live here and that the body changes."""

    def __init__(self, facts: Facts, site: Site, values: dict[str, Any], addresses: dict[Address, str]) -> None:
        self._facts, self.site, self.values, self.addresses = facts, site, values, addresses
        self.read: set[str] = set()  # the places whose value here was itself read
        self.defaults: dict[str, Any] = {}  # the number that `get` gave for a missing item, which is its first value
        self._live: set[str] = set()  # and those too whose value was read after a merge
        self._changes: dict[str, Change] = {}
        for place in addresses.values():  # an object can be read in ways that we do not see
            self.note_live(place)

    def note_change(self, place: str, change: Change) -> None:
        self._changes[place] = change
        if place in self._live or (self.site, flagged_by(place)) in self._facts.presumed_live:
            self._carry(place)

    def note_live(self, place: str) -> None:
        """A read after the loop can also make the place live."""
        for each in {place, flag_of(flagged_by(place))} - self._live:
            self._live.add(each)
            self._carry(each)

    def _carry(self, place: str) -> None:
        if not (change := self._changes.pop(place, None)):
            return
        key = self.site, place
        if change.leaves:
            self._facts.carried[key] = self._facts.carried.get(key, frozenset()) | change.leaves
        if change.floats:
            self._facts.floats[key] = self._facts.floats.get(key, frozenset()) | change.floats
        if change.stand_in is not None:
            self._facts.stand_ins.setdefault(key, change.stand_in)
        for header in change.sources:
            header.note_live(place)


class Tracer(Protocol):
    """The front end, as a trace sees it."""

    def tensor(self, storage: Storage, format: TileOpFormat | None = None) -> TensorObject:
        """Makes a `Tensor`."""

    def loads(self, name: str) -> bool:
        """Whether any function that the kernel has called loads a global or a closure variable of this name."""


class Trace(recording.Recorder):
    program: Program  # once it is final

    def __init__(self, name: str, root: FrameType, facts: Facts, tracer: Tracer, checkpoint: Checkpoint) -> None:
        super().__init__(name, root)
        self.facts, self.tracer = facts, tracer
        self.watchers: list[recording.LoopWatcher] = []
        self.python_tests = 0  # of `if` and its like, that were settled while recording
        self.may_catch = False  # the kernel's Python has come to a handler, so an exception may end a loop
        self.headers: list[Header] = []  # of the open loops
        self.arms: list[Site] = []  # the open ones
        self.loading: str | None = None  # the name that Python is about to load, until it has
        self.stand_ins: weakref.WeakSet[Contents] = weakref.WeakSet()
        self.tensors: weakref.WeakValueDictionary[int, Identity[Contents]] = weakref.WeakValueDictionary()
        self.iterations = Register("iterations", LOWEST, HIGHEST)  # of all loops that carry places, so far
        self.stale, self.optionals = StaleState(checkpoint), Optionals()
        self.assigned: set[Address] = set()  # inside the run-time statements
        self.object_places: set[Address] = set()  # those whose first value matters, so that it must be put back
        self.claimed: set[tuple[Region, Address]] = set()  # by one of the statements that share a loop
        self.refusal: BaseException | None = None  # one that the kernel's own handlers may not swallow
        self.raised: BaseException | None = None  # in a loop's first iteration: the likely cause of a later error
        self.handlers: dict[object, Any] = {}  # the exception classes of each open `try`
        self._arm_missing_an_item: Site | None = None
        self._sites: Counter[Location] = Counter()
        self._merged: dict[tuple[str, int], tuple[object, list[Header]]] = {}

    def handles(self, kind: type[Exception]) -> bool:
        """Whether the kernel would catch this exception here."""
        return any(issubclass(kind, each) for each in self.handlers.values())

    def note_tensor(self, identity: Identity[Contents]) -> None:
        if self.facts.aliasing:
            self.tensors[identity.number] = identity

    def site(self, loc: Location) -> Site:
        self._sites[loc] += 1
        return loc, self._sites[loc]

    def note_read(self, place: str, value: object) -> None:
        for header in self.headers:
            if header.values.get(place, UNBOUND) is value:
                header.read.add(place)
        for header in self.sources(place, value):
            header.note_live(place)

    def note_absent(self, owner: object, key: object, default: float | None = None) -> None:
        """An item or attribute was read, and is None or missing. The program may have taken a `default` for it."""
        self._arm_missing_an_item = self.arms[-1] if self.arms and self.headers else None
        for header in self.headers:
            is_missing = (place := header.addresses.get((id(owner), key), "")) and is_absent(header.values[place])
            if is_missing and (default is None or header.defaults.setdefault(place, default) != default):
                header.read.add(place)

    def sources(self, place: str, value: object) -> list[Header]:
        """The headers at which the place held `value`, or something that was merged into it."""
        direct = [header for header in self.headers if place in header.values and header.values[place] is value]
        return direct + self._merged_from(place, value)

    def _merged_from(self, place: str, value: object) -> list[Header]:
        kept, headers = self._merged.get((place, id(value)), (None, []))
        return headers if (kept() if isinstance(kept, weakref.ref) else kept) is value else []

    def note_merge(self, place: str, value: object, sources: Iterable[Header]) -> None:
        if value is not UNBOUND and (headers := list(dict.fromkeys([*self._merged_from(place, value), *sources]))):
            self._merged[place, id(value)] = weakref.ref(value) if isinstance(value, TensorObject) else value, headers

    def skip_failed_arm(self) -> bool:
        """Plans a trace without the open arm, if it failed after it read a place that a loop may yet bind."""
        absent = ((header, x) for header in self.headers for x, value in header.values.items() if is_absent(value))
        suspects = {(header.site, x) for header, x in absent if x == self.loading or x in header.read}
        if not self.arms or self.arms[-1] in self.facts.skipped_arms:
            return False
        if not suspects and self.arms[-1] != self._arm_missing_an_item:
            return False
        self.facts.presumed_live |= suspects
        self.facts.skipped_arms.add(self.arms[-1])
        return True


def active() -> Trace | None:
    """None outside a jit kernel, where a function that was defined in one may still be called."""
    return recorder if isinstance(recorder := recording.active(), Trace) else None


def to_fixed_point(
    name: str, tracer: Tracer, record: Callable[[Trace], T], roots: Mapping[str, object]
) -> tuple[Trace, T]:
    """`record` runs the kernel, which can reach what `roots` can. Those objects are put back before each retrace."""
    checkpoint = Checkpoint(roots)
    facts = (
        Facts(untouched=checkpoint.untouched(), names=frozenset(checkpoint.names))
        if checkpoint.size > _LARGE_CHECKPOINT
        else Facts()
    )
    trace, result = _iterate(name, tracer, record, facts, checkpoint)
    # A run-time value means nothing outside its kernel.
    for mutation in list(checkpoint.mutations(trace.object_places)):
        is_counter = isinstance(mutation.owner, CellType) and is_real(mutation.old) and is_run_time(mutation.new)
        if mutation.address in trace.object_places or is_counter:
            checkpoint.undo(mutation)
        elif type(mutation.new) is Conflict:
            checkpoint.undo(mutation._replace(old=mutation.new.last))
    return trace, result


def _iterate(
    name: str, tracer: Tracer, record: Callable[[Trace], T], facts: Facts, checkpoint: Checkpoint
) -> tuple[Trace, T]:
    """An error waits for the fixed point, since it may come of a fact that was still missing."""
    postponed: BaseException | None = None
    wrapped: Exception | None
    outer = recording.active()
    try:
        while True:
            known, trace = facts.count(), Trace(name, sys._getframe(), facts, tracer, checkpoint)
            recording.activate(trace)
            try:
                try:
                    result = record(trace)
                    if trace.refusal:
                        raise trace.refusal
                finally:
                    facts.untouched &= checkpoint.untouched() if facts.untouched else set()
                if facts.count() == known and not postponed:
                    trace.program = trace.finish()
                    return trace, result
            except InternalError:
                raise
            except Exception as error:
                # A name may be unbound only because this refusal keeps the trace from the line that binds it.
                is_cause = isinstance(postponed, NameError) and isinstance(error, PyptoError)
                postponed = (None if is_cause else postponed) or trace.refusal or trace.raised or error
                if facts.count() == known and trace.skip_failed_arm():
                    checkpoint.restore()
                    continue
            finally:
                recording.activate(outer)
                trace.locator.release_frames()
                trace.refusal = trace.raised = None
            if postponed and facts.count() == known:
                wrapped = locations.located(postponed, traceback.walk_tb(postponed.__traceback__))
                raise wrapped from (wrapped.__cause__ if wrapped is postponed else postponed)
            facts.skipped_arms, facts.presumed_live, postponed = set(), set(), None
            checkpoint.restore()
    finally:
        postponed = wrapped = None  # an error refers to this frame, and through it to the call's tensors
