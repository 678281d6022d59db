"""The options, keywords and operations of earlier releases, and how their scalars print and cancel."""

import inspect
import pickle

import pytest
import torch

import pypto
from pypto import SymbolicScalar as S
from pypto.error import FeError
from tests.language.support import FP32, Rows, blank, ints, kernel, ramp, run, same

RETIRED = {
    "host": {"only_codegen": True},
    "codegen": {"codegen_expression_fusion": True},
    "runtime": {
        **{f"stitch_function_{x}": 9 for x in ("inner_memory", "outcast_memory", "num_initial", "num_step", "size")},
        **{f"cfgcache_{each}_task_num": 100 for each in ("device", "root", "leaf")},
        "stitch_cfgcache_size": 3_000_000_000,
        "triple_stream_sched": True,
    },
    "pass": {
        **dict.fromkeys(["pg_upper_bound", "vec_nbuffer_mode", "cube_l1_reuse_mode", "cube_nbuffer_mode"], 2),
        **dict.fromkeys(["sg_cube_parallel_num", "pg_lower_bound", "pg_parallel_lower_bound"], 3),
        **dict.fromkeys(["mg_copyin_upper_bound", "mg_vec_parallel_lb"], 4),
        "pg_skip_partition": True,
    },
    "operation": {"force_combine_axis": True},
}


@pytest.mark.parametrize("group", RETIRED)
def test_retired_keys_are_accepted_in_dicts_and_by_setters(group):
    owner = pypto.experimental if group == "operation" else pypto
    setter, getter = (getattr(owner, f"{verb}_{group}_options") for verb in ("set", "get"))
    keys, listed = RETIRED[group], getter()
    with pypto.options(**{f"{group}_options": keys}):
        assert getter() == listed and {key: getter()[key] for key in keys} == keys
    with pypto.options():
        setter(**keys)
        assert {key: getter()[key] for key in keys} == keys
        with pytest.raises(TypeError, match="nonsense"):
            setter(nonsense=1)
        with pytest.raises(RuntimeError, match=next(iter(keys))):
            setter(**{next(iter(keys)): "text"})


def test_a_kernel_with_old_options_still_runs():
    host = {"only_codegen": True, "compile_monitor_enable": False, "compile_timeout_stage": -1}

    @pypto.frontend.jit(host_options=host, runtime_options=RETIRED["runtime"], use_cache=False)
    def k(x: pypto.Tensor):
        pypto.set_runtime_options(device_sched_mode=2)
        pypto.experimental.set_operation_config(combine_axis=False)
        assert pypto.experimental.get_operation_config() == {"combine_axis": False}
        x[:] = x + pypto.get_runtime_options()["device_sched_mode"]

    same(run(k, ramp(1)), [3])
    assert pypto.jit(infer_controlflow_shape=print)(k.__wrapped__).__name__ == "k"


def test_the_store_of_the_process():
    with pypto.options():
        pypto.set_option("profile_enable", True)
    assert pypto.get_option("profile_enable") is True
    with pytest.raises(FeError, match="nonsense"):
        pypto.get_option("nonsense")


def test_the_pass_getter_lists_the_setters_parameters_and_the_global_keys_exist():
    assert list(pypto.get_pass_options()) == list(inspect.signature(pypto.set_pass_options).parameters)
    assert pypto.get_global_config("platform.enable_cost_model") is False
    assert type(pypto.get_global_config("codegen.parallel_compile")) is int


@pytest.mark.parametrize(
    ("flags", "keywords", "split_k"),
    [
        ((True,), {}, True),
        ((True, False), {}, False),
        ((False, True), {}, True),
        ((True,), {"enable_split_k": False}, False),
        ((), {"set_l1_tile": True}, False),
        ((), {"enable_multi_data_load": True, "enable_split_k": True}, True),
    ],
)
def test_the_last_flag_of_a_cube_tile_is_split_k(flags, keywords, split_k):
    sizes = [16, 16], [16, 32, 32], [16, 16]
    assert pypto.CubeTile(*sizes, *flags, **keywords).enable_split_k is split_k
    with pypto.options():
        pypto.set_cube_tile_shapes(*sizes, *flags, **keywords)
        assert pypto.get_cube_tile_shapes() == (*sizes, split_k)
    with pypto.options(cube_tile_shapes=(*sizes, not split_k, split_k)):
        assert pypto.get_cube_tile_shapes()[3] is split_k


X = torch.tensor([[0.5, -2.0]])


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (lambda x: pypto.add(x, x, alpha=3), X * 4),
        (lambda x: pypto.sub(input=x, other=x, alpha=0.5), X / 2),
        (lambda x: x.add(2.0, alpha=3).sub(x, alpha=2), 6 - X),
        (lambda x: pypto.mul(input=x, other=2.0), X * 2),
        (lambda x: pypto.pow(input=x, other=2), X * X),
        (lambda x: pypto.sin(input=x) + pypto.cos(input=x), X.sin() + X.cos()),
        (lambda x: pypto.pad(input=x[:, 1:], pad=(0, 1), value=7.0), torch.tensor([[-2.0, 7]])),
        (lambda x: pypto.fillpad(input=x[:, 1:3], value=7.0), torch.tensor([[-2.0, 7]])),
        (lambda x: pypto.reshape(x, [1, 2], valid_shape=[1, 1], inplace=True), X),
        (lambda x: pypto.clip(x, min_=-1.0, max_=0.25), X.clamp(-1, 0.25)),
        (lambda x: pypto.ceil(x) * pypto.ceil(7, 2), X.ceil() * 4),
        (lambda x: x.where(x > 0.0, x * 2.0), X.where(X > 0, X * 2)),
    ],
)
def test_old_forms_of_operations(backend, form, expected):
    @kernel
    def k(x, out):
        out[:] = form(x)

    torch.testing.assert_close(run(k, X, blank(1, 2)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_the_product_with_alpha_is_in_the_tensors_dtype(backend, dtype):
    @kernel
    def k(a, b, out):
        out[0], out[1] = pypto.add(a, b, alpha=3.0), pypto.sub(a, 1001, alpha=3)

    a, b = (torch.randn(2, 500, generator=torch.Generator().manual_seed(0)) * 100).to(dtype)
    same(run(k, a, b, blank(2, 500, dtype=dtype)), torch.stack([a + b * 3, a - torch.tensor(3003).to(dtype)]))


def test_extended_functions_are_still_plain_functions():
    assert pickle.loads(pickle.dumps(pypto.add)) is pypto.add and pypto.jit is pypto.frontend.jit
    with pytest.raises(TypeError, match="both 'min_' and 'min'"):
        pypto.clip(pypto.tensor([1]), min=0.0, min_=0.0)


def test_load_gathers_from_the_flattened_source(backend):
    @kernel
    def k(source: Rows, offsets, out):
        out[:] = pypto.experimental.load(source, offsets)

    same(run(k, ramp(3, 2, 2), ints([11, 0, 5], [6, 6, 3]), blank(2, 3)), [[12, 1, 6], [7, 7, 4]])


def test_top_k_by_sorting_merging_and_extracting(backend):
    impl = pypto.pypto_impl

    @kernel
    def k(x, values, indices):
        runs = pypto.tensor([1, 96], FP32)
        for block in pypto.loop(3):
            packed, scratch = impl.topk_sort(x[:, block * 16 : block * 16 + 16], block)
            assert packed.shape == scratch.shape == [1, 32]
            runs[:, block * 32 :] = packed
        merged = impl.topk_merge(runs, 16)
        values[:], indices[:] = impl.topk_extract(merged, 5), impl.topk_extract(merged, 5, is_index=True)

    x, values = torch.randn(1, 48, generator=torch.Generator().manual_seed(0)), blank(1, 5)
    same(run(k, x, values, blank(1, 5, dtype=torch.int32)), x.topk(5).indices)
    same(values, x.topk(5).values)


def test_expressions_print_as_they_were_written():
    i, n = S("i"), S("n")
    written = [(i > 1) * (i <= 5), 2 + i - n, 3 - i * 1, i // 2 % n, 7 / (n + 0), (i >= n) + (i < S(4)), S(2) * 3]
    texts = ["((i>1)*(i<=5))", "((2+i)-n)", "(3-(i*1))", "((i/2)%n)", "(7/(n+0))", "((i>=n)+(i<4))", "6"]
    assert list(map(str, written)) == texts
    for _ in range(5000):
        n = n + 1
    assert len(str(n)) < 1000


def test_a_loop_index_prints_as_its_name():
    with pypto.function("named"):
        for k in pypto.loop(2, 20, 4, idx_name="k"):
            assert str(k + 1) == "(k+1)" and not (k < 100).is_concrete()


@pytest.mark.parametrize("n", [S("n"), pypto.Tensor([-1, 4], FP32).shape[0]])
def test_symbols_cancel(n):
    assert (n + 3 - n).concrete() == 3 and (n * 2 - n - n).is_concrete() and not (n + 3).is_concrete()
    assert n.min(n + 2) == n and n.max(n + 2) == n + 2


def test_the_axes_of_free_standing_tensors_are_distinct():
    a, b = pypto.Tensor([-1, -1]), pypto.Tensor([-1])
    assert (a.shape[0] - a.shape[0]).concrete() == 0
    assert not (a.shape[0] - a.shape[1]).is_concrete() and not (a.shape[0] - b.shape[0]).is_concrete()


def test_randint_wraps_on_the_device(npu):
    values = torch.randint(0, 255, (20_000,), dtype=torch.int8, device="npu").cpu()
    assert set(values.tolist()) == set(range(-128, 128)) - {-1}
    assert set(torch.randint(-1, 2, (200,), dtype=torch.int8, device="npu").tolist()) == {-1, 0, 1}


def test_each_algorithm_of_the_beta_is_the_precision_type():
    for name in "Div", "Pow", "Exp", "Sqrt", "Rsqrt", "Log", "Recip", "Fmod", "Rem":
        for module in pypto, pypto.enum, pypto.pypto_impl:
            assert getattr(module, f"{name}Algorithm") is pypto.PrecisionType


def in_blocks(x, rows):
    """Strips of 32 bytes, each of `rows` rows."""
    strip = 32 // x.element_size()
    x = torch.nn.functional.pad(x, (0, -x.shape[-1] % strip, 0, rows - x.shape[-2]))
    return x.unflatten(-1, (-1, strip)).transpose(-3, -2).contiguous()


@pytest.mark.parametrize(
    ("shape", "dtype", "rows"),
    [
        ((32, 64), torch.int8, 32),
        ((2, 16, 32), torch.float16, 16),
        ((20, 12), torch.int32, 32),
        ((5, 9), torch.int32, 5),
    ],
)
def test_the_builder_reads_and_writes_nz_blocks(npu, shape, dtype, rows):
    import torch_npu

    def copy(source, target, *formats):
        a, b = (pypto.tensor(shape, dtype, "t", pypto.TileOpFormat[f"TILEOP_{each}"]) for each in formats)
        with pypto.function("copy", a, b):
            b.move(a)
        pypto.runtime._device_run_once_data_from_host(pypto.from_torch(source), pypto.from_torch(target))
        return target

    plain = torch.randint(99, shape).to(dtype)
    blocks, tagged = in_blocks(plain, rows), torch_npu.npu_format_cast(plain.npu(), 29)
    assert copy(blocks, torch.zeros_like(plain), "NZ", "ND").equal(plain)
    assert copy(plain, torch.zeros_like(blocks), "ND", "NZ").equal(blocks)
    assert copy(tagged, torch.zeros_like(plain).npu(), "NZ", "ND").cpu().equal(plain)
    with pytest.raises(pypto.error.PyptoRtError, match="in strips of 32 bytes"):
        copy(blocks.flatten()[1:], plain, "NZ", "ND")
