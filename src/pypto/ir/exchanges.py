"""The nodes by which the processes of a group communicate. They run in program order, and none is ever removed.

Each member, or *PE*, holds a copy of a symmetric tensor: its data, and its int32 counters. Data moves by ordinary
loads and stores, on a *window*: a buffer that stands for one PE's copy from an `Open` to the next `Close`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Final, Literal

from pypto.ir.dtype import DataType
from pypto.ir.expr import Expr, Var
from pypto.ir.nodes import Block, Buffer, Index, Node, Shape, walk

# A set of counters: one for each label and each block of this shape. The barriers have a set of their own.
Bank = Shape | Literal["barrier"]
BARRIER: Final = "barrier"

MAX_PES = 1024


@dataclass(eq=False)
class Symmetric:
    """A symmetric tensor, as one `Create` makes it. With no dtype it has counters and no data."""

    name: str
    group: str
    size: int  # of the group
    dtype: DataType | None
    shape: tuple[int, ...]
    banks: tuple[Bank, ...] = ()  # those that the program mentions


@dataclass(eq=False)
class Exchange(Node):
    site: int = field(default=0, kw_only=True)  # its number among the program's exchanges, as recorded

    @property
    def scalars(self) -> Index:
        """The node's expressions, in the order of its fields."""
        parts = (part for value in vars(self).values() for part in (value if type(value) is tuple else (value,)))
        return tuple(part for part in parts if isinstance(part, Expr))


@dataclass(eq=False)
class Member(Exchange):
    """Sets `var` to this process's PE."""

    var: Var
    group: str


@dataclass(eq=False)
class OnTensor(Exchange):
    tensor: Symmetric


@dataclass(eq=False)
class Create(OnTensor):
    """Gives every PE a new copy, all zero, and returns once all have it."""


@dataclass(eq=False)
class Transfer(OnTensor):
    """Brackets one load or store, which touches no more of `window` than the box of `extents` at `offsets`."""

    window: Buffer
    mode: Literal["get", "set", "add"]
    pe: Expr
    offsets: Index
    extents: Index


@dataclass(eq=False)
class Open(Transfer):
    """Binds the window to `pe`'s copy. In mode `add` it locks the copy, so that one PE adds at a time."""


@dataclass(eq=False)
class Close(Transfer):
    pass


@dataclass(eq=False)
class OnCounter(OnTensor):
    bank: Bank
    counter: Expr  # its number in the bank, or -1 if there is no such counter or it cannot hold `value`
    value: Expr
    label: Expr  # this and `offsets` are the user's own terms for the counter, kept for error messages
    offsets: Index


@dataclass(eq=False)
class Signal(OnCounter):
    """Changes the counter that `pe` holds, or every PE's. Whoever sees that also sees all earlier stores."""

    pe: Expr | None
    adds: bool


@dataclass(eq=False)
class Wait(OnCounter):
    """Returns once this PE's counter equals `value`."""

    clears: bool


@dataclass(eq=False)
class ClearCounters(OnTensor):
    """Zeroes this PE's counters, except the barriers'."""


def exchanges_in(block: Block) -> list[Exchange]:
    return [node for node in walk(block) if isinstance(node, Exchange)]


def complete(body: Block) -> None:
    """Numbers the exchanges, and lists each tensor's banks. Both need the whole program."""
    for site, node in enumerate(exchanges_in(body)):
        node.site = site
        if isinstance(node, OnCounter) and node.bank not in node.tensor.banks:
            node.tensor.banks += (node.bank,)
