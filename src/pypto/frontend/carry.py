"""Gives a Python name one value where run-time paths meet: after a branch, and round and after a loop.

Each path puts its value in a *holder*: a register for a scalar, a `TensorHolder` for a tensor. `resolve` reads
the holders once the paths have met.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from pypto.error import runtime_error
from pypto.frontend import lessons
from pypto.frontend.values import (
    SCALAR,
    UNBOUND,
    Snapshot,
    each_leaf,
    freeze,
    is_absent,
    items,
    layout,
    leaves,
    rebuild,
)
from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr
from pypto.language.enums import TileOpFormat
from pypto.language.joins import changing_type, describe
from pypto.language.recorder import Recorder, Region, warn
from pypto.language.scalar import SymbolicScalar, is_scalar, is_symbolic, to_expr
from pypto.language.storage import Choice, Memory
from pypto.language.symmetric import ShmemTensor
from pypto.language.tensor import Tensor
from pypto.language.variable import State, Variable

_GENERATION = 1 << 32  # more than any tensor's id


class TensorHolder:
    """A hidden variable, with the identity of the object that was last put into it."""

    def __init__(self, recorder: Recorder, name: str, home: Region) -> None:
        self.variable = Variable(name, recorder, home)
        self.candidates: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._identity = ir.Register(f"{name}_identity", ex.LOWEST, ex.HIGHEST)
        self._format: TileOpFormat | None = None

    def put(self, snapshot: Snapshot) -> None:
        self.variable.assign(snapshot.value(), snapshot.type.dtype if snapshot.type else snapshot.storage.dtype)
        self.variable.recorder.emit(ir.Set(self._identity, snapshot.identity))
        self._format = snapshot.tensor.declared_format
        self.candidates[snapshot.tensor.id] = snapshot.tensor

    def take(self, generation: Expr | None = None) -> Tensor:
        variable, recorder = self.variable, self.variable.recorder
        variable.state = State(variable.state.type, recorder.region, is_written=True)
        tensor = Tensor.of(variable.peek(), variable.dtype, self._format)
        tensor.name = tensor.contents().name = variable.name
        identity = recorder.get(self._identity)
        if generation:  # an object that the last iteration made is not the one that this iteration makes there
            is_new = ex.at_most(ex.as_expr(tensor.id), identity) * ex.at_most(identity, ex.as_expr(_GENERATION))
            identity += is_new * generation * _GENERATION
        tensor.identity = recorder.emit(ir.Set(dataclasses.replace(self._identity), identity)).register
        relate([tensor, *self.candidates.values()])
        return tensor


def relate(tensors: Sequence[Tensor]) -> None:
    """Makes one family of the tensors and their relatives."""
    family = weakref.WeakValueDictionary({each.id: each for tensor in tensors for each in tensor.relatives()})
    for member in list(family.values()):
        member.family = family


def resolve(holders: Any, recorder: Recorder, generation: Expr | None = None) -> Any:
    """The Python value that the holders have here. At the top of a loop, `generation` numbers the iteration."""

    def read(leaf: object) -> object:
        if isinstance(leaf, ir.Register):
            return SymbolicScalar.of(recorder.get(leaf), concrete=False)
        return leaf.take(generation) if isinstance(leaf, TensorHolder) else leaf

    return each_leaf(read, holders)


class Meeting:
    """The point where the two paths that end in `ends` meet, for one name. A loop's meeting has no `condition`."""

    def __init__(self, recorder: Recorder, name: str, ends: Sequence[Region], condition: Expr | None = None) -> None:
        self._recorder, self._name, self._ends, self._condition = recorder, name, ends, condition

    def merge(self, values: Sequence[Any], winner: int = -1) -> Any:
        """Holders for the frozen values. What cannot vary at run time is taken from path `winner`, if it has one."""
        winner = winner if not is_absent(values[winner]) else ~winner
        if kept := layout(values[winner]):
            nothing = [UNBOUND] * len(items(values[winner]))
            columns = zip(*(items(x) if layout(x) == kept else nothing for x in values), strict=True)
            return rebuild(values[winner], [self.merge(column, winner) for column in columns])
        arrivals = list(zip(self._ends, values, strict=True))
        if tensors := [(end, value) for end, value in arrivals if isinstance(value, Snapshot)]:
            return self._merge_tensors(tensors)
        if all(isinstance(value, ShmemTensor) for value in values) and values[0] is not values[1]:
            return values[winner].chosen_at(self._ends[-1].loc)
        scalars = [(end, value) for end, value in arrivals if is_scalar(value)]
        numbers = [value for value in values if is_scalar(value) or isinstance(value, float)]
        if (
            len(numbers) > len(scalars)
            and len(numbers) == 2
            and (any(map(is_symbolic, numbers)) or len({*numbers}) > 1)
        ):
            message = f"`{self._name}` is a float, which cannot vary at run time: after this it is {values[winner]}"
            warn(message, self._ends[-1].loc)
        elif len(scalars) == len(numbers) > 0:
            return self._merge_scalars(scalars)
        return None if values[winner] is UNBOUND and values[~winner] is None else values[winner]

    def _merge_scalars(self, arrivals: list[tuple[Region, Any]]) -> Any:
        values = [value for _, value in arrivals]
        exprs = [SymbolicScalar(value).expr for value in values]
        for (end, value), expr in zip(arrivals, exprs, strict=True):
            with self._recorder.inside(end):
                if not self._recorder.is_in_scope(expr):
                    return value  # left over from an inner region, after which nothing reads the name
        if len(set(exprs)) == 1 and (len(values) > 1 or not is_symbolic(values[0])):
            return values[-1]
        if self._condition is not None and all(end.joined for end in self._ends):
            return SymbolicScalar.of(ex.select(self._condition, exprs[0], exprs[-1]), concrete=False)
        register = ir.Register(self._name, min(0, *(x.low for x in exprs)), max(0, *(x.high for x in exprs)))
        for end, value in arrivals:
            with self._recorder.inside(end):
                self._recorder.emit(ir.Set(register, to_expr(value)))
        return register

    def _merge_tensors(self, arrivals: list[tuple[Region, Snapshot]]) -> Any:
        first, last = arrivals[0][1], arrivals[-1][1]
        is_loop = self._condition is None
        if first.tensor is last.tensor or (is_loop and (first.type != last.type or first.type is None)):
            return last.tensor  # what a loop leaves with a new type is scratch, or a reshape of itself
        if (is_loop or first.type != last.type) and last.tensor.shares_memory_with(first.tensor):
            return last.tensor
        if first.type != last.type:
            seeded = lessons.thread.attempt.seeded
            if first.tensor.shares_memory_with(last.tensor) or last.tensor.id in seeded:
                return first.tensor
            if first.tensor.id in seeded:
                return last.tensor
        if self._condition is not None and _can_choose(first, last):
            return Tensor.holding(
                Choice.between(self._name, self._condition, first.storage, last.storage), last.tensor.format
            )
        holder = TensorHolder(self._recorder, self._name, self._ends[-1].parent or self._recorder.top)
        if first.type is None or first.type != last.type:
            conflict = (
                f"`{self._name}` is {describe(first.type)} or {describe(last.type)}, depending on the path taken "
                f"at {self._ends[-1].loc}. Give it one static shape and dtype on every path"
            )
            holder.variable.state = holder.variable.state._replace(is_written=True, conflict=conflict)
            return Tensor.holding(holder.variable)
        for end, snapshot in arrivals:
            with self._recorder.inside(end):
                holder.put(snapshot)
        return holder


def _can_choose(first: Snapshot, last: Snapshot) -> bool:
    """Whether both are memory that outlives the branch, and alike enough to be picked from at each use."""
    for each in (first, last):
        if not isinstance(each.storage, Memory | Choice) or (each.type and each.tensor.is_local):
            return False
        if isinstance(each.storage, Memory) and not each.storage.is_live:
            return False
    return first.storage.dtype is last.storage.dtype and len(first.storage.shape) == len(last.storage.shape)


class Carried:
    """A name that one iteration rebinds and the next reads. `varying` numbers the leaves that change."""

    def __init__(
        self, recorder: Recorder, name: str, body: Region, frozen: Any, varying: frozenset[int], generation: Expr
    ) -> None:
        self._recorder, self._name, self._body = recorder, name, body
        numbers = itertools.count()
        with recorder.inside(body.parent or recorder.top):
            self._holders = each_leaf(lambda leaf: self._hold(leaf, next(numbers) in varying), frozen)
        self.at_top = resolve(self._holders, recorder, generation)
        self._began = next(recorder.clock)
        tops = (top for top in leaves(self.at_top) if isinstance(top, Tensor) and top.identity)
        self._known = {top.id: {each.id for each in top.relatives()} for top in tops}

    def _hold(self, leaf: Any, varies: bool) -> Any:
        if varies and is_scalar(leaf):
            return self._recorder.emit(ir.Set(ir.Register(self._name, ex.LOWEST, ex.HIGHEST), to_expr(leaf))).register
        if varies and isinstance(leaf, Snapshot) and leaf.type:
            holder = TensorHolder(self._recorder, self._name, self._recorder.region)
            holder.put(leaf)
            return holder
        return leaf.tensor if isinstance(leaf, Snapshot) else leaf

    def hand_on(self, value: Any) -> Any:
        """Records, at the end of the body, what the next iteration gets. Gives the holders of the final value."""
        holders, news = leaves(self._holders), leaves(freeze(value))
        if len(holders) != len(news):
            runtime_error(changing_type(self._name, f"{len(holders)} values", len(news), self._body))
        for holder, new in zip(holders, news, strict=True):
            if isinstance(holder, ir.Register) and is_scalar(new):
                self._recorder.emit(ir.Set(holder, to_expr(new)))
            elif isinstance(holder, TensorHolder) and isinstance(new, Snapshot) and new.type == holder.variable.type:
                holder.put(new)
            elif isinstance(holder, ir.Register | TensorHolder):
                before = holder.variable.type if isinstance(holder, TensorHolder) else SCALAR
                after = describe(new.type) if isinstance(new, Snapshot) else f"a {type(new).__name__}"
                runtime_error(changing_type(self._name, before, after, self._body))
        held = (each if isinstance(each, ir.Register | TensorHolder) else None for each in holders)
        return each_leaf(lambda leaf: next(held) or leaf, value)

    def may_have_missed_writes(self, value: Any, born: int) -> bool:
        """Whether `value` brings round an object older than id `born`, unknown at the top, and one was written."""
        for top, new in zip(leaves(self.at_top), leaves(value), strict=False):
            if top is not new and isinstance(top, Tensor) and isinstance(new, Tensor) and top.id in self._known:
                strangers = [x for x in new.relatives() if x.id < born and x.id not in self._known[top.id]]
                is_written = any(x.last_write > self._began for x in (top, *strangers))
                if strangers and is_written:
                    return True
        return False
