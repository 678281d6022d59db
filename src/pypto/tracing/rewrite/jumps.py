"""Turns `break`, `continue`, `return` and `while` into flags, `if` and `for`, which can depend on run-time values.

Both arms of a run-time branch are recorded, so neither may really jump. A jump sets a flag, and what it would have
skipped moves into the other arm, or under a test of that flag:

    for i in items:          broken = False
        if done(i):          for i in items:        # a `StoppingLoop`, which ends once `broken` is true
            break                if not broken:
        work(i)                      if done(i):
                                         broken = True
                                     else:
                                         work(i)
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pypto.tracing.control_flow.places import RESULT
from pypto.tracing.rewrite.syntax import DEFINITIONS, HOOKS, assign, at, call, load, own_statements

_RETURNED = f"{HOOKS}returned"

Block = list[ast.stmt]
Jump = ast.Break | ast.Continue | ast.Return


class StoppingLoop(ast.For):
    """A `for` that ends once the name `stop` is true. One made from a `while` has nothing to iterate over."""

    stop: str
    is_while: bool


class LoopJump(ast.Pass):
    """Marks where a jump out of the innermost loop stood."""


class LoopFlags(NamedTuple):
    broken: str  # the loop has ended
    skipping: str  # the rest of this iteration is skipped


def _jumps(block: Sequence[Any]) -> Iterator[Jump]:
    """Yields the jumps that leave a block, other than from a `finally`."""
    for node in block:
        if isinstance(node, Jump):
            yield node
        elif isinstance(node, ast.For | ast.While):
            yield from (each for each in _jumps(node.body) if isinstance(each, ast.Return))
            yield from _jumps(node.orelse)
        elif not isinstance(node, DEFINITIONS):
            for part in ("body", "orelse", "handlers", "cases"):
                yield from _jumps(getattr(node, part, ()))


def _ends_in_jump(block: Block) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _ends_in_jump(last.body) and _ends_in_jump(last.orelse)
    return isinstance(last, Jump)


def is_endless(loop: ast.While) -> bool:
    """Whether a `while` has a constant test, and nothing in it that could leave it."""
    exits = (ast.Break, ast.Continue, ast.Return, ast.Raise, ast.Yield, ast.YieldFrom)
    return isinstance(loop.test, ast.Constant) and not any(isinstance(each, exits) for each in ast.walk(loop))


def _set(value: bool, *flags: str) -> Block:
    return [assign(flag, ast.Constant(value)) for flag in flags]


def _unless(flag: str, block: Block) -> Block:
    return [ast.If(ast.UnaryOp(ast.Not(), load(flag)), block, [])] if block else []


def _at(origin: ast.AST, block: Block) -> Block:
    """Gives the new statements the line of `origin`."""
    return [x if hasattr(x, "lineno") else at(origin, x) for x in block]


def remove_jumps(function: ast.FunctionDef, numbers: Iterator[int]) -> None:
    """Replaces the jumps in a function's body. `numbers` tell apart the flags of different loops."""
    body, remover = function.body, _Remover(numbers)
    finals = (getattr(node, "finalbody", ()) for node in own_statements(body))
    if any(not isinstance(jump, ast.Return) for block in finals for jump in _jumps(block)):
        return  # that discards an exception, which no flag can
    if not any(_jumps([each for each in body if not isinstance(each, ast.Return)])):
        function.body = remover.block(body, None, keeps_return=True)
        return
    last = [] if _ends_in_jump(body) else _at(function, [ast.Return(None)])
    body = remover.block(body + last, None)
    function.body = _at(function, [*_set(False, _RETURNED), *body, ast.Return(load(RESULT))])


class _Remover:
    def __init__(self, numbers: Iterator[int]) -> None:
        self._numbers = numbers

    def block(self, block: Block, loop: LoopFlags | None, keeps_return: bool = False) -> Block:
        done: Block = []
        for position, statement in enumerate(block):
            if isinstance(statement, Jump):
                return done + ([statement] if keeps_return else _at(statement, self._flags(statement, loop)))
            if not any(_jumps([statement])):
                done += self._statement(statement, loop)
                continue
            rest = block[position + 1 :]
            if isinstance(statement, ast.If) and _ends_in_jump(statement.body):
                statement.orelse, rest = statement.orelse + rest, []
            elif isinstance(statement, ast.If) and _ends_in_jump(statement.orelse):
                statement.body, rest = statement.body + rest, []
            return done + self._statement(statement, loop) + _at(statement, self._unless_left(rest, loop))
        return done

    def _unless_left(self, block: Block, loop: LoopFlags | None) -> Block:
        return _unless(loop.skipping if loop else _RETURNED, self.block(block, loop))

    def _flags(self, jump: Jump, loop: LoopFlags | None) -> Block:
        leaves: Block = []
        if loop:
            flags = [loop.skipping] if isinstance(jump, ast.Continue) else loop
            leaves = [LoopJump(), *_set(True, *flags)]
        if isinstance(jump, ast.Return):
            return [assign(RESULT, jump.value or ast.Constant(None)), *_set(True, _RETURNED), *leaves]
        return leaves

    def _statement(self, node: Any, loop: LoopFlags | None) -> Block:
        if isinstance(node, ast.For) or (isinstance(node, ast.While) and not is_endless(node)):
            return _at(node, self._loop(node, loop))
        if isinstance(node, DEFINITIONS):
            return [node]
        skips_else = hasattr(node, "handlers") and any(_jumps(node.body))
        for owner in itertools.chain([node], getattr(node, "handlers", ()), getattr(node, "cases", ())):
            if hasattr(owner, "body"):
                owner.body = self.block(owner.body, loop)
        if hasattr(node, "orelse"):
            node.orelse = _at(node, (self._unless_left if skips_else else self.block)(node.orelse, loop))
        return [node]

    def _loop(self, node: ast.For | ast.While, outer: LoopFlags | None) -> Block:
        kinds, number = {type(jump) for jump in _jumps(node.body)}, next(self._numbers)
        flags = LoopFlags(f"{HOOKS}broken{number}", f"{HOOKS}skipping{number}")
        may_break, item = bool(kinds - {ast.Continue}), f"{HOOKS}item{number}"
        body = _set(False, flags.skipping) * bool(kinds) + self.block(node.body, flags)
        orelse = self.block(node.orelse, outer)
        before = _set(False, flags.broken) * may_break
        if isinstance(node, ast.While):
            stop = f"{HOOKS}stop{number}"
            first, again = ([assign(stop, call(HOOKS, "fails", x))] for x in (copy.deepcopy(node.test), node.test))
            before += first
            body += [ast.If(load(flags.broken), _set(True, stop), again)] if may_break else again
        elif may_break:
            stop, body = flags.broken, [ast.Assign([node.target], load(item)), *body]
        else:
            node.body, node.orelse = _at(node, body), orelse
            return [node]
        iterable = node.iter if isinstance(node, ast.For) else ast.Constant(None)
        orelse = _unless(flags.broken, orelse) if may_break else orelse
        stopping = StoppingLoop(ast.Name(item, ast.Store()), iterable, _unless(stop, body), orelse)
        stopping.stop, stopping.is_while = stop, isinstance(node, ast.While)
        after: Block = [ast.If(load(_RETURNED), _set(True, *outer), [])] if outer and ast.Return in kinds else []
        return [*before, stopping, *after]
