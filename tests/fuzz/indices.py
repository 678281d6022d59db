"""Random keys, read and written in a kernel and in torch. `python -m tests.fuzz.indices COUNT [FIRST]`."""

import random
import sys
import warnings
from typing import NamedTuple

import torch

import pypto

KEYS = 4  # in each kernel
SHAPES = [(7,), (5, 6), (1, 19), (4, 3, 5), (3, 1, 4), (2, 3, 4, 3)]


class Argument(NamedTuple):
    """Stands in a key or a write for a tensor that the kernel is passed."""

    tensor: torch.Tensor


def some_slice(rng, extent, is_dynamic):
    """A slice without a step stays inside, since there PyPTO's meaning is not torch's."""
    while True:
        step = rng.choice([None, None, 1, 2, 3, 8])
        reach = 3 if step and step > 1 else 0
        front = 0 if is_dynamic else 2
        start, stop = (rng.choice([None, rng.randint(-extent - front, extent + reach)]) for _ in range(2))
        if range(extent)[start:stop:step]:
            return slice(start, stop, step)


def some_key(rng, shape, dynamic):
    common = [rng.randint(1, 3) for _ in range(rng.randint(1, 2))]  # what the index tensors broadcast to
    parts = []
    for axis, extent in enumerate(shape):
        kind = rng.choice(["int", "all", "slice", "slice", "tensor", "tensor", "list"])
        if kind == "int":
            parts.append(rng.randrange(-extent, extent))
        elif kind in ("all", "slice"):
            parts.append(slice(None) if kind == "all" else some_slice(rng, extent, axis in dynamic))
        else:
            size = [rng.choice([each, each, 1]) for each in common[rng.randrange(len(common)) :]]
            places = torch.randint(-extent, extent, size, dtype=rng.choice([torch.int32, torch.int64]))
            parts.append(Argument(places) if kind == "tensor" else places.tolist())
    if rng.random() < 0.5:
        first = rng.randint(0, len(parts))
        parts[first : rng.choice([first, first + 1, len(parts)])] = [...]
    return with_new_axes(rng, parts)


def some_mask_key(rng, shape):
    first = rng.randrange(len(shape))
    mask = Argument(torch.rand(shape[first : rng.randint(first + 1, len(shape))]) < 0.5)
    before = [rng.choice([slice(None), slice(None, None, 2), extent - 1]) for extent in shape[:first]]
    return with_new_axes(rng, [*before, mask])


def with_new_axes(rng, parts):
    while rng.random() < 0.3:
        parts.insert(rng.randint(0, len(parts)), None)
    return tuple(parts)


def filled_in(thing, tensor_of):
    if isinstance(thing, Argument):
        return tensor_of(thing)
    return tuple(filled_in(part, tensor_of) for part in thing) if isinstance(thing, tuple) else thing


def for_torch(thing):
    return filled_in(thing, lambda argument: argument.tensor)


def is_readable(key, shape, dynamic):
    """Whether the key selects a tile: it has an axis, and the same shape when the dynamic axes are longer."""
    size = torch.empty(shape)[for_torch(key)].shape
    parts = [part for part in key if part is not None]
    if ... in parts:
        gap = parts.index(...)
        parts[gap : gap + 1] = [slice(None)] * (len(shape) - len(parts) + 1)

    def is_fixed(part, extent):
        start, stop = part.start or 0, extent if part.stop is None else part.stop
        return (start < 0) == (part.stop is None or stop < 0) and stop <= extent

    parts += [slice(None)] * (len(shape) - len(parts))
    return bool(size) and all(is_fixed(parts[x], shape[x]) for x in dynamic if isinstance(parts[x], slice))


def is_pyptos(key):
    return all(part is ... or isinstance(part, int) or getattr(part, "step", 2) in (None, 1) for part in key)


def some_value(rng, key, shape):
    size = list(torch.empty(shape)[for_torch(key)].shape)
    is_move = all(part == slice(None) for part in key)
    if not size or is_move or rng.random() < 0.3:
        return rng.choice([-3, 2.5, True])
    dropped = rng.choice([0, rng.randrange(len(size))])
    # A value with an axis for each slice of a plain key is not broadcast.
    size = size if is_pyptos(key) and not dropped else [rng.choice([each, each, 1]) for each in size[dropped:]]
    return Argument(torch.randint(100, 999, size).float())


def some_statements(rng, shape, dynamic):
    """(operator, key, value)"""
    for _ in range(KEYS):
        if rng.random() < 0.15:
            yield "=", some_mask_key(rng, shape), rng.choice([-7.0, Argument(torch.tensor([8.0]))])
            continue
        key = some_key(rng, shape, dynamic)
        value = some_value(rng, key, shape)
        yield rng.choice(["read", "read", "=", "+="]) if is_readable(key, shape, dynamic) else "=", key, value


def carry_out(statements, x, tensor_of):
    reads = []
    for operator, key, value in statements:
        key, value = filled_in(key, tensor_of), filled_in(value, tensor_of)
        if operator == "read":
            reads.append(x[key] * 1.0)
        elif operator == "=":
            x[key] = value
        else:
            x[key] += value
    return reads


def check(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape, place = rng.choice(SHAPES), rng.choice(["local", "static", "dynamic"])
    dynamic = [axis for axis in range(len(shape)) if place == "dynamic" and rng.random() < 0.6]
    statements = list(some_statements(rng, shape, dynamic))
    arguments = [x for _, key, value in statements for x in (*key, value) if isinstance(x, Argument)]
    x = torch.randint(-99, 99, shape).float()
    expected = x.clone()
    reads = carry_out(statements, expected, lambda argument: argument.tensor)
    outputs = [torch.full_like(each, torch.nan) for each in reads]

    given = [x, *(each.tensor for each in arguments), *outputs]
    tensors = [pypto.from_torch(each, dynamic_axis=dynamic if each is x else None) for each in given]
    passed = {id(argument): tensor for argument, tensor in zip(arguments, tensors[1:], strict=False)}
    with pypto.function(f"indices_{seed}", *tensors):
        target = tensors[0] + 0.0 if place == "local" else tensors[0]
        results = carry_out(statements, target, lambda argument: passed[id(argument)])
        for output, result, want in zip(tensors[1 + len(arguments) :], results, reads, strict=True):
            assert result.shape == list(want.shape), (seed, place, shape, statements)
            output[:] = result
        tensors[0][:] = target
    pypto.runtime._device_run_once_data_from_host(*tensors)
    for got, want in zip([x, *outputs], [expected, *reads], strict=True):
        assert torch.equal(got, want), (seed, place, shape, dynamic, statements, got, want)


def main(count, first=0):
    warnings.simplefilter("error", pypto.error.PyptoWarning)
    for seed in range(first, first + count):
        check(seed)
    print(f"{count} of {count} kernels agree with torch")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
