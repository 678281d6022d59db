"""Turns a derived program into one that loops over a batch, so that a Jacobian takes one launch and not one a row."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.expr import ZERO, Var
from pypto.ir.traverse import BlockRewriter
from pypto.passes.copies import zero_local
from pypto.passes.liveness import Liveness

Access = ir.Load | ir.Store | ir.ReadScalar


def batched(program: ir.Program, mapped: Collection[int]) -> ir.Program | None:
    """Returns the program with a first axis of samples on the `mapped` parameters, which include all that it writes.

    None if it looks at one of those in a shape of another size, which would reach into the next sample.
    """
    size = Var("samples", 0, ir.MAX_EXTENT).expr
    stacks = {
        x: dataclasses.replace(x, shape=(size, *x.shape)) for n, x in enumerate(program.parameters) if n in mapped
    }
    refs = (node.ref for node in ir.walk(program.body) if isinstance(node, Access) and node.ref.buffer in stacks)
    if any(ref.buffer.is_packed or ref.capacity != ex.product(ref.shape) for ref in refs):
        return None
    sample = Var.below("sample", size)

    class Stacker(BlockRewriter):
        def rewrite(self, original: ir.Node) -> ir.Block:
            if isinstance(node := self.copy(original), Access) and (stack := stacks.get(node.ref.buffer)):
                node.ref = ir.Ref(stack, node.ref.dtype, (size, *node.ref.shape))
                node.index = (sample.expr, *node.index)
            return [node]

    resets: ir.Block = []  # of the state that starts as zeros, which one sample must not leave to the next
    for state in sorted(Liveness(program.body).at_entry, key=lambda state: state.name):
        resets += zero_local(state) if isinstance(state, ir.Buffer) else [ir.Set(state, ZERO)]
    loop = ir.Loop(sample, size, resets + Stacker().block(program.body))
    return dataclasses.replace(program, parameters=[stacks.get(x, x) for x in program.parameters], body=[loop])
