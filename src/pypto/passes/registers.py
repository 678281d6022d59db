"""Finds the reads of registers that can see only one expression."""

from __future__ import annotations

from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var

Contents = dict[ir.Register, Expr]


def known_reads(body: ir.Block) -> dict[Var, Expr]:
    """The value of each such `Get`. A loop is taken to preserve a register until its body is seen not to."""
    known: dict[Var, Expr] = {}
    varying: set[tuple[ir.Loop, ir.Register]] = set()

    def run(block: ir.Block, held: Contents) -> Contents:
        for node in block:
            if isinstance(node, ir.Set):
                held[node.register] = node.value.substitute(known)
            elif isinstance(node, ir.Get):
                if (value := held.setdefault(node.register, node.var.expr)).atom is not node.var:
                    known[node.var] = value
            elif isinstance(node, ir.If):
                condition = node.condition.substitute(known)
                if condition.is_const:
                    held = run(node.then if condition.const else node.otherwise, held)
                else:
                    then, otherwise = run(node.then, dict(held)), run(node.otherwise, held)
                    held = {register: value for register, value in then.items() if otherwise.get(register) == value}
            elif isinstance(node, ir.Loop):
                held = {register: value for register, value in held.items() if (node, register) not in varying}
                after = run(node.body, dict(held))
                varying.update((node, register) for register, value in held.items() if after.get(register) != value)
        return held

    while True:
        assumed = len(varying)
        known.clear()
        run(body, {})
        if len(varying) == assumed:
            return known
