"""The hooks that rewritten code calls. With ordinary values, each does what the Python it replaced would do."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pypto.error import runtime_error
from pypto.frontend import carry
from pypto.frontend.carry import UNBOUND
from pypto.ir.location import Location
from pypto.language import recorder
from pypto.language.branches import Branch
from pypto.language.recorder import LoopWatcher, Region, left_early, warn
from pypto.language.scalar import is_symbolic, to_expr
from pypto.language.tensor import Tensor

# For a loop and a name: which leaves of its value are read in one iteration after changing in the one before.
Carries = dict[tuple[Location, str], frozenset[int]]


class _Trace(threading.local):
    def __init__(self) -> None:
        self.carries: Carries = {}
        self.loops: list[Iteration] = []


trace = _Trace()


class Names:
    """Some variables of the rewritten function, reached through the cells of a lambda that mentions them."""

    def __init__(self, mention: Any) -> None:
        self._cells = dict(zip(mention.__code__.co_freevars, mention.__closure__ or (), strict=True))

    def values(self) -> dict[str, Any]:
        return {name: self._value(cell) for name, cell in self._cells.items()}

    @staticmethod
    def _value(cell: Any) -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return UNBOUND

    def bind(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._cells[name].cell_contents = value
            if value is UNBOUND:
                del self._cells[name].cell_contents


class Conditional:
    """An `if` statement. On a symbolic test both arms run, each from the same bindings."""

    def __init__(self, test: object, mention: Any) -> None:
        recording = recorder.active()
        self._branch = Branch(recording, to_expr(test)) if recording and is_symbolic(test) else None
        self._taken = self._branch is None and bool(test)
        if self._branch:
            self._names = Names(mention)
            self._before = self._names.values()
            self._ends: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def then(self) -> bool:
        if self._branch:
            self._branch.open_arm()
        return self._taken or self._branch is not None

    def otherwise(self) -> bool:
        if self._branch:
            self._end_arm(self._branch)
            self._names.bind(self._before)
            self._branch.open_arm()
        return not self._taken

    def _end_arm(self, branch: Branch) -> None:
        branch.recorder.require_innermost(branch.arms[-1])
        values = self._names.values()
        self._ends.append((values, {name: carry.freeze(value) for name, value in values.items()}))
        branch.close_arm()

    def end(self) -> None:
        if not (branch := self._branch):
            return
        self._end_arm(branch)
        (then, frozen_then), (otherwise, frozen_otherwise) = self._ends
        dissolved = branch.dissolve()
        for name in then:
            if then[name] is not otherwise[name]:
                _passed_through(name, [then[name], otherwise[name]])
        merged = {
            name: carry.Meeting(branch.recorder, name, branch.arms, branch.condition).merge(
                [frozen_then[name], frozen_otherwise[name]]
            )
            for name in then
            if then[name] is not otherwise[name]
        }
        if not dissolved:
            branch.finish()
        self._names.bind({name: carry.resolve(value, branch.recorder) for name, value in merged.items()})
        del self._before, self._ends  # old values that stay alive would be kept up to date for nothing


class Iteration(LoopWatcher):
    """A `for` statement. If what it iterates over records a loop, this carries the names round and out of it.

    A name is taken not to be carried until a body has been seen to need that. The kernel is then traced again.
    """

    def __init__(self, iterable: Iterable[Any], mention: Any) -> None:
        self._iterable, self._names = iterable, Names(mention)
        self._recorder = recorder.current()
        self._body: Region | None = None
        self.at_top: dict[str, Any] = {}
        self.inherited: set[str] = set()  # the names whose value at the top of the body was read
        self.kept: set[str] = set()  # those that still have that value on some path

    def __iter__(self) -> Iterator[Any]:
        iterator, outside = iter(self._iterable), self._recorder.region
        while True:
            self._recorder.watchers.append(self)
            try:
                item = next(iterator, UNBOUND)
            finally:
                self._recorder.watchers.pop()
            if item is UNBOUND:
                return
            region = self._recorder.region
            self._body = region if region is not outside and region.kind != "arm" else None
            yield item

    def continuing(self) -> None:
        if self._body:
            left_early(self._body.loc)

    def entered(self, body: Region) -> None:
        with self._recorder.inside(body.parent or body):
            values = self._names.values()
            self._before = {name: carry.freeze(value) for name, value in values.items()}
        self._carried = {
            name: carry.Carried(self._recorder, name, body, value, varying)
            for name, value in self._before.items()
            if (varying := trace.carries.get((body.loc, name)))
        }
        for name, each in self._carried.items():
            _passed_through(name, [values[name]])
            del self._before[name]
            self._names.bind({name: each.at_top})
        self.at_top, self.inherited, self.kept = self._names.values(), set(), set()
        self._began = next(self._recorder.clock)
        trace.loops.append(self)

    def leaving(self, body: Region) -> None:
        trace.loops.remove(self)
        self._merged = {}
        for name, value in self._names.values().items():
            if name in self.inherited | self.kept and value is not UNBOUND:
                self._note_changes(name, self.at_top[name], value, body)
            if name in self._carried and value is not UNBOUND:
                self._carried[name].hand_on(value)
                self._merged[name] = self._carried[name].holders
            elif value is not self.at_top[name] and value is not UNBOUND:
                before = UNBOUND if body.always_runs else self._before[name]
                _passed_through(name, [] if body.always_runs else [self.at_top[name]])
                meeting = carry.Meeting(self._recorder, name, [body.parent or body, body])
                self._merged[name] = meeting.merge([before, carry.freeze(value)])

    def _note_changes(self, name: str, old: Any, new: Any, body: Region) -> None:
        olds, news = carry.leaves(old), carry.leaves(new)
        if len(olds) != len(news):
            olds, news = [old], [new]
        for number, (a, b) in enumerate(zip(olds, news, strict=True)):
            was_read = name in self.inherited and not (isinstance(a, Tensor) and a.last_use < self._began)
            if carry.same(a, b) or not (was_read or carry.can_carry(a, b)):
                continue
            if carry.can_carry(a, a):
                trace.carries[body.loc, name] = trace.carries.get((body.loc, name), frozenset()) | {number}
            elif isinstance(a, Tensor) or isinstance(b, Tensor) or is_symbolic(b):
                runtime_error(
                    f"`{name}` is read in the loop at {body.loc} and rebound for the next iteration, but it starts as "
                    f"{a!r}. Only a scalar or a tensor of static shape can be carried: start from one of those"
                )
            elif isinstance(a, float):
                warn(f"`{name}` is a float, which cannot vary at run time: every iteration reads {a}", body.loc)

    def left(self, body: Region) -> None:
        self._names.bind({name: carry.resolve(value, self._recorder) for name, value in self._merged.items()})
        del self._before, self._carried, self._merged
        self.at_top = {}


def read(name: str, value: Any) -> Any:
    for loop in trace.loops:
        if loop.at_top.get(name, UNBOUND) is value:
            loop.inherited.add(name)
    return value


def _passed_through(name: str, values: list[Any]) -> None:
    """The values live on in a merged one, so the loops around must hand them on as if they had been read."""
    for loop in trace.loops:
        if any(loop.at_top.get(name, UNBOUND) is value is not UNBOUND for value in values):
            loop.kept.add(name)


def negate(value: Any) -> Any:
    return ~value if is_symbolic(value) else not value


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    result = None
    conditional = Conditional(test, lambda: result)
    if conditional.then():
        result = then()
    if conditional.otherwise():
        result = otherwise()
    conditional.end()
    return result


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, second, lambda: 0 if is_symbolic(first) else first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, lambda: first, second)
