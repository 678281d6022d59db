"""Python's iterator functions over a `pypto.loop`, which gives them one item for all of its iterations."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pypto.error import runtime_error
from pypto.ir import nodes as ir
from pypto.ir.expr import HIGHEST, LOWEST
from pypto.language import recording
from pypto.language.regions import Region
from pypto.language.scalars.integers import SymbolicScalar
from pypto.language.scalars.positions import to_expr

_WITH_STATE = "accumulate batched compress cycle dropwhile groupby islice pairwise takewhile tee zip_longest"
_COUNTING = {id(getattr(itertools, name)) for name in _WITH_STATE.split() if hasattr(itertools, name)}


def replacement(target: Any, arguments: Sequence[Any]) -> Callable[..., Any] | None:
    """Returns what to call in place of a function that keeps count of its items, if they may come from a loop."""
    if not any(isinstance(each, types.GeneratorType | itertools.chain | map | zip) for each in arguments):
        return None
    if target is enumerate:
        return _enumerate
    is_lockstep = (target is zip and len(arguments) > 1) or (target is map and len(arguments) > 2)
    return functools.partial(_over_plain_items, target) if is_lockstep or id(target) in _COUNTING else None


def _with_regions(iterable: Iterable[Any]) -> Iterator[tuple[Any, Region | None]]:
    """Yields each item, and the region outside the run-time loop or branch that it comes from, if there is one."""
    recorder = recording.current()
    outside = recorder.region
    for item in iterable:
        is_at_run_time = any(region.kind != "once" for region in recorder.region.outward(until=outside))
        yield item, outside if is_at_run_time else None
        outside = outside if is_at_run_time else recorder.region


def _enumerate(iterable: Iterable[Any], start: Any = 0) -> Iterator[tuple[Any, Any]]:
    recorder, register = recording.current(), None
    for item, outside in _with_regions(iterable):
        if outside and not register:
            with recorder.inside(outside):
                register = recorder.emit(ir.Set(ir.Register("count", LOWEST, HIGHEST), to_expr(start))).register
        if register:
            start = SymbolicScalar.of(count := recorder.get(register), concrete=False)
            recorder.emit(ir.Set(register, count + 1))
        yield start, item
        start += 1


def _over_plain_items(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def plain(iterable: Iterable[Any]) -> Iterator[Any]:
        for item, outside in _with_regions(iterable):
            if outside:
                runtime_error(
                    f"the body of a pypto.loop is recorded once, so `{function.__name__}` sees only one of its items. "
                    "Compute from the loop's own index"
                )
            yield item

    return function(*(plain(each) if isinstance(each, Iterator) else each for each in args), **kwargs)
