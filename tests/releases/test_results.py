"""Kernels that return their outputs."""

# These kernels read names that Python would find unbound.
# ruff: noqa: F821, F823, RET504

import pytest
import torch

import pypto
from pypto import DYNAMIC, Tensor
from pypto.error import FeError, PyptoGeneralError
from tests.language.support import FP16, FP32, INT32, Rows, blank, ints, ramp, same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

n = pypto.frontend.dynamic("n")
SHAPE = (n, 2)
STEP = 3


@pypto.frontend.jit
def twice(x: Tensor(SHAPE, FP32)) -> Tensor((pypto.frontend.dynamic("n"), 2), FP32):
    y = Tensor(SHAPE, FP32)
    for r in pypto.loop(n):
        y[r : r + 1, :] = x[r : r + 1, :] * 2.0
    return y


def test_every_call_allocates_by_the_named_axis(backend):
    results = [twice(ramp(rows, 2)) for rows in (3, 3, 0, 5)]
    for result in results:
        same(result, ramp(len(result), 2) * 2)
    assert [len(each) for each in results] == [3, 3, 0, 5] and results[0].data_ptr() != results[1].data_ptr()


def test_later_calls_are_warm(monkeypatch):
    twice(ramp(1, 2))
    monkeypatch.setattr(twice, "_check_and_launch", None)
    same(twice(ramp(7, 2)), ramp(7, 2) * 2)


Pair = Tensor([2], FP32)


@pytest.mark.parametrize("annotation", [(Pair, Pair), [Pair, Pair], tuple[Pair, Pair], "(Pair, Tensor)"])
def test_several_results_are_a_tuple_and_parameters_may_be_written_too(backend, annotation):
    @pypto.jit
    def k(a: Pair, b: Pair) -> annotation:
        c = a - b
        b[:] = a * 10.0
        return a + b, c

    for _ in range(2):
        b = ramp(2) * 3
        result = k(ramp(2), b)
        assert type(result) is tuple
        same(torch.stack([*result, b]), [[11, 22], [-2, -4], [10, 20]])


def test_a_tuple_of_one_gives_the_bare_tensor():
    @pypto.jit
    def k(a: Pair) -> (Pair,):
        return (a + 1.0,)

    same(k(ramp(2)), [2, 3])


def test_a_bare_return_may_end_a_kernel_and_an_unused_annotation_is_ignored():
    @pypto.jit
    def plain(a: Pair) -> None:
        a[:] = a + 1.0
        return

    @pypto.jit
    def annotated(a: Pair) -> "Tensor((missing,))":
        a[:] = a + 1.0

    a = ramp(2)
    assert plain(a) is None and annotated(a) is None
    same(a, [3, 4])


def fill(target, value):
    target[:] = value


def test_a_returned_name_is_the_output_from_the_first_line(backend):
    @pypto.jit
    def k(x: Pair) -> (Pair, Pair):
        y[:] = x + 1.0
        fill(z, y * 2.0)
        return y, z

    y, z = k(ramp(2))
    first = pypto.get_last_function()
    y, z = k(ramp(2))
    assert pypto.get_last_function() is first, "rebinding the caller's `y` is no reason to compile"
    same(torch.stack([y, z]), [[2, 3], [4, 6]])


def test_every_assignment_to_a_returned_name_writes(backend):
    @pypto.jit
    def k(x: Pair, count: Tensor) -> (Pair, Pair, Pair):
        seen = a
        a, b = x + 1.0, x + 2.0
        for i in pypto.loop(count[0]):
            a += x
            if i == 1:
                b = b * 10.0
        for c in (x, seen):  # noqa: B007
            pass
        return a, b, c

    same(torch.stack(k(ramp(2), ints(2))), [[4, 7], [30, 40], [4, 7]])
    same(torch.stack(k(ramp(2), ints(0))), [[2, 3], [3, 4], [2, 3]])


def test_a_returned_name_may_pass_through_other_types(backend):
    @pypto.jit
    def k(x: Pair) -> (Tensor([2], FP16), Tensor([2, 2], FP32), Pair):
        y = x * 2.0
        y = pypto.cast(y, FP16)
        z = pypto.reshape(z, [4], inplace=True)
        z[0:], z[2:] = x, -x
        total = None
        for _ in range(2):
            total = x if total is None else total + x
        return y, z, total

    y, z, total = k(ramp(2))
    assert (y.dtype, y.tolist(), z.tolist(), total.tolist()) == (torch.float16, [2, 4], [[1, 2], [-1, -2]], [2, 4])


def test_a_parameter_or_a_repeated_name_is_copied(backend):
    @pypto.jit
    def k(x: Pair) -> (Pair, Pair, Pair):
        y = x + 1.0
        x = x * 5.0
        return x, y, y

    x = ramp(2)
    results = k(x)
    same(torch.stack([*results, x]), [[5, 10], [2, 3], [2, 3], [1, 2]])
    assert len({each.data_ptr() for each in results}) == 3


def test_an_open_annotation_takes_the_type_of_the_value(backend):
    @pypto.jit
    def k(x: Rows) -> (Tensor, Rows, Tensor, Tensor):
        doubled = Tensor([x.shape[0] * 2, 2], FP32)
        for i in pypto.loop(x.shape[0]):
            doubled[2 * i :] = pypto.concat([x[i : i + 1]] * 2)
        head = pypto.zeros(2, 2)
        head[1:] = x[0:1]
        return pypto.cast(x[0:4], INT32), doubled, head, head

    for rows in (3, 5):
        x = ramp(rows, 2)
        first, doubled, head, again = k(x)
        assert torch.equal(first, x[:4].int()) and torch.equal(doubled, x.repeat_interleave(2, 0))
        assert head.tolist() == again.tolist() == [[0, 0], [1, 2]]
    assert "allocate" not in pypto.get_last_function().dump()


def test_padding_that_depends_on_data_is_returned_as_zeros(backend):
    @pypto.jit
    def k(x: Tensor, count: Tensor) -> Tensor:
        return pypto.view(x, [3], [0], valid_shape=[count[0]]) + 1.0

    same(k(ramp(3), ints(1)), [2, 0, 0])


def test_results_lie_on_the_inputs_device_or_else_where_the_mode_says(npu):
    def ones() -> Pair:
        return pypto.ones(2)

    assert twice(ramp(2, 2).npu()).device == torch.device("npu:0")
    for mode, device in [(pypto.RunMode.NPU, "npu"), (pypto.RunMode.SIM, "cpu")]:
        result = pypto.jit(ones, runtime_options={"run_mode": mode})()
        assert (result.device.type, result.tolist()) == (device, [1, 1])


def test_formats_that_torch_lacks_are_returned_as_bytes():
    @pypto.jit
    def k(x: Tensor([2, 4], pypto.DT_FP4_E2M1)) -> Tensor([2, 4], pypto.DT_FP4_E2M1):
        return pypto.clone(x)

    x = ramp(2, 2, dtype=torch.uint8) * 17
    assert torch.equal(k(x), x)


def test_one_name_has_one_size_if_some_result_is_dynamic():
    @pypto.jit
    def dynamic(a: Tensor([n]), b: Tensor([n])) -> Tensor([n], FP32):
        return a

    @pypto.jit
    def static(a: Tensor([n]), b: Tensor([n])) -> Tensor([1], INT32):
        return pypto.full([1], n, INT32)

    @pypto.jit
    def unbound(a: Tensor([DYNAMIC])) -> Tensor([n], FP32):
        return a

    same(dynamic(ramp(2), blank(2)), [1, 2])
    with pytest.raises(ValueError, match=r"`n` must have one size, and have \[2, 3\]"):
        dynamic(ramp(2), ramp(3))
    same(static(ramp(2), ramp(3)), [2])
    with pytest.raises(ValueError, match="`n`, and no argument"):
        unbound(ramp(2))


def scaled_by(k, shift):
    def inner():
        @pypto.jit
        def kernel(x: Pair, flag: Tensor) -> Tensor([2], INT32):
            k = k
            if flag[0]:
                shift = 100
            STEP = STEP + 1
            return pypto.full([2], k * STEP + shift, INT32)

        return kernel

    return inner()


def test_a_name_that_the_body_assigns_starts_as_it_is_around_the_def(backend, monkeypatch):
    kernel = scaled_by(5, 7)
    assert [kernel(ramp(2), ints(flag))[0] for flag in (0, 1)] == [27, 120]
    monkeypatch.setitem(globals(), "STEP", 0)
    assert kernel(ramp(2), ints(0))[0] == 12


@pytest.mark.parametrize("total", [0, "text", torch.ones(1)])
def test_a_name_first_bound_in_a_loop_may_also_be_in_use_around_the_def(total):
    @pypto.jit
    def k(x: Rows) -> Tensor([1], FP32):
        for i in pypto.loop(x.shape[0]):
            if pypto.is_loop_begin(i):  # noqa: SIM108
                total = x[i : i + 1]
            else:
                total = total + x[i : i + 1]
        return total * 1.0

    same(k(ramp(3)), [6])


def test_a_marked_helper_may_return_its_results(backend, gain=4.0):
    @pypto.frontend.function
    def helper(x: Pair) -> (Pair, Pair):
        gain = gain
        filled[:] = x * gain
        bound = x + 1.0
        return filled, bound

    @pypto.jit
    def k(x: Pair) -> Pair:
        (a, b), (c, _) = helper(x), helper(-x * 2.0)
        return a + b + c

    same(k(ramp(2)), [-2, -5])


def test_a_kernel_without_source_returns_too():
    namespace = {"pypto": pypto, "Pair": Pair}
    exec("@pypto.jit\ndef k(x: Pair) -> Pair:\n    y = x + 1.0\n    return y", namespace)
    same(namespace["k"](ramp(2)), [2, 3])


def unannotated(x: Pair):
    return x


def too_few(x: Pair) -> (Pair, Pair):
    return x


def not_a_tensor(x: Pair) -> Pair:
    return 1.0


def other_dtype(x: Pair) -> Tensor([2], FP16):
    return x + 1.0


def other_shape(x: Pair) -> Tensor([3, ...]):
    return x + 1.0


def sized_by_data(x: Pair) -> Tensor:
    return Tensor([pypto.cast(x, INT32)[0]])


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (unannotated, PyptoGeneralError, "Add `-> pypto.Tensor`"),
        (too_few, FeError, "has 2 tensors, and 1"),
        (not_a_tensor, FeError, "must be a pypto.Tensor"),
        (other_dtype, FeError, "pypto.cast"),
        (other_shape, FeError, "does not match the shape"),
        (sized_by_data, FeError, "depends on data"),
    ],
)
def test_refusals_show_the_return(body, error, message):
    with pytest.raises(error, match=message) as caught:
        pypto.jit(body)(ramp(2))
    assert "    return " in str(caught.value) and __file__ in str(caught.value)


def assigned(x, annotation):
    def k(x: Tensor) -> annotation:
        y = x + 1.0
        return y

    return pypto.jit(k)(x)


def moved(x, annotation):
    def k(x: Tensor) -> annotation:
        y[:] = x + 1.0
        return y

    return pypto.jit(k)(x)


def computed(x, annotation):
    def k(x: Tensor) -> annotation:
        return x + 1.0

    return pypto.jit(k)(x)


@pytest.mark.parametrize(
    ("call", "shape"),
    [(call, shape) for call in (assigned, moved, computed) for shape in ([2, 3], [1, 5], [8], [3, 3], [1, 2, 4])]
    + [(call, shape) for call in (assigned, computed) for shape in ([3, 5], [2, 6], [12], [5, 2])],
)
def test_a_value_of_another_size_than_its_annotation_is_refused(call, shape):
    with pytest.raises(FeError, match=r"the shape \[2, 5\] of the returned value does not match"):
        call(ramp(2, 5), Tensor(shape, FP32))


def test_sizes_that_only_a_call_knows_must_fit_the_annotation_too(backend):
    @pypto.jit
    def other(x: Tensor([n]), y: Tensor([DYNAMIC])) -> Tensor([n], FP32):
        return y

    @pypto.jit
    def head(x: Tensor([DYNAMIC])) -> Tensor([4], FP32):
        return x[0:8] + 1.0

    same(other(blank(2), ramp(2)), [1, 2])
    same(head(ramp(3)), [2, 3, 4, 0])
    with pytest.raises(ValueError, match=r"the shape \[3\] of the returned value does not match the shape \[2\]"):
        other(blank(2), ramp(3))
    with pytest.raises(ValueError, match=r"the shape \[5\] of the returned value does not match the shape \[4\]"):
        head(ramp(5))


def test_a_returned_name_may_pass_through_other_shapes(backend):
    @pypto.jit
    def k(x: Tensor) -> Pair:
        y = x * 2.0
        y = pypto.sum(y, -1)
        return y

    same(k(ramp(2, 3)), [12, 30])


def test_a_result_that_nothing_writes_is_reported():
    @pypto.jit
    def k(x: Pair) -> Pair:
        y = Tensor([2], FP32)
        return y

    with pytest.warns(UserWarning, match="`y` is returned, but nothing writes it"):
        same(k(ramp(2)), [0, 0])


def test_check_explain_and_the_profile():
    @pypto.jit
    def halves(x: Tensor([n], FP32)) -> Tensor([n], FP32):
        for i in pypto.loop(0, n - 1, 2):
            y[i:] = x[i : i + 2] * 0.5
        return y

    assert halves.check(ramp(4)) == []
    (finding,) = halves.check(ramp(5))
    assert finding.kind == "unwritten" and "`y`" in finding.message and "[4]" in finding.message
    assert "parallel" in twice.explain(ramp(300, 2))
    with pypto.profile() as profile:
        same(twice(ramp(3, 2)), ramp(3, 2) * 2)
    assert len(profile.launches) == 1


def test_a_graph_replays_into_the_same_results(npu):
    x, graph = ramp(2, 2).npu(), torch.npu.NPUGraph()
    twice(x)
    with torch.npu.graph(graph):
        y = twice(x)
    x += 1
    graph.replay()
    same(y.cpu(), ramp(2, 2) * 2 + 2)


def test_on_the_gpu_backend(run_python):
    pytest.importorskip("triton")
    program = """
        import os
        os.environ.update(PYPTO_BACKEND="triton", TRITON_INTERPRET="1")
        import pypto, torch

        @pypto.jit
        def repeated(x: pypto.Tensor([pypto.DYNAMIC])) -> pypto.Tensor:
            y = pypto.Tensor([x.shape[0] * 2])
            for i in pypto.loop(x.shape[0]):
                y[2 * i :] = pypto.concat([x[i : i + 1]] * 2)
            return y

        @pypto.jit
        def scale(factor, x):
            x[:] = x * factor

        y = repeated(torch.arange(2.0))
        scale(3.0, pypto.from_torch(y, dynamic_axis=[0]))
        print(y.tolist())
    """
    assert run_python(program) == "[0.0, 0.0, 3.0, 3.0]"
