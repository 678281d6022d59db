"""`PYPTO_NPU`, each time in a fresh process. None of them has a GPU."""

import pytest


def test_each_way_to_name_the_device(run_python, monkeypatch):
    monkeypatch.setenv("PYPTO_NPU", "meta")
    program = """
        import torch, torch_npu

        x, linear = torch.ones(2), lambda: torch.nn.Linear(2, 2)
        made = [
            torch.zeros(2, device="npu:0"), torch.tensor([1], device="npu"), torch.randn_like(x, device="npu"),
            x.new_ones(2, device=torch.device("npu", 0)), x.to("npu:0", torch.half), x.to(device="npu"),
            x.npu(), x.npu(1), x.npu("npu:1"), torch.nn.Linear(2, 2, device="npu").weight,
            linear().to("npu:0").weight, linear().npu().weight, linear().to_empty(device="npu").weight,
            torch.compile(lambda x: x.to("npu") + torch.ones(2, device="npu"), backend="eager", fullgraph=True)(x),
        ]
        with torch.device("npu"):
            made.append(torch.ones(2))
        assert all(each.is_meta and each.is_npu for each in made), made
        assert not x.is_npu and x.to("cpu") is x and torch.ones(2, device="npu").is_meta
        assert torch.einsum("npu", torch.ones(1, 2, 3)).shape == (1, 2, 3)

        nz = torch_npu.npu_format_cast(x.npu(), 29)
        assert [torch_npu.get_npu_format(each) for each in (nz, nz.npu(), nz.to("npu"), x.npu())] == [29, 29, 29, 2]
        print(torch._C._get_privateuse1_backend_name())
    """
    assert run_python(program) == "privateuseone"


def test_a_program_with_a_kernel_and_a_custom_operator(run_python, monkeypatch):
    monkeypatch.setenv("PYPTO_NPU", "cpu")
    program = """
        import pypto, torch

        @pypto.jit
        def double(x: pypto.Tensor, out: pypto.Tensor):
            out[:] = x * 2.0

        library = torch.library.Library("pypto", "FRAGMENT")
        library.define("double(Tensor x) -> Tensor")

        @torch.library.impl(library, "double", "NPU")
        def wrapper(x):
            double(x, out := torch.empty(x.shape, device="npu:0"))
            return out

        torch.npu.set_device(0)
        torch.npu.config.allow_internal_format = True
        with torch.npu.stream(torch.npu.Stream()):
            out = torch.ops.pypto.double(torch.ops.pypto.double(torch.arange(3.0).npu()))
        torch.npu.synchronize()
        print(out.tolist())
    """
    assert run_python(program) == "[0.0, 4.0, 8.0]"


def test_the_names_lead_to_cudas(run_python, monkeypatch):
    monkeypatch.setenv("PYPTO_NPU", "cuda")
    program = """
        import torch
        from unittest import mock

        with mock.patch("torch.cuda.is_available", return_value=True):
            import torch_npu
        from torch_npu.npu import NPUGraph

        assert torch_npu.npu is torch.npu and NPUGraph is torch.cuda.CUDAGraph
        assert all(getattr(torch.npu, x) is getattr(torch.cuda, x) for x in ("graph", "Stream", "synchronize"))
        torch.npu.set_device_limit(0, 8, 16)
        print(torch.device("npu:1"), torch.device(type="npu"), torch.npu.device("npu:2").idx)
    """
    assert run_python(program) == "cuda:1 cuda 2"


@pytest.mark.parametrize(("value", "advice"), [("cuda", "Unset it to run `npu` on the CPU"), ("gpu", "one of 'cuda'")])
def test_a_target_that_is_not_there_is_an_error(value, advice, run_python, monkeypatch):
    monkeypatch.setenv("PYPTO_NPU", value)
    printed = run_python("""
        try:
            import torch_npu
        except Exception as error:
            print(error)
    """)
    assert f"PYPTO_NPU is '{value}'" in printed and advice in printed
