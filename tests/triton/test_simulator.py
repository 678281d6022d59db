"""Proofs that the simulated GPU can fail: each takes one safeguard out of code that is right with it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pypto
from pypto import DT_FP32, DT_INT32, Tensor
from pypto.backends.triton import accesses, plan, residency, runs
from pypto.backends.triton.code import Code
from tools.simulated_gpu.memory import DeviceFaultError
from tools.simulated_gpu.ptx import Module, UnsupportedError


def reads_its_store(x: Tensor, y: Tensor):
    y[0] = x[0] + 1
    y[1, :255] = y[0, 1:] * 2


def overwrites_its_load(x: Tensor, y: Tensor):
    y[0, :255] = x[0, 1:]
    x[0] = x[1] + 1


def reuses_scratch(x: Tensor, y: Tensor):
    counts = pypto.tensor([64], DT_INT32)
    for i in pypto.loop(4):
        counts[i * 16 :] = x[0, i * 16 : i * 16 + 16].to(torch.int32)
    count, kept = counts[40], pypto.tensor([8, 128], DT_FP32)
    doubled = x[:8, :128] * 2.0
    kept[:] = doubled - pypto.amax(doubled, -1, keepdim=True) + count
    for i in pypto.loop(8):
        y[i, :128] = kept[i] + 1.0


def carries_through_memory(x: Tensor, y: Tensor):
    for i in pypto.loop(7):
        x[i + 1, :255] = x[i, 1:] + 1


def has_two_groups(x: Tensor, y: Tensor):
    y[:4] = x[:4] + 1
    x[:2, :255] = y[:2, 1:]


def branches(x: Tensor, y: Tensor):
    flag = x[:1, :8].to(torch.int32)[0, 1]
    y[0] = x[0] + 1
    if flag > 0:
        x[1, :255] = y[0, 1:]


def has_scratch_for_each_program(x: Tensor, y: Tensor):
    for i in pypto.loop(16):
        (rows := pypto.tensor([2, 256], DT_FP32))[:] = x[:2] + i
        y[i:, :] = rows[:1, 1:] + rows[1:, :255]


def is_inspected(x: Tensor, y: Tensor):
    for i in pypto.loop(16):
        (rows := pypto.tensor([2, 256], DT_FP32))[:] = x[:2] + i
        y[i * 3 % 16 :, :] = rows[:1, 1:] + rows[1:, :255]


def passes_a_scalar_between_launches(x: Tensor, y: Tensor):
    at = 0
    for i in pypto.loop(3):
        at = (at * 2 + i) % 5
        y[at:] = x[:8] + y[at : at + 8]


def run(function):
    """Returns the tensors after a call."""
    x = torch.arange(16 * 256.0).view(16, 256) % 97
    pypto.jit(function)(x, y := torch.zeros(16, 256))
    return x, y


def without_barriers_from(caller, do=Code.do):
    """Returns a `Code.do` that drops the barriers which the function `caller` asks for."""

    def forgetful(code, statement, *args, **kwargs):
        asking = sys._getframe(1)
        while asking.f_code.co_name in ("barrier", "_wait_for"):
            asking = asking.f_back
        if (statement, asking.f_code.co_qualname) != ("tl.debug_barrier()", caller):
            do(code, statement, *args, **kwargs)

    return forgetful


@pytest.mark.parametrize(
    ("function", "caller", "is_resident", "lowered"),
    [
        (reads_its_store, "BufferAccess.load", True, []),
        (overwrites_its_load, "BufferAccess.store", True, []),
        (reuses_scratch, "BufferAccess.store", True, []),
        (has_two_groups, "GroupWriter.write", False, []),
        (carries_through_memory, "KernelWriter.loop", False, []),
        (branches, "KernelWriter.node", False, []),
        (has_scratch_for_each_program, "NestWriter._rectangular", False, ["WIDE"]),
        (is_inspected, "NestWriter.loop", False, ["WIDE"]),
        (passes_a_scalar_between_launches, "KernelWriter.publish", False, ["WIDE", "HEAVY"]),
    ],
)
def test_each_kind_of_barrier_is_needed(function, caller, is_resident, lowered, gpu, monkeypatch):
    monkeypatch.setattr(runs, "MAX_STAGES", runs.MAX_STAGES * is_resident)
    for threshold in lowered:
        monkeypatch.setattr(plan, threshold, 1)
    with monkeypatch.context() as reference:
        reference.setenv("PYPTO_BACKEND", "interpreter")
        expected = run(function)
    torch.testing.assert_close(run(function), expected, rtol=0, atol=0)
    monkeypatch.setattr(Code, "do", without_barriers_from(caller))
    with pytest.raises(DeviceFaultError, match=r"a race in .* another warp, with no barrier between"):
        run(function)


def test_a_race_between_blocks(gpu, monkeypatch):
    def shift(x: Tensor, y: Tensor):
        doubled = x[:, :] * 2
        y[:] = doubled - pypto.amax(doubled, -1, keepdim=True)
        x[:15] = y[1:]

    monkeypatch.setattr(plan, "WIDE", 1)
    monkeypatch.setattr(residency, "ELEMENTS", 256)
    monkeypatch.setattr(residency.Residency, "_stay_apart", lambda *_: True)
    with pytest.raises(DeviceFaultError, match=r"a race in `[xy]`: .* by another block"):
        run(shift)


@pypto.jit
def linear(x: Tensor, weight: Tensor, out: Tensor):
    out[:] = pypto.matmul(x, weight, DT_FP32, b_trans=True)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (r"bar\.sync\s+0;", "", "a race in shared memory: .* no barrier between"),
        (r"cp\.async\.wait_group\s+\d;", "", "a copy that has not been waited for"),
        (r"wgmma\.wait_group\S* \d;", "", "a race in shared memory"),
        (r"(st\.global\S* \[ \S+ \+) 0 \]", r"\1 16 ]", "a stray access, outside the 16,384 bytes of `out`"),
        (r"(st\.global\S* \[ \S+ \+) 0 \]", r"\1 2 ]", "a misaligned access"),
        (r"\[(\w+)_param_2\]", r"[\1_param_0]", "a stray store to `x`, which the program only reads"),
        (r"bar\.sync\s+0;", "setp.eq.u32 p, %tid.x, 0; @p bar.sync 0;", "a barrier that some threads do not reach"),
        (r"shl\.b32", "szext.clamp.s32", "the simulator lacks `szext.clamp.s32`"),
        (r"add\.s32", "add.sat.s32", "the simulator lacks `add.sat.s32`"),
    ],
)
def test_a_fault_in_compiled_code_is_caught(old, new, complaint, gpu, monkeypatch):
    x, weight = (torch.arange(64 * 512.0).view(64, 512).remainder(n).bfloat16() for n in (7, 5))
    linear(x, weight, out := torch.zeros(64, 64))
    assert torch.equal(out, x.float() @ weight.float().T)
    monkeypatch.setattr(gpu, "parse", lambda ptx: Module(re.sub(old, new, ptx)))
    with pytest.raises((DeviceFaultError, UnsupportedError), match=complaint):
        linear(x, weight, out)


def test_scratch_is_poisoned(gpu, monkeypatch):
    monkeypatch.setattr(runs, "MAX_STAGES", 0)
    store = accesses.BufferAccess.store
    monkeypatch.setattr(accesses.BufferAccess, "store", lambda *args: args[1].is_external and store(*args))
    assert run(has_scratch_for_each_program)[1].isnan().any()


PROGRAM = """
import sys, torch, torch_npu, pypto
from pypto.backends.triton import elements

def double(x: pypto.Tensor):
    x[:] = x * 2

for device in sys.argv[1:]:
    pypto.jit(double)(x := torch.ones(3, device=device))
    print(x.tolist())
elements.Elements.write_mask = lambda *_: None
try:
    pypto.jit(double)(torch.ones(3))
except Exception:
    pass
"""


def test_the_command_fails_even_if_the_program_hides_the_fault(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "tools.simulated_gpu", tmp_path / "program.py", "cpu", "npu"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "[2.0, 2.0, 2.0]\n" * 2), done.stderr
    assert "a stray access, outside the 12 bytes of `x`" in done.stderr
