"""The Python objects that some code can reach: from its roots, through containers, and by the attributes it names."""

from __future__ import annotations

import collections
import dis
import functools
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from pypto.tracing.control_flow.places import Name
from pypto.tracing.introspection import class_member, is_atom, is_plain, is_users, members_of

PRIVATE = "_pypto_"  # begins each name that the rewrite adds
CELL = "nonlocal "  # begins the path of a closure's cell
KEEPERS = ("append", "appendleft", "add")  # methods that look neither into their owner nor into their argument

_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_UNASKED = ("__eq__", "__hash__", "__repr__")  # seldom called, and in a dataclass they name every field
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_HOLDING_ITEMS = ("_modules", "data", "maps", "queue")  # in a ModuleList, a UserDict, a ChainMap and a Queue
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]


class CodeNames(NamedTuple):
    globals: frozenset[str]  # that it loads
    attributes: frozenset[str]  # that it may name: all its names, and its strings
    strings: frozenset[str]  # that it loads, so not its docstring


_code_names: weakref.WeakKeyDictionary[types.CodeType, CodeNames] = weakref.WeakKeyDictionary()


def names_in(code: types.CodeType) -> CodeNames:
    if code not in _code_names:
        # From the raw instructions: `dis` takes longer over a long kernel than tracing it does.
        loaded, constants, argument, raw = set(), list[object](), 0, code.co_code
        for opcode, byte in zip(raw[::2], raw[1::2], strict=True):
            argument = argument << 8 | byte
            if opcode == _LOAD_GLOBAL:
                loaded.add(code.co_names[argument >> 1])
            elif opcode in dis.hasconst:
                constants += found if isinstance(found := code.co_consts[argument], tuple | frozenset) else [found]
            if opcode != dis.EXTENDED_ARG:
                argument = 0
        strings = {x for x in constants if isinstance(x, str)}
        named = {*code.co_names, *strings}
        for inner in (names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)):
            loaded, named, strings = loaded | inner.globals, named | inner.attributes, strings | inner.strings
        _code_names[code] = CodeNames(frozenset(loaded), frozenset(named), frozenset(strings))
    return _code_names[code]


@functools.lru_cache(maxsize=256)
def names_read_in(code: types.CodeType) -> frozenset[object]:
    """Returns the variables and attributes that some code loads, other than only to add to what they hold."""
    steps = [*dis.get_instructions(code)]
    loads = (a for a, b in itertools.pairwise(steps) if a.opname.startswith("LOAD_") and b.argval not in KEEPERS)
    found = (names_read_in(x.argval) if isinstance(x.argval, types.CodeType) else {x.argval} for x in loads)
    return frozenset().union(*found)


class Reach:
    """The objects that `roots` lead to, each under a path such as `state.sums[0]`, which is the same in every trace."""

    def __init__(
        self, roots: Mapping[str, object], names: frozenset[str] = frozenset(), skipped: Set[int] = frozenset()
    ) -> None:
        self.names = {*_HOLDING_ITEMS, *names}
        self.strings: set[str] = {x for x in roots.values() if type(x) is str}  # that the code is given, or has
        self.objects: dict[str, Any] = {}  # each after the one that it was reached from
        self.seen: set[int] = set()
        self.left_out: set[int] = set()  # those of `skipped` that it came to
        self._skipped, self._parents = skipped, collections.defaultdict[int, list[int]](list)
        self._namespaces: list[tuple[str, object, dict[str, Any]]] = []  # each with its members that are not named yet
        self._pending = collections.deque(roots.items())
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for path, owner, held in self._namespaces:  # again and again, since each function brings more names
                if named := self.names.intersection(held):
                    self._pending += self._unseen(owner, [(f"{path}.{x}", held.pop(x)) for x in sorted(named)])

    def leading_to(self, ids: Iterable[int]) -> set[int]:
        """Returns these ids, and those of all objects from which one of them can be reached."""
        found, pending = set[int](), list(ids)
        while pending:
            if (each := pending.pop()) not in found:
                found.add(each)
                pending += self._parents.get(each, ())
        return found

    def _unseen(self, parent: object, children: Iterable[tuple[str, object]]) -> list[tuple[str, object]]:
        children = list(children)
        self.strings.update(x for _, x in children if type(x) is str)
        objects = [(path, x) for path, x in children if not is_atom(type(x))]
        for _, child in objects:
            self._parents[id(child)].append(id(parent))
        return [(path, x) for path, x in objects if id(x) not in self.seen]

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if is_atom(kind) or id(value) in self.seen:
            return
        if id(value) in self._skipped:
            self.left_out.add(id(value))
            return
        self.seen.add(id(value))
        if issubclass(kind, types.FunctionType | types.ModuleType | type) and not is_users(value):
            if kind is types.FunctionType and "__wrapped__" in vars(value):
                self._pending += self._unseen(value, [(path, value.__wrapped__)])
            return
        while path in self.objects:  # two functions may have one name
            path += "'"
        self.objects[path] = value
        self._pending += self._unseen(value, self._children(path, value))
        if kind not in (list, tuple, dict, types.CellType, types.FunctionType, *_WRAPPERS) and (
            held := members_of(value)
        ):
            self._namespaces.append((path, value, dict(held)))
            self._pending += self._unseen(value, [(f"{path}.{name}", held[name]) for name in _unnamed(value, held)])

    def _children(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        kind = type(value)
        if issubclass(kind, dict) and not all(map(is_atom, set(map(type, value.values())))):
            entries = enumerate(dict.items(value))
            yield from ((f"{path}[{key!r}]" if is_plain(key) else f"{path}[#{n}]", x) for n, (key, x) in entries)
        elif issubclass(kind, list | tuple | collections.deque) and not all(map(is_atom, set(map(type, value)))):
            yield from ((f"{path}[{number}]", item) for number, item in enumerate(value))
        elif issubclass(kind, set | frozenset):
            yield from ((f"{path}{{}}", member) for member in value)
        elif kind is types.FunctionType:
            self.names |= (names := names_in(value.__code__)).attributes
            self.strings |= names.strings
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            yield from ((CELL + name, cell) for name, cell in cells if not name.startswith(PRIVATE))
            yield from ((name, value.__globals__[name]) for name in sorted(names.globals & value.__globals__.keys()))
            yield f"{path}.__defaults__", value.__defaults__
            yield f"{path}.__kwdefaults__", value.__kwdefaults__
        elif kind is types.CellType:
            yield path.removeprefix(CELL), Name(value).get()
        elif kind in _WRAPPERS:
            yield from ((f"{path}.{name}", getattr(value, name)) for name in _WRAPPERS[kind])
        elif issubclass(kind, type) and not path.endswith("__class__"):  # it may be called
            yield from ((f"{path}.{name}", class_member(value, name)) for name in _CONSTRUCTORS)
        if issubclass(kind, type):
            yield from ((f"{path}.{base.__name__}.__class__", base) for base in value.__bases__)
        else:
            yield f"{path}.__class__", kind


def _unnamed(owner: object, held: Mapping[str, Any]) -> list[str]:
    """Returns the members that code reaches without naming them. Python calls a class's special methods."""
    methods = (x for x, value in held.items() if x.startswith("__") and isinstance(value, types.FunctionType))
    names = set(methods if isinstance(owner, type) else ()).difference(_CONSTRUCTORS, _UNASKED)
    return sorted(names | {"__wrapped__"}.intersection(held))
