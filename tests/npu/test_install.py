"""What importing does to a process, so each test starts one."""

import pytest

pytestmark = pytest.mark.slow


def test_torch_npu_can_be_imported_first(npu, run_python):
    output = run_python("""
        import importlib.util, sys

        assert not {"torch", "pypto"} & set(sys.modules)
        assert importlib.util.find_spec("torch_npu") is None

        import torch_npu.npu
        from torch_npu.profiler import profile
        import pypto.npu, torch

        assert pypto.npu.install() and pypto.npu.install()
        assert torch_npu.npu is torch.npu
        assert importlib.util.find_spec("torch_npu") is not None
        assert "torch._dynamo" not in sys.modules
        print(torch.ones(1).npu().device)
    """)
    assert output == "npu:0"


def test_programs_that_never_mention_npu_are_unaffected(npu, run_python):
    output = run_python("""
        import importlib.util, os, pickle, warnings
        import torch
        from torch.utils.data import DataLoader

        def gradient(f=torch.square):
            x = torch.tensor([1.0, 2.0], requires_grad=True)
            f(x).sum().backward()
            return x.grad.tolist()

        def in_forked_child(check):
            if (pid := os.fork()) == 0:
                try:
                    os._exit(0 if check() else 1)
                finally:
                    os._exit(2)
            return os.waitpid(pid, 0)[1]

        def observe():
            torch.manual_seed(0)
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                workers = {"num_workers": 1, "multiprocessing_context": "fork"}
                loader = DataLoader(range(4), 2, shuffle=True, pin_memory=True, **workers)
                batches = [batch.tolist() for batch in loader]
                with torch.random.fork_rng():
                    draw = torch.rand(2).tolist()
            generator = pickle.loads(pickle.dumps(torch.Generator().manual_seed(1)))
            return (
                gradient(),
                in_forked_child(lambda: gradient() == [2, 4]),
                batches,
                draw,
                [str(warning.message) for warning in warned if "fork()" not in str(warning.message)],
                torch.accelerator.current_accelerator(),
                torch.accelerator.is_available(),
                torch.get_device_module.__wrapped__(),
                torch.nn.DataParallel(torch.nn.Linear(1, 1)).device_ids,
                importlib.util.find_spec("torch_npu"),
                isinstance(generator, torch.Generator),
                generator.initial_seed(),
            )

        before = observe()
        import pypto.npu
        assert pypto.npu.install()
        assert observe() == before, (before, observe())
        print(gradient(torch.compile(lambda x: x * x, backend="aot_eager", fullgraph=True)))
    """)
    assert output == "[2.0, 4.0]"


def test_pypto_run_gives_torch_npu_from_the_first_line_and_to_children(npu, run_python, tmp_path):
    (tmp_path / "child.py").write_text("import torch; print(torch.ops.npu.npu_gelu(torch.ones(1).npu()).device)")
    (tmp_path / "parent.py").write_text(
        "import torch, importlib.util, subprocess, sys\n"
        "print(torch.npu.is_available(), importlib.util.find_spec('torch_npu'), flush=True)\n"
        "subprocess.run([sys.executable, 'child.py'])"
    )
    assert run_python("import pypto.cli; pypto.cli.main(['run', 'parent.py'])").split() == ["True", "None", "npu:0"]


def test_transfer_to_npu(npu, run_python):
    output = run_python("""
        import io, warnings
        import torch, torch_npu, pypto

        with warnings.catch_warnings(record=True) as warned:
            from torch_npu.contrib import transfer_to_npu
        assert len(warned) == 1 and torch.cuda.is_available() and torch.jit.script(len) is len
        torch.cuda.set_device("cuda:0")
        x, file, model = torch.ones(2, 2), io.BytesIO(), torch.nn.Linear(2, 2).cuda()
        torch.save(x, file)
        made = [
            x.cuda(), x.to("cuda"), x.to(0), x.to(torch.device("cuda", 0)), model.weight, model.cpu().to("cuda").bias,
            torch.rand(2, device="cuda", generator=torch.Generator("cuda")), torch.zeros_like(x, device="cuda:0"),
            torch.load(io.BytesIO(file.getvalue()), map_location="cuda:0"),
        ]
        assert all(each.is_cuda and str(each.device) == "npu:0" for each in made) and not x.is_cuda
        for mode in torch.autocast("cuda"), torch.amp.autocast(device_type="cuda"), torch.cuda.amp.autocast():
            with mode:
                assert model(made[0]).dtype == torch.float16
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cuda")
        scaler.scale(model(made[0]).sum()).backward()
        scaler.step(optimizer)
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)

        @pypto.jit
        def double(x: pypto.Tensor) -> pypto.Tensor:
            return x * 2.0

        assert not double.check(made[0])
        compiled = torch.compile(lambda x: double(x) + torch.ones(2, device="cuda"), backend="eager", fullgraph=True)
        print(torch.distributed.get_backend(), compiled(made[0]).sum().item())
    """)
    assert output == "hccl 12.0"


def test_a_real_torch_npu_wins_even_from_a_later_finder(run_python, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "torch_npu.py").write_text("REAL = True")
    output = run_python("""
        import sys
        from importlib.machinery import PathFinder

        class Editable:
            def find_spec(self, name, path, target=None):
                return PathFinder.find_spec(name, ["elsewhere"])

        sys.meta_path.append(Editable())
        import pypto.npu, torch

        assert not pypto.npu.install()
        import torch_npu
        assert not pypto.npu.install()
        print(torch_npu.REAL, hasattr(torch, "npu"), hasattr(torch.distributed, "is_hccl_available"))
    """)
    assert output == "True False False"


def test_another_backend_is_left_alone(run_python):
    output = run_python("""
        import torch
        torch.utils.rename_privateuse1_backend("other")
        import pypto.npu

        assert not pypto.npu.install() and not hasattr(torch, "npu")
        try:
            import torch_npu
        except ImportError as error:
            print(error)
    """)
    assert "another backend" in output


def test_beside_cuda_only_torch_npu_registers_the_device(npu, run_python):
    output = run_python("""
        import warnings
        import torch
        torch.cuda.is_available = lambda: True
        import pypto.npu

        assert not pypto.npu.install() and not hasattr(torch, "npu")
        with warnings.catch_warnings(record=True) as warned:
            import torch_npu
        assert torch.npu.is_available()
        print(*(f"{warning.filename}: {warning.message}" for warning in warned))
    """)
    assert "program.py: importing torch_npu" in output


@pytest.mark.parametrize(
    "removed",
    [
        "torch._C._get_privateuse1_backend_name",
        "torch.utils.backend_registration._setup_privateuseone_for_python_backend",
        "torch.distributed.Backend.register_backend",
    ],
)
def test_a_torch_that_breaks_the_device_leaves_the_cpu_working(run_python, removed):
    program = f"""
        import warnings, torch
        del {removed}
        with warnings.catch_warnings(record=True) as told:
            import pypto

        @pypto.differentiable
        @pypto.jit
        def double(x: pypto.Tensor, out: pypto.Tensor):
            out[:] = x * 2

        x, out = torch.ones(2, requires_grad=True), torch.empty(2)
        double(x, out)
        out.sum().backward()
        print(out.tolist(), x.grad.tolist(), [str(each.message)[:30] for each in told])
    """
    assert run_python(program) == "[2.0, 2.0] [2.0, 2.0] ['the `npu` device does not work']"
