"""What each operation means for the caller's own copy, and the mistakes that need no peer to show."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch.fx.experimental.proxy_tensor import make_fx

import pypto
from pypto import DT_BF16, DT_FP16, DT_FP32, DT_INT8, DT_INT32, AtomicType
from pypto import distributed as shmem
from pypto.error import FeError, PyptoRtError
from pypto.runtime.dtypes import dtype_from
from pypto.torch_bridge import sites
from tests.language.support import blank, ints, kernel, launch, ramp, run, same

ADD = AtomicType.ADD


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.float16, torch.bfloat16])
def test_puts_set_and_add_on_zeros(backend, alone, dtype):
    @kernel
    def k(x, out):
        t = shmem.create_shmem_tensor(alone, 1, dtype_from(dtype), [3, 2, 3])
        shmem.shmem_put(x, [0, 0, 0], t, 0)
        shmem.shmem_put(x, [1, 0, 1], t, 0, put_op=ADD)
        pypto.experimental.shmem_store(x, [1, 0, 1], t, shmem.my_symbolic_pe(alone), put_op=ADD)
        out[:] = shmem.shmem_get(t, 0)

    x, expected = ramp(2, 2, 2, dtype=dtype), torch.zeros(3, 2, 3, dtype=dtype)
    expected[:2, :, :2] = x
    expected[1:, :, 1:] += 2 * x
    for _ in range(3):  # on memory that is used again
        same(run(k, x, blank(3, 2, 3, dtype=dtype)), expected)


@pytest.mark.parametrize(("kind", "total"), [(DT_BF16, 256), (DT_FP32, 259)])
def test_each_addition_rounds_to_the_dtype_of_the_buffer(backend, alone, kind, total):
    @kernel
    def k(out):
        t = shmem.create_shmem_tensor(alone, 1, kind, [1, 1])
        for addend in (256, 1, 1, 1):
            shmem.shmem_put(pypto.full([1, 1], addend, DT_BF16), [0, 0], t, 0, put_op=ADD)
        out[:] = pypto.cast(shmem.shmem_get(t, 0), DT_FP32)

    same(run(k, blank(1, 1)), [[total]])


def test_a_put_takes_the_valid_part_and_is_clipped(backend, alone):
    @kernel
    def k(x, at, out):
        t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [3, 3])
        shmem.shmem_put(pypto.view(x, [3, 2], [0, 0], valid_shape=[at[2], 2]), [at[0], at[1]], t, 0)
        out[:] = shmem.shmem_get(t, 0)

    same(run(k, ramp(3, 2), ints(0, 2, 2), blank(3, 3)), [[0, 0, 1], [0, 0, 3], [0, 0, 0]])
    same(run(k, ramp(3, 2), ints(-2, -1, 3), blank(3, 3)), [[6, 0, 0], [0, 0, 0], [0, 0, 0]])
    same(run(k, ramp(3, 2), ints(2**31 - 1, 0, 3), blank(3, 3)), torch.zeros(3, 3))


def test_a_get_is_a_snapshot_even_in_a_loop(backend, alone):
    @kernel
    def k(x, out):
        t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [1, 2])
        for i in pypto.loop(3):
            before = shmem.shmem_get(t, 0)
            shmem.shmem_put(x, [0, 0], t, 0, put_op=ADD)
            out[i:, :] = before

    same(run(k, ramp(1, 2), blank(3, 2)), [[0, 0], [1, 2], [2, 4]])


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_get_has_the_valid_shape_that_data_gives_it(backend, alone, rows):
    @kernel
    def k(x, count, out):
        t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [3, 2])
        shmem.shmem_put(x, [0, 0], t, 0)
        out[0:, 0:] = pypto.experimental.shmem_load(t, 0, [2, 2], [1, 0], valid_shape=[count[0], 2])

    same(run(k, ramp(3, 2), ints(rows), blank(2, 2)), [*[[3, 4], [5, 6]][:rows], *[[-1, -1]] * (2 - rows)])


def test_a_region_needs_both_shape_and_offsets(alone):
    @kernel
    def k(x, out):
        t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [2, 2])
        shmem.shmem_put(x, [0, 0], t, 0)
        shmem.shmem_clear_data(t, [1, 2], [1, 0])
        out[0:2, :] = shmem.shmem_get(t, 0, [1, 1])
        shmem.shmem_clear_data(t, None, [1, 1])
        out[2:4, :] = shmem.shmem_get(t, 0, offsets=[1, 1])

    same(run(k, ramp(2, 2), blank(4, 2)), [[1, 2], [0, 0], [0, 0], [0, 0]])


def test_a_view_shifts_and_clips_data_and_shares_counters(backend, alone):
    @kernel
    def k(x, at, part, out):
        t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [4, 4])
        view = shmem.shmem_view(shmem.shmem_view(t, [4, 3], [0, 1]), [2, 2], [2, 1], valid_shape=[2, 1])
        shmem.shmem_put(x, [at[0], 0], view, 0)
        shmem.shmem_signal(view, 0, 7, target_pe=0)
        shmem.shmem_wait_until(t, 0, 7, [2, 2], [2, 2])
        part[0:, 0:] = shmem.shmem_get(view, 0, [2, 2], [1, 0])
        out[:] = shmem.shmem_get(t, 0)

    part, expected = blank(2, 2), torch.zeros(4, 4)
    expected[2:, 2] = torch.tensor([3, 5])
    same(run(k, ramp(4, 2), ints(-1), part, blank(4, 4)), expected)
    same(part, [[5, -1], [-1, -1]])


def test_counters_are_set_added_to_and_cleared_apart(backend, alone):
    """With no peer, a wait for the wrong value raises."""

    @kernel
    def k(out):
        t = shmem.create_shmem_tensor(alone, 1, DT_INT32, [4, 2])
        shmem.shmem_signal(t, 0, 5, [2, 2], [3, 0], target_pe=-1)
        shmem.shmem_signal(t, 0, -7, [2, 2], [2, 0], target_pe=0, sig_op=ADD)
        shmem.shmem_signal(t, 0, 9, target_pe=0)
        shmem.shmem_barrier_all(t)
        shmem.shmem_wait_until(t, 0, 0, [2, 2], [0, 0])
        shmem.shmem_wait_until(t, 0, -2, [2, 2], [2, 0])
        shmem.shmem_wait_until(t, 0, -2, [2, 2], [2, 0], clear_signal=True)
        shmem.shmem_wait_until(t, 0, 0, [2, 2], [2, 0])
        shmem.shmem_wait_until(t, 0, 9)
        shmem.shmem_clear_signal(t)
        out[:] = shmem.shmem_get(t, 0, pred=[shmem.shmem_wait_until(t, 0, 0)])

    same(run(k, blank(4, 2, dtype=torch.int32)), torch.zeros(4, 2))


def test_a_tensor_lives_while_a_loop_may_use_it(backend, alone):
    @kernel
    def k(x, out):
        total = shmem.create_shmem_tensor(alone, 1, DT_FP32, [1, 2])
        for i in pypto.loop(3):
            shmem.shmem_put(x, [0, 0], total, 0, put_op=ADD)
            out[i:, :] = shmem.shmem_get(total, 0)
            shmem.shmem_put(x * 100, [0, 0], shmem.create_shmem_tensor(alone, 1, DT_FP32, [1, 2]), 0)

    same(run(k, ramp(1, 2), blank(3, 2)), [[1, 2], [2, 4], [3, 6]])


@pytest.mark.filterwarnings("error")
def test_a_token_can_be_kept_in_a_tensor_that_may_never_be_written(backend, alone):
    @kernel
    def k(x, flag, out):
        t, token = shmem.create_shmem_tensor(alone, 1, DT_FP32, [2, 2]), pypto.Tensor([1, 1], DT_INT32)
        if flag[0] > 0:
            token[:] = shmem.shmem_put(x, [0, 0], t, 0, pred=[x])
        out[:] = shmem.shmem_get(t, 0, pred=[token, pypto.Tensor([1, 1], DT_INT32)])

    same(run(k, ramp(2, 2), ints(1), blank(2, 2)), ramp(2, 2))
    same(run(k, ramp(2, 2), ints(0), blank(2, 2)), torch.zeros(2, 2))


def test_the_builder_replays_a_body_that_creates_and_branches(backend, alone):
    x, out = pypto.tensor([1, 2], DT_FP32), pypto.tensor([2, 2], DT_FP32)
    with pypto.function("main", x, out):
        for i in pypto.loop(2):
            t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [1, 2])
            if pypto.cond(i == 0):
                shmem.shmem_put(x, [0, 0], t, 0)
            else:
                shmem.shmem_put(x * 10, [0, 0], t, 0)
                shmem.shmem_barrier_all(t)
            out[i:, :] = shmem.shmem_get(t, 0)
    same(launch(ramp(1, 2), blank(2, 2)), [[1, 2], [10, 20]])


def test_only_loops_that_communicate_lose_their_threads(alone):
    @kernel
    def k(x, out):
        t = shmem.create_shmem_signal(alone, 1)
        for _ in pypto.loop(2):
            for row in pypto.loop(64):
                out[row:, :] = pypto.exp(pypto.view(x, [1, 4096], [row + shmem.my_symbolic_pe(alone), 0]))
            shmem.shmem_barrier_all(t)

    verdicts = [line.strip() for line in k.explain(blank(64, 4096), blank(64, 4096)).splitlines() if "# " in line]
    assert verdicts[0] == "# 2 iterations, in order: it communicates with other ranks"
    assert verdicts[1].startswith("# 64 iterations, parallel")


def test_the_checker_blames_padding_that_is_sent_and_a_put_that_overhangs(alone):
    @kernel
    def k(x, out):
        t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [4, 2])
        shmem.shmem_put(pypto.view(x, [4, 2], [0, 0], valid_shape=[4, 2]), [0, 0], t, 0)
        shmem.shmem_put(x, [3, 0], t, 0)
        out[:] = shmem.shmem_get(t, 0)

    stray, overhang = k.check(ramp(2, 2), blank(4, 2))
    assert (stray.kind, overhang.kind, overhang.line - stray.line) == ("out-of-range", "overhang", 1)
    assert "is put into symmetric memory at [2, 0]" in stray.message


def test_a_profile_times_a_kernel_that_communicates(alone):
    @kernel
    def k(x, out):
        t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [2, 2])
        shmem.shmem_put(x, [0, 0], t, 0)
        out[:] = shmem.shmem_get(t, 0)

    with pypto.profile() as profile:
        same(run(k, ramp(2, 2), blank(2, 2)), ramp(2, 2))
    assert len(profile.launches) == 1


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_keeps_kernels_that_communicate_and_their_order(alone, capsys, compiler):
    @kernel
    def k(x, out, label=0):
        shmem.shmem_barrier_all(shmem.create_shmem_signal(alone, 1))
        pypto.debug_print(label)
        out[:] = x + 1

    def model(x):
        first, unused, last = (torch.empty_like(x) for _ in range(3))
        k(x.exp().sum(0, keepdim=True).expand(2).contiguous(), first, 1)
        k(x, unused, 2)
        k(x, last, 3)
        return last, first

    last, first = torch.compile(model, backend=compiler, fullgraph=True)(torch.zeros(2))
    assert (last.tolist(), first.tolist(), capsys.readouterr().out.split()) == ([1, 1], [3, 3], ["1", "2", "3"])


def test_a_saved_kernel_communicates(alone, monkeypatch):
    @kernel
    def k(x, out):
        t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [1, 2])
        shmem.shmem_put(x, [0, 0], t, 0)
        shmem.shmem_barrier_all(shmem.create_shmem_signal(alone, 1))
        out[:] = shmem.shmem_get(t, 0)

    graph = make_fx(lambda x, out: k(x, out))(blank(1, 2), blank(1, 2))
    monkeypatch.setattr(sites, "_sites", {})
    graph(ramp(1, 2), out := blank(1, 2))
    same(out, [[1, 2]])


def test_a_new_group_of_the_same_name_is_a_new_group():
    @kernel
    def k(x, out):
        t = shmem.create_shmem_tensor("0", 1, DT_FP32, [1, 2])
        shmem.shmem_put(x, [0, 0], t, 0)
        out[:] = shmem.shmem_get(t, 0)

    for _ in range(2):
        dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
        same(run(k, ramp(1, 2), blank(1, 2)), [[1, 2]])
        dist.destroy_process_group()
        with pytest.raises(PyptoRtError, match="no group named '0'"):
            k(ramp(1, 2), blank(1, 2))


def assert_blames(error, mistake):
    assert f"line {mistake.__code__.co_firstlineno}, in <lambda>" in str(error.value)


def new(dtype=DT_FP32, shape=(4, 4), group="g", size=2):
    return shmem.create_shmem_tensor(group, size, dtype, shape)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: new(group=""), "1 to 127 characters"),
        (lambda x: shmem.my_symbolic_pe("g" * 128), "1 to 127 characters"),
        (lambda x: new(group=None), "group_name must be a string"),
        (lambda x: new(size=0), "n_pes must be between 1 and 1024"),
        (lambda x: (new(), shmem.create_shmem_signal("g", 4)), "n_pes is 4 here, and 2 at an earlier use"),
        (lambda x: new(DT_INT8), "not DataType.DT_INT8"),
        (lambda x: new(shape=[4]), "2 to 4 axes"),
        (lambda x: new(shape=[4, shmem.my_symbolic_pe("g")]), "known while compiling"),
        (lambda x: shmem.shmem_put(x, [0, 0], new(DT_FP16), 0), "source is FP32 and the destination FP16"),
        (lambda x: shmem.shmem_put(pypto.cast(x, DT_BF16), [0, 0], new(), 0), "source is BF16"),
        (lambda x: shmem.shmem_put(x, [0, 0, 0], new(shape=[2, 2, 2]), 0), "ranks must agree"),
        (lambda x: shmem.shmem_put(x, [0], new(), 0), "offsets has 1 entries"),
        (lambda x: shmem.shmem_put(x, [0, 0], new(), 2), "dst_pe is 2, and the group's PEs are 0 to 1"),
        (lambda x: shmem.shmem_put(x, [0, 0], new(), 0, put_op="add"), "put_op must be a pypto.AtomicType"),
        (lambda x: shmem.shmem_put(x, [0, 0], x, 0), "must come from create_shmem_tensor"),
        (lambda x: shmem.shmem_get(new(), -1), "src_pe is -1"),
        (lambda x: shmem.shmem_get(new(), 0, pred=[1]), "pred must be a list"),
        (lambda x: shmem.shmem_get(shmem.create_shmem_signal("g", 2), 0), "counters and no data"),
        (lambda x: shmem.shmem_view(shmem.create_shmem_signal("g", 2), [1], [0]), "cannot be viewed"),
        (lambda x: shmem.shmem_signal(new(), 0, 1, [3, 4], [0, 0], target_pe=0), "must divide"),
        (lambda x: shmem.shmem_signal(new(), 0, 1, target_pe=-2), "target_pe is -2"),
        (lambda x: shmem.shmem_wait_until(new(), 0, 1, cmp=pypto.OpType.GE), "only compare with OpType.EQ"),
    ],
)
def test_a_mistake_that_tracing_shows(mistake, message):
    with pytest.raises(FeError, match=message) as error:
        kernel(lambda x: [mistake(x), None][1])(ramp(2, 2))
    assert_blames(error, mistake)


def after_its_loop(x, flag):
    for _ in pypto.loop(2):
        t = new()
    shmem.shmem_get(t, 0)


def chosen_by_a_branch(x, flag):
    a, b = new(), new()
    shmem.shmem_get(a if flag[0] > 0 else b, 0)


def swapped_round_a_loop(x, flag):
    a, b = new(), new()
    for _ in pypto.loop(2):
        shmem.shmem_put(x, [0, 0], a, 0)
        a, b = b, a


def handed_to_the_next_iteration(x, flag):
    previous = new()
    for _ in pypto.loop(2):
        shmem.shmem_get(previous, 0)
        previous = new()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (after_its_loop, "ended with the loop or branch"),
        (chosen_by_a_branch, "one symmetric tensor or another"),
        (swapped_round_a_loop, "rebound for the next iteration"),
        (handed_to_the_next_iteration, "rebound for the next iteration"),
    ],
)
def test_a_name_cannot_stand_for_a_tensor_that_varies_at_run_time(function, message):
    with pytest.raises(FeError, match=message):
        kernel(function)(ramp(2, 2), ints(1))


@pytest.mark.parametrize("function", [swapped_round_a_loop, handed_to_the_next_iteration])
def test_nor_can_it_in_the_builder(function):
    x = pypto.tensor([2, 2], DT_FP32)
    with pytest.raises(FeError, match="next iteration does not see that"), pypto.function("main", x):
        function(x, None)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t, x, n: shmem.shmem_put(x, [0, 0], t, n), "the PE is 9, and the group's PEs are 0 to 0"),
        (lambda t, x, n: shmem.shmem_put(x, [0, 0], t, -n, put_op=ADD), "the PE is -9"),
        (lambda t, x, n: shmem.shmem_get(t, n), "the PE is 9"),
        (lambda t, x, n: shmem.shmem_signal(t, 0, 1, target_pe=n - 10), "target_pe is -1"),
        (lambda t, x, n: shmem.shmem_signal(t, n, 1, target_pe=0), "src_pe is 9"),
        (lambda t, x, n: shmem.shmem_signal(t, 0, 1, [1, 4], [n, 0], target_pe=0), r"at \[9, 0\] is outside"),
        (lambda t, x, n: shmem.shmem_wait_until(t, 0, 0, [2, 2], [0, 8 - n]), r"at \[0, -1\] is outside"),
        (lambda t, x, n: shmem.shmem_signal(t, 0, 2**31, target_pe=0), "INT32, and cannot hold 2147483648"),
        (lambda t, x, n: shmem.shmem_wait_until(t, 0, n * 2**32), "INT32, and cannot hold"),
        (lambda t, x, n: shmem.shmem_wait_until(t, 0, n), "wait for ever for the counter .* to be 9. It is 0"),
    ],
)
def test_a_mistake_that_only_the_data_shows(backend, alone, mistake, message):
    @kernel
    def k(x, n, out):
        mistake(new(group=alone, size=1), x, n[0])
        out[:] = x

    out = blank(2, 2)
    with pytest.raises(PyptoRtError, match=f"rank 0 of group '{alone}'.*{message}") as error:
        k(ramp(2, 2), ints(9), out)
    assert_blames(error, mistake)
    same(out, blank(2, 2))


def test_a_pe_that_does_not_exist_is_no_fault_in_code_that_is_not_reached(backend, alone):
    @kernel
    def k(x, count, out):
        t = new(group=alone, size=1, shape=[2, 2])
        for first, pes in pypto.loop_unroll(count[0], unroll_list=[4]):
            for step in range(pes):
                shmem.shmem_put(x, [0, 0], t, first + step, put_op=ADD)
        if count[0] > 1:
            shmem.shmem_signal(t, 1, 1, target_pe=1)
        out[:] = shmem.shmem_get(t, 0)

    same(run(k, ramp(2, 2), ints(1), blank(2, 2)), ramp(2, 2))


def test_a_transfer_of_no_rows_needs_no_pe(backend, alone):
    @kernel
    def k(x, n, out):
        t = new(group=alone, size=1, shape=[2, 2])
        shmem.shmem_put(pypto.view(x, [2, 2], [0, 0], valid_shape=[n[1], 2]), [0, 0], t, n[0], put_op=ADD)
        out[:] = shmem.shmem_get(t, 0)

    same(run(k, ramp(2, 2), ints(-1, 0), blank(2, 2)), torch.zeros(2, 2))


@pytest.mark.parametrize(
    ("settings", "shape", "regions", "message"),
    [
        ({"PYPTO_SHMEM_TIMEOUT": "soon"}, [2, 2], 0, "PYPTO_SHMEM_TIMEOUT is 'soon'"),
        ({"PYPTO_SHMEM_TIMEOUT": "0"}, [2, 2], 0, "at least 0.001"),
        ({"PYPTO_SHARED_MEMORY": "no"}, [2, 2], 0, "must be 0 or 1"),
        ({}, [2**22, 2**22], 0, "more than the host has"),
        ({}, [2**5, 2**5], 33, "at most 32 shapes of region"),
    ],
)
def test_settings_and_sizes_that_are_refused(alone, monkeypatch, settings, shape, regions, message):
    @kernel
    def k(x):
        t = new(group=alone, size=1, shape=shape)
        for number in range(regions):
            shmem.shmem_signal(t, 0, 1, [2 ** (number // 6), 2 ** (number % 6)], [0, 0], target_pe=0)

    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(PyptoRtError, match=message):
        k(ramp(1))


def test_the_gpu_backend_refuses(alone):
    pytest.importorskip("triton")
    k = kernel(lambda x: [shmem.create_shmem_signal(alone, 1), None][1])
    with pytest.raises(PyptoRtError, match="runs on CPUs, and not on the Triton backend"):
        k.explain(ramp(1), show="triton")


def test_a_store_and_a_load_take_what_a_put_and_a_get_do():
    pairs = (shmem.shmem_put, pypto.experimental.shmem_store), (shmem.shmem_get, pypto.experimental.shmem_load)
    assert all(dict(inspect.signature(a).parameters) == dict(inspect.signature(b).parameters) for a, b in pairs)


def test_communication_has_no_derivative_and_is_not_exported(alone, tmp_path):
    @pypto.differentiable
    @pypto.jit
    def echo(x: pypto.Tensor, out: pypto.Tensor):
        t = shmem.create_shmem_tensor(alone, 1, DT_FP32, [2, 2])
        shmem.shmem_put(x, [0, 0], t, 0)
        out[:] = shmem.shmem_get(t, 0)

    x, out = torch.ones(2, 2, requires_grad=True), torch.zeros(2, 2)
    with pytest.raises(PyptoRtError, match=r"(?s)communication has no derivative.*create_shmem_tensor"):
        echo(x, out)
    with pytest.raises(FeError, match=r"(?s)communication needs Python.*create_shmem_tensor"):
        echo.export(tmp_path, x, out)
    assert not out.any()
