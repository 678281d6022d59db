"""The `ShmemTensor` object, and the exchanges that the operations on it are composed of."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pypto.error import runtime_error, type_error, value_error
from pypto.ir import exchanges
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import DataType
from pypto.ir.exchanges import BARRIER, MAX_PES, Symmetric
from pypto.ir.expr import ZERO, Expr, Var, as_expr, as_exprs
from pypto.ir.location import Location
from pypto.ir.nodes import Index, Shape
from pypto.language.recording import Recorder, emit, require_kernel
from pypto.language.regions import Region
from pypto.language.scalars.integers import SymbolicScalar


class _Created(list[Symmetric]):
    """The symmetric memory that one kernel creates."""


class _OwnPes(dict[str, Var]):
    """This process's number in each group, as one kernel has asked for it."""


@dataclass(eq=False, frozen=True, repr=False)
class ShmemTensor:
    """A box of a symmetric tensor. Unlike a `Tensor` it is no variable: it names one creation for good."""

    whole: Symmetric
    lifetime: Region
    barriers: ir.Register  # whether it has passed an odd number
    origin: Index
    extents: Shape
    valid: Index
    is_view: bool = False
    conflict: str = ""  # why it cannot be used

    @classmethod
    def create(cls, recorder: Recorder, whole: Symmetric) -> ShmemTensor:
        for other in recorder.state(_Created):
            if other.group == whole.group and other.size != whole.size:
                value_error(f"n_pes is {whole.size} here, and {other.size} at an earlier use of {whole.group!r}")
        recorder.state(_Created).append(whole)
        emit(exchanges.Create(whole))
        barriers = emit(ir.Set(ir.Register("barriers", 0, 1), ZERO)).register
        return cls(whole, recorder.region, barriers, (ZERO,) * len(whole.shape), whole.shape, as_exprs(whole.shape))

    @property
    def shape(self) -> list[int]:
        return [*map(int, self.extents)]

    @property
    def dtype(self) -> DataType:
        return self.whole.dtype or type_error("this was made by create_shmem_signal, so it has counters and no data")

    @property
    def valid_shape(self) -> list[SymbolicScalar]:
        return [SymbolicScalar.of(extent) for extent in self.valid]

    def __repr__(self) -> str:
        return f"ShmemTensor({self.whole.group!r}, {self.shape}, {self.whole.dtype})"

    def chosen_at(self, place: Location) -> ShmemTensor:
        """Returns the unusable tensor that a name holds after run-time paths that left different ones in it."""
        conflict = f"this is one symmetric tensor or another, depending on the path taken at {place}"
        return dataclasses.replace(self, conflict=f"{conflict}. Use one tensor, and choose between offsets in it")

    def is_used_in(self, body: Region) -> bool:
        return any(isinstance(node, exchanges.OnTensor) and node.tensor is self.whole for node in ir.walk(body.nodes))

    def absolute(self, offsets: Index) -> Index:
        return tuple(at + origin for at, origin in zip(offsets, self.origin, strict=True))

    @contextlib.contextmanager
    def opened(self, pe: Expr, mode: Literal["get", "set", "add"], offsets: Index, extents: Index) -> Iterator[ir.Ref]:
        """Opens the window on `pe`'s copy, for one access to the box at the absolute `offsets`."""
        window = ir.Buffer(self.whole.name, self.dtype, as_exprs(self.whole.shape), is_external=True)
        emit(exchanges.Open(self.whole, window, mode, pe, offsets, extents))
        yield window.ref
        emit(exchanges.Close(self.whole, window, mode, pe, offsets, extents))

    def counter(self, label: Expr, region: Shape, offsets: Index, value: Expr) -> Expr:
        """Returns the number of the counter for the region of this shape at the absolute `offsets`, or -1."""
        shape = self.whole.shape
        if any(extent % size for extent, size in zip(shape, region, strict=True)):
            value_error(f"the shape of a counter's region, {list(region)}, must divide the tensor's, {list(shape)}")
        ranges = zip((value + 2**31, label, *offsets), (2**32, self.whole.size, *shape), strict=True)
        exists = ex.minimum(*(ex.is_nonneg(at) * ex.at_most(at, as_expr(extent - 1)) for at, extent in ranges))
        blocks = [extent // size for extent, size in zip(shape, region, strict=True)]
        block = ir.flatten([at // size for at, size in zip(offsets, region, strict=True)], blocks)
        return ex.select(exists, label * math.prod(blocks) + block, as_expr(-1))

    def barrier(self) -> None:
        """Records a barrier: each PE raises its flag at every PE, then lowers all that it holds.

        Two sets of flags take turns, since a PE can be one barrier ahead of another, and no more.
        """
        recorder, whole = require_kernel("a barrier"), self.whole
        turn, me, peer = recorder.get(self.barriers), own_pe(whole.group), Var("pe", 0, whole.size - 1)
        emit(exchanges.Signal(whole, BARRIER, 2 * me + turn, ex.ONE, me, (), None, adds=False))
        wait = exchanges.Wait(whole, BARRIER, 2 * peer.expr + turn, ex.ONE, peer.expr, (), True, loc=recorder.here())
        emit(ir.Loop(peer, as_expr(whole.size), [wait]))
        emit(ir.Set(self.barriers, 1 - turn))


def usable(value: object, what: str) -> ShmemTensor:
    if not isinstance(value, ShmemTensor):
        type_error(f"{what} must come from create_shmem_tensor or create_shmem_signal, not {type(value).__name__}")
    recorder = require_kernel("symmetric memory")
    if value.conflict:
        runtime_error(value.conflict)
    if value.whole not in recorder.state(_Created):
        runtime_error(f"{what} was created by another kernel. Symmetric memory ends with the call that creates it")
    if not value.lifetime.actual.is_open:
        runtime_error(f"{what} ended with the loop or branch at {value.lifetime.loc}. Create it before that")
    for expr in (*value.origin, *value.valid):
        recorder.scalars.require_in_scope(expr)
    return value


def own_pe(group: str) -> Expr:
    """Returns this process's number in `group`. It is read once, ahead of all loops, so that they stay parallel."""
    recorder = require_kernel("my_symbolic_pe")
    if group not in (pes := recorder.state(_OwnPes)):
        with recorder.inside(recorder.top):
            pes[group] = emit(exchanges.Member(Var("my_pe", 0, MAX_PES - 1), group)).var
    return pes[group].expr
