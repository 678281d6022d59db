"""Composes PyTorch's spellings at random, and requires of a kernel the values and gradients that torch gives.

    python -m tests.fuzz.spellings COUNT [FIRST_SEED]

The operands are partial tiles whose padding is poison, and torch sees only their valid corners. From the command line
it also compares tangents and second derivatives.
"""

import math
import random
import sys
import warnings

import torch

import pypto
from tests.ops.checking import bits, blank, box, framed, kernel_of, poison, sample

NAMES = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "nan": math.nan}
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def evaluated(text, operands):
    """A list of tensors, each with an axis, since a kernel has no others."""
    value = eval(text, NAMES | operands)
    values = list(value) if isinstance(value, tuple | list) else [value]
    return [torch.atleast_1d(each) if isinstance(each, torch.Tensor) else each for each in values]


def disagreements(texts, operands, corner=()):
    """Runs all of `texts` as one kernel, on operands that are valid up to `corner`, or else whole.

    The operands have one shape. An axis that `corner` leaves whole is known to be so while compiling.
    """
    shape = next(iter(operands.values())).shape

    def expected(extents):
        return [(text, each) for text in texts for each in evaluated(text, copies(extents))]

    def copies(extents):
        return {name: tensor[box(extents)].clone() for name, tensor in operands.items()}

    def body(extents, *tensors):
        valid = [extents[axis] if corner and corner[axis] < size else size for axis, size in enumerate(shape)]
        views = [pypto.view(each, shape, [0] * len(shape), valid_shape=valid) for each in tensors[: len(operands)]]
        outputs = iter(tensors[len(operands) :])
        for text in texts:
            try:
                results = evaluated(text, {name: each.clone() for name, each in zip(operands, views, strict=True)})
            except Exception as error:
                raise AssertionError(f"{text}: {error}") from error
            for result, out in zip(results, outputs, strict=False):
                assert (text, result.shape, result.dtype) == (text, out.shape, out.dtype)
                out[:] = result

    whole, extents = expected(shape), corner or shape
    given = [framed(part, poison(operands[name])) for name, part in copies(extents).items()]
    outputs = [blank(each.shape, each.dtype) for _, each in whole]
    kernel_of(body, 1 + len(given) + len(outputs))(torch.tensor(extents), *given, *outputs)
    return [
        f"{text}, valid on {list(extents)}: {out.flatten()[:8]} for {want.flatten()[:8]}"
        for out, (text, want) in zip(outputs, expected(corner) if corner else whole, strict=True)
        if not agree(out, want)
    ]


def agree(out, want):
    """Whether the corner holds `want`, and nothing was written outside it."""
    corner, tolerance = out[box(want.shape)].clone(), TOLERANCES.get(want.dtype)
    if corner.shape != want.shape or not torch.equal(bits(out), bits(framed(corner, blank(out.shape, out.dtype)))):
        return False
    return torch.allclose(corner, want, tolerance, tolerance, equal_nan=True) if tolerance else corner.equal(want)


def table(text):
    """Expressions, between semicolons and on lines of their own."""
    return [entry.strip() for line in text.strip().splitlines() for entry in line.split(";")]


# Each step is exact on small multiples of a quarter, so a comparison or a rank that follows it has one right answer.
# `t` is the tensor so far, `a` and `b` are axes, and `k` is a small count.
STEPS = table("""
    t.flip({a}); t.roll({k}, {a}); t.roll(-{k}); t.mT; t.movedim({a}, {b}); t.swapaxes({a}, {b}); t.flatten({a})
    t.view(-1); t.unsqueeze({a}); t.repeat_interleave({k}, {a}); t.tile({k}); t.tril({k} - 2); t.triu({k} - 2)
    torch.cat([t, t.flip({b})], {a}); torch.stack([t, t.roll(1, {b})], {a}); t.select({a}, 0); t.diagonal(0, {a}, {b})
    t.flatten().view_as(t); F.pad(t, (1, {k})); t.diag_embed({k} - 2); t.diff(dim={a}, prepend=t)
    torch.sum(t, {a}); t.sum(({a}, {b}), keepdim=True); t.sum(); t.any({a}); t.all(); t.count_nonzero({a})
    torch.amax(t, {a}, True); t.min({a}).values; t.max({a}).indices; t.argmin(); torch.cumsum(t, {a})
    t.cummax({a}).values; t.cummin({a}).indices; t.sort(dim={a}, stable=True).values; t.median({a}).values
    t.argsort(dim={a}, descending=True, stable=True); t.take_along_dim(t.argsort(dim={a}, stable=True), {a})
    t.gt(0); t.eq(t.flip({a})); t.le(0.5); t.logical_xor(t.roll(1, {a})); t.clamp(-{k}, 1.5); t.abs(); t.sign()
    t.masked_fill(t.gt(0), {k}); torch.where(t.lt(1), t, 0.25); t.minimum(torch.amax(t, {a}, True)); torch.mul(t, 0.5)
    t * t.gt(0); torch.add(t, t.gt(0), alpha={k}); t.floor_divide({k}); t.div(-{k}, rounding_mode="trunc")
    ~t; t & {k}; {k} | t; t ^ t.flip({a}); t << {k}; t >> 1; t.clone().mul_({k}); t.clone().clamp_(min=0)
    t.float(); t.double(); t.long(); t.int(); t.bool(); t.to(torch.int16); torch.ones_like(t); t.relu()
""")
ENDINGS = table("""
    t.mean({a}); t.std({a}, correction=0); t.norm(dim={a}); t.logsumexp({a}); t.log_softmax({a}); F.gelu(t); F.silu(t)
    t @ t.mT; F.softplus(t); F.normalize(t, dim={a}); t.lerp(t.flip({a}), 0.25); torch.einsum("...i,...i->...", t, t)
""")
DTYPES = [torch.float32, torch.float64, torch.int32, torch.int64, torch.int8, torch.bool]
MOST_ELEMENTS = 600


def extended(text, steps, choices, x, corner):
    """`text` with one more step that torch takes, on the whole operand and on its corner."""
    while True:
        rank = evaluated(text, {"x": x})[0].dim()
        a, b = choices.sample(range(-rank, 0), 2) if rank > 1 else (0, 0)
        longer = f"(lambda t: {choices.choice(steps).format(a=a, b=b, k=choices.randint(1, 3))})({text})"
        try:
            whole, part = (eval(longer, NAMES | {"x": each}) for each in (x, x[box(corner)]))
        except (RuntimeError, IndexError, TypeError):
            continue
        if part.numel() and whole.numel() <= MOST_ELEMENTS and whole.dim() <= 5:
            return longer if whole.dim() else f"{longer}.view(1)"


def check(seed, composes=False):
    choices = random.Random(seed)
    shape = [choices.randint(1, 5) for _ in range(choices.randint(1, 3))]
    corner = [choices.choice([size, choices.randint(1, size)]) for size in shape]
    x, texts = sample(shape, choices.choice(DTYPES), seed), []
    for _ in range(4):
        text = "x"
        for _ in range(choices.randint(2, 5)):
            text = extended(text, STEPS, choices, x, corner)
        texts.append(extended(f"{text}.double()", ENDINGS, choices, x, corner) if choices.random() < 0.3 else text)
    faults = disagreements(texts, {"x": x}, corner)
    if x.is_floating_point():
        x = torch.randn(shape, dtype=x.dtype, generator=torch.Generator().manual_seed(seed)).requires_grad_()
        faults += [fault for text in texts for fault in gradient_disagreements(text, x, corner, composes)]
    return faults


def gradient_disagreements(text, x, corner, composes=False):
    """Against autograd, wherever that gives a number."""

    def body(extents, x, out):
        valid = [extents[axis] if corner[axis] < size else size for axis, size in enumerate(x.shape)]
        out[:] = evaluated(text, {"x": pypto.view(x, x.shape, [0] * x.dim, valid_shape=valid)})[0]

    def theirs(x):
        return evaluated(text, {"x": x[box(corner)]})[0]

    def ours(x):
        kernel(torch.tensor(corner), x, out := x.new_zeros(whole.shape, dtype=whole.dtype))
        return out[box(part.shape)]

    kernel, (whole,), part = pypto.differentiable(kernel_of(body, 3)), evaluated(text, {"x": x}), theirs(x)
    if not part.requires_grad or "floor_divide" in text:  # for which torch has no derivative
        return []
    faults = []
    for name, derivative in list(DERIVATIVES.items())[: None if composes else 1]:
        try:
            expected = derivative(theirs, x)
        except NotImplementedError:
            continue
        found, scale = derivative(ours, x), 1 if name == "gradient" else expected.nan_to_num(0, 0, 0).abs().max() + 1
        if not (torch.isclose(found, expected, 1e-4, 1e-5 * float(scale)) | ~expected.isfinite()).all():
            faults.append(f"the {name} of {text}, valid on {corner}: {found} for {expected}")
    return faults


def weights_like(x):
    return torch.arange(x.numel(), dtype=x.dtype).view(x.shape).cos()


def gradient(function, x):
    y = function(x)
    return torch.autograd.grad(y, x, weights_like(y))[0] if y.requires_grad else torch.zeros_like(x)


def tangent(function, x):
    return torch.func.jvp(function, (x.detach(),), (weights_like(x),))[1]


def of_a_loss(function):
    return torch.func.grad(lambda x: ((y := function(x)).square() * weights_like(y)).sum())


DERIVATIVES = {
    "gradient": gradient,
    "tangent": tangent,
    "gradient of the gradient": lambda function, x: gradient(of_a_loss(function), x),
    "tangent of the gradient": lambda function, x: tangent(of_a_loss(function), x),
}


def main(count, first=0):
    warnings.simplefilter("error", pypto.error.PyptoWarning)
    failures = 0
    for seed in range(first, first + count):
        try:
            faults = check(seed, composes=True)
        except Exception as error:
            faults = [repr(error)]
        failures += bool(faults)
        for fault in faults:
            print(f"seed {seed}: {fault}")
    print(f"{count - failures} of {count} programs agree")
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
