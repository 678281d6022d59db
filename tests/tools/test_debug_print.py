import contextlib
import io

import pytest
import torch

import pypto
from pypto import DT_BF16, DT_FP32, DT_INT32, DYNAMIC, Tensor


def test_scalars_and_valid_corners_print_in_each_iteration(backend, capsys):
    @pypto.jit
    def kernel(x: Tensor[[DYNAMIC], DT_BF16], flags: Tensor[[DYNAMIC], DT_INT32]):
        for i in pypto.loop(0, x.shape[0], 2):
            tile = x[i : i + 2] * 0.5
            pypto.debug_print("at", i, tile.valid_shape, tile, 1.5)
            pypto.debug_print("flag", flags[i], cond=flags[i] < 0, sep="=", end="!\n")

    for _ in range(2):
        kernel(torch.tensor([1, 2, 3]).bfloat16(), torch.tensor([0, 0, -7]).int())
        assert capsys.readouterr().out == "at 0 [2] [0.5 1. ] 1.5\nat 2 [1] [1.5] 1.5\nflag=-7!\n"


def test_a_print_sees_memory_as_it_is_at_that_point(backend, capsys):
    @pypto.jit
    def kernel(x: Tensor[[DYNAMIC, 2], DT_INT32]):
        total = pypto.full([1, 2], 0, DT_INT32)
        for i in pypto.loop(x.shape[0]):
            total[:] = total + x[i : i + 1]
            x[i:, :] = total
            pypto.debug_print(total, x)

    kernel(torch.tensor([[1, 2], [3, 4]]).int())
    assert capsys.readouterr().out == "[[1 2]] [[1 2]\n [3 4]]\n[[4 6]] [[1 2]\n [4 6]]\n"
    kernel(torch.empty(0, 2).int())
    assert not capsys.readouterr().out


def test_a_loop_that_prints_runs_in_order(two_threads, capsys):
    @pypto.jit
    def kernel(x: Tensor[[64, 8192], DT_FP32]):
        for i in pypto.loop(64):
            x[i:, :] = pypto.exp(x[i : i + 1])
            pypto.debug_print(i)

    kernel(x := torch.zeros(64, 8192))
    assert capsys.readouterr().out.split() == [str(i) for i in range(64)] and (x == 1).all()
    assert "in order: it calls debug_print" in kernel.explain(x)
    assert not kernel.check(x) and not capsys.readouterr().out


def test_text_stays_text_and_each_text_has_its_own_code(backend, capsys):
    @pypto.jit
    def kernel(x: Tensor(), text):
        pypto.debug_print(text, x)

    for text in ('"\\00 %d {0} é\0', "another"):
        kernel(torch.tensor([1.5]).to(torch.float8_e4m3fn), text)
        assert capsys.readouterr().out == f"{text} [1.5]\n"


def test_four_bit_arguments_print_by_value(backend, capsys):
    @pypto.jit
    def kernel(x: Tensor([], pypto.DT_INT4)):
        pypto.debug_print(x)

    kernel(torch.tensor([0xF1, 0x07], dtype=torch.uint8))
    assert capsys.readouterr().out == "[ 1 -1  7  0]\n"


def test_a_failure_to_print_stops_the_kernel(backend):
    @pypto.jit
    def kernel(x: Tensor[[8], DT_INT32]):
        for i in pypto.loop(8):
            pypto.debug_print(i)
            x[i] = 1

    closed, x = io.StringIO(), torch.zeros(8).int()
    closed.close()
    with contextlib.redirect_stdout(closed), pytest.raises(ValueError, match="closed file"):
        kernel(x)
    assert not x[1:].any()


def test_outside_a_kernel_it_is_refused():
    with pytest.raises(pypto.error.FeError, match="only inside a jit kernel"):
        pypto.debug_print(1)
