"""The printer and the verifier."""

import dataclasses

import pytest

from pypto.error import InternalError
from pypto.ir import nodes as ir
from pypto.ir.dtype import FP16, FP32
from pypto.ir.expr import ONE, ZERO, Var, as_exprs, minimum
from pypto.ir.location import Location
from pypto.ir.printer import print_program
from pypto.ir.verifier import verify


def example():
    rows = Var("rows", 0, ir.MAX_EXTENT).expr
    x = ir.Buffer("x", FP32, (rows,), is_external=True)
    i = Var.below("i", rows)
    index = (ir.axes((4,))[0] + i.expr,)
    tile = ir.Load(FP32, (4,), (minimum(rows - i.expr, 4),), x.ref, index, loc=Location("k.py", 3, "k"))
    twice = ir.Elementwise(FP32, tile.shape, tile.valid, "add", (tile, tile))
    body = [tile, twice, ir.If(i.expr % 2, [ir.Store(x.ref, index, twice)], [])]
    return ir.Program("my kernel", [x], [ir.Loop(i, rows, body)])


def test_equal_programs_print_alike():
    text = """\
kernel my_kernel(&x: FP32[$rows]):
  for $i in range($rows):
    %0: FP32[4] valid [min($rows - $i, 4)] = load &x, [@0 + $i]
    %1: FP32[4] valid [min($rows - $i, 4)] = elementwise add, [%0, %0]
    if mod($i, 2):
      store &x, [@0 + $i], %1, set
"""
    assert print_program(example()) == print_program(example()) == text
    assert "[@0 + $i]  # k.py:3" in print_program(example(), locations=True)


def test_things_of_one_name_are_told_apart():
    first, second = ir.Register("n", 0, 1), ir.Register("n", 0, 1)
    text = print_program(ir.Program("k", [], [ir.Set(first, ONE), ir.Set(second, ZERO), ir.Set(first, ZERO)]))
    assert text.splitlines()[1:] == ["  set !n, 1", "  set !n.1, 0", "  set !n, 0"]


def fill(dtype=FP32, shape=(4,)):
    return ir.Fill(dtype, shape, as_exprs(shape), 0)


FULL = as_exprs((4,))
BROKEN = {
    "operands are in scope": lambda x, t: ir.Store(x.ref, ir.axes((4,)), fill()),
    "an entry for each axis": lambda x, t: ir.Store(x.ref, (), t),
    "its own axes": lambda x, t: ir.Store(x.ref, (ir.lookup(0).expr,), t),
    "a load keeps the dtype": lambda x, t: ir.Load(FP16, (4,), FULL, x.ref, ir.axes((4,))),
    "none empty": lambda x, t: fill(shape=(0,)),
    "its number of operands": lambda x, t: ir.Elementwise(FP32, (4,), FULL, "add", (t,)),
    "the result's extents": lambda x, t: ir.Elementwise(FP32, (4,), (ONE,), "add", (t, t)),
    "a cast changes the dtype": lambda x, t: ir.Cast(FP32, (4,), FULL, t),
    "a bitcast keeps the size": lambda x, t: ir.Bitcast(FP16, (4,), FULL, t),
    "pieces fill the axis": lambda x, t: ir.Concat(FP32, (4,), FULL, (t, t), 0),
    "a move fills a local": lambda x, t: ir.Move(x, t),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_each_broken_rule_is_named(rule):
    program, tile = example(), fill()
    program.body.append(tile)
    verify(program)
    program.body.append(BROKEN[rule](program.parameters[0], tile))
    with pytest.raises(InternalError, match=rule):
        verify(program)


def test_nothing_outlives_its_block():
    program = example()
    (loop,) = program.body
    tile = loop.body[0]
    for stray in (ir.Cast(FP16, tile.shape, FULL, tile), ir.Set(ir.Register("n", 0, 9), loop.var.expr)):
        with pytest.raises(InternalError, match="in scope"):
            verify(dataclasses.replace(program, body=[loop, stray]))
