"""The ways in which programs written for Ascend put a kernel in a model."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor

import pypto
from pypto import Tensor
from tests.torch_integration.kernels import scaled

pytestmark = pytest.mark.usefixtures("npu", "fresh_compiler")


@torch._dynamo.allow_in_graph
def wary(x):
    return torch.empty_like(x) if isinstance(x, FakeTensor) else scaled(x)


@torch._dynamo.allow_in_graph
def unwary(x):
    return scaled(x)


@pytest.fixture
def operator(npu):
    library = torch.library.Library("pypto", "FRAGMENT")
    library.define("doubled(Tensor x) -> Tensor")
    torch.library.impl(library, "doubled", "Meta")(torch.empty_like)
    torch.library.impl(library, "doubled", "NPU")(wary)
    yield
    library._destroy()


class Model(torch.nn.Module):
    def forward(self, x):
        return scaled(torch.ops.pypto.doubled(unwary(wary(x + 1)))) - 1


def torchair_arguments():
    import torchair
    from torchair.configs.compiler_config import CompilerConfig

    config = CompilerConfig()
    config.mode = "reduce-overhead"
    return {"backend": torchair.get_npu_backend(compiler_config=config), "dynamic": False}


COMPILERS = {
    "torchair": torchair_arguments,
    "npugraph_ex": lambda: {"backend": "npugraph_ex", "options": {"frozen_parameter": True}},
    "eager": lambda: {"backend": "eager", "dynamic": True},
    "aot_eager": lambda: {"backend": "aot_eager"},
}


@pytest.mark.parametrize("compiler", COMPILERS)
def test_every_wrapper_under_every_backend(operator, compiler):
    model = torch.compile(Model(), fullgraph=True, **COMPILERS[compiler]())
    for rows in (3, 6):
        x = torch.randn(rows, 8)
        assert torch.equal(model(x.npu()).cpu(), (x + 1) * 16 - 1)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_a_model_can_be_compiled_inside_a_capture(operator, compiler):
    model = torch.compile(Model(), fullgraph=True, **COMPILERS[compiler]())
    x, graph = torch.zeros(3, 8, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = model(x)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert y.unique().item() == (value + 1) * 16 - 1


def test_a_weight_keeps_its_format_when_compiled():
    import torch_npu

    @pypto.frontend.jit
    def project(x: Tensor, weight: Tensor([], pypto.DT_FP32, format=pypto.TileOpFormat.TILEOP_NZ), out: Tensor):
        out[:] = pypto.matmul(x, weight, pypto.DT_FP32)

    x, out = torch.ones(2, 16).npu(), torch.empty(2, 16).npu()
    weight = torch_npu.npu_format_cast(torch.ones(16, 16).npu(), 29)
    torch.compile(lambda: project(x, weight, out), fullgraph=True, backend="aot_eager")()
    assert out.unique().item() == 16


def test_torchair_can_be_imported_first(run_python):
    output = run_python("""
        import importlib.util

        assert importlib.util.find_spec("torchair") is None
        from torchair.configs.compiler_config import CompilerConfig
        import torch, torchair

        print(torchair.configs.compiler_config.CompilerConfig is CompilerConfig, torch.ones(1).npu().device)
    """)
    assert output == "True npu:0"


def test_real_packages_are_never_shadowed(run_python, tmp_path):
    for name in ("torchair", "torch_npu"):
        (tmp_path / f"with_{name}").mkdir()
        (tmp_path / f"with_{name}" / f"{name}.py").write_text("REAL = True")
    output = run_python("""
        import sys
        from importlib.machinery import PathFinder

        class Later:
            def find_spec(self, name, path, target=None):
                return PathFinder.find_spec(name, [folder])

        sys.meta_path.append(Later())
        folder = "with_torch_npu"
        try:
            import torchair
        except ModuleNotFoundError:
            folder = "with_torchair"
            import torchair
        print(folder, torchair.REAL)
    """)
    assert output == "with_torchair True"
