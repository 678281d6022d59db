import pytest
import torch
from ops.launching import (
    TYPE_ERROR,
    UNWRITTEN,
    VALUE_ERROR,
    assert_refused,
    blank,
    corner,
    declared,
    extents_of,
    launcher,
    like,
    narrowed,
    poisoned,
    random,
    written,
)

import pypto
from pypto import experimental

BLOCK = 12
TABLE = torch.tensor([[7, 2, 9, 0, 5]], dtype=torch.int32)


def tokens_of(count, dtype=torch.int32):
    return random((1, count), dtype, 1) % (BLOCK * TABLE.numel())


def in_token_order(cache):
    return cache.view(-1, BLOCK, cache.shape[1])[TABLE[0]].flatten(0, 1)


@pytest.mark.parametrize(
    ("dtype", "index_dtype", "count"),
    [
        (torch.float32, torch.int32, 23),
        (torch.float16, torch.int64, 23),
        (torch.bfloat16, torch.int32, 1),
        (torch.int8, torch.int64, 70),
    ],
    ids=str,
)
def test_gathers(backend, dtype, index_dtype, count):
    def compute(cache, tokens, table):
        whole = experimental.gather_in_ub(cache, tokens, table, BLOCK, -2)
        return whole, experimental.gather_in_l1(cache, tokens, table, BLOCK, 20, is_b_matrix=True, is_trans=True)

    cache, tokens = random((10 * BLOCK, 37), dtype), tokens_of(count, index_dtype)
    expected = in_token_order(cache)[tokens[0]]
    whole, narrow = launcher(compute)([cache, tokens, TABLE], like(expected), like(expected[:, :20]))
    assert torch.equal(whole, expected)
    assert torch.equal(narrow, expected[:, :20])


@pytest.mark.parametrize("static_rows", [4, None], ids=["short view", "view of run-time size"])
def test_a_view_gives_only_the_start_and_the_width(backend, static_rows):
    tensor = pypto.Tensor()

    @pypto.frontend.jit
    def kernel(cache: pypto.Tensor([pypto.DYNAMIC, 37]), tokens: tensor, table: tensor, valid: tensor, out: tensor):
        rows = static_rows or cache.shape[0] // 2
        source = pypto.view(cache, [rows, 48], [BLOCK, 5], valid_shape=[rows, 30])
        out[:] = experimental.gather_in_ub(source, narrowed(tokens, valid, 0), table, BLOCK, -2)

    cache, tokens = random((11 * BLOCK, 37)), tokens_of(23)
    for count in 23, 9, 0:
        out = blank((23, 48))
        kernel(cache, poisoned(tokens, (1, count)), TABLE, extents_of((1, count)), out)
        assert torch.equal(out, written(in_token_order(cache[BLOCK:])[tokens[0, :count], 5:35], out.shape))


def test_rows_outside_the_cache_read_as_zero(backend):
    cache, tokens = random((6 * BLOCK, 8)), torch.tensor([[0, BLOCK, 2 * BLOCK]], dtype=torch.int32)
    out = launcher(lambda *xs: experimental.gather_in_ub(*xs, BLOCK, -2))([cache, tokens, TABLE], blank((3, 8)))
    assert torch.equal(out, cache[2 * BLOCK] * torch.tensor([[0], [1], [0]]))


def test_online_softmax(backend):
    scores, launch = random((37, 21)), launcher(lambda x, n: experimental.online_softmax(narrowed(x, n, 0), 0.3))
    for valid in (37, 21), (10, 17), (1, 1):
        outputs = launch(
            [poisoned(scores, valid), extents_of(valid)],
            blank((37, 21), torch.bfloat16),
            blank((1, 21)),
            blank((1, 21)),
        )
        scaled = scores[corner(valid)] * 0.3
        peak = scaled.amax(0, keepdim=True)
        weights = (scaled - peak).exp()
        for actual, expected in zip(outputs, (weights.bfloat16(), peak, weights.sum(0, keepdim=True)), strict=True):
            torch.testing.assert_close(actual, written(expected, actual.shape))


def test_two_pieces_merge_into_the_whole_softmax(backend):
    def piece(scores, values):
        peak = scores.amax(0, keepdim=True)
        return peak, (scores - peak).exp().sum(0, keepdim=True), values @ (scores - peak).exp()

    scores, values = random((30, 21)), random((9, 30), seed=1)
    pieces, whole = [*piece(scores[:11], values[:, :11]), *piece(scores[11:], values[:, 11:])], piece(scores, values)
    torch.testing.assert_close(launcher(experimental.online_softmax_update)(pieces, *map(like, whole)), whole)


def test_nop_gives_a_token_that_can_be_stored(backend):
    token = launcher(lambda x, y: experimental.nop([x, y]))([random((3,)), random((2, 2))], blank((1, 1), torch.int32))
    assert token.item() != UNWRITTEN


def gather(cache=(24, 8), tokens=(1, 4), block_size=BLOCK, axis=-2):
    return experimental.gather_in_ub(
        declared(cache), declared(tokens, torch.int32), declared((1, 2), torch.int32), block_size, axis
    )


@pytest.mark.parametrize(
    ("compute", "code", "text"),
    [
        (lambda: gather(axis=0), VALUE_ERROR, "axis must be -2"),
        (lambda: gather(cache=(2, 12, 8)), VALUE_ERROR, "rows, D"),
        (lambda: gather(tokens=(2, 4)), VALUE_ERROR, "one row of integers"),
        (lambda: gather(block_size=0), VALUE_ERROR, "block_size"),
        (lambda: experimental.gather_in_l1(declared((24, 8)), None, None, BLOCK, 9, True, True), VALUE_ERROR, "size"),
        (lambda: experimental.online_softmax(declared((4, 4), torch.float16), 1.0), VALUE_ERROR, "must be FP32"),
        (lambda: experimental.online_softmax(declared((4, 4)), "1"), TYPE_ERROR, "scale"),
        (lambda: experimental.online_softmax_update(*[declared((4, 4))] * 6), VALUE_ERROR, "each piece"),
        (lambda: experimental.nop(declared((4,))), TYPE_ERROR, "list"),
    ],
)
def test_mistakes(compute, code, text):
    assert_refused(compute, code, text)
