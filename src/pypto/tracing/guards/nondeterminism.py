"""Clocks, files, random numbers and iterators. A trace reads one once, where Python would at every call.

A call is *nondeterministic* if it asks the operating system, or if it advances a *stream* (an iterator, a file or a
random generator) from a position that the trace has not fixed. A kernel that makes one is traced again, as a *probe*,
in which each such call gives `UNKNOWN`. If the probe records the same program, the value went only to a log or a label.
"""

from __future__ import annotations

import builtins
import collections
import datetime
import functools
import glob
import inspect
import io
import math
import os
import random
import secrets
import subprocess
import time
import types
import uuid
from collections.abc import Callable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from pypto.error import runtime_error
from pypto.ir.location import Location
from pypto.tracing.control_flow.places import leaves
from pypto.tracing.control_flow.stale import Scope
from pypto.tracing.control_flow.trace import Trace, active
from pypto.tracing.control_flow.unknown import UNKNOWN
from pypto.tracing.introspection import is_users

_CLOCKS = "time monotonic perf_counter process_time thread_time clock_gettime"
# The functions that ask the system, unless they are given so many arguments, such as a seed or a time.
_SYSTEM_CALLS: list[tuple[object, str, float]] = [
    (time, " ".join(f"{name} {name}_ns" for name in _CLOCKS.split()), math.inf),
    (time, "localtime gmtime ctime asctime", 1),
    (time, "strftime", 2),
    (os, "urandom getrandom times read stat listdir scandir walk popen", math.inf),
    (os.path, "exists isfile isdir getsize getmtime", math.inf),
    (Path, "open read_text read_bytes exists is_file is_dir stat iterdir glob", math.inf),
    (builtins, "open input", math.inf),
    (glob, "glob iglob", math.inf),
    (subprocess, "run check_output getoutput", math.inf),
    (secrets, "randbelow token_bytes token_hex token_urlsafe", math.inf),
    (uuid, "uuid1 uuid4", math.inf),
    (random, "Random", 1),
    (np.random, "RandomState default_rng SeedSequence PCG64 MT19937 Philox SFC64", 1),
    (np, "load loadtxt genfromtxt fromfile memmap", math.inf),
    (torch, "load from_file seed", math.inf),
]
_ARGUMENTS_NEEDED = {
    id(getattr(owner, x)): count for owner, names, count in _SYSTEM_CALLS for x in names.split() if hasattr(owner, x)
}
_DATE_METHODS = {"now", "utcnow", "today"}
_SUSPECT_NAMES = {x for _, names, _ in _SYSTEM_CALLS for x in names.split() if x != "run"}
_SUSPECT_NAMES |= {"default_timer", *_DATE_METHODS}

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
# The generators behind the modules' own functions.
_PYTHONS: object = getattr(random.random, "__self__")  # noqa: B009
_NUMPYS: object = getattr(np.random.rand, "__self__")  # noqa: B009
_SEEDING = {id(torch.random.manual_seed): torch.default_generator, id(np.random.seed): _NUMPYS}
_TORCH_DRAWS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "poisson", "normal"}
_TORCH_DRAWS |= {"bernoulli", "multinomial", "uniform_", "normal_", "random_", "bernoulli_", "exponential_"}

HOLDERS = (dict, types.SimpleNamespace, functools.partial, setattr)  # these only keep their arguments
_SHALLOW = (len, list, tuple, enumerate, zip, reversed, isinstance)  # and these, their arguments' items
_WITH_EFFECTS = {"os", "posix", "pathlib", "shutil", "subprocess", "logging", "warnings"}


class Nondeterminism:
    """The nondeterministic calls of one kernel. `is_older` says whether an object is older than the trace."""

    def __init__(self, is_older: Callable[[object], bool], is_probe: bool) -> None:
        self._streams, self._is_probe = _Streams(is_older), is_probe
        self.found: dict[Location, str] = {}
        self._is_suspected, self._states = False, _shared_states()

    @property
    def needs_probe(self) -> bool:
        return bool(self.found) or self._is_suspected or self._states != _shared_states()

    def is_own(self, generator: torch.Generator) -> bool:
        """Whether the kernel has made or seeded a generator, which then gives the same numbers at each call."""
        return self._streams.is_own(generator)

    def draws_once(self, generator: torch.Generator) -> bool:
        """Notes a draw, and returns whether it is from such a generator. Refuses one that a loop would repeat."""
        if (is_own := self.is_own(generator)) and self._streams.advance(cast(Trace, active()), generator):
            runtime_error(
                "the kernel seeds this generator, and then draws from it in a run-time loop or after a branch. "
                "Seed it outside the kernel"
            )
        return is_own

    def note_names(self, names: Set[str]) -> None:
        """Notes the names in some opaque code, whose calls cannot be seen."""
        self._is_suspected |= not _SUSPECT_NAMES.isdisjoint(names)

    def draws_from(self, source: object) -> bool:
        """Notes that a value may be iterated over. Returns whether it is to give `UNKNOWN`."""
        trace = active()
        if not (trace and isinstance(source, Iterator) and not isinstance(source, io.IOBase)):
            return False
        return self._streams.advance(trace, source) and self._note(trace, "an iterator is advanced")

    def replacement(self, target: Any, arguments: Sequence[Any]) -> Callable[..., Any] | None:
        """Notes a call. In a probe, returns what to call instead if it is nondeterministic or is given `UNKNOWN`."""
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
        is_varying = self._varies(trace, function, owner, name, arguments) and self._note(trace, f"`{name}` is called")
        if is_varying and name == "shuffle" and isinstance(arguments[0], list):
            arguments[0][:] = [UNKNOWN] * len(arguments[0])
        sources = () if target is isinstance or target is type else (owner, *arguments)
        if any([is_varying, *map(self.draws_from, sources)]):
            return UNKNOWN  # type: ignore[no-any-return]
        if not self._is_probe:
            return None
        # A probe runs both arms of a branch on `UNKNOWN`, of which Python may run neither.
        is_unwanted = trace.liveness.arms and (module in _WITH_EFFECTS or target is print)
        return UNKNOWN if is_unwanted or _computes_with_unknown(target, owner, name, arguments) else None

    def _note(self, trace: Trace, what: str) -> bool:
        self.found.setdefault(trace.here(), what)
        return self._is_probe

    def _varies(self, trace: Trace, function: Any, owner: Any, name: str, arguments: Sequence[Any]) -> bool:
        """Whether a call of a library's function is nondeterministic."""
        function = inspect.unwrap(function) if function is torch.manual_seed else function  # importing Dynamo wraps it
        given = [each for each in arguments if each is not None]
        if id(function) in _SEEDING or (isinstance(owner, _GENERATORS) and name in ("seed", "manual_seed")):
            is_fixed = bool(given) and not any(each is UNKNOWN for each in given)
            self._streams.seed(trace, _SEEDING.get(id(function), owner), is_fixed)
            return False
        if (stream := _stream_of(function, owner, name, arguments)) is not None:
            return isinstance(stream, random.SystemRandom) or self._streams.advance(trace, stream)
        is_date = isinstance(owner, type) and issubclass(owner, datetime.date) and name in _DATE_METHODS
        return is_date or len(given) < _ARGUMENTS_NEEDED.get(id(function), 0)


class _Streams:
    """Which streams are at a position that the trace has fixed, by making or seeding them."""

    def __init__(self, is_older: Callable[[object], bool]) -> None:
        self._is_older = is_older
        self._seeded: dict[int, Scope] = {}  # where each was last seeded
        # The position of these is fixed only while a scope is open, such as the branch that advanced them.
        self._fixed_in: dict[int, tuple[object, Scope | None]] = {}

    def seed(self, trace: Trace, generator: object, is_fixed: bool) -> None:
        self._seeded[id(generator)] = trace.stale.scopes[-1]
        self._fixed_in[id(generator)] = generator, trace.stale.scopes[-1] if is_fixed else None

    def advance(self, trace: Trace, stream: object) -> bool:
        """Notes a draw. Returns whether its value would differ from call to call, or with the path taken."""
        top, *statements = scopes = trace.stale.scopes
        if self._fixed_in.get(id(stream), (stream, top))[1] not in scopes:
            return True
        if seeded := self._seeded.get(id(stream)):
            younger = scopes[scopes.index(seeded) + 1 :]
        elif top.checkpoint.holds(stream) or (isinstance(stream, _GENERATORS) and self._is_shared(stream)):
            return True
        else:
            younger = [scope for scope in statements if scope.checkpoint.holds(stream)]
        if younger:
            self._fixed_in[id(stream)] = stream, younger[-1]
        return any(scope.is_loop for scope in younger)

    def is_own(self, generator: object) -> bool:
        return id(generator) in self._seeded or not self._is_shared(generator)

    def _is_shared(self, generator: object) -> bool:
        return any(generator is x for x in (_PYTHONS, _NUMPYS, torch.default_generator)) or self._is_older(generator)


def _stream_of(function: Any, owner: Any, name: str, arguments: Sequence[Any]) -> object:
    """Returns the random generator or the file that a call advances, or None."""
    is_torchs = isinstance(owner, torch.Tensor) or function is vars(torch).get(name)
    if (is_torchs and name in _TORCH_DRAWS) or getattr(function, "__module__", None) == "torch.nn.init":
        return next((each for each in arguments if isinstance(each, torch.Generator)), torch.default_generator)
    is_stream = isinstance(owner, _GENERATORS) or (isinstance(owner, io.IOBase) and name.startswith("read"))
    return owner if is_stream else None


def _shared_states() -> tuple[object, ...]:
    """Returns the states of the generators from which opaque code may draw unseen."""
    _, numpys, *position = np.random.get_state()
    return random.getstate(), bytes(np.asarray(numpys)), position, torch.default_generator.get_state().tolist()


def _computes_with_unknown(target: Any, owner: object, name: str, arguments: Sequence[Any]) -> bool:
    """Whether a call is given `UNKNOWN`, and does more than store it."""
    is_kept = isinstance(owner, dict | set) and name not in ("get", "pop")
    if is_kept or isinstance(owner, list | collections.deque) or target in HOLDERS:
        return False
    return any(each is UNKNOWN for each in (arguments if target in _SHALLOW else leaves(list(arguments))))


def _with_labels(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls an operation with a text for each unknown argument. Only a label can take that and not show it."""

    def label(value: object) -> object:
        return str(value) if value is UNKNOWN else value

    return function(*map(label, args), **{name: label(value) for name, value in kwargs.items()})
