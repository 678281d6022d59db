"""Compares tables of operations with reference formulas. A whole table runs as one jit kernel."""

import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

import pypto

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [torch.float32, torch.float64, *HALVES]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
INTS = [*SIGNED, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
# Torch can do little but store the wider unsigned types.
NUMBERS = [*FLOATS, *SIGNED, torch.uint8]
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Ranks 1 to 4, with rows on either side of 8 and 16 lanes.
SHAPES = [(1,), (33,), (3, 7), (9, 16), (2, 3, 17), (2, 1, 3, 8)]

UNWRITTEN = 0x5A


class Case(NamedTuple):
    compute: Callable  # on pypto tensors
    reference: Callable  # on the valid corners of the torch tensors
    ulps: float = 0


def kernel_of(body, count, dtypes=()):
    """A jit kernel of `count` tensors. `dtypes` annotates the first, for the formats that torch lacks."""

    def kernel(*tensors):
        body(*tensors)

    annotations = [pypto.Tensor([], dtype) for dtype in (*dtypes, *[None] * (count - len(dtypes)))]
    kernel.__signature__ = inspect.Signature(
        inspect.Parameter(f"t{number}", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
        for number, annotation in enumerate(annotations)
    )
    return pypto.frontend.jit(kernel)


def run(body, *tensors, dtypes=()):
    kernel_of(body, len(tensors), dtypes)(*tensors)


def check(cases, *inputs, corners=(), dtypes=()):
    """Checks the shape, dtype, values and valid shape of each case, given as a `Case` or a plain tuple.

    Each of `corners` is a valid shape for every input. The kernel reads it at run time, and finds poison outside it.
    """
    cases = {name: Case(*case) for name, case in cases.items()}
    whole = [case.reference(*inputs) for case in cases.values()]

    def body(*tensors):
        operands, extents, outputs = tensors[: len(inputs)], tensors[len(inputs)], tensors[len(inputs) + 1 :]
        if corners:
            operands = [narrowed(operand, extents, row) for row, operand in enumerate(operands)]
        for name, out in zip(cases, outputs, strict=True):
            result = cases[name].compute(*operands)
            assert (name, result.shape, result.dtype) == (name, out.shape, out.dtype)
            out[:] = result

    kernel, faults = kernel_of(body, len(inputs) + 1 + len(cases), dtypes), []
    for corner in [[tensor.shape for tensor in inputs], *corners]:
        valid = [tensor[box(extents)] for tensor, extents in zip(inputs, corner, strict=True)]
        given = [framed(part, poison(tensor)) for part, tensor in zip(valid, inputs, strict=True)]
        outputs = [blank(each.shape, each.dtype) for each in whole]
        kernel(*given, torch.tensor([[*each, 0, 0, 0][:4] for each in corner] or [[0]]).int(), *outputs)
        for (name, case), out in zip(cases.items(), outputs, strict=True):
            if fault := difference(out, framed(case.reference(*valid), blank(out.shape, out.dtype)), case.ulps):
                faults.append(f"{name}, valid on {[list(each) for each in corner]}: {fault}")
    assert not faults, "\n".join(faults)


def narrowed(tensor, extents, row):
    valid = [extents[row, axis] for axis in range(tensor.dim)]
    return pypto.view(tensor, tensor.shape, [0] * tensor.dim, valid_shape=valid)


def box(extents):
    return tuple(map(slice, extents))


def framed(values, frame):
    bits(frame)[box(values.shape)] = bits(values)
    return frame


def bits(tensor):
    return tensor.view(BITS[tensor.itemsize])


def blank(shape, dtype):
    return torch.full((*shape, dtype.itemsize), UNWRITTEN, dtype=torch.uint8).view(dtype).reshape(shape)


def poison(tensor):
    """NaN, or an integer that would win a maximum and is no index."""
    value = math.nan if tensor.is_floating_point() else tensor.dtype is torch.bool or torch.iinfo(tensor.dtype).max
    return torch.tensor(value, dtype=tensor.dtype).expand(tensor.shape).clone()


def difference(actual, expected, ulps=0):
    """Describes the first mismatch. With no tolerance, floats must agree in all but the bits of a NaN."""
    agree = bits(actual) == bits(expected)
    if actual.is_floating_point():
        got, want, info = actual.double(), expected.double(), torch.finfo(actual.dtype)
        agree |= got.isnan() & want.isnan()
        if ulps:
            step = info.eps * torch.exp2(want.abs().clamp(info.tiny).frexp().exponent.double() - 1)
            agree |= want.isfinite() & ((got - want).abs() <= ulps * step)
    if agree.all():
        return ""
    at = tuple((~agree).nonzero()[0].tolist())
    return f"{int((~agree).sum())} wrong, first at {list(at)}: {actual[at].item()} for {expected[at].item()}"


def in_double(formula):
    """A reference that is worked out in FP64 and rounded to the first operand's dtype."""
    return lambda *operands: formula(*(each.double() for each in operands)).to(operands[0].dtype)


def in_single(formula):
    """A reference for 16-bit floats that is worked out in FP32, and for other dtypes in their own."""
    return lambda *xs: formula(*(x.float() if x.dtype in HALVES else x for x in xs)).to(xs[0].dtype)


def in_python(formula, dtype=None):
    """A reference that is worked out on Python's integers, and wrapped into `dtype` or the first operand's."""

    def reference(*operands):
        values = np.frompyfunc(formula, len(operands), 1)(*(each.numpy().astype(object) for each in operands))
        return wrapped(values, dtype or operands[0].dtype)

    return reference


def wrapped(integers, dtype):
    low_bits = (np.asarray(integers, object) % 2**64).astype(np.uint64)
    return torch.from_numpy(low_bits.astype(torch.empty(0, dtype=dtype).numpy().dtype))


def sample(shape, dtype=torch.float32, seed=0):
    """Small numbers with many ties. The floats are quarters, so their sums are exact in any order."""
    whole = torch.randint(-12, 13, shape, generator=torch.Generator().manual_seed(seed))
    return whole > 0 if dtype is torch.bool else (whole / 4 if dtype.is_floating_point else whole).to(dtype)


def noise(shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(dtype)


def indices(shape, limit, dtype=torch.int32, seed=0):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def special_values(dtype):
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return wrapped([0, 1, 2, 3, 4, 7, 9, 15, 25, 63, 64, -1, -2, -4, -9, -35, low or 5, low + 1, high], dtype)
    info = torch.finfo(dtype)
    magnitudes = [0, info.tiny * info.eps, info.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 4, 9, 300, info.max, math.inf]
    return torch.tensor([*magnitudes, *(-float(x) for x in magnitudes), math.nan], dtype=dtype)


def every_value(dtype):
    return torch.arange(1 << 8 * dtype.itemsize).to(BITS[dtype.itemsize]).view(dtype)


def hard_values(dtype):
    """All the values of a narrow dtype, and the special ones and a spread of the rest for a wide one."""
    if dtype.itemsize <= 2:
        return every_value(dtype)
    scale = 2.0 ** (sample((200,)).double() * 3) if dtype.is_floating_point else 1e9
    spread = noise((200,), torch.float64) * scale
    return torch.cat([special_values(dtype), (spread if dtype.is_floating_point else spread.long()).to(dtype)])
