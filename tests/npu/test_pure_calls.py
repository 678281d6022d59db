"""The operators that take the short path must behave as all others do."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

from pypto.npu import host_call, internals, pure_calls

pytestmark = pytest.mark.usefixtures("npu")

# What follows a square matrix in each operator's call, where that is not a matrix for each tensor in its schema.
OTHERS = {
    "pow.Tensor_Scalar": [2],
    "clamp": [None, 0.5],
    **{f"{name}.Scalar": [0.5] for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(["sum.dim_IntList", "mean.dim"], (None, True)),
    **dict.fromkeys(["_softmax", "_log_softmax"], (0, False)),
    "cumsum": [1],
    "gather": [1, torch.eye(3).long()],
    "index_select": [0, torch.tensor([2, 0])],
}


@pytest.mark.parametrize("name", pure_calls.OPERATORS.split())
def test_each_gives_the_cpus_result_without_the_long_path(name, monkeypatch):
    op, x = internals.aten_operator(name), torch.rand(4, 3)[1:].T
    arguments = (
        [x, *OTHERS[name]] if name in OTHERS else [x + n for n, p in enumerate(internals.parameters(op)) if p.is_tensor]
    )
    arguments = {
        "cat": [[x, x], 1],
        "where.self": [x > 0.5, x, -x],
        "bmm": [x[None]] * 2,
        "bitwise_not": [x > 0.5],
    }.get(name, arguments)
    on_device = internals.map_tensors(lambda t: t.to("npu:2"), arguments)
    monkeypatch.delattr(host_call, "run")
    ours, theirs = op(*on_device), op(*arguments)
    assert (ours.device, ours.stride()) == (torch.device("npu:2"), theirs.stride())
    assert_close(ours.cpu(), theirs, rtol=0, atol=0)


def test_numbers_lazy_bits_placement_and_the_cpus_autocast():
    x, z = torch.ones(2, 2, device="npu"), torch.tensor([[1j]], device="npu")
    assert (3 - x * torch.tensor(2.0)).tolist() == [[1, 1]] * 2
    assert (z.conj() @ z).item() == 1 and z.conj().imag.clone().item() == -1
    for other in x.cpu(), x.to("npu:1"):
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([x, other])
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_runs_whole_and_rounds_once(mode, dtype, monkeypatch):
    q, k, v, mask = (torch.randn(1, heads, 8, 8).to(dtype).npu() for heads in (4, 2, 2, 1))
    in_parts = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
    monkeypatch.delattr(host_call, "run")
    with mode():
        whole = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
    assert_close(
        whole.cpu(), in_parts.cpu(), atol=1e-6, rtol=torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 10)
    )


@torch.no_grad()
def test_attention_keeps_tangents_the_devices_generator_and_capture():
    def attend(x, **options):
        return F.scaled_dot_product_attention(x, x, x, **options)

    x, state, graph = torch.ones(1, 1, 2, 4, device="npu"), torch.get_rng_state(), torch.npu.NPUGraph()
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(attend(forward_ad.make_dual(x, x))).tangent.equal(x)
    attend(x, dropout_p=0.5)
    assert torch.get_rng_state().equal(state)
    with torch.npu.graph(graph):
        out = attend(x) * 2
    x.fill_(3)
    graph.replay()
    assert out.equal(x * 2)
