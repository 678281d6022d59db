"""Annotations, and the checks of a call against them."""

import pytest
import torch

import pypto
from pypto import DYN, DYNAMIC, STATIC, Tensor
from pypto.error import FeError, PyptoGeneralError
from tests.language.support import FP16, FP32, blank, ramp, run, same

NZ, ND = pypto.TileOpFormat.TILEOP_NZ, pypto.TileOpFormat.TILEOP_ND


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """What these tests check is settled before a backend is involved."""
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


def seen_through(annotation, argument):
    """The tensor that a kernel's body gets."""
    seen = []

    @pypto.jit
    def k(x: annotation):
        seen.append(x)

    k(argument)
    return seen[0]


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Tensor, [2, 3]),
        (Tensor(), [2, 3]),
        (Tensor([]), [2, 3]),
        (Tensor((), FP16), [2, 3]),
        (Tensor([...], FP16), [2, 3]),
        (Tensor[...], [2, 3]),
        (Tensor[FP16], [2, 3]),
        (Tensor((2, 3)), [2, 3]),
        (Tensor(torch.Size([2, 3])), [2, 3]),
        (Tensor[2, 3], [2, 3]),
        (Tensor([STATIC]), [2, 3]),
        (Tensor([2, ...]), [2, 3]),
        (Tensor([DYNAMIC, 3]), [None, 3]),
        (Tensor([STATIC, DYN, ...]), [2, None]),
        (Tensor([-1, 3]), [None, 3]),
        (Tensor((2, pypto.frontend.dynamic("n"))), [2, None]),
        (Tensor["name", FP16, ..., [DYN], ND], [None, 3]),
        (Tensor[{"shape": [DYN, DYN], "dtype": FP16}], [None, None]),
        ("Tensor([DYN], FP16)", [None, 3]),
    ],
)
def test_annotation_forms(annotation, expected):
    x = seen_through(annotation, torch.zeros(2, 3).half())
    assert [extent if isinstance(extent, int) else None for extent in x.shape] == expected
    assert (x.dtype, x.format, x.dim) == (FP16, ND, 2)


@pytest.mark.parametrize("shape", [[2], [2, 4], [2, 3, 1], [-1], [DYNAMIC, 4], [STATIC] * 3, [3, ...]], ids=str)
def test_shape_mismatch(shape):
    with pytest.raises(FeError, match="does not match the shape"):
        seen_through(Tensor(shape), torch.zeros(2, 3))


def test_annotations_are_checked_on_every_call():
    @pypto.jit
    def k(x: Tensor([DYNAMIC, 2], FP32)):
        x[0:] = x[0:1] + 1.0

    same(run(k, run(k, ramp(1, 2))), [[3, 4]])
    for wrong, message in [
        (ramp(1, 2).int(), "does not match the dtype"),
        (ramp(1, 3), "does not match the shape"),
        (ramp(1, 2).expand(2, 2), "share memory"),
    ]:
        with pytest.raises(FeError, match=message):
            k(wrong)


def test_scalars_and_bytes_as_arguments():
    assert seen_through(Tensor([1]), torch.tensor(3.0)).shape == [1]
    packed = torch.zeros(2, 4, dtype=torch.uint8)
    assert seen_through(Tensor([2, 8], pypto.DT_FP4_E2M1), packed).shape == [2, 8]
    assert seen_through(Tensor([2, 4], pypto.DT_FP4_E2M1X2), packed).shape == [2, 4]
    assert seen_through(Tensor([], pypto.DT_HF8), packed).dtype is pypto.DT_HF8


def test_formats():
    import torch_npu

    plain = torch.zeros(16, 16, device="npu")
    blocked = torch_npu.npu_format_cast(plain, 29)
    assert seen_through(Tensor(), blocked).format is NZ
    assert seen_through(Tensor([], format=NZ), plain.cpu()).format is NZ
    with pytest.raises(FeError, match="does not match the format"):
        seen_through(Tensor([], format=NZ), plain)


@pytest.mark.parametrize("shape", [(DYNAMIC, 2), [..., 2], [-2], [1.5], 4], ids=str)
def test_malformed_shapes(shape):
    with pytest.raises(FeError):
        Tensor(shape)


def test_a_named_dynamic_axis_has_its_size_in_the_body():
    rows = pypto.frontend.dynamic("rows")

    @pypto.frontend.jit()
    def k(x: Tensor((rows,)), out: Tensor((rows,))):
        for i in pypto.loop(rows):
            out[i:] = x[i : i + 1]

    same(run(k, ramp(2), blank(3)), [1, 2, -1])


def scale(x: Tensor(), out: Tensor(), factor, offset: float = 0.0):
    """Scales and shifts."""
    out[:] = x * factor + offset


def test_constants_are_positional_keyword_or_defaulted():
    k, out = pypto.jit(scale, new_ir=False, create_new_logical_tensor=True), blank(1)
    assert (k.__name__, k.__doc__) == ("scale", "Scales and shifts.")
    for args, kwargs, expected in [((2.0,), {}, 2), ((3.0, 1.0), {}, 4), ((), {"offset": 5.0, "factor": 1.0}, 6)]:
        assert k(ramp(1), out, *args, **kwargs) is None
        same(out, [expected])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, t: k(t), "missing"),
        (lambda k, t: k(t, t), "missing"),
        (lambda k, t: k(t, t, 1.0, 2.0, 3.0), "too many"),
        (lambda k, t: k(t, t, 1.0, other=1), "unexpected keyword"),
        (lambda k, t: k(t, t, t), "is a constant"),
        (lambda k, t: k(t, pypto.from_torch(t), 1.0), "must be a torch.Tensor"),
        (lambda k, t: k(t, None, 1.0), "must be a torch.Tensor"),
        (lambda k, t: k(t, t.cfloat(), 1.0), "no dtype"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(FeError, match=message) as caught:
        call(pypto.jit(scale), ramp(2))
    assert __file__ in str(caught.value)


def test_bad_decorations():
    def constant_first(n, x: Tensor()): ...

    for decorate in [
        lambda: pypto.jit(constant_first)(1, ramp(1)),  # which a call with `from_torch` tensors allows
        lambda: pypto.jit(len),
        lambda: pypto.jit(scale, runtime_options={"run_mode": 7}),
    ]:
        with pytest.raises(FeError):
            decorate()


def test_devices_and_a_run_mode_that_changes_later():
    settings = {"run_mode": None}
    k, cpu, npu = pypto.jit(scale, runtime_options=settings), ramp(2), ramp(2).npu()
    k(cpu, cpu, 2.0)
    with pytest.raises(PyptoGeneralError, match="different devices"):
        k(cpu, npu, 2.0)
    settings["run_mode"] = pypto.RunMode.NPU
    with pytest.raises(PyptoGeneralError, match="must be on `npu`"):
        k(cpu, cpu, 2.0)
    k(npu, npu, 2.0)
    same(npu.cpu(), cpu)


def test_options_are_layered_while_compiling_and_end_with_it():
    given, seen = {"enable_slice": True}, []

    @pypto.jit(pass_options=given)
    def k(x: Tensor()):
        pypto.set_vec_tile_shapes(8)
        seen.extend([pypto.get_pass_options()["enable_slice"], pypto.get_debug_options()["runtime_debug_mode"]])

    given["enable_slice"] = False
    with pypto.options(debug_options={"runtime_debug_mode": 3}, vec_tile_shapes=[2]):
        k(ramp(1))
        assert (seen, pypto.get_vec_tile_shapes()) == ([True, 3], [2])


def test_an_early_compile_stage_runs_nothing():
    k, out = pypto.jit(scale, host_options={"compile_stage": pypto.CompStage.TENSOR_GRAPH}), blank(1)
    k(ramp(1), out, 2.0)
    same(out, [-1])


def test_empty_tensors(backend):
    @pypto.jit
    def k(x: Tensor([DYNAMIC, 2]), nothing: Tensor(), out: Tensor()):
        nothing[:] = nothing + 1.0
        out[:] = pypto.sum(x[0:4], 0)

    same(run(k, ramp(0, 2), ramp(0), blank(2)), [0, 0])
