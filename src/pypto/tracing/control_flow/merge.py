"""Gives a place one value where two run-time paths meet: after a branch, and after a loop that may not have run."""

from __future__ import annotations

import numbers
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from pypto.language import tiles
from pypto.language.recording import note_extension
from pypto.language.regions import Region
from pypto.language.scalars import floats
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import SymbolicScalar, are_same, is_scalar, is_symbolic
from pypto.language.scalars.kinds import NumberProxy
from pypto.language.tensor.branches import describe
from pypto.language.tensor.contents import Contents, TensorObject
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.storage import Choice, Memory
from pypto.language.tensor.symmetric import ShmemTensor
from pypto.language.tensor.variable import Variable
from pypto.tracing.control_flow.phis import FloatPhi, Phi, ScalarPhi, TensorPhi, TensorSnapshot
from pypto.tracing.control_flow.places import copy_record, is_absent, items, map_leaves, rebuild, structure
from pypto.tracing.control_flow.stale import Conflict
from pypto.tracing.control_flow.trace import Trace
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.introspection import UNBOUND, attributes_of, has_fields
from pypto.tracing.sameness import is_same


class UndefinedTensors(weakref.WeakSet[Contents]):
    """The tensors at a loop's header that the program had not set before the loop. Their types decide nothing."""


class Merge:
    """Merges one place's values on the two paths that finish in `ends`. After a loop there is no `test`."""

    def __init__(self, trace: Trace, place: str, ends: Sequence[Region], test: SymbolicScalar | None = None) -> None:
        self._trace, self._place, self._ends, self._test = trace, place, ends, test
        self._condition = None if test is None else test.integer.readings(is_checked=False).ascend
        self._loc = ends[-1].loc

    def of(self, values: Sequence[Any], preferred: int = -1, is_part: bool = False) -> Any:
        """Returns one value for two snapshots, with a phi for each leaf that differs, or else a `Conflict`."""
        preferred = ~preferred if is_absent(values[preferred]) else preferred
        if any(value is UNKNOWN for value in values):
            return UNKNOWN
        are_present = not any(map(is_absent, values))
        if values[0] is not values[1] and are_present:
            values = [x.as_constant() if isinstance(x, NumberProxy) else x for x in values]
        if values[0] is not values[1]:
            self._guard(values)
        if are_present and has_fields(values[0]) and type(values[0]) is type(values[1]):
            return self._records(values[preferred], values[~preferred])
        if (are_present and not _are_alike(*values)) or (is_part and self._differ_in_being_none(values)):
            return Conflict(self._place, self._loc, map_leaves(_as_given, values[preferred]))
        if kept := structure(values[preferred]):
            nothing = [UNBOUND] * len(items(values[preferred]))
            columns = zip(*(items(x) if structure(x) == kept else nothing for x in values), strict=True)
            return rebuild(values[preferred], [self.of(column, preferred, is_part=True) for column in columns])
        arrivals = list(zip(self._ends, values, strict=True))
        if tensors := [(end, value) for end, value in arrivals if isinstance(value, TensorSnapshot)]:
            return self._tensors(tensors)
        if all(isinstance(value, ShmemTensor) for value in values) and values[0] is not values[1]:
            return values[preferred].chosen_at(self._loc)
        reals = [(end, value) for end, value in arrivals if floats.is_real(value)]
        for end, value in reals:
            with self._trace.inside(end):
                if not _is_in_scope(value, self._trace):
                    return value  # left over from an inner region, after which nothing reads the place
        if reals and all(is_scalar(value) for _, value in reals):
            return self._scalars(reals)
        if _vary([value for _, value in reals]):
            return self._floats(reals)
        return None if values[preferred] is UNBOUND and values[~preferred] is None else values[preferred]

    def _guard(self, values: Sequence[Any]) -> None:
        for value in values:
            if structure(value) or has_fields(value):
                self._trace.tracer.guard_contents(value)

    def _records(self, kept: Any, other: Any) -> Any:
        """Returns a copy of `kept` with a `Conflict` in each field in which `other` differs."""
        if kept is other:
            return kept
        if not (has_fields(kept) and type(kept) is type(other)):
            return Conflict(self._place, self._loc, kept)
        self._guard([kept, other])
        return copy_record(kept, {name: self._records(a, b) for name, a, b in differing_fields(kept, other)})

    def _differ_in_being_none(self, values: Sequence[Any]) -> bool:
        """Whether a part of a place may be None on one path alone. Only a whole place has a flag for that."""
        a, b = map(_as_given, values)
        is_optional = any(each is None or each in self._trace.optionals for each in (a, b))
        return is_optional and a is not b and a is not UNBOUND and b is not UNBOUND

    def _scalars(self, arrivals: list[tuple[Region, Any]]) -> Any:
        values = [value for _, value in arrivals]
        exprs = [SymbolicScalar(value).expr for value in values]
        if are_same(values[0], values[-1]) and (len(values) > 1 or not is_symbolic(values[0])):
            return values[-1]
        if self._test is not None and all(end.is_inlined for end in self._ends):
            return SymbolicScalar.tenary(self._test, values[0], values[-1]).at_run_time().like_result_of(*values)
        low, high = min(0, *(x.low for x in exprs)), max(0, *(x.high for x in exprs))
        return self._filled(ScalarPhi(self._trace, self._place, low, high), arrivals)

    def _floats(self, arrivals: list[tuple[Region, Any]]) -> Any:
        trace, values = self._trace, [value for _, value in arrivals]
        if self._condition is None or not all(end.is_inlined for end in self._ends):
            return self._filled(FloatPhi(trace, self._place), arrivals)
        note_extension("merged_float")
        is_taken = tiles.apply("ne", tiles.position(self._condition, (1,)), 0)
        chosen = tiles.apply("where", is_taken, *(SymbolicFloat.of(values[n]).tile() for n in (0, -1)))
        return SymbolicFloat(chosen).like_result_of(*values)

    def _tensors(self, arrivals: list[tuple[Region, TensorSnapshot]]) -> Any:
        first, last, trace = arrivals[0][1], arrivals[-1][1], self._trace
        if kept := self._needing_no_phi(first, last):
            return kept.tensor
        if self._condition is not None and _can_choose(first, last):
            choice = Choice.between(self._place, self._condition, first.storage, last.storage)
            chosen = trace.tracer.tensor(choice, last.tensor.contents.declared.format)
            marks = (each.tensor.contents.declared.zero_dim for each in (first, last))
            chosen.contents.declared.zero_dim = ZeroDim.shared_by(marks)
            chosen.contents.declared.is_torchs = any(x.tensor.contents.declared.is_torchs for x in (first, last))
            return chosen
        home = self._ends[-1].parent or trace.top
        if first.type is not None and first.type == last.type:
            return self._filled(TensorPhi(trace, self._place, home), arrivals)
        conflict = (
            f"`{self._place}` is {describe(first.type)} or {describe(last.type)}, depending on the path taken "
            f"at {self._loc}. Give it one static shape and dtype on every path"
        )
        unusable = Variable(self._place, trace, home)  # an error only if something reads it
        unusable.state = unusable.state._replace(is_written=True, conflict=conflict)
        return trace.tracer.tensor(unusable)

    def _needing_no_phi(self, first: TensorSnapshot, last: TensorSnapshot) -> TensorSnapshot | None:
        a, b, is_loop = first.tensor.contents, last.tensor.contents, self._condition is None
        if a is b or (is_loop and (first.type != last.type or first.type is None or b.shares_memory_with(a))):
            return last  # what a loop leaves with a new type is scratch, or a reshape of itself
        if first.type == last.type:
            return None
        if b.shares_memory_with(a):
            return last
        if a.shares_memory_with(b) or b in self._trace.state(UndefinedTensors):
            return first
        return last if a in self._trace.state(UndefinedTensors) else None

    def _filled(self, phi: Phi, arrivals: Sequence[tuple[Region, object]]) -> Phi:
        for end, leaf in arrivals:
            with self._trace.inside(end):
                phi.put(leaf)
        return phi


def _as_given(leaf: Any) -> Any:
    return leaf.tensor if isinstance(leaf, TensorSnapshot) else leaf


def _is_in_scope(number: Any, trace: Trace) -> bool:
    if isinstance(number, SymbolicFloat):
        return number.is_in_scope
    return not isinstance(number, SymbolicScalar) or trace.scalars.is_in_scope(number.expr)


def _vary(reals: Sequence[Any]) -> bool:
    """Whether the numbers that arrive by one path or by two need a phi."""
    if len(reals) == 2 and reals[0] is reals[1]:
        return False
    is_unknown = any(isinstance(each, SymbolicFloat) or is_symbolic(each) for each in reals)
    return is_unknown or len({repr(float(each)) for each in reals}) > 1


def differing_fields(a: object, b: object) -> Iterator[tuple[str, Any, Any]]:
    """Yields the name of each field in which two records differ, and its two values."""
    first, second = attributes_of(a), attributes_of(b)
    pairs = ((name, first.get(name, UNBOUND), second.get(name, UNBOUND)) for name in {**first, **second})
    return (each for each in pairs if not is_same(each[1], each[2], by_contents=True))


def _are_alike(a: object, b: object) -> bool:
    """Whether two values are of one kind, so that they need no `Conflict`."""
    if structure(a) or structure(b):
        return structure(a) == structure(b)
    kinds = [TensorSnapshot | TensorObject, SymbolicScalar | SymbolicFloat | numbers.Real, ShmemTensor]
    return any(isinstance(a, kind) and isinstance(b, kind) for kind in kinds) or is_same(a, b, by_contents=True)


def _can_choose(first: TensorSnapshot, last: TensorSnapshot) -> bool:
    """Whether two tensors are both memory that outlives the branch, alike enough to pick from at each use."""
    for each in (first, last):
        if not isinstance(each.storage, Memory | Choice) or (each.type and each.tensor.contents.is_local):
            return False
        if isinstance(each.storage, Memory) and not each.storage.is_live:
            return False
    return first.storage.dtype is last.storage.dtype and len(first.storage.shape) == len(last.storage.shape)
