"""The hooks that rewritten code calls. With ordinary values, each does what the Python it replaced would do."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from pypto.language.recorder import LoopWatcher, left_early
from pypto.language.regions import Region
from pypto.language.scalar import is_symbolic, to_expr
from pypto.language.state.branches import Branch
from pypto.language.state.forecast import Forecast
from pypto.language.state.loop_body import LoopBody
from pypto.language.state.merge import Merge
from pypto.language.state.objects import Objects
from pypto.language.state.phis import TensorSnapshot, resolve, snapshot
from pypto.language.state.places import UNBOUND, Mention, Places, is_absent, leaves
from pypto.language.state.trace import Trace, active


class PlainIf(NamedTuple):
    """An `if` statement whose test is known."""

    taken: bool

    def then(self) -> bool:
        return self.taken

    def otherwise(self) -> bool:
        return not self.taken

    def end(self) -> None:
        """Python's own bindings stand."""


class SymbolicIf:
    """An `if` statement on a run-time test. Both arms run, each from the same bindings."""

    def __init__(self, trace: Trace, test: object, names: Places, uses: Mention) -> None:
        self._trace, self._branch = trace, Branch(trace, to_expr(test))
        self._objects = Objects(trace, trace.site(trace.here()), uses, names, None)
        self._places = Places(names | self._objects.places)
        self._before = self._places.read()
        self._ends: list[dict[str, Any]] = []
        self._snapshots: list[dict[str, Any]] = []
        trace.checkpoints.append(self._objects.checkpoint)

    def then(self) -> bool:
        self._branch.open_arm()
        self._trace.arms.append(self._trace.site(self._branch.arms[-1].loc))
        return self._trace.arms[-1] not in self._trace.facts.skipped_arms

    def otherwise(self) -> bool:
        self._end_arm()
        self._places.bind(self._before)
        return self.then()

    def _end_arm(self) -> None:
        self._trace.require_innermost(self._branch.arms[-1])
        self._objects.check(self._branch.arms[-1])
        self._ends.append(self._places.read())
        self._snapshots.append({place: snapshot(value) for place, value in self._ends[-1].items()})
        self._branch.close_arm()
        self._trace.arms.pop()

    def end(self) -> None:
        self._end_arm()
        trace, branch, (then, otherwise) = self._trace, self._branch, self._ends
        arrivals = {x: [each[x] for each in self._snapshots] for x in then if then[x] is not otherwise[x]}
        has_tensors = any(isinstance(leaf, TensorSnapshot) for leaf in leaves(list(arrivals.values())))
        needs_node = has_tensors or not branch.speculate()
        merges = {place: Merge(trace, place, branch.arms, branch.condition) for place in arrivals}
        merged = {x: merges[x].of(each, 0 if otherwise[x] is self._before[x] else -1) for x, each in arrivals.items()}
        if needs_node:
            branch.finish()
        for place, phis in merged.items():
            value = resolve(phis)
            trace.note_merge(place, value, [x for end in self._ends for x in trace.sources(place, end[place])])
            for absence in (end[place] for end in self._ends if is_absent(end[place])):
                trace.note_may_be_absent(place, value, absence, branch.arms[0].loc)
            if merges[place].doubt:
                trace.note_doubt(place, value, merges[place].doubt)
            self._objects.note_copy(place, value, [end[place] for end in self._ends], branch.arms[0])
            self._places.bind({place: value})
        trace.checkpoints.remove(self._objects.checkpoint)
        # The function holds this object to its end, which would keep old tensors in their alias sets.
        del self._before, self._ends, self._snapshots, self._objects


def conditional(test: object, rebinds: Mention, uses: Mention) -> PlainIf | SymbolicIf:
    if trace := active():
        if is_symbolic(test):
            return SymbolicIf(trace, test, Places.named_in(rebinds), uses)
        trace.python_tests += 1
    return PlainIf(bool(test))


class ForStatement(LoopWatcher):
    """Each run-time loop that its iterable opens gets a `LoopBody`. A generator may open several."""

    def __init__(self, iterable: Iterable[Any], rebinds: Mention, uses: Mention) -> None:
        self._iterable, self._rebinds, self._uses, self._trace = iterable, rebinds, uses, active()
        self._outside = self._trace and self._trace.region
        self._bodies: dict[Region, LoopBody] = {}

    def __iter__(self) -> Iterator[Any]:
        iterator, watchers = iter(self._iterable), self._trace.watchers if self._trace else []
        forecast = Forecast(len(self._iterable[: sys.maxsize])) if isinstance(self._iterable, range) else None
        while True:
            watchers.append(self)
            try:
                item = next(iterator, UNBOUND)
            finally:
                watchers.pop()
            if item is UNBOUND:
                return
            if forecast:
                forecast.begin_iteration()
            yield item

    def continuing(self) -> None:
        if self._trace and self._trace.region is not self._outside:
            left_early(self._trace.region.loc)

    def at_header(self, body: Region) -> None:
        assert self._trace
        self._bodies[body] = LoopBody(self._trace, Places.named_in(self._rebinds), self._uses, body)

    def at_back_edge(self, body: Region) -> None:
        self._bodies[body].back_edge()

    def at_exit(self, body: Region) -> None:
        self._bodies.pop(body).exit()


def loading(name: str) -> str:
    """`x` becomes `read(loading("x"), x)`, so that the trace knows which name it was if the load fails."""
    if trace := active():
        trace.loading = name
    return name


def read(name: str, value: Any) -> Any:
    if trace := active():
        trace.loading = None
        trace.note_read(name, value)
    return value


def compared_with_none(value: Any, name: str) -> Any:
    """The left side of `is None`. `name` is empty if that is an item or an attribute."""
    if trace := active():
        trace.note_absence_test(name, value, None)
    return value


def negate(value: Any) -> Any:
    return ~value if is_symbolic(value) else not value


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    result = None
    statement = conditional(test, lambda: result, lambda: (then, otherwise))
    if statement.then():
        result = then()
    if statement.otherwise():
        result = otherwise()
    statement.end()
    return read("result", result)


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, second, lambda: 0 if is_symbolic(first) else first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, lambda: first, second)
