"""The control flow and scalar nodes of a schedule. Kernels, the bodies of parallel loops and inspectors share it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from pypto.backends.cpu.codegen.frame import Frame
from pypto.backends.cpu.llvm.values import Value
from pypto.ir import nodes as ir
from pypto.ir.bounds import unproved
from pypto.ir.dtype import INT64


class Inline(ir.Node, ABC):
    """A statement that this backend adds to a schedule, and that writes its own code."""

    @abstractmethod
    def write(self, frame: Frame) -> None: ...


class Statements(ABC):
    """Writes `block` into the function of `frame`. Its registers start as copies of the caller's."""

    def __init__(self, frame: Frame, block: ir.Block) -> None:
        self.frame, self.f = frame, frame.function
        used = {node.register: None for node in ir.walk(block) if isinstance(node, ir.Get | ir.Set)}
        frame.registers = {register: self.f.cell(frame.initial(register)) for register in used}

    def block(self, block: ir.Block) -> None:
        for node in block:
            self.node(node)
            self.f.split_block()

    def node(self, node: ir.Node) -> None:
        frame = self.frame
        match node:
            case ir.ReadScalar(ref=ref, index=index):
                place = frame.pointer(ref.buffer, ref.offset(index) * ref.dtype.bytes)
                holds = frame.all_hold(unproved(ref.bounds(index, writing=False)))
                place = place.only_if(holds, self.f.zeros()) if holds else place
                frame.values[node.var] = place.load(ref.dtype).convert(INT64)
            case ir.Get():
                frame.values[node.var] = frame.registers[node.register].get()
            case ir.Set():
                frame.registers[node.register].set(frame.scalar(node.value))
            case ir.If():
                taken = frame.scalar(node.condition).ne(0)
                for condition, arm in ((taken, node.then), (~taken, node.otherwise)):
                    if arm:
                        with self.f.when(condition):
                            self.block(arm)
            case ir.Loop():
                self.loop(node, frame.scalar(node.trips))
            case Inline():
                node.write(frame)
            case _:
                raise AssertionError(f"{type(node).__name__} has no place in a schedule")

    @abstractmethod
    def loop(self, loop: ir.Loop, trips: Value) -> None: ...

    def counting(self, loop: ir.Loop, trips: Value, may_go_on: Callable[[], Value]) -> AbstractContextManager[Value]:
        """Emits a sequential loop, which ends early by its `until` or by `may_go_on`."""
        if loop.until is None:
            return self.f.loop(0, trips, only_while=may_go_on)
        until = self.frame.registers[loop.until]
        until.set(self.f.i64(0))
        return self.f.loop(0, trips, only_while=lambda: may_go_on() & until.get().eq(0))
