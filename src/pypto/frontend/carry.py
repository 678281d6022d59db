"""Gives a Python name one value where run-time paths meet: after a branch, and round and after a loop."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pypto.error import runtime_error
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr
from pypto.language.recorder import Recorder, Region, warn
from pypto.language.scalar import SymbolicScalar, is_scalar, is_symbolic, to_expr
from pypto.language.storage import Choice, Memory, Storage
from pypto.language.tensor import Tensor
from pypto.language.variable import State, TileType, Variable, changing_type

UNBOUND: Any = object()


@dataclass
class Snapshot:
    """A tensor as it was at the end of one path. One of run-time shape has no tile."""

    tensor: Tensor
    storage: Storage
    identity: Expr
    tile: ir.Tile | None = None
    type: TileType | None = None


def _is_sequence(value: object) -> bool:
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make"))


def _rebuild(like: Any, items: list[Any]) -> Any:
    return getattr(like, "_make", type(like))(items)


def leaves(value: object) -> list[Any]:
    return [leaf for item in value for leaf in leaves(item)] if _is_sequence(value) else [value]  # type: ignore[attr-defined]


def same(a: Any, b: Any) -> bool:
    """Whether a read could not tell which of the two it got. An in-place reshape counts as its source."""
    if a is b:
        return True
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return b.shares_memory_with(a)
    if is_scalar(a) and is_scalar(b):
        return SymbolicScalar(a).expr == SymbolicScalar(b).expr
    if _is_sequence(a) and type(a) is type(b):
        return len(a) == len(b) and all(map(same, a, b))
    return type(a) is type(b) and isinstance(a, float | str) and a == b


def freeze(value: Any) -> Any:
    """`value` as it is now, with a `Snapshot` for each tensor in it."""
    if _is_sequence(value):
        return _rebuild(value, [freeze(item) for item in value])
    if not isinstance(value, Tensor) or value.is_empty():
        return value
    used, storage = value.last_use, value.storage
    value.last_use = used
    snapshot = Snapshot(value, storage, value.identity_now())
    if isinstance(storage, Variable):
        snapshot.tile = None if storage.state.conflict else storage.peek()
    elif all(extent.is_const for extent in storage.shape):
        snapshot.tile = storage.read()
    snapshot.type = snapshot.tile and TileType(storage.dtype, snapshot.tile.shape)
    return snapshot


def can_carry(start: Any, end: Any) -> bool:
    """Whether a loop could hand `end` on in place of `start`."""
    if is_scalar(start):
        return is_scalar(end)
    a, b = freeze(start), freeze(end)
    return isinstance(a, Snapshot) and isinstance(b, Snapshot) and a.type is not None and a.type == b.type


def thaw(value: Any) -> Any:
    if _is_sequence(value):
        return _rebuild(value, [thaw(item) for item in value])
    return value.tensor if isinstance(value, Snapshot) else value


class Meeting:
    """The point after a loop or branch, where the paths that end in `ends` meet. One name's values meet at a time."""

    def __init__(self, recorder: Recorder, name: str, ends: Sequence[Region], condition: Expr | None = None) -> None:
        self.recorder, self.name, self.ends, self.condition = recorder, name, ends, condition
        self.home = ends[-1].parent or recorder.top

    def merge(self, values: Sequence[Any]) -> Any:
        """Records each frozen value at the end of its path. What it gives is read with `resolve` after they meet."""
        last = values[-1]
        if _is_sequence(last) and all(type(x) is type(last) and len(x) == len(last) for x in values):
            return _rebuild(last, [self.merge(items) for items in zip(*values, strict=True)])
        tensors = [(end, x) for end, x in zip(self.ends, values, strict=True) if isinstance(x, Snapshot)]
        scalars = [(end, x) for end, x in zip(self.ends, values, strict=True) if is_scalar(x)]
        if tensors:
            return self._merge_tensors(tensors)
        if scalars:
            return self._merge_scalars(scalars)
        bound = [x for x in values if x is not UNBOUND and x is not None] or [x for x in values if x is not UNBOUND]
        if len(bound) > 1 and all(isinstance(x, float) for x in bound) and not same(*bound):
            message = f"`{self.name}` is a float, which cannot vary at run time: after this it is always {bound[-1]}"
            warn(message, self.ends[-1].loc)
        if bound and _is_sequence(bound[-1]):
            return _rebuild(bound[-1], [self.merge(self._alone(x, values, bound[-1])) for x in bound[-1]])
        return bound[-1] if bound else UNBOUND

    @staticmethod
    def _alone(item: Any, values: Sequence[Any], owner: Any) -> list[Any]:
        return [item if value is owner else UNBOUND for value in values]

    def _merge_scalars(self, arrivals: list[tuple[Region, Any]]) -> Any:
        values = [value for _, value in arrivals]
        exprs = [SymbolicScalar(value).expr for value in values]
        if len(set(exprs)) == 1 and (len(values) > 1 or not is_symbolic(values[0])):
            return values[-1]
        if self.condition is not None and all(end.joined for end in self.ends):
            return SymbolicScalar.of(ex.select(self.condition, exprs[0], exprs[-1]), concrete=False)
        register = ir.Register(self.name, min(0, *(x.low for x in exprs)), max(0, *(x.high for x in exprs)))
        for end, value in arrivals:
            with self.recorder.inside(end):
                self.recorder.emit(ir.Set(register, to_expr(value)))
        return register

    def _merge_tensors(self, arrivals: list[tuple[Region, Snapshot]]) -> Any:
        first, last = arrivals[0][1], arrivals[-1][1]
        if first.tensor is last.tensor or last.tensor.shares_memory_with(first.tensor):
            return last.tensor
        if first.tensor.shares_memory_with(last.tensor):
            return first.tensor
        a, b = first.storage, last.storage
        in_memory = isinstance(a, Memory | Choice) and isinstance(b, Memory | Choice)
        if self.condition is not None and in_memory and (a.dtype, len(a.shape)) == (b.dtype, len(b.shape)):
            return Tensor.holding(Choice(self.name, self.recorder, self.condition, a, b), last.tensor.format)
        if first.type != last.type and self.condition is None:
            return last.tensor  # scratch, which the loop leaves with a new type
        holder = TensorHolder(self.recorder, self.name, self.home)
        if first.type is None or first.type != last.type:
            holder.variable.state = holder.variable.state._replace(
                conflict=f"`{self.name}` is {first.type or 'of run-time shape'} or {last.type or 'of run-time shape'}, "
                f"depending on the path taken at {self.ends[-1].loc}. Give it one static shape and dtype on every path"
            )
            return Tensor.holding(holder.variable)
        for end, snapshot in arrivals:
            with self.recorder.inside(end):
                holder.put(snapshot)
        return holder


class TensorHolder:
    """A hidden variable, with the identity of the object that was last put into it."""

    def __init__(self, recorder: Recorder, name: str, home: Region) -> None:
        self.variable = Variable(name, recorder, home)
        self._identity = ir.Register(f"{name}_identity", 0, ex.HIGHEST)
        self._family: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._format = None

    def put(self, snapshot: Snapshot) -> None:
        assert snapshot.tile is not None and snapshot.type is not None
        self.variable.assign(snapshot.tile, snapshot.type.dtype)
        self.variable.recorder.emit(ir.Set(self._identity, snapshot.identity))
        self._format = snapshot.tensor.declared_format  # type: ignore[assignment]
        for member in snapshot.tensor.relatives():
            self._adopt(member)

    def take(self) -> Tensor:
        variable, recorder = self.variable, self.variable.recorder
        variable.state = State(variable.state.type, recorder.region, True)
        tensor = Tensor.of(variable.peek(), variable.dtype, self._format)
        tensor.name = tensor.storage.name = variable.name
        tensor.last_use = 0
        tensor.identity = ir.Register(f"{variable.name}_identity", 0, ex.HIGHEST)
        recorder.emit(ir.Set(tensor.identity, recorder.get(self._identity)))
        self._adopt(tensor)
        return tensor

    def _adopt(self, tensor: Tensor) -> None:
        tensor.family = self._family
        self._family[tensor.id] = tensor


def resolve(merged: Any, recorder: Recorder) -> Any:
    """The Python value for what `Meeting.merge` or `Carried` left, read at the present point."""
    if _is_sequence(merged):
        return _rebuild(merged, [resolve(item, recorder) for item in merged])
    if isinstance(merged, ir.Register):
        return SymbolicScalar.of(recorder.get(merged), concrete=False)
    return merged.take() if isinstance(merged, TensorHolder) else merged


class Carried:
    """A name that one iteration rebinds and the next reads. `varying` says which of its leaves change."""

    def __init__(self, recorder: Recorder, name: str, body: Region, frozen: Any, varying: frozenset[int]) -> None:
        self._recorder, self._name, self._body = recorder, name, body
        numbers = iter(range(len(leaves(frozen))))

        def hold(value: Any) -> Any:
            if _is_sequence(value):
                return _rebuild(value, [hold(item) for item in value])
            return self._hold(value) if next(numbers) in varying else thaw(value)

        with recorder.inside(body.parent or recorder.top):
            self.holders = hold(frozen)
        self.at_top = resolve(self.holders, recorder)

    def _hold(self, value: Any) -> Any:
        if is_scalar(value):
            register = ir.Register(self._name, ex.LOWEST, ex.HIGHEST)
            self._recorder.emit(ir.Set(register, to_expr(value)))
            return register
        if not isinstance(value, Snapshot) or value.tile is None:
            return thaw(value)
        holder = TensorHolder(self._recorder, self._name, self._recorder.region)
        holder.put(value)
        return holder

    def hand_on(self, value: Any) -> None:
        """Records, at the end of the body, what the next iteration gets."""
        arrivals = zip(leaves(self.holders), leaves(self.at_top), leaves(freeze(value)), strict=True)
        for holder, top, new in arrivals:
            if isinstance(holder, ir.Register) and is_scalar(new):
                self._recorder.emit(ir.Set(holder, to_expr(new)))
            elif isinstance(holder, TensorHolder) and isinstance(new, Snapshot) and new.type == holder.variable.type:
                self._refuse_rotation(top, new)
                holder.put(new)
            elif isinstance(holder, ir.Register | TensorHolder):
                before = holder.variable.type if isinstance(holder, TensorHolder) else "a scalar"
                after = (new.type or "of run-time shape") if isinstance(new, Snapshot) else f"a {type(new).__name__}"
                runtime_error(changing_type(self._name, before, after, self._body))

    def _refuse_rotation(self, top: Tensor, new: Snapshot) -> None:
        """The body was recorded before `top` was known to stand for this argument too."""
        members = new.tensor.relatives()
        strangers = [x for x in members if x.family is not top.family and isinstance(x.storage, Memory)]
        if top.is_changed and strangers:
            runtime_error(
                f"`{self._name}` is written in the loop at {self._body.loc}, and is another argument in each iteration. "
                "Choose between the arguments with an `if` instead"
            )
