"""The hooks that rewritten code calls. With ordinary values, each does what the Python it replaced would do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from pypto.frontend import carry, lessons
from pypto.frontend.bodies import Body, Names
from pypto.frontend.values import UNBOUND, Snapshot, freeze, leaves
from pypto.language import recorder
from pypto.language.branches import Branch
from pypto.language.recorder import LoopWatcher, Recorder, Region, left_early
from pypto.language.scalar import is_symbolic, to_expr

Mention = Callable[[], object]  # a lambda that mentions the names that a statement may rebind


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

    def __init__(self, recording: Recorder, test: object, mention: Mention) -> None:
        self._branch, self._names = Branch(recording, to_expr(test)), Names(mention)
        self._attempt = lessons.thread.attempt
        self._before = self._names.values()
        self._ends: list[dict[str, Any]] = []
        self._frozen: list[dict[str, Any]] = []

    def then(self) -> bool:
        self._branch.open_arm()
        self._attempt.arms.append(self._attempt.site(self._branch.arms[-1]))
        return self._attempt.arms[-1] not in self._attempt.lessons.skipped

    def otherwise(self) -> bool:
        self._end_arm()
        self._names.bind(self._before)
        return self.then()

    def _end_arm(self) -> None:
        self._branch.recorder.require_innermost(self._branch.arms[-1])
        self._ends.append(self._names.values())
        self._frozen.append({name: freeze(value) for name, value in self._ends[-1].items()})
        self._branch.close_arm()
        self._attempt.arms.pop()

    def end(self) -> None:
        self._end_arm()
        branch, (then, otherwise) = self._branch, self._ends
        arrivals = {x: [frozen[x] for frozen in self._frozen] for x in then if then[x] is not otherwise[x]}
        has_tensors = any(isinstance(leaf, Snapshot) for leaf in leaves(list(arrivals.values())))
        dissolved = not has_tensors and branch.dissolve()
        holders = {
            name: carry.Meeting(branch.recorder, name, branch.arms, branch.condition).merge(
                values, winner=0 if otherwise[name] is self._before[name] else -1
            )
            for name, values in arrivals.items()
        }
        if not dissolved:
            branch.finish()
        for name, held in holders.items():
            value = carry.resolve(held, branch.recorder)
            sources = [body for end in self._ends for body in self._attempt.sources(name, end[name])]
            self._attempt.note_merge(name, value, sources)
            self._names.bind({name: value})
        # Old values that stayed alive would be kept up to date for nothing.
        self._before, self._ends, self._frozen = {}, [], []


def conditional(test: object, mention: Mention) -> PlainIf | SymbolicIf:
    recording = recorder.active()
    return SymbolicIf(recording, test, mention) if recording and is_symbolic(test) else PlainIf(bool(test))


class Iteration(LoopWatcher):
    """A `for` statement. Each run-time loop that its iterable opens gets a `Body`; a generator may open several."""

    def __init__(self, iterable: Iterable[Any], mention: Mention) -> None:
        self._iterable, self._mention = iterable, mention
        self._recorder = recorder.current()
        self._outside = self._recorder.region
        self._bodies: dict[Region, Body] = {}

    def __iter__(self) -> Iterator[Any]:
        iterator = iter(self._iterable)
        while True:
            self._recorder.watchers.append(self)
            try:
                item = next(iterator, UNBOUND)
            finally:
                self._recorder.watchers.pop()
            if item is UNBOUND:
                return
            yield item

    def continuing(self) -> None:
        if self._recorder.region is not self._outside:
            left_early(self._recorder.region.loc)

    def entered(self, body: Region) -> None:
        self._bodies[body] = Body(self._recorder, Names(self._mention), body)

    def leaving(self, body: Region) -> None:
        self._bodies[body].end()

    def left(self, body: Region) -> None:
        self._bodies.pop(body).leave()


def read(name: str, value: Any) -> Any:
    attempt = lessons.thread.attempt
    for body in attempt.bodies:
        if body.at_top.get(name, UNBOUND) is value:
            body.note_read(name)
    for body in attempt.merged_from(name, value):
        body.need(name)
    return value


def negate(value: Any) -> Any:
    return ~value if is_symbolic(value) else not value


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    result = None
    statement = conditional(test, lambda: result)
    if statement.then():
        result = then()
    if statement.otherwise():
        result = otherwise()
    statement.end()
    return result


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, second, lambda: 0 if is_symbolic(first) else first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, lambda: first, second)
