"""What a call gives its caller besides bare tensors: the tree that it returns, and tensors that it leaves in objects.

Both are recorded as *patterns*, in which a number stands for each tensor. Those tensors are results of the program,
and each call builds the trees anew from them. For `self.last = y; return {"y": y, "z": z}` the results are `y` and `z`.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pypto.error import runtime_error
from pypto.frontend import trees
from pypto.frontend.trees import Path, Step
from pypto.language import hidden
from pypto.language.scalars.floats import is_run_time
from pypto.language.scalars.kinds import NumberProxy
from pypto.language.tensor.tensor import Tensor
from pypto.runtime.torch_internals import MODULE_TABLES
from pypto.tracing.control_flow.checkpoints import Checkpoint, Mutation
from pypto.tracing.control_flow.stale import WHOLE, known
from pypto.tracing.control_flow.trace import Trace
from pypto.tracing.hooks import torch_tensors
from pypto.tracing.hooks.modules import CalledModules
from pypto.tracing.hooks.uses import present, reads_of
from pypto.tracing.introspection import attributes_of, class_member, is_atom, is_plain, is_record
from pypto.tracing.sameness import are_identical

# A result's number; or a constant, in a tuple of one; or a class, and a pattern for each of its object's parts.
Pattern = Any

_UNCHANGING = (type, torch.dtype, torch.device, types.BuiltinFunctionType, np.generic)


def built(pattern: Pattern, results: Sequence[torch.Tensor]) -> Any:
    """Returns the tree that a pattern stands for. Dynamo runs this."""
    if isinstance(pattern, int):
        return results[pattern]
    if len(pattern) == 1:
        return pattern[0]
    return trees.rebuilt(pattern[0], {step: built(part, results) for step, part in pattern[1]})


class Handover(NamedTuple):
    """A change that each call makes to one of the program's objects."""

    text: str
    apply: Callable[[Any], object]
    pattern: Pattern


class Outputs(NamedTuple):
    returned: Pattern
    stores: Sequence[Handover]

    def deliver(self, results: Sequence[torch.Tensor]) -> Any:
        """Makes the stores of one call from its results, and returns what it returns."""
        for store in self.stores:
            store.apply(built(store.pattern, results))
        return built(self.returned, results)


class Patterns:
    """Makes the patterns of one trace. `start` has the program's objects as the trace found them."""

    def __init__(self, trace: Trace, start: Checkpoint) -> None:
        self._trace, self._start = trace, start
        self.values: list[tuple[Path | None, Any]] = []  # the results, each with its path in what is returned
        self._numbers: dict[int, int] = {}
        self._open: set[int] = set()

    def of(self, value: Any, path: Path | None = None) -> Pattern:
        value = hidden.as_operand(present(known(value)))
        if isinstance(value, NumberProxy):
            return (value.as_constant(),)
        if isinstance(value, Tensor) or is_run_time(value):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.values)
                self.values.append((path, value))
            return self._numbers[id(value)]
        if self._is_older(value):
            reads_of(self._trace).pinned.add(id(value))
            return (value,)
        if (parts := _parts_of(value)) is None:
            if not (is_plain(value) or isinstance(value, _UNCHANGING) or is_atom(type(value))):
                runtime_error(f"a kernel cannot give out a new `{type(value).__name__}`. Use a list, a dict or a class")
            return (value,)
        if id(value) in self._open:
            runtime_error(f"a kernel cannot give out a `{type(value).__name__}` that holds itself")
        self._open.add(id(value))
        patterns = [(step, self.of(part, None if path is None else (*path, step))) for step, part in parts.items()]
        self._open.remove(id(value))
        return type(value), tuple(patterns)

    def _is_older(self, value: object) -> bool:
        """Whether a value is older than the trace. One that the trace stored and read back is tracked too."""
        if isinstance(value, tuple) or self._start.holds(value):
            return not isinstance(value, tuple)
        is_tracked = reads_of(self._trace).is_tracked(value)
        return is_tracked and not any(isinstance(each, Tensor) for each in _leaves(value, self._start))

    def stores(self) -> list[Handover]:
        """Returns a store for each tensor that the trace has left in an object, and has the trace take it out again."""
        trace, stores = self._trace, []
        for change in left_tensors(trace, self._start):
            trace.final_checks.append(functools.partial(self._start.undo, change, keeps_logs=False))
            if not torch_tensors.of(trace).stands_for(change.new, change.old):
                trace.stale.read(change.owner, change.route.key if change.route else WHOLE)
                stores.append(self._store(change))
        return stores

    def _store(self, change: Mutation) -> Handover:
        owner, old, new = change.owner, change.old, change.new
        reads_of(self._trace).pinned.add(id(owner))
        is_known = _is_variable(change) or _is_modules(change) or reads_of(self._trace).is_tracked(owner)
        if is_known and change.route and not isinstance(old, torch.nn.Parameter):
            if found := self._start.place(change.route):
                return Handover(change.text, found[0].set, self.of(new))
        elif is_known and isinstance(owner, list | collections.deque) and are_identical(old, new[: len(old)]):
            return Handover(change.text, owner.extend, self.of(new[len(old) :]))
        return runtime_error(
            f"the kernel leaves a tensor in `{change.text}`, which a call cannot repeat. Write into the tensor that is "
            "there, or return the new one"
        )


def left_tensors(trace: Trace, start: Checkpoint) -> list[Mutation]:
    """Returns the changes by which a trace has put tensors where torch code would find them after the call.

    A kernel that knows nothing of torch's modules and tensors may keep its own in any object, as on Ascend.
    """
    tensors = torch_tensors.of(trace)
    is_torch_code = tensors.has_arguments or trace.state(CalledModules).any

    def is_left(change: Mutation) -> bool:
        had = {id(each) for each in _leaves(change.old, start)}
        added = [each for each in _leaves(change.new, start) if id(each) not in had or change.route]
        if any(isinstance(each, Tensor) and each.declared.is_torchs for each in added):
            return True
        if not any(isinstance(x, Tensor) or (isinstance(x, torch.Tensor) and not tensors.is_new(x)) for x in added):
            return False
        return is_torch_code or _is_modules(change) or isinstance(change.old, torch.Tensor)

    changes = list(start.mutations())
    left = list(filter(is_left, changes))
    owners = {id(each.owner) for each in left if each.route}

    def goes_with_them(change: Mutation) -> bool:
        """Whether a change is that of a number or a flag beside such a tensor, as of a cache's length."""
        tables = (vars(change.owner)[x] for x in MODULE_TABLES) if isinstance(change.owner, torch.nn.Module) else ()
        is_beside = not owners.isdisjoint(map(id, (change.owner, *tables)))
        return is_beside and not _is_variable(change) and bool(change.route) and is_plain(change.new)

    return left + list(filter(goes_with_them, changes))


def _is_modules(change: Mutation) -> bool:
    return isinstance(change.owner, torch.nn.Module) or bool(change.route and change.route.path.endswith(MODULE_TABLES))


def _is_variable(change: Mutation) -> bool:
    is_global = change.route is not None and change.route.path.startswith("global") and change.route.path.endswith(" ")
    return is_global or isinstance(change.owner, types.CellType | types.ModuleType | type)


def _parts_of(value: Any) -> dict[Step, Any] | None:
    """Returns the parts from which an object can be built again, or None if it has none or other state too."""
    if isinstance(value, list | tuple):
        return trees.parts_of(value)
    is_bare = class_member(type(value), "__new__") is object.__new__
    if is_atom(type(value)) or is_plain(value) or not (isinstance(value, dict) or is_record(value) or is_bare):
        return None
    items: dict[Step, Any] = {(key,): value[key] for key in value} if isinstance(value, dict) else {}
    factory = {"default_factory": value.default_factory} if isinstance(value, collections.defaultdict) else {}
    return {**items, **attributes_of(value), **factory}  # type: ignore[dict-item]


def _leaves(root: Any, start: Checkpoint) -> Iterator[object]:
    """Yields what a value holds, other than through objects that are older than the trace."""
    pending, seen = [root], set()
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            yield value
            pending += () if start.holds(value) and value is not root else (_parts_of(value) or {}).values()
