"""Random convolutional networks against torch: `python -m tests.fuzz.networks COUNT FIRST [--compile]`.

They test the choice of layouts. All values are small whole numbers, so every order of a sum gives the same bits.
"""

import argparse
import random

import torch
import torch.nn.functional as F

import pypto
from pypto.passes import pipeline

CHANNELS = (3, 16, 16, 20, 32, 48, 128)


def whole(*shape):
    return torch.randint(-2, 3, shape).float()


def convolution(rng, x):
    channels, rank = x.shape[1], x.dim() - 2
    groups = rng.choice([1, 1, 1, channels, *(n for n in (2, 3) if channels % n == 0)])
    outputs = channels if groups == channels else groups * rng.choice(CHANNELS[:-1])
    taps = [rng.choice([1, 1, 2, 3, 3]) for _ in range(rank)] if rng.random() < 0.7 else [1] * rank
    dilation = rng.choice([1, 1, 1, 2])
    padding = [
        max(rng.choice([0, n // 2, n // 2, 2]), dilation * n - size) for n, size in zip(taps, x.shape[2:], strict=True)
    ]
    weight, bias, stride = whole(outputs, channels // groups, *taps), whole(outputs), rng.choice([1, 1, 2])
    conv = (F.conv1d, F.conv2d)[rank - 1]
    return lambda x: conv(x, weight, bias, stride, padding, dilation, groups).clamp(-3, 4)


def other_layer(rng, x):
    (_, channels, *sides), last = x.shape, x.dim() - 1
    scale, image, square = whole(channels, *[1] * len(sides)), whole(channels, *sides), whole(channels, channels)
    widths, pool = [rng.randint(0, 2) for _ in sides * 2], (F.max_pool1d, F.max_pool2d)[len(sides) - 1]
    layers = [
        lambda x: x * scale,
        lambda x: x + image,
        lambda x: F.pad(x, widths),
        lambda x: F.pad(x, widths, value=1.0),
        lambda x: pool(x, 3, 2, 1),
        lambda x: x - x.amax(1, keepdim=True),
        lambda x: x + x.sum(last, keepdim=True).clamp(-2, 2),
        lambda x: x * x.flatten(2).amin(2).view(-1, channels, *[1] * len(sides)).clamp(-1, 1),
        lambda x: torch.cat([x, -x.relu()], 1),
        lambda x: torch.cat([x, x.flip(last)], last),
        lambda x: x[:, channels // 2 :] + x[:, : channels - channels // 2],
        lambda x: x + x.roll(1, 2),
        lambda x: (x.movedim(1, -1) @ square).clamp(-3, 3).movedim(-1, 1) + x,
        lambda x: x.transpose(2, last).relu(),
        lambda x: x.cumsum(1).clamp(-3, 3),
        lambda x: torch.where(x > 0, x, torch.arange(x.shape[last]) % 3.0),
        lambda x: x.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if channels % 2 == 0 else x,
    ]
    return rng.choice(layers)


def check(seed, with_compile=False):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sides = [rng.randint(1, 13), rng.randint(1, 13)] if rng.random() < 0.75 else [rng.randint(1, 70)]
    x = start = whole(rng.choice([1, 1, 2, 3]), rng.choice(CHANNELS), *sides)
    layers = []
    for number in range(rng.randint(2, 6)):
        layers.append((convolution if not number or rng.random() < 0.45 else other_layer)(rng, x))
        x = layers[-1](x)
    kept = rng.randrange(len(layers))

    def network(x):
        results = []
        for layer in layers:
            results.append(x := layer(x))
        return results[kept], x.flatten(1) if seed % 2 else x

    dynamic = [[], [], [0], [0, 2], [0, *range(2, start.dim())]][seed % 5]
    shape = [pypto.DYNAMIC if axis in dynamic else pypto.STATIC for axis in range(start.dim())]

    def kernel(x: pypto.Tensor(shape)) -> tuple[pypto.Tensor, pypto.Tensor]:
        return network(x)

    torch.compiler.reset()
    ours = pypto.jit(kernel)
    if with_compile:
        ours = torch.compile(network, backend="openpto", dynamic=bool(dynamic), options={"freeze": seed % 3 > 0})
    with torch.no_grad():
        torch.testing.assert_close(ours(start), network(start), rtol=0, atol=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int)
    parser.add_argument("--compile", action="store_true")
    args, pipeline.VERIFY_EACH_PASS = parser.parse_args(), True
    for seed in range(args.first, args.first + args.count):
        try:
            check(seed, args.compile)
        except Exception as error:
            error.add_note(f"at the seed {seed}")
            raise
    print(f"{args.count} networks agree")
