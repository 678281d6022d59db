"""What an author reads: short tracebacks, reports that show themselves, and the author's own names."""

import html
import re
import traceback

import pytest
import torch
import torch.nn.functional as F

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.error import CheckError, FeError

Vector = Tensor[[DYNAMIC], DT_FP32]
Steps = Tensor[[DYNAMIC, DYNAMIC, STATIC], DT_FP32]


@pypto.jit
def doubled(x: Vector) -> Tensor:
    twice = Tensor(x.shape, DT_FP32)
    for i in pypto.loop(0, x.shape[0], 4):
        twice[i:] = x[i : i + 4] * 2.0
    return twice


def helper(x):
    return F.linear(x, x.T)


@pypto.jit
def mistaken(x: Tensor) -> Tensor:
    return helper(x)


@pypto.jit
def misspelt(x: Tensor) -> Tensor:
    return y  # noqa: F821


def functions_shown(error):
    """The functions in the tracebacks of an error and its causes."""
    shown = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    return shown + (functions_shown(error.__cause__) if error.__cause__ else [])


@pytest.mark.parametrize("method", ["__call__", "check", "explain"])
@pytest.mark.parametrize(("kernel", "inner"), [(mistaken, ["mistaken", "helper"]), (misspelt, ["misspelt"])])
def test_a_mistake_shows_the_users_frames(kernel, inner, method):
    for each in (kernel, pypto.differentiable(kernel)):
        with pytest.raises(FeError) as raised:
            getattr(each, method)(torch.ones(4, 6))
        assert functions_shown(raised.value) == ["test_a_mistake_shows_the_users_frames", *inner]


def test_a_switch_shows_our_frames(monkeypatch):
    monkeypatch.setenv("PYPTO_FULL_TRACEBACK", "1")
    with pytest.raises(FeError) as raised:
        mistaken(torch.ones(4, 6))
    assert "trace_until_settled" in functions_shown(raised.value)


def test_a_failed_check_of_a_warm_call_shows_only_the_call():
    @pypto.jit
    def picked(x: Tensor, at: Tensor) -> Tensor:
        return x[at]

    picked(torch.ones(3), torch.tensor([1]))
    with pytest.raises(CheckError) as raised:
        picked(torch.ones(3), torch.tensor([3]))
    assert len(functions_shown(raised.value)) == 1


def test_reports_show_themselves():
    with pypto.profile() as profile:
        doubled(torch.ones(5))
    explanation = doubled.explain(torch.ones(5))
    assert isinstance(explanation, str)
    assert "<=4" in explanation
    for report in (profile, explanation):
        assert repr(report) == str(report).rstrip()
        assert "doubled" in repr(report)
        assert html.unescape(re.fullmatch("<pre[^>]*>([^<]*)</pre>", report._repr_html_())[1]) == repr(report)


def test_results_go_by_their_names(tmp_path):
    @pypto.jit
    def three(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        filled, total = torch.empty_like(x), x.sum(0)
        filled[0:] = x
        return filled, total, x

    assert "float *twice" in doubled.export(tmp_path, torch.ones(5)).header.read_text()
    heading = three.explain(torch.ones(2, 3)).partition("\n")[0]
    assert re.findall(r"(\w+):", heading) == ["x", "filled", "total", "result2"]


def test_a_finding_names_a_local():
    @pypto.jit
    def half_written(x: Vector, out: Tensor):
        staging = Tensor([8], DT_FP32)
        pypto.assemble(x[0:4], [0], staging)
        out[:] = staging

    (finding,) = half_written.check(torch.ones(4), torch.empty(8))
    assert "`staging`" in finding.message


@pypto.differentiable
@pypto.jit
def scan(decay: Steps, weight: Tensor) -> Tensor:
    out = Tensor(decay.shape, DT_FP32)
    for b in pypto.loop(decay.shape[0]):
        state = pypto.ones([1, decay.shape[2]])
        for t in pypto.loop(decay.shape[1]):
            state = (state * decay[b, t : t + 1]) @ weight.T
            out[b, t] = state[0]
    return out


def test_a_backward_pass_is_explained_in_the_authors_names_and_with_its_tape():
    decay, weight = torch.empty(2, 24576, 512, requires_grad=True), torch.empty(512, 512, requires_grad=True)
    text = scan.explain(decay, weight).partition("kernel scan_backward")[2]
    assert set(re.findall("`(.*?)`", text)) <= {"decay", "weight", "out", "state"}
    assert "declare" not in text
    assert re.search(r"48 MiB .* the tape of `state`", text)
    totals = re.findall(r"([\d.]+) MiB", re.search("scratch: .*", text)[0])
    assert sum(map(float, totals)) >= 48


def test_a_tape_is_not_zeroed_and_may_hold_anything():
    torch.manual_seed(0)
    weight = torch.randn(3, 3, requires_grad=True)
    for steps, scale in [(9, torch.nan), (5, 1.0), (9, 1.0)]:  # the first call leaves NaN in the memory that is kept
        decay = (torch.rand(4, steps, 3) * scale).requires_grad_()
        states = [torch.ones(4, 3)]
        for t in range(steps):
            states.append((states[-1] * decay[:, t]) @ weight.T)
        expected = torch.autograd.grad(torch.stack(states[1:], 1).sum(), (decay, weight))
        actual = torch.autograd.grad(scan(decay, weight).sum(), (decay, weight))
        torch.testing.assert_close(actual, expected, equal_nan=True)
    assert "takes scratch for the tape of `state`" in scan.explain(decay, weight)


@pypto.differentiable
@pypto.jit
def weighted(x: Tensor) -> Tensor:
    roots = x.sqrt()
    return roots.softmax(-1)


def test_check_covers_the_backward_pass():
    x = torch.tensor([1.0, 0.0, 2.0], requires_grad=True)
    (finding,) = weighted.check(x)
    assert (finding.kind, finding.location.text) == ("non-finite", "roots = x.sqrt()")
    assert finding.message == "the backward pass gives an infinity, and that reaches the gradient of `x` at [1]"
    assert weighted.check(x.detach()) == weighted.check(x + 1) == []
    assert len(weighted.check(x - 1)) == 1  # the forward pass's NaN, and not again for its replay
    assert scan.check(torch.rand(2, 5, 3, requires_grad=True), torch.rand(3, 3, requires_grad=True)) == []


def test_check_finds_a_nan_of_the_backward_pass_that_is_mixed_with_padding():
    @pypto.differentiable
    @pypto.jit
    def roots(x: pypto.Tensor[[pypto.DYNAMIC]]) -> pypto.Tensor:
        return (x[0:1].sqrt() + pypto.zeros(4)) * (pypto.ones(4) + x[0:4])

    messages = [each.message for each in roots.check(torch.tensor([0.0, 1.0], requires_grad=True))]
    assert "the backward pass gives an infinity, and that reaches the gradient of `x` at [0]" in messages


def test_a_checked_program_has_its_backward_launches_checked(monkeypatch, capsys):
    monkeypatch.setenv("PYPTO_CHECK", "1")
    weighted(torch.tensor([1.0, 0.0], requires_grad=True))[0].backward()
    assert "the backward pass gives an infinity" in capsys.readouterr().err
