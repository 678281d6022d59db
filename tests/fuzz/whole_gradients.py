"""Derivatives of the programs of `whole_axes`, against torch's: `python -m tests.fuzz.whole_gradients COUNT [FIRST]`.

Each kernel gives its gradients and one derivative of another kind, in FP64, for several sizes in turn. Odd seeds are
derived in small blocks.
"""

import contextlib
import random
import sys
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import pypto
from pypto import DYNAMIC, STATIC, Tensor
from pypto.passes import pipeline
from tests.fuzz import whole_axes
from tests.fuzz.gradients import shrunk

SIZES = [1, 2, 3, 5, 7, 16, 33]


def gradients(function):
    def of(*tensors):
        y = function(*tensors)
        loss = (y.sin() * torch.arange(y.numel()).view(y.shape).cos()).sum() + sum(x.sum() ** 2 / 9 for x in tensors)
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, tensors, create_graph=True)])

    return of


def tangents(function):
    return lambda *tensors: torch.func.jvp(function, tensors, tuple(x.cos() for x in tensors))[1]


def layer_norm(x, _, eps):
    """The gradient of the tangent of torch's own is wrong, and only its plain attention has a second derivative."""
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + eps).sqrt()


KINDS = [tangents, lambda f: gradients(gradients(f)), lambda f: gradients(tangents(f))]


def check(seed):
    """Returns what is wrong with the derivatives of this seed's program."""
    steps, draw, faults = whole_axes.program(seed), random.Random(seed), []
    batches, kinds = Tensor[[DYNAMIC, DYNAMIC, STATIC]], [gradients, draw.choice(KINDS)]

    @pypto.differentiable
    @pypto.jit
    def kernel(x: batches, y: batches, z: Tensor[[DYNAMIC, STATIC]], w: Tensor) -> Tensor:
        return whole_axes.run(steps, [x, y, z, w], pypto.loop)[-1]

    for sizes in (3, 5, 7), (draw.choice(SIZES[:3]), draw.choice(SIZES), draw.choice(SIZES)):
        arguments = [x.double().requires_grad_() for x in whole_axes.arguments_for(seed, *sizes)]
        try:
            with sdpa_kernel(SDPBackend.MATH), mock.patch.object(F, "layer_norm", layer_norm):
                expected = [kind(lambda *x: whole_axes.run(steps, x)[-1])(*arguments) for kind in kinds]
        except RuntimeError:
            continue
        with shrunk() if seed % 2 else contextlib.nullcontext():
            found = [kind(kernel)(*arguments) for kind in kinds]
        for order, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            scale = 1 + theirs.nan_to_num(0, 0, 0).abs().sum().item() / max(theirs.numel(), 1)
            if not (torch.isclose(ours, theirs, 1e-6, 1e-6 * scale) | ~theirs.isfinite()).all():
                faults.append(f"{sizes}: derivative {order} is up to {(ours - theirs).abs().max():.2g} off")
    return faults


def main(count, first=0):
    warnings.simplefilter("ignore")
    pipeline.VERIFY_EACH_PASS, failures = True, 0
    for seed in range(first, first + count):
        try:
            faults = check(seed)
        except Exception as error:
            faults = [repr(error)]
        failures += bool(faults)
        for fault in faults[:1]:
            print(f"seed {seed}: {fault}\n  {whole_axes.program(seed)}")
    print(f"{count - failures} of {count} programs agree")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
