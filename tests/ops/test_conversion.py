import math

import pytest
import torch
from ops.checking import (
    FLOATS,
    HALVES,
    INTS,
    check,
    every_value,
    hard_values,
    in_python,
    noise,
    sample,
    special_values,
    wrapped,
)

import pypto
from pypto import CastMode
from pypto.npu.stand_in import hif8
from pypto.runtime.dtypes import dtype_from

pytestmark = pytest.mark.usefixtures("backend")

ON = pypto.SaturationMode.ON
FP8S = [torch.float8_e4m3fn, torch.float8_e5m2]
E2M1_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
TO_WHOLE = {
    CastMode.CAST_NONE: torch.trunc,
    CastMode.CAST_RINT: torch.round,
    CastMode.CAST_ROUND: lambda x: (x.double().abs() + 0.5).floor().copysign(x),
    CastMode.CAST_FLOOR: torch.floor,
    CastMode.CAST_CEIL: torch.ceil,
    CastMode.CAST_TRUNC: torch.trunc,
    CastMode.CAST_ODD: torch.trunc,
}


def to(dtype, *arguments, **keywords):
    target = dtype if isinstance(dtype, pypto.DataType) else dtype_from(dtype)
    return lambda x: pypto.cast(x, target, *arguments, **keywords)


def by_torch(dtype):
    return lambda x: x.to(dtype)


def saturated(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return in_python(lambda x: 0 if x != x else int(max(low, min(x, high))), dtype)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("source", [*FLOATS, *FP8S, torch.float8_e8m0fnu], ids=str)
def test_from_a_float(source):
    # Torch goes from FP64 to a 16-bit float by way of FP32, so those values must not round there.
    x = hard_values(torch.float32).double() if source is torch.float64 else hard_values(source)
    cases = {target: (to(target), by_torch(target)) for target in [*FLOATS, torch.float8_e5m2]}
    cases["BOOL"] = (to(torch.bool), lambda x: x.double() != 0)
    for target in [torch.int8, torch.uint16, torch.int32, torch.int64]:
        cases[target] = (to(target, satmode=ON), lambda x, target=target: saturated(target)(x.double()))
    check(cases, x)


@pytest.mark.parametrize("source", INTS, ids=str)
def test_from_an_integer(source):
    cases = {
        **{target: (to(target), by_torch(target)) for target in FLOATS},
        **{target: (to(target, CastMode.CAST_CEIL), in_python(int, target)) for target in INTS},
        **{f"saturated {target}": (to(target, satmode=ON), saturated(target)) for target in INTS[::3]},
        "BOOL": (to(torch.bool), in_python(bool, torch.bool)),
    }
    check(cases, every_value(source) if source.itemsize <= 2 else special_values(source))


def test_from_bool():
    check({target: (to(target), by_torch(target)) for target in [*FLOATS, *INTS[:5], *FP8S]}, sample((9,), torch.bool))


@pytest.mark.parametrize("source", [torch.float32, *HALVES], ids=str)
def test_rounding_to_an_integer(source):
    cases = {
        f"{mode} {target}": (to(target, mode), lambda x, target=target, whole=whole: whole(x).long().to(target))
        for mode, whole in TO_WHOLE.items()
        for target in [torch.int8, torch.int32]
    }
    check(cases, torch.tensor([4.5, -4.5, 5.5, -0.7, 0.49999997, 0.5, 130, -200, 1023.5, 0], dtype=source))


def test_fp32_to_itself():
    unchanged = dict.fromkeys([CastMode.CAST_NONE, CastMode.CAST_RINT, CastMode.CAST_ODD], torch.clone)
    cases = {m: (to(torch.float32, m), lambda x, f=f: f(x).float()) for m, f in (TO_WHOLE | unchanged).items()}
    check(
        cases, torch.cat([hard_values(torch.float32), torch.tensor([0.49999997, -0.49999997, 2**23 + 1, 2**22 + 0.5])])
    )


def neighbours(x, dtype):
    """The values of `dtype` next below and next above, by a search of them all."""
    grid = every_value(dtype).double()
    grid = grid[grid.isfinite() & (grid != 0)].sort().values
    return grid[torch.searchsorted(grid, x, right=True) - 1], grid[torch.searchsorted(grid, x)]


@pytest.mark.parametrize("target", [*HALVES, *FP8S], ids=str)
def test_rounding_to_a_narrower_float(target):
    steps = torch.linspace(1, 2, 2049)
    x = torch.cat([steps, -steps, steps * 97])
    below, above = neighbours(x.double(), target)
    inner, outer = torch.where(x > 0, below, above), torch.where(x > 0, above, below)
    odd = torch.where(inner.half().view(torch.int16) % 2 == 1, inner, outer)
    expected = {
        CastMode.CAST_NONE: x,
        CastMode.CAST_RINT: x,
        CastMode.CAST_ROUND: torch.where((x - inner).abs() < (x - outer).abs(), inner, outer),
        CastMode.CAST_FLOOR: below,
        CastMode.CAST_CEIL: above,
        CastMode.CAST_TRUNC: inner,
        CastMode.CAST_ODD: odd if target is torch.float16 else x,
    }
    check({mode: (to(target, mode), lambda _, y=y: y.to(target)) for mode, y in expected.items()}, x)


def test_rounding_of_large_integers():
    floor, ceil = CastMode.CAST_FLOOR, CastMode.CAST_CEIL
    cases = {
        "down": (to(torch.float32, floor), lambda _: torch.tensor([2049, 2051, 2**24 + 2, -(2**24) - 2.0])),
        "up": (to(torch.float32, ceil), lambda _: torch.tensor([2049, 2051, 2**24 + 4, -(2.0**24)])),
        "FP16 ignores the mode": (to(torch.float16, floor), by_torch(torch.float16)),
    }
    check(cases, wrapped([2049, 2051, 2**24 + 3, -(2**24) - 1], torch.int32))


def test_overflow_of_a_float():
    def clamped(dtype):
        return lambda x: x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)

    cases = {target: (to(target, satmode=ON), clamped(target)) for target in [*HALVES, *FP8S]}
    cases["no infinity"] = (to(FP8S[0]), lambda x: torch.where(x.abs() > 464, math.nan, x).to(FP8S[0]))
    check(cases, every_value(torch.bfloat16).float() * 1.001)


def test_hif8():
    codes = every_value(torch.uint8)
    check({"decode": (to(torch.float32), hif8.decode)}, codes, dtypes=[pypto.DT_HF8])
    cases = {
        mode: (lambda x, mode=mode: pypto.view(to(pypto.DT_HF8, mode)(x), dtype=pypto.DT_UINT8), hif8.encode)
        for mode in [CastMode.CAST_NONE, CastMode.CAST_FLOOR]
    }
    check(cases, every_value(torch.float16))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (pypto.DT_FP4_E2M1, [*E2M1_VALUES, *(-float(x) for x in E2M1_VALUES)]),
        (pypto.DT_FP4_E1M2, [sign * (code / 4) for sign in (1, -1) for code in range(8)]),
        (pypto.DT_INT4, [*range(8), *range(-8, 0)]),
    ],
    ids=["E2M1", "E1M2", "INT4"],
)
def test_four_bit_formats(dtype, values):
    def decoded(packed):
        return torch.tensor(values, dtype=torch.float16)[torch.stack([packed & 15, packed >> 4], -1).flatten().long()]

    there, back = to(torch.float16), to(dtype)
    cases = {"decode": (there, decoded), "round trip": (lambda x: there(back(there(x))), decoded)}
    check(cases, every_value(torch.uint8), dtypes=[dtype])


def test_int4_truncates_and_wraps_or_clamps():
    cases = {
        "wraps": (lambda x: to(torch.int8)(to(pypto.DT_INT4)(x)), lambda x: ((x.trunc() + 8) % 16 - 8).char()),
        "clamps": (lambda x: to(torch.int8)(to(pypto.DT_INT4, satmode=ON)(x)), lambda x: x.clamp(-8, 7).char()),
    }
    check(cases, sample((40,), torch.float16) * 5)


def test_a_chain_keeps_each_rounding():
    def chain(x):
        return to(torch.float32)(to(torch.int8, satmode=ON)(to(torch.float16)(to(torch.int32, CastMode.CAST_RINT)(x))))

    cases = {
        "quantise": (chain, lambda x: x.round().clamp(-128, 127) + 0),
        "narrow and widen": (lambda x: to(torch.float32)(to(torch.bfloat16)(x)), lambda x: x.bfloat16().float()),
    }
    check(cases, noise((3, 17)) * 100, corners=[[(2, 9)], [(3, 0)]])


@pytest.mark.parametrize("dtype", [*FLOATS, *INTS[:5]], ids=str)
def test_pack_and_unpack(dtype):
    cases = {
        "pack": (pypto.pack, lambda x: x.flatten().view(torch.uint8)),
        "round trip": (lambda x: pypto.unpack(pypto.pack(x), x.dtype), torch.flatten),
    }
    check(cases, sample((3, 5), dtype))


def test_unpack_drops_an_element_that_is_partly_valid():
    case = (lambda x: pypto.unpack(x, pypto.DT_INT32), lambda x: x[: len(x) // 4 * 4].view(torch.int32))
    check({"unpack": case}, sample((40,), torch.uint8), corners=[[(11,)], [(3,)]])
