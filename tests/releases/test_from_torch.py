"""Kernels called with `from_torch` tensors."""

import pytest
import torch

import pypto
from pypto import Tensor, from_torch
from pypto.error import FeError
from tests.language.support import FP16, INT32, blank, ramp, same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pypto.jit
def scale(x, factor, y, offset=0.0):
    y[:] = x * factor + offset


def test_tensors_and_constants_mix_in_any_order(backend):
    y = blank(2)
    assert scale(from_torch(ramp(2)), 2.0, from_torch(y), offset=1.0) is None
    same(y, [3, 5])
    scale(from_torch(ramp(2)), from_torch(ramp(2)), from_torch(y))
    same(y, [1, 4])


def test_later_calls_are_warm_and_see_new_constants_and_shapes(monkeypatch):
    for size, factor in [(2, 2.0), (3, 2.0), (2, 5.0)]:
        scale(from_torch(x := ramp(size)), factor, from_torch(x))
        same(x, ramp(size) * factor)
    monkeypatch.setattr(scale, "_check_and_launch", None)
    scale(from_torch(x := ramp(3)), 2.0, from_torch(x))
    same(x, [2, 4, 6])


def test_annotations_mean_nothing():
    @pypto.jit
    def k(size: Tensor, a: pypto.Tensor, b: torch.Tensor, c: Tensor([9], FP16), d: "Tensor[unknown]") -> Tensor([1]):  # noqa: F821
        d[:] = pypto.reshape(a + b + c, size)

    d = blank(1, 2)
    assert k(d.shape, *map(from_torch, (ramp(2), ramp(2), ramp(2), d))) is None
    same(d, [[3, 6]])
    with pytest.raises(FeError, match="in annotation"):
        k(ramp(2), ramp(2), ramp(2), ramp(2), d)


def test_the_declaration_is_that_of_from_torch():
    seen = []

    @pypto.jit
    def k(*tensors):
        seen.extend((x.dtype, x.format.name, [isinstance(each, int) and each for each in x.shape]) for x in tensors)

    packed, nz = torch.zeros(2, 4, dtype=torch.uint8), pypto.TileOpFormat.TILEOP_NZ
    k(from_torch(ramp(2, 3), "x", [0]), from_torch(packed, dtype=pypto.DT_FP4_E2M1, tensor_format=nz))
    assert seen == [(pypto.DT_FP32, "TILEOP_ND", [False, 3]), (pypto.DT_FP4_E2M1, "TILEOP_NZ", [2, 8])]
    with pytest.raises(FeError, match="too few bytes"):
        k(from_torch(packed, dtype=INT32))


traces = 0


def test_the_body_is_any_python_and_a_dynamic_size_compiles_nothing(backend):
    @pypto.jit(host_options={"only_codegen": True}, codegen_options={"support_dynamic_aligned": True})
    def k(x, out):
        global traces
        traces += 1
        pypto.set_runtime_options(stitch_function_size=7)
        for i in pypto.loop(x.shape[0], name="rows", idx_name="i"):
            if pypto.cond(pypto.is_loop_end(i)):
                out[i:] = -x[i : i + 1]
            else:
                out[i:] = x[i : i + 1]
        if x.dim == 1:
            return
        raise AssertionError

    counts = set()
    for size in (2, 4):
        k(from_torch(ramp(size), dynamic_axis=[0]), from_torch(out := blank(size), dynamic_axis=[0]))
        same(out, [*range(1, size), -size])
        counts.add(traces)
    assert len(counts) == 1


def test_scalars_as_constants_keep_their_values(backend):
    @pypto.jit
    def k(first, x, second, out):
        out[0], out[1] = first, second

    for size in (3, 5):
        x, out = from_torch(ramp(size), dynamic_axis=[0]), blank(2, dtype=torch.int32)
        k(pypto.symbolic_scalar("n", size + 1), x, x.shape[0] * 2, from_torch(out))
        same(out, [size + 1, size * 2])


def test_computing_on_a_whole_dynamic_tensor_makes_its_sizes_static(backend):
    for size in (2, 3, 2):
        x, y = from_torch(ramp(size), dynamic_axis=[0]), from_torch(out := blank(size), dynamic_axis=[0])
        scale(x, 3.0, y)
        same(out, ramp(size) * 3)
    assert scale.check(x, 3.0, y) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: scale(t, 1.0), "missing"),
        (lambda t: scale(t, 1.0, t.source), "every one a result of pypto.from_torch"),
        (lambda t: scale(t, 1.0, pypto.tensor([2])), "has no data"),
        (lambda t: scale(t, "text", t), "must be an int, a float"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(FeError, match=message) as caught:
        call(from_torch(ramp(2), dynamic_axis=[0]))
    assert __file__ in str(caught.value)


def test_a_returned_value_is_not_dropped_in_silence():
    @pypto.jit
    def k(x, returns_it):
        x[:] = stored = x + 1.0
        return (x, stored) if returns_it else x + 1.0

    k(from_torch(ramp(2)), True)
    with pytest.raises(FeError, match="returns nothing"):
        k(from_torch(ramp(2)), False)


def test_check_explain_and_the_profile():
    x, y = from_torch(ramp(2)), from_torch(out := blank(2))
    assert {each.kind for each in scale.check(x, 2.0, y, target="DAV_2201")} == {"limit"}
    assert "y[:] = x * factor" in scale.explain(x, 2.0, y)
    same(out, [-1, -1])
    with pypto.profile() as profile:
        scale(x, 2.0, y)
    assert len(profile.launches) == 1


def test_a_dynamic_axis_read_before_a_builder_block_is_that_axis(backend):
    x, out = pypto.tensor([-1]), pypto.tensor([1], INT32)
    size = x.shape[0]
    with pypto.function("size", x, out):
        out[0] = size
    pypto.runtime._device_run_once_data_from_host(from_torch(ramp(7)), from_torch(result := blank(1).int()))
    same(result, [7])
