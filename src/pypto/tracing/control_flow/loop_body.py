"""The places of a `for` statement at the header, the back edge and the exit of one run-time loop."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NoReturn

from pypto.error import runtime_error
from pypto.ir import nodes as ir
from pypto.ir.expr import HIGHEST, LOWEST, Expr
from pypto.language.recording import note_extension, tensor_numbers
from pypto.language.regions import Region
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import are_same, is_quotient, is_scalar, is_symbolic
from pypto.language.tensor.branches import refuse_changing_type
from pypto.language.tensor.contents import TensorObject
from pypto.language.tensor.symmetric import ShmemTensor
from pypto.tracing.control_flow.facts import Carried
from pypto.tracing.control_flow.liveness import Header
from pypto.tracing.control_flow.loop_carried import (
    LoopCarried,
    Undefined,
    instantiate,
    undefined_like,
    undefined_with_default,
)
from pypto.tracing.control_flow.merge import Merge, UndefinedTensors
from pypto.tracing.control_flow.objects import Objects
from pypto.tracing.control_flow.optionals import flag_of, flagged_by, is_flag
from pypto.tracing.control_flow.phis import FLOAT, SCALAR, PhiType, phi_type, resolve, snapshot
from pypto.tracing.control_flow.places import Mention, Places, is_absent, leaves, structure
from pypto.tracing.control_flow.stale import happens_once
from pypto.tracing.control_flow.trace import Trace
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.introspection import UNBOUND, has_fields
from pypto.tracing.sameness import is_same


class _Iterations:
    """A register that counts the iterations so far of all the loops that carry places."""

    def __init__(self) -> None:
        self.register = ir.Register("iterations", LOWEST, HIGHEST)


class LoopBody:
    """Carries the places that earlier traces found, and tells its `Header` of each change that this one finds.

    A flag that `stops` the loop is never carried: no iteration follows one that changes it.
    """

    def __init__(self, trace: Trace, names: Places, uses: Mention, region: Region, stops: Collection[str]) -> None:
        self._stops = stops
        self._trace, self._region, self._site = trace, region, trace.site(region.loc)
        self._objects = Objects(trace, self._site, uses, names, region)
        self._places = places = self._objects.all_places
        self._initial: dict[str, Any] = {}  # snapshots, which stand if the loop does not run
        self._carried: dict[str, LoopCarried] = {}
        self._exits: dict[str, tuple[Any, list[Header], Any]] = {}
        self._before, self._flags = places.read(), dict[str, Any]()  # the flags are as at the header
        self._iteration: Expr | None = None
        for place, value in self._before.items():
            self._enter(place, value)
        if self._site in trace.facts.aliasing:
            trace.unite_tensors()
        self._header = Header(trace.facts, self._site, places.read(), self._objects.addresses)
        self._types = {place: _types(value) for place, value in self._header.values.items()}
        self._began, self._first_number = trace.clock.tick(), next(tensor_numbers)
        trace.liveness.open_loop(self._header)
        if self._carried:  # which may have made new lists
            self._objects.take_checkpoint()
        self._objects.open(is_loop=True)

    def _count_iteration(self) -> Expr:
        if self._iteration is None:
            register = self._trace.state(_Iterations).register
            self._iteration = self._trace.get(register) + 1
            self._trace.emit(ir.Set(register, self._iteration))
        return self._iteration

    def _enter(self, place: str, value: Any) -> None:
        """Binds a place to what it holds at the header."""
        trace, region, fact = self._trace, self._region, self._trace.facts.carried(self._site, place)
        default = getattr(trace.facts.carried(self._site, flagged_by(place)).undefined, "default", None)
        if is_flag(place) and default is not None:
            value = 0  # a missing item reads as its default
        if is_flag(place) and not fact.leaves:
            self._initial[place] = self._flags[place] = value
            return
        initial = value
        with trace.inside(region.parent or region):
            if fact.undefined is not None:
                undefined = instantiate(fact.undefined, trace)
                initial = value if undefined is not UNKNOWN and _can_share_phis(undefined, value) else undefined
            self._initial[place] = snapshot(initial)
        at_header = initial
        if fact.leaves:
            note_extension("carried_name", place)
            trace.tracer.guard_contents(value if structure(value) else None)
            carried = LoopCarried(trace, place, region, self._initial.pop(place), fact, self._count_iteration())
            self._carried[place], at_header = carried, carried.at_header
        if is_flag(place):
            self._flags[place] = at_header
            return
        if initial is not value:
            trace.state(UndefinedTensors).update(x.contents for x in leaves(at_header) if isinstance(x, TensorObject))
            if value is UNBOUND and initial is not UNKNOWN:
                self._objects.note_may_be_missing(place, region, default)
        if at_header is not value:
            sources = trace.liveness.sources(place, value)
            self._objects.bind_merged(place, at_header, self._flags[flag_of(place)], [value], sources, region)

    def back_edge(self) -> None:
        self._objects.close(self._region)
        at_header = self._header.values
        self._header.read.update(
            x for x in self._objects.places if at_header[x] is not UNBOUND and self._objects.is_read(x)
        )
        self._objects.note_inputs(self._header.read | self._header.defaults.keys())
        rebound = {
            place: x for place, x in self._places.read().items() if x is not UNBOUND and x is not at_header[place]
        }
        if self._region.is_one_path and (rebound or self._carried):
            runtime_error(
                f"the loop at {self._region.loc} rebinds `{next(iter(rebound | self._carried))}`, and calls a function "
                "without source that branches with pypto.cond. Put that call in a `pypto.loop(1)` of its own"
            )
        for place, value in rebound.items():
            self._trace.liveness.outer_names.note_meeting(place, self._before[place], value)
        for place, value in rebound.items():
            has_default = is_flag(place) and flagged_by(place) in self._header.defaults  # so it is never missing
            if place not in self._stops and not has_default:
                change = self._change(place, at_header[place], value)
                self._header.note_change(place, change, self._trace.liveness.sources(place, value))
                if change.floats and place in self._carried:  # as an integer, perhaps, which is about to be refused
                    self._header.note_live(place)
        for place, value in at_header.items():
            if place in rebound or place in self._carried:
                self._prepare_exit(place, rebound.get(place, value))
        self._trace.liveness.close_loop(self._header)

    def _change(self, place: str, old: Any, new: Any) -> Carried:
        """Returns what it takes to carry a place that the body has changed from `old` to `new`."""
        change, is_read = Carried(), place in self._header.read
        if old is UNKNOWN or new is UNKNOWN:  # in a probe: then so is what the next iteration reads
            change.undefined = UNKNOWN
        elif is_absent(old):
            if is_read and old is UNBOUND and place in self._objects.places:
                runtime_error(happens_once(f"`{place}` is first set", self._region))
            if (default := self._header.defaults.get(place)) is None:
                change.undefined = undefined_like(new)
            else:
                change.undefined = undefined_with_default(default, new) or self._refuse(place, old)
            if is_read and change.undefined is None:
                self._report_uncarried(place, old, None, new)
            change.leaves = {n for n, leaf in enumerate(leaves(change.undefined)) if isinstance(leaf, Undefined)}
        elif structure(old) != structure(new):
            if is_read:
                self._report_uncarried(place, old, None if structure(old) else self._types[place][0], new)
        else:
            for number, (a, kind, b) in enumerate(zip(leaves(old), self._types[place], leaves(new), strict=False)):
                if _is_unchanged(a, b):
                    continue
                if is_read and structure(new) and any(each in self._trace.optionals for each in (a, b)):
                    runtime_error(happens_once(f"whether a part of `{place}` is None changes", self._region))
                if FLOAT in (kinds := {kind, phi_type(b)}) and kinds <= {FLOAT, SCALAR}:
                    change.leaves.add(number)
                    change.floats.add(number)
                elif kind and kind == phi_type(b):
                    change.leaves.add(number)
                    if is_quotient(a) or is_quotient(b):
                        change.quotients.add(number)
                elif is_read:
                    self._report_uncarried(place, a, kind, b)
        return change

    def _report_uncarried(self, place: str, old: Any, kind: PhiType | None, new: Any) -> None:
        """Refuses a place that the next iteration reads, if no phi holds both leaves and the change matters."""
        if isinstance(old, TensorObject) and not old.contents.is_exposed_in(self._region, self._began):
            return
        if kind and phi_type(new):
            refuse_changing_type(place, kind, phi_type(new), self._region)
        if any(isinstance(each, TensorObject | ShmemTensor | SymbolicFloat) for each in (old, new)) or is_symbolic(new):
            self._refuse(place, old)
        if has_fields(old) and type(old) is type(new):
            self._objects.replaced_fields(place, old, new, self._region)
        elif not is_same(old, new, by_contents=True):
            runtime_error(happens_once(f"`{place}` is rebound", self._region))

    def _refuse(self, place: str, initial: object) -> NoReturn:
        runtime_error(
            f"`{place}` starts as {initial!r}, is read in the loop at {self._region.loc} and is rebound for the next "
            "iteration. Only a scalar or a tensor of static shape can be carried: start from one, such as "
            "pypto.zeros, and keep its type"
        )

    def _prepare_exit(self, place: str, value: Any) -> None:
        trace, region = self._trace, self._region
        sources = trace.liveness.sources(place, value)
        if not region.always_runs:
            sources += [x for x in trace.liveness.sources(place, self._header.values[place]) if x is not self._header]
        if carried := self._carried.get(place):
            if carried.may_have_missed_writes(value, self._first_number):
                trace.facts.add_aliasing(self._site)
            merged = carried.back_edge(value)
        else:
            paths = [UNBOUND if region.always_runs else self._initial[place], snapshot(value)]
            merged = Merge(trace, place, [region.parent or region, region]).of(paths)
        self._exits[place] = merged, sources, value

    def exit(self) -> None:
        """Binds the places to what they hold after the loop."""
        region = self._region
        for place, (merged, sources, last) in self._exits.items():
            value, first = resolve(merged), self._before[place]
            if is_flag(place):
                self._flags[place] = value
                continue
            if self._header.values[place] is UNBOUND and not region.always_runs:
                self._objects.note_may_be_missing(place, region)
            arrivals = [last] if region.always_runs else [last, first]
            self._objects.bind_merged(place, value, self._flags[flag_of(place)], arrivals, sources, region)
        self._header.values = {}  # the header lives on, and would keep old tensors in their alias sets


def _types(value: Any) -> list[PhiType | None]:
    return [phi_type(leaf) for leaf in leaves(value)]


def _can_share_phis(a: Any, b: Any) -> bool:
    first, second = ([FLOAT if kind == SCALAR else kind for kind in _types(value)] for value in (a, b))
    return first == second


def _is_unchanged(old: Any, new: Any) -> bool:
    """Whether a loop that starts from the leaf `old` and leaves `new` has nothing to carry."""
    if old is new:
        return True
    if isinstance(old, TensorObject) and isinstance(new, TensorObject):
        return new.contents.is_conversion_of(old.contents)
    if is_scalar(old) and is_scalar(new):
        return are_same(old, new)
    return isinstance(old, float) and is_same(old, new)
