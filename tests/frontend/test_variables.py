"""Python names across run-time loops and branches."""

import pytest
import torch

import pypto
from pypto.error import FeError
from tests.language.support import FP16, FP32, Rows, blank, ints, kernel, ramp, run, same


def test_a_move_is_seen_through_every_name_and_container(backend):
    @kernel
    def k(x: Rows, out):
        total = pypto.zeros([1])
        holder = {"total": [total]}
        for i in pypto.loop(x.shape[0]):
            if i != 1:
                holder["total"][0][:] = total + x[i : i + 1]
        out[:] = total

    same(run(k, ramp(4), blank(1)), [8])


def test_a_rebound_tensor_is_carried_and_its_old_object_kept(backend):
    @kernel
    def k(x, n, out):
        t = old = x + 0.0
        for _ in pypto.loop(n[0]):
            t += t
        out[0], out[1] = t, old

    same(run(k, ramp(2), ints(3), blank(2, 2)), [[8, 16], [1, 2]])
    same(run(k, ramp(2), ints(0), blank(2, 2)), [[1, 2], [1, 2]])


def test_tuples_lists_and_dicts_are_carried_item_by_item(backend):
    @kernel
    def k(x, out):
        state = (x, [0, "label"], {"sum": x * 0.0})
        for _ in pypto.loop(3):
            state = (state[0] * 2.0, [state[1][0] + 1, "label"], {"sum": state[2]["sum"] + state[0]})
        out[state[1][0] :] = state[2]["sum"]

    same(run(k, ramp(1), blank(4)), [-1, -1, -1, 7])


def test_a_name_has_the_value_of_the_arm_that_ran(backend):
    @kernel
    def k(x, n, out):
        a, b = x + 1.0, x + 2.0
        if n[0] == 0:
            t, unused = a, x[0:1]
        elif n[0] == 1:
            t, unused = pypto.clone(b), pypto.cast(x, FP16)
        else:
            t, unused = x, None
        out[:] = t
        del unused

    assert [run(k, ramp(2), ints(n), blank(2))[0].item() for n in range(3)] == [2, 3, 1]


@pytest.mark.parametrize("annotation", [pypto.Tensor(), Rows], ids=["static", "dynamic"])
def test_a_branch_may_pick_the_parameter_to_read_or_write(backend, annotation):
    @kernel
    def k(n, a: annotation, b: annotation):
        for i in pypto.loop(2):
            if n[i] > 0:
                source, target = a, b
            else:
                source, target = b, a
        target[0:] = source[1:2]

    a, b = ramp(2), ramp(2) * 10
    k(ints(0, 1), a, b)
    k(ints(1, 0), a, b)
    same(torch.stack([a, b]), [[20, 2], [2, 20]])


def test_arms_that_disagree_are_refused_at_the_use():
    @kernel
    def k(x, n, out):
        t = x[0:1]
        if n[0]:
            t = x[0:2]
        out[0:] = t

    with pytest.raises(FeError, match=r"(?s)`t` is FP32\[2\] or FP32\[1\].*out\[0:\] = t"):
        k(ramp(2), ints(0), blank(2))


def test_names_first_bound_inside_are_visible_afterwards(backend):
    @kernel
    def k(x: Rows, out):
        for i in pypto.loop(x.shape[0]):
            last = x[i : i + 1]
            if i == 1:
                second, where = last, i + 1
        out[0:], out[i - 2 :], out[where:] = last, last * 2.0, second

    same(run(k, ramp(4), blank(3)), [4, 8, 2])


def test_a_name_bound_in_the_first_iteration_is_carried(backend):
    @kernel
    def k(x: Rows, out):
        peak = None
        for i in pypto.loop(x.shape[0]):
            row = x[i : i + 1]
            if pypto.is_loop_begin(i):
                total, peak, count = row, row, 1
            else:
                total, peak, count = total + row, pypto.maximum(peak, row), count + 1
        out[0:], out[count:] = total, peak

    same(run(k, ramp(3), blank(4)), [6, -1, -1, 3])


def test_an_arm_may_read_what_only_the_last_iteration_bound(backend):
    @kernel
    def k(x, out):
        for i in pypto.loop(2):
            for j in pypto.loop(2):
                at = 2 * i + j
                if at > 0:
                    out[at:] = previous  # noqa: F821
                previous = x[at : at + 1]  # noqa: F841

    same(run(k, ramp(4), blank(4)), [-1, 1, 2, 3])


def test_a_name_bound_now_and_then_keeps_its_latest_value(backend):
    @kernel
    def k(x, out):
        for i in pypto.loop(5):
            if i % 3 == 0:
                t = x[i : i + 1]
            t = t * 10.0
            out[i:] = t

    same(run(k, ramp(5), blank(5)), [10, 100, 1000, 40, 400])


def test_rebound_ints_become_run_time_scalars(backend):
    @kernel
    def k(x: Rows, out):
        start, stride, count = 0, 1, 0
        if x.shape[0] > 4:
            start, stride = 1, 2
        for r in pypto.loop(start, x.shape[0], stride):
            out[count:] = x[r : r + 1]
            count = count + 1

    same(run(k, ramp(3), blank(4)), [1, 2, 3, -1])
    same(run(k, ramp(7), blank(4)), [2, 4, 6, -1])


def test_an_int_that_every_path_agrees_on_stays_static(backend):
    @kernel
    def k(x, n, out):
        width = 1
        for i in pypto.loop(n[0]):
            width = 2
            if i > 0:
                width = 2
            out[2 * i :] = pypto.view(x, [width], [0])

    same(run(k, ramp(2), ints(2), blank(4)), [1, 2, 1, 2])


def test_constants_and_scratch_first_bound_inside_stay_as_they_are(backend):
    @kernel
    def k(x, n, out):
        for i in pypto.loop(2):
            for _ in pypto.loop(n[0]):
                width = 2
            if n[0] > 0:
                t = pypto.view(x, [width], [i])
            out[i] = t
            t = pypto.cast(x, FP16)

    same(run(k, ramp(3), ints(1), blank(2, 2)), [[1, 2], [2, 3]])


@pytest.mark.parametrize("declare", [pypto.tensor, lambda: pypto.tensor([9])], ids=["placeholder", "other shape"])
def test_a_declaration_may_be_filled_and_then_rebound(backend, declare):
    @kernel
    def k(x, out):
        t = declare()
        for i in pypto.loop(2):
            t[:] = x[i : i + 1]
            t = t * 10.0
        out[:] = t

    same(run(k, ramp(2), blank(1)), [20])


def test_a_run_time_int_is_no_shape():
    @kernel
    def k(x, n):
        width = 1
        for _ in pypto.loop(n[0]):
            width += 1
        x[:] = pypto.zeros([width])

    with pytest.raises(FeError, match="known only at run time"):
        k(ramp(2), ints(1))


def test_a_float_that_would_have_to_vary_and_is_needed_while_compiling_is_refused():
    @kernel
    def k(x):
        scale = 1.0
        for _ in pypto.loop(2):
            x[:] = x * [1, 2][int(scale)]
            scale *= 2

    with pytest.raises(FeError, match="known only at run time"):
        k(ramp(2))


def test_a_declaration_is_fresh_in_each_iteration(backend):
    @kernel
    def k(x, out):
        for i in pypto.loop(2):
            fresh = pypto.tensor([2], FP32)
            fresh[i:] = x
            out[i] = fresh

    same(run(k, ramp(1), blank(2, 2)), [[1, 0], [0, 1]])


def test_del_only_unbinds(backend):
    @kernel
    def k(x, out):
        t = u = x + 1.0
        del t
        for i in pypto.loop(2):
            t = u
            out[i] = t
            if i == 0:
                del t
            else:
                del t

    same(run(k, ramp(1), blank(2, 1)), [[2], [2]])


def test_rebinding_an_output_is_refused(backend):
    @kernel
    def k(x, out, scale=2.0):
        scale = scale + 1
        out = x * scale  # noqa: F841

    with pytest.raises(FeError, match=r"`out = \.\.\.` only rebinds"):
        k(ramp(2), blank(2))


def test_augmented_assignment_writes_only_through_a_slice(backend):
    @kernel
    def k(x, out):
        x += 1.0
        out[1:3] += x

    x = ramp(2)
    same(run(k, x, blank(3)), [-1, 1, 2])
    same(x, ramp(2))


@pytest.mark.parametrize(
    "restate",
    [
        lambda x: pypto.reshape(x, [1, 4], inplace=True),
        lambda x: pypto.reshape(x, [1, 4]),
        lambda x: pypto.cast(pypto.reshape(x, [1, 4]), FP32),
    ],
    ids=["in place", "reshape", "cast"],
)
@pytest.mark.parametrize("is_local", [False, True])
def test_a_name_may_be_rebound_to_itself_in_another_form(backend, restate, is_local):
    @kernel
    def k(x, n, out):
        x = x + 0.0 if is_local else x
        for i in pypto.loop(n[0]):
            x = restate(x)
            out[i:] = pypto.cast(x, FP32)
        assert x.shape == [1, 4]
        out[2:] = pypto.cast(x, FP32)

    same(run(k, ramp(2, 2, dtype=torch.float16), ints(2), blank(3, 4)), ramp(1, 4).expand(3, 4))


def test_scratch_may_change_type_within_an_iteration(backend):
    @kernel
    def k(x, n, out):
        name, scratch = x[0:1], pypto.tensor([2], FP32)
        for i in pypto.loop(2):
            for _ in pypto.loop(n[0]):
                scratch[:] = x * 2.0
            name = scratch + 1.0
            out[i] = name
            scratch[:] = name = pypto.cast(pypto.sum(name, 0, True), FP16)
        out[2:, 0:] = pypto.cast(pypto.unsqueeze(name + scratch, 0), FP32)

    same(run(k, ramp(2), ints(1), blank(3, 2)), [[3, 5], [3, 5], [16, -1]])


def test_a_flag_made_from_an_unbound_symbol(backend):
    @kernel
    def k(table, out):
        flag = pypto.SymbolicScalar(0)
        for i in pypto.loop(2):
            for j in pypto.loop(2):
                if table[i, j] > 0:
                    flag = pypto.SymbolicScalar("flag") + 1
        if flag > 0:
            out[0] = flag

    same(run(k, ints([0, 1], [0, 0]), ints(-1)), [1])
    same(run(k, ints([0, 0], [0, 0]), ints(-1)), [-1])


def test_swapped_buffers_keep_their_identities(backend):
    @kernel
    def k(a, b):
        for _ in pypto.loop(3):
            b[:] = a * 2.0
            a, b = b, a

    a, b = ramp(1), blank(1)
    k(a, b)
    same(torch.cat([a, b]), [4, 8])


def test_reading_what_nothing_writes_warns_and_runs(backend):
    @kernel
    def k(out):
        out[:] = pypto.tensor([2], FP32, "never") + 1.0

    with pytest.warns(UserWarning, match="`never` is read, but nothing"):
        same(run(k, blank(2)), [1, 1])


def growing(x):
    for _ in pypto.loop(2):
        x = pypto.concat([x, x], 0)


def growing_by_move(x):
    t = x + 0.0
    for _ in pypto.loop(2):
        t[:] = pypto.concat([t, t], 0)


def starting_as_none(x):
    total = None
    for _ in pypto.loop(2):
        total = x if total is None else total + x


def never_bound(x):
    for i in pypto.loop(2):
        if i > 0:
            x[:] = missing  # noqa: F821
        missing = None  # noqa: F841


def escaping_in_a_list(x):
    found = []
    for i in pypto.loop(2):
        found.append(i)
    x[found[0] :] = x


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (growing, r"read as FP32\[2\].*leaves it FP32\[4\]"),
        (growing_by_move, r"read as FP32\[2\].*leaves it FP32\[4\]"),
        (starting_as_none, "`total` starts as None"),
        (never_bound, "'missing'"),
        (escaping_in_a_list, "`found` is changed"),
    ],
)
def test_what_cannot_be_carried_is_refused(body, message):
    with pytest.raises(FeError, match=message):
        kernel(body)(ramp(2))
