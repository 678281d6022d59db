"""Clocks, files, random numbers and iterators. A trace reads one once, where Python would at every call.

A kernel that reads one is traced again, as a *probe*, in which each such read gives `UNKNOWN`. If the probe records
the same program, the value went only to a log or a label. Otherwise the kernel is refused.
"""

from __future__ import annotations

import collections
import datetime
import functools
import glob
import inspect
import io
import os
import random
import secrets
import subprocess
import time
import timeit
import types
import uuid
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pypto.ir.location import Location
from pypto.tracing.control_flow.places import leaves
from pypto.tracing.control_flow.stale import Scope
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.introspection import is_users


def _functions(owner: object, names: str) -> dict[int, str]:
    return {id(getattr(owner, name)): name for name in names.split() if hasattr(owner, name)}


_CLOCKS = "time monotonic perf_counter process_time thread_time clock_gettime"
_ALWAYS = {
    **_functions(time, " ".join(name + unit for name in _CLOCKS.split() for unit in ("", "_ns"))),
    **_functions(os, "urandom getrandom times read stat listdir scandir walk popen"),
    **_functions(subprocess, "run check_output getoutput"),
    **_functions(os.path, "exists isfile isdir getsize getmtime"),
    **_functions(secrets, "randbelow token_bytes token_hex token_urlsafe"),
    **_functions(np, "load loadtxt genfromtxt fromfile memmap"),
    **_functions(uuid, "uuid1 uuid4") | _functions(glob, "glob iglob") | _functions(torch, "load from_file seed"),
    id(open): "open",
    id(input): "input",
    id(timeit.default_timer): "default_timer",
}
_UNLESS_GIVEN = {  # a seed, or a time
    **_functions(time, "localtime gmtime ctime asctime") | _functions(random, "Random"),
    **_functions(np.random, "RandomState default_rng SeedSequence PCG64 MT19937 Philox SFC64"),
}
_PATH_METHODS = {"open", "read_text", "read_bytes", "exists", "is_file", "is_dir", "stat", "iterdir", "glob"}
_DATE_METHODS = {"now", "utcnow", "today"}
_NAMES = {*_ALWAYS.values(), *_UNLESS_GIVEN.values(), *_PATH_METHODS, *_DATE_METHODS, "strftime"} - {"run"}
_TORCH_DRAWS = _functions(torch, "rand randn randint randperm rand_like randn_like randint_like normal")
_TORCH_DRAWS |= _functions(torch, "bernoulli multinomial poisson")
_TORCH_METHODS = {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "bernoulli", "multinomial"}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
# The generators behind the modules' own functions.
_PYTHONS: object = getattr(random.random, "__self__")  # noqa: B009
_NUMPYS: object = getattr(np.random.rand, "__self__")  # noqa: B009
_SEEDING = {id(torch.random.manual_seed): torch.default_generator, id(np.random.seed): _NUMPYS}
_WITH_EFFECTS = {"os", "posix", "pathlib", "shutil", "subprocess", "logging", "warnings"}
HOLDERS = (dict, types.SimpleNamespace, functools.partial, setattr)  # these only keep their arguments
_SHALLOW = (len, list, tuple, enumerate, zip, reversed, isinstance)  # and these, their arguments' items


def _shared_states() -> tuple[object, ...]:
    """Those of the generators from which a library may draw out of our sight."""
    _, numpys, *position = np.random.get_state()
    return random.getstate(), bytes(np.asarray(numpys)), position, torch.default_generator.get_state().tolist()


class VolatileCalls:
    """Those of one kernel. What it draws from a generator that it has made or seeded itself is a constant."""

    def __init__(self, is_older: Callable[[object], bool], is_probe: bool) -> None:
        self._is_older, self._is_probe = is_older, is_probe
        self.found: dict[Location, str] = {}
        self._is_suspected, self._states = False, _shared_states()
        self._seeded: dict[int, Scope] = {}
        self._advanced: dict[int, tuple[object, Scope]] = {}  # under a run-time statement that is younger

    @property
    def needs_probe(self) -> bool:
        return bool(self.found) or self._is_suspected or self._states != _shared_states()

    def note_names(self, names: Set[str]) -> None:
        """Of code that runs as it stands."""
        self._is_suspected |= not _NAMES.isdisjoint(names)

    def draws_from(self, source: object) -> bool:
        """Notes that an iterator may be advanced. Returns whether it is to give `UNKNOWN`."""
        trace = active()
        if not (trace and isinstance(source, Iterator) and not isinstance(source, io.IOBase)):
            return False
        return self._varies(trace, source) and self._note(trace, "an iterator is advanced")

    def replacement(self, target: Any, arguments: Sequence[Any]) -> Callable[..., Any] | None:
        """Notes a call. In a probe, returns what to call instead of one that is volatile or is given `UNKNOWN`."""
        trace = active()
        assert trace
        if not inspect.isroutine(target) and not isinstance(target, type | np.ufunc):
            return None  # an object whose attributes may be the program's code
        function = getattr(target, "__func__", target)
        module = str(getattr(function, "__module__", "")).partition(".")[0]
        if module == "pypto":
            return functools.partial(_with_labels, target) if any(each is UNKNOWN for each in arguments) else None
        if isinstance(function, types.FunctionType | type) and is_users(function):
            return None
        owner, name = getattr(target, "__self__", None), getattr(target, "__name__", "")
        is_volatile = self._is_volatile(trace, target, owner, name, arguments) and self._note(
            trace, f"`{name}` is called"
        )
        if is_volatile and name == "shuffle" and isinstance(arguments[0], list):
            arguments[0][:] = [UNKNOWN] * len(arguments[0])
        sources = () if target is isinstance or target is type else (owner, *arguments)
        if any([is_volatile, *map(self.draws_from, sources)]):
            return UNKNOWN  # type: ignore[no-any-return]
        if not self._is_probe or target in HOLDERS or isinstance(owner, list | collections.deque):
            return None
        is_kept = isinstance(owner, dict | set) and name not in ("get", "pop")
        given = arguments if target in _SHALLOW else leaves(list(arguments))
        has_effects = trace.liveness.arms and (
            module in _WITH_EFFECTS or target is print
        )  # Python may not have come this way
        return UNKNOWN if has_effects or (not is_kept and any(each is UNKNOWN for each in given)) else None

    def _note(self, trace: Trace, what: str) -> bool:
        self.found.setdefault(trace.here(), what)
        return self._is_probe

    def _is_volatile(self, trace: Trace, target: Any, owner: Any, name: str, arguments: Sequence[Any]) -> bool:
        target = inspect.unwrap(target) if target is torch.manual_seed else target  # importing Dynamo wraps it
        is_given = any(each is not None for each in arguments)
        if id(target) in _SEEDING or (isinstance(owner, _GENERATORS) and name in ("seed", "manual_seed")):
            self._seeded[id(generator := _SEEDING.get(id(target), owner))] = trace.stale.scopes[-1]
            self._advanced.pop(id(generator), None)
            if not is_given or any(each is UNKNOWN for each in arguments):
                self._advanced[id(generator)] = generator, Scope(trace.stale.scopes[0].checkpoint)
            return False
        is_initialiser = getattr(target, "__module__", None) == "torch.nn.init"
        if id(target) in _TORCH_DRAWS or (isinstance(owner, torch.Tensor) and name in _TORCH_METHODS) or is_initialiser:
            owner = next((x for x in arguments if isinstance(x, torch.Generator)), torch.default_generator)
        if isinstance(owner, _GENERATORS):
            return isinstance(owner, random.SystemRandom) or self._varies(trace, owner)
        if isinstance(owner, io.IOBase):
            return name.startswith("read") and self._varies(trace, owner)
        return (
            id(target) in _ALWAYS
            or (id(target) in _UNLESS_GIVEN and not is_given)
            or (target is time.strftime and len(arguments) < 2)
            or (isinstance(owner, Path) and name in _PATH_METHODS)
            or (isinstance(owner, type) and issubclass(owner, datetime.date) and name in _DATE_METHODS)
        )

    def _varies(self, trace: Trace, source: object) -> bool:
        """Whether a generator's next value would differ from call to call, or with the path taken."""
        top, *statements = scopes = trace.stale.scopes
        is_shared = any(source is each for each in (_PYTHONS, _NUMPYS, torch.default_generator))
        if seeded := self._seeded.get(id(source)):
            if seeded not in scopes:
                return True
            younger = scopes[scopes.index(seeded) + 1 :]
        elif top.checkpoint.holds(source) or (
            isinstance(source, _GENERATORS) and (is_shared or self._is_older(source))
        ):
            return True
        else:
            younger = [scope for scope in statements if scope.checkpoint.holds(source)]
        if id(source) in self._advanced and self._advanced[id(source)][1] not in scopes:
            return True
        if younger:
            self._advanced[id(source)] = source, younger[-1]
        return any(scope.is_loop for scope in younger)


def _with_labels(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls an operation with a text for each unknown argument, which is all that will not show in the program."""

    def label(value: object) -> object:
        return str(value) if value is UNKNOWN else value

    return function(*map(label, args), **{name: label(value) for name, value in kwargs.items()})
