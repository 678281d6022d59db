"""Runs a function of pypto tensors as a jit kernel on torch tensors."""

import pytest
import torch

import pypto
from pypto.runtime.dtypes import dtype_from

UNWRITTEN = 99
TYPE_ERROR, VALUE_ERROR, RUNTIME_ERROR = 0xF00001, 0xF00002, 0xF00003


def launcher(compute, dtypes=()):
    """A function from torch inputs and outputs to the outputs, which compiles once for each set of types.

    `dtypes` annotates the first inputs, for the formats that torch lacks.
    """
    first, second = (pypto.Tensor([], dtype) for dtype in (*dtypes, None, None)[:2])
    other = pypto.Tensor()

    @pypto.frontend.jit
    def kernel(a: first, b: second, c: other, d: other, e: other, f: other, x: other, y: other, z: other, count):
        results = compute(*[a, b, c, d, e, f][:count])
        for result, out in zip(results if isinstance(results, tuple) else [results], [x, y, z], strict=False):
            assert result.shape == out.shape
            out[:] = result

    def padded(tensors, count):
        return [*tensors, *(torch.zeros(1) for _ in range(count - len(tensors)))]

    def launch(inputs, *outputs):
        kernel(*padded(inputs, 6), *padded(outputs, 3), len(inputs))
        return outputs[0] if len(outputs) == 1 else outputs

    return launch


def blank(shape, dtype=torch.float32):
    return torch.full(tuple(shape), UNWRITTEN, dtype=dtype)


def like(expected):
    return blank(expected.shape, expected.dtype)


def corner(extents):
    return tuple(map(slice, extents))


def poisoned(tensor, valid):
    """`tensor` with NaN, or for integers the largest value, outside the valid corner."""
    result = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)
    result[corner(valid)] = tensor[corner(valid)]
    return result


def written(values, shape):
    """What a blank output holds after `values` were stored in its corner."""
    result = blank(shape, values.dtype)
    result[corner(values.shape)] = values
    return result


def narrowed(tensor, extents, row):
    """In a kernel: `tensor` with the valid shape found at run time in a row of `extents`."""
    valid = [extents[row, axis] for axis in range(tensor.dim)]
    return pypto.view(tensor, tensor.shape, [0] * tensor.dim, valid_shape=valid)


def extents_of(*shapes):
    return torch.tensor(shapes, dtype=torch.int32)


def random(shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(tuple(shape), generator=generator).to(dtype)
    return torch.randint(-128, 128, tuple(shape), generator=generator).to(dtype)


def declared(shape, dtype=torch.float32):
    """In a kernel: an operand whose contents do not matter."""
    return pypto.tensor(list(shape), dtype if isinstance(dtype, pypto.DataType) else dtype_from(dtype))


def assert_refused(compute, code, text):
    with pytest.raises(pypto.error.PyptoError, match=text) as caught:
        launcher(compute)([])
    assert caught.value.err_code == code
