"""The blocks of a program while they are being recorded: the kernel, each loop body and each arm of a branch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.expr import ZERO, Expr
from pypto.ir.location import Location


class TileType(NamedTuple):
    dtype: DataType
    shape: ir.Shape

    def __str__(self) -> str:
        return f"{self.dtype.label}{list(self.shape)}"


class VariableState(NamedTuple):
    """What is known of a variable on the path that is being recorded."""

    type: TileType | None  # None for a placeholder, and for a run-time shape
    assigned_in: Region  # the innermost region that is sure to have assigned it
    is_written: bool
    conflict: str = ""  # why it cannot be used


class Stateful(Protocol):
    """A variable, as far as a region knows it."""

    name: str
    state: VariableState

    def materialise_in(self, region: Region) -> None: ...


@dataclass(eq=False)
class Region:
    """A block that is being recorded, or has been, and what it did to the variables that are older than it."""

    kind: Literal["kernel", "loop", "arm", "once"]  # `once` is the body of a loop of one iteration
    parent: Region | None
    loc: Location
    nodes: ir.Block = field(default_factory=list)
    is_open: bool = True
    is_inlined: bool = False  # it needed no loop or branch, so its nodes went to its parent
    always_runs: bool = False
    stops: Expr = ZERO  # of a loop's body: 1 if this iteration is the last, whatever the trips
    is_one_path: bool = False  # one of several runs of a body (see `pypto.cond`), so what it made is its own
    changed: dict[Stateful, VariableState] = field(default_factory=dict)  # older variables, with their states on entry
    exposed: dict[Stateful, TileType | None] = field(default_factory=dict)  # those it reads before it assigns them

    @property
    def actual(self) -> Region:
        """The region that has this one's nodes."""
        return self.parent.actual if self.is_inlined and self.parent else self

    def outward(self, until: Region | None = None) -> Iterator[Region]:
        """Yields this region and those around it, stopping before any that holds `until`."""
        stops = set(until.outward()) if until else set()
        region: Region | None = self
        while region and region not in stops:
            yield region
            region = region.parent
