"""Finds the reads of registers that can see only one expression."""

from __future__ import annotations

from collections import ChainMap, defaultdict

from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var

Contents = ChainMap[ir.Register, Expr | None]  # with a map for what each open block has changed. None is unknown


def known_reads(body: ir.Block, inlines_branches: bool = True) -> dict[Var, Expr]:
    """Returns the value of each `Get` that can see only one expression.

    A loop is assumed to preserve a register until its body is seen not to. If the caller `inlines_branches` whose
    condition is constant, a value may use the variables of such an arm.
    """
    known: dict[Var, Expr] = {}
    varying: dict[ir.Loop, set[ir.Register]] = defaultdict(set)

    def run(block: ir.Block, held: Contents) -> Contents:
        for node in block:
            if isinstance(node, ir.Set):
                given = node.value.substitute(known)
                held[node.register] = None if given.is_large else given
            elif isinstance(node, ir.Get):
                if (value := held.get(node.register)) is None:
                    held[node.register] = node.var.expr
                else:
                    known[node.var] = value
            elif isinstance(node, ir.If):
                condition = node.condition.substitute(known)
                if condition.is_const and inlines_branches:
                    run(node.then if condition.const else node.otherwise, held)
                else:
                    a, b = run(node.then, held.new_child()), run(node.otherwise, held.new_child())
                    held.update({x: a.get(x) if a.get(x) == b.get(x) else None for x in (*a.maps[0], *b.maps[0])})
            elif isinstance(node, ir.Loop):
                held.update(dict.fromkeys(varying[node]))
                changes = run(node.body, held.new_child()).maps[0]
                varying[node].update(x for x, value in changes.items() if held.get(x) not in (None, value))
        return held

    while True:
        assumed = sum(map(len, varying.values()))
        known.clear()
        run(body, ChainMap())
        if sum(map(len, varying.values())) == assumed:
            return known
