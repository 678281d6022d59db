"""`torch.autocast`, around a kernel's call and inside the kernel."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

import pypto
from pypto.error import FeError
from pypto.language.torch_spellings import autocast
from pypto.language.torch_spellings.autocast import AutocastMode
from pypto.language.torch_spellings.table import SPELLINGS
from pypto.runtime import torch_internals
from tests.fuzz.spellings import NAMES, table
from tests.ops.checking import sample

T = pypto.Tensor
HALF = torch.bfloat16
X = sample((4, 4))

# `x` and its first row `v` are FP32, and `h` has 16 bits.
TEXTS = table("""
    v.inner(v)
    x @ x; h @ x; x.double() @ x.double(); F.linear(h, x, v); x.mv(v); x.inner(x); torch.tensordot(x, x, 1)
    torch.einsum("ij,jk", x, x); torch.einsum("ij,ij->ij", x, x); F.conv1d(x.unsqueeze(0), x.unsqueeze(2))
    F.prelu(x, v); F.scaled_dot_product_attention(x, h, x); v.dot(v); torch.addbmm(x, x.unsqueeze(0), x.unsqueeze(0))
    h + h; h.mean(); h.sum(); h.sum(0); torch.sum(h, 0, dtype=torch.float16); h.softmax(-1); h.exp(); h**2; 2**h; 1 / h
    h.square(); h.prod(); h.norm(); F.normalize(h); F.layer_norm(h, [4]); F.rms_norm(h, [4]); F.mse_loss(h, h)
    F.softplus(h); F.cross_entropy(h, h.argmax(-1).long()); F.pad(h, (1, 1), "reflect"); F.pad(h, (1, 1))
    torch.cat([h, x]); torch.addcmul(h, h, x); F.soft_margin_loss(h, h); F.interpolate(h.unsqueeze(0), 6)
    h.clone().exp_(); F.softmin(h, 0)
""")


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


@pypto.jit
def every_text(x: T, h: T) -> list[T]:
    return [eval(text, NAMES | {"x": x, "h": h, "v": x.select(0, 0)}) for text in TEXTS]


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_results_are_torchs(device):
    x, h = X.to(device), X.T.to(device, HALF).contiguous()
    with torch.autocast(device, HALF):
        for text, ours in zip(TEXTS, every_text(x, h), strict=True):
            theirs = eval(text, NAMES | {"x": x, "h": h, "v": x.select(0, 0)})
            torch.testing.assert_close(ours.cpu(), theirs.cpu(), atol=2e-2, rtol=2e-2, msg=f"{text}: {ours.dtype}")


def test_dtypes_on_a_gpu_are_torchs():
    with FakeTensorMode(), AutocastMode("cuda", HALF).entered():
        x, h = torch.empty(4, 4, device="cuda"), torch.empty(4, 4, device="cuda", dtype=HALF)
        theirs = {text: eval(text, NAMES | {"x": x, "h": h, "v": x.select(0, 0)}).dtype for text in TEXTS}
        assert {text: each.dtype for text, each in zip(TEXTS, every_text(x, h), strict=True)} == theirs


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_spelling_that_torch_lists_is_listed(device):
    names = [name for name in SPELLINGS if torch._C._dispatch_has_kernel(f"aten::{name}")]
    listed = {name for name in names if torch_internals.has_autocast_rule(name, device.upper())}
    assert len(listed) > 20
    assert {name for name in listed if not AutocastMode(device, HALF).has_rule_for(name)} == set()
    assert autocast.mode_in_force() == AutocastMode()


@pypto.differentiable
@pypto.jit
def head(x: T, weight: T) -> T:
    return F.linear(x, weight).relu() @ weight


def test_the_mode_selects_a_variant():
    for dtype in [None, HALF, HALF, torch.float16, None, HALF]:
        with torch.autocast("cpu", dtype or HALF, enabled=dtype is not None):
            assert head(X, X).dtype is (dtype or torch.float32)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients_have_the_dtypes_of_the_arguments(is_compiled):
    def model(function, x):
        with torch.autocast("cpu", HALF):
            return function(x, x * 2)

    x = X.clone().requires_grad_()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    ours, theirs = run(head, x), model(head.__wrapped__, x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)), atol=0.1, rtol=2e-2)


def test_inside_a_kernel():
    @pypto.jit
    def mixed(x: T, out: T) -> tuple[T, T, T]:
        with torch.autocast(x.device.type, dtype=torch.float16):
            out[:] = inside = x @ x
            with torch.autocast(device_type=x.device.type, enabled=False):
                exempt = x @ x
        return inside, exempt, x @ x

    out = torch.empty(4, 4)
    assert [each.dtype for each in mixed(X, out)] == [torch.float16, torch.float32, torch.float32]
    torch.testing.assert_close(out, (X.half() @ X.half()).float())
    with torch.autocast("cpu", HALF):
        assert [each.dtype for each in mixed(X, out)] == [torch.float16, torch.float32, HALF]


def test_pyptos_own_operations_are_not_autocast():
    @pypto.jit
    def products(x: T) -> tuple[T, T, T]:
        function = pypto.matmul(x, x, pypto.DT_FP32)
        pypto.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
        return function, x @ x, torch.matmul(x, x)

    with torch.autocast("cpu", HALF):
        assert [each.dtype for each in products(X)] == [torch.float32, torch.float32, HALF]


def test_what_is_unsafe_on_a_gpu_is_refused():
    @pypto.jit
    def loss(x: T) -> T:
        return F.binary_cross_entropy(x, x)

    with FakeTensorMode(), AutocastMode("cuda", HALF).entered(), pytest.raises(FeError, match="unsafe under autocast"):
        loss(torch.empty(4, device="cuda"))
