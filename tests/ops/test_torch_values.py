"""Tensors as torch has them: made by its factories, with no axes, empty, and as elements.

Each text is the body of a function, which is run by torch and in a kernel on the operands that it names.
"""

import itertools
import linecache
import math
import re

import numpy as np
import pytest
import torch

import pypto
from pypto.error import FeError
from pypto.torch_bridge import saved
from tests.fuzz.spellings import table
from tests.ops.checking import sample

T = pypto.Tensor
OPERANDS = {
    "x": sample((2, 3)),
    "v": torch.tensor([0.5, -1.0, 2.0]),
    "h": torch.tensor([1.5, 0.25], dtype=torch.float16),
    "i": torch.tensor([2, 0], dtype=torch.int32),
    "s": torch.tensor(1.5),
    "e": torch.zeros(2, 0, 3),
}
_files = itertools.count()

FACTORIES = table("""
    torch.arange(5); torch.arange(2, 9, 3) // 2; torch.arange(5, -4, -2, dtype=x.dtype); torch.arange(0.5, 2, 0.3)
    torch.arange(end=3, device=x.device) + x; torch.arange(-2.5, 3, 1.5, dtype=torch.int32); torch.arange(3, 3)
    torch.zeros(2, 3) - x; torch.ones((2, 1), dtype=h.dtype); torch.zeros(size=[2]); torch.ones(x.shape[:1] + (2,))
    torch.full((2,), 3); torch.full([2], True); torch.full((), 2.5); torch.full((3,), torch.finfo(h.dtype).min)
    torch.full((2,), s); torch.empty(4, 2).fill_(1); torch.eye(3)[1:] * x; torch.eye(2, 3, dtype=torch.bool)
    torch.linspace(-1, 1, 7); torch.linspace(3, 9, 1); torch.linspace(0, 10, 4, dtype=torch.long)
    torch.logspace(0, 3, 4, base=2); torch.tensor([[1, 1, 2], [3, 0, 0]]); torch.tensor([1, -0.0, math.inf])
    torch.logspace(4.3, 0, 4, 2.0, dtype=torch.int64)
    torch.tensor(2.5, dtype=h.dtype) * h; torch.tensor([v[0], 2, v[1] * 2]); torch.tensor([i[0], 1]); torch.tensor([])
    torch.as_tensor(x, dtype=torch.float64); torch.tensor(np.arange(3.0)); torch.scalar_tensor(2); x.new_zeros(0, 2)
    x.masked_fill(torch.tril(torch.ones(2, 3)) == 0, -9); x[:, torch.arange(2)]; x.new_tensor([[1, 2], [3, 4]])
    torch.arange(6).view(2, 3).argmax(1); torch.ones(3, dtype=torch.bool).sum(0); torch.arange(6)[4:100]
    torch.zeros_like(v, dtype=h.dtype); torch.sum(i, 0, dtype=h.dtype); v * h.dtype.is_floating_point * i.dtype.itemsize
    x.new_full((2,), 7).long(); torch.ones_like(x, dtype=torch.int8, device=x.device); torch.zeros(s.shape) + s
""")
WITHOUT_AXES = table("""
    x.sum(); s * 2; s; s.unsqueeze(0); (x.max() - x.min()).exp(); torch.ones(()); h * s; i + x.sum(); x.sum().long()
    v * len(s.shape); v * (x.mean().shape == ()); x.sum().reshape(*s.shape, 1, 1); torch.arange(3.0)[1]; v.dot(v)
    v[: torch.tensor(2)]; v.narrow(0, v.argmin(), 1); x.mean().expand(2); torch.stack([s, x.sum()])
""")
EMPTY = table("""
    e; e + 1; x[:0]; x[:, 3:]; x[1:1].sum(0); x.narrow(1, 1, 0); x.repeat(0, 2); v[:1].expand(0); e.softmax(-1)
    torch.cat([torch.tensor([]), x]); torch.cat([x[:0], x]); v * (e * 2).shape[1]; e.sort(-1)[1]; e.permute(1, 0, 2)
    e[0]; e[:, :, 1:]; torch.zeros(0, 2) @ x; torch.zeros(3, 0) @ torch.zeros(0, 2); v.topk(0)[0]; v[:1].diff()
    x[torch.tensor([], dtype=torch.long)]; torch.stack([e, e]); v * len(x[2:]); torch.zeros(0).sum(); e.cumsum(1)
    x.diagonal(3); x[[]]; x.split([0, 2])[0]; F.layer_norm(e, [3]); torch.zeros_like(e); e.unsqueeze(0).transpose(1, 2)
""")
ELEMENTS = table("""
    v[-1].exp(); v * v[0].sigmoid(); (v[2] - v[0]).sqrt(); torch.exp(h[0]); torch.stack([v[0], v[2]]); x[1, 2]
    F.softplus(v[1]); F.relu(v[1]); i[0].float() / 4; (i[0] + 1).unsqueeze(0); (v[0] > 0).long(); v[0][None]
    (-h[0] * 2).clamp(min=-1); torch.maximum(v[0], v[1]); torch.where(v[0] > 0, v, -v); v * v[0].dim(); h.to(v[0].dtype)
    torch.zeros(v[0].shape); v[1].expand(2); torch.cat([v, v[0].view(1)]); v.index_select(0, i[0]); torch.erf(v[0])
    torch.tensor(v.tolist()[::-1]); (i[0] / 4).floor(); x.type_as(h[0])
""")
READ_WHILE_COMPILING = table("""
    v * int(torch.arange(4).sum()); x.view(torch.tensor([3, 2]).tolist()); v * float(torch.ones(2).cumsum(0)[-1])
    v * len("ab" if torch.ones(2).all() else "a"); v * [1, 2, 3][torch.tensor(1)]; v * math.log(torch.tensor(2.0))
    v * sum(range(torch.tensor([4]).item())); v * np.cos(torch.arange(3.0)).sum().item()
    v[torch.tensor([True, False, True]).nonzero()[:, 0]]; v * torch.arange(3).numpy().tolist()[2]
    v * len(f"{torch.tensor(2.5):.3f}"); v * max(torch.arange(3)); v * torch.equal(torch.ones(1), torch.ones(1))
    v * torch.polar(torch.ones(3), torch.arange(3.0)).real
    torch.tensor([n * n for n in range(100)]) // 3; v * len(torch.arange(5)[torch.arange(5) > 1])
""")
STATEMENTS = [
    "m = torch.zeros(2, 3)\nm[0][1] = 5\nm[1] += 2\nm[:, 0::2] = 1\nreturn x[:, : len(set(m.flatten().tolist()))]",
    "m = torch.zeros(2, 3)\nm[0:2] = v\nm[-1, 0] = s\nrow = m[0]\nrow *= 2\nreturn m",
    "m = torch.zeros(3, dtype=h.dtype)\nsame = m\nm += 1\nm[:2] = v[1:]\nreturn same",
    "m = torch.ones(3)\nm[1] = v[1]\nreturn v * 2 if m.min() < 0 else v",
    "total = torch.zeros(3)\nfor n in loop(2):\n    total += x[n]\nreturn total",
    "total = torch.tensor(0)\nfor n in loop(2):\n    total = (total + i[n] + 5) // 2\nreturn total",
    "count = torch.zeros(())\nfor n in loop(5):\n    if count < 3:\n        count += 1\nreturn count",
    "sizes, y = torch.tensor([2, 1]), v\nfor n in loop(2):\n    y = y + v.split(sizes.tolist())[1]\nreturn y",
    "total = 0.0\nfor n in loop(2):\n    total = total + h[n]\nreturn max(total, h[0]).sqrt()",
    "return x.cpu().to(x.device) * (x.is_cpu and not x.is_cuda and not x.is_nested and x.layout is torch.strided)",
    "y = torch.empty(2, 3)\nfor n in loop(2):\n    y[n] = x[n].sum()\nreturn y",
    "y = x.clone()\ny.data += 1\ny.data = y.data * 2\nreturn y",
    "y = x.clone()\ny[0] = torch.arange(3)\ny[1:1] = x[:0]\nreturn y",
]


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    monkeypatch.setenv("PYPTO_BACKEND", "interpreter")


def function_of(text, loop=pypto.loop):
    """Returns a function that has its source, and its arguments."""
    names = [name for name in OPERANDS if re.search(rf"\b{name}\b", text)]
    body = text.splitlines() if "return" in text else [f"return {text}"]
    lines = [f"def kernel({', '.join(f'{x}: T' for x in names)}) -> T:\n", *(f"    {line}\n" for line in body)]
    file = f"<values {next(_files)}>"
    linecache.cache[file] = 0, None, lines, file
    scope = {"T": T, "torch": torch, "F": torch.nn.functional, "np": np, "math": math, "pypto": pypto, "loop": loop}
    exec(compile("".join(lines), file, "exec"), scope)
    return scope["kernel"], [OPERANDS[name].clone() for name in names]


def in_kernel(text):
    function, arguments = function_of(text)
    return pypto.jit(function)(*arguments)


@pytest.mark.parametrize("text", [*FACTORIES, *WITHOUT_AXES, *EMPTY, *ELEMENTS, *READ_WHILE_COMPILING, *STATEMENTS])
@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_results_are_torchs(text):
    function, arguments = function_of(text, loop=range)
    torch.testing.assert_close(in_kernel(text), function(*arguments))


@pytest.mark.parametrize(
    "text",
    table("""
        torch.zeros(-1); torch.arange(3, 0); torch.arange(0, 1, 0); torch.tensor([[1], [2, 3]]); torch.ones(())[0]
        v * len(torch.ones(())); torch.tensor([v, v]); torch.eye(2, -1); torch.linspace(v, 1, 3); v[0].item().exp()
    """),
)
def test_what_torch_refuses_is_refused(text):
    function, arguments = function_of(text)
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError, AttributeError)):
        function(*arguments)
    with pytest.raises(FeError):
        in_kernel(text)


def test_an_element_is_not_updated_in_place():
    with pytest.raises(FeError, match=r"only a copy of this element\. Write `t\[i\] = t\[i\].add"):
        in_kernel("v[0].add_(1)")


@pytest.mark.parametrize(
    "text", table("v.sum(0); pypto.sum(v, 0); pypto.exp(s); pypto.zeros(x.sum().shape); pypto.ones(s.shape[0])")
)
def test_pyptos_operations_keep_their_axis(text):
    assert in_kernel(text).shape == (1,)


def test_a_result_without_axes_on_each_backend(backend):
    @pypto.differentiable
    @pypto.jit
    def loss(x: T, scale: T) -> T:
        return (x * torch.arange(3, device=x.device) + x[0, 0].exp()).sum() * scale

    x, scale = OPERANDS["x"].clone().requires_grad_(), torch.tensor(2.0, requires_grad=True)
    for _ in range(2):
        ours, theirs = loss(x, scale), loss.__wrapped__(x, scale)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(each, (x, scale)) for each in (ours, theirs)))


def test_a_check_for_ascend_reports_a_factory_only_if_the_kernel_computes_with_it():
    def findings(text):
        function, arguments = function_of(f"pypto.set_vec_tile_shapes(8)\nreturn {text}")
        found = pypto.jit(function).check(*arguments, target="DAV_2201")
        return [each.message for each in found if "annotation" not in each.message and "returns" not in each.message]

    assert findings("v * (torch.arange(3.0) * 2).sum().item()") == []
    assert any("a tensor that torch makes" in each for each in findings("pypto.add(v, torch.ones(3))"))


@pytest.mark.parametrize(
    "text",
    table("""
        torch.arange(n - 1, -1, -2); torch.arange(0.0, n); torch.ones(n, n).tril(); torch.eye(n); torch.tensor([n, 2])
        torch.linspace(0, 1, n); torch.zeros(n, 0); x[:, :0]; torch.cat([x[:0], x]); x[torch.arange(n), 1].max()
        torch.arange(64)[:n]; F.dropout(x).isnan()
    """),
)
def test_a_new_size_compiles_nothing(text):
    function, _ = function_of(f"n = x.shape[0]\nreturn {text}")
    function.__annotations__["x"] = T[[pypto.DYNAMIC, 3]]
    kernel = pypto.jit(function)
    for rows in (4, 7, 1):
        torch.testing.assert_close(kernel(sample((rows, 3))), function(sample((rows, 3))))
    assert [len(each._cache) for each in kernel._variants.values()] == [1]


@pytest.mark.parametrize("text", table("x.max(); x.min(0)[0]; torch.amax(x, 0); torch.argmin(x, 0); x.aminmax()[1]"))
def test_a_dynamic_axis_that_is_empty_has_no_extreme(text):
    function, _ = function_of(text)
    function.__annotations__["x"] = T[[pypto.DYNAMIC, 3]]
    kernel = pypto.jit(function)
    torch.testing.assert_close(kernel(OPERANDS["x"]), function(OPERANDS["x"]))
    with pytest.raises(IndexError, match="axis 0 is empty"):
        kernel(torch.zeros(0, 3))


def test_a_constant_that_a_kernel_caches_is_a_torch_tensor_afterwards():
    cache = {}

    @pypto.jit
    def scale(v: T) -> T:
        if 3 not in cache:
            cache[3] = torch.arange(3.0)
        return v * cache[3]

    assert [scale(torch.ones(3)).tolist() for _ in range(2)] == [[0, 1, 2]] * 2
    assert torch.equal(cache[3], torch.arange(3.0))


def test_a_saved_graph_keeps_a_result_without_axes():
    @pypto.jit
    def total(x: T) -> T:
        return x.sum()

    class Model(torch.nn.Module):
        def forward(self, x):
            return total(x)

    graph = torch.export.export(Model(), (OPERANDS["x"],))
    (text,) = (x for node in graph.graph.nodes for x in node.args if isinstance(x, str))
    torch.testing.assert_close(saved.load(text).call([OPERANDS["x"]]), OPERANDS["x"].sum())


def test_tensors_with_dynamic_axes_are_equal_only_if_their_sizes_are():
    @pypto.jit
    def same(a: T[[pypto.DYNAMIC]], b: T[[pypto.DYNAMIC]]) -> T:
        return torch.full((), 1 if torch.equal(a, b) else 0)

    sizes = [(3, 4), (4, 4), (5, 5), (5, 1), (1, 1)]
    assert [same(torch.ones(m), torch.ones(n)).item() for m, n in sizes] == [0, 1, 1, 0, 1]
