"""What Ascend refuses: each rule with a call that breaks it, and one that does not."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from checker.blaming import blamed, check

import pypto
from pypto import DT_BF16, DT_FP8E4M3, DT_FP16, DT_FP32, DT_INT8, DT_INT32, pypto_impl

OLD, NEW = "DAV_2201", "DAV_3510"


def complaints(compute, shape=(64, 64), dtype=torch.float32, target=OLD, vector=(8, 32), cube=None, follows=True):
    def kernel(x):
        if vector:
            pypto.set_vec_tile_shapes(*vector)
        if cube:
            pypto.set_cube_tile_shapes(*cube)
        compute(x)

    findings = check(kernel, torch.ones(shape, dtype=dtype), target=target)
    assert all(re.search("`.+`", each.advice) for each in findings)
    for each in findings if follows else ():  # the tile shapes that a finding gives must clear it
        if setting := re.fullmatch("Before it, call `(.+)`", each.advice):
            advised = after(setting[1], compute)
            assert each.message not in complaints(advised, shape, dtype, target, vector, cube, follows=False)
    return [each.message for each in findings]


def after(statement, compute):
    """`compute`, with `statement` run first, and in place of its own conv tiles."""

    def advised(x, **_):
        eval(statement)
        with mock.patch.object(pypto, "set_conv_tile_shapes", lambda *_: None):
            compute(x)

    return advised


def assert_only(text, messages):
    assert len(messages) == 1 and text in messages[0], messages


def test_a_limit_is_blamed_on_its_line_and_only_with_a_target():
    def kernel(x, out):
        pypto.set_vec_tile_shapes(8, 32)
        for i in pypto.loop(2):
            out[i * 8 :] = x[i * 8 : i * 8 + 8, :].sum(-1)  # <-

    tensors = torch.ones(16, 32).half(), torch.zeros(16).half()
    assert blamed(check(kernel, *tensors, target=OLD), "limit").message == "on DAV_2201, `sum` takes no FP16"
    assert check(kernel, *tensors) == []
    with pytest.raises(pypto.error.PyptoError, match="DAV_2201"):
        check(kernel, *tensors, target="A3")


def test_an_unaligned_tile_is_a_hint_except_in_a_reduction():
    def kernel(x):
        pypto.set_vec_tile_shapes(4, 4)
        pypto.amax(x + x, -1)

    assert [each.kind for each in check(kernel, torch.ones(8, 8), target=OLD)] == ["hint", "limit"]


@pytest.mark.parametrize(
    ("compute", "dtype", "text"),
    [
        (lambda x: x + x, torch.int8, "`add` takes no INT8"),
        (lambda x: pypto.cast(x, DT_FP16), torch.bfloat16, "cannot turn BF16 into FP16"),
        (lambda x: pypto.cast(x, DT_FP8E4M3), torch.float32, "takes no FP8E4M3"),
        (lambda x: pypto.interleave(x[:, 0:32], x[:, 32:64]), torch.float32, "does not exist"),
    ],
)
def test_what_only_the_newer_chip_has(compute, dtype, text):
    assert_only(text, complaints(compute, dtype=dtype))
    assert complaints(compute, dtype=dtype, target=NEW) == []


@pytest.mark.parametrize(
    ("refused", "accepted", "text"),
    [
        (lambda x: x > 0, lambda x: x > 0.0, "no Python int"),
        (lambda x: x * pypto.Element(DT_FP32, 2), lambda x: x * 2, "no pypto.Element"),
        (lambda x: x > x[0], lambda x: x + x[0], "one rank"),
        (lambda x: pypto.cast(x, DT_INT8), lambda x: pypto.cast(pypto.cast(x, DT_FP16), DT_INT8), "FP32 into INT8"),
        (lambda x: pypto.topk(x, 4, 0), lambda x: pypto.topk(x, 4), "last axis only"),
        (lambda x: pypto.topk(x, 33), lambda x: pypto.topk(x, 32), "at least k"),
        (lambda x: pypto.pad(x, [1, 0, 0, 0]), lambda x: pypto.pad(x, [0, 2, 0, 2]), "right and the bottom"),
        (lambda x: pypto.concat([x]), lambda x: pypto.concat([x, x], 1), "2 to 128"),
        (lambda x: pypto.clip(x, 0.0, x), lambda x: pypto.clip(x, 0.0, 1.0), "two scalar bounds"),
        (lambda x: pypto.exp(x.unsqueeze(0)), lambda x: pypto.exp(x[0]), "3 to 5 positive sizes"),
        (
            lambda x: pypto.gather(x, 1, pypto.zeros(8, 32, dtype=DT_INT32)),
            lambda x: pypto.gather(x[:, 0:32], 1, pypto.zeros(8, 32, dtype=DT_INT32)),
            "covers `dim`",
        ),
    ],
)
def test_arguments(refused, accepted, text):
    assert_only(text, complaints(refused))
    assert complaints(accepted) == []


@pytest.mark.parametrize(
    ("source", "goal", "code"),
    [
        (torch.float32, DT_INT8, "pypto.cast(pypto.cast(x, pypto.DT_FP16), pypto.DT_INT8)"),
        (torch.bfloat16, DT_FP16, "pypto.cast(pypto.cast(x, pypto.DT_FP32), pypto.DT_FP16)"),
        (torch.bool, DT_INT32, "pypto.cast(pypto.where(x, 1.0, 0.0), pypto.DT_INT32)"),
        (torch.float64, DT_FP32, "x.to(torch.float32)"),
    ],
)
def test_a_refused_cast_comes_with_a_chain_that_the_chip_has(source, goal, code):
    def kernel(x):
        pypto.set_vec_tile_shapes(32)
        pypto.cast(x, goal)

    assert [each.advice.split("`")[1] for each in check(kernel, torch.ones(32, dtype=source), target=OLD)] == [code]


def test_a_call_that_raised_is_not_judged():
    def compute(x):
        with contextlib.suppress(pypto.error.PyptoError):
            pypto.topk(x, 4, "last")

    assert complaints(compute) == ["Ascend PyPTO refuses `with` in a kernel"]


def test_ranks_and_vector_tiles():
    assert_only("at most 4 axes", complaints(pypto.exp, (1, 1, 1, 2, 8), vector=(1, 1, 1, 2, 8)))
    assert_only("needs a vector tile", complaints(pypto.exp, vector=None))
    assert complaints(lambda x: x[0:8, :].reshape([512]), vector=None) == []
    wide = {"shape": (256, 256), "vector": (80, 256)}
    assert_only("245760 bytes", complaints(lambda x: x + x, **wide))
    assert complaints(lambda x: x + x, **wide, target=NEW) == []
    assert_only("at most 65536 bytes", complaints(lambda x: pypto.sum(x, -1), **wide))
    assert_only("compiles slowly", complaints(pypto.exp, (512, 256), vector=(1, 8)))


@pytest.mark.parametrize(
    ("cube", "old", "new"),
    [
        (([128, 128], [128, 256], [128, 128]), None, None),
        (None, "a cube tile shape", "a cube tile shape"),
        (([32, 48], [64, 64], [64, 64]), "divides the L1 size", "divides the L1 size"),
        (([8, 8], [24, 24], [64, 64]), "k tiles in multiples of 16", "k tiles in multiples of 16"),
        (([256, 256], [256, 256], [64, 64]), "L0A", "L0A"),
        (([256, 256], [64, 64], [256, 256]), "L0C", None),
        (([128, 128], [128, 2048], [128, 128]), "bytes of L1", "bytes of L1"),
        (([64, 64], [64, 64], [64, 64], True), "enable_split_k", "enable_split_k"),
    ],
)
def test_cube_tiles(cube, old, new):
    for target, text in (OLD, old), (NEW, new):
        messages = complaints(lambda x: x @ x, dtype=torch.float16, target=target, cube=cube)
        assert [text in each for each in messages] == ([True] if text else [])


def test_a_bias_and_the_nz_format():
    def biased(x):
        pypto.matmul(x, x, DT_BF16, extend_params={"bias_tensor": x[0:1, :], "scale": 0.0})

    cube = [64, 64], [64, 64], [64, 64]
    assert_only("BF16 bias", complaints(biased, dtype=torch.bfloat16, cube=cube))
    assert complaints(biased, dtype=torch.bfloat16, cube=cube, target=NEW) == []

    @pypto.frontend.jit
    def kernel(x: pypto.Tensor([], format=pypto.TileOpFormat.TILEOP_NZ), rows=16):
        pypto.set_cube_tile_shapes(*cube)
        pypto.matmul(x[0:rows, :], x, DT_FP32)  # <-

    assert "FP32 operands in ND" in blamed(kernel.check(torch.ones(32, 32), target=OLD), "limit").message
    assert "16 rows" in blamed(kernel.check(torch.ones(32, 32).half(), 8, target=OLD), "limit").message
    assert kernel.check(torch.ones(32, 32).half(), target=OLD) == []


def test_conv():
    def conv(padding=1, width=16, depth=48):
        def compute(x):
            l1, l0 = pypto_impl.TileL1Info(3, 1, 16, width, 16, 16, 16, 1), pypto_impl.TileL0Info(1, width, depth, 16)
            pypto.set_conv_tile_shapes(l1, l0)
            pypto.conv(x, x[:, :, 0:3, 0:3], DT_FP16, [1, 1], [padding] * 4, [1, 1])

        return complaints(compute, (1, 16, 16, 16), torch.float16)

    assert conv() == []
    assert_only("paddings smaller", conv(padding=3))
    assert_only("tileK", conv(depth=32))
    assert "tileWout and tileN in multiples of 16" in conv(width=8)[0]
