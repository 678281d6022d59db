"""Which Python object a tensor is, where that depends on the path taken.

After `t = a if flag else b`, the write `t[:] = 0` must change `a` or `b`. So `t` is an object of its own, with the
number of the real one in a register. All three join an alias set, and a write to one is repeated on each other whose
number turns out to be the same.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Generic, TypeVar

from pypto.ir.expr import Expr, as_expr
from pypto.ir.nodes import Register
from pypto.language import recording

Owner = TypeVar("Owner")


class Identity(Generic[Owner]):
    """Tensors are held weakly throughout: one that Python has dropped need not be kept up to date."""

    def __init__(self, owner: Owner) -> None:
        self.number, self.owner = next(recording.tensor_numbers), weakref.ref(owner)
        self.register: Register | None = None  # of a tensor that a merge made
        self.last_write = 0  # by the recorder's clock
        self._alias_set: weakref.WeakValueDictionary[int, Identity[Owner]] | None = None

    def at_run_time(self) -> Expr:
        """Returns the tensor's number, counted from the start of the trace so that traces give equal programs."""
        recorder = recording.current()
        return recorder.get(self.register) if self.register else as_expr(self.number - recorder.clock.first_tensor)

    def alias_set(self) -> list[Identity[Owner]]:
        """Returns the members of its alias set, itself included, oldest first."""
        return sorted(self._alias_set.values(), key=lambda each: each.number) if self._alias_set else [self]

    def may_be(self) -> list[Owner]:
        """Returns the other tensors that this one may turn out to be."""
        others = (x.owner() for x in self.alias_set() if x is not self and (self.register or x.register))
        return [other for other in others if other is not None]

    @staticmethod
    def unite(identities: Iterable[Identity[Owner]]) -> None:
        members = {each.number: each for identity in identities for each in identity.alias_set()}
        united = weakref.WeakValueDictionary(members)
        for member in members.values():
            member._alias_set = united
