"""Clocks, files and random numbers. A trace reads one once, and the kernel would seem to read it at every call."""

from __future__ import annotations

import datetime
import inspect
import os
import random
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pypto.language.recorder import current, warn

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
_ALWAYS = {id(getattr(time, name + unit)) for name in _CLOCKS for unit in ("", "_ns")}
_ALWAYS |= {id(each) for each in (os.urandom, uuid.uuid1, uuid.uuid4, open, input)}
_UNLESS_GIVEN_ONE = (random.Random, np.random.RandomState, np.random.default_rng, time.localtime, time.gmtime)
_UNLESS_GIVEN = {id(each) for each in _UNLESS_GIVEN_ONE}  # a seed, or a time
_TORCH = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal", "bernoulli")
_TORCH_DRAWS = {id(getattr(torch, name)) for name in (*_TORCH, "multinomial", "poisson")}
_TORCH_METHODS = {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "bernoulli", "multinomial"}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
# The generators behind the modules' own functions.
_PYTHONS: object = getattr(random.random, "__self__")  # noqa: B009
_NUMPYS: object = getattr(np.random.rand, "__self__")  # noqa: B009
_SEEDING = {id(torch.random.manual_seed): torch.default_generator, id(np.random.seed): _NUMPYS}


class VolatileCalls:
    """Those of one kernel. What it draws from a generator that it has made or seeded itself is a constant."""

    def __init__(self, is_older: Callable[[object], bool]) -> None:
        self._is_older, self._seeded = is_older, set[int]()

    def note(self, target: Any, arguments: Sequence[Any]) -> None:
        if not inspect.isroutine(target) and not isinstance(target, type):
            return  # an object whose attributes may be the program's code
        owner, name = getattr(target, "__self__", None), getattr(target, "__name__", "")
        target = inspect.unwrap(target) if target is torch.manual_seed else target  # importing Dynamo wraps it
        is_given = any(each is not None for each in arguments)
        if id(target) in _SEEDING or (isinstance(owner, _GENERATORS) and name in ("seed", "manual_seed")):
            self._seeded.update([id(_SEEDING.get(id(target), owner))] if is_given else [])
            return
        if id(target) in _TORCH_DRAWS or (isinstance(owner, torch.Tensor) and name in _TORCH_METHODS):
            owner = next((x for x in arguments if isinstance(x, torch.Generator)), torch.default_generator)
        is_file = isinstance(owner, Path) and name in ("open", "read_text", "read_bytes")
        is_clock = owner in (datetime.datetime, datetime.date) if isinstance(owner, type) else False
        if (
            id(target) in _ALWAYS
            or (id(target) in _UNLESS_GIVEN and not is_given)
            or is_file
            or (is_clock and name in ("now", "utcnow", "today"))
            or (isinstance(owner, _GENERATORS) and self._varies(owner))
        ):
            warn(
                f"`{name}` is called once, while compiling, and every call of the kernel then has that same value. "
                "Call it outside the kernel, and pass the value as an argument",
                current().here(),
            )

    def _varies(self, generator: object) -> bool:
        is_shared = any(generator is each for each in (_PYTHONS, _NUMPYS, torch.default_generator))
        is_unseedable = isinstance(generator, random.SystemRandom)
        return is_unseedable or ((is_shared or self._is_older(generator)) and id(generator) not in self._seeded)
