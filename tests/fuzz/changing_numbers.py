"""A number that changes between calls must give the constant's bits, or raise the constant's error.

python -m tests.fuzz.changing_numbers [count] [first seed]
"""

import math
import os
import random
import sys
import warnings

import torch
from torch.nn import functional as F

import pypto
from pypto import Element, Tensor
from pypto.error import PyptoError

FLOATS = [0.0, -0.0, 0.5, 1.0, 2.0, 3.0, -1.0, -2.5, 1e-50, 300.0, 7e4, 1e30, 1e300, math.inf, -math.inf, math.nan]
INTS = [0, 1, 2, 3, -1, -7, 127, 200, 300, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 2**63, 2**64 + 3, 10**400, True]
DTYPES = [torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int64]


def stored(x, key, s):
    (x := x.clone())[key] = s
    return x


def carried(x, n, s):
    total = s
    for _ in pypto.loop(n[1]):
        total = total + s
    return x * total


def places(x):
    return pypto.cast(pypto.arange(3), pypto.DT_INT64)


# `x` is a tensor of eight elements, `n` holds -3 and 2, and `s` is the number.
USES = [
    lambda x, n, s: x + s,
    lambda x, n, s: s - x,
    lambda x, n, s: x * s,
    lambda x, n, s: x / s,
    lambda x, n, s: s / x,
    lambda x, n, s: x // s,
    lambda x, n, s: x % s,
    lambda x, n, s: x**s,
    lambda x, n, s: s**x,
    lambda x, n, s: x < s,
    lambda x, n, s: x == s,
    lambda x, n, s: x & s,
    lambda x, n, s: x << s,
    lambda x, n, s: x.maximum(s),
    lambda x, n, s: x.clamp(max=s),
    lambda x, n, s: x.masked_fill(x > 1, s),
    lambda x, n, s: x.where(x > 1, s),
    lambda x, n, s: x.clone().fill_(s),
    lambda x, n, s: x.floor_divide(s),
    lambda x, n, s: x.add(x, alpha=s),
    lambda x, n, s: torch.add(x, x, alpha=s),
    lambda x, n, s: torch.addcmul(x, x, x, value=s),
    lambda x, n, s: torch.lerp(x, x * 3, s),
    lambda x, n, s: torch.isclose(x, x + 1, atol=s),
    lambda x, n, s: torch.pow(x, s),
    lambda x, n, s: torch.where(x > 1, s, 0),
    lambda x, n, s: torch.addmm(x.view(2, 4) / 0, x.view(2, 4)[:, :2], x.view(2, 4), beta=s),
    lambda x, n, s: (x / 0).nan_to_num(posinf=s),
    lambda x, n, s: x.norm(s),
    lambda x, n, s: x.var(0, correction=s),
    lambda x, n, s: x.quantile(s),
    lambda x, n, s: x.logit(s),
    lambda x, n, s: F.leaky_relu(x, s),
    lambda x, n, s: F.softplus(x, s),
    lambda x, n, s: F.softshrink(x, s),
    lambda x, n, s: F.hardtanh(x, max_val=s),
    lambda x, n, s: F.celu(x, s),
    lambda x, n, s: F.pad(x, [1, 1], value=s),
    lambda x, n, s: F.layer_norm(x, [8], eps=s),
    lambda x, n, s: F.smooth_l1_loss(x, x * 2, beta=s),
    lambda x, n, s: F.huber_loss(x, x * 2, delta=s),
    lambda x, n, s: pypto.gt(x, s),
    lambda x, n, s: pypto.clip(x, s),
    lambda x, n, s: pypto.fmod(x, s),
    lambda x, n, s: pypto.gcd(x, s),
    lambda x, n, s: pypto.bitwise_right_shift(x, s),
    lambda x, n, s: pypto.full([8], s, x.dtype),
    lambda x, n, s: pypto.full([8], s, pypto.DT_BOOL),
    lambda x, n, s: pypto.where(x > 1, x, s),
    lambda x, n, s: pypto.where(x > 1, x, Element(x.dtype, s)),
    lambda x, n, s: pypto.lrelu(x, s),
    lambda x, n, s: pypto.pad(x, [1, 1], value=s),
    lambda x, n, s: pypto.scatter(x, 0, places(x), s),
    lambda x, n, s: pypto.index_add(x.clone(), 0, places(x), x[:3], alpha=s),
    lambda x, n, s: pypto.sub(x, 3, alpha=s),
    lambda x, n, s: pypto.rms_norm(x, epsilon=s),
    lambda x, n, s: pypto.arange(s, s + 4),
    lambda x, n, s: pypto.triu(x.view(2, 4), s),
    lambda x, n, s: pypto.uniform([8], [s], [0, 0], [1], pypto.DT_FP32),
    lambda x, n, s: pypto.matmul(x.view(2, 4), x.view(4, 2), pypto.DT_FP16, extend_params={"scale": s}),
    lambda x, n, s: x[s : s + 2],
    lambda x, n, s: x * x[s],
    lambda x, n, s: stored(x, 1, s),
    lambda x, n, s: stored(x, slice(2, 5), s),
    lambda x, n, s: stored(x, s, 1),
    lambda x, n, s: x * (n[1] / s),
    lambda x, n, s: x * (s / n[1]),
    lambda x, n, s: x * (n[0] // s),
    lambda x, n, s: x * (s % n[1]),
    lambda x, n, s: x * (n[1] ** s),
    lambda x, n, s: x * (n[1] & s),
    lambda x, n, s: x * (x[7] / s),
    lambda x, n, s: x * min(n[1], s),
    lambda x, n, s: x * max(s, x[0]),
    lambda x, n, s: x * (n[1] < s),
    lambda x, n, s: x * (s if n[0] > 0 else -s),
    lambda x, n, s: x * math.atan2(s, x[0]),
    carried,
]
STEPS = [
    lambda s: s,
    lambda s: s,
    lambda s: s,
    lambda s: -s,
    lambda s: s + 1,
    lambda s: s * 2 - 1,
    lambda s: 1 / s,
    lambda s: s // 2,
    lambda s: float(s),
    lambda s: int(s),
    lambda s: math.sqrt(s),
    lambda s: max(s, 1),
    lambda s: s**0.5,
]


def outcome(kernel, *arguments):
    try:
        result = kernel(*arguments)
    except PyptoError as error:
        return error.err_code  # which tells a ValueError from a TypeError, whether the trace or the launch raised it
    return result.dtype, repr(result.tolist())


def check(seed):
    """Returns what differs between the constant and the changing number."""
    rng, use = random.Random(seed), USES[seed % len(USES)]
    step, dtype, pool = rng.choice(STEPS), rng.choice(DTYPES), rng.choice([FLOATS, INTS])

    def function(x: Tensor, n: Tensor, s) -> Tensor:
        return use(x, n, step(s))

    x = torch.tensor([-3.5, -1.0, -0.0, 0.0, 0.5, 1.0, 2.0, 100.0])
    x, n = (x if dtype.is_signed else x.abs()).to(dtype), torch.tensor([-3, 2])
    changing, faults, kind = pypto.jit(function), [], type(pool[0])
    for s in [kind(1), kind(2), kind(3), *rng.sample(pool, 8), rng.choice(FLOATS + INTS)]:
        actual, expected = outcome(changing, x, n, s), outcome(pypto.jit(function), x, n, s)
        if actual != expected:
            lines = use.__code__.co_firstlineno, step.__code__.co_firstlineno
            faults.append(f"seed {seed}, lines {lines}, {dtype}, {s}: {actual} where the constant gives {expected}")
    return faults


def main(count=1000, first=0):
    warnings.simplefilter("ignore")
    os.environ.setdefault("PYPTO_BACKEND", "interpreter")
    faults = [fault for seed in range(first, first + count) for fault in check(seed)]
    print(*faults, f"{len(faults)} differences", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
