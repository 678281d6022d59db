"""Products whose right operand is unpacked, scaled or gathered as it is multiplied."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F

import pypto
from pypto import DT_FP32, DYNAMIC, STATIC, Tensor
from pypto.backends.cpu.codegen import kernels
from pypto.backends.cpu.compiler import schedule_for
from pypto.backends.cpu.llvm import machine_code
from pypto.backends.cpu.processor import NAMED, host
from pypto.ir.aliasing import disjoint
from pypto.schedule import terms
from tests.export import emulation

OUTPUTS, DEPTH = 75, 288


def by_channel(packed, scale):
    return packed.to(torch.int8).flatten(1).to(scale.dtype) * scale[:, 0]


def halves(packed, scale):
    low = packed[..., :16]
    return ((torch.cat([low & 15, low >> 4], -1).to(scale.dtype) - 8.0) * scale).flatten(1)


def neighbours(packed, scale):
    low = packed[..., :16]
    return (torch.stack([low & 15, low >> 4], -1).flatten(2).to(scale.dtype) * scale).flatten(1)


@pypto.jit
def linear(x: Tensor([DYNAMIC, STATIC]), packed: Tensor, scale: Tensor, out: Tensor([DYNAMIC, STATIC]), unpack, tile):
    for row in pypto.loop(0, x.shape[0], tile):
        out[row:, :] = pypto.matmul(x[row : row + tile], unpack(packed, scale), DT_FP32, b_trans=True)


def weights(dtype):
    torch.manual_seed(0)
    return torch.randint(256, (OUTPUTS, DEPTH // 32, 32), dtype=torch.uint8), torch.randn(OUTPUTS, 9, 1).to(dtype)


@pytest.mark.parametrize("tile", [1, 8, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("unpack", [by_channel, halves, neighbours])
def test_each_weight_has_the_kernels_own_rounding(unpack, dtype, tile):
    packed, scale = weights(dtype)
    linear(torch.eye(DEPTH, dtype=dtype), packed, scale, out := torch.empty(DEPTH, OUTPUTS), unpack, tile)
    assert torch.equal(out.T, unpack(packed, scale).float())


@pytest.mark.parametrize("cpu", ["", "avx2"])
@pytest.mark.parametrize("unpack", [by_channel, halves])
def test_huge_scales_round_as_small_ones_do(unpack, cpu, monkeypatch):
    use_processor(cpu, monkeypatch)
    packed, scale = weights(torch.bfloat16)
    scale[3] *= 2.0**116
    pypto.jit(linear.__wrapped__)(
        torch.eye(DEPTH).bfloat16(), packed, scale, out := torch.empty(DEPTH, OUTPUTS), unpack, 2
    )
    assert torch.equal(out.T, unpack(packed, scale).float())


def test_the_weights_are_never_stored_and_threads_change_no_bit(request):
    packed, scale = torch.randint(256, (1000, 32, 32), dtype=torch.uint8), torch.rand(1000, 32, 1)
    x, results = torch.randn(3, 1024), [torch.empty(3, 1000) for _ in range(3)]
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    for count, out in enumerate(results, 1):
        torch.set_num_threads(count)
        linear(x, packed, scale, out, halves, 3)
    assert "stores" not in linear.explain(x, packed, scale, out, halves, 3)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])
    torch.testing.assert_close(out, x @ halves(packed, scale).T, rtol=1e-4, atol=1e-3)


def fields(words, bits, count):
    return torch.cat([words >> bits * n & (1 << bits) - 1 for n in range(count)], -1)


def six_bits(packed):
    return fields(packed[..., :32], 4, 2) | fields(packed[..., 32:48], 2, 4) << 4


def signed_nibbles(packed):
    signed = packed[..., :32].to(torch.int8)
    return torch.cat([signed << 4 >> 4, signed >> 4], -1)


# Each gives the codes' bits, and a group of 64 weights from its bytes, its scale and a codebook.
FORMATS = {
    "2 bits": (2, lambda p, s, book: (fields(p[..., :16], 2, 4).to(s.dtype) - 1.5) * s),
    "2-bit book": (2, lambda p, s, book: book[fields(p[..., :16], 2, 4).int()] * s),
    "3 bits": (3, lambda p, s, book: ((fields(p[..., :16], 2, 4) | (p & 1) << 2).to(s.dtype) - 4) * s),
    "3-bit book": (3, lambda p, s, book: book[fields(p[..., :32], 3, 2).int()] * s),
    "4 bits": (4, lambda p, s, book: (fields(p[..., :32], 4, 2).to(s.dtype) - 8) * s),
    "4 bits, signed": (4, lambda p, s, book: signed_nibbles(p).to(s.dtype) * s),
    "4 bits, scaled apart": (4, lambda p, s, book: torch.cat([(p[..., :32] & 15) * s, (p[..., :32] >> 4) + s], -1)),
    "4-bit book": (4, lambda p, s, book: book[fields(p[..., :32], 4, 2).int()] * s),
    "4-bit book, from its end": (4, lambda p, s, book: book[signed_nibbles(p).int()]),
    "4-bit book, scaled by column": (4, lambda p, s, book: book[(p >> 4).int()] * book[:64]),
    "6 bits": (6, lambda p, s, book: (six_bits(p).to(s.dtype) - 32) * s),
    "6-bit book": (6, lambda p, s, book: book[six_bits(p).int()] * s),
    "8-bit book": (8, lambda p, s, book: book[p.int()] * s),
}


def decoding(name, dtype, is_transposed=True):
    """Returns a kernel that multiplies by a format's weights, the tensors that hold them, and the right operand."""
    decode = FORMATS[name][1]

    @pypto.jit
    def kernel(x: Tensor, packed: Tensor, scale: Tensor, book: Tensor, out: Tensor):
        out[:] = pypto.matmul(x, decode(packed, scale, book).flatten(1), DT_FP32, b_trans=is_transposed)

    torch.manual_seed(0)
    packed, scale = torch.randint(256, (OUTPUTS, 19, 64), dtype=torch.uint8), torch.randn(OUTPUTS, 19, 1)
    stored = packed, scale.to(dtype), torch.randn(256).to(dtype)
    matrix = decode(*stored).flatten(1).float()
    return kernel, stored, matrix.T if is_transposed else matrix


def assert_decodes(name, dtype, rows, is_transposed=True):
    kernel, stored, matrix = decoding(name, dtype, is_transposed)
    # Every fifth weight, which comes to each place in a group.
    picks, expected = torch.eye(len(matrix), dtype=dtype)[::5].contiguous(), matrix[::5]
    out = torch.empty(expected.shape)
    for top in [*range(0, len(picks) - rows, rows), len(picks) - rows]:
        kernel(picks[top : top + rows], *stored, out[top : top + rows])
    assert torch.equal(out, expected)


def use_processor(name, monkeypatch):
    if name and not NAMED[name].features <= host().features:
        pytest.skip(f"this processor cannot run {name} code")
    monkeypatch.setenv("PYPTO_BACKEND", "cpu")
    monkeypatch.setenv("PYPTO_CPU", name)


@pytest.mark.parametrize(
    ("cpu", "dtype"),
    [("", torch.bfloat16), ("avx512", torch.float16), ("avx2", torch.bfloat16), ("x86-64", torch.float32)],
)
@pytest.mark.parametrize("name", FORMATS)
def test_a_code_gives_the_weight_that_the_kernel_computes(name, cpu, dtype, monkeypatch):
    use_processor(cpu, monkeypatch)
    assert_decodes(name, dtype, 1)


@pytest.mark.parametrize(("rows", "is_transposed"), [(4, True), (24, True), (2, False), (12, False)])
@pytest.mark.parametrize("name", ["3 bits", "4-bit book"])
def test_codes_are_looked_up_for_any_rows_and_layout(name, rows, is_transposed):
    assert_decodes(name, torch.bfloat16, rows, is_transposed)


@pytest.mark.parametrize("name", ["2-bit book", "3-bit book", "4-bit book"])
def test_codes_are_looked_up_on_arm(name):
    emulation.require_tools()
    kernel, stored, matrix = decoding(name, torch.float32)
    emulation.call(kernel, x := torch.randn(1, len(matrix)), *stored, out := torch.empty(1, OUTPUTS), cpu="aarch64")
    torch.testing.assert_close(out, x @ matrix, rtol=1e-4, atol=1e-4)


def scheduled(name, cpu):
    kernel, stored, matrix = decoding(name, torch.float32)
    kernel(*(arguments := (torch.zeros(1, len(matrix)), *stored, torch.empty(1, OUTPUTS))))
    return schedule_for(NAMED[cpu], pypto.get_last_function().kernel.program, disjoint(len(arguments)))


@pytest.mark.parametrize("name", FORMATS)
def test_the_pass_finds_the_code_and_nothing_is_stored(name):
    (group,) = scheduled(name, "avx2").groups
    lookups = [x for x in terms.subterms(group.head) if isinstance(x, terms.TableLookup)]
    assert {x.index.high - x.index.low + 1 for x in lookups} == {1 << FORMATS[name][0]}


@pytest.mark.parametrize(
    ("name", "cpu", "instruction", "is_used"),
    [
        ("4 bits", "avx512", "vpermd|vpermps", True),
        ("4 bits", "avx2", "vpermd|vpermps", False),
        ("2 bits", "avx2", "vpermd|vpermps", True),
        ("4-bit book", "avx2", "vblendvps", True),
        ("6-bit book", "avx512", "vperm[it]2", True),
        ("4-bit book", "aarch64", "tbl", True),
    ],
)
def test_a_table_is_permuted_where_that_costs_less(name, cpu, instruction, is_used):
    text = machine_code.assembly(kernels.generate(scheduled(name, cpu), NAMED[cpu]))
    assert bool(re.search(instruction, text)) == is_used


@pytest.mark.parametrize("cpu", ["", "avx2"])
@pytest.mark.parametrize("dtype", [pypto.DT_INT4, pypto.DT_FP4_E2M1, pypto.DT_FP8E4M3], ids=str)
def test_a_narrow_dtype_is_a_code(dtype, cpu, monkeypatch):
    @pypto.jit
    def kernel(x: Tensor, codes: Tensor([STATIC, STATIC], dtype), scale: Tensor, out: Tensor):
        out[:] = pypto.matmul(x, pypto.cast(codes, DT_FP32) * scale, DT_FP32, b_trans=True)

    use_processor(cpu, monkeypatch)
    codes = torch.randint(256, (OUTPUTS, DEPTH * dtype.bits // 8), dtype=torch.uint8) & (
        0xFF if dtype.bits == 4 else 0xBF
    )
    if dtype.bits == 8:
        values = (codes := codes.view(torch.float8_e4m3fn)).float()
    else:
        halves = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        book = (torch.arange(16) ^ 8) - 8.0 if dtype is pypto.DT_INT4 else torch.cat([halves, -halves])
        values = book[torch.stack([codes & 15, codes >> 4], -1).flatten(1).int()]
    kernel(
        torch.eye(DEPTH)[::18].contiguous(), codes, scale := torch.randn(OUTPUTS, 1), out := torch.empty(16, OUTPUTS)
    )
    assert torch.equal(out, (values * scale).T[::18])


def test_a_code_past_the_end_of_its_book_raises():
    kernel, (packed, scale, book), matrix = decoding("4-bit book", torch.float32)
    with pytest.raises(IndexError, match="out of range"):
        kernel(torch.zeros(1, len(matrix)), packed, scale, book[:15], torch.empty(1, OUTPUTS))


@pytest.mark.parametrize(("stride", "padding", "dilation", "side"), [(1, 1, 1, 19), (2, 1, 1, 40), (1, 0, 2, 16)])
def test_a_convolution_to_few_channels_stores_no_windows(stride, padding, dilation, side):
    @pypto.jit
    def kernel(x: Tensor, weight: Tensor, out: Tensor):
        out[:] = pypto.conv(x, weight, DT_FP32, [stride] * 2, [padding] * 4, [dilation] * 2)

    x, weight = (torch.randint(-4, 5, shape).float() for shape in [(2, 33, side, side), (13, 33, 3, 3)])
    expected = F.conv2d(x, weight, None, stride, padding, dilation)
    kernel(x, weight, out := torch.empty_like(expected))
    assert torch.equal(out, expected) and "stores" not in kernel.explain(x, weight, out)


def by_shifts(packed):
    words = packed.int().view(len(packed), -1, 16)
    return words & 15, words >> 4


def by_division(packed):
    values = packed.float().view(len(packed), -1, 16)
    high = (values / 16).floor()
    return values - high * 16, high


@pytest.mark.parametrize("nibbles", [by_shifts, by_division])
def test_a_product_for_each_nibble_stores_nothing_that_they_share(nibbles):
    def compute(x, packed, scale):
        low, high = (((codes.float() - 8) * scale).flatten(1) for codes in nibbles(packed))
        return x[:, :512] @ low.T + x[:, 512:] @ high.T

    @pypto.jit
    def kernel(x: Tensor, packed: Tensor, scale: Tensor, out: Tensor):
        out[:] = compute(x, packed, scale)

    x, scale = (torch.randint(-3, 4, shape).float() for shape in ((2, 1024), (600, 32, 1)))
    kernel(x, packed := torch.randint(256, (600, 512), dtype=torch.uint8), scale, out := torch.empty(2, 600))
    assert torch.equal(out, compute(x, packed, scale))
    assert not re.search(r"stores .*\[600, ", kernel.explain(x, packed, scale, out))
