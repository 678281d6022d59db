"""Known values: those of the tensors that a kernel makes from constants, which Python may read while compiling.

    slopes = 2.0 ** -torch.arange(8)    recorded like any other tensor, and nothing is computed
    slopes.tolist()                     torch now computes both operators, and gives Python's floats

A tensor stays known until something that depends on the call, or on the path taken, is written into its memory.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from pypto.error import runtime_error
from pypto.ir.dtype import DataType
from pypto.ir.extents import DynamicExtent
from pypto.ir.location import Location
from pypto.language import recording
from pypto.language.regions import Region
from pypto.language.scalars.floats import is_run_time
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.kinds import NumberProxy
from pypto.language.tensor.contents import Contents, TensorObject
from pypto.language.tensor.sizes import NoSizes
from pypto.runtime import torch_internals
from pypto.runtime.dtypes import to_torch

Path = Callable[[torch.Tensor], torch.Tensor]  # from all of a tensor's memory to one view of it

_VARYING = TensorObject | DynamicExtent | torch.Tensor | torch.Generator


class LoopFacts(Protocol):
    """What earlier traces have found out."""

    varying: set[Location]

    def add_varying(self, site: Location) -> None:
        """Notes that a tensor made at `site` is written after a run-time loop has read its value."""


class KnownValues:
    """One trace's state. `unrepeatable` counts the operators so far that torch would not give the same result for."""

    facts: LoopFacts | None = None
    unrepeatable = 0


def mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """Applies `convert` to each leaf of a call's arguments."""
    if isinstance(value, dict):
        return {key: mapped(convert, each) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(*mapped(convert, (value.start, value.stop, value.step)))
    if isinstance(value, list | tuple):
        items = [mapped(convert, each) for each in value]
        return items if isinstance(value, list) and not isinstance(value, NoSizes) else tuple(items)
    return convert(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


class LazyValue:
    """The result of a call, which torch makes when it is first needed. Its arguments may be deferred too."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._function, self._arguments = function, (args, kwargs)
        self._waits_for: list[LazyValue] | None = [x for x in leaves(self._arguments) if isinstance(x, LazyValue)]
        self._value: Any = None

    def value(self) -> Any:
        pending = [self]  # with no recursion, since a Python loop can make a long chain
        while pending:
            if (last := pending[-1])._waits_for:
                pending.append(last._waits_for.pop())
            elif pending.pop()._waits_for is not None:
                args, kwargs = for_torch(last._arguments)
                with torch_internals.without_autocast(), torch_internals.without_overrides():
                    last._value, last._waits_for = last._function(*args, **kwargs), None
                last._arguments = (), {}
        return self._value


def for_torch(arguments: Any) -> Any:
    """Returns arguments with what torch takes in the place of each deferred value, dtype and known number."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, LazyValue):
            return leaf.value()
        if isinstance(leaf, NumberProxy):
            return leaf.as_constant()
        if isinstance(leaf, SymbolicScalar):
            return leaf.as_number() if leaf.is_quotient else int(leaf)
        return to_torch(leaf) if isinstance(leaf, DataType) else leaf

    return mapped(convert, arguments)


@dataclasses.dataclass
class _Cell:
    """The known contents of some memory, as they were at the time `since`."""

    value: LazyValue
    since: int
    home: Region
    site: Location


class Known(NamedTuple):
    cell: _Cell
    path: Path = lambda whole: whole


def attach(tensor: TensorObject, value: LazyValue) -> None:
    """Says that a new tensor has this value."""
    recorder = recording.current()
    tensor.contents.declared.known = Known(_Cell(value, recorder.clock.tick(), recorder.region, recorder.here()))


def attach_view(view: TensorObject, base: TensorObject, take: Path) -> None:
    """Says that a tensor shares the memory of a known one, from which `take` makes it."""
    cell, path = base.contents.declared.known
    view.contents.declared.known = Known(cell, lambda whole: take(path(whole)))


def update(tensor: TensorObject, write: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Says that the latest write of a tensor, which was known until then, is `write(tensor, *args, **kwargs)`."""
    recorder, (cell, path) = recording.current(), tensor.contents.declared.known

    def written(old: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        write(path(new := old.clone()), *args, **kwargs)
        return new

    if recorder.region.actual is cell.home.actual:  # or else it depends on the path taken
        cell.value, cell.since = LazyValue(written, cell.value, *args, **kwargs), recorder.clock.tick()


def bases_of(contents: Any) -> Iterator[Contents]:
    """Yields a tensor's contents, and those of each tensor that it is a view of."""
    while contents:
        yield contents
        contents = contents.sharing.base


def is_known(value: object) -> bool:
    if not isinstance(value, TensorObject) or not (known := value.contents.declared.known):
        return False
    if any(each.last_write > known.cell.since for each in bases_of(value.contents)):
        return False
    facts = recording.current().state(KnownValues).facts
    return not (facts and known.cell.site in facts.varying and _is_in_younger_loop(known.cell))


def _is_in_younger_loop(cell: _Cell) -> bool:
    return any(region.kind == "loop" for region in recording.current().region.outward(until=cell.home))


def deferred(arguments: Any) -> Any:
    """Returns arguments with the present value of each tensor in its place, or None unless all of them are known."""
    for leaf in leaves(arguments):
        if is_run_time(leaf) or (isinstance(leaf, _VARYING) and not is_known(leaf)):
            return None
    return mapped(lambda leaf: _present_value(leaf) if isinstance(leaf, TensorObject) else leaf, arguments)


def _present_value(tensor: TensorObject) -> LazyValue:
    cell, path = tensor.contents.declared.known
    if not _is_in_younger_loop(cell):
        return LazyValue(path, cell.value)
    # The rest of the loop may yet write it. That matters only if the value is ever computed.
    recorder, identities = recording.current(), [each.identity for each in bases_of(tensor.contents)]
    check = functools.partial(_require_unwritten, recorder.state(KnownValues).facts, identities, cell.since, cell.site)

    def read(whole: torch.Tensor) -> torch.Tensor:
        recorder.final_checks.append(check)
        view: torch.Tensor = path(whole)
        return view

    return LazyValue(read, cell.value)


def _require_unwritten(facts: LoopFacts | None, identities: list[Any], since: int, site: Location) -> None:
    if any(each.last_write > since for each in identities):
        if facts:
            facts.add_varying(site)
        runtime_error(f"a run-time loop both reads and writes the tensor that is made at {site}")


def value_of(tensor: TensorObject) -> torch.Tensor:
    """Returns a copy of a known tensor's value."""
    return copy_for_program(_present_value(tensor).value())


def copy_for_program(value: torch.Tensor) -> torch.Tensor:
    """Returns a copy that the trace sees being made, and so does not take for one of the program's older tensors."""
    with torch_internals.without_overrides():
        shape, dtype = value.shape, value.dtype
    with torch_internals.with_overrides():
        copy: torch.Tensor = torch.empty(shape, dtype=dtype, device="cpu")
    with torch_internals.without_overrides():
        copy.copy_(value)
    return copy
