"""Compares compiled code with the interpreter on random kernels: `python -m tests.fuzz.programs [count] [first]`.

Arguments end against a page that cannot be touched, and every loop and operation that may use threads does. Each
program then runs again with all such work in reversed and in shuffled order.
`PYPTO_BACKEND=triton TRITON_INTERPRET=1` tests the GPU backend instead, with each grid's programs shuffled.
So does running this module under `python -m tools.simulated_gpu`.
"""

import contextlib
import ctypes
import faulthandler
import linecache
import mmap
import os
import random
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import torch

import pypto
from pypto.passes import pipeline
from tests.fuzz import orders
from tests.fuzz.generator import TABLE, Generator
from tests.fuzz.near_misses import NearMisses
from tests.fuzz.truncation import truncated_remainder, truncating

TORCH_DTYPES = {
    "DT_FP32": torch.float32,
    "DT_BF16": torch.bfloat16,
    "DT_FP16": torch.float16,
    "DT_INT32": torch.int32,
    "DT_INT8": torch.int8,
}
_protect = ctypes.CDLL(None).mprotect


def fenced(values, at_start):
    """A copy of `values` that starts or ends where its mapping does."""
    pages = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for fence in (0, mmap.PAGESIZE + pages):
        assert _protect(ctypes.c_void_p(memory.data_ptr() + fence), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (0 if at_start else pages - values.nbytes)
    return memory[start : start + values.nbytes].view(values.dtype).view(values.shape).copy_(values)


def strided(values, rng):
    """The same values, with gaps between them or with their axes in another order."""
    order = rng.sample(range(values.dim()), values.dim()) if rng.random() < 0.4 else range(values.dim())
    strides, size = [0] * values.dim(), rng.choice([1, 1, 1, 2])
    for axis in reversed(order):
        strides[axis], size = size, size * values.shape[axis] + rng.choice([0, 0, 3])
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(values.shape, strides, strict=True))
    memory = fenced(torch.full([span], 77, dtype=values.dtype), rng.random() < 0.3)
    return memory.as_strided(values.shape, strides).copy_(values)


def arguments(parameters, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def filled(shape, dtype):
        return fenced(torch.randint(-4, 5, shape, generator=generator).to(TORCH_DTYPES[dtype]), rng.random() < 0.3)

    tensors = [filled(each.shape, each.dtype) for each in parameters]
    sharing, (rows, columns) = rng.random(), parameters[0].shape
    if sharing < 0.15:
        tensors[1] = tensors[0]
    elif sharing < 0.25:
        both = filled((rows + 3, columns), parameters[0].dtype)
        tensors[:2] = both[:rows], both[3:]
    elif seed % 5 == 4 and sharing < 0.45:
        both = filled((rows, 2 * columns), parameters[0].dtype)
        start = rng.choice([columns, columns, 1])
        halves = both[:, :columns], both.narrow(1, start, columns)
        tensors[:2] = (both[:, ::2], both[:, 1::2]) if sharing < 0.3 else halves
    elif seed % 5 == 4:
        tensors = [strided(each, rng) if rng.random() < 0.7 and each.numel() else each for each in tensors]
    distinct = rng.random() < 0.6
    table = rng.sample(range(TABLE), TABLE) if distinct else [rng.randint(-1, 6) for _ in range(TABLE)]
    return [*tensors, fenced(torch.tensor(table, dtype=torch.int32), at_start=False)]


@contextlib.contextmanager
def varied_launches(seed, largest):
    """Programs this small would each be one launch of one Triton program, with all its tiles whole in registers."""
    from pypto.backends.triton import compiler, plan, residency, runs, segments, sweeps, tiling, turning

    wide, heavy = [(1, 1), (1, 1 << 40), (1, 1 << 40), (1 << 14, 1 << 18)][seed // 2 % 4]
    elements, chunk = [(32, 4), (2048, 2048), (256, 16)][seed % 3]
    narrow = {} if seed % 7 > 1 else dict.fromkeys(["WIDEST", "WIDEST_BESIDE_MATMULS", "STREAMED_LANES"], 64)
    changes = [
        (plan, {"WIDE": wide, "HEAVY": heavy}),
        (residency, {"ELEMENTS": elements, **narrow}),
        (sweeps, {"CHUNK": chunk}),
        (runs, {"MAX_STAGES": 200 if seed % 11 else 0}),
        *[(compiler, {"MAX_GRID": 5})] * (seed % 5 < 3),
    ]
    if seed % 13 < 5:  # so that rows are cut into segments, of blocks that are small beside the `largest` argument
        block = max(tiling.power_of_two(largest) // 128, 8)
        changes += [
            (tiling, {"ELEMENTS": block, "STREAMED_ELEMENTS": block, "TRANSPOSED_ROWS": 2}),
            (segments, {"MIN_STEPS": 2, "PROGRAMS": 12, "FULL_GRID": 12}),
            (turning, {"MIN_ROWS": 2, "MIN_ELEMENTS": 2}),
        ]
    with contextlib.ExitStack() as stack:
        for module, values in changes:
            stack.enter_context(mock.patch.multiple(module, **values))
        yield


def shuffled_grids():
    """Triton's interpreter runs the programs of a grid one by one, so their order shows a race."""
    from triton.runtime.interpreter import interpreter_builder as builder

    rng, order, set_position = random.Random(0), [], builder.set_grid_idx

    def shuffled(x, y, z):
        if x == 0:
            order[:] = rng.sample(range(builder.grid_dim[0]), builder.grid_dim[0])
        set_position(order[x], y, z)

    return mock.patch.object(builder, "set_grid_idx", shuffled)


def kernel_of(generator, name, redefined=()):
    source, filename = truncating(generator.source()), f"<program {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {name: getattr(pypto, name) for name in ("Tensor", "STATIC", "DYNAMIC", *TORCH_DTYPES)}
    namespace.update(redefined, pypto=pypto, truncated_remainder=truncated_remainder)
    exec(compile(source, filename, "exec"), namespace)
    return pypto.frontend.jit(namespace["kernel"])


def generator_for(seed, choices=None):
    return (NearMisses if seed % 2 else Generator)(choices or random.Random(seed))


class Mismatch(AssertionError):
    pass


def compare(kernel, fresh_arguments, compiler, dealer=None, ways=(*orders.ORDERS, None)):
    os.environ["PYPTO_BACKEND"] = "interpreter"
    expected = fresh_arguments()
    if len({each.untyped_storage().data_ptr() for each in expected}) == len(expected):
        expected = [each.contiguous() for each in expected]  # so that the oracle owes nothing to strides
    kernel(*expected)
    os.environ["PYPTO_BACKEND"] = compiler
    for order in ways if dealer and compiler == "cpu" else [None]:
        if dealer:
            dealer.choose(order)
        kernel(*(results := fresh_arguments()))
        try:
            torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)
        except AssertionError as error:
            raise Mismatch(f"in {order} order: {error}" if order else error) from None


def check(seed, compiler, choices=None, dealer=None):
    """The seed fills the arguments, and writes the program too unless `choices` does."""
    generator = generator_for(seed, choices)
    largest = max(each.numel() for each in arguments(generator.parameters, seed)) if compiler == "triton" else 0
    with varied_launches(seed, largest) if compiler == "triton" else contextlib.nullcontext():
        compare(kernel_of(generator, seed), lambda: arguments(generator.parameters, seed), compiler, dealer)


def main(count=5000, first=0):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(3)
    pipeline.VERIFY_EACH_PASS = True
    compiler, failed = os.environ.get("PYPTO_BACKEND") or "cpu", []
    grids = shuffled_grids() if compiler == "triton" else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as os.environ["PYPTO_CACHE_DIR"], orders.dealing() as dealer, grids:
        for seed in range(first, first + count):
            print(seed, end="\r", flush=True)
            try:
                check(seed, compiler, dealer=dealer)
            except Exception:
                failed.append(seed)
                print(f"program {seed}:\n{generator_for(seed).source()}\n{traceback.format_exc(limit=-3)}")
    print(f"{count - len(failed)} of {count} programs agree" + (f"; not {failed}" if failed else ""))
    print(f"{dealer.reordered_loops // len(orders.ORDERS)} runs of parallel loops were reordered")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
