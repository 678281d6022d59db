"""Eager mode: the kernel's Python runs once for each call, with values, and gives what compiled code does."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import pypto
from pypto import DT_BF16, DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.error import CheckError, FeError
from tests import test_examples
from tests.fuzz import spellings, whole_axes

Vector = Tensor[[DYNAMIC], DT_FP32]
Rows = Tensor[[DYNAMIC, STATIC], DT_FP32]


def in_both_modes(call):
    """Returns what `call` gives, which must be the same bits on the interpreter and eagerly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYPTO_BACKEND", "interpreter")
        compiled = call()
    with pypto.eager():
        eager = call()
    torch.testing.assert_close(eager, compiled, rtol=0, atol=0)
    return eager


@pytest.mark.filterwarnings("error::pypto.error.PyptoWarning")
@pytest.mark.parametrize("name", test_examples.NAMES)
def test_an_example_agrees_with_its_compiled_code(name, capsys):
    example = test_examples.load(name)
    compiled = example.run(*example.make_inputs(small=True))
    with pypto.eager():
        eager = example.run(*example.make_inputs(small=True))
    test_examples.assert_within(example.TOLERANCE, eager, compiled)
    assert "starts again" not in capsys.readouterr().err


@pytest.mark.parametrize("fuzzer", [spellings, whole_axes])
def test_random_programs_agree_with_torch(fuzzer):
    with pypto.eager():
        assert not any(fuzzer.check(seed) for seed in range(3))


def test_python_runs_once_for_each_call_and_shows_values(capsys):
    @pypto.jit
    def halved(x: Vector) -> Tensor:
        out = Tensor(x.shape, DT_FP32)
        for i in pypto.loop(0, x.shape[0], 2):
            tile = x[i : i + 2] * 0.5
            if i > 0:
                print(f"{i:02} {x[i]:.1f}", i / 8, tile.valid_shape, tile)
            out[i:] = tile
        return out

    x = torch.arange(5.0)
    halved(x), halved(x)  # which is warm now
    capsys.readouterr()
    for _ in range(2):
        with pypto.eager():
            assert torch.equal(halved(x), x / 2)
        assert capsys.readouterr().out.splitlines() == [
            "02 2.0 0.25 [2] Tensor([2], DataType.DT_FP32, valid_shape=[2]) [1.  1.5]",
            "04 4.0 0.5 [1] Tensor([2], DataType.DT_FP32, valid_shape=[1]) [2.]",
        ]
    assert torch.equal(halved(x), x / 2)
    assert capsys.readouterr().out == ""


def test_a_tensor_can_be_formatted_tested_and_given_to_numpy():
    seen, indices = [], []

    @pypto.jit
    def look(x: Vector):
        indices.extend(i + 1 for i in pypto.loop(x.shape[0]))
        seen.extend([f"{x.sum():.2f}", not x.max() < 3, np.asarray(x[1:9]).tolist(), int(x[2]), x[1:9]])

    with pypto.eager():
        look(torch.arange(3.0))
    assert seen[:4] == ["3.00", False, [1, 2], 2]
    assert indices == [1, 2, 3]  # they keep their values after the call
    assert f"{indices} {int(indices[0])}" == "[1, 2, 3] 1"
    assert repr(seen[4]).endswith("valid_shape=[2]) [1. 2.]")


def test_a_weight_without_memory_is_refused():
    weight = torch.ones(4)
    weight.untyped_storage().resize_(0)

    @pypto.jit
    def scaled(x: Tensor) -> Tensor:
        return x * weight

    with pypto.eager(), pytest.raises(FeError, match="`weight` needs 16 bytes"):
        scaled(torch.ones(4))


def test_the_debugger_steps_through_the_authors_code(tmp_path):
    (tmp_path / "program.py").write_text(
        "import pypto, torch\n"
        "def helper(tile):\n"
        "    return tile + 1.0\n"
        "@pypto.jit\n"
        "def kernel(x: pypto.Tensor):\n"
        "    for i in pypto.loop(0, 3, 2):\n"
        "        if i == 2:\n"
        "            breakpoint()\n"
        "        x[i:] = helper(x[i : i + 2])\n"
        "kernel(x := torch.arange(3.0))\n"
        "print(x)\n"
    )
    command = [sys.executable, "-m", "pypto", "run", "--eager", "program.py"]
    commands = "until 9\n" * (sys.version_info >= (3, 13)) + "p i, x\nstep\np tile\ncontinue\n"
    shown = subprocess.run(command, cwd=tmp_path, input=commands, capture_output=True, text=True, check=True).stdout
    assert "(2, Tensor([3], DataType.DT_FP32, valid_shape=[3]) [1. 2. 2.])" in shown
    assert "Tensor([2], DataType.DT_FP32, valid_shape=[1]) [2.]" in shown
    assert "tensor([1., 2., 3.])" in shown


@pytest.mark.parametrize("length", [0, 3, 6])
def test_accumulators_keep_padding_out_as_in_a_compiled_loop(length):
    def multiply(product, tile):
        product[:] = product * tile

    @pypto.jit
    def folded(x: Vector, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        total, product, best = bias.clone(), pypto.ones(4), pypto.full([1], -9.0, DT_FP32)
        for i in pypto.loop(0, x.shape[0], 4):
            tile = x[i : i + 4]
            total = total * 0.5 + tile
            multiply(product, tile)
            best = pypto.maximum(best, pypto.amax(bias + tile, 0))
        return total.mean(), product, best

    in_both_modes(lambda: folded(-1 - torch.arange(float(length)), torch.tensor([0.0, 0, 0, 8])))


def test_a_carried_tensor_is_rounded_in_each_iteration():
    @pypto.jit
    def summed(x: Tensor[[DYNAMIC, STATIC], DT_BF16]) -> Tensor:
        total = x[0]
        for i in pypto.loop(1, x.shape[0]):
            total = total + x[i]
        return total

    assert in_both_modes(lambda: summed(torch.tensor([[256.0], [1], [1], [1], [1]]).bfloat16())).item() == 256


def test_strided_and_overlapping_arguments():
    @pypto.jit
    def smeared(source: Rows, target: Rows):
        for i in pypto.loop(source.shape[0]):
            target[i] = source[i] + target[i]

    def call():
        memory = torch.arange(20.0).reshape(5, 4)
        smeared(memory[:-1, ::2], memory[1:, ::2])
        return memory

    assert in_both_modes(call)[:, 0].tolist() == [0, 4, 12, 24, 40]


def test_a_module_with_state_random_numbers_and_gradients():
    def call():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        y = pypto.differentiable(pypto.jit(model))(torch.randn(3, 4))
        y.square().sum().backward()
        return y, model[1].running_mean, model[0].weight.grad

    compiled = call()
    with pypto.eager():
        torch.testing.assert_close(call(), compiled)


def test_the_gradient_of_an_update_in_place_is_that_of_the_old_value():
    @pypto.differentiable
    @pypto.jit
    def square_until(x: Vector, limit: float):
        while x[0] < limit:
            x[0:] = x[0:2] * x[0:2]

    leaf = torch.tensor([2.0, 1.0], requires_grad=True)
    with pypto.eager():
        square_until(x := leaf.clone(), 10.0)
    assert (x.tolist(), torch.autograd.grad(x.sum(), leaf)[0].tolist()) == ([16, 1], [32, 4])


def test_a_check_raises_at_its_line_and_the_arguments_are_as_they_were():
    @pypto.jit
    def copied(x: Tensor, at: Tensor):
        for i in pypto.loop(2):
            x[i] = 7.0
            assert at[i] >= 0, f"entry {i} is {at[i]}"
            x[0:1] = x[at[i : i + 1]]

    for at, error, text in [([0, 2], IndexError, "out of range"), ([0, -1], AssertionError, "entry 1 is -1")]:
        with pypto.eager(), pytest.raises(error, match=text) as raised:
            copied(x := torch.zeros(2), torch.tensor(at))
        assert isinstance(raised.value, CheckError)
        assert x.tolist() == [0, 0]
        assert repr(raised.traceback[-1].locals["x"]).endswith("[7. 7.]")  # as a post-mortem sees it


def test_a_kernel_that_needs_static_sizes_starts_again_from_the_same_arguments(capsys):
    @pypto.jit
    def shifted(x: Vector, by: Vector, count: Tensor) -> Tensor:
        count[:] = count + 1.0
        return x + by

    with pypto.eager():
        assert shifted(torch.ones(3), torch.ones(1), count := torch.zeros(1)).tolist() == [2, 2, 2]
    assert count.item() == 1
    assert "`shifted` starts again" in capsys.readouterr().err


def test_a_captured_call_is_compiled():
    @pypto.jit
    def doubled(x: Tensor) -> Tensor:
        return x * 2.0

    with pypto.eager():
        graph = torch.fx.experimental.proxy_tensor.make_fx(lambda x: doubled(x))(torch.ones(2))
        assert graph(torch.full([2], 3.0)).tolist() == [6, 6]


def test_a_bad_setting_is_refused(monkeypatch):
    monkeypatch.setenv("PYPTO_EAGER", "yes")
    with pytest.raises(FeError, match="must be 0 or 1"):
        pypto.jit(lambda: None)()
