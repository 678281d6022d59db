"""`kernel.check` and `PYPTO_CHECK` as a user meets them."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from checker.blaming import blamed, check

import pypto

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


def fill(out, at):
    out[at:] = pypto.ones(4)  # <-


def make_kernel():
    @pypto.frontend.jit
    def kernel(out: pypto.Tensor([pypto.DYNAMIC]), count=3):
        for i in pypto.loop(count):
            fill(out, i * 4)

    return kernel


def test_a_finding_reads_like_a_diagnostic():
    finding = blamed(make_kernel().check(torch.zeros(10)), "overhang", (2,))
    line = fill.__code__.co_firstlineno + 1
    assert str(finding).splitlines() == [
        f"{__file__}:{line}: error: this stores to [10], outside `out`, of shape [10] [overhang]",
        f"{line:5} | out[at:] = pypto.ones(4)  # <-",
        f"  note: called from {__file__}:{line + 7}, in kernel",
        f"  note: at index 2 of the loop at {__file__}:{line + 6}",
        f"  help: {finding.advice}",
    ]


def test_check_takes_constants_and_leaves_everything_as_it_was():
    kernel, out, profiler = make_kernel(), torch.zeros(10), sys.getprofile()
    assert kernel.check(out, 2) == kernel.check(out, count=2) == []
    assert [each.kind for each in kernel.check(out, count=2, target="DAV_3510")] == ["limit"]
    assert not out.any() and sys.getprofile() is profiler
    assert kernel.check(torch.zeros(0), 0) == []


def test_a_name_stays_text():
    def kernel(out):
        scratch = pypto.tensor([4], pypto.DT_FP32, "{0}\n\x1b[2J")
        scratch[0:] = pypto.ones(2)
        out[:] = scratch  # <-

    assert r"`{0}\n\x1b[2J`" in str(blamed(check(kernel, torch.zeros(4)), "unwritten"))


def test_the_switch_checks_every_call_and_reports_once(monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_CHECK", "1")
    kernel = make_kernel()
    for size, reports in (12, 0), (12, 0), (10, 1), (6, 0):
        kernel(out := torch.zeros(size))
        assert out.all() and capsys.readouterr().err.count("[overhang]") == reports


def test_the_switch_takes_a_target_and_nothing_else(monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_CHECK", "DAV_2201")
    make_kernel()(torch.zeros(12))
    assert "`ones` needs a vector tile shape" in capsys.readouterr().err
    monkeypatch.setenv("PYPTO_CHECK", "DAV_2021")
    with pytest.raises(pypto.error.PyptoError, match="PYPTO_CHECK"):
        make_kernel()(torch.zeros(12))


def test_the_switch_checks_the_builder(monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_CHECK", "DAV_2201")
    starts, out = pypto.tensor([1], pypto.DT_INT32), pypto.tensor([10])
    with pypto.function("built", starts, out):
        for _ in pypto.loop(1):
            start = starts[0]
            if pypto.cond(start > 9):
                out[0:] = pypto.zeros(4)
            else:
                for i in pypto.loop(start, 10, 4):
                    fill(out, i)
    tensors = torch.tensor([3]).int(), torch.zeros(10)
    pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors))
    report = capsys.readouterr().err
    assert tensors[1].tolist() == [0] * 3 + [1] * 7
    assert "[limit]" in report and "[overhang]" in report and "at index 7 " in report


@pytest.mark.parametrize("path", [path for path in EXAMPLES if "make_inputs" in path.read_text()], ids=lambda x: x.stem)
def test_the_examples_raise_no_alarm(path, monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_CHECK", "1")
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")
    example = runpy.run_path(str(path))
    example["run"](*example["make_inputs"](small=True))
    assert capsys.readouterr().err == ""
