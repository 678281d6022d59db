"""The names of a rewritten function, at the top and at the end of one run-time loop's body."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pypto.error import runtime_error
from pypto.frontend import carry, lessons
from pypto.frontend.values import (
    UNBOUND,
    carried_as,
    content_of,
    each_leaf,
    freeze,
    is_absent,
    layout,
    leaves,
    same,
)
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr
from pypto.language.joins import changing_type
from pypto.language.recorder import Recorder, Region, warn
from pypto.language.scalar import is_symbolic
from pypto.language.storage import Memory
from pypto.language.symmetric import ShmemTensor
from pypto.language.tensor import Tensor
from pypto.language.variable import TileType


class Names:
    """Some variables of the rewritten function, reached through the cells of a lambda that mentions them."""

    def __init__(self, mention: Callable[[], object]) -> None:
        self._cells = dict(zip(mention.__code__.co_freevars, mention.__closure__ or (), strict=True))

    def values(self) -> dict[str, Any]:
        return {name: content_of(cell) for name, cell in self._cells.items()}

    def bind(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._cells[name].cell_contents = value
            if value is UNBOUND:
                del self._cells[name].cell_contents


@dataclass
class Change:
    """How a body leaves a name otherwise than it found it. That matters only if the value at the top is read."""

    sources: list[Body]  # of the value at the end
    varying: set[int] = field(default_factory=set)
    seed: Any = None


@dataclass(frozen=True)
class Blank:
    """In a seed, a run-time value that the program has not defined yet."""

    kind: TileType | None  # None for a scalar


def _kinds(value: Any) -> list[TileType | str | None]:
    return [carried_as(leaf) for leaf in leaves(value)]


def _seed_for(value: Any) -> Any:
    """What a name that ends the body as `value` can start as. None if it holds nothing to carry, or names memory."""
    tensors = [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]
    if not any(_kinds(value)) or any(isinstance(x.contents(), Memory) or not x.static_type() for x in tensors):
        return None
    return each_leaf(
        lambda x: Blank(x.static_type()) if isinstance(x, Tensor) else Blank(None) if is_symbolic(x) else x, value
    )


def _sprout(leaf: object) -> object:
    if not isinstance(leaf, Blank):
        return leaf
    return Tensor(leaf.kind.shape, leaf.kind.dtype) if leaf.kind else 0


class Body:
    """Carries the names that earlier traces asked for, and notes any other that turns out to need it."""

    def __init__(self, recorder: Recorder, names: Names, region: Region) -> None:
        self._recorder, self._names, self._region = recorder, names, region
        self._attempt = lessons.thread.attempt
        self.site = self._attempt.site(region)
        self._read: set[str] = set()  # the names whose value at the top was itself read
        self._needed: set[str] = set()  # and those too whose value was read after a merge
        self._changes: dict[str, Change] = {}
        self._before: dict[str, Any] = {}
        self._carried: dict[str, carry.Carried] = {}
        self._holders: dict[str, tuple[Any, list[Body]]] = {}
        for name, value in names.values().items():
            self._begin(name, value)
        if self.site in self._attempt.lessons.aliasing and recorder.census:
            carry.relate(list(recorder.census.values()))
        self.at_top = names.values()
        self._kinds = {name: _kinds(value) for name, value in self.at_top.items()}
        self._began, self._born = next(recorder.clock), Tensor().id
        self._attempt.bodies.append(self)

    @functools.cached_property
    def _generation(self) -> Expr:
        count = self._recorder.get(self._attempt.iterations) + 1
        self._recorder.emit(ir.Set(self._attempt.iterations, count))
        return count

    def _begin(self, name: str, value: Any) -> None:
        known, key = self._attempt.lessons, (self.site, name)
        start = value
        with self._recorder.inside(self._region.parent or self._region):
            if key in known.seeds and _kinds(seed := each_leaf(_sprout, known.seeds[key])) != _kinds(value):
                start = seed
            self._before[name] = freeze(start)
        top = start
        if varying := known.varying.get(key):
            frozen = self._before.pop(name)
            self._carried[name] = carry.Carried(self._recorder, name, self._region, frozen, varying, self._generation)
            top = self._carried[name].at_top
        if start is not value:
            self._attempt.seeded |= {leaf.id for leaf in leaves(top) if isinstance(leaf, Tensor)}
        if top is not value:
            self._attempt.note_merge(name, top, self._attempt.sources(name, value))
            self._names.bind({name: top})

    def lacking(self, unbound: str | None) -> list[str]:
        """The names that had no value at the top, and were read."""
        return [x for x, value in self.at_top.items() if is_absent(value) and (x == unbound or x in self._read)]

    def note_read(self, name: str) -> None:
        self._read.add(name)
        self.need(name)

    def need(self, name: str) -> None:
        """Something reads what the name held at the top. That may be found out after the loop has ended."""
        if name not in self._needed:
            self._needed.add(name)
            self._learn(name)

    def _learn(self, name: str) -> None:
        if not (change := self._changes.pop(name, None)):
            return
        known, key = self._attempt.lessons, (self.site, name)
        if change.varying:
            known.varying[key] = known.varying.get(key, frozenset()) | change.varying
        if change.seed is not None:
            known.seeds.setdefault(key, change.seed)
        for body in change.sources:
            body.need(name)

    def end(self) -> None:
        ends = {name: x for name, x in self._names.values().items() if x is not UNBOUND and x is not self.at_top[name]}
        if self._region.replayed and (ends or self._carried):
            runtime_error(
                f"the loop at {self._region.loc} rebinds `{next(iter(ends | self._carried))}`, and calls a function "
                "without source that branches with pypto.cond. Put that call in a `pypto.loop(1)` of its own"
            )
        for name, value in ends.items():
            self._changes[name] = self._compare(name, self.at_top[name], value)
            if name in self._needed or (self.site, name) in self._attempt.lessons.wanted:
                self._learn(name)
        for name in self.at_top:
            if name in ends or name in self._carried:
                self._hand_on(name, ends.get(name, self.at_top[name]))
        self._attempt.bodies.remove(self)

    def _compare(self, name: str, old: Any, new: Any) -> Change:
        change = Change(self._attempt.sources(name, new))
        if is_absent(old):
            if name in self._read and any(isinstance(x, Tensor | ShmemTensor) or is_symbolic(x) for x in leaves(new)):
                self._refuse(name, old)
            change.seed = _seed_for(new)
            change.varying = {number for number, leaf in enumerate(leaves(change.seed)) if isinstance(leaf, Blank)}
            return change
        if layout(old) != layout(new):
            if name in self._read:
                self._object_to(name, old, None if layout(old) else self._kinds[name][0], new)
            return change
        for number, (a, kind, b) in enumerate(zip(leaves(old), self._kinds[name], leaves(new), strict=False)):
            if same(a, b):
                continue
            if kind and kind == carried_as(b):
                change.varying.add(number)
            elif name in self._read:
                self._object_to(name, a, kind, b)
        return change

    def _object_to(self, name: str, old: Any, kind: object, new: Any) -> None:
        """The next iteration reads the name, and this leaf of it cannot be carried."""
        if isinstance(old, Tensor) and not old.is_inherited_by(self._region, self._began):
            return
        if kind and carried_as(new):
            runtime_error(changing_type(name, kind, carried_as(new), self._region))
        if any(isinstance(each, Tensor | ShmemTensor) for each in (old, new)) or is_symbolic(new):
            self._refuse(name, old)
        if isinstance(old, float) or isinstance(new, float):
            warn(f"`{name}` is a float, which cannot vary at run time: every iteration reads {old}", self._region.loc)

    def _refuse(self, name: str, start: object) -> None:
        runtime_error(
            f"`{name}` starts as {start!r}, is read in the loop at {self._region.loc} and is rebound for the next "
            "iteration. Only a scalar or a tensor of static shape can be carried: start from one, and keep its type"
        )

    def _hand_on(self, name: str, value: Any) -> None:
        sources = self._attempt.sources(name, value)
        if not self._region.always_runs:
            sources += [body for body in self._attempt.sources(name, self.at_top[name]) if body is not self]
        if carried := self._carried.get(name):
            if carried.may_have_missed_writes(value, self._born):
                self._attempt.lessons.aliasing.add(self.site)
            holders = carried.hand_on(value)
        else:
            meeting = carry.Meeting(self._recorder, name, [self._region.parent or self._region, self._region])
            holders = meeting.merge([UNBOUND if self._region.always_runs else self._before[name], freeze(value)])
        self._holders[name] = holders, sources

    def leave(self) -> None:
        """Binds the names to what they hold after the loop."""
        for name, (holders, sources) in self._holders.items():
            value = carry.resolve(holders, self._recorder)
            self._attempt.note_merge(name, value, sources)
            self._names.bind({name: value})
        # Old values that stayed alive would be kept up to date for nothing.
        self.at_top, self._before, self._carried, self._holders = {}, {}, {}, {}
