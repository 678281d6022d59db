"""Views share memory as PyTorch's do, and a write that would be lost is refused."""

import pytest
import torch

import pypto
from pypto.error import CheckError, FeError, PyptoWarning
from tests.fuzz import views
from tests.language.support import FP32, Grid, Rows, blank, ints, kernel, launch, ramp, run, same


def assert_as_in_torch(body, *tensors):
    expected = [each.clone() for each in tensors]
    body(*expected)
    kernel(body)(*tensors)
    torch.testing.assert_close(list(tensors), expected)


def through_a_permutation(x, out):
    by_column = x.permute(1, 0)
    by_column.index_add_(0, torch.ones_like(x[0, 0:1], dtype=torch.int64), by_column[0:1] * 2)
    out[:] = by_column.T


def from_the_base(x, out):
    flat, old = x.view(-1), x.T.contiguous()
    x[:] = x * 2
    out[:] = flat.view(2, 4) + old.T


def into_pieces(x, out):
    left, right = out.chunk(2, -1)
    left.copy_(x[:, 2:])
    right[:] = x[:, :2]
    right += 1
    out.diagonal().zero_()


def into_a_slice(x, out):
    row = x[1]
    x[1, 0:1] = x[0, 0:1]
    row.mul_(3)
    out[0].copy_(row)
    torch.add(row, 1, out=out[1])


def through_a_reshaped_slice(x, out):
    square = x[0].view(2, 2)
    x[0] = x[1]
    square[0, 1] = 9.0
    out[0] = square.flatten()


def into_a_copy(x, out):
    turned = x.T.reshape(-1)
    turned.add_(1)
    out[:] = turned.view(2, 4)


def as_another_dtype(x, out):
    bits = x.view(torch.int32)
    bits.add_(1 << 23)
    out[:] = x


def of_a_local(x, out):
    local = x + 1
    local[:, ::2].neg_()
    local.T[1].add_(5)
    out[:] = local


@pytest.mark.parametrize(
    "body",
    [
        *(through_a_permutation, from_the_base, into_pieces, into_a_slice, through_a_reshaped_slice, into_a_copy),
        *(as_another_dtype, of_a_local),
    ],
)
def test_as_in_torch(backend, body):
    assert_as_in_torch(body, ramp(2, 4), blank(2, 4))


def test_random_programs(backend):
    seeds = range(20) if backend == "interpreter" else (85, 42, 117)
    assert [views.outcome(seed) for seed in seeds].count("refused") <= 2


def test_tiles_of_a_dynamic_tensor_are_updated_in_place(backend):
    @kernel
    def k(x: Rows):
        for start in pypto.loop(0, x.shape[0], 4):
            x[start : start + 4].mT.mul_(2)

    same(run(k, ramp(6, 2)), ramp(6, 2) * 2)


def test_a_slice_that_a_loop_reads_before_it_is_updated(backend):
    @kernel
    def k(x, out):
        row = x[0]
        for i in pypto.loop(3):
            out[i] = row
            row.add_(1)

    same(run(k, x := ramp(1, 2), blank(3, 2)), [[1, 2], [2, 3], [3, 4]])
    same(x, [[4, 5]])


def test_a_view_that_a_branch_rebinds_raises_only_if_it_is_written(backend):
    @kernel
    def k(x, flag, out):
        view = x.T
        if flag[0]:
            view = view * 2
        out[:] = view.add_(1)

    same(run(k, ramp(2, 2), ints(1), blank(2, 2)), [[3, 7], [5, 9]])
    with pytest.raises(CheckError, match="this updates `view`, a view that a run-time loop or branch has rebound"):
        k(ramp(2, 2), ints(0), blank(2, 2))


def in_a_loop(x, out):
    total = out[2]
    for i in pypto.loop(4):
        total[:] = total + x[i]


def in_either_of_two(x, out):
    for i in pypto.loop(4):
        either = out[0] if i == 1 else out[1]
        either[:] = x[0]


def to_a_parameter_in_a_loop(x, out):
    for _ in pypto.loop(4):
        out -= x


@pytest.mark.parametrize(
    "write",
    [
        *("out[1][0] = 5.0", "out[0][:] = x[0]", "out[1][0:2] += x[0, 0:2]", "out[0:2].fill_(1.0)", "out -= x"),
        *("out.reshape([16])[0:4] = x[0]", "out.transpose(0, 1)[0:1] = x[0:1]", "row = out[0]; row += x[0]"),
        "pypto.assemble(x[0:1], [0, 0], pypto.view(out, [2, 4], [0, 0]))",
        "pypto.reshape(out[0:2], [8], inplace=True)[0:4] = x[0]",
        *("in_a_loop(x, out)", "in_either_of_two(x, out)", "to_a_parameter_in_a_loop(x, out)"),
    ],
)
def test_a_lost_write_is_refused(write):
    @kernel
    def k(x, out):
        exec(write, globals(), {"x": x, "out": out}) if "(x, out)" not in write else globals()[write[:-8]](x, out)

    with pytest.raises(FeError, match=r"would be lost(.|\n)*line \d"):
        k(ramp(4, 4), blank(4, 4))


def test_writes_into_slices_that_are_read_stay_in_the_slices(backend):
    @kernel
    def k(x, out):
        state, carried, previous, once, spare = x[0], x[2], x[1], x[3], x + 0.0
        state[:] = state + 1.0
        x += 1.0
        for i in pypto.loop(2):
            carried += x[i]
            out[i + 1] = previous
            previous[:] = state
            spare[i] += 1.0
        for _ in pypto.loop(1):
            out[3] = once
            once[:] = state
        out[0] = carried

    same(run(k, x := ramp(4, 1), blank(4, 1)), [[8], [2], [2], [4]])
    same(x, ramp(4, 1))


@pytest.mark.parametrize(
    ("write", "text"),
    [
        (lambda x: x[0:1].expand(2, 2).add_(1), "several elements of this view are one element"),
        (lambda x: x.view(torch.int16).add_(1), "cannot reach this view's base"),
        (lambda x: x.T.move(x.int()), "cannot take a value of INT32"),
    ],
)
def test_a_write_that_cannot_reach_the_base_is_refused(write, text):
    with pytest.raises(FeError, match=text):
        kernel(lambda x: write(x) and None)(ramp(2, 2))


def test_an_output_is_refused_only_if_its_name_is_really_rebound(backend):
    @kernel
    def k(x, spare, out, rebinds=False):
        if rebinds:
            spare = x * 2.0  # noqa: F841
        out[:] = x

    same(run(k, ramp(2), blank(2), blank(2)), ramp(2))
    with pytest.raises(FeError, match=r"Use `spare\[:\] = \.\.\.`(.|\n)*spare = x \* 2\.0"):
        k(ramp(2), blank(2), blank(2), True)


def test_a_builder_that_rebinds_its_output_builds_and_does_not_run():
    x, out = pypto.tensor([2], FP32), pypto.tensor([2], FP32)
    with pypto.function("lost", x, out):
        out = x + 1.0
    with pytest.raises(FeError, match="only rebinds"):
        launch(ramp(2), blank(2))


@pytest.mark.parametrize("annotation", [pypto.Tensor(), Rows, Grid])
@pytest.mark.parametrize("shape", [(1, 2), (2,), (3, 1), (1,)])
def test_a_whole_write_is_broadcast(backend, annotation, shape):
    @pypto.jit
    def k(value: pypto.Tensor, out: annotation):
        out[:] = value

    same(run(k, ramp(*shape), blank(3, 2)), ramp(*shape).expand(3, 2))


def test_an_input_that_takes_a_broadcast_value_reads_as_that_value(backend):
    @kernel
    def k(x, out):
        x[:] = pypto.sum(x, 0, keepdim=True)
        out[:] = pypto.sum(x, 0)

    with pytest.warns(PyptoWarning, match="reads as that value"):
        same(run(k, x := ramp(2, 2), blank(2)), [4, 6])
    same(x, [[4, 6], [4, 6]])


def test_a_row_written_to_a_dynamic_number_of_rows(backend):
    @kernel
    def k(row, out: Rows):
        out[:, 0:2] = row

    same(run(k, ramp(1, 2), blank(1, 3)), [[1, 2, -1]])
    with pytest.raises(CheckError, match="which PyTorch would fill"):
        k(ramp(1, 2), blank(2, 3))


@pytest.mark.parametrize("annotation", [pypto.Tensor(), Rows, Grid])
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_whole_write_of_another_shape_is_in_row_major_order(backend, annotation, is_computed):
    @pypto.jit
    def k(x: pypto.Tensor, out: annotation):
        out[:] = x + 0.0 if is_computed else x

    with pytest.warns(PyptoWarning, match="row-major") if annotation is not Grid else torch.no_grad():
        same(run(k, ramp(2, 3), blank(3, 2)), ramp(3, 2))


@pytest.mark.parametrize("annotation", [pypto.Tensor(), Grid])
@pytest.mark.parametrize(
    "places",
    [
        lambda x: (x.T, x),
        lambda x: (x[:, :-1], x[:, 1:]),
        lambda x: (x[:-1, ::2], x[1:, ::2]),
        lambda x: (x[:-1, :3], x[1:, :3]),
    ],
)
def test_a_copy_between_strided_arguments_that_overlap(backend, annotation, places):
    @pypto.jit
    def assign(source: annotation, target: annotation):
        target[:] = source

    source, target = places(ramp(5, 5))
    expected = source.clone()
    same(run(assign, source, target), expected)
