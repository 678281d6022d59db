"""Eager mode's evaluator, which gives each node to the interpreter as it is recorded.

The program is straight-line code: a loop records its body again for each iteration, and a branch records one arm. It
runs on the arguments' own memory, so that they overlap as they would in a launch. What it wrote is then taken back, and
is written again by an ordinary launch, of which autograd and the checker hear as of any other.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from pypto.backends import printing
from pypto.backends.interpreter.machine import Array, Machine
from pypto.backends.interpreter.scalars import evaluate
from pypto.error import runtime_error
from pypto.ir import nodes as ir
from pypto.ir.exchanges import Exchange
from pypto.ir.expr import Expr, Var, as_expr
from pypto.ir.traverse import written_in
from pypto.language import recording
from pypto.language.tensor.variable import Variable
from pypto.passes.padding.stepwise import StepwiseExclusion
from pypto.runtime import routing, torch_internals
from pypto.runtime.launches import Launch
from pypto.runtime.torch_tensors import computed, span_of


def _bytes_in(tensor: torch.Tensor) -> Array:
    """Returns a tensor's own memory, with a last axis for the bytes of an element."""
    size = tensor.element_size()
    if not tensor.numel():
        return np.empty((*tensor.shape, size), np.uint8)
    memory = memoryview((ctypes.c_uint8 * span_of(tensor)).from_address(tensor.data_ptr()))
    return np.ndarray((*tensor.shape, size), np.uint8, memory, strides=(*(x * size for x in tensor.stride()), 1))


class _VariableValues(dict[Var, Any]):
    """The values of the variables. Those that no node defines are the arguments' sizes."""

    def __init__(self, recorder: recording.Recorder) -> None:
        self._sizes = recorder.sizes

    def __missing__(self, var: Var) -> Any:
        return np.int64(self._sizes.hint(var.expr))


class EagerCall:
    """One eager call. It is the `recording.EagerEvaluator` of its recorder."""

    def __init__(self, recorder: recording.Recorder) -> None:
        self._recorder, self._done, self._executed = recorder, 0, ir.Block()
        self._machine, self._padding = Machine(ir.Program(recorder.name, [], []), ()), StepwiseExclusion()
        self._machine.scalars = _VariableValues(recorder)
        self._tensors: list[torch.Tensor] = []  # which keep their memory alive
        self._arguments: dict[ir.Buffer, Array] = {}  # their memory. The machine has a dense copy of a strided one
        self._before: dict[ir.Buffer, Array] = {}  # what each held when it was first written
        self._unrounded: weakref.WeakSet[Variable] = weakref.WeakSet()
        self.has_branched = False  # so the program is not all of the kernel

    def bind(self, parameter: ir.Buffer, tensor: torch.Tensor) -> None:
        with torch_internals.without_overrides():
            if routing.memory_of(tensor.device) != routing.HOST:
                runtime_error(f"eager mode runs on the CPU, and `{parameter.name}` is on `{tensor.device}`. Move it")
            self._tensors.append(tensor := computed(tensor.detach()))
            self._arguments[parameter] = memory = _bytes_in(tensor)
        self._machine.memory[parameter] = np.ascontiguousarray(memory).reshape(-1)

    def note_unrounded(self, variable: Variable) -> None:
        self._unrounded.add(variable)

    def catch_up(self) -> None:
        """Runs the nodes that have been recorded since the last time."""
        nodes = self._recorder.top.nodes
        while self._done < len(nodes):
            node, self._done = nodes[self._done], self._done + 1
            if any(isinstance(each, Exchange) for each in ir.walk([node])):
                runtime_error("a kernel that communicates cannot run eagerly. Look into it with pypto.debug_print")
            self._run(self._padding.nodes_for(node))

    def _run(self, block: ir.Block) -> None:
        written = [each for each in written_in(block) if each in self._arguments]
        self._before |= {each: self._arguments[each].copy() for each in written if each not in self._before}
        # The recorder goes on building on these nodes as it made them, so they keep their changes only at the end.
        changed = [(node, dict(vars(node))) for node in ir.walk(block) if node in self._padding.changes]
        try:
            for node, _ in changed:
                vars(node).update(self._padding.changes[node])
            with np.errstate(all="ignore"):
                self._machine.run(block)
        finally:
            for node, fields in changed:
                vars(node).update(fields)
        self._executed += block
        for buffer in written:
            self._share(buffer)

    def _share(self, written: ir.Buffer) -> None:
        """Brings the dense copies in step with memory, after a write to an argument."""
        memory, dense = self._arguments[written], self._machine.memory
        if not memory.flags.c_contiguous:
            memory[...] = dense[written].reshape(memory.shape)
        for buffer, other in self._arguments.items():
            if buffer is not written and not other.flags.c_contiguous and np.may_share_memory(memory, other):
                dense[buffer] = other.flatten()

    @contextlib.contextmanager
    def iteration(self, name: str, count: int, trips: Expr) -> Iterator[Expr]:
        """Brackets one iteration, and yields its counter. That is no constant, so tiles have their compiled shapes."""
        self._round()
        var, register, loc = Var.below(name, trips), ir.Register(name, 0, ir.ENDLESS), self._recorder.here()
        self._recorder.scalars.declare(var)
        self._run([ir.Set(register, as_expr(count), loc=loc), ir.Get(var, register, loc=loc)])
        with self._padding.iteration(var):
            yield var.expr
        self._round()

    def _round(self) -> None:
        """Rounds the 16-bit tensors, as the memory does in which a compiled loop keeps them."""
        for variable in list(self._unrounded):
            variable.round()
        self._unrounded.clear()

    def carry(self, tiles: Iterable[ir.Tile]) -> None:
        self._padding.carry(tiles)

    def knows(self, expr: Expr) -> bool:
        return all(var in self._machine.scalars or self._recorder.sizes.covers(var.expr) for var in expr.vars)

    def scalar(self, expr: Expr) -> int:
        with np.errstate(all="ignore"):
            return int(evaluate(expr, self._machine.scalars))

    def elements(self, source: ir.Tile | ir.Ref) -> Array:
        """Returns the valid elements of a tile, or all those of some memory, as numbers."""
        if isinstance(source, ir.Ref):
            return printing.numbers(self._machine.corner(source, source.shape), source.dtype).copy()
        return printing.numbers(self._machine.tiles[source], source.dtype).copy()

    def take_back(self) -> None:
        """Gives the arguments their old contents. The machine keeps the new ones."""
        self._machine.memory |= {buffer: self._machine.memory[buffer].copy() for buffer in self._before}
        for buffer, contents in reversed(self._before.items()):
            self._arguments.pop(buffer)[...] = contents

    def body(self) -> ir.Block:
        """Returns the nodes that have run."""
        for node, fields in self._padding.changes.items():
            vars(node).update(fields)
        return self._executed

    def hand_over(self, launch: Launch) -> None:
        """Gives the tensors of a launch what the kernel wrote."""
        parameters, written = launch.kernel.program.parameters, launch.kernel.signature.written
        for parameter, tensor in itertools.compress(zip(parameters, launch.tensors, strict=True), written):
            memory, contents = _bytes_in(tensor), self._machine.memory.get(parameter)
            memory[...] = 0 if contents is None else contents.reshape(memory.shape)
