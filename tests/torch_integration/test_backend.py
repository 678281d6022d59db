"""`torch.compile(backend="openpto")`: eager's results, by our code wherever we have it."""

import copy
import logging
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import pypto
from pypto.torch_bridge.backend import graphs
from tests.pages import DOCS, run_page
from tools import model_families

pytestmark = pytest.mark.usefixtures("fresh_compiler")
Rows = pypto.Tensor([pypto.DYNAMIC, 8], pypto.DT_FP32)


def compiled(function, **options):
    return torch.compile(function, backend="openpto", fullgraph=True, **options)


@pytest.fixture
def log(caplog):
    """The lines of the backend's log, as `log.torch_ran` and `log.programs`: the count for each graph."""

    class Log:
        torch_ran = property(lambda _: re.findall(r"torch runs `(?:aten\.)?(\w+)", caplog.text))
        programs = property(lambda _: [*map(int, re.findall(r"graph has (\d+) program", caplog.text))])
        text = property(lambda _: caplog.text)

    caplog.set_level(logging.INFO, "pypto.compile")
    return Log()


def assert_as_eager(function, *inputs, fast=None, **tolerance):
    """Compares the results and their strides, what became of the inputs, and the gradients."""
    found = []
    for each in (compiled(function) if fast is None else fast, function):
        torch.manual_seed(0)
        given = copy.deepcopy(inputs)
        results = each(*given)
        results = results if isinstance(results, tuple) else (results,)
        loss = sum((x * torch.randn(x.shape).to(x)).sum() for x in results if x.requires_grad)
        leaves = [x for x in given if isinstance(x, torch.Tensor) and x.requires_grad]
        found.append((results, given, torch.autograd.grad(loss, leaves) if leaves and torch.is_tensor(loss) else ()))
    torch.testing.assert_close(*found, equal_nan=True, **tolerance)
    assert [x.stride() for x in found[0][0]] == [x.stride() for x in found[1][0]]


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def test_it_needs_no_import(run_python):
    program = "import torch; print(torch.compile(lambda x: x.relu() + 1, backend='openpto')(torch.tensor([-1., 2.])))"
    assert run_python(program) == "tensor([1., 3.])"


def test_the_page_runs(tmp_path):
    assert run_page("compile.md", tmp_path)["loss"].isfinite()


@pytest.mark.slow
def test_the_embedding_server_gives_unit_vectors_whatever_the_padding():
    server = runpy.run_path(str(DOCS.parent / "examples" / "embedding_server.py"))
    settings = model_families.FAMILIES["bert"].settings | {"num_hidden_layers": 1}
    embedder = server["Embedder"](transformers.BertModel(transformers.BertConfig(**settings))).eval()
    serve, (ids, mask) = server["compiled"](embedder), model_families.text(3, 7).values()
    with torch.no_grad():
        alone = embedder(ids[2:, :5], mask[2:, :5])
    torch.testing.assert_close(serve(ids, mask)[2:], alone)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(serve(ids[1:, :6].clone(), mask[1:, :6].clone())[1:], alone)
    torch.testing.assert_close(alone.norm(), torch.tensor(1.0))


def _attention(q, k, v):
    mask = torch.arange(5)[:, None] > torch.arange(6)  # whose first row lets nothing through
    attend = F.scaled_dot_product_attention
    return attend(q, k, v, is_causal=True, enable_gqa=True) + attend(q, k, v, mask, scale=0.3, enable_gqa=True)


def _convolutions(x, w, b):
    y = F.conv2d(x, w, b, stride=(2, 3), padding=(1, 2), dilation=(2, 1), groups=2)
    return F.conv_transpose2d(y, w, stride=2, padding=1, output_padding=(1, 0), groups=2)


def _pools(x):
    averages = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
    adaptive = F.adaptive_avg_pool2d(x, (3, 11)), F.adaptive_max_pool2d(x, 2)
    return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, divisor_override=3), *averages, *adaptive


def _norms(x, w):
    return F.layer_norm(x, [4], w, w), F.group_norm(x, 2, w, w), F.batch_norm(x, None, None, w, w, training=True)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        pytest.param(_attention, [(2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8)], marks=pytest.mark.too_slow_for_triton),
        (_convolutions, [(2, 4, 9, 8), (6, 2, 3, 2), (6,)]),
        pytest.param(_pools, [(2, 3, 8, 7)], marks=pytest.mark.too_slow_for_triton),
        (_norms, [(3, 4, 4), (4,)]),
        (lambda v, g: torch._weight_norm(v, g, 2), [(3, 2, 4), (1, 1, 4)]),
        (lambda w: F.cross_entropy(F.embedding(torch.arange(6) % 4, w, 1), torch.arange(6) % 3), [(5, 3)]),
    ],
)
def test_layers_are_ours_forward_and_backward(function, shapes, log):
    assert_as_eager(function, *(leaf(*shape) for shape in shapes), atol=1e-4, rtol=1e-5)
    assert (log.programs, log.torch_ran) == ([1, 1], [])


def _stores_to_slices(x):
    y = torch.cat([x, x])
    y[1:, ::2] = 5
    return y, *x.unsafe_split(2, 1)


def _bags(x):
    ids = torch.tensor([[2, 0], [1, 2]])
    return F.embedding_bag(ids, x.detach()), F.embedding_bag(ids, x.detach(), mode="max", padding_idx=-1)


@pytest.mark.parametrize(
    "function",
    [
        _stores_to_slices,
        _bags,
        lambda x: torch.cat([x[:0], x]).sum(0) + x[:0].sum(0),
        lambda x: F.conv1d(x[None], x[:2, :, None].mT.expand(2, 3, 4)[..., :2]),
    ],
)
def test_gaps_bags_empties_and_weights_of_dynamic_size_are_ours(function, log):
    assert_as_eager(function, leaf(3, 4), fast=compiled(function, dynamic=True))
    assert not log.torch_ran


def test_as_strided_sees_the_memory_around_a_result():
    assert_as_eager(lambda x: x.unsafe_split(2, 1)[1].as_strided((3, 2), (4, 1), 0) + 1, torch.randn(3, 4))


def test_torch_runs_the_rest_between_programs_and_the_log_says_why(log):
    assert_as_eager(lambda x: torch.fft.fft(x.exp()).abs() * 2 + x, torch.randn(3, 8))
    assert log.programs == [2]
    assert re.search(r"torch runs `aten._fft_r2c.default`, at .*test_backend.py:\d+: .*complex", log.text)


def test_a_size_may_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_as_eager(lambda x: x[x > 0].sin().sum() + x.cos(), torch.randn(9))


def test_strides_aliases_and_mutations_are_eagers():
    def step(x, total):
        total[1:].add_(x.sum((0, 2, 3))[1:])
        y = x.relu()
        return y, y[:, 1], x.transpose(0, 1), y.clone()

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert_as_eager(step, x, torch.ones(3), fast=(fast := compiled(step)))
    y, row, transposed, clone = fast(x, torch.ones(3))
    assert row.data_ptr() == y[:, 1].data_ptr() and transposed.data_ptr() == x.data_ptr()
    assert clone.data_ptr() != y.data_ptr()


def test_inputs_that_overlap_a_written_one_are_right():
    def shift(a, b):
        a.add_(b)

    found = [torch.arange(9.0), torch.arange(9.0)]
    compiled(shift)(found[0][:4], found[0][4:8])
    shift(found[1][:4], found[1][4:8])
    torch.testing.assert_close(*found)


def test_an_index_out_of_range_raises_with_the_line():
    fast = compiled(lambda table, ids: F.embedding(ids, table) * 2)
    fast(torch.ones(4, 2), torch.tensor([1, 3]))
    with pytest.raises(IndexError, match=r"test_backend\.py"):
        fast(torch.ones(4, 2), torch.tensor([1, 4]))


def test_one_compile_serves_every_batch_and_length(log):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, dropout=0.0).requires_grad_(False)
    fast = compiled(layer, dynamic=True)
    for batch, length in (3, 5), (2, 70), (9, 4):
        assert_as_eager(layer, torch.randn(batch, length, 8), fast=fast)
    assert (log.programs, log.torch_ran) == ([1], [])


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_torchs_fused_layers_for_inference_are_ours(norm_first, log):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first).eval()
    padding, causal = torch.arange(4) >= torch.tensor([[4], [2], [3]]), torch.ones(4, 4).triu(1).bool()

    def layers(x):
        masks = {"src_key_padding_mask": padding, "src_mask": causal if norm_first else None}
        attended, weights = layer.self_attn(x, x, x, attn_mask=causal)
        return layer(x, **masks), attended.contiguous(), weights  # Dynamo 2.11 takes a path with other strides

    assert_as_eager(layers, torch.randn(3, 4, 8))
    assert not log.torch_ran


@pytest.mark.slow
def test_generate_does_not_compile_for_each_token(log):
    torch.manual_seed(0)
    settings = model_families.FAMILIES["llama"].settings | {"num_hidden_layers": 1, "use_cache": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)).eval()
    options = {"inputs": torch.tensor([[5, 6, 7]]), "min_new_tokens": 12, "max_new_tokens": 12}
    want = model.generate(**options)
    model.forward = compiled(model.forward)
    assert torch.equal(model.generate(**options), want)
    assert len(log.programs) <= 3 and not log.torch_ran


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_floats(dtype):
    inputs = leaf(5, 16, dtype=dtype), leaf(4, 16, dtype=dtype)
    unit = torch.finfo(dtype).eps
    assert_as_eager(lambda x, w: F.gelu(F.linear(x, w)).softmax(-1), *inputs, atol=4 * unit, rtol=4 * unit)


def test_training_with_dropout_and_autocast():
    def step(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return F.dropout(F.linear(x, w), 0.5).float().mT

    assert_as_eager(step, leaf(6, 8), leaf(4, 8))


def test_npu_tensors(npu, log):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.SiLU()).to("npu")
    assert_as_eager(model, torch.randn(3, 8).to("npu").requires_grad_())
    assert (log.programs, log.torch_ran) == ([1, 1], [])


@pypto.differentiable
@pypto.jit
def scaled(x: Rows, weight: pypto.Tensor) -> pypto.Tensor:
    return x * weight


STEP = 2.0


@pypto.jit
def stepped(x: Rows, out: Rows):
    for row in pypto.loop(0, x.shape[0] - 1, 4):
        out[row : row + 2] = x[row : row + 2] + STEP


def _with_kernels(x, weight):
    y, out = scaled(x.sin(), weight), torch.ones_like(x)
    stepped(y.detach(), out)
    stepped(x.detach(), again := out * 3)
    return y * out + again


@pytest.mark.triton
@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_become_part_of_the_program(dynamic, log):
    fast = compiled(_with_kernels, dynamic=dynamic)
    for rows in (11, 5)[: 1 + dynamic]:
        assert_as_eager(_with_kernels, leaf(rows, 8), leaf(8), fast=fast)
    assert (log.programs, log.torch_ran) == ([1, 1], [])


def test_a_kernel_in_the_program_sees_a_changed_global(monkeypatch):
    inputs, fast = (torch.randn(6, 8), torch.randn(8)), compiled(_with_kernels)
    assert_as_eager(_with_kernels, *inputs, fast=fast)
    monkeypatch.setitem(globals(), "STEP", 5.0)
    assert_as_eager(_with_kernels, *inputs, fast=fast)


def test_a_kernel_that_writes_through_a_view_is_launched_by_itself(log):
    def step(x):
        stepped(x[:4], (out := x.cos())[2:])
        return out

    assert_as_eager(step, torch.randn(6, 8))
    assert "writes through a view" in log.text


def _network():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, 3)).eval()
    model[1].running_var.uniform_(1, 2)
    return model, torch.randn(2, 2, 5)


@torch.no_grad()
def test_by_default_the_next_call_sees_any_change_of_a_weight():
    model, x = _network()
    fast = compiled(model)
    changes = (
        lambda: model[3].weight.data.mul_(2),
        lambda: setattr(model[3].weight, "data", torch.randn(12, 3).T),
        lambda: setattr(model[0], "bias", nn.Parameter(torch.ones(4))),
    )
    for change in (lambda: None, *changes):
        change()
        torch.testing.assert_close(fast(x), model(x))


@torch.no_grad()
def test_freezing_takes_a_snapshot_of_each_model():
    (model, x), (other, _) = _network(), _network()
    fast, want = compiled(model, options={"freeze": True}), model(x)
    torch.testing.assert_close(fast(x), want)
    model[3].weight.zero_(), model[1].running_var.add_(1)
    torch.testing.assert_close(fast(x), want)
    torch.testing.assert_close(compiled(other, options={"freeze": True})(x), other(x))


@torch.no_grad()
def test_frozen_weights_are_packed_by_the_first_call_alone(caplog):
    caplog.set_level(logging.DEBUG, "pypto.compile")
    models = [nn.Sequential(nn.Linear(40, 70), nn.ReLU(), nn.Linear(70, 33)) for _ in range(2)]
    fast = [compiled(each, dynamic=True, options={"freeze": True}) for each in models]
    for rows, number in (17, 0), (3, 1), (50, 1), (2, 0), (20, 0):
        torch.testing.assert_close(fast[number](x := torch.randn(rows, 40)), models[number](x))
    assert caplog.text.count("at the first call  (2 times)") == 2


def test_freezing_says_that_it_is_for_inference():
    model, x = _network()
    with pytest.raises(Exception, match="is for inference, and this call wants a gradient"):
        compiled(model, options={"freeze": True})(x)


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match=r"options of the backend .*'frozen'"):
        compiled(torch.sin, options={"frozen": True})(torch.ones(2))


def test_a_warm_call_takes_the_generated_launcher(monkeypatch):
    fast, x = compiled(lambda x: x.sin().sum(0), dynamic=True), torch.randn(4, 3)
    fast(x)
    monkeypatch.delattr(graphs.CompiledGraph, "_compile")
    monkeypatch.delattr("pypto.torch_bridge.backend.launching.ProgramCall._call_slowly")
    torch.testing.assert_close(fast(y := torch.randn(7, 5)), y.sin().sum(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "steps"),
    [("distilbert", [(3, 8, True)]), ("resnet", [(2, 1, True)]), ("wav2vec2", [(2, 6, False), (3, 9, False)])],
)
def test_families_of_transformers(family, steps):
    with model_families.left_to_torch() as left:
        model_families.check(family, steps=steps)
    assert all("draws" in each for each in left)
