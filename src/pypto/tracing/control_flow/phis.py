"""Phis: values that depend on the path taken. The IR has no such node, so each is memory that every path writes."""

from __future__ import annotations

import dataclasses
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP64
from pypto.ir.expr import ONE, ZERO, Expr
from pypto.ir.names import derived
from pypto.language import hidden
from pypto.language.enums import TileOpFormat
from pypto.language.recording import note_extension
from pypto.language.regions import Region, TileType, VariableState
from pypto.language.scalars.arithmetic import Readings, merged
from pypto.language.scalars.floats import SymbolicFloat, is_float
from pypto.language.scalars.integers import SymbolicScalar, is_scalar
from pypto.language.scalars.positions import to_expr
from pypto.language.tensor.contents import Contents, TensorObject
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.identity import Identity
from pypto.language.tensor.sharing import Merged
from pypto.language.tensor.storage import Storage
from pypto.language.tensor.variable import Variable
from pypto.language.tensor.views import SharedView
from pypto.tracing.control_flow.places import map_leaves
from pypto.tracing.control_flow.trace import Trace

PhiType = TileType | str
SCALAR, FLOAT = "a scalar", "a float"

_ITERATION = 1 << 32  # more than any tensor's number


@dataclass
class TensorSnapshot:
    """A tensor as it was at the end of one path."""

    tensor: TensorObject
    storage: Storage
    identity: Expr
    type: TileType | None
    tile: ir.Tile | None  # of a variable, whose state is about to be rewound
    sharing: Expr


def snapshot(value: Any) -> Any:
    """Returns `value` as it is now, with a `TensorSnapshot` for each tensor in it."""

    def of(leaf: object) -> object:
        leaf = hidden.as_operand(leaf)
        if not isinstance(leaf, TensorObject) or leaf.contents.is_placeholder:
            return leaf
        leaf.contents.is_merged = True
        storage, kind = leaf.contents.resolved(), leaf.contents.tile_type()
        tile = storage.peek() if kind and isinstance(storage, Variable) else None
        tile = storage.read() if isinstance(storage, SharedView) else tile
        return TensorSnapshot(
            leaf, storage, leaf.contents.identity.at_run_time(), kind, tile, leaf.contents.sharing.kind()
        )

    return map_leaves(of, value)


def phi_type(leaf: object) -> PhiType | None:
    """Returns the type of the phi that could hold a leaf, or None if it cannot vary at run time."""
    if isinstance(leaf := hidden.as_operand(leaf), TensorObject):
        return leaf.contents.tile_type()
    if isinstance(leaf, TensorSnapshot):
        return leaf.type
    return SCALAR if is_scalar(leaf) else FLOAT if is_float(leaf) else None


class Phi(ABC):
    type: PhiType | None

    @abstractmethod
    def put(self, leaf: Any) -> None:
        """Records the value on the present path."""

    @abstractmethod
    def get(self, iteration: Expr | None) -> Any:
        """Returns the merged value. At a loop's header, `iteration` is a number that no other iteration has."""


class ScalarPhi(Phi):
    """A phi for an integer: a register with Ascend's value.

    Python's value may differ, as for `-7 // 2` or `7 / 2`. If such an integer is put before the first `get`, Python's
    value gets a phi too. One that is put later is checked on the spot, so a loop must declare a quotient at its header.
    """

    type = SCALAR

    def __init__(
        self, trace: Trace, place: str, low: int = ex.LOWEST, high: int = ex.HIGHEST, is_quotient: bool = False
    ) -> None:
        self._trace, self._register = trace, ir.Register(place, low, high)
        self._python: ir.Register | None = None
        self._float = FloatPhi(trace, place) if is_quotient else None
        self._puts: list[tuple[Region, SymbolicScalar]] = []
        self._is_read = False

    def put(self, leaf: Any) -> None:
        trace, name = self._trace, self._register.name
        scalar = leaf if isinstance(leaf, SymbolicScalar) else SymbolicScalar.of(to_expr(leaf))
        self._puts.append((trace.region, scalar))
        to_record = self._puts[-1:]
        if scalar.integer.is_ambiguous and not (self._python or self._is_read):
            self._python, to_record = ir.Register(f"{name}_in_python", ex.LOWEST, ex.HIGHEST), self._puts
        if scalar.is_quotient and not (self._float or self._is_read):
            self._float, to_record = FloatPhi(trace, name), self._puts
        for region, each in to_record:
            with trace.inside(region):
                readings = each.integer.readings(is_checked=not self._python)
                trace.emit(ir.Set(self._register, readings.ascend))
                if self._python:
                    trace.emit(ir.Set(self._python, readings.python))
                if self._float:
                    self._float.put(each.in_python())

    def get(self, iteration: Expr | None) -> SymbolicScalar:
        self._is_read, ascend = True, self._trace.get(self._register)
        readings = Readings(ascend, self._trace.get(self._python) if self._python else ascend)
        sources = [scalar.integer for _, scalar in self._puts]
        return SymbolicScalar.holding(
            merged(readings, self._float.load() if self._float else None, sources)
        ).like_result_of(*(scalar for _, scalar in self._puts))


class FloatPhi(Phi):
    """A phi for a float: a local of one element. It takes integers too."""

    type = FLOAT

    def __init__(self, trace: Trace, place: str) -> None:
        self._trace, self._buffer = trace, ir.Buffer(place, FP64, (ONE,), addressed=False)
        self._puts: list[object] = []

    def put(self, leaf: object) -> None:
        self._puts.append(leaf)
        self._trace.emit(ir.Move(self._buffer, SymbolicFloat.of(leaf).tile()))

    def get(self, iteration: Expr | None) -> SymbolicFloat:
        note_extension("merged_float")
        return self.load().like_result_of(*self._puts)

    def load(self) -> SymbolicFloat:
        return SymbolicFloat(self._trace.emit(ir.Load(FP64, (1,), (ONE,), self._buffer.ref, (ZERO,))))


class TensorPhi(Phi):
    """A phi for a tensor: a hidden variable, and a register for the identity of the tensor that was put into it."""

    def __init__(self, trace: Trace, place: str, home: Region) -> None:
        self._trace, self._variable = trace, Variable(place, trace, home)
        self._identity = ir.Register(derived("identity", place), ex.LOWEST, ex.HIGHEST)
        self._candidates: weakref.WeakSet[Identity[Contents]] = weakref.WeakSet()
        self._format: TileOpFormat | None = None
        self._zero_dims: set[ZeroDim] = set()
        self._is_torchs = False  # on any path
        self._merged = Merged(place)
        self._is_snapshot = True  # on every path

    def put(self, leaf: TensorSnapshot) -> None:
        assert leaf.type
        self._variable.assign(leaf.tile or leaf.storage.read(), leaf.type.dtype)
        self._trace.emit(ir.Set(self._identity, leaf.identity))
        self.type, self._format = leaf.type, leaf.tensor.contents.declared.format
        self._merged.put(sharing := leaf.tensor.contents.sharing, leaf.sharing, leaf.tensor.contents.is_visible)
        self._is_snapshot &= sharing.is_snapshot or sharing.is_seen
        self._zero_dims.add(leaf.tensor.contents.declared.zero_dim)
        self._is_torchs |= leaf.tensor.contents.declared.is_torchs
        self._candidates.add(leaf.tensor.contents.identity)

    def get(self, iteration: Expr | None) -> TensorObject:
        variable, trace = self._variable, self._trace
        variable.state = VariableState(variable.state.type, trace.region, is_written=True)
        tensor = trace.tracer.tensor(Variable.of(variable.peek(), variable.dtype, variable.name), self._format)
        tensor.contents.sharing.merged, tensor.contents.sharing.is_snapshot = self._merged.copy(), self._is_snapshot
        tensor.contents.declared.zero_dim = ZeroDim.shared_by(self._zero_dims)
        tensor.contents.declared.is_torchs = self._is_torchs
        identity, number = tensor.contents.identity, trace.get(self._identity)
        if iteration:
            # A line of the body gives its tensor the same number in every iteration, though Python would make a new
            # object each time. So a number that the body made is marked with the iteration as it comes round.
            is_from_body = ex.at_most(identity.at_run_time(), number) * ex.at_most(number, ex.as_expr(_ITERATION))
            number += is_from_body * iteration * _ITERATION
        identity.register = trace.emit(ir.Set(dataclasses.replace(self._identity), number)).register
        Identity.unite([identity, *self._candidates])
        return tensor


def resolve(value: Any, iteration: Expr | None = None) -> Any:
    """Returns `value`, with each phi in it read at this point."""
    return map_leaves(lambda leaf: leaf.get(iteration) if isinstance(leaf, Phi) else leaf, value)
