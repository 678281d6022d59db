"""The disk cache's key: it must tell apart all programs that differ, and no others."""

import dataclasses
import enum
import hashlib

import torch

import pypto
from pypto import DT_FP16, DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.ir import nodes as ir
from pypto.ir.expr import Expr, Var
from pypto.ir.fingerprint import fingerprint
from pypto.ir.location import Location
from pypto.ir.printer import print_program

Rows = Tensor[[DYNAMIC, STATIC]]


def kernel(x: Rows, table: Tensor, out: Rows):
    total, count = pypto.zeros(4, 4), 0
    for i in pypto.loop(0, x.shape[0], 4):
        tile = x[i : i + 4, :]
        if table[i // 4] > 0:
            half = pypto.cast(tile, DT_FP16)
            total = total + pypto.matmul(half, half, DT_FP32, b_trans=True)
            count = count + 1
        out[i:, :] = pypto.cumsum(total, -1) - pypto.amax(tile, -1, keepdim=True)
    out[count:, :] = pypto.concat(pypto.topk(total, 2)[:1] * 2, -1)


def traced():
    pypto.jit(kernel)(torch.ones(8, 4), torch.ones(2, dtype=torch.int32), torch.zeros(8, 4))
    return pypto.get_last_function().kernel.program


def digest():
    return hashlib.sha256(fingerprint(traced()).encode()).hexdigest()


def records_in(value, found):
    if isinstance(value, list | tuple):
        for each in value:
            records_in(each, found)
    elif dataclasses.is_dataclass(value) and id(value) not in found:
        found[id(value)] = value
        records_in([getattr(value, field.name) for field in dataclasses.fields(value)], found)
    return found


def another(value):
    match value:
        case None:
            return ir.Register("until", 0, 1)
        case bool():
            return not value
        case int() | float() | Expr():
            return value + 1
        case str():
            return value + "x"
        case enum.Enum():
            return next(member for member in type(value) if member is not value)
        case Var():
            return Var(value.name, value.least, value.most)
        case frozenset():
            return value | {ir.Register("extra", 0, 1)}
        case list() | tuple():
            return value[:-1] if value else type(value)([0])
    first = next(field.name for field in dataclasses.fields(value) if field.name != "loc")
    return dataclasses.replace(value, **{first: another(getattr(value, first))})


def test_every_field_of_every_part_counts():
    program, tried = traced(), set()
    original = fingerprint(program)
    for record in records_in(program, {}).values():
        for name in (field.name for field in dataclasses.fields(record) if field.name != "loc"):
            if (field := f"{type(record).__name__}.{name}") not in tried:
                tried.add(field)
                value = vars(record)[name]
                vars(record)[name] = another(value)
                assert fingerprint(program) != original, field
                vars(record)[name] = value
    assert fingerprint(program) == original
    assert {"Buffer.addressed", "Loop.promised_parallel", "Cast.saturate", "Register.most", "Ref.shape"} <= tried


def test_what_the_printer_leaves_out_counts():
    def program(most=9, addressed=True):
        x = ir.Buffer("x", DT_FP32, (Var("rows", 0, most).expr,), addressed=addressed)
        return ir.Program("k", [x], [])

    programs = [program(), program(most=10), program(addressed=False)]
    assert len(set(map(print_program, programs))) == 1
    assert len(set(map(fingerprint, programs))) == 3


def test_two_things_that_look_alike_are_not_one():
    a, b = (ir.Buffer("x", DT_FP32, (Expr(4),)) for _ in range(2))
    assert fingerprint(ir.Program("k", [], [ir.Copy(a, b)])) != fingerprint(ir.Program("k", [], [ir.Copy(a, a)]))


def test_source_lines_do_not_count():
    program = traced()
    original = fingerprint(program)
    for node in ir.walk(program.body):
        node.loc = Location("elsewhere.py", 1, "other")
    assert fingerprint(program) == original


def test_it_is_the_same_for_another_trace_and_in_another_process(run_python, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1234")
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    theirs = run_python(f"import runpy; print(runpy.run_path({__file__!r})['digest']())")
    assert digest() == digest() == theirs
