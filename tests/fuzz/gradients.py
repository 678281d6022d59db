"""Compares derived gradients with finite differences: `python -m tests.fuzz.gradients [count] [first] [order]`.

The programs are those of `programs`, with FP64 for every float format, on real numbers. A derivative of higher
order is a random mix of reverse and forward mode, and is compared with differences of the one before it.
"""

import contextlib
import os
import random
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import torch

import pypto
from pypto.gradients import keeping, preparation, row_blocks
from pypto.passes import pipeline
from tests.fuzz import programs

FLOATS = ("DT_FP32", "DT_BF16", "DT_FP16")
STEP = 1e-6


@contextlib.contextmanager
def shrunk():
    """Derives small programs as large ones are: in blocks, with histories, and with tapes of just the valid rows."""
    blocks = preparation.BLOCKS._replace(bytes=16, least_rows=2, most_rows=3, row_multiple=1)
    with (
        mock.patch.object(preparation, "BLOCKS", blocks),
        mock.patch.object(row_blocks, "BLOCK", 8),
        mock.patch.multiple(keeping, HISTORY_COST=0, SMALL_TAPE=50, TALL=1),
    ):
        yield


def check(seed, order=1):
    """Whether there was a slope to compare. There is none at a kink, or where no float reaches an output."""
    generator, rng = programs.generator_for(seed), random.Random(seed)
    kernel = pypto.differentiable(programs.kernel_of(generator, seed, dict.fromkeys(FLOATS, pypto.DT_DOUBLE)))
    torch.manual_seed(seed)
    start = [x.contiguous() for x in programs.arguments(generator.parameters, seed)]
    start = [torch.randn(x.shape, dtype=torch.float64) * 3 if x.is_floating_point() else x for x in start]
    weights = [torch.randn(x.shape, dtype=torch.float64) * x.is_floating_point() for x in start]
    is_passed_twice = rng.random() < 0.15
    moves = {n: torch.randn_like(x) for n, x in enumerate(start) if x.is_floating_point() and rng.random() < 0.8}

    def loss(distance):
        tensors = [(x + distance * moves[n] if n in moves else x).clone() for n, x in enumerate(start)]
        tensors[1] = tensors[0] if is_passed_twice else tensors[1]
        kernel(*tensors)
        return torch.cat([(x * weight).flatten() for x, weight in zip(tensors, weights, strict=True)])

    with shrunk() if seed % 2 else contextlib.nullcontext():
        *inner, outer = [in_reverse] if order == 1 else rng.choices([in_reverse, forwards], k=order)
        function = loss
        for mode in inner:  # the gradients that a backward pass is given then move too, and a third start at zero
            function = mode(lambda at, f=function: (y := f(at)) * (at + torch.arange(len(y)) % 3))
        here, right, left = (function(torch.tensor(at, dtype=torch.float64)).detach() for at in (0, STEP, -STEP))
        right, left = (right - here) / STEP, (here - left) / STEP
        scale = right.abs().sum() + 1
        if not here.isfinite().all() or not right.any() or not (right - left).abs().sum() <= 1e-4 * scale:
            return False
        at = torch.zeros((), dtype=torch.float64)
        is_batched = order > 1 and rng.random() < 0.5
        slope = (in_a_batch(function, outer) if is_batched else outer(function))(at).sum()
    assert abs(slope - (right + left).sum() / 2) < 1e-7 * scale, f"{slope} is not {right.sum()}"
    return True


def in_reverse(function):
    return lambda at: torch.func.grad(lambda at: function(at).sum())(at)[None]


def forwards(function):
    return lambda at: torch.func.jvp(function, (at,), (torch.ones_like(at),))[1]


def in_a_batch(function, mode):
    """A slope as the sum of three parts, which a batch of gradients or of tangents gives."""
    shares = torch.tensor([0.25, 1.25, -0.5], dtype=torch.float64)
    if mode is in_reverse:
        return torch.func.jacrev(lambda at: function(at).sum() * shares)
    return lambda at: torch.func.jacfwd(lambda at: function(at @ shares))(at.expand(3).clone())


def main(count=1000, first=0, order=1):
    warnings.simplefilter("ignore")
    pipeline.VERIFY_EACH_PASS = True
    failed, compared = [], 0
    with tempfile.TemporaryDirectory() as os.environ["PYPTO_CACHE_DIR"]:
        for seed in range(first, first + count):
            print(seed, end="\r", flush=True)
            try:
                compared += check(seed, order)
            except Exception:
                failed.append(seed)
                print(f"program {seed}:\n{programs.generator_for(seed).source()}\n{traceback.format_exc(limit=-3)}")
    print(f"{compared} of {count} programs agree, and {count - compared - len(failed)} have no slope; not {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
