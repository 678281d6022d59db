"""Scheduling for a target, and the schedule's printer and verifier."""

import dataclasses
import functools
import re

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.backends.cpu.processor import NAMED
from pypto.backends.cpu.scheduling import target_for
from pypto.backends.triton.scheduling import TARGET as GPU
from pypto.error import InternalError
from pypto.ir import nodes as ir
from pypto.ir.aliasing import disjoint
from pypto.ir.dtype import INT32
from pypto.ir.expr import ONE, Var
from pypto.ir.fingerprint import fingerprint
from pypto.ir.location import NOWHERE
from pypto.passes.causes import Hazard, Ordering
from pypto.passes.pipeline import optimise
from pypto.schedule import terms
from pypto.schedule.nodes import Group, Independence, Pack
from pypto.schedule.pipeline import schedule
from pypto.schedule.printer import print_schedule
from pypto.schedule.verifier import verify_schedule

CPU = target_for(NAMED["avx2"])

Rows = Tensor[[DYNAMIC, STATIC]]


def normalise(x: Rows, weight: Tensor, out: Rows):
    for i in pypto.loop(0, x.shape[0], 16):
        e = pypto.exp(x[i : i + 16, :])
        out[i:, :] = e / pypto.sum(e, -1, keepdim=True)


def project(x: Rows, weight: Tensor, out: Rows):
    """The softmax down the columns keeps its iterations from being merged."""
    for i in pypto.loop(0, x.shape[0], 16):
        out[i:, :] = pypto.softmax(x[i : i + 16, :] @ weight, 0)


def overhang(x: Rows, weight: Tensor, out: Rows):
    for i in pypto.loop(0, x.shape[0], 16):
        out[i:, :] = pypto.view(x, [16, 128], [i, 0], valid_shape=[16, 128]) @ weight


def tiled(x: Rows, weight: Tensor, out: Rows):
    for i in pypto.loop(0, x.shape[0], 16):
        for j in pypto.loop(0, 128, 32):
            out[i:, j:] = x[i : i + 16, j : j + 32] + 1.0


def arguments():
    return torch.ones(40, 128), torch.ones(128, 128), torch.zeros(40, 128)


@functools.cache
def recorded(function):
    pypto.jit(function)(*arguments())
    return pypto.get_last_function().kernel.program


def optimised(function):
    return optimise(recorded(function), disjoint(3))


def found(kind, result):
    return [node for node in ir.walk(result.program.body) if isinstance(node, kind)]


def after_each_pass(function, target):
    texts = {}

    def note(name, result):
        if not isinstance(result, ir.Program):
            texts[name] = print_schedule(result)

    schedule(optimised(function), target, note)
    return texts


def test_a_schedule_prints_its_nests_groups_and_sweeps():
    text = """\
kernel normalise(&x: FP32[$x_dim0, 128], &weight: FP32[128, 128], &out: FP32[$out_dim0, 128]):
  parallel over [$i], inspected by:
    for $i in range(div($x_dim0 + 15, 16)):
  for $i in range(div($x_dim0 + 15, 16)):
    group over [$row0 < min($x_dim0 - 16*$i, 16)]:
      one row of [&tile: FP32[16, 128], &tile.1: FP32[16, 1]]
      sweep over $column < 128:
        &tile[$row0, $column] = exp(&x[16*$i + $row0, $column])
        &tile.1[$row0, 0] reduce add= &tile[$row0, $column]
      sweep over $column < 128:
        &out[16*$i + $row0, $column] if [$out_dim0 - 16*$i - $row0 - 1] >= 0 = div(\
&tile[$row0, $column], &tile.1[$row0, 0])
"""
    assert print_schedule(schedule(optimised(normalise), CPU)) == text


def test_explain_shows_the_schedule_after_each_pass(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    text = pypto.jit(normalise).explain(*arguments(), show="schedule")
    _, *sections = re.split(r"== Schedule after (\w+) ==", text)
    listings = dict(zip(sections[::2], sections[1::2], strict=True))
    assert list(listings) == ["lower", *(each.__name__ for each in CPU.after_lowering)]
    assert (listings["lower"].count("stage over"), listings["lower"].count("group over")) == (3, 0)
    assert (listings["fuse"].count("stage over"), listings["fuse"].count("group over")) == (0, 1)
    assert "parallel over" not in listings["fuse"] and "parallel over" in listings["form_nests"]
    assert "== IR" not in text


def test_packing_is_a_pass_of_the_cpus_alone():
    cpu, gpu = after_each_pass(project, CPU), after_each_pass(project, GPU)
    assert [name for name, text in cpu.items() if "= pack &weight" in text] == ["pack_operands"]
    assert "pack_operands" not in gpu and not any("pack" in text for text in gpu.values())


def test_only_the_cpu_pads_a_copy_of_an_operand_that_may_overhang():
    def padded_and_stages(target):
        stages = [stage for group in found(Group, schedule(optimised(overhang), target)) for stage in group.stages]
        (product,) = (stage.value for stage in stages if isinstance(stage.value, terms.MatmulResult))
        return [operand.padded is not None for operand in product.operands], len(stages)

    assert padded_and_stages(CPU) == ([True, False], 3)
    assert padded_and_stages(GPU) == ([False, False], 2)


@pytest.mark.parametrize("function", [normalise, project, overhang, tiled])
@pytest.mark.parametrize("targets", [(CPU, GPU), (GPU, CPU)], ids=["cpu first", "gpu first"])
def test_scheduling_for_one_target_leaves_the_program_fit_for_another(function, targets):
    alone = [print_schedule(schedule(optimised(function), target)) for target in targets]
    program = optimised(function)
    before = fingerprint(program)
    schedules = [schedule(program, target) for target in targets]
    assert list(map(print_schedule, schedules)) == alone
    assert fingerprint(program) == before


# Each of these plants one fault in a schedule.


def leave_a_tile(result):
    result.program.body.append(ir.Fill(INT32, (1,), (ONE,), 0))


def count_by_an_unknown_scalar(result):
    found(ir.Loop, result)[0].trips = Var("unknown", 0, 9).expr


def take_a_group_out_of_its_loop(result):
    result.program.body.append(found(ir.Loop, result)[0].body.pop())


def reverse_the_groups(result):
    found(ir.Loop, result)[0].body.reverse()


def keep_a_shared_temporary_in_one_row(result):
    group = found(Group, result)[1]
    group.row_buffers.append(group.sweeps[0][0].target.buffer)


def change_a_dtype(result):
    sweep = found(Group, result)[0].sweeps[0]
    sweep[0] = dataclasses.replace(sweep[0], value=terms.Constant(INT32, 0))


def drop_the_rows(result):
    found(Group, result)[0].rows = ()


def cut_a_reduction_into_columns(result):
    found(Group, result)[0].columns_are_independent = True


def pack_too_late(result):
    (pack,) = found(Pack, result)
    result.program.body.remove(pack)
    result.program.body.append(pack)


def make_a_level_dependent(result):
    result.independence[found(ir.Loop, result)[1].var] = Independence((Hazard(Ordering.PRINT, None, NOWHERE),))


def put_work_between_levels(result):
    found(ir.Loop, result)[0].body.append(ir.Print("debug", ("between",)))


@pytest.mark.parametrize(
    ("function", "plant", "rule"),
    [
        (normalise, leave_a_tile, "tiles have been lowered"),
        (normalise, count_by_an_unknown_scalar, "scalars are in scope"),
        (normalise, take_a_group_out_of_its_loop, "a stage's scalars are in scope"),
        (project, take_a_group_out_of_its_loop, "a loop's own buffer is used only inside it"),
        (project, reverse_the_groups, "a temporary is written first"),
        (project, keep_a_shared_temporary_in_one_row, "a group's own rows are used only by it"),
        (normalise, change_a_dtype, "a stage keeps the dtype"),
        (normalise, drop_the_rows, "a group's stages have its rows"),
        (normalise, cut_a_reduction_into_columns, "only one sweep can be cut into columns"),
        (project, pack_too_late, "packing comes first"),
        (tiled, make_a_level_dependent, "a nest's levels are independent"),
        (tiled, put_work_between_levels, "only scalars stand between a nest's levels"),
    ],
)
def test_the_verifier_names_the_rule_that_is_broken(function, plant, rule):
    result = schedule(optimised(function), CPU)
    verify_schedule(result)
    plant(result)
    with pytest.raises(InternalError, match=f"breaks the rule that {rule}"):
        verify_schedule(result)


def test_the_tests_verify_after_every_pass():
    def faulty(result, _):
        drop_the_rows(result)

    target = dataclasses.replace(GPU, after_lowering=(*GPU.after_lowering, faulty))
    with pytest.raises(InternalError, match=r"(?s)invalid schedule: a Group.*test_pipeline\.py.*group over \[\]"):
        schedule(optimised(normalise), target)
