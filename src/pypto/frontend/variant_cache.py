"""Which variants a kernel keeps. Finding one takes no lock, so a call never waits for another thread's compile."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable

from pypto import forks
from pypto.frontend.launcher import Launcher
from pypto.frontend.parameters import Arguments, ArgumentType
from pypto.frontend.tracing import Traced
from pypto.passes.unwritten import zero_unwritten
from pypto.tools.observed import ObservedKernel

MAX_PER_KERNEL = 256
MAX_PER_PROCESS = 2048  # each takes a few of the 65,530 memory mappings that Linux allows
MAX_STALE = 8  # of a kernel, for objects of which a weak reference cannot tell whether they come back

# A warm call leaves no trace. So now and then these send every kernel's next call the long way, which does.
on_sweep: list[Callable[[], None]] = []

_uses, _additions = itertools.count(), itertools.count(1)
_caches: weakref.WeakSet[VariantCache] = weakref.WeakSet()  # those that hold a variant
_lock = forks.Lock()


class Variant:
    def __init__(self, types: tuple[ArgumentType, ...], trace: Traced) -> None:
        self.types, self.trace = types, trace
        self.kernel = ObservedKernel(zero_unwritten(trace.program, trace.results.count), trace.requests)
        self.launchers: dict[Hashable, tuple[Launcher, Launcher]] = {}  # for calls with their tensors first; as given
        self.last_use = next(_uses)


class VariantCache:
    """The least recently used go first. Machine code goes once no running call or captured graph holds it either."""

    def __init__(self) -> None:
        self._keys: dict[Variant, Hashable] = {}
        self.evictions = 0
        self._by_key: dict[Hashable, tuple[Variant, ...]] = {}
        # By id: the objects whose variants were dropped as stale, and those of them that the program then went back to.
        self._released: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._recurring: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, key: Hashable, arguments: Arguments) -> Variant | None:
        for variant in self._by_key.get(key, ()):
            if variant.trace.guards.hold() and variant.trace.numbers.values(arguments.given) is not None:
                variant.last_use = next(_uses)
                return variant
        return None

    def launchers(self) -> set[Launcher]:
        return {launcher for variant in self._keys.copy() for launcher, _ in variant.launchers.copy().values()}

    def add(self, key: Hashable, variant: Variant) -> None:
        self._recurring.update(
            {id(each): each for each in variant.trace.guards.objects() if id(each) in self._released}
        )
        stale = self._stale()  # outside the lock, because a guard may run the program's code
        with _lock:
            _caches.add(self)
            self._keys[variant], self._by_key[key] = key, (variant, *self._by_key.get(key, ()))
            for each in stale:
                self._drop(each)
            if len(self) > MAX_PER_KERNEL:
                self._drop(self._oldest())
            if sum(map(len, _caches)) > MAX_PER_PROCESS:
                owner = min(_caches, key=lambda cache: cache._oldest().last_use)
                owner._drop(owner._oldest())
        if next(_additions) % (MAX_PER_PROCESS // 4) == 0:
            for drop_launchers in on_sweep:
                drop_launchers()

    def _stale(self) -> list[Variant]:
        """The variants that only keep old globals alive. A program that takes turns between some pays once for each."""
        certain, doubtful = [], []
        for variant in sorted(self._keys.copy(), key=lambda variant: variant.last_use):
            replaced = [each for each in variant.trace.guards.replaced_objects() if id(each) not in self._recurring]
            for each in replaced:
                with contextlib.suppress(TypeError):  # a list or a dictionary
                    self._released[id(each)] = each
            if any(id(each) in self._released for each in replaced):
                certain.append(variant)
            elif replaced:
                doubtful.append(variant)
        return certain + doubtful[:-MAX_STALE]

    def _oldest(self) -> Variant:
        return min(self._keys, key=lambda variant: variant.last_use)

    def _drop(self, variant: Variant) -> None:
        if (key := self._keys.pop(variant, None)) is None:
            return
        self.evictions += 1
        if others := tuple(each for each in self._by_key[key] if each is not variant):
            self._by_key[key] = others
        else:
            del self._by_key[key]
        if not self._keys:
            _caches.discard(self)
