"""The registers and masks that take padding through a local, from where it is written to where it is read."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pypto.ir import nodes as ir
from pypto.ir.dtype import BOOL
from pypto.ir.names import derived


@dataclass
class LocalPadding:
    """The padding of one axis of a local. Only a local that is always replaced whole has an `end`."""

    end: ir.Register | None
    holes: ir.Buffer | None
    harmless_to: str | None


class Locals:
    """What is known of each local, from all the writes to it that have been seen."""

    def __init__(self, body: ir.Block) -> None:
        self.paddings: dict[ir.Buffer, dict[int, LocalPadding]] = defaultdict(dict)
        self.partial: dict[ir.Buffer, set[int]] = defaultdict(set)  # the axes on which a value moved in is not full
        self.has_grown = False
        self._stored, self._opaque = set[ir.Buffer](), set[ir.Buffer]()
        self.extend(ir.walk(body))

    def extend(self, nodes: Iterable[ir.Node]) -> set[ir.Buffer]:
        """Takes in more of the program. Returns the locals that it is the first to store to, whose padding is reset."""
        first = set()
        for node in nodes:
            if isinstance(node, ir.Copy):
                self._opaque.add(node.target)
            elif isinstance(node, ir.Store):
                first |= {node.ref.buffer} - self._stored
                self._stored.add(node.ref.buffer)
                if node.ref.dtype is not node.ref.buffer.dtype:
                    self._opaque.add(node.ref.buffer)
        for buffer in first:
            self.paddings[buffer], self.partial[buffer] = {}, set()
        return first

    def is_followed(self, ref: ir.Ref) -> bool:
        """Whether padding is followed through `ref`. All of an argument is data."""
        return not ref.buffer.is_external and ref.buffer not in self._opaque and ref.dtype is ref.buffer.dtype

    def note_partial(self, buffer: ir.Buffer, axis: int) -> None:
        if buffer not in self._stored and axis not in self.partial[buffer]:
            self.partial[buffer].add(axis)
            self.has_grown = True

    def note(self, buffer: ir.Buffer, axis: int, has_holes: bool, harmless_to: str | None) -> None:
        """Gives an axis of `buffer` the register or the mask that such padding needs."""
        is_stored, old = buffer in self._stored, self.paddings[buffer].get(axis)
        end = None if is_stored else ir.Register(derived("padding", buffer.name), 0, buffer.shape[axis].high)
        new = dataclasses.replace(old) if old else LocalPadding(end, None, harmless_to)
        if (has_holes or is_stored) and not new.holes:
            new.holes = ir.Buffer(derived("padding", buffer.name), BOOL, buffer.shape)
        if new.harmless_to != harmless_to:
            new.harmless_to = None
        self.paddings[buffer][axis] = new
        self.has_grown |= new != old
