"""When a second thread is woken. A stand-in for the pool counts the forks, and runs their slots one after another."""

import ctypes
import functools

import pytest
import torch

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.backends.cpu import compiler
from pypto.backends.cpu.runtime import process

jit = pypto.frontend.jit
Tokens = Tensor[[STATIC, DYNAMIC, STATIC]]
Work = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, Work, ctypes.c_void_p)


@pytest.fixture(scope="module")
def forks_of():
    forks, threads = [], torch.get_num_threads()

    @ParallelFor
    def parallel_for(first, end, _, work, record):
        forks.append(end)
        work(first, end, record)
        return 0

    def count(kernel, *arguments):
        forks.clear()
        kernel(*arguments)
        return len(forks)

    symbols = process.symbols() | {"torch_parallel_for": ctypes.cast(parallel_for, ctypes.c_void_p).value}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYPTO_BACKEND", "cpu")
        patch.setattr(process, "symbols", lambda: symbols)
        patch.setattr(compiler, "_linker", functools.cache(compiler.Linker))
        torch.set_num_threads(2)
        yield count
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("tokens", "width", "repeats_a_slot", "forks"), [(4000, 8, False, 0), (600, 2048, False, 1), (600, 2048, True, 0)]
)
def test_a_cache_update_is_inspected_only_if_that_costs_less_than_it_saves(
    forks_of, tokens, width, repeats_a_slot, forks
):
    @jit
    def update(cache: Tokens, new: Tokens, slots: Tensor[[DYNAMIC]]):
        for t in pypto.loop(slots.shape[0]):
            cache[0:, slots[t] :, 0:] = new[:, t : t + 1, :]

    torch.manual_seed(0)
    new, slots = torch.randn(2, tokens, width), torch.randperm(tokens)
    slots[-1] = slots[0 if repeats_a_slot else -1]
    cache, expected = torch.zeros_like(new), torch.zeros_like(new)
    expected[:, slots[:-1]] = new[:, :-1]
    expected[:, slots[-1]] = new[:, -1]
    assert forks_of(update, cache, new, slots) == forks
    assert torch.equal(cache, expected)


def test_a_large_tile_forks_by_its_valid_part(forks_of):
    @jit
    def count_up(x: Tensor, widths: Tensor):
        for i in pypto.loop(widths.shape[0]):
            x[0:, 0:] = pypto.view(x, x.shape, [0, 0], valid_shape=[4, widths[i]]) + 1.0

    x = torch.zeros(4, 1 << 16)
    assert forks_of(count_up, x, torch.tensor([3, 8, 1 << 16, 0, 5])) == 1
    assert x[3, :10].tolist() == [4, 4, 4, 3, 3, 2, 2, 2, 1, 1]


def test_a_ragged_nest_forks_by_the_trips_that_it_will_make(forks_of):
    @jit
    def count_up(x: Tensor, trips: Tensor):
        for i in pypto.loop(4):
            if trips[i] != 777_777:
                for _ in pypto.loop(trips[i]):
                    x[i:, :] = x[i : i + 1, :] + 1.0

    for trips, forks in (([1, 2, 0, 3], 0), ([1, -(2**63), 777_777, 3], 0), ([1, 2, 50_000, 3], 1)):
        x = torch.zeros(4, 16)
        assert forks_of(count_up, x, torch.tensor(trips)) == forks
        assert x[:, 0].tolist() == [max(each, 0) % 777_777 for each in trips]
