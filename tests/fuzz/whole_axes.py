"""Random PyTorch programs on whole dynamic axes, against torch: `python -m tests.fuzz.whole_axes COUNT [FIRST]`.

One kernel is called with several sizes in turn, among them 1 and sizes that happen to be equal. Each call must give
torch's result, or raise where torch does. With `--compile` the programs run under `torch.compile` instead.
"""

import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.error import PyptoError
from pypto.passes import pipeline

WIDTHS = [2, 4, 6, 16, 40]
SIZES = [1, 2, 3, 4, 5, 7, 16, 33, 70, 140]
MAX_ELEMENTS = 1 << 20
with torch.random.fork_rng():
    torch.manual_seed(0)
    LAYERS = [nn.Sequential(nn.Linear(n, n), nn.Softsign()).double().requires_grad_(False) for n in WIDTHS]


def axis(x, number):
    return number % x.dim()


def sliced(x, dim, part):
    return x[(slice(None),) * axis(x, dim) + (part,)]


def shifted(y, dim):
    x = y.clone()
    x[(slice(None),) * axis(x, dim) + (slice(1, None),)] = sliced(y, dim, slice(None, -1))
    return x


def carried(x, y, loop):
    x = x * y
    for _ in loop(3):
        x = torch.tanh(x + y)
    return x


def split(x, y, dim):
    """Splits an axis by the first extent of `y`."""
    dim = axis(x, dim)
    return x.reshape(*x.shape[:dim], y.shape[0], -1, *x.shape[dim + 1 :])


def positions(x, dim):
    return x + torch.ones_like(x).cumsum(axis(x, dim)) / x.shape[axis(x, dim)]


def through_module(x):
    """Calls the module of this width, whose weights are hidden arguments."""
    layer = next((each for each in LAYERS if each[0].in_features == x.shape[-1]), LAYERS[0])
    return layer(x.double()).to(x.dtype)


def counted(x, dim):
    return torch.arange(x.shape[dim], device=x.device).to(x.dtype).view(-1, *[1] * (x.dim() - 1 - dim))


# Each takes two earlier values, two small numbers, and the function that makes a loop.
STEPS = [
    lambda x, y, i, j, loop: x + y,
    lambda x, y, i, j, loop: x * y,
    lambda x, y, i, j, loop: torch.where(x > 0.3, x, y),
    lambda x, y, i, j, loop: torch.tanh(x),
    lambda x, y, i, j, loop: torch.tanh(x @ y),
    lambda x, y, i, j, loop: torch.tanh(x @ y.mT),
    lambda x, y, i, j, loop: torch.tanh(x.mT @ y),
    lambda x, y, i, j, loop: F.scaled_dot_product_attention(x, y, y, is_causal=i % 2 == 0),
    lambda x, y, i, j, loop: torch.softmax(x @ y.mT, -1) @ y,
    lambda x, y, i, j, loop: x.transpose(axis(x, i), axis(x, j)),
    lambda x, y, i, j, loop: x.unsqueeze(axis(x, i)),
    lambda x, y, i, j, loop: x.flatten(min(axis(x, i), axis(x, j)), max(axis(x, i), axis(x, j))),
    lambda x, y, i, j, loop: x.reshape(-1, x.shape[-1]),
    lambda x, y, i, j, loop: x.reshape(y.shape),
    lambda x, y, i, j, loop: x.reshape(*x.shape[:-1], 2, -1),
    lambda x, y, i, j, loop: split(x, y, i),
    lambda x, y, i, j, loop: x.mean(axis(x, i), keepdim=j % 2 == 0 or x.dim() == 1),
    lambda x, y, i, j, loop: x.amax(axis(x, i), keepdim=True),
    lambda x, y, i, j, loop: x - x.mean(),
    lambda x, y, i, j, loop: F.softmax(x, axis(x, i)),
    lambda x, y, i, j, loop: F.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x, y, i, j, loop: torch.tanh(x.cumsum(axis(x, i))),
    lambda x, y, i, j, loop: torch.sort(x, axis(x, i)).values,
    lambda x, y, i, j, loop: torch.cat([x, y], axis(x, i)),
    lambda x, y, i, j, loop: torch.stack([x, y], axis(x, i)),
    lambda x, y, i, j, loop: sliced(torch.cat([x, x * 2], axis(x, i)), i, slice(1, None)),
    lambda x, y, i, j, loop: sliced(x, i, slice(None, None, 2)),
    lambda x, y, i, j, loop: sliced(x, i, slice(-1, None)),
    lambda x, y, i, j, loop: sliced(x.unsqueeze(-1), axis(x, i), -(j % 2)),
    lambda x, y, i, j, loop: x.flip(axis(x, i)),
    lambda x, y, i, j, loop: x.tril(j % 3 - 1),
    lambda x, y, i, j, loop: x.expand_as(y),
    lambda x, y, i, j, loop: F.pad(x, (i % 3, j % 2)),
    lambda x, y, i, j, loop: shifted(torch.cat([x, x * 2], axis(x, i)), i),
    lambda x, y, i, j, loop: carried(x, y, loop),
    lambda x, y, i, j, loop: positions(x, i),
    lambda x, y, i, j, loop: through_module(x),
    lambda x, y, i, j, loop: torch.where(counted(x, axis(x, i)) % 2 == 0, x, torch.full_like(x, 0.5)),
    lambda x, y, i, j, loop: torch.cat([torch.ones(x.shape, dtype=x.dtype, device=x.device), x], axis(x, i)),
    lambda x, y, i, j, loop: x * y.flatten()[-1].tanh() + y.max().sigmoid(),
    lambda x, y, i, j, loop: x + sliced(x, i, slice(0, 0)).sum(axis(x, i), keepdim=True),
    lambda x, y, i, j, loop: F.interpolate(x, scale_factor=2.0, mode=("nearest", "linear")[i % 2]),
    lambda x, y, i, j, loop: F.avg_pool1d(x, 3, 1 + i % 2, 1),
]


def run(steps, arguments, loop=range):
    values = list(arguments)
    for number, first, second, i, j in steps:
        values.append(STEPS[number](values[first], values[second], i, j, loop))
    return values


def arguments_for(seed, batch, length, other):
    width, generator = random.Random(seed).choice(WIDTHS), torch.Generator().manual_seed(seed)
    shapes = (batch, length, width), (batch, other, width), (length, width), (width, width)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def program(seed):
    """Returns steps that torch takes for two sets of sizes, which have nothing in common."""
    draw, steps = random.Random(seed), []
    examples = [arguments_for(seed, 3, 5, 7), arguments_for(seed, 2, 11, 13)]
    for _ in range(draw.randint(2, 9)):
        for _ in range(20):
            count = len(examples[0])
            first = count - 1 if steps and draw.random() < 0.7 else draw.randrange(count)
            step = draw.randrange(len(STEPS)), first, draw.randrange(count), draw.randrange(12), draw.randrange(12)
            try:
                results = [run([step], values)[-1] for values in examples]
            except (RuntimeError, IndexError):
                continue
            if all(0 < each.dim() <= 5 and each.numel() < 1 << 14 for each in results):
                steps.append(step)
                examples = [[*values, result] for values, result in zip(examples, results, strict=True)]
                break
    return steps


def check(seed, is_compiled=False):
    """Returns what is wrong with the program of this seed."""
    steps, draw, faults = program(seed), random.Random(seed), []
    batches = Tensor[[DYNAMIC, DYNAMIC, STATIC]]

    @pypto.jit
    def kernel(x: batches, y: batches, z: Tensor[[DYNAMIC, STATIC]], w: Tensor) -> Tensor:
        return run(steps, [x, y, z, w], pypto.loop)[-1]

    if is_compiled:
        torch.compiler.reset()
        kernel = torch.compile(lambda *given: run(steps, given)[-1], backend="openpto", dynamic=True)
    for _ in range(4):
        sizes = draw.choice(SIZES[:4]), draw.choice(SIZES), draw.choice(SIZES)
        arguments = arguments_for(seed, *sizes)
        try:
            with FakeTensorMode(allow_non_fake_inputs=True):
                if max(each.numel() for each in run(steps, [torch.empty(x.shape) for x in arguments])) > MAX_ELEMENTS:
                    continue
            expected = run(steps, [x.double() for x in arguments])[-1].float()
        except RuntimeError:
            expected = None
        if is_compiled and expected is None:
            continue
        try:
            actual = kernel(*arguments)
        except PyptoError as error:
            faults += [] if expected is None else [f"{sizes}: {error}"]
            continue
        if expected is None or actual.shape != expected.shape or not torch.allclose(actual, expected, 2e-3, 2e-3):
            faults.append(f"{sizes}: another outcome than torch's, of shape {list(actual.shape)}")
    return faults


def main(count, first=0, is_compiled=False):
    warnings.simplefilter("error", pypto.error.PyptoWarning)
    pipeline.VERIFY_EACH_PASS, failures = True, 0
    for seed in range(first, first + count):
        failures += bool(faults := check(seed, is_compiled))
        for fault in faults[:1]:
            print(f"seed {seed}: {fault}\n  {program(seed)}")
    print(f"{count - failures} of {count} programs agree")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, filter(str.isdigit, sys.argv)), is_compiled="--compile" in sys.argv)))
