"""A loop-carried place: one iteration rebinds it, and the next reads it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from pypto.ir.expr import Expr
from pypto.language import tiles
from pypto.language.regions import Region, TileType
from pypto.language.scalars.floats import SymbolicFloat
from pypto.language.scalars.integers import is_scalar, is_symbolic
from pypto.language.tensor.branches import describe, refuse_changing_type
from pypto.language.tensor.contents import TensorObject
from pypto.language.tensor.declaration import ZeroDim
from pypto.language.tensor.storage import Memory
from pypto.language.tensor.variable import Variable
from pypto.tracing.control_flow.facts import Carried
from pypto.tracing.control_flow.phis import (
    FLOAT,
    SCALAR,
    FloatPhi,
    Phi,
    PhiType,
    ScalarPhi,
    TensorPhi,
    TensorSnapshot,
    phi_type,
    resolve,
    snapshot,
)
from pypto.tracing.control_flow.places import leaves, map_leaves
from pypto.tracing.control_flow.trace import Trace


class LoopCarried:
    """One carried place. Each leaf that changes has a phi, which is written ahead of the loop and at its back edge."""

    def __init__(self, trace: Trace, place: str, body: Region, initial: Any, fact: Carried, iteration: Expr) -> None:
        self._trace, self._place, self._body = trace, place, body
        numbers = itertools.count()
        with trace.inside(body.parent or trace.top):
            self._phis = map_leaves(lambda leaf: self._enter(leaf, next(numbers), fact), initial)
        self.at_header = resolve(self._phis, iteration)
        self._began = trace.clock.tick()
        merged = (x.contents.identity for x in leaves(self.at_header) if isinstance(x, TensorObject))
        self._aliases = {x.number: {each.number for each in x.alias_set()} for x in merged if x.register}

    def _enter(self, leaf: Any, number: int, fact: Carried) -> Any:
        if not (number in fact.leaves and phi_type(leaf)) or isinstance(leaf, TensorObject):
            return leaf.tensor if isinstance(leaf, TensorSnapshot) else leaf
        trace = self._trace
        if isinstance(leaf, TensorSnapshot):
            phi: Phi = TensorPhi(trace, self._place, trace.region)
        elif is_scalar(leaf) and number not in fact.floats:
            phi = ScalarPhi(trace, self._place, is_quotient=number in fact.quotients)
        else:
            phi = FloatPhi(trace, self._place)
        phi.put(leaf)
        return phi

    def back_edge(self, value: Any) -> Any:
        """Records that the next iteration gets `value`. Returns it with the phis in it, for use after the loop."""
        phis, news = [x if isinstance(x, Phi) else None for x in leaves(self._phis)], leaves(snapshot(value))
        if len(phis) != len(news):
            refuse_changing_type(self._place, f"{len(phis)} values", len(news), self._body)
        for phi, new in zip(phis, news, strict=True):
            if phi and phi_type(new) != phi.type and (phi.type, phi_type(new)) != (FLOAT, SCALAR):
                after = describe(new.type) if isinstance(new, TensorSnapshot) else f"a {type(new).__name__}"
                refuse_changing_type(self._place, phi.type, after, self._body)
            if phi:
                phi.put(new)
        remaining = iter(phis)
        return map_leaves(lambda leaf: next(remaining) or leaf, value)

    def may_have_missed_writes(self, value: Any, first_number: int) -> bool:
        """Whether the next iteration may get an older tensor that is outside the phi's alias set, after a write."""
        for old, new in zip(leaves(self.at_header), leaves(value), strict=False):
            if old is new or not (isinstance(old, TensorObject) and isinstance(new, TensorObject)):
                continue
            if (known := self._aliases.get(old.contents.identity.number)) is not None:
                older = (x for x in new.contents.identity.alias_set() if x.number < first_number)
                missed = [x for x in older if x.number not in known]
                if missed and any(x.last_write > self._began for x in (old.contents.identity, *missed)):
                    return True
        return False


@dataclass(frozen=True)
class Undefined:
    """A leaf of the first value that is made up for a carried place which is unbound, or None, before its loop."""

    type: PhiType | None
    default: Any = None  # the number that the program reads while the place is missing


def undefined_like(value: Any) -> Any:
    """Returns a first value for a place that ends the body as `value`, unless that has no phi or names memory."""
    tensors = [leaf.contents for leaf in leaves(value) if isinstance(leaf, TensorObject)]
    is_tile = (not isinstance(x.resolved(), Memory) and x.tile_type() for x in tensors)
    if not any(map(phi_type, leaves(value))) or not all(is_tile):
        return None

    def undefined(leaf: object) -> object:
        varies = isinstance(leaf, TensorObject | SymbolicFloat) or is_symbolic(leaf)
        return Undefined(phi_type(leaf)) if varies else leaf

    return map_leaves(undefined, value)


def undefined_with_default(default: Any, value: Any) -> Undefined | None:
    """Returns a first value for an item that reads as `default` until it is given `value`, if one type holds both."""
    if is_scalar(value):
        return Undefined(None if is_scalar(default) else FLOAT, default)
    if phi_type(value) == FLOAT:
        return Undefined(FLOAT, default)
    found = undefined_like(value)
    kind = found.type if isinstance(found, Undefined) else None
    if isinstance(kind, TileType) and (kind.dtype.is_float or is_scalar(default)):
        return Undefined(kind, default)
    return None


def instantiate(undefined: Any, trace: Trace) -> Any:
    """Returns the first value with an unwritten tensor, a zero or the default for each `Undefined` in it."""

    def value(leaf: object) -> object:
        if not isinstance(leaf, Undefined):
            return leaf
        if not isinstance(leaf.type, TileType):
            return float(leaf.default or 0) if leaf.type == FLOAT else leaf.default or 0
        if leaf.default is None:
            tensor = trace.tracer.tensor(Variable("local", trace, trace.region, leaf.type))
        else:
            dtype, shape = leaf.type
            tensor = trace.tracer.tensor(Variable.of(tiles.fill(leaf.default, dtype, shape), dtype, "local"))
        tensor.contents.declared.zero_dim = ZeroDim.IN_SPELLINGS  # so that the body's value decides
        return tensor

    return map_leaves(value, undefined)
