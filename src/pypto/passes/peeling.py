"""Takes `is_loop_begin` and `is_loop_end` out of loops that multiply, so that every iteration is alike.

The first iteration is written out ahead of the loop. What only the last one does, at its end, follows the loop.
"""

from __future__ import annotations

import dataclasses

from pypto.ir import expr as ex
from pypto.ir import nodes as ir
from pypto.ir.exchanges import Exchange
from pypto.ir.expr import ZERO, Var, as_exprs
from pypto.ir.names import derived
from pypto.ir.traverse import Substitution, cloned, operands, replaced, variables, variables_of
from pypto.passes.dead_code import remove_dead_code
from pypto.passes.liveness import privatise, remove_dead_stores
from pypto.passes.simplify import simplify
from pypto.passes.tuning import Tuning


def peel_loops(program: ir.Program, _: Tuning | None = None) -> ir.Program:
    if not any(map(_is_irregular, ir.walk(program.body))):
        return program

    def peel_if_innermost(node: ir.Node) -> ir.Block | None:
        """Peels only the innermost such loop: each level that is peeled doubles the code."""
        if isinstance(node, ir.Loop) and _is_irregular(node) and not any(map(_is_irregular, ir.walk(node.body))):
            return [_peeled(node)]
        return None

    program = dataclasses.replace(program, body=replaced(program.body, peel_if_innermost))
    for run in (simplify, remove_dead_code, remove_dead_stores, remove_dead_code, privatise):
        program = run(program)
    return program


def _has_first(loop: ir.Loop) -> bool:
    is_first = ex.is_zero(loop.var.expr)
    return any(isinstance(x, ir.If) and x.condition in (is_first, 1 - is_first) for x in ir.walk(loop.body))


def _last(loop: ir.Loop) -> ir.If | None:
    last = loop.body[-1]
    is_end = isinstance(last, ir.If) and last.condition == ex.is_zero(loop.trips - 1 - loop.var.expr)
    return last if is_end and isinstance(last, ir.If) and not last.otherwise else None


def _is_irregular(loop: ir.Node) -> bool:
    if not isinstance(loop, ir.Loop) or not loop.body or loop.until or not (_has_first(loop) or _last(loop)):
        return False
    nodes = list(ir.walk(loop.body))
    return any(isinstance(x, ir.Matmul) for x in nodes) and not any(
        isinstance(x, ir.Allocate | Exchange) for x in nodes
    )


def _peeled(loop: ir.Loop) -> ir.If:
    body, before, after = loop.body, ir.Block(), ir.Block()
    if last := _last(loop):
        body, after = _sunk(loop, last)
    if _has_first(loop):
        before, trips = cloned(body, Substitution({loop.var: ZERO})), ex.maximum(loop.trips - 1, 0)
        var = Var.below(loop.var.name, trips)
        rest = dataclasses.replace(
            loop, var=var, trips=trips, body=cloned(body, Substitution({loop.var: var.expr + 1}))
        )
    else:
        rest = dataclasses.replace(loop, body=body)
    return ir.If(ex.truth(loop.trips), [*before, rest, *after], [], loc=loop.loc)


def _sunk(loop: ir.Loop, last: ir.If) -> tuple[ir.Block, ir.Block]:
    """Returns the body without `last`, and `last` as code for after the loop, fed through locals and registers."""
    body, after, renamed = loop.body[:-1], ir.Block(), Substitution({loop.var: loop.trips - 1})
    users = list(ir.walk(last.then))
    used = {tile for node in users for tile in operands(node)}
    tiles = [node for node in body if isinstance(node, ir.Tile) and node in used]
    scalars = {var for node in users for var in variables(node)}.union(*(x.vars for t in tiles for x in t.valid))
    for var in sorted(scalars & variables_of(body), key=lambda var: var.age):
        register, fresh = ir.Register(var.name, var.low, var.high), Var(var.name, var.low, var.high)
        body.append(ir.Set(register, var.expr))
        after.append(ir.Get(fresh, register))
        renamed.scalars[var] = fresh.expr
    for tile in tiles:
        local = ir.Buffer(derived("temporary"), tile.dtype, as_exprs(tile.shape), addressed=False)
        body.append(ir.Move(local, tile, loc=tile.loc))
        after.append(renamed(ir.Load(tile.dtype, tile.shape, tile.valid, local.ref, ir.axes(tile.shape), loc=tile.loc)))
        renamed.objects[tile] = after[-1]
    return body, after + cloned(last.then, renamed)
