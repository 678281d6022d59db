"""The hooks that rewritten code calls. With ordinary values, each does what the Python it replaced would do."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from pypto.error import runtime_error
from pypto.ir import expr as ex
from pypto.ir.dtype import BOOL
from pypto.language.floats import SymbolicFloat, is_run_time
from pypto.language.recorder import LoopWatcher, note_extension, warn
from pypto.language.regions import Region
from pypto.language.scalar import is_symbolic, to_expr
from pypto.language.state.branches import Branch
from pypto.language.state.contents import TensorObject
from pypto.language.state.forecast import Forecast
from pypto.language.state.loop_body import LoopBody
from pypto.language.state.merge import Merge
from pypto.language.state.objects import Objects
from pypto.language.state.phis import TensorSnapshot, resolve, snapshot
from pypto.language.state.places import UNBOUND, Mention, Places, is_absent, leaves
from pypto.language.state.trace import Trace, active

_CANNOT_LEAVE = "a run-time `break` or `return` cannot leave a loop over a generator that"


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
        self._trace, self._branch = trace, Branch(trace, to_expr(test != 0))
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


def as_condition(test: Any) -> Any:
    """A run-time float, or a tensor of one element, as a run-time 0 or 1. Anything else as it is."""
    if _is_one_element(test):
        return test.item() != 0
    return test != 0 if isinstance(test, SymbolicFloat) else test


def _is_one_element(value: Any) -> bool:
    kind = value.contents.tile_type() if isinstance(value, TensorObject) and active() else None
    return kind is not None and set(kind.shape) == {1} and not value.contents.is_placeholder


def conditional(test: object, rebinds: Mention, uses: Mention) -> PlainIf | SymbolicIf:
    if trace := active():
        if is_symbolic(test := as_condition(test)):
            return SymbolicIf(trace, test, Places.named_in(rebinds), uses)
        trace.python_tests += 1
    return PlainIf(bool(test))


class ForStatement(LoopWatcher):
    """Each run-time loop that its iterable opens gets a `LoopBody`. A generator may open several.

    `stop` mentions the flag that a `break` sets. The body tests it too, so an iteration after that does nothing.
    """

    def __init__(self, iterable: Iterable[Any], rebinds: Mention, uses: Mention, stop: Mention = lambda: ()) -> None:
        self._iterable, self._rebinds, self._uses, self._trace = iterable, rebinds, uses, active()
        self._outside = self._trace.region if self._trace else None
        self._bodies: dict[Region, LoopBody] = {}
        self._stop = Places.named_in(stop)

    @property
    def _stopped(self) -> Any:
        return next(iter(self._stop.read().values()), False)

    def __iter__(self) -> Iterator[Any]:
        iterator, watchers = iter(self._iterable), self._trace.watchers if self._trace else []
        forecast = Forecast(len(self._iterable[: sys.maxsize])) if isinstance(self._iterable, range) else None
        while self._stopped is not True or self._opened():  # a loop that is open must be resumed to be closed
            may_have_stopped, written = self._stopped is not False, self._trace and self._trace.last_write
            watchers.append(self)
            try:
                item = next(iterator, UNBOUND)
            finally:
                watchers.pop()
            if may_have_stopped and self._trace and self._trace.last_write != written:
                runtime_error(f"{_CANNOT_LEAVE} writes a tensor after its `yield`. Move that write into the loop")
            if item is UNBOUND:
                return
            if forecast:
                forecast.begin_iteration()
            arm = next((region for region in self._opened() if region.kind == "arm"), None)
            before = Places.named_in(self._rebinds).read() if arm else {}
            yield item
            if arm:
                self._report_rebinding(before, arm)

    def _opened(self) -> list[Region]:
        """The regions that the iterable is in the middle of."""
        return list(self._trace.region.outward(until=self._outside)) if self._trace else []

    def _report_rebinding(self, before: dict[str, Any], arm: Region) -> None:
        """The body ran inside a branch of a generator, which knows nothing of this function's names."""
        remedy = "Yield every item, and test it in the loop"
        for place, value in Places.named_in(self._rebinds).read().items():
            if value is not before[place] and place in self._stop:
                runtime_error(f"{_CANNOT_LEAVE} yields under the run-time branch at {arm.loc}. {remedy}")
            if value is not before[place]:
                warn(f"a loop over this `yield` rebinds `{place}` even if it is not reached. {remedy}", arm.loc)

    def jumping(self) -> None:
        """At a `break`, `continue` or `return`."""
        if self._trace and self._trace.region is not self._outside:
            remedy = "Put the remaining work under an `if`"
            note_extension("`break`, `continue` or `return` out of a run-time loop or branch", remedy)

    def at_header(self, body: Region) -> None:
        assert self._trace
        self._bodies[body] = LoopBody(self._trace, Places.named_in(self._rebinds), self._uses, body, self._stop)

    def at_back_edge(self, body: Region) -> None:
        if self._stopped is not False:
            body.stops = ex.maximum(body.stops, to_expr(self._stopped != 0))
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
    return value == 0 if is_symbolic(value := as_condition(value)) else not value


def fails(test: Any) -> Any:
    """The test of a `while`, negated, and a bool wherever it can be known."""
    failed = negate(test)
    return bool(failed) if is_symbolic(failed) and failed.expr.is_const else failed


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
    first, second = _as_scalars(first, second)
    return choose(first, second, lambda: 0 if is_symbolic(first) else first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    first, second = _as_scalars(first, second)
    return choose(first, lambda: first, second)


def _as_scalars(first: Any, second: Callable[[], Any]) -> tuple[Any, Callable[[], Any]]:
    """So that a comparison of tensors of one element can be merged with one of scalars."""

    def scalar(value: Any) -> Any:
        return value.item() if _is_one_element(value) and value.dtype is BOOL else value

    first = scalar(first)
    return first, (lambda: scalar(second())) if is_run_time(first) else second
