"""The code that Triton compiles, for a GPU that is not there."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from packaging.version import Version

import pypto
from benchmarks import gpu_stats
from benchmarks.gpu_workloads import gpu_workloads
from benchmarks.hard_workloads import HARD_WORKLOADS
from benchmarks.styles import STYLES
from benchmarks.workloads import WORKLOADS
from pypto.backends.triton import cache, compiler, segments
from pypto.error import PyptoRtError, PyptoWarning
from tools.simulated_gpu import driver

BY_NAME = {each.name: each for each in gpu_workloads(512) + WORKLOADS + HARD_WORKLOADS + STYLES}
COLUMNS = (*gpu_stats.TITLES, "seconds", "widest load", "async copies")


@pytest.fixture(autouse=True)
def hopper():
    driver.install(90)


def statistics(name, arch=90):
    driver.install(arch)
    return dict(zip(COLUMNS, gpu_stats.statistics(BY_NAME[name], arch), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cores", "arch"),
    [
        ("add_rms_norm", "no", 90),
        ("moe_gate", "no", 90),
        ("argsort", "no", 90),
        ("matmul", "no", 90),  # FP32 stays IEEE
        ("linear_bf16", "wgmma", 90),
        ("linear_w8a8", "mma", 89),
        ("linear_w4_8", "mma", 90),
        ("paged_decode", "mma", 89),
        ("flash_attention_bf16", "wgmma", 90),
    ],
)
def test_wide_loads_no_spills_and_little_scratch(name, cores, arch):
    found = statistics(name, arch)
    assert (found["tensor cores"], found["widest load"]) == (cores, 16)
    if name != "flash_attention_bf16" or Version(triton.__version__) >= Version("3.9"):  # as docs/gpu.md says
        assert found["spill B"] == 0
    assert int(found["scratch B"].replace(",", "")) < 1 << 20
    assert found["shared B"] <= (227 if arch == 90 else 99) << 10
    assert cores == "no" or found["async copies"] == "yes"


def test_an_old_gpu_is_refused():
    with pytest.raises(PyptoRtError, match="this GPU is sm_75, and kernels need sm_80"):
        statistics("linear_w8a8", 75)


def test_sizes_compile_nothing_and_alignment_does():
    @pypto.jit
    def double(x: pypto.Tensor([pypto.DYNAMIC, 64]), out: pypto.Tensor([pypto.DYNAMIC, 64])):
        for row in pypto.loop(0, x.shape[0], 64):
            out[row:] = x[row : row + 64] * 2

    def binary(rows, offset=0):
        x = torch.zeros(rows * 64 + offset)[offset:].view(rows, 64)
        ((_, _, compiled),), _ = gpu_stats.dry_run(double, [x, x.clone()])
        return compiled

    assert len({binary(rows).asm["ttir"].count("tt.divisibility") for rows in (1, 16, 17)}) == 1
    assert [gpu_stats.widest_load(binary(16, offset).asm["ptx"]) for offset in (0, 1)] == [16, 4]


@pytest.mark.parametrize("length", [2**31 - 8, 3 * 10**9])
def test_a_long_row_has_a_loop_with_a_wide_counter(length, monkeypatch):
    monkeypatch.setattr(segments, "FULL_GRID", 1)

    @pypto.jit
    def total(x: pypto.Tensor, out: pypto.Tensor):
        out[:] = pypto.sum(pypto.view(x, [1, length], [0, 0], valid_shape=[1, length]), -1, keepdim=True)

    (*_, (_, _, compiled)), _ = gpu_stats.dry_run(total, [torch.zeros(1, 8), torch.zeros(1, 1)])
    assert re.search(rf"scf\.for .* to %c{length}_i64", compiled.asm["ttir"])


@pytest.mark.parametrize("exposed", [".", "key", "key/kernel.cubin"])
def test_a_cache_that_others_can_write_is_left_aside(tmp_path, exposed):
    (folder := tmp_path / "open").mkdir(0o755)
    (folder / "key").mkdir()
    (folder / "key" / "kernel.cubin").touch()
    (folder / exposed).chmod(0o777)
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "new")
        cache.make_private()
        assert triton.knobs.cache.dir == str(tmp_path / "new") and not (tmp_path / "new").stat().st_mode & 0o77
        triton.knobs.cache.dir = str(folder)
        with pytest.warns(PyptoWarning, match="another user can write"):
            cache.make_private()
        used = Path(triton.knobs.cache.dir)
    assert used != folder and not used.stat().st_mode & 0o77


def test_a_check_is_a_device_side_assertion_and_the_only_one():
    @pypto.jit
    def pick(table: pypto.Tensor, ids: pypto.Tensor, out: pypto.Tensor):
        out[:] = table[ids * 3]  # "\

    launches, _ = gpu_stats.dry_run(pick, [torch.zeros(8), torch.zeros(4, dtype=torch.int32), torch.zeros(4)])
    (assertion,) = [line for *_, x in launches for line in x.asm["ttir"].splitlines() if "tt.assert" in line]
    assert "IndexError" in assertion and "table[ids * 3]" in assertion


def test_whole_dynamic_axes_compile_and_attention_keeps_no_scores():
    Heads = pypto.Tensor[[pypto.DYNAMIC, pypto.STATIC, pypto.DYNAMIC, pypto.STATIC]]

    @pypto.jit
    def attend(x: Heads, out: Heads):
        out[:] = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True) + x.mean(2, keepdim=True)

    x, out = torch.empty(2, 4, 8, 16384, 64, dtype=torch.bfloat16)
    launches, scratch = gpu_stats.dry_run(attend, [x, out])
    assert scratch < 2 << 30  # the scores would take 32 GiB
    assert len(launches) < 10 and any("wgmma" in binary.asm["ptx"] for _, _, binary in launches)


def test_a_grid_in_a_loop_of_the_host_has_the_size_of_its_iteration():
    Batch = pypto.Tensor[[pypto.DYNAMIC, pypto.DYNAMIC, pypto.STATIC]]

    @pypto.jit
    def attend(x: Batch, out: Batch):
        out[:] = (x @ x.mT).softmax(-1) @ x

    with mock.patch.object(compiler, "_compiled"):
        launches, _ = gpu_stats.dry_run(attend, list(torch.empty(2, 2, 5, 16)))
    assert len(launches) > 4 and max(grid for _, grid, _ in launches) <= 5
