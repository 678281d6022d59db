"""Tests the thousand guards of a model at once, by comparing words of CPython's memory with a snapshot.

Most guards read an entry of a dictionary, and up to Python 3.13 a dictionary has a version that every change raises.
Others read a field of a cell, of a function, or an object's class. While those words are as they were when the guards
last held, the guards hold. Otherwise they are tested one by one, so a watch changes only the cost of a call. The words
of a model's weights vouch in the same way for what their readers found.
"""

from __future__ import annotations

import collections
import functools
import gc
import operator
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from pypto.runtime import routing, tensor_readers
from pypto.runtime.tensor_readers import Reader, recaller, word_at
from pypto.runtime.torch_internals import MODULE_TABLES
from pypto.tracing.guards.guard import Guard, Guards
from pypto.tracing.guards.hidden_arguments import Held, Read
from pypto.tracing.guards.reads import is_empty
from pypto.tracing.introspection import UNBOUND, class_member

_WORD = 8
_FEW = 64  # guards, which are quicker one by one
_PATIENCE = 4  # calls in a row that find a word changed, after which it is no longer watched
_FIELDS = {(types.CellType, "cell_contents"), *((types.FunctionType, f"__{x}__") for x in ("code", "defaults", "name"))}

Word = tuple[object, int]  # an object, and an offset into it


def _word(owner: object, offset: int) -> int:
    return word_at(id(owner) + offset)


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
    """Returns the words in which an object points at `value`."""
    offsets = [x for x in range(0, type(owner).__basicsize__, _WORD) if _word(owner, x) == id(value)]
    return [(owner, offset) for offset in offsets] or None


def _class_tables(kind: type) -> list[object]:
    return [gc.get_referents(vars(each))[0] for each in kind.__mro__[:-1]]


def _words_of_attribute(owner: Any, name: str, value: object) -> list[Word] | None:
    if (type(owner), name) in _FIELDS or (isinstance(owner, type) and name == "__name__"):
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


def _words_of(read: Read, value: object) -> list[Word] | None:
    """Returns words of which one must change before a read gives another value, or None if there are no such."""
    if not isinstance(read, functools.partial):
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
        return _field(owner, value)
    return _words_of_attribute(owner, keys[0], value) if function is getattr else None


def _address(word: Word) -> int:
    return id(word[0]) + word[1]


def _never(_: object) -> tuple[Any, ...]:
    return ()


class _Snapshot(NamedTuple):
    """The words that vouch for `calm`, as they were when those guards held. `restless` are tested one by one."""

    calm: Sequence[Guard]
    restless: Guards | None = None
    is_unchanged: Reader = _never
    words: Sequence[tuple[Word, int]] = ()  # which keeps their objects alive


class Watch:
    """Tests those of some guards that words can vouch for. `others` are the rest."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        guards = list(guards)
        is_wanted = len(guards) > _FEW and routing.compiles_for_host()
        found = [(guard, is_wanted and _words_of(guard.read, guard.value)) for guard in guards]
        self.others, watched = [x for x, words in found if not words], [x for x, words in found if words]
        self.is_empty, self._snapshot, self._misses = not watched, _Snapshot(watched), 0

    def holds(self) -> bool:
        if not (snapshot := self._snapshot).is_unchanged(None):
            return self._test_each(snapshot)
        self._misses = 0
        return snapshot.restless is None or snapshot.restless.hold()

    def _test_each(self, old: _Snapshot) -> bool:
        """Tests the guards themselves, and if they hold takes a new snapshot."""
        if not Guards([*old.calm, *(old.restless or ())]).hold():
            return False
        self._misses += 1
        changed = {_address(x) for x, value in old.words if _word(*x) != value} if self._misses >= _PATIENCE else set()
        calm, restless, watched = [], [*(old.restless or ())], dict[int, Word]()
        for guard in old.calm:
            if (words := _words_of(guard.read, guard.value)) and changed.isdisjoint(map(_address, words)):
                calm.append(guard)
                watched |= {_address(each): each for each in words}
            else:
                restless.append(guard)
        is_unchanged, values = recaller(sorted(watched), [True]), [(x, _word(*x)) for x in watched.values()]
        if Guards(calm).hold():  # another thread may have come between
            self._snapshot = _Snapshot(calm, Guards(restless) if restless else None, is_unchanged, values)
        return True


class FetchMemo:
    """What a launcher last found of its hidden arguments: the tensors, which it does not keep alive, and their places.

    `recall` gives that again for as long as the reads would give those tensors, and their readers those places.
    """

    def __init__(self, reads: Sequence[Sequence[Read]]) -> None:
        self._reads, self._misses = reads, 0
        self.recall: Reader = _never

    def remember(self, tensors: Sequence[torch.Tensor], *places: object) -> None:
        self._misses += 1
        if self._misses > _PATIENCE and self._misses.bit_count() > 1:  # some tensor is new in most calls
            return
        pairs = [(read, x) for reads, x in zip(self._reads, tensors, strict=True) for read in reads]
        outer = [[] if isinstance(read, Held) else _words_of(read, tensor) for read, tensor in pairs]
        inner = [*map(tensor_readers.words_of, tensors)]
        if None in outer or None in inner:
            return
        words = [word for each in outer for word in each or ()]
        addresses = [*sorted({*map(_address, words)}), *(address for each in inner for address in each or ())]
        recall = functools.partial(recaller(addresses, [*tensors, *places]))
        vars(recall)["kept"] = words, places, [tensor for read, tensor in pairs if isinstance(read, Held)]
        if all(read() is tensor for read, tensor in pairs):  # another thread may have come between
            self.recall = recall
