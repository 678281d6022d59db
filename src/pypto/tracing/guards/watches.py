"""Tests the thousand guards of a model at once, by comparing words of CPython's memory with a snapshot.

Most guards read an entry of a dictionary, and up to Python 3.13 a dictionary has a version that every change raises.
Others read a field of a cell, of a function, or an object's class. While those words are as they were when the guards
last held, the guards hold. Otherwise they are tested one by one, so a watch changes only the cost of a call.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import operator
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pypto.runtime.torch_internals import MODULE_TABLES
from pypto.tracing.guards.assumptions import Guard, Guards
from pypto.tracing.guards.reads import is_empty
from pypto.tracing.introspection import UNBOUND, class_member

_WORD = ctypes.sizeof(ctypes.c_ssize_t)
_FEW = 64  # guards, which are quicker one by one
_PATIENCE = 4  # calls in a row that find a word changed, after which it is no longer watched

Word = tuple[object, int]  # an object, and an offset into it


def _word(owner: object, offset: int) -> int:
    return ctypes.c_ssize_t.from_address(id(owner) + offset).value


@functools.cache
def _version_offset() -> int | None:
    """Returns where a dictionary keeps its version, if every way of changing an entry is seen to raise it."""
    holder, ordered = type("Holder", (), {})(), collections.OrderedDict(key=0)
    holder.key, offsets = 0, set(range(0, dict.__basicsize__, _WORD))

    def assign(value: int) -> None:
        holder.key = value  # for which Python has a quicker way, once it has run a few times

    changes: list[tuple[Any, Any]] = [(vars(holder), assign), (vars(holder), functools.partial(setattr, holder, "key"))]
    changes += [(x, functools.partial(operator.setitem, x, "key")) for x in (vars(holder), ordered, {"key": 0})]
    for table, change in changes:
        for value in range(1, 40):
            before = {offset: _word(table, offset) for offset in offsets}
            change(value)
            offsets = {offset for offset in offsets if _word(table, offset) > before[offset]}
    return offsets.pop() if len(offsets) == 1 else None


def _versions(*tables: object) -> list[Word] | None:
    offset = _version_offset()
    are_plain = all(type(each) in (dict, collections.OrderedDict) for each in tables)
    return [(each, offset) for each in tables] if offset and are_plain else None


def _field(owner: object, value: object) -> list[Word] | None:
    """Returns the word in which an object points at `value`."""
    offsets = [x for x in range(0, type(owner).__basicsize__, _WORD) if _word(owner, x) == id(value)]
    return [(owner, offsets[0])] if len(offsets) == 1 else None


def _class_tables(kind: type) -> list[object]:
    return [gc.get_referents(vars(each))[0] for each in kind.__mro__[:-1]]


def _words_of_attribute(owner: Any, name: str, value: object) -> list[Word] | None:
    if isinstance(owner, types.CellType | types.FunctionType):
        return _field(owner, value)
    if isinstance(owner, type):
        member, of_metaclass = class_member(owner, name), class_member(type(owner), name)
        is_hidden = hasattr(type(of_metaclass), "__set__") if member is not UNBOUND else of_metaclass is not UNBOUND
        is_plain = member is value and not is_hidden
        return _versions(*_class_tables(owner)) if is_plain and not hasattr(type(owner), "__getattr__") else None
    if (
        class_member(type(owner), name) is value
        and class_member(type(owner), "__getattr__") is torch.nn.Module.__getattr__
    ):
        tables = _versions(vars(owner), *(vars(owner)[x] for x in MODULE_TABLES), *_class_tables(type(owner)))
        return tables and (kind := _field(owner, type(owner))) and tables + kind
    return None


def _words_of(guard: Guard) -> list[Word] | None:
    """Returns words of which one must change before a guard can fail, or None if there are no such."""
    if not isinstance(read := guard.read, functools.partial):
        return None
    function, keys = read.func, read.args[1:]
    owner: Any = read.args[0] if read.args else None
    if function in (dict.get, operator.getitem, operator.contains):
        return _versions(owner)
    if function is is_empty:
        return _versions(owner, owner[keys[0]])
    if function is functools.reduce and owner is operator.getitem:
        (table, _), attributes = keys
        return _versions(attributes, attributes[table])
    if function is type:
        return _field(owner, guard.value)
    return _words_of_attribute(owner, keys[0], guard.value) if function is getattr else None


class _Snapshot(NamedTuple):
    """The words that vouch for `calm`, as they were when those guards held. `restless` are tested one by one."""

    calm: Sequence[Guard]
    restless: Guards
    memory: Any  # a view from the first word to the last
    positions: Any
    contents: bytes
    owners: Sequence[object]  # which keeps the words in place

    @classmethod
    def of(cls, calm: Sequence[Guard], restless: Guards, words: Sequence[Word]) -> _Snapshot:
        addresses = np.array(sorted({*map(_address, words), id(_Snapshot) + _WORD}), np.intp)  # so that there is one
        positions = (addresses - addresses[0]) // _WORD
        span: Any = (ctypes.c_char * (_WORD * int(positions[-1] + 1))).from_address(int(addresses[0]))
        memory = np.frombuffer(span, np.intp)
        return cls(calm, restless, memory, positions, memory.take(positions).tobytes(), [x for x, _ in words])

    def changed(self) -> set[int]:
        """Returns the addresses of the words that now differ."""
        differs = self.memory.take(self.positions) != np.frombuffer(self.contents, np.intp)
        return {self.memory.ctypes.data + _WORD * int(each) for each in self.positions[differs]}


def _address(word: Word) -> int:
    return id(word[0]) + word[1]


class Watch:
    """Tests those of some guards that words can vouch for. `others` are the rest."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        guards = list(guards)
        found = [(guard, len(guards) > _FEW and _words_of(guard)) for guard in guards]
        self.others, watched = [x for x, words in found if not words], [x for x, words in found if words]
        self.is_empty, self._misses = not watched, 0
        self._snapshot = _Snapshot.of(watched, Guards([]), [])._replace(contents=bytes(_WORD))  # which differs

    def holds(self) -> bool:
        _, restless, memory, positions, contents, _ = snapshot = self._snapshot
        if memory.take(positions).tobytes() != contents:
            return self._test_each(snapshot)
        self._misses = 0
        return restless.hold()

    def _test_each(self, old: _Snapshot) -> bool:
        """Tests the guards themselves, and if they hold takes a new snapshot."""
        if not (Guards(old.calm).hold() and old.restless.hold()):
            return False
        self._misses += 1
        changed = old.changed() if self._misses >= _PATIENCE else set()
        calm, restless, watched = [], [*old.restless], list[Word]()
        for guard in old.calm:
            if (words := _words_of(guard)) and changed.isdisjoint(map(_address, words)):
                calm.append(guard)
                watched += words
            else:
                restless.append(guard)
        new = _Snapshot.of(calm, Guards(restless), watched)
        if Guards(calm).hold():  # another thread may have come between
            self._snapshot = new
        return True
