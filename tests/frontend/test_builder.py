import json

import pytest
import torch

import pypto
from pypto import cond, loop
from pypto.error import FeError, PyptoRtError
from pypto.tracing.control_flow import paths
from tests.language.support import FP16, FP32, INT32, blank, ints, launch, ramp, same


def tensors(*shapes, dtype=FP32):
    return [pypto.tensor(shape, dtype) for shape in shapes]


def test_data_is_bound_by_position_and_read_as_declared(backend):
    pypto.runtime._device_init()
    x, out = tensors([2, 3], [2, 3])
    with pypto.function("flip", x, "dropped", out) as f:
        assert pypto.get_current_function() is f
        for _ in f:
            for i in loop(2):
                out[1 - i] = x[i]
    same(launch(ramp(6), blank(3, 2)), [[4, 5], [6, 1], [2, 3]])
    pypto.runtime._device_synchronize()
    pypto.runtime._device_fini()


def test_dynamic_axes_take_the_arguments_sizes(backend):
    x, out = pypto.tensor([-1, 2], FP32), pypto.from_torch(blank(1, 2), dynamic_axis=[0])
    with pypto.function("double", x, out):
        for i in loop(x.shape[0]):
            out[i:] = x[i : i + 1] * 2.0
    for rows in (3, 1):
        same(launch(ramp(rows, 2), blank(rows, 2)), ramp(rows, 2) * 2)


def test_elif_and_nested_loops_are_replayed(backend):
    x, out = tensors([3, 1], [3, 1])
    with pypto.function("branches", x, out):
        for i in loop(3, idx_name="i"):
            row, total = x[i : i + 1], pypto.tensor([1, 1], FP32)
            for j in loop(3, idx_name="j"):
                if cond(pypto.is_loop_begin(j)):
                    total[:] = row
                else:
                    total[:] = total + row
            if cond(i == 0):
                result = total + 0.5
            elif cond(i == 1, file="any.py", lineno=1) and not cond(False):
                result = total * 10.0
            else:
                result = row
            out[i:] = result
    same(launch(ramp(3, 1), blank(3, 1)), [[3.5], [60], [3]])


@pytest.mark.parametrize("trips", [1, 2])
def test_each_pass_starts_from_the_same_state(backend, trips):
    flags, out = pypto.tensor([2], INT32), pypto.tensor([2], FP32)
    with pypto.function("state", flags, out):
        total, scratch = pypto.ones(1), pypto.zeros([2])
        for _ in loop(trips):
            step = total + scratch[0:1]
            if cond(flags[0]):
                total[:] = step * 2.0
                scratch[0:] = step
            if cond(flags[1]):
                total[:] = total + 10.0
        out[0:], out[1:] = total, scratch[0:1]
    for a, b in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        total, kept = 1, 0
        for _ in range(trips):
            total, kept = ((total + kept) * 2, total + kept) if a else (total, kept)
            total += 10 * b
        same(launch(ints(a, b), blank(2)), [total, kept])


def test_closures_and_generated_text(backend):
    text = """
x, out = pypto.tensor([4], pypto.DT_FP32), pypto.tensor([4], pypto.DT_FP32)
def body(i):
    tile = None
    def load():
        nonlocal tile
        tile = x[i:i + 1]
    load()
    out[i:] = -tile if pypto.cond(i % 2) else tile
with pypto.function("generated", x, out):
    for i in pypto.loop(4):
        body(i)
"""
    exec(text, {"pypto": pypto})
    same(launch(ramp(4), blank(4)), [1, -2, 3, -4])


def test_declarations_serve_as_locals_and_in_later_programs(backend):
    a, b, scratch = tensors([-1], [2], [2])
    with pypto.function("first", a, b):
        scratch[:] = pypto.cast(a[0:2], FP16)
        b[:] = pypto.cast(scratch, FP32)
    assert (scratch.shape, scratch.dtype, b.shape) == ([2], FP16, [2])
    same(launch(ramp(5), blank(2)), [1, 2])
    with pypto.function("second", scratch, a):
        assert scratch.dtype is FP32
        for i in loop(2):
            b[1 - i :] = scratch[i : i + 1]
        a[a.shape[0] - 2 :] = b
    same(launch(ramp(2), blank(3)), [-1, 2, 1])


def test_names_may_be_reused_restated_and_counted(backend):
    x, out = tensors([2, 2], [2, 4])
    with pypto.function("names", x, out):
        count, tile = 0, pypto.tensor([1, 4], FP32)
        for i in loop(2):
            count += 1  # noqa: SIM113
            x = pypto.reshape(x, [1, 4], inplace=True)
            tile[:] = x * float(count)
            tile = tile + 1.0
            out[i:] = tile
    same(launch(ramp(4), blank(2, 4)), [[2, 3, 4, 5]] * 2)


def test_a_name_rebound_to_another_type_is_not_carried_and_warns(backend):
    x, out = tensors([2], [2])
    with pytest.warns(UserWarning, match="`x` is read and rebound"), pypto.function("narrowed", x, out):
        for i in loop(2):
            x = x[i : i + 1]
            out[1 - i :] = x
    same(launch(ramp(2), blank(2)), [2, 1])


def rebinds_a_tensor(x):
    total = x + 0.0
    for _ in loop(2):
        total = total + x


def swaps_two_tensors(x):
    front, back = x + 0.0, x + 1.0
    for _ in loop(2):
        x[:] = front
        front, back = back, front


def rebinds_a_scalar(x):
    n = pypto.SymbolicScalar(0)
    for _ in loop(2):
        n = n + 1


def bare_if(x):
    for i in loop(2):
        if i > 0:
            pass


def cond_outside_a_loop(x):
    if cond(x.shape[0] > pypto.cast(x, INT32)[0]):
        pass


def side_effects(x):
    passes = []
    for i in loop(2):
        passes.append(i)
        for _ in passes:
            x[:] = x + 1.0
        if cond(i > 0):
            pass


def made_on_one_path(x):
    for i in loop(2):
        if cond(i > 0):
            made = x + 1.0
    x[:] = made


def many_paths(x):
    for i in loop(9):
        for n in range(4):
            if cond(i == n):
                pass


def nests(x):
    with pypto.function("inner", x):
        pass


def raises(x):
    raise ValueError("mine")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (rebinds_a_tensor, "`total` is read and rebound"),
        (swaps_two_tensors, "`front` is read and rebound"),
        (rebinds_a_scalar, "`n` is read and rebound"),
        (bare_if, "pypto.cond"),
        (cond_outside_a_loop, "inside a pypto.loop"),
        (side_effects, "Python side effects"),
        (made_on_one_path, "Declare a tensor before the loop"),
        (many_paths, "more than 8 paths"),
        (nests, "cannot be nested"),
        (raises, "ValueError: mine"),
    ],
)
def test_a_failure_abandons_the_program(body, message, monkeypatch):
    monkeypatch.setattr(paths, "MAX_PATHS", 8)
    (x,) = tensors([2])
    with pytest.raises(FeError, match=message) as caught, pypto.function("failing", x):
        body(x)
    assert f"in {body.__name__}" in str(caught.value)
    assert pypto.get_last_function() is None and pypto.get_current_function() is None


def test_bad_launches():
    (x,) = tensors([4])
    with pypto.function("idle", x):
        pass
    good = pypto.from_torch(ramp(4))
    for arguments in [(), (good, good), (ramp(4),), (x,)]:
        with pytest.raises(PyptoRtError):
            pypto.runtime._device_run_once_data_from_host(*arguments)


def test_an_argument_smaller_than_declared_is_never_overrun(backend):
    (x,), memory = tensors([4]), ramp(4)
    with pypto.function("short", x):
        x[:] = x + pypto.sum(x, 0, True)
    with pytest.warns(UserWarning, match="only 8 bytes"):
        launch(memory[:2])
    same(memory, [4, 5, 3, 4])


def test_from_torch():
    data = torch.zeros(2, 3, dtype=torch.uint8)
    wrapped = pypto.from_torch(data, "named", dtype=pypto.DT_FP4_E2M1, dynamic_axis=[0])
    assert (wrapped.name, wrapped.data_ptr, wrapped.device) == ("named", data.data_ptr(), data.device)
    assert (wrapped.ori_shape, wrapped.shape[1], wrapped.shape[0].is_concrete()) == ([2, 3], 6, False)
    assert pypto.from_torch(data).name.startswith("TENSOR_")
    for bad in ([1], data.to_sparse(), data.cfloat()):
        with pytest.raises(FeError):
            pypto.from_torch(bad)


def test_a_function_can_be_dumped(tmp_path):
    (x,) = tensors([4])
    with pypto.function("DUMPED", x):
        x[:] = pypto.exp(x)
    last = pypto.get_last_function()
    last.dump_file(tmp_path / "text")
    last.dump_json_file(tmp_path / "json")
    assert last.raw_name == json.loads((tmp_path / "json").read_text())["name"] == "DUMPED"
    assert "exp" in last.dump() == last.dump_ssa() == (tmp_path / "text").read_text()
